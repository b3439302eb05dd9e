import enum
import random

import pytest
from support.playing import Echo, call

from outrider import Tool
from outrider.models.chat.replies import REASONING_MARKS, SYNTAXES, ReplyReader, typed_arguments

TOOLS = Echo().list_tools()
TAGGED, FUNCTIONS, GLM, LLAMA, _, MISTRAL, *_ = (
    ReplyReader(REASONING_MARKS[3], syntax) for syntax in SYNTAXES
)
FRAGMENTS = [
    *'"=,\n{}[]1\\\x00\x01:> ',
    *["echo", "\\ud800", "NaN", '{"name": "echo", "parameters":', '"arguments"', "[" * 3000, "9" * 5000],
    *["<tool_call>", "</tool_call>", "<function=echo>", "</function>", "<parameter=times>", "</parameter>"],
    *["<arg_key>", "</arg_key><arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"],
    *[
        "<|channel|>",
        "commentary to=",
        "<|message|>",
        "<|end|>",
        "<|tool_call>call:",
        "<tool_call|>",
        '<|"|>',
    ],
    *["<|tool_call_start|>", "<|tool_call_end|>", '<function name="echo">', "<function_calls>"],
]


def function(**texts):
    parameters = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())
    return f"<tool_call>\n<function=echo>\n{parameters}</function>\n</tool_call>"


def test_no_text_makes_a_reader_raise():
    dice = random.Random(0)
    for _ in range(600):
        reader = ReplyReader(dice.choice([None, *REASONING_MARKS]), dice.choice(SYNTAXES))
        reply = reader.read("", "".join(dice.choices(FRAGMENTS, k=dice.randrange(12))), TOOLS)
        assert all(found.name for found in reply.tool_calls)
        reply.model_dump_json()


@pytest.mark.parametrize(
    ("reader", "bad", "good"),
    [
        *(
            (TAGGED, bad, '<tool_call>{"name": "echo", "arguments": {"text": "b"}}</tool_call>')
            for bad in [
                '<tool_call>{"name": "echo"</tool_call>',
                '<tool_call>{"name": "echo"}',
                "<tool_call>[]</tool_call>",
                "<tool_call></tool_call>",
                "<tool_call>" + "[" * 5000 + "</tool_call>",
            ]
        ),
        (FUNCTIONS, function(text="a").replace("</parameter>", ""), function(text="b")),
        (FUNCTIONS, function(text="a", times=2).replace("</parameter>", "", 1), function(text="b")),
        (FUNCTIONS, "<tool_call>echo</tool_call>", function(text="b")),
        (
            GLM,
            "<tool_call>echo<arg_key>times</arg_key></tool_call>",
            "<tool_call>echo<arg_key>text</arg_key><arg_value>b</arg_value></tool_call>",
        ),
        (LLAMA, '{"name": "echo", "parameters": {a}}; ', '{"name": "echo", "parameters": {"text": "b"}}'),
        (MISTRAL, "[TOOL_CALLS]echo[ARGS]{", '[TOOL_CALLS]echo[ARGS]{"text": "b"}'),
    ],
)
def test_a_bad_call_carries_its_error_and_spares_its_neighbour(reader, bad, good):
    reply = reader.read("", f"<think>plan</think>{bad}{good}", TOOLS)
    assert reply.reasoning == "plan"
    assert reply.tool_calls[0].error
    assert reply.tool_calls[1:] == (call(text="b"),)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada"}',
        'Send {"name": "job", "parameters": {}} to it.',
        "Write <function=main> to=me.",
        "[d1:2]",
    ],
)
def test_an_answer_that_looks_like_code_is_no_call(text):
    for syntax in SYNTAXES:
        reply = ReplyReader(None, syntax).read("", text, TOOLS)
        assert (reply.content, reply.tool_calls) == (text, ())


def test_prose_on_both_sides_of_a_call_is_kept_and_so_is_the_space_in_a_value():
    reply = FUNCTIONS.read("", f"Before. {function(text='  a</function>b ')}After.", TOOLS)
    assert (reply.content, reply.tool_calls) == ("Before. After.", (call(text="  a</function>b "),))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, "None", "None"),
        ({"type": "integer"}, "5", 5),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "12345", "12345"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "['a', True]", ["a", True]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "1, 2", "1, 2"),
        ({}, "NaN", "NaN"),
        ({}, '{"a": null}', {"a": None}),
    ],
)
def test_an_unquoted_value_takes_its_type_from_the_schema(schema, text, value):
    assert repr(typed_arguments({"x": text}, {"properties": {"x": schema}})) == repr({"x": value})


def test_a_choice_that_is_defined_elsewhere_in_the_schema_stays_text():
    Year = enum.StrEnum("Year", {"last": "2024"})

    def report(year: Year | None): ...

    assert typed_arguments({"year": "2024"}, Tool.from_function(report).parameters) == {"year": "2024"}


def test_prose_after_a_list_of_mistrals_calls_spares_them():
    text = '[TOOL_CALLS] [{"name": "echo", "arguments": {"text": "a"}}]\n\nI will wait for the result.'
    [made] = ReplyReader(None, SYNTAXES[4]).read("", text, TOOLS).tool_calls
    assert (made.name, made.arguments) == ("echo", {"text": "a"})
