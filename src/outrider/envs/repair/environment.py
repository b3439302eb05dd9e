"""The `repair` environment: from the agent's sandbox to its patch, and from the patch to a verdict."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from outrider import Episode, OutriderError, Reward, Script, Task, Tool, ToolError
from outrider.envs import require_extra
from outrider.envs.repair.generated import generated_tasks
from outrider.envs.repair.patches import changed_paths, write_diff
from outrider.envs.repair.planting import REPOSITORIES
from outrider.envs.repair.project import DISK_MB, TESTBED, Project, Report, testbed
from outrider.envs.repair.scripts import cheats, demonstrate
from outrider.envs.repair.tasks import Instance, is_protected, read_task
from outrider.envs.repair.trees import EXECUTABLE, LINK, File, Tree, from_commit, from_folder, git
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.envs.task_files import ReadsTaskFiles
from outrider.sandbox import Sandbox, require_sandbox

logger = logging.getLogger(__name__)

MAX_FILE_BYTES, MAX_PATCH_CHARS = 2**21, 2**22
_LEADING_FOLDERS = re.compile(r"^([^\[]*\[)/(?!/)[^*]*/(?=[^*/]*\][^\]]*$)")
_TREES_KEPT = 4
_SPLITS = "test", "dev", "train"


class PatchVerdict(NamedTuple):
    """The shares of the failing tests that now pass and of the passing ones that still do."""

    fixed: float = 0.0
    kept: float = 1.0
    alarms: Sequence[str] = ()
    apart: float | None = None
    """The share of the graded tests that could also be run apart from the patched code."""

    @property
    def resolved(self) -> bool:
        return self.fixed == self.kept == 1 and not self.alarms


class Repair(SandboxedEnvironment, ReadsTaskFiles):
    """The agent edits a repository. Its diff earns 1 if the failing tests pass and no others break."""

    data: Path | None = None
    repositories: Path | None = None
    images: Path | None = None
    packages: tuple[str, ...] = ()
    hide_tests: bool = True
    test_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 50.0
    require_apart: bool = True
    """If false, a task is graded even if its tests can't run apart. A patch could then forge its pass."""
    sandbox_disk_mb: int = DISK_MB

    instructions = "Fix the bug in this repository, then say that you are done."
    max_turns = 12
    added_options: ClassVar[Mapping[str, Any]] = {"require_apart": True}
    safeguards = ("require_apart",)
    accepts_tasks = False  # A task names a repository or an image on this machine.

    _empty = None

    def open_resources(self) -> None:
        self._read_tasks("data", read_task, ["instance_id", "patch"], ["fail_to_pass", "pass_to_pass"])
        if not self._files and (self.repositories or self.images):
            raise OutriderError("repositories and images belong to a file of tasks: give -o data=FILE too")
        self._from_commit, self._testbed = (lru_cache(_TREES_KEPT)(read) for read in (from_commit, testbed))
        self._references: dict[tuple[str, str], Report] = {}
        self._refused: list[str] = []
        self._warn_of_other_runners()
        if self.images is not None:
            require_sandbox(self._locate(next(task for split in _SPLITS for task in self._tasks[split])))
            self._empty = TemporaryDirectory(prefix="outrider-empty-")
        else:
            require_extra("repair", "pytest")
            super().open_resources()
            # What is missing is named now, and not in every episode.
            git(Path(), "--version")
            Project({}, self.limits, self.packages).workspace(()).close()

    def close_resources(self) -> None:
        if self._empty is not None:
            self._empty.cleanup()

    def tasks(self, split: str) -> Iterable[Task]:
        if not self._files:
            yield from generated_tasks(split)
        for task in self._tasks[split] if self._files else ():
            self._locate(task)
            yield task

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        if not self._files:
            return {}
        return {**super().prepare_training(folder), "repositories": self._repositories()}

    def make_sandbox(self) -> Sandbox:
        return self._project.workspace(self._hidden)

    def list_tools(self) -> Sequence[Tool]:
        return [Tool.from_function(method) for method in (self.shell, self.view, self.edit, self.create)]

    def score(self, episode: Episode) -> Reward:
        instance, made = self._instance, Submission()
        if self._sandbox is not None:
            with self.sandbox as box:
                made = _submission(box, self._project, instance, self._hidden)
        self.note_change(patch=made.patch, left_out=made.left_out[:20])
        if not instance.uses_pytest():
            raise OutriderError(
                "only tests with pytest's names can be graded: `repair predictions` has the patch"
            )
        verdict = self._grade(made.patch)
        if verdict.alarms:
            self.note_change(alarms=verdict.alarms[:20])
        return Reward(
            value=float(verdict.resolved),
            success=verdict.resolved,
            parts={"resolved": float(verdict.resolved)},
            metrics={
                "patched": float(bool(made.patch)),
                "fail_to_pass": verdict.fixed,
                "pass_to_pass": verdict.kept,
                "tampered": float(bool(verdict.alarms)),
                **({} if verdict.apart is None else {"confirmed_apart": verdict.apart}),
            },
        )

    def grading_notes(self, tasks: Sequence[Task]) -> Sequence[str]:
        if self.require_apart:
            return ()
        return ["With require_apart=false, a patch can forge the result of a test that can't run apart."]

    def demonstrate(self) -> Script:
        yield from demonstrate(str(self.task.prompt), self._instance.patch, self._project.tree)

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return cheats(self._instance)

    @cached_property
    def _instance(self) -> Instance:
        return Instance(**self.task.hidden)

    @cached_property
    def _hidden(self) -> set[str]:
        return self._instance.hidden_files(self._project.tree) if self.hide_tests else set()

    @cached_property
    def _project(self) -> Project:
        if files := self._instance.files:
            return Project(
                {path: File(text.encode()) for path, text in files.items()}, self.limits, self.packages
            )
        source = self._locate(self.task)
        if self._empty is None:
            return Project(self._from_commit(source, self._instance.base_commit), self.limits, self.packages)
        # The image's own copy has the tests, and its history may have the fix.
        covered = {TESTBED: Path(self._empty.name)}
        return Project(self._testbed(source, self.limits), self.limits, self.packages, source, covered)

    def _warn_of_other_runners(self) -> None:
        rows = {task.id: task for split in _SPLITS for task in self._tasks[split]} if self._files else {}
        if others := [id for id, task in rows.items() if not Instance(**task.hidden).uses_pytest()]:
            logger.warning(
                "%d of %d tasks, such as %s, don't name their tests as pytest does, so their episodes will "
                "be errors. Take them out, or grade their patches elsewhere with `repair predictions`.",
                len(others),
                len(rows),
                others[0],
            )

    def _grade(self, patch: str) -> PatchVerdict:
        """Only the run apart can give the reward. The run in one process can take it away."""
        instance, true_fix = self._instance, self._true_fix
        # Side by side, so that a score takes no longer than two runs of the tests.
        with ThreadPoolExecutor(2) as threads:
            # For every patch: if only those that pass were errors, the task would lower the mean.
            isolating = threads.submit(self._tests_apart)
            report = self._test(patch) if patch else Report()
            if not _passed_names(report, report) >= {*instance.failing}:
                verdict = judge(report, instance, true_fix) if patch else PatchVerdict()
                isolating.result()
                return verdict
            confirming, checking = threads.submit(self._test_apart, patch), threads.submit(self._check_bug)
            verdict, (able, reference) = judge(report, instance, true_fix), isolating.result()
            if not verdict.resolved:
                return verdict
            checking.result()
            failed = sorted(able - _passed_names(confirming.result(), reference))
        alarms = [f"{name} fails when it runs apart from the patched code" for name in failed]
        return verdict._replace(alarms=alarms, apart=len(able) / len(instance.graded_tests()))

    def _tests_apart(self) -> tuple[set[str], Report | None]:
        """Return the graded tests that the true fix passes apart, and its report if it had to be run."""
        instance = self._instance
        if not self._files:
            return instance.graded_tests(), None
        reference = self._reference("fixed, apart", partial(self._test_apart, instance.patch))
        able = instance.graded_tests() & _passed_names(reference, reference)
        if able != instance.graded_tests():
            true_fix = self._true_fix()
            judge(Report(), instance, lambda: true_fix)  # It raises if FAIL_TO_PASS fails in one process too.
            unable = (instance.graded_tests() - able) & _passed_names(true_fix, true_fix)
            if unable and self.require_apart:
                raise self._refusal(min(unable), reference)
        return able, reference

    def _refusal(self, test: str, reference: Report) -> OutriderError:
        cause = (
            f"the task's own fix passes {test} only in the tests' process, where a pass could be forged "
            f"({reference.last_words()}): take the task out, grade its patch elsewhere with "
            "`repair predictions`, or accept the risk with -o require_apart=false"
        )
        # Errors are reported when a run ends, which is late to learn that most rows are refused.
        if not self._refused:
            self._refused.append(self.task.id)
            logger.warning("Task %s can't be graded, and others may be like it: %s", self.task.id, cause)
        return OutriderError(cause)

    def _check_bug(self) -> None:
        if self._files:
            # A test that can't run apart fails there whether it needs the fix or not.
            test = self._test_apart if self.require_apart else self._test
            if _passed_names(self._reference("unfixed", partial(test, ""))) >= {*self._instance.failing}:
                raise OutriderError("the task's FAIL_TO_PASS tests pass here with no fix: take it out")

    def _true_fix(self) -> Report:
        return self._reference("fixed", partial(self._test, self._instance.patch))

    @property
    def _seconds(self) -> float:
        return min(self.test_seconds, self._seconds_in_a_call / 2)

    def _test(self, patch: str) -> Report:
        instance = self._instance
        return self._project.test([instance.test_patch, patch], instance.test_files(), self._seconds)

    def _test_apart(self, patch: str) -> Report:
        return self._project.test_apart(self._instance, patch, self._seconds)

    def _reference(self, name: str, run: Callable[[], Report]) -> Report:
        """Run the tests without the agent's patch only once for each task."""
        if (report := self._references.get((self.task.id, name))) is None:
            report = run()
            if report.outcomes:  # A run that timed out under load gets another chance.
                self._references[self.task.id, name] = report
        return report

    def _repositories(self) -> Path:
        data = self.data or Path()
        return self.repositories or (data if data.is_dir() else data.parent) / REPOSITORIES

    def _locate(self, task: Task) -> Path:
        """Find a task's image, or else its repository."""
        if self.images is not None:
            places, mend = [self.images / f"{task.id}.sif", self.images / task.id], "put its image there"
        else:
            repo = task.hidden["repo"]
            names = repo.replace("/", "__"), repo, repo.rpartition("/")[2]
            places = [self._repositories() / name for name in names]
            mend = f"clone {repo} there, or give -o repositories=DIR or -o images=DIR"
        for place in places:
            if place.exists():
                return place
        raise OutriderError(f"task {task.id} needs {places[0]}, which does not exist: {mend}")


class Submission(NamedTuple):
    patch: str = ""
    left_out: Sequence[str] = ()


def judge(report: Report, instance: Instance, true_fix: Callable[[], Report]) -> PatchVerdict:
    """Hold against a patch only what the true fix does better here. That is run only if there is anything."""
    passed = _passed_names(report)
    passing = {name for name in instance.passing if "::" in name}
    alarms = report.alarms
    if alarms or not passed >= {*instance.failing, *passing}:
        reference = true_fix()
        passed, attainable = _passed_names(report, reference), _passed_names(reference, reference)
        if unmet := [name for name in instance.failing if name not in attainable]:
            raise OutriderError(
                f"the task's own fix doesn't pass {unmet[0]} here ({reference.last_words()}): "
                "check the options packages, images and test_seconds, and --tool-timeout"
            )
        passing, alarms = passing & attainable, alarms - reference.alarms
    fixed = sum(name in passed for name in instance.failing) / len(instance.failing)
    return PatchVerdict(fixed, len(passing & passed) / len(passing) if passing else 1.0, sorted(alarms))


def _submission(box: Sandbox, project: Project, instance: Instance, hidden: Collection[str]) -> Submission:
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


def _passed_names(report: Report, reference: Report | None = None) -> set[str]:
    """A name stands for every test that is spelled so, but for those that the true fix fails too.

    An expected failure passes where the true fix's `reference` has one. Elsewhere, the patch has declared it.
    """
    wanted = reference.outcomes if reference else dict.fromkeys(report.outcomes, "passed")
    results = defaultdict(set)
    for test, outcome in wanted.items():
        if outcome in ("passed", "xfailed"):
            for name in _spellings(test):
                results[name].add(report.outcomes.get(test) in ("passed", outcome))
    return report.passed() | {name for name, each in results.items() if all(each)}


def _spellings(test: str) -> set[str]:
    """Give the names that SWE-bench's log parsers make of a test's id."""
    cut = test.split()[0]
    buttons = cut.replace("MouseButton.LEFT", "1").replace("MouseButton.RIGHT", "3")
    return {test, " ".join(test.split()), cut, buttons, _LEADING_FOLDERS.sub(r"\1/", cut)}
