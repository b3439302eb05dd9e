"""What the `verifiers` and `openenv` environments share: a process in another Python, and the splits."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
from pydantic import FiniteFloat

from outrider import Environment, OutriderError, Task
from outrider.envs.hashes import digest

MAX_MESSAGE_BYTES = 32 * 2**20
LOAD_SECONDS = 1800
"""An environment may download its data as it loads."""
_STOP_SECONDS = 30
# Our site-packages must stay off the guest's path, so `guests` is imported alone, under another name.
_START = """import importlib, sys, types
_, folder, program, argument = sys.argv
sys.modules["outrider_guests"] = package = types.ModuleType("outrider_guests")
package.__path__ = [folder]
importlib.import_module(f"outrider_guests.{program}").main(argument)"""
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


class Guest:
    """A program of `guests`. It is reached through Unix sockets in a folder that only this account opens."""

    def __init__(self, venv: Path, program: str, argument: str, paths: Sequence[Path] = ()) -> None:
        programs = venv.expanduser().absolute() / "bin"
        if not (programs / "python").is_file():
            raise OutriderError(f"{venv} has no bin/python: give a virtual environment's folder as `venv`")
        self._folder = TemporaryDirectory(prefix="outrider-")
        self._log, self._sockets = Path(self._folder.name, "log"), 0
        variables = _NO_TELEMETRY | dict(os.environ)
        for name, first, separator in (
            ("PATH", [programs], os.pathsep),
            ("PYTHONPATH", paths, os.pathsep),
            ("no_proxy", ["127.0.0.1", "localhost", variables.get("NO_PROXY")], ","),
        ):
            variables[name] = separator.join(map(str, filter(None, [*first, variables.get(name)])))
        self._control, theirs = socket.socketpair()
        guests = Path(__file__).with_name("guests")
        with theirs, self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [str(programs / "python"), "-uc", _START, str(guests), program, argument],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=True,  # Ctrl-C is for the run, which then closes the guest.
            )

    def listen(self) -> aiohttp.ClientSession:
        """Give the guest a new socket, and return a client of it. A request waits while the guest loads."""
        self._sockets += 1
        path = f"{self._folder.name}/{self._sockets}"
        with socket.socket(socket.AF_UNIX) as listener, suppress(ConnectionError):
            listener.bind(path)
            listener.listen(socket.SOMAXCONN)
            socket.send_fds(self._control, [b"."], [listener.fileno()])
        connector = aiohttp.UnixConnector(path, limit=0, force_close=True)
        return aiohttp.ClientSession("http://localhost", connector=connector, timeout=aiohttp.ClientTimeout())

    async def last_words(self) -> str:
        """Return the end of a traceback, if the guest is dying."""
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, 5)
        lines = self._log.read_bytes()[-20_000:].decode(errors="replace").splitlines()
        frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
        tail = lines[frames[-1] :] if frames else lines[-1:]
        cause = next((at for at, line in enumerate(tail) if line and not line[0].isspace()), 0)
        return " ".join(" ".join(tail[cause:]).split())[:600] or "it wrote nothing"

    async def close(self) -> None:
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, _STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await asyncio.to_thread(self._process.wait)
        self._folder.cleanup()


class GuestEnvironment(Environment):
    """The base of an environment that another project's package runs."""

    venv: Path | None = None
    """The virtual environment that has the environment and its package installed, if not outrider's own."""
    success_reward: FiniteFloat = 1.0
    """The least reward that counts as a success."""
    whole: bool = False
    """Hold no tasks out: make a missing split the whole set, as a benchmark needs. Training ignores it."""

    accepts_tasks = False

    def tasks(self, split: str) -> Iterable[Task]:
        return self._splits[split]

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        return {"whole": False} if self.whole else {}

    def _start(self, program: str, argument: str, paths: Sequence[Path] = ()) -> Guest:
        return Guest(self.venv or Path(sys.prefix), program, argument, paths)

    def _not_started(self, package: str, cause: str) -> OutriderError:
        if f"No module named '{package}'" in cause:
            return OutriderError(
                f"{self.venv or sys.prefix} has no {package}: run `python3 -m venv {package}-venv && "
                f"{package}-venv/bin/pip install {package}`, and add -o venv={package}-venv"
            )
        return OutriderError(f"the {package} environment did not start: {cause}")

    def _divide(self, given: Mapping[str, Sequence[Task]]) -> None:
        """Keep the given splits, and make each missing one from a tenth of the first's distinct tasks."""
        splits = {name: [*given[name]] for name in ("train", "dev", "test") if given.get(name)}
        if not splits:
            raise OutriderError("the environment has no tasks")
        source = next(iter(splits))
        keys = {task.id: task_key(task) for tasks in splits.values() for task in tasks}
        pool = splits.pop(source)
        held = {keys[task.id] for tasks in splits.values() for task in tasks}
        if not (unseen := [task for task in pool if keys[task.id] not in held]):
            # It evaluates on the tasks that it trains on, so it has only one set.
            splits, unseen = {}, [task for tasks in splits.values() for task in tasks]
        missing = [name for name in ("test", "dev") if name not in splits]
        if self.whole:
            self._splits = dict.fromkeys(["train", *missing], unseen) | splits
            return
        order = sorted({keys[task.id] for task in unseen})
        tenth = max(1, len(order) // 10)
        homes = {key: name for n, name in enumerate(missing) for key in order[n * tenth : (n + 1) * tenth]}
        for name in "train", *missing:
            splits[name] = [task for task in unseen if homes.get(keys[task.id], "train") == name]
        self._splits = splits


def task_key(task: Task) -> str:
    return digest(task.model_dump(mode="json", include={"prompt", "hidden"}))
