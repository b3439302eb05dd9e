"""Building an index and keeping it up to date: files in, passages out. `build` is the place to start."""
