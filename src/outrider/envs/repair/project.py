"""A repository and where it runs: the agent's sandbox, and a fresh one for each run of the tests."""

import hmac
import io
import json
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from outrider import ToolError
from outrider.envs.repair import apart, run_tests
from outrider.envs.repair.patches import changed_paths
from outrider.envs.repair.tasks import IMPORT_ROOTS, Instance, is_protected, is_test
from outrider.envs.repair.trees import File, Tree, from_archive, prepare, put
from outrider.envs.sandboxed import pipe_folder, run_pair
from outrider.sandbox import Result, Sandbox, SandboxLimits
from outrider.sandbox.types import WORK

DISK_MB = 1024
TESTBED = "/testbed"
"""Where the images of SWE-bench and SWE-Gym keep the repository."""
_PATH = 'PATH="/opt/miniconda3/envs/testbed/bin:$PATH"'
_RUNNER = Path(run_tests.__file__).read_bytes()
_APART = Path(apart.__file__).read_text(encoding="utf-8")
_COMMIT = (
    "git init -q . && git config user.name agent && git config user.email agent@localhost"
    " && git add -Af && git commit -qm Start --allow-empty"
)


class Report(BaseModel):
    """A test that never ran has no outcome. `log` is for people, and decides nothing."""

    outcomes: dict[str, str] = {}
    explanations: dict[str, tuple[str, str]] = {}
    alarms: set[str] = set()
    log: str = ""

    def passed(self) -> set[str]:
        return {name for name, outcome in self.outcomes.items() if outcome == "passed"}

    def last_words(self) -> str:
        errors = [f"{name}: {error}" for name, (_, error) in self.explanations.items()]
        return " ".join((errors[0][:400] if errors else self.log[-400:]).split())


@dataclass(frozen=True)
class Project:
    tree: Tree
    limits: SandboxLimits
    packages: Sequence[str] = ()
    image: Path | None = None
    mounts: dict[str, Path] = field(default_factory=dict)

    def workspace(self, hidden: Collection[str]) -> Sandbox:
        """Open the agent's sandbox: the files that are not hidden, in a history of one commit."""
        with self._opening({path: file for path, file in self.tree.items() if path not in hidden}) as box:
            prepare(box, _COMMIT)
            box.shell(f"export {_PATH} PYTHONPATH={':'.join(self._roots())}${{PYTHONPATH:+:$PYTHONPATH}}")
        return box

    def test(self, patches: Sequence[str], files: Sequence[str], seconds: float) -> Report:
        """Apply the patches in a fresh sandbox and run pytest on the files, or on all that it finds."""
        watched = sorted({*files, *filter(is_test, self.tree)})
        return self._test(patches, seconds, files=files, watched=watched)

    def test_apart(self, instance: Instance, patch: str, seconds: float) -> Report:
        """Run a task's tests in one sandbox, and the patched code in another that lacks them."""
        fixed, hidden = changed_paths(instance.patch), instance.hidden_files(self.tree)
        modules = sorted(path for path in {*self.tree, *fixed} - hidden if path.endswith(".py"))
        source = [path for path in modules if not is_protected(path, False, fixed)]
        # An empty file lets the tests find a module that the fix adds.
        tree = {**dict.fromkeys(source, File(b"")), **self.tree}
        shown = {path: file for path, file in self.tree.items() if path not in hidden}
        with pipe_folder() as pipes:
            ours = replace(self, tree=tree, mounts=self.mounts | {apart.PIPES: pipes})
            with ours._opening(shown) as theirs, theirs:
                if failure := _apply(theirs, [patch]):
                    return failure
                theirs.write("/tmp/apart.py", _APART)
                serve = f'{_PATH} exec python3 /tmp/apart.py "$@" >/dev/null 2>&1'
                server = partial(theirs.run, ["sh", "-c", serve, "sh", *self._roots()], timeout=seconds)
                job = {"files": instance.test_files(), "watched": [], "apart": [_APART, source]}
                return ours._test([instance.test_patch], seconds, server, **job)

    def _test(
        self, patches: Sequence[str], seconds: float, server: Callable[[], Result] | None = None, **job: Any
    ) -> Report:
        with self._opening(self.tree) as box, box:
            if failure := _apply(box, patches):
                return failure
            key, out = secrets.token_hex(), f"/tmp/{secrets.token_hex(8)}"
            job |= {"key": key, "out": out, "roots": self._roots()}
            box.write(f"{out}.py", _RUNNER)
            tests = partial(box.run, ["sh", "-c", f"{_PATH} exec python3 {out}.py"], json.dumps(job), seconds)
            result = run_pair(server, tests) if server else tests()
            log = f"not done in {seconds:g} s" if result.timed_out else result.output + result.stderr
            try:
                signed = box.read(out)
            except ToolError:
                return Report(log=log)
        signature, body = signed[:64], signed[64:]
        if not hmac.compare_digest(signature, hmac.new(key.encode(), body, "sha256").hexdigest().encode()):
            return Report(log="the report was forged")
        try:
            return Report.model_validate(json.loads(body) | {"log": log})
        except (ValueError, TypeError, RecursionError):  # The patch has broken what writes it.
            return Report(log="the report can't be read")

    @contextmanager
    def _opening(self, tree: Tree) -> Iterator[Sandbox]:
        """Close the sandbox only if the block fails."""
        # An image brings its own pytest, for its own Python.
        packages = [*self.packages, *([] if self.image else ["pytest"])]
        box = Sandbox(self.image, self.limits, self.mounts, packages)
        try:
            put(tree, box)
            yield box
        except BaseException:
            box.close()
            raise

    def _roots(self) -> list[str]:
        """The repository is never installed, so its code is imported from where it lies."""
        found = (root for root in IMPORT_ROOTS if any(path.startswith(root) for path in self.tree))
        return [
            f"{WORK}/{root}".rstrip("/")
            for root in found
            if not root or f"{root}__init__.py" not in self.tree
        ]


def _apply(box: Sandbox, patches: Sequence[str]) -> Report | None:
    for patch in filter(None, patches):
        applied = box.run(["git", "apply", "--whitespace=nowarn"], patch, timeout=60)
        if applied.exit_code != 0:
            return Report(log=f"a patch doesn't apply: {applied.stderr}")
    return None


def testbed(image: Path, limits: SandboxLimits) -> Tree:
    """Take an image's repository as it lies, with whatever was built in it."""
    with Sandbox(image, limits) as box:
        prepare(box, f"tar -cf /tmp/tree.tar --exclude=.git -C / {TESTBED[1:]}")
        return from_archive(io.BytesIO(box.read("/tmp/tree.tar")), f"{TESTBED} in {image}")
