"""Searching an index by keywords and vectors. `index` is the place to start."""
