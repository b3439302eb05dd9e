"""Runs in two sandboxes: `serve` beside the patched code, and `connect` beside its tests.

The tests import stand-ins for the repository's modules, and each use of one crosses two pipes as JSON.
Plain data is copied, and any other object stays where it is. The patched code can use what a test
has handed it, and can reach nothing else there: not pytest, the expected values or the report.
Like `run_tests`, it must load in Python 3.6.
"""

import builtins
import collections
import contextlib
import datetime
import decimal
import fractions
import importlib
import io
import json
import operator
import os
import pathlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any

PIPES = "/opt/pipes"
MAX_MESSAGE_BYTES = 2**26
_CONTAINERS: Any = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_BASES: Any = (bool, int, float, str, bytes, dict, *_CONTAINERS.values())
_TIMES = "year month day hour minute second microsecond tzinfo"
_RECORDS: Any = {
    kind: operator.attrgetter(*fields.split())
    for kind, fields in {
        complex: "real imag",
        range: "start stop step",
        slice: "start stop step",
        fractions.Fraction: "numerator denominator",
        datetime.datetime: _TIMES,
        datetime.date: "year month day",
        datetime.time: "hour minute second microsecond tzinfo",
        datetime.timedelta: "days seconds microseconds",
    }.items()
}
_RECORDS.update(dict.fromkeys([decimal.Decimal, pathlib.PosixPath], lambda value: [str(value)]))
_RECORDS[datetime.timezone] = lambda value: [value.utcoffset(None)]
_TYPES = {kind.__name__: kind for kind in (*_BASES, *_RECORDS, object, type(None))}
_TYPES.update(
    (name, kind)
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, (Exception, SystemExit))
)
_UNARY = "len iter next str repr bool hash int float abs reversed"
_BINARY = "eq ne lt le gt ge add sub mul truediv floordiv mod pow and or xor"


def _as_plain(value: Any) -> Any:
    """Return the built-in value that an object, such as a named tuple or a NumPy number, also is."""
    if type(value).__module__ == "numpy":
        return value.tolist()
    base: Any = next((base for base in (*_BASES, *_RECORDS) if isinstance(value, base)), None)
    if base in _RECORDS:
        return base(*_RECORDS[base](value))
    return str.__str__(value) if base is str else base(value) if base else NotImplemented


def _public(module: Any) -> "list[str]":
    return list(getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")]))


def _guarded(action: Any) -> Any:
    """Private names lead to the interpreter, and so do the public ones of a generator or a module."""

    def guarded(owner: Any, name: str, *value: Any) -> Any:
        is_closed = type(owner).__module__.partition(".")[0] in ("builtins", "_pytest", "pluggy")
        if type(name) is not str or name.startswith("_") or (is_closed and type(owner) is not FunctionType):
            raise AttributeError(name)
        return action(owner, name, *value)

    return guarded


_HARMLESS = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": _guarded(getattr),
    "setattr": _guarded(setattr),
    **{name: getattr(builtins, name) for name in _UNARY.split()},
}
_EVERYTHING = {
    **_HARMLESS,
    **{action.__name__: action for action in (getattr, setattr, delattr, isinstance)},
    **{name: getattr(operator, f"__{name}__") for name in f"{_BINARY} getitem setitem delitem".split()},
    "import": importlib.import_module,
    "plain": _as_plain,
    "public": _public,
}


class Peer:
    """One end of the pipes. `allowed` is all that the other end can have done here."""

    def __init__(self, incoming: Any, outgoing: Any, allowed: Any) -> None:
        self._incoming, self._outgoing, self._allowed = incoming, outgoing, allowed
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Any] = {}

    def ask(self, action: str, *arguments: Any) -> Any:
        self._send(["ask", action, self._pack(list(arguments))])
        _, failed, value, changed, printed = self.listen()
        sys.stdout.write(printed)
        for place, after in self._unpack(changed):
            # As if the function had been given the list, dict or set itself.
            before = arguments[1][place]
            if type(before) in (list, dict, set):
                before.clear()
                (before.extend if type(before) is list else before.update)(after)
        if not failed:
            return self._unpack(value)
        kind, text, error = self._unpack(value)
        if not _is_error(kind) or (issubclass(kind, StopIteration) and action != "next"):
            kind = RuntimeError
        failure = kind.__new__(kind, text)
        vars(failure)["_original"] = error
        raise failure

    def listen(self) -> Any:
        """Do what is asked, until a reply comes."""
        while True:
            try:
                message = json.loads(self._incoming.readline(MAX_MESSAGE_BYTES).decode())
            except ValueError:
                os._exit(0)  # The other end has gone. No test may catch that.
            if message[0] != "ask":
                return message
            self._answer(message[1], message[2])

    def _answer(self, action: str, packed: Any) -> None:
        changed, printed = [], io.StringIO()
        try:
            arguments = self._unpack(packed)
            passed = enumerate(arguments[1] if action == "call" else ())
            given = [(at, each, self._pack(each)) for at, each in passed if type(each) in (list, dict, set)]
            with contextlib.redirect_stdout(printed):
                failed, value = False, self._pack(self._allowed[action](*arguments))
            changed = [(at, each) for at, each, before in given if self._pack(each) != before]
        except BaseException as error:
            failed, value = True, self._pack([type(error), str(error), error])
        self._send(["reply", failed, value, self._pack(changed), printed.getvalue()])

    def _send(self, message: Any) -> None:
        self._outgoing.write(json.dumps(message).encode() + b"\n")
        self._outgoing.flush()

    def _pack(self, value: Any) -> Any:
        kind: Any = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind in (int, bytes):
            return [kind.__name__, hex(value) if kind is int else value.hex()]
        if kind in (dict, collections.OrderedDict, collections.defaultdict):
            return ["dict", [[self._pack(key), self._pack(item)] for key, item in value.items()]]
        if kind in _CONTAINERS.values() or kind in _RECORDS:
            return [kind.__name__, list(map(self._pack, _RECORDS.get(kind, list)(value)))]
        if kind is Remote:
            return ["yours", vars(value)["_number"]]
        if value is NotImplemented or (kind is type and _TYPES.get(value.__name__) is value):
            return ["type", getattr(value, "__name__", "")]
        self._lent[id(value)] = value
        if _is_error(value):
            bases = [self._pack(base) for base in value.__bases__ if _is_error(base)]
            return ["error", [id(value), value.__name__, bases]]
        return ["mine", id(value)]

    def _unpack(self, packed: Any) -> Any:
        if not isinstance(packed, list):
            return packed
        name, body = packed
        if name in ("int", "bytes"):
            return int(body, 16) if name == "int" else bytes.fromhex(body)
        if name == "dict":
            return {self._unpack(key): self._unpack(item) for key, item in body}
        if name == "type":
            return _TYPES.get(body, NotImplemented)
        if name == "yours":
            return self._lent[body]
        if name == "mine":
            return self._borrowed.setdefault(body, Remote(self, body))
        if name == "error":
            number, title, bases = body
            if number not in self._borrowed:
                parents = tuple(filter(_is_error, map(self._unpack, bases)))
                self._borrowed[number] = type(title, parents or (Exception,), {"__getattr__": _of_original})
            return self._borrowed[number]
        items = map(self._unpack, body)
        kind: Any = _TYPES[name]
        return kind(*items) if kind in _RECORDS else _CONTAINERS[name](items)


def _is_error(kind: Any) -> bool:
    """Not pytest's own signals, by which a test would be skipped."""
    return issubclass(type(kind), type) and issubclass(kind, (Exception, SystemExit))


def _of_original(error: Any, name: str) -> Any:
    return getattr(vars(error).get("_original"), name)


def _steers_pytest(name: str) -> bool:
    return "pytest" in name or (name.startswith("__") and name not in ("__name__", "__version__", "__doc__"))


def _ask(remote: Any, action: str, *arguments: Any) -> Any:
    return vars(remote)["_peer"].ask(action, remote, *arguments)


class Remote:
    """Stands for an object at the other end."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __getattr__(self, name: str) -> Any:
        if _steers_pytest(name):
            raise AttributeError(name)
        return _ask(self, "getattr", name)

    def __call__(*arguments: Any, **keywords: Any) -> Any:
        return _ask(arguments[0], "call", arguments[1:], keywords)

    def __enter__(self) -> Any:
        return _ask(self, "getattr", "__enter__")()

    def __exit__(self, *failure: Any) -> Any:
        return _ask(self, "getattr", "__exit__")(*failure[:2], None)

    def __instancecheck__(self, value: Any) -> Any:
        return type(value) is Remote and _ask(value, "isinstance", self)

    def __mro_entries__(self, bases: Any) -> "tuple[()]":
        return ()  # A test's own subclass can't work, and the rest of its file may.


def _forwarded(action: str) -> Any:
    return lambda self, *arguments: _ask(self, action, *arguments)


def _compared(action: str, reflected: bool) -> Any:
    """A test's own value, which may be the expected one, is never sent: the object's value comes to it."""

    def method(self: Any, other: Any) -> Any:
        if type(other) is Remote:
            return _ask(self, action, other)
        plain = _ask(self, "plain")
        if plain is NotImplemented or type(plain) is Remote:
            return NotImplemented
        return _EVERYTHING[action](*((other, plain) if reflected else (plain, other)))

    return method


for _action in f"{_UNARY} setattr delattr getitem setitem delitem".split():
    setattr(Remote, f"__{_action}__", _forwarded(_action))
for _action in _BINARY.split():
    setattr(Remote, f"__{_action}__", _compared(_action, False))
    setattr(Remote, f"__r{_action}__", _compared(_action, True))


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        remote = vars(self).get("__remote__")
        if name == "__all__":
            return [each for each in _ask(remote, "public") if not _steers_pytest(each)]
        return getattr(remote, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or type(value) is ModuleType:
            vars(self)[name] = value
        elif type(value) is not _Module:
            setattr(vars(self)["__remote__"], name, value)


class _Importer:
    def __init__(self, peer: Peer, files: "list[str]") -> None:
        self._peer, self._files = peer, set(map(os.path.realpath, files))

    def find_spec(self, name: str, path: Any, target: Any = None) -> "ModuleSpec | None":
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or os.path.realpath(spec.origin or "") not in self._files:
            return None
        spec.loader = self
        return spec  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__remote__"] = self._peer.ask("import", module.__name__)


def connect(files: "list[str]") -> None:
    """From now on, a module in one of these files is imported at the other end."""
    calls = pathlib.Path(PIPES, "calls").open("wb")  # noqa: SIM115
    peer = Peer(pathlib.Path(PIPES, "replies").open("rb"), calls, _HARMLESS)  # noqa: SIM115
    sys.meta_path.insert(0, _Importer(peer, files))


def serve(roots: "list[str]") -> None:
    sys.dont_write_bytecode = True
    sys.path[:1] = roots
    # A `with` over several lines would need Python 3.9.
    calls, replies = pathlib.Path(PIPES, "calls"), pathlib.Path(PIPES, "replies")
    with calls.open("rb") as incoming, replies.open("wb") as outgoing:
        Peer(incoming, outgoing, _EVERYTHING).listen()


if __name__ == "__main__":
    serve(sys.argv[1:])
