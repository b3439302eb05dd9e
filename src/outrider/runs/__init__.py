"""The folder of a run: its manifest, episodes and metrics, what it has spent, and its migrations."""
