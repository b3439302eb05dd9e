"""Proves from a chat template's source that what it writes for a turn depends on few other turns.

Trying a template can't show this, since it may change its ways at turn 100 or at some word. So each
expression is given a kind, and a template that does anything not allowed here gets no proof.

Allowed: one loop over the turns that writes text. It may look at the first turns, a turn's neighbours,
whether its place is odd, and how it lies to either end or to a *mark*. A mark is the place of the first or
last turn that passes a test, such as Qwen's last user message, and a silent loop finds it. Only text after
the loop may look at the last turns, or at whether a reply is to be opened.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from jinja2 import TemplateError, nodes

from outrider.models.chat.template import parse_template

_HAS_MEMORY = {"cycler", "joiner", "lipsum", "self", "random"}
_ITERATORS = {"map", "select", "reject", "selectattr", "rejectattr", "unique", "items", "batch", "slice"}
_ITERATORS |= {"reverse"}


@dataclass(frozen=True)
class Locality:
    """`reach` is the farthest that the template looks, in turns. The rest are expressions in its terms."""

    reach: int
    marks: tuple[str, ...]
    flags: tuple[str, ...]
    """What is set together with a mark, such as that one was found."""


@lru_cache(maxsize=64)
def prove_local(source: str) -> Locality | None:
    try:
        return _Proof().of(parse_template(source))
    except (_UnprovenError, TemplateError, RecursionError):
        return None


class _UnprovenError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _UnprovenError


_Kind = Literal[
    "plain",  # It depends on no turn but those in reach.
    "turn",  # One message in reach, which is plain.
    "text",  # Its content, which is plain too.
    "number",  # It may depend on a turn's place.
    "turns",  # The list of messages, or a slice of it.
    "loop",  # Jinja's `loop`, over the turns.
    "ending",  # `add_generation_prompt`, which only the text after the turns may read.
    "new",  # A namespace that has no name yet. A second name would hide writes to it.
    "namespace",
    "macro",
    "unknown",  # Any use of it ends the proof.
]


@dataclass(frozen=True)
class _Value:
    """A number is the sum of its `terms` (`here`, `end` and marks, each with a sign), give or take `slack`.

    A list of turns, and a loop over it, have the terms of the loop's count.
    """

    kind: _Kind
    terms: dict[str, int] = field(default_factory=dict)
    slack: int = 0
    holds: Any = None
    """A namespace's fields, or a macro's node."""

    @property
    def is_plain(self) -> bool:
        return self.kind in ("plain", "turn", "text", "number") and not self.terms

    def plus(self, other: "_Value", sign: int) -> "_Value":
        _require(self.kind == other.kind == "number")
        sums = {
            key: self.terms.get(key, 0) + sign * other.terms.get(key, 0) for key in self.terms | other.terms
        }
        return _Value("number", {key: n for key, n in sums.items() if n}, self.slack + other.slack)

    def either(self, other: "_Value") -> "_Value":
        if (self.kind, self.terms) == (other.kind, other.terms) and self.holds is other.holds:
            return replace(self, slack=max(self.slack, other.slack))
        return _PLAIN if self.is_plain and other.is_plain else _UNKNOWN


_Scope = dict[str, _Value]
_PLAIN, _UNKNOWN, _TURN = _Value("plain"), _Value("unknown"), _Value("turn")
_HERE, _END, _BACKWARDS = {"here": 1}, {"end": 1}, {"end": 1, "here": -1}


class _Proof:
    """Follows every path through a template, and raises `_UnprovenError` at the first doubt."""

    def __init__(self) -> None:
        self.reach, self.root = 1, _Scope()
        self.inside: list[Any] = []
        """What is open: `turns`, `search`, `loop`, `block`, `capture`, or a macro's call."""
        self.has_written = False
        self.found: dict[tuple[str, str], _Scope] = {}
        self.searching: list[nodes.Node] = []
        """The writes of the open search, and the reads of its flags that guard them."""

    def of(self, template: nodes.Template) -> Locality:
        scope = {"messages": _Value("turns", _HERE), "add_generation_prompt": _Value("ending")}
        self.run(template.body, scope)
        _require(all(scope[name].holds is fields for (name, _), fields in self.found.items()))
        is_mark = {f"{name}.{key}": bool(fields[key].terms) for (name, key), fields in self.found.items()}
        marks = tuple(filter(is_mark.get, is_mark))
        return Locality(self.reach, marks, tuple(name for name in is_mark if name not in marks))

    def run(self, body: list[nodes.Node], scope: _Scope) -> None:
        for node in body:
            self.root = self.root if self.inside else scope
            match node:
                case nodes.Output():
                    self.plain(scope, *node.nodes)
                    if "turns" in self.inside and "capture" not in self.inside and not _only_raises(node):
                        _require("search" not in self.inside)
                        self.has_written = True
                case nodes.If():
                    self.branch([node, *node.elif_], node.else_, scope)
                case nodes.For(recursive=False):
                    self.loop(node, scope)
                case nodes.Assign() if self.is_searching(node):
                    value = self.looks(self.value(node.node, scope))
                    _require(
                        isinstance(node.node, nodes.Const) or (value.kind, value.terms) == ("number", _HERE)
                    )
                case nodes.Assign():
                    # An iterator would remember how far earlier turns had read it.
                    _require(self.inside or getattr(node.node, "name", None) not in _ITERATORS)
                    self.assign(node.target, self.value(node.node, scope), scope)
                case nodes.AssignBlock(filter=None):
                    self.within(["capture"], node.body, scope)
                    self.assign(node.target, _PLAIN, scope)
                case nodes.With(targets=[]):
                    self.within(["block"], node.body, scope)
                case nodes.Macro() if not self.inside:
                    scope[node.name] = _Value("macro", holds=node)
                case nodes.Break() | nodes.Continue():
                    _require("loop" in self.inside or isinstance(node, nodes.Continue))
                case _:
                    raise _UnprovenError

    def within(self, what: list[Any], body: list[nodes.Node], scope: _Scope) -> None:
        self.inside += what
        self.run(body, dict(scope))
        del self.inside[-len(what) :]

    def branch(self, cases: list[nodes.If], otherwise: list[nodes.Node], scope: _Scope) -> None:
        if not cases:
            return self.run(otherwise, scope)
        test = cases[0].test
        self.condition(test, scope)
        # Content is always text, so the branches for images are never taken.
        if (
            isinstance(test, nodes.Test)
            and test.name == "string"
            and self.value(test.node, scope).kind == "text"
        ):
            return self.run(cases[0].body, scope)
        taken, had_written = dict(scope), self.has_written
        self.run(cases[0].body, taken)
        self.root = self.root if self.inside else scope
        had_written, self.has_written = self.has_written, had_written
        self.branch(cases[1:], otherwise, scope)
        self.has_written |= had_written
        scope |= {name: taken.get(name, _PLAIN).either(scope.get(name, _PLAIN)) for name in taken | scope}
        return None

    def loop(self, node: nodes.For, scope: _Scope) -> None:
        over, inner = self.value(node.iter, scope), scope | {"loop": _PLAIN}
        if over.kind != "turns":
            _require(over.is_plain)
            self.assign(node.target, _PLAIN, inner)
            self.plain(inner | {"loop": _UNKNOWN}, node.test)
            self.within(["loop"], node.body, inner)
            return self.within(["block"], node.else_, scope)
        _require(not (self.inside or self.has_written or node.test or node.else_))
        inner["loop"] = self.looks(replace(over, kind="loop"))
        self.assign(node.target, _TURN, inner)
        own = {name.name for name in node.find_all(nodes.Name) if name.ctx == "store"}
        if any(write.name not in own for write in node.find_all(nodes.NSRef)):
            _require(not (node.find(nodes.Break) or node.find(nodes.Continue)))
            return self.search(node, inner)
        _require(over.terms == _HERE)
        return self.within(["turns"], node.body, inner)

    def search(self, node: nodes.For, scope: _Scope) -> None:
        """Allow a loop that sets marks in one place, where a turn passes a test and maybe no other has."""
        writes, guards = _guarded_writes(node.body)
        results = {}
        for write in writes:
            name, key = write.target.name, write.target.attr
            fields = scope.get(name, _PLAIN).holds
            _require(isinstance(fields, dict) and key in fields and (name, key) not in self.found)
            self.found[name, key], default = fields, fields[key]
            if isinstance(write.node, nodes.Const):
                _require(default.is_plain)
                self.searching += [
                    g for g in guards if g == nodes.Getattr(nodes.Name(name, "load"), key, "load")
                ]
                results[name, key] = _PLAIN
            else:
                _require(self.looks(default).kind == "number" and default.terms in ({}, _END))
                results[name, key] = _Value("number", {f"{name}.{key}": 1})
            fields[key] = _UNKNOWN
        _require(any(result.terms for result in results.values()))
        self.searching += writes
        self.within(["search", "turns"], node.body, scope)
        for (name, key), result in results.items():
            self.found[name, key][key] = result

    def assign(self, target: nodes.Node, value: _Value, scope: _Scope) -> None:
        if isinstance(target, nodes.Name):
            _require(value.kind != "namespace")
            scope[target.name] = replace(value, kind="namespace") if value.kind == "new" else value
        elif isinstance(target, nodes.NSRef):
            space = scope.get(target.name, _PLAIN)
            _require(
                space.kind == "namespace" and value.is_plain and (target.name, target.attr) not in self.found
            )
            is_shared = any(space.holds is each.holds for each in self.root.values())
            _require(
                space.holds.get(target.attr, _PLAIN).is_plain and not (is_shared and "turns" in self.inside)
            )
            space.holds[target.attr] = _PLAIN
        else:
            _require(value.is_plain and not target.find(nodes.NSRef))
            scope |= {name.name: _PLAIN for name in target.find_all(nodes.Name)}

    def is_searching(self, node: nodes.Node) -> bool:
        return any(node is each for each in self.searching)

    def looks(self, value: _Value) -> _Value:
        self.reach = max(self.reach, value.slack)
        return value

    def plain(self, scope: _Scope, *parts: nodes.Node | None) -> _Value:
        _require(all(self.value(part, scope).is_plain for part in parts if part))
        return _PLAIN

    def condition(self, node: nodes.Node, scope: _Scope) -> None:
        if isinstance(node, nodes.And | nodes.Or | nodes.Not):
            for part in node.iter_child_nodes():
                self.condition(part, scope)
        else:
            value = self.value(node, scope)
            _require(value.is_plain or self.looks(value).kind == "turns")

    def value(self, node: nodes.Node, scope: _Scope) -> _Value:
        match node:
            case nodes.Name(name=name) | nodes.Filter(name=name) if name in _HAS_MEMORY:
                raise _UnprovenError
            case nodes.Name():
                value = scope.get(node.name, _PLAIN)
                _require(node.name != "strftime_now" or "turns" not in self.inside)
                return _PLAIN if value.kind == "ending" and self.is_past_turns else value
            case nodes.Const(value=int(number)):
                return _Value("number", slack=abs(number))
            case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str(key))):
                return _PLAIN if self.is_searching(node) else self.member(self.value(node.node, scope), key)
            case nodes.Call(node=nodes.Name(name=name)) if scope.get(name, _PLAIN).kind == "macro":
                return self.call(scope[name].holds, node, scope)
            case nodes.Call(node=nodes.Name(name="namespace"), args=[], dyn_args=None, dyn_kwargs=None):
                fields = {each.key: self.value(each.value, scope) for each in node.kwargs}
                _require(all(each.is_plain or each.kind == "number" for each in fields.values()))
                return _Value("new", holds=fields)
            case nodes.CondExpr():
                self.condition(node.test, scope)
                otherwise = self.value(node.expr2, scope) if node.expr2 else _PLAIN
                return self.value(node.expr1, scope).either(otherwise)
        # An operator's operands, and the parts of a slice or a comparison, in order.
        parts = [self.value(part, scope) for part in _operands(node)]
        if parts and parts[0].kind == "turns":
            return self.from_turns(node, *parts)
        if parts and all(part.kind == "number" for part in parts):
            return self.from_numbers(node, *parts)
        _require(all(part.is_plain for part in parts))
        return _PLAIN

    @property
    def is_past_turns(self) -> bool:
        return self.has_written and "turns" not in self.inside

    def member(self, owner: _Value, key: str) -> _Value:
        if owner.kind == "namespace":
            value: _Value = owner.holds.get(key, _PLAIN)
            return _PLAIN if value.is_plain else value
        if owner.kind != "loop":
            _require(owner.is_plain)
            return _Value("text") if (owner.kind, key) == ("turn", "content") else _PLAIN
        if key in ("index0", "index", "length"):
            return _Value("number", _END if key == "length" else owner.terms, owner.slack + (key != "index0"))
        _require(key in ("first", "last", "previtem", "nextitem") and "search" not in self.inside)
        self.looks(replace(owner, slack=owner.slack + 1))
        return _TURN if key.endswith("item") else _PLAIN

    def from_turns(self, node: nodes.Node, turns: _Value, *parts: _Value) -> _Value:
        is_forwards = turns.terms == _HERE
        match node:
            case nodes.Filter(name="length" | "count"):
                return _Value("number", _END, turns.slack)
            case nodes.Filter(name="list"):
                return turns
            case nodes.Test() if not parts:
                return _PLAIN
            case nodes.Getitem(arg=nodes.Slice(start=nodes.Const(value=int(start)), stop=None, step=None)):
                _require(is_forwards)
                return replace(turns, slack=turns.slack + start)
            case nodes.Getitem(
                arg=nodes.Slice(start=None, stop=None, step=nodes.Neg(node=nodes.Const(value=1)))
            ):
                _require(is_forwards)
                return _Value("turns", _BACKWARDS, turns.slack + 1)
            case nodes.Getitem(arg=place) if is_forwards and not isinstance(place, nodes.Slice):
                is_near = parts[0].terms == _HERE and "search" not in self.inside
                is_last = self.is_past_turns and not parts[0].terms
                _require(parts[0].kind == "number" and (isinstance(place, nodes.Const) or is_near or is_last))
                self.looks(replace(turns, slack=turns.slack + parts[0].slack))
                return _TURN
        raise _UnprovenError

    def from_numbers(self, node: nodes.Node, first: _Value, *others: _Value) -> _Value:
        if isinstance(node, nodes.Add | nodes.Sub):
            return first.plus(others[0], 1 if isinstance(node, nodes.Add) else -1)
        if not any(each.terms for each in (first, *others)):
            return first if isinstance(node, nodes.Neg) else _PLAIN
        _require("search" not in self.inside and len(others) == 1)
        if isinstance(node, nodes.Mod):
            _require(first.terms == _HERE and node.right == nodes.Const(2))
            return _PLAIN
        terms = self.looks(first.plus(others[0], -1)).terms
        is_from_here = len(terms) == 2 and "here" in terms and sum(terms.values()) == 0
        _require(isinstance(node, nodes.Compare) and (len(terms) < 2 or is_from_here))
        _require(all(abs(sign) == 1 for sign in terms.values()))
        return _PLAIN

    def call(self, macro: nodes.Macro, node: nodes.Call, scope: _Scope) -> _Value:
        names = [name.name for name in macro.args]
        self.plain(scope, *node.args, *(each.value for each in node.kwargs), node.dyn_args, node.dyn_kwargs)
        given = dict(zip(names, (self.value(each, scope) for each in node.args), strict=False))
        texts = [name for name, value in given.items() if value.kind == "text"]
        if (macro.name, texts) not in self.inside:
            inner = self.root | dict.fromkeys(names, _PLAIN)
            self.plain(inner, *macro.defaults)
            self.within(
                ["capture", (macro.name, texts)], macro.body, inner | {name: given[name] for name in texts}
            )
        return _PLAIN


def _operands(node: nodes.Node) -> Iterator[nodes.Node]:
    for part in node.iter_child_nodes():
        yield from _operands(part) if isinstance(part, nodes.Helper | nodes.Slice) else [part]


def _only_raises(node: nodes.Output) -> bool:
    return all(getattr(part, "node", None) == nodes.Name("raise_exception", "load") for part in node.nodes)


def _guarded_writes(body: list[nodes.Node]) -> tuple[list[Any], list[nodes.Node]]:
    """Return the writes to namespaces, which must be side by side, and what must all hold to reach them."""
    holders = [node for node in body if node.find(nodes.NSRef)]
    if all(isinstance(node, nodes.Assign) and isinstance(node.target, nodes.NSRef) for node in holders):
        return holders, []
    match holders:
        case [nodes.If(elif_=[], else_=[]) as only]:
            writes, guards = _guarded_writes(only.body)
            return writes, [*guards, *_conjuncts(only.test)]
    raise _UnprovenError


def _conjuncts(test: nodes.Node) -> list[nodes.Node]:
    if isinstance(test, nodes.And):
        return [*_conjuncts(test.left), *_conjuncts(test.right)]
    return [test.node if isinstance(test, nodes.Not) else test]
