"""Making tasks from a repository with tests: plant a bug, and keep it if the tests catch it."""

import hashlib
import json
import logging
import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any

from outrider import OutriderError
from outrider.envs import require_extra
from outrider.envs.hashes import digest, short_hash
from outrider.envs.repair.generated import Mutation, mutations
from outrider.envs.repair.patches import write_diff
from outrider.envs.repair.project import DISK_MB, Project, Report
from outrider.envs.repair.tasks import Instance, is_protected
from outrider.envs.repair.trees import File, Tree, from_archive, from_commit, from_folder, git
from outrider.sandbox import SandboxLimits
from outrider.storage import FolderFormat, write_atomically

SUITE_SECONDS = 600.0
TASKS, REPOSITORIES = "tasks.jsonl", "repos"
_PLANTED = FolderFormat("planted", 1)
logger = logging.getLogger(__name__)
_NOT_THE_PRODUCT = re.compile(r"^(docs?|examples?|scripts?|bench\w*|build|\.[^/]*)/|^(setup|noxfile)\.py$")


def plant_bugs(
    source: Path,
    out: Path,
    *,
    count: int = 50,
    seed: int = 0,
    packages: Sequence[str] = (),
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> int:
    """Write up to `count` tasks to `out`, and return how many it holds. The same call again continues."""
    if source.is_dir() and not (source / ".git").exists() and out.resolve().is_relative_to(source.resolve()):
        raise OutriderError(
            f"{out} is inside {source}, so tasks would hold their answers: choose another --out"
        )
    require_extra("repair", "pytest")
    _PLANTED.check_writable(out)
    name, tree = _read_source(source)
    contents = {path: hashlib.sha256(file.data).hexdigest() for path, file in tree.items()}
    identity = {"name": name, "source": digest([contents]), "seed": seed, "packages": sorted(packages)}
    planter = Planter(Project(tree, SandboxLimits(disk_mb=DISK_MB), packages), name)
    with _PLANTED.lock(out):
        if _PLANTED.holds(out) and _PLANTED.read(out)["identity"] != identity:
            raise OutriderError(
                f"{out} has tasks from another source, seed or packages: choose another --out"
            )
        _PLANTED.write(out, {"identity": identity})
        (repository := out / REPOSITORIES / name).mkdir(parents=True, exist_ok=True)
        git(repository, "init", "--quiet", "--bare")
        lines = (out / TASKS).read_text().splitlines(keepends=True) if (out / TASKS).exists() else []
        bugs, made = planter.bugs(seed), {json.loads(line)["instance_id"] for line in lines}
        tried = max((at for at, bug in enumerate(bugs, 1) if planter.instance_id(bug) in made), default=0)
        for bug in bugs[tried:]:
            if len(lines) >= count:
                break
            progress("Planting bugs", len(lines), count)
            if row := planter.attempt(bug, repository):
                lines.append(f"{json.dumps(row)}\n")
                write_atomically(out / TASKS, "".join(lines))
    progress("Planting bugs", count, count)
    if planter.left_out:
        logger.warning(
            "%d of the %d tests of %s, such as %s, can't run apart from its code, so tasks leave them out.",
            *(len(planter.left_out), len(planter.passing), name, min(planter.left_out)),
        )
    if not lines:
        raise OutriderError(f"the tests of {name} catch none of its {len(bugs)} possible bugs: add tests")
    if len(lines) < count:
        logger.warning("The tests of %s catch only %d of its %d possible bugs.", name, len(lines), len(bugs))
    return len(lines)


@dataclass(frozen=True)
class Bug:
    path: str
    mutation: Mutation


class Planter:
    def __init__(self, project: Project, name: str) -> None:
        """Run the suite twice. A test counts only if it passes both times."""
        self._project, self._name = project, name
        started = monotonic()
        first = project.test([], [], SUITE_SECONDS)
        if not first.passed():
            raise OutriderError(
                f"no test of {name} passes ({first.last_words()}): it needs tests that pytest finds, "
                "and a --package for each library that they import"
            )
        self._seconds = 10 + 3 * (monotonic() - started)
        self._files = sorted({test.partition("::")[0] for test in first.passed()})
        self.passing = first.passed() & project.test([], self._files, SUITE_SECONDS).passed()
        self.left_out: set[str] = set()
        """The tests that were found unable to run apart from the code, which no task lists."""

    def bugs(self, seed: int) -> list[Bug]:
        """Order the candidates, one to a line. A file with a copy is left alone, as the copy has the fix."""
        tree, random = self._project.tree, Random(seed)
        copies = Counter(file.data for file in tree.values())
        by_line: dict[tuple[str, int], list[Bug]] = {}
        for path, file in tree.items():
            is_source = path.endswith(".py") and path not in self._files and not _NOT_THE_PRODUCT.search(path)
            if is_source and copies[file.data] == 1 and not is_protected(path, False, ()):
                for mutation in mutations(file.text() or ""):
                    by_line.setdefault((path, mutation.line), []).append(Bug(path, mutation))
        return random.sample([random.choice(bugs) for bugs in by_line.values()], len(by_line))

    def instance_id(self, bug: Bug) -> str:
        return f"{self._name}-{short_hash(repr(bug), 10)}"

    def attempt(self, bug: Bug, repository: Path) -> dict[str, Any] | None:
        """If a test that can run apart catches the bug, commit it and return its row of SWE-bench's."""
        tree, path = self._project.tree, bug.path
        right = tree[path].data.decode()
        wrong = bug.mutation.apply(right)
        report = self._project.test([write_diff(path, right, wrong)], self._files, self._seconds)
        failing = sorted(test for test in self.passing if report.outcomes.get(test) == "failed")
        passing = sorted(self.passing & report.passed())
        # A bug that hangs, or stops the tests from loading, makes no task.
        if not failing or len(failing) + len(passing) < len(self.passing):
            return None
        buggy, fix = {**tree, path: File(wrong.encode(), tree[path].mode)}, write_diff(path, wrong, right)
        instance = Instance(patch=fix, failing=failing, passing=passing)
        able = replace(self._project, tree=buggy).test_apart(instance, fix, SUITE_SECONDS).passed()
        self.left_out |= self.passing - able
        failing, passing = ([test for test in tests if test in able] for tests in (failing, passing))
        if not failing:
            return None
        name = self.instance_id(bug)
        return {
            "instance_id": name,
            "repo": self._name,
            "base_commit": _commit(repository, name, buggy),
            "problem_statement": _statement(report, failing),
            "patch": fix,
            "test_patch": "",
            "FAIL_TO_PASS": failing,
            "PASS_TO_PASS": passing,
        }


def _statement(report: Report, failing: list[str]) -> str:
    """Show the shortest failing test, unless it is the only one: its answer could then just be written in."""
    explained = [(test, *report.explanations[test]) for test in failing if test in report.explanations]
    test, source, error = min(explained, key=lambda each: len(each[1]), default=(failing[0], "", ""))
    error = re.sub(r" at 0x[0-9a-f]+", "", error)
    if len(failing) == 1 or not source:
        kind = error.partition(":")[0]
        return f"The test {test} fails{kind and f' with {kind}'}. It passed before a recent change."
    return (
        f"{len(failing)} tests fail after a recent change. One is {test}:\n\n"
        f"{textwrap.dedent(source).rstrip()}\n\n{error}"
    )


def _commit(repository: Path, branch: str, tree: Tree) -> str:
    """Commit with no parent and a fixed date, so that the same bug always has the same commit."""
    head = f"commit refs/heads/{branch}\nmark :1\ncommitter outrider <> 0 +0000\ndata 6\nStart\n".encode()
    stream = b"".join([head, *_file_commands(tree), b"\nget-mark :1\n"])
    return git(repository, "fast-import", "--quiet", "--force", stdin=stream).decode().strip()


def _file_commands(tree: Tree) -> Iterator[bytes]:
    for path, file in tree.items():
        quoted = b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
        yield b'M %o inline "%s"\ndata %d\n%s\n' % (file.mode, quoted, len(file.data), file.data)


def _read_source(source: Path) -> tuple[str, Tree]:
    name = re.sub(r"\.(tar(\.\w+)?|tgz)$", "", source.resolve().name)
    name = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "repository"
    if not source.exists():
        raise OutriderError(f"{source} does not exist: give a repository, a folder or a source distribution")
    if source.is_dir():
        return name, from_commit(source, "HEAD") if (source / ".git").exists() else from_folder(source)
    with source.open("rb") as archive:
        return name, from_archive(archive, str(source))
