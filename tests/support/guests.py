"""The virtual environments that `make setup` makes for verifiers and OpenEnv, and a watch on sockets."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from outrider import ScriptedPolicy
from outrider.rollouts.limits import Limits
from outrider.rollouts.runner import Runner, plan_rollouts

PROGRAMS = Path(__file__).parents[1] / "envs/guests"
_WATCH = """import json, sys
def note(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple):
            with open({log!r}, "a") as log:
                print(json.dumps([event, address[0]], default=bytes.decode), file=log)
sys.addaudithook(note)"""


def venv(name):
    folder = Path(sys.prefix, "guests", name)
    if not (folder / "installed").exists():
        pytest.skip(f"{name} is not installed: run `make setup`")
    return folder


@contextmanager
def watched_sockets(folder):
    """Yield a function that lists what the Pythons started in the block have bound, looked up or called."""
    log = folder / "sockets.jsonl"
    log.touch()
    (folder / "sitecustomize.py").write_text(_WATCH.format(log=str(log)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield lambda: {tuple(json.loads(line)) for line in log.read_text().splitlines()}


def play(opened, tasks, script, samples=1, **limits):
    runner = Runner(opened, ScriptedPolicy(script), Limits(**limits), 0.0)
    return runner.play(plan_rollouts(tasks, samples, seed=0))
