import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import (
    BARE_CALL,
    PLAIN,
    REAL_MODEL,
    TAG_CALL,
    byte_tokenizer,
    chat_format,
    qwen_style,
    write_reply,
)
from support.playing import Echo, call, play
from transformers import AutoTokenizer

from outrider import Message, OutriderError
from outrider.core.environment import Grammar
from outrider.inference.scripted import Demonstrator
from outrider.models.chat.template import ChatFormat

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


def test_escaping_breaks_each_of_thousands_of_control_tokens_and_nothing_else():
    controls = [f"<unused{number}>" for number in range(6000)] + ["<a", "<a>", "<a>>", "[a<a]"]
    format, dice = ChatFormat(byte_tokenizer(PLAIN, tags=controls)), random.Random(0)
    text = "".join(dice.choices([*dice.sample(controls, 8), *controls[-4:], "<unused", "6000>", "<"], k=300))
    starts = {at for at in range(len(text)) if text.startswith(tuple(controls), at)}
    assert format.escape(text) == "".join(each + "\ufdd0" * (at in starts) for at, each in enumerate(text))
    assert max(format.encode(format.escape(text))) < 256
    # What they share is matched once, and not once for each.
    assert format._control.pattern.count("unused") <= 1


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ raise_exception('needs a picture') }}", "fails on a plain question .*needs a picture"),
        ("{% if %}", "fails on a plain question"),
        (PLAIN.replace("{{ m.content }}", ""), "leaves out a message"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "puts no end token"),
        (PLAIN.replace("in messages", "in messages[-3:]"), "loses or moves a message of the system"),
        (
            PLAIN.replace("{{ m.content }}", "{{ m.content }} (end)"),
            "writes an answer that can't be read back",
        ),
        (
            PLAIN.replace("{{ m.content }}", "{{ '(%s)' % m.thinking if m.thinking }}{{ m.content }}"),
            "writes reasoning that can't be read back",
        ),
    ],
)
def test_a_template_that_fails_is_refused_with_the_reason(template, reason):
    with pytest.raises(OutriderError, match=reason):
        chat_format(template)


def test_a_syntax_that_is_unknown_is_read_by_the_response_template_of_the_tokenizer():
    tokenizer = byte_tokenizer(qwen_style("RUN {{ c.function | tojson }} NOW"))
    calls = {"open": "RUN", "close": "NOW", "repeats": True, "content": "json"}
    fields = {
        "content": {},
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": calls,
    }
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    format = ChatFormat(tokenizer)
    prompt = format.render([QUESTION], TOOLS)
    reply = format.parse(
        prompt, '<think>hm</think>RUN {"name": "echo", "arguments": {"text": "a"}} NOW', TOOLS
    )
    assert (reply.reasoning, reply.tool_calls) == ("hm", (call(text="a"),))
    assert format.parse(prompt, "RUN { NOW", TOOLS).tool_calls[0].error


def test_a_grammar_binds_a_model_that_is_told_not_to_think():
    opening = "{{ '<think></think>' if enable_thinking is false }}"
    format = ChatFormat(byte_tokenizer(qwen_style(opening=opening)), options={"enable_thinking": False})
    pattern = format.reply_pattern(Grammar(answer=" 7", arguments={}), "Answer:", TOOLS)
    texts = "Answer: 7", "<tool_call>{}</tool_call>", "It is 8."
    assert [bool(re.fullmatch(pattern, text)) for text in texts] == [True, True, False]
    assert format.reply_allowance == 32


def test_the_tokens_of_smollm2_are_those_that_stored_runs_were_trained_on():
    class Shown(Echo):
        def demonstrate(self):
            yield call(text="7")
            yield "7"

    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    [episode] = play(Shown, Demonstrator(ChatFormat(tokenizer)))
    texts = [
        "<|im_start|>system\nTools:\ncall echo(text, times=): Repeat text.\n- times: integer<|im_end|>\n"
        "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n",
        'call echo("7")<|im_end|>',
        "\n<|im_start|>user\nResult:\n7<|im_end|>\n<|im_start|>assistant\n",
        "7<|im_end|>",
    ]
    assert [span.ids for span in episode.spans] == [tokenizer.encode(text) for text in texts]
