"""Starting the servers that the peer benchmarks need, all on loopback, and reading what they use."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

Server = tuple[int, Sequence[object], Mapping[str, str]]
"""A port, the command that listens on it, and its extra environment variables."""
_START_SECONDS = 600
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "NEMO_GYM_OTEL_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def outrider_server(port: int, *arguments: object) -> Server:
    program = [sys.executable, "-c", "from outrider.cli.main import main; main()"]
    return port, [*program, "serve", *arguments, "--port", port, "--state", f"state-{port}"], {}


@contextmanager
def running(folder: Path, *servers: Server) -> Iterator[list[psutil.Process]]:
    with ExitStack() as stack:
        processes = []
        for port, command, variables in servers:
            log = stack.enter_context((folder / f"{port}.log").open("w"))
            environment = os.environ | _QUIET | dict(variables)
            process = psutil.Popen([*map(str, command)], cwd=folder, env=environment, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(_kill, process)
            processes.append(process)
        give_up = time.monotonic() + _START_SECONDS
        for process, (port, _, _) in zip(processes, servers, strict=True):
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > give_up:
                    sys.exit(f"a server did not start:\n{(folder / f'{port}.log').read_text()}")
                time.sleep(0.2)
        yield processes


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in _trees(processes))


def mebibytes(processes: Sequence[psutil.Process]) -> float:
    """Proportional set size, so that several processes don't pay twice for the pages that they share."""
    return sum(process.memory_full_info().pss for process in _trees(processes)) / 2**20


class GymServers:
    """Gym's own programs, each given its configuration as Gym's launcher would, but with no Ray."""

    def __init__(self, python: Path) -> None:
        self._python = python.absolute()
        code = "import sysconfig; print(sysconfig.get_path('purelib'))"
        self.root = Path(subprocess.check_output([python, "-c", code], text=True).strip())
        self._config: dict[str, Any] = {
            "dry_run": False,
            "head_server": {"host": "127.0.0.1", "port": free_port()},
        }
        self.ports: dict[str, int] = {}

    def declare(self, name: str, program: str, port: int | None = None, **settings: Any) -> dict[str, str]:
        """Add a server to the configuration, and return a reference to it."""
        kind, folder = program.split("/")
        self.ports[name] = port or free_port()
        place = {"host": "127.0.0.1", "port": self.ports[name], "entrypoint": "app.py"}
        self._config[name] = {kind: {folder: place | settings}}
        return {"type": kind, "name": name}

    def server(self, name: str) -> Server:
        [(kind, programs)] = self._config[name].items()
        variables = {"NEMO_GYM_CONFIG_DICT": json.dumps(self._config), "NEMO_GYM_CONFIG_PATH": name}
        return self.ports[name], [self._python, self.root / kind / next(iter(programs)) / "app.py"], variables


def _kill(process: psutil.Popen) -> None:
    for each in _trees([process]) if process.poll() is None else ():
        with suppress(psutil.NoSuchProcess):
            each.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _trees(processes: Sequence[psutil.Process]) -> list[psutil.Process]:
    return [each for process in processes for each in (process, *process.children(recursive=True))]
