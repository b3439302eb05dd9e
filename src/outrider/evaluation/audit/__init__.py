"""Trying to cheat a reward, with scripts and no model, before anyone trains on it."""
