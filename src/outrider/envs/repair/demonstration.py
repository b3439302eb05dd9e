"""The true fix, played with the agent's tools: find the code, then edit it."""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath

from outrider import Script, ToolCall
from outrider.envs.repair.patches import Change, lines_of, read_diff
from outrider.envs.repair.trees import Tree

_CONTEXT = 5


def demonstrate(prompt: str, patch: str, tree: Tree) -> Script:
    for file in read_diff(patch):
        if file.after is None:
            yield _shell("rm", "--", str(file.before))
            continue
        lines = lines_of(tree[file.before].data.decode(errors="replace")) if file.before else []
        if file.before not in (None, file.after):
            yield _shell("mkdir", "-p", "--", str(PurePosixPath(file.after).parent))
            yield _shell("mv", "--", str(file.before), file.after)
        if not lines:
            text = "".join(line for change in file.changes for line in change.new)
            yield ToolCall(name="create", arguments={"path": file.after, "text": text})
            continue
        # From the bottom up, so that the line numbers above stay true.
        for number, change in enumerate(reversed(file.changes)):
            yield from _look(prompt, file.after, lines, change, is_first=not number)
            old, new = _replacement(lines, change)
            yield ToolCall(name="edit", arguments={"path": file.after, "old": old, "new": new})
            lines[change.start : change.start + len(change.old)] = change.new
    yield "Fixed."


def _look(prompt: str, path: str, lines: list[str], change: Change, is_first: bool) -> Iterator[ToolCall]:
    """Search for a function that the report names, or else list the files and open one."""
    end = change.start + len(change.old)
    for start in range(min(change.start, len(lines) - 1), -1, -1):
        if found := re.match(r"\s*(?:async )?def (\w+)", lines[start]):
            if re.search(rf"\b{found[1]}\b", prompt):
                yield _shell("git", "grep", f"-A{max(end - start - 1, 2)}", f"def {found[1]}")
                return
            break
    if is_first:
        yield _shell("git", "ls-files")
    span = {"start": max(1, change.start + 1 - _CONTEXT), "end": min(len(lines), end + _CONTEXT)}
    yield ToolCall(name="view", arguments={"path": path, **span})


def _replacement(lines: list[str], change: Change) -> tuple[str, str]:
    """Take in neighbouring lines until the old text occurs only once."""
    text, end = "".join(lines), change.start + len(change.old)
    for reach in range(len(lines) + 1):
        above, below = (
            "".join(lines[max(0, change.start - reach) : change.start]),
            "".join(lines[end : end + reach]),
        )
        old, new = (above + "".join(middle) + below for middle in (change.old, change.new))
        if _margins(old) == _margins(new) and _occurs_once(old.strip(), text):
            return old.strip(), new.strip()
        if _occurs_once(old, text):
            break
    return old, new


def _margins(text: str) -> tuple[str, str]:
    return text.removesuffix(text.lstrip()), text.removeprefix(text.rstrip())


def _occurs_once(part: str, text: str) -> bool:
    return bool(part) and text.find(part) == text.rfind(part)


def _shell(*words: str) -> ToolCall:
    return ToolCall(name="shell", arguments={"command": shlex.join(words)})
