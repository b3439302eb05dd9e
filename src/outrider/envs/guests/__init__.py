"""Programs that run other projects' environments, in those projects' own Python.

That Python has no outrider, so these import only one another. `envs/guest.py` starts them.
"""
