"""From an agent's sandbox to its patch, and from a patch to a verdict."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from outrider import OutriderError, ToolError
from outrider.envs.repair.instances import Instance
from outrider.envs.repair.patches import changed_paths, write_diff
from outrider.envs.repair.project import Project, Report
from outrider.envs.repair.protected import is_protected
from outrider.envs.repair.trees import EXECUTABLE, LINK, Tree, from_folder
from outrider.sandbox import Sandbox

MAX_FILE_BYTES, MAX_PATCH_CHARS = 2**21, 2**22


class Submission(NamedTuple):
    patch: str = ""
    left_out: Sequence[str] = ()


class Verdict(NamedTuple):
    """The shares of the failing tests that now pass and of the passing ones that still do."""

    fixed: float = 0.0
    kept: float = 1.0
    alarms: Sequence[str] = ()

    @property
    def resolved(self) -> bool:
        return self.fixed == self.kept == 1 and not self.alarms


def submission(box: Sandbox, project: Project, instance: Instance, hidden: Collection[str]) -> Submission:
    """Compare files here, so that nothing rests on the agent's git, and no diff of its making is parsed."""
    with TemporaryDirectory(prefix="outrider-patch-") as folder:
        try:
            box.run(["rm", "-rf", ".git"])
            box.copy_out(".", folder)
        except ToolError:  # The agent has made its own folder unreadable.
            return Submission()
        after = from_folder(Path(folder))
    before: Tree = {path: file for path, file in project.tree.items() if path not in hidden}
    fixed, tests = changed_paths(instance.patch), instance.graded_files()
    diffs, left_out = [], []
    for path in sorted({*before, *after}):
        old, new = before.get(path), after.get(path)
        if (old and old.mode == LINK) or (old and new and old.data == new.data):
            continue
        is_text = all(len(f.data) <= MAX_FILE_BYTES and f.text() is not None for f in (old, new) if f)
        if (
            not is_text
            or path in tests
            or path in hidden
            or is_protected(path, not old, fixed, project.packages)
        ):
            left_out.append(path)
        elif file := old or new:
            texts = old.text() if old else None, new.text() if new else None
            diffs.append(write_diff(path, *texts, executable=file.mode == EXECUTABLE))
    return Submission("".join(diffs) if sum(map(len, diffs)) <= MAX_PATCH_CHARS else "", left_out)


def judge(report: Report, instance: Instance, true_fix: Callable[[], Report]) -> Verdict:
    """Hold against a patch only what the true fix does better here. That is run only if there is anything."""
    passed = _passed(report)
    passing = {name for name in instance.passing if "::" in name}
    alarms = report.alarms
    if alarms or not passed >= {*instance.failing, *passing}:
        reference = true_fix()
        if unmet := [name for name in instance.failing if name not in _passed(reference)]:
            raise OutriderError(
                f"the task's own fix doesn't pass {unmet[0]} here ({reference.last_words()}): "
                "check the options packages, images and test_seconds, and --tool-timeout"
            )
        passing, alarms = passing & _passed(reference), alarms - reference.alarms
    fixed = sum(name in passed for name in instance.failing) / len(instance.failing)
    return Verdict(fixed, len(passing & passed) / len(passing) if passing else 1.0, sorted(alarms))


def _passed(report: Report) -> set[str]:
    """SWE-bench cuts a test's name at its first space, so such a name stands for all that start so."""
    by_cut_name = defaultdict(set)
    for name, outcome in report.outcomes.items():
        by_cut_name[name.partition(" ")[0]].add(outcome)
    return report.passed() | {name for name, outcomes in by_cut_name.items() if outcomes == {"passed"}}
