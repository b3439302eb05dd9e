import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import pytest

from outrider import Environment, OutriderError, Task, Tool, ToolError, tool
from outrider.core.digest import digest


class Configured(Environment):
    size: int = 3
    loud: bool = False
    file: Path | None = None
    mode: Literal["easy", "hard"] = "easy"
    seen: list[int] = []  # noqa: RUF012
    label: str = ""
    constant: ClassVar[int] = 1
    state: "NeverImported"  # noqa: F821

    def __init__(self):
        self.doubled = 2 * self.size

    @tool
    def find(self, schema: str, limit: int = 5) -> str:
        """Look something up.

        Args:
            schema: Where to look.
        """
        return schema

    def not_a_tool(self):
        return self.task.hidden


def test_options_are_read_from_text_before_init_runs():
    made = Configured(size="5", loud="true", file="a/b", seen="[1, 2]", label="12")
    assert (made.doubled, made.loud, made.file, made.seen, made.label) == (
        10,
        True,
        Path("a/b"),
        [1, 2],
        "12",
    )


class Listed(Environment):
    words: tuple[str, ...] = ()


@pytest.mark.parametrize(
    ("typed", "words"),
    [("a,b", ("a", "b")), ("a, b,", ("a", "b")), ("Is polite", ("Is polite",)), ('["a, b"]', ("a, b",))],
)
def test_a_list_may_be_typed_with_commas(typed, words):
    assert Listed(words=typed).words == words


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("Is polite, and brief", "one item or several"),
        ('["a", "b"', "Invalid JSON"),
        ('"a","b"', "words=.*as JSON"),
        ("(a,b)", "as JSON"),
    ],
)
def test_a_list_that_could_be_misread_is_refused(typed, message):
    with pytest.raises(OutriderError, match=message):
        Listed(words=typed)


def test_an_init_that_names_an_option_is_given_it():
    @dataclass
    class Declared(Environment):
        word: str = "no"

    assert Declared(word="yes").word == "yes"


def test_a_mutable_default_belongs_to_one_instance():
    Configured().seen.append(1)
    assert Configured().seen == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sise": "1"}, "no option 'sise': did you mean 'size'"),
        ({"constant": "1"}, "no option 'constant'"),
        ({"size": "many"}, "size='many'.*valid integer"),
        ({"size": "1, 2"}, "size='1, 2'"),
        ({"seen": "1,x"}, "of Configured: Input should be a valid integer"),
        ({"mode": "x"}, "'easy' or 'hard'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(OutriderError, match=message):
        Configured(**options)


def test_only_marked_methods_are_tools_and_their_schema_comes_from_the_signature():
    [find] = Configured().list_tools()
    assert find.description == "Look something up."
    assert find.parameters["required"] == ["schema"]
    assert find.parameters["properties"] == {
        "schema": {"type": "string", "description": "Where to look."},
        "limit": {"type": "integer", "default": 5},
    }
    assert find.check({"schema": "a", "limit": "2"}) == {"schema": "a", "limit": 2}
    for wrong in {}, {"schema": 1}, {"schema": "a", "self": 1}:
        with pytest.raises(ToolError, match="bad arguments for find"):
            find.check(wrong)


def test_a_tool_needs_named_arguments():
    with pytest.raises(OutriderError, match="give each argument a name"):
        Tool.from_function(lambda *things: "")


def test_printing_a_task_keeps_its_secret():
    assert "swordfish" not in repr(Task(id="1", prompt="?", hidden={"word": "swordfish"}))


def test_a_digest_ignores_order_and_addresses():
    assert digest({"a": {1, 2}, "b": object()}) == digest({"b": object(), "a": {2, 1}}) != digest({"a": {1}})
    assert digest(7, -(2**70)) == hashlib.sha256(json.dumps([7, -(2**70)]).encode()).hexdigest()[:16]
    assert digest(1, 0) != digest(True, 0)
    assert digest({(0, 1): "wall", 2: "box"}) != digest({(1, 0): "wall", 2: "box"})
