"""The document application: tuning the pipeline on a user's questions, and the rungs of `learn`."""
