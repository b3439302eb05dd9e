"""The server that runs as process 1 inside a sandbox.

These modules are sent over the socket, since outrider itself is not visible inside. They must run on an
image's Python 3.8, and they avoid imports that cost milliseconds, such as pathlib, typing and signal.
"""
