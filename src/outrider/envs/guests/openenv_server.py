"""Imports an OpenEnv app once, and serves a fork of it on each listener.

Most apps allow one session at a time, and a fork is far cheaper than another import.
"""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import uvicorn
import yaml

from .process import end_with_children, keep_to_loopback, listeners

_SECONDS_TO_STOP = 5


def main(source: str) -> None:
    keep_to_loopback()
    import_module("openenv")
    app, forks = _load(source), []
    for listener in listeners():
        if not (fork := os.fork()):
            try:
                # A step that blocks the server's loop must not look like a dead connection.
                config = uvicorn.Config(app, log_level="warning", ws_ping_interval=None)
                uvicorn.Server(config).run([listener])
            finally:
                os._exit(0)
        forks.append(fork)
        listener.close()
    signal.signal(signal.SIGALRM, lambda *_: end_with_children())
    signal.alarm(_SECONDS_TO_STOP)
    for fork in forks:
        os.kill(fork, signal.SIGTERM)
    for fork in forks:
        os.waitpid(fork, 0)
    end_with_children()


def _load(source: str) -> Any:
    """`source` is an environment's folder, a file that defines `app`, or `module:name`."""
    path, target = Path(source), source
    if path.is_dir():
        manifest = yaml.safe_load((path / "openenv.yaml").read_bytes())
        target = manifest.get("app", "server.app:app")
        os.chdir(path)
        sys.path[:0] = [str(path), str(path.parent)]
        if (path / "__init__.py").exists() and path.name.isidentifier():
            target = f"{path.name}.{target.removeprefix(f'{path.name}.')}"  # For its relative imports.
    elif path.is_file():
        sys.path.insert(0, str(path.parent))
        target = path.stem
    module, _, name = target.partition(":")
    return getattr(import_module(module), name or "app")
