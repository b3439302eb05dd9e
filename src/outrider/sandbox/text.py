"""Text as a model reads and changes it: clipped output, numbered lines and exact replacements."""

from outrider.core.errors import ToolError

_GAP = "\n[... cut ...]\n"


def clip(text: str, most: int) -> str:
    """Keep the start and the end, since an error usually comes last."""
    if len(text) <= most:
        return text
    head = (most - len(_GAP)) // 2
    return text[:head] + _GAP + text[len(text) - (most - len(_GAP) - head) :]


def encode(text: str) -> bytes:
    """A model can write half of a surrogate pair, which UTF-8 can't hold."""
    return text.encode(errors="replace")


def number_lines(path: str, data: bytes, start: int, end: int | None, most: int) -> str:
    if b"\0" in data[:8192]:
        raise ToolError(f"{path} is not a text file")
    # Only a line feed ends a line, as in compilers' and grep's numbering.
    count = data.count(b"\n") + (not data.endswith(b"\n") and bool(data))
    last = count if end is None or end == -1 else min(end, count)
    if not 1 <= start <= max(last, not count):
        raise ToolError(f"no such lines: {path} has {count}")
    shown: list[str] = []
    room = most - len(f"\n[... lines {count} to {count} not shown]")
    position = len(data) - len(data.split(b"\n", start - 1)[-1])
    for number in range(start, last + 1):
        begin, position = position, data.find(b"\n", position) + 1 or len(data)
        line = f"{number} " + data[begin:position].decode("utf-8-sig", errors="replace").rstrip("\r\n")
        if len(line) > room and shown:
            shown.append(f"[... lines {number} to {last} not shown]")
            break
        shown.append(clip(line, room))
        room -= len(line) + 1
    return "\n".join(shown)


def replace_once(path: str, data: bytes, old: str, new: str) -> bytes:
    """Work on bytes, so that the rest of the file stays as it was, whatever its encoding."""
    before, after = encode(old), encode(new)
    if not before:
        raise ToolError("give the text to replace")
    if b"\r" not in before + after and 0 < data.count(b"\r\n") == data.count(b"\n"):
        before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")
    if (first := data.find(before)) < 0:
        raise ToolError(f"that text is not in {path}")
    if data.find(before, first + 1) >= 0:
        raise ToolError(f"that text is in {path} more than once: include more of it")
    return data[:first] + after + data[first + len(before) :]
