"""`Policy` and its kinds: the embedded engine, token servers, chat endpoints and scripts."""
