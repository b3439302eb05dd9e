"""Check `code` and `repair` on public files and a real package (see docs/code-and-repair.md)."""

import argparse
import json
import os
from collections import Counter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from outrider import Environment, Script, ScriptedPolicy, ToolCall, evaluate, read_episodes
from outrider.envs.code import Code
from outrider.envs.repair import Repair
from outrider.envs.repair.instances import Instance
from outrider.policies.policy import Policy
from outrider.policies.scripted import Demonstrator
from outrider.workflows.repair import TASKS, plant_bugs

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
FILES = {"humaneval": "humaneval/HumanEval.jsonl", "mbpp": "mbpp/sanitized-mbpp.json"}
Figures = dict[str, Any]


class Stubs(Code):
    """Its demonstration defines each function, with an empty body."""

    def demonstrate(self) -> Script:
        text = "".join(f"def {name}(*a, **k): pass\n" for name in self.task.hidden["functions"])
        yield ToolCall(name="create", arguments={"path": "solution.py", "text": text})
        yield "Done."


class Comment(Repair):
    """Its demonstration adds a comment. An empty patch skips the tests, and this one makes them run."""

    def demonstrate(self) -> Script:
        yield ToolCall(name="create", arguments={"path": "note.py", "text": "# No change.\n"})
        yield "Done."


def code() -> Figures:
    """Grade the reference solutions of HumanEval and MBPP, empty files and empty functions."""
    empty = ScriptedPolicy([ToolCall(name="create", arguments={"path": "solution.py", "text": ""}), "Done."])
    players = {
        "reference": (Code, Demonstrator()),
        "empty_file": (Code, empty),
        "stub": (Stubs, Demonstrator()),
    }
    return {
        f"{name}_{kind}": _play(environment, policy, {"data": DATA / file})
        for name, file in FILES.items()
        for kind, (environment, policy) in players.items()
    }


def repair(source: Path, count: int, package: list[str], out: Path | None) -> Figures:
    """Plant bugs in a source distribution, and grade the true fixes and patches that fix nothing."""
    with TemporaryDirectory() as scratch:
        folder, start = out or Path(scratch), perf_counter()
        made = plant_bugs(source, folder, count=count, packages=package)
        seconds, options = perf_counter() - start, {"data": folder / TASKS, "packages": package}
        rows = [Instance(**json.loads(line)) for line in (folder / TASKS).read_text().splitlines()]
        return {
            "tasks": made,
            "planting_seconds": round(seconds),
            "tests": len(rows[0].failing + rows[0].passing),
            "median_failing": median(len(row.failing) for row in rows),
            "one_failing": sum(len(row.failing) == 1 for row in rows),
            "true_fix": _play(Repair, Demonstrator(), options),
            "empty_patch": _play(Repair, ScriptedPolicy(["Done."]), options),
            "comment_only": _play(Comment, Demonstrator(), options),
        }


def _play(environment: type[Environment], policy: Policy, options: dict[str, Any]) -> Figures:
    with TemporaryDirectory() as run:
        evaluate(environment, policy, run, options=options, concurrency=1)
        episodes = list(read_episodes(run))
    outcomes = {e.task_id: e.reward.success for e in episodes if e.reward}
    counts = Counter(outcomes.values())
    return {
        "passed": counts[True],
        "of": len(episodes),
        "errors": {episode.task_id: episode.error for episode in episodes if episode.error},
        "exceptions": [task for task, passed in outcomes.items() if counts[passed] < len(outcomes) / 2],
        "median_seconds": round(median(episode.seconds for episode in episodes), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)
    measures.add_parser("code", help=code.__doc__).set_defaults(measure=code)
    options = measures.add_parser("repair", help=repair.__doc__)
    options.set_defaults(measure=repair)
    options.add_argument("source", type=Path, help="a .tar.gz, as `pip download --no-binary` gives")
    options.add_argument("--count", type=int, default=50)
    options.add_argument("--package", action="append", default=[])
    options.add_argument("--out", type=Path, help="keep the tasks here")
    arguments = vars(parser.parse_args())
    for name, figure in arguments.pop("measure")(**arguments).items():
        print(f"{name}: {json.dumps(figure)}")


if __name__ == "__main__":
    main()
