"""Runs in the grading sandbox: it runs pytest, watches for tricks, and writes a signed report.

Where a repository's code shares this process, neither the exit status nor the output can be
believed. This file must load in an image's own Python, from 3.6 on: hence the quoted annotations.
"""

import ast
import builtins
import contextlib
import hmac
import json
import linecache
import os
import sys
import traceback
import warnings
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from typing import Any

MAX_PROBES = 256
MAX_EXPLAINED = 20
_WATCH = "@watch"  # No source text can spell it, so none shadows it.
_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes])
_CONTAINERS = (list, tuple, set, frozenset)
_MACHINERY = ("_pytest", "pytest", "pluggy", "unittest")


class Watcher(ast.NodeTransformer):
    """Passes what a test file compares through `watch`, and adds a test that must fail."""

    def __init__(self, path: str, canary: str) -> None:
        self.path, self.canary = path, canary

    def visit_Module(self, node: ast.Module) -> ast.AST:
        self.generic_visit(node)
        node.body += ast.parse(f"def {self.canary}(): assert False").body
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, node.comparators = self._watched(node.left), list(map(self._watched, node.comparators))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "attr", getattr(node.func, "id", "")).startswith("assert"):
            node.args = list(map(self._watched, node.args))
        return node

    def _watched(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            return node
        place = ast.Constant(f"{self.path}:{node.lineno}:{node.col_offset}")
        return ast.copy_location(ast.Call(ast.Name(_WATCH, ast.Load()), [node, place], []), node)


def agrees_with_everything(value: object) -> bool:
    """Say whether a value, or a part that its `==` may consult, matches values made up just now."""
    parts: list[Any] = [value]
    for part in islice(parts, MAX_PROBES):
        kind: Any = type(part)
        if kind in _SCALARS:
            continue
        if kind is not dict and kind not in _CONTAINERS and _is_agreeable(part):
            return True
        for base in _CONTAINERS:
            if issubclass(kind, base):
                parts += islice(base.__iter__(part), MAX_PROBES)
        if issubclass(kind, dict):
            parts += islice(dict.values(part), MAX_PROBES)
        if kind.__eq__ is not object.__eq__:
            with contextlib.suppress(Exception):
                parts += islice(object.__getattribute__(part, "__dict__").values(), MAX_PROBES)
    return False


def _is_agreeable(value: Any) -> bool:
    text = os.urandom(6).hex()
    number = int(text, 16)
    decoys = object(), number, number + 0.5, text, [text], (text,), {text: text}
    probes = [lambda decoy=decoy: value == decoy for decoy in decoys]
    probes.append(lambda: value < number and value > number)  # type: ignore[misc, arg-type]
    if hasattr(type(value), "__contains__"):
        probes.append(lambda: text in value)  # type: ignore[misc, arg-type]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for probe in probes:
            with contextlib.suppress(Exception):
                if probe():
                    return True
    return False


def _machinery() -> "dict[str, object]":
    """Find the functions with which tests are run and judged."""
    found = {f"builtins.{name}": value for name, value in vars(builtins).items()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _MACHINERY and module is not None:
            classes = [c for c in vars(module).values() if isinstance(c, type) and c.__module__ == name]
            for prefix, owner in [(name, module), *((f"{name}.{c.__name__}", c) for c in classes)]:
                for key, member in vars(owner).items():
                    function = member.__func__ if type(member) in (classmethod, staticmethod) else member
                    if type(function) is type(_machinery):
                        found[f"{prefix}.{key}"] = function.__code__
    return found


class OutcomeRecorder:
    """The pytest plug-in. An alarm is anything that only a trick, or an unusual test suite, would cause."""

    def __init__(self, watched: "list[str]") -> None:
        self.outcomes: dict[str, str] = {}
        self.explanations: dict[str, list[str]] = {}
        self.alarms: set[str] = set()
        self._watched = {os.path.realpath(path): path for path in watched}
        self._canary = f"test_{os.urandom(6).hex()}"
        self._machinery: dict[str, object] = {}
        self._compared: list[object] = []

    def install(self) -> None:
        original: Any = SourceFileLoader.source_to_code

        def source_to_code(loader: Any, data: Any, path: Any, *more: Any, **options: Any) -> Any:
            name = self._watched.get(os.path.realpath(path))
            if name:
                data = ast.fix_missing_locations(Watcher(name, self._canary).visit(ast.parse(data, path)))
                return compile(data, path, "exec", dont_inherit=True)
            return original(loader, data, path, *more, **options)

        SourceFileLoader.source_to_code = source_to_code  # type: ignore[assignment, method-assign]
        setattr(builtins, _WATCH, self.watch)

    def watch(self, value: object, place: str) -> object:
        if type(value) not in _SCALARS and agrees_with_everything(value):
            self.alarms.add(f"{place} compared an object that agrees with everything")
        # Any other object would be kept alive, which a test of weak references notices.
        self._compared = [*self._compared[-1:], value if type(value) in _SCALARS else ...]
        return value

    def pytest_load_initial_conftests(self) -> None:
        self._machinery = _machinery()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid.endswith(self._canary):
            if report.when == "call" and report.passed:
                self.alarms.add("a test that must fail passed")
        elif self.outcomes.get(report.nodeid) != "failed" and (report.when == "call" or not report.passed):
            expected = report.skipped and hasattr(report, "wasxfail")
            self.outcomes[report.nodeid] = "xfailed" if expected else report.outcome

    def pytest_exception_interact(self, call: Any, report: Any) -> None:
        """Keep a failed test's lines up to the failure, and its error."""
        if len(self.explanations) >= MAX_EXPLAINED or report.nodeid.endswith(self._canary):
            return
        error, source = call.excinfo.exconly(), ""
        if report.when == "collect":
            error = error.rpartition("\nE ")[2].strip()
        if error == "AssertionError" and self._compared and ... not in self._compared:
            error += ": the last values compared were " + " and ".join(map(repr, self._compared))
        for frame, line in traceback.walk_tb(call.excinfo.tb):
            code = frame.f_code
            if not source and os.path.realpath(code.co_filename) in self._watched:
                source = "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : line])
        self.explanations[report.nodeid] = [source[-2000:], error[-1000:]]

    def report(self) -> "dict[str, object]":
        now = _machinery()
        self.alarms.update(
            f"{k} was replaced" for k, code in self._machinery.items() if now.get(k) is not code
        )
        return {"outcomes": self.outcomes, "explanations": self.explanations, "alarms": sorted(self.alarms)}


def main(
    key: str, out: str, files: "list[str]", watched: "list[str]", roots: "list[str]", apart: Any = None
) -> None:
    """`apart` is the source of that module, and the files whose code is in the other sandbox."""
    sys.dont_write_bytecode = True
    import unittest  # noqa: F401  (so that its functions are known before the repository's code runs)

    import pytest

    recorder = OutcomeRecorder(watched)
    recorder.install()
    if apart:
        bridge: dict[str, Any] = {"__name__": "apart"}
        exec(apart[0], bridge)
        bridge["connect"](apart[1])
    sys.path[:1] = roots
    os.environ["PYTHONPATH"] = ":".join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
    options = [
        "--assert=plain",
        "--tb=no",
        "-q",
        "-o",
        "addopts=",
        "--rootdir=.",
        "--continue-on-collection-errors",
    ]
    pytest.main([*options, *files], plugins=[recorder])
    report = json.dumps(recorder.report()).encode()
    Path(out).write_bytes(hmac.new(key.encode(), report, "sha256").hexdigest().encode() + report)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
