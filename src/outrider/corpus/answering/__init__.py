"""Answering a question from an index, with no language model. `pipeline` is the place to start."""
