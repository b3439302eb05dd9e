"""Check `code` and `repair` on public files and a real package (see docs/guides/code-and-repair.md)."""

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
from outrider.envs.repair.planting import REPOSITORIES, TASKS, plant_bugs
from outrider.envs.repair.project import Project
from outrider.envs.repair.tasks import Instance
from outrider.envs.repair.trees import from_commit
from outrider.inference.policy import Policy
from outrider.inference.scripted import Demonstrator

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
FILES = {"humaneval": "humaneval/HumanEval.jsonl", "mbpp": "mbpp/sanitized-mbpp.json"}
SOLUTIONS = ["reference", "empty_file", "stub"]
Figures = dict[str, Any]


class Stubs(Code):
    """Its demonstration defines each function, with an empty body."""

    def demonstrate(self) -> Script:
        text = "".join(f"def {name}(*a, **k): pass\n" for name in self.task.hidden["functions"])
        yield ToolCall(name="create", arguments={"path": "solution.py", "text": text})
        yield "Done."


def code(solutions: list[str], concurrency: int) -> Figures:
    """Grade the reference solutions of HumanEval and MBPP, empty files and empty functions."""
    empty = ScriptedPolicy([ToolCall(name="create", arguments={"path": "solution.py", "text": ""}), "Done."])
    players = {
        "reference": (Code, Demonstrator()),
        "empty_file": (Code, empty),
        "stub": (Stubs, Demonstrator()),
    }
    return {
        f"{name}_{kind}": _play(*players[kind], {"data": DATA / file}, concurrency)
        for name, file in FILES.items()
        for kind in solutions
    }


def repair(source: Path, count: int, package: list[str], out: Path | None, concurrency: int) -> Figures:
    """Plant bugs in a source distribution, and grade the true fixes and empty patches."""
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
            "true_fix": _play(Repair, Demonstrator(), options, concurrency),
            "empty_patch": _play(Repair, ScriptedPolicy(["Done."]), options, concurrency),
            "unpatched_as_labelled": sum(_is_as_labelled(row, folder, package) for row in rows),
        }


def _is_as_labelled(row: Instance, folder: Path, packages: list[str]) -> bool:
    """An empty patch is refused with no test run, so run the tests on the task's commit as well."""
    tree = from_commit(folder / REPOSITORIES / row.repo, row.base_commit)
    report = Project(tree, Repair().limits, packages).test([], row.test_files(), 300)
    return report.passed() >= set(row.passing) and {report.outcomes.get(t) for t in row.failing} == {"failed"}


def _play(
    environment: type[Environment], policy: Policy, options: dict[str, Any], concurrency: int
) -> Figures:
    with TemporaryDirectory() as run:
        evaluate(environment, policy, run, options=options, concurrency=concurrency)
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
    parser.add_argument("--concurrency", type=int, default=2)
    measures = parser.add_subparsers(required=True)
    options = measures.add_parser("code", help=code.__doc__)
    options.set_defaults(measure=code)
    options.add_argument("--solutions", nargs="+", choices=SOLUTIONS, default=SOLUTIONS)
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
