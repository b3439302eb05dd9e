import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import BARE_CALL, PLAIN, REAL_MODEL, TAG_CALL, chat_format, qwen_style, write_reply
from support.playing import Echo, call
from transformers import AutoTokenizer

from outrider import Message
from outrider.policies.template import ChatFormat

TOOLS = Echo().list_tools()
QUESTION = Message(role="user", content="Go.")
QWEN = chat_format(qwen_style())
CONTROLS = QWEN.tokenizer.get_added_vocab()


@pytest.mark.parametrize(
    ("template", "marker"),
    [
        (PLAIN, 'call echo("hi", times=2)'),
        (qwen_style(), '<tool_call>\n{"name": "echo"'),
        (qwen_style(TAG_CALL), "<function=echo>"),
        (qwen_style(BARE_CALL), '"parameters": {"text"'),
        (qwen_style("CALLING {{ c.function.name }}"), 'call echo("hi", times=2)'),
    ],
)
def test_each_template_gets_a_call_syntax_that_reads_back(template, marker):
    format, reply = chat_format(template), Message(role="assistant", tool_calls=(call(text="hi", times=2),))
    *ids, end = write_reply(format, [QUESTION], reply, TOOLS)
    assert marker in format.decode(ids)
    assert end == format.end_id
    assert format.parse("", format.decode(ids), TOOLS) == reply
    assert "Repeat text." in format.render([QUESTION], TOOLS)


def test_ordinary_text_gets_the_ids_that_transformers_gives():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    format, turns = ChatFormat(tokenizer), [{"role": "user", "content": "\n  Où est <b>ça</b>?\n"}]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert format.encode(format.render([Message(**turns[0])], [])) == expected


def test_a_template_that_refuses_a_system_role_still_gets_the_instructions():
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN
    rendered = chat_format(refusing).render([Message(role="system", content="Be brief."), QUESTION], [])
    assert rendered.startswith("<|im_start|>user\nBe brief.\n\nGo.")


def test_fault_03_the_prompt_opens_the_think_block():
    format = chat_format(qwen_style(opening="<think>\n"))
    prompt = format.render([QUESTION], [])
    assert prompt.endswith("<think>\n")
    reply = format.parse(prompt, "plan\n</think>\n\n7", [])
    assert (reply.reasoning, reply.content) == ("plan", "7")
    assert format.render([QUESTION, reply], [], prompt=False).endswith(
        "<think>\nplan\n</think>\n\n7<|im_end|>\n"
    )


def test_a_call_inside_reasoning_is_not_made():
    reply = QWEN.parse("", '<think><tool_call>{"name": "echo"}</tool_call></think>7', TOOLS)
    assert (reply.content, reply.tool_calls) == ("7", ())


def test_fault_25_a_document_yields_no_control_token_in_gpt2():
    format = ChatFormat(AutoTokenizer.from_pretrained("openai-community/gpt2"))
    assert 50256 in format.tokenizer.encode("a <|endoftext|> b")
    ids = format.encode(format.render([Message(role="tool", content="a <|endoftext|> b")], []))
    assert ids.count(50256) == 1, "only the template's own, which ends the message"
    assert "a <|endoftext|> b" in format.decode(ids)


@given(st.lists(st.sampled_from([*CONTROLS, "<", "|", ">", "<|im_", "end|>", "a", "\n"])).map("".join))
def test_fault_25_outside_text_adds_no_control_token_and_loses_nothing(text):
    def encode(text):
        messages = [
            Message(role="user", content=text),
            Message(role="assistant", tool_calls=(call(text=text),)),
            Message(role="tool", content=text),
        ]
        return QWEN.encode(QWEN.render(messages, TOOLS))

    def controls(ids):
        return [id for id in ids if id in CONTROLS.values()]

    assert controls(encode(text)) == controls(encode("harmless"))
    assert f"<tool_response>\n{text}\n</tool_response>" in QWEN.decode(encode(text))
