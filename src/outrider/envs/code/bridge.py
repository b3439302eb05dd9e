"""Runs in two sandboxes: `serve` beside the solution, and `check` beside the tests.

Calls cross two pipes as JSON. `unpack` builds only Python's own types, so nothing that the solution
defines ever runs where the tests and their verdict are. It starts twice for each episode, so it does
without pathlib and typing.
"""

# ruff: noqa: PTH123
from __future__ import annotations

import builtins
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any, NoReturn

PIPES = "/opt/pipes"
MAX_MESSAGE_BYTES = 2**24
CALLED, PASSED, BROKEN = "called", "passed", "broken:"
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Opaque:
    """Stands for an object that is not plain data, such as a match: true or false, and equal to nothing."""

    def __init__(self, truth: object) -> None:
        self._truth = bool(truth)

    def __bool__(self) -> bool:
        return self._truth


def pack(value: Any, strict: bool = False) -> Any:
    """Turn a value into JSON's types. A subclass, such as a Counter, goes as its base."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):
        return ["int", hex(value)]  # Python limits the length of decimal numbers.
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[pack(key, strict), pack(item, strict)] for key, item in value.items()]]
    for name, kind in (*_CONTAINERS.items(), ("iterator", Iterator)):
        if isinstance(value, kind):
            return [name, [pack(item, strict) for item in value]]
    if isinstance(value, range | type({}.keys()) | type({}.values()) | type({}.items())):
        return pack(iter(value), strict)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return pack(value.tolist(), strict)
    if strict and not isinstance(value, Opaque):
        raise TypeError(f"they pass a {type(value).__name__}, and only plain data can reach the solution")
    return ["opaque", bool(value)]


def unpack(packed: Any) -> Any:
    if not isinstance(packed, list):
        return packed
    name, body = packed
    if name == "int":
        return int(body, 16)
    if name == "complex":
        return complex(*body)
    if name == "bytes":
        return bytes.fromhex(body)
    if name == "dict":
        return {unpack(key): unpack(item) for key, item in body}
    if name == "opaque":
        return Opaque(body)
    items = [unpack(item) for item in body]
    return iter(items) if name == "iterator" else _CONTAINERS[name](items)


def serve(file: str) -> NoReturn:
    """Answer calls to a file's functions until the tests end."""
    with open(f"{PIPES}/calls", "rb") as calls, open(f"{PIPES}/replies", "wb") as replies:
        _silence()
        solution = sys.modules["solution"] = ModuleType("solution")
        with open(file, "rb") as source:
            exec(compile(source.read(), file, "exec", dont_inherit=True), vars(solution))
        for line in calls:
            name, arguments, keywords = unpack(json.loads(line))
            function = getattr(solution, name)
            try:
                _send(replies, [None, function(*arguments, **keywords)])
            except Exception as error:
                kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
                _send(replies, [kind.__name__, str(error)])
    os._exit(0)


def check(given: str, functions: list[str], tests: str) -> NoReturn:
    """Run the tests with a stand-in for each function, and print how far they got."""
    remote = _Remote(open(f"{PIPES}/calls", "wb"), open(f"{PIPES}/replies", "rb"))  # noqa: SIM115
    scope: dict[str, Any] = {"__name__": "tests"}
    try:
        exec(compile(given, "given", "exec", dont_inherit=True), scope)
        scope.update({name: remote.function(name) for name in functions})
        exec(compile(tests, "tests", "exec", dont_inherit=True), scope)
    except BaseException as error:
        remote.end("" if remote.called else f"{BROKEN} {error!r}")
    remote.end(PASSED if remote.called else f"{BROKEN} they never call {', '.join(functions)}")


class _Remote:
    def __init__(self, calls: IO[bytes], replies: IO[bytes]) -> None:
        self._calls, self._replies = calls, replies
        self._verdict = os.dup(1)
        self.called = False
        _silence()

    def function(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._call([name, arguments, keywords])

    def end(self, verdict: str) -> NoReturn:
        """Exit at once, so that a test which catches every exception can't go on."""
        os.write(self._verdict, verdict.encode(errors="replace"))
        os._exit(0)

    def _call(self, call: list[Any]) -> Any:
        try:
            message = json.dumps(pack(call, strict=True))
        except TypeError as error:
            self.end(f"{BROKEN} {error}")
        if not self.called:
            self.called = True
            os.write(self._verdict, f"{CALLED}\n".encode())
        try:
            self._calls.write(f"{message}\n".encode())
            self._calls.flush()
            raised, value = unpack(json.loads(self._replies.readline(MAX_MESSAGE_BYTES)))
            if raised is None:
                return value
            # That one would end a test's loop over `map` as if it were complete.
            kind: Any = RuntimeError if raised == "StopIteration" else getattr(builtins, raised)
            failure = kind.__new__(kind, str(value)) if issubclass(kind, Exception) else self.end("")
        except Exception:  # The solution has died, or has sent something else.
            self.end("")
        raise failure


def _send(pipe: IO[bytes], value: Any) -> None:
    pipe.write(f"{json.dumps(pack(value))}\n".encode())
    pipe.flush()


def _silence() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1])
    check(**json.load(sys.stdin))
