"""Making tasks from a repository with tests: plant a bug, and keep it if the tests catch it."""

import hashlib
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any

from outrider import OutriderError
from outrider.envs.repair.mutations import Mutation, mutations
from outrider.envs.repair.patches import write_diff
from outrider.envs.repair.project import Project, Report
from outrider.envs.repair.protected import is_protected
from outrider.envs.repair.trees import File, Tree, git

SUITE_SECONDS = 600.0
_NOT_THE_PRODUCT = re.compile(r"^(docs?|examples?|scripts?|bench\w*|build|\.[^/]*)/|^(setup|noxfile)\.py$")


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
        return f"{self._name}-{hashlib.sha256(repr(bug).encode()).hexdigest()[:10]}"

    def attempt(self, bug: Bug, repository: Path) -> dict[str, Any] | None:
        """If the tests catch the bug, commit it and return its row in SWE-bench's format."""
        tree, path = self._project.tree, bug.path
        right = tree[path].data.decode()
        wrong = bug.mutation.apply(right)
        report = self._project.test([write_diff(path, right, wrong)], self._files, self._seconds)
        failing = sorted(test for test in self.passing if report.outcomes.get(test) == "failed")
        passing = sorted(self.passing & report.passed())
        # A bug that hangs, or stops the tests from loading, makes no task.
        if not failing or len(failing) + len(passing) < len(self.passing):
            return None
        name = self.instance_id(bug)
        return {
            "instance_id": name,
            "repo": self._name,
            "base_commit": _commit(repository, name, {**tree, path: File(wrong.encode(), tree[path].mode)}),
            "problem_statement": _statement(report, failing),
            "patch": write_diff(path, wrong, right),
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
