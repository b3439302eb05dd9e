from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.playing import Echo, call

from outrider import Tool
from outrider.models.chat import calls

TOOLS = Echo().list_tools()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
FRAGMENTS = ["call ", "echo", *'()"=,\n*{}[1\\\x00:', "\\ud800"]


@given(st.dictionaries(st.sampled_from(["text", "times", "other", "from", "max-results"]), JSON))
def test_a_compact_call_reads_back_as_written(arguments):
    written = calls.write_compact(call(**arguments), TOOLS)
    assert calls.parse_compact(written, TOOLS) == ("", [call(**arguments)])


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join), st.sampled_from(["", "call echo("]))
def test_no_text_makes_a_parser_raise(text, start):
    for found in calls.parse_compact(start + text, TOOLS)[1]:
        assert found.name
        found.model_dump_json()


@pytest.mark.parametrize(
    "line",
    [
        'call echo("a',
        'call echo("a", 1, 2)',
        'call echo("a", text="b")',
        "call echo(open('x').read())",
        'call echo("a")("b")',
        'call echo(**{"text": "a"})',
        "call echo(" + "[" * 5000,
        "call echo(" + "[" * 150 + "]" * 150 + ")",
        "call echo(" + "9" * 5000 + ")",
    ],
)
def test_a_bad_compact_call_carries_its_error_and_spares_its_neighbour(line):
    _, [bad, good] = calls.parse_compact(f'{line}\ncall echo("b")', TOOLS)
    assert bad.error
    assert good == call(text="b")


@pytest.mark.parametrize("text", ["sqrt(2)", "I call it (roughly) 7", "call me", '{"name": "Ada"}'])
def test_an_answer_that_looks_like_code_is_no_call(text):
    assert calls.parse_compact(text, TOOLS) == (text, [])


def test_a_compact_call_may_use_json_words_and_either_quote():
    line = """call echo('a = "null"', times=null, loud=true)"""
    assert calls.parse_compact(line, TOOLS)[1] == [call(text='a = "null"', times=None, loud=True)]


def test_the_compact_listing_gives_choices_types_and_notes():
    def move(name: str, way: Literal["N", "S"], steps: int | None = None):
        """Walk.

        Args:
            steps: How far.
        """

    assert calls.describe_compact([Tool.from_function(move)]).splitlines()[1:] == [
        "call move(name, way, steps=): Walk.",
        '- way: ["N", "S"]',
        "- steps: integer How far.",
    ]
