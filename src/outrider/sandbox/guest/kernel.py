"""The Python session: runs cells in one namespace, and shows a last expression's value."""

from __future__ import annotations

import _ast
import _signal as signal  # type: ignore[import-not-found]
import os
import sys

COMMANDS, STATUS = 60, 62
_FRAMES_SHOWN = 4
_sources: dict[str, str] = {}


def _run(source: str, name: str, namespace: dict[str, object]) -> None:
    tree = compile(source, name, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, _ast.Module)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
    exec(compile(tree, name, "exec", dont_inherit=True), namespace)
    if isinstance(last, _ast.Expr):
        sys.displayhook(
            eval(compile(_ast.Expression(last.value), name, "eval", dont_inherit=True), namespace)
        )


def _report(error: BaseException, name: str) -> None:
    """Be brief: the last few frames, and none for a mistake in a cell of one line."""
    import linecache
    import traceback

    for cell, source in _sources.items():
        linecache.cache[cell] = (len(source), None, source.splitlines(True), cell)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != "<string>"]
    lines = traceback.format_exception_only(type(error), error)
    if isinstance(error, SyntaxError):
        frames.append(traceback.FrameSummary(error.filename or name, error.lineno or 1, ""))
        lines = lines[-1:]
    if len(frames) > 1 or "\n" in _sources[name].strip():
        for frame in frames[-_FRAMES_SHOWN:]:
            place = "" if frame.filename == name else f"{frame.filename}, "
            print(f"{place}line {frame.lineno}: {frame.line}", file=sys.__stderr__)
    print("".join(lines), end="", file=sys.__stderr__)


def _perform(source: str, name: str, namespace: dict[str, object]) -> int:
    _sources[name] = source
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            _run(source, name, namespace)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) % 256
        print(leaving.code, file=sys.__stderr__)
    except KeyboardInterrupt:
        return 128 + int(signal.SIGINT)
    except BaseException as error:
        _report(error, name)
    else:
        return 0
    return 1


def serve() -> None:
    # Cells get a real __main__ of their own, so that pickle and dataclasses find what they define.
    main = sys.modules["__main__"] = type(sys)("__main__")
    pid = os.getpid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.set_inheritable(COMMANDS, False)
    os.set_inheritable(STATUS, False)
    with open(COMMANDS, "rb") as commands:
        while header := commands.readline():
            number, size = map(int, header.split())
            status = _perform(commands.read(size).decode(errors="replace"), f"<cell {number}>", vars(main))
            if os.getpid() != pid:
                os._exit(status)
            os.write(STATUS, b"%d %d\n" % (number, status))


if __name__ == "__main__":
    serve()
