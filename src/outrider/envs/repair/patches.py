"""Diffs in git's form: writing one from two texts, and reading what one changes."""

import codecs
import re
from dataclasses import dataclass, field
from difflib import unified_diff

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_NO_NEWLINE = "\\ No newline at end of file\n"


@dataclass
class Change:
    """The lines `old`, from the index `start`, become `new`."""

    start: int
    old: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)


@dataclass
class FileDiff:
    """`before` is None for a new file, and `after` for a deleted one."""

    before: str | None
    after: str | None
    changes: list[Change] = field(default_factory=list)


def lines_of(text: str) -> list[str]:
    """Split as git does: a form feed or a lone carriage return ends no line."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def write_diff(path: str, old: str | None, new: str | None, executable: bool = False) -> str:
    """None stands for no file. The path must need no quoting."""
    if old == new:
        return ""
    diff = [f"diff --git a/{path} b/{path}\n"]
    if old is None or new is None:
        diff.append(f"{'new' if old is None else 'deleted'} file mode {100755 if executable else 100644}\n")
    end = "\t" if " " in path else ""
    before, after = (
        "/dev/null" if text is None else f"{side}/{path}{end}" for side, text in (("a", old), ("b", new))
    )
    for line in unified_diff(lines_of(old or ""), lines_of(new or ""), before, after):
        diff.append(line if line.endswith("\n") else f"{line}\n{_NO_NEWLINE}")
    return "".join(diff)


def read_diff(patch: str) -> list[FileDiff]:
    """Read a task's own patch. An agent's is never read back: it is written from files already checked."""
    files: list[FileDiff] = []
    lines, position, named = lines_of(patch), 0, False
    while position < len(lines):
        line, position = lines[position].rstrip("\r\n"), position + 1
        if line.startswith("diff --git "):
            names = line.removeprefix("diff --git ")
            path = _path(names[len(names) // 2 + 1 :])  # Right unless it is renamed, which says so below.
            files.append(FileDiff(path, path))
            named = True
        elif line.startswith("--- "):
            files += [] if named else [FileDiff(None, None)]
            files[-1].before, named = _path(line[4:]), False
        elif not files:
            continue
        elif line.startswith("+++ "):
            files[-1].after = _path(line[4:])
        elif line.startswith(("new file mode", "rename from ", "copy from ")):
            files[-1].before = _unquoted(line[12:]) if line.startswith("rename") else None
        elif line.startswith(("deleted file mode", "rename to ", "copy to ")):
            files[-1].after = None if line.startswith("deleted") else _unquoted(line.split(" ", 2)[2])
        elif hunk := _HUNK.match(line):
            position = _read_hunk(hunk, lines, position, files[-1].changes)
    return files


def changed_paths(patch: str) -> set[str]:
    return {path for file in read_diff(patch) for path in (file.before, file.after) if path}


def _read_hunk(hunk: re.Match[str], lines: list[str], position: int, changes: list[Change]) -> int:
    old_left, new_left = int(hunk[2] or 1), int(hunk[3] or 1)
    index, change = int(hunk[1]) - bool(old_left), None
    while (old_left > 0 or new_left > 0) and position < len(lines):
        mark, text = lines[position][0], lines[position][1:]
        position += 1
        if position < len(lines) and lines[position].startswith("\\"):
            text, position = text.removesuffix("\n"), position + 1
        if mark not in "+-":
            change = None
        else:
            if change is None:
                changes.append(change := Change(index))
            (change.new if mark == "+" else change.old).append(text)
        index += mark != "+"
        old_left -= mark != "+"
        new_left -= mark != "-"
    return position


def _path(name: str) -> str | None:
    name = _unquoted(name.partition("\t")[0])
    return None if name == "/dev/null" else name.partition("/")[2]


def _unquoted(name: str) -> str:
    if not (name.startswith('"') and name.endswith('"')):
        return name
    return codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode(errors="replace")
