"""Measure how fast a sandbox starts and acts, and what many open at once cost in memory."""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from outrider.sandbox import Sandbox, require_sandbox

Figures = dict[str, float]


def milliseconds(name: str, samples: list[float]) -> Figures:
    return {f"{name}_ms": 1000 * median(samples), f"{name}_p95_ms": 1000 * quantiles(samples, n=20)[-1]}


def timed(action: Callable[[], object]) -> float:
    start = perf_counter()
    action()
    return perf_counter() - start


def starts(image: str | None, times: int) -> Figures:
    """A start ends when the server is confined and has answered. Each session begins at its first use."""
    samples: dict[str, list[float]] = {"start": [], "first_shell": [], "first_python": [], "close": []}
    for _ in range(times):
        start = perf_counter()
        box = Sandbox(image)
        samples["start"].append(perf_counter() - start)
        samples["first_shell"].append(timed(lambda box=box: box.shell("echo hello")))
        samples["first_python"].append(timed(lambda box=box: box.python("6 * 7")))
        samples["close"].append(timed(box.close))
    return {key: value for name, found in samples.items() for key, value in milliseconds(name, found).items()}


def actions(image: str | None, times: int) -> Figures:
    figures: Figures = {}
    with Sandbox(image) as box:
        box.write("file", "hello\n")
        for name, action, expected in (
            ("shell_builtin", lambda: box.shell("echo hello").output, "hello\n"),
            ("shell_program", lambda: box.shell("cat file").output, "hello\n"),
            ("python", lambda: box.python("6 * 7").output, "42\n"),
            ("run", lambda: box.run(["cat", "file"]).output, "hello\n"),
            ("view", lambda: box.view("file"), "1 hello"),
        ):
            assert action() == expected
            figures |= milliseconds(name, [timed(action) for _ in range(times)])
    return figures


def crowd(image: str | None, count: int) -> Figures:
    """Each has a live shell and Python. RSS counts a shared page in every process, and PSS once in all."""
    with ExitStack() as stack:
        boxes = [stack.enter_context(Sandbox(image)) for _ in range(count)]
        for number, box in enumerate(boxes):
            box.shell(f"n={number}")
            box.python(f"n = {number}")
        for number, box in enumerate(boxes):
            assert box.shell("echo $n").output == box.python("n").output == f"{number}\n"
        pids = descendants()
        lines = [
            line.split()
            for pid in pids
            for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        ]
    sizes = {kind: sum(int(line[1]) for line in lines if line[0] == kind) / 1024 for kind in ("Pss:", "Rss:")}
    return {"open": count, "processes": len(pids), "pss_mib": sizes["Pss:"], "rss_mib": sizes["Rss:"]}


def descendants() -> set[int]:
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(folder.name)] = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
    family = {os.getpid()}
    while more := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= more
    return family - {os.getpid()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="measure Apptainer on this image, instead of bubblewrap")
    parser.add_argument("--starts", type=int, default=50)
    parser.add_argument("--actions", type=int, default=500)
    parser.add_argument("--open", type=int, default=64)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    require_sandbox(given.image)
    found = (
        starts(given.image, given.starts)
        | actions(given.image, given.actions)
        | crowd(given.image, given.open)
    )
    figures = {name: round(value, 2) for name, value in found.items()}
    print(json.dumps(figures, indent=2) if given.json else "\n".join(f"{n}: {v}" for n, v in figures.items()))


if __name__ == "__main__":
    main()
