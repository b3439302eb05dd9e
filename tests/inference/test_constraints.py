"""Grammars of valid calls: whatever tokens they allow must read back as a call that the tool accepts."""

import random
from itertools import chain
from typing import Annotated, Literal

import pytest
import torch
from pydantic import BaseModel, Field
from support.models import BARE_CALL, PLAIN, TAG_CALL, chat_format, qwen_style
from support.templates import real_format

from outrider import Grammar, Message, OutriderError, Tool, ToolCall
from outrider.inference.constraints import Matcher, restrict
from outrider.models.chat.dialect import QUESTION
from outrider.models.chat.grammar import reply_rules


class Box(BaseModel):
    width: int
    label: str = ""


def ship(city: str, speed: Literal["slow", "fast"] = "slow", count: Annotated[int, Field(ge=1, le=9)] = 1):
    """Send it."""


def pack(boxes: list[Box] | None = None, fragile: bool = False, note: str | None = None):
    """Wrap it."""


def rest():
    """Do nothing."""


TOOLS = [Tool.from_function(each) for each in (ship, pack, rest)]
OWN = {"compact": PLAIN, "json": qwen_style(), "tags": qwen_style(TAG_CALL), "bare": qwen_style(BARE_CALL)}
REAL = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "llama3_1",
    "glm4moe",
    "gemma4",
    "lfm2_2_5",
    "mistral_nemo",
    "gptoss",
]


def format_of(name):
    return chat_format(OWN[name]) if name in OWN else real_format(name)


def allowed(format, matcher):
    return restrict(torch.zeros(1, len(format.tokenizer)), [matcher.allowed()])[0].isfinite().nonzero()[:, 0]


def wander(format, rules, seed):
    """Take allowed tokens at random, with a liking for those that close a value."""
    dice, matcher, ids = random.Random(seed), Matcher(format, rules), []
    closing = {*format.encode("\"')]},</\n"), *format.controls.values()}
    while not ids or ids[-1] not in format.end_ids:
        tokens = allowed(format, matcher).tolist()
        ids += dice.choices(tokens, [30 if token in closing else 1 for token in tokens])
        matcher.take(ids[-1])
    return format.parse(format.render([QUESTION], TOOLS), format.decode(ids[:-1]), TOOLS)


def accepts(format, rules, reply):
    matcher = Matcher(format, rules)
    for token in chain(*format.write(format.render([QUESTION], TOOLS), reply, TOOLS)):
        if token not in allowed(format, matcher):
            return False
        matcher.take(token)
    return True


def calling(name, **arguments):
    return Message(role="assistant", tool_calls=(ToolCall(name=name, arguments=arguments, id="call00000"),))


@pytest.mark.parametrize("name", [*OWN, *REAL])
def test_every_reply_that_is_allowed_is_a_call_that_its_tool_accepts(name):
    format = format_of(name)
    rules, called = reply_rules(format, TOOLS, None, "", must_call=True), set()
    for seed in range(12):
        [call] = wander(format, rules, seed).tool_calls
        assert call.error is None, call
        next(tool for tool in TOOLS if tool.name == call.name).check(call.arguments)
        called.add(call.name)
    assert len(called) > 1
    assert accepts(format, rules, calling("ship", city="Né 7", speed="fast", count=3))
    assert accepts(format, rules, calling("pack", note="top"))
    assert not accepts(format, rules, calling("ship", city="Oslo", count=10))
    assert not accepts(format, rules, calling("ship", speed="fast"))
    assert not accepts(format, rules, Message(role="assistant", content="Oslo"))


@pytest.mark.parametrize("name", OWN)
def test_an_answer_is_free_unless_it_opens_as_a_call_does(name):
    format = format_of(name)
    rules = reply_rules(format, TOOLS, None, "", must_call=False)
    assert accepts(format, rules, Message(role="assistant", content="I would call it <b>done</b>.\nTruly."))
    assert accepts(format, rules, calling("rest"))
    assert not accepts(format, rules, calling("sail"))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_model_may_reason_first(name):
    format = real_format(name)
    rules = reply_rules(format, TOOLS, None, "", must_call=True)
    assert accepts(format, rules, calling("rest").model_copy(update={"reasoning": "Let me see.\n\nYes."}))


def test_the_environments_own_grammar_narrows_answers_and_arguments():
    format, grammar = chat_format(), Grammar(r"yes|n/a \d", {"city": ["Oslo", 'R"me'], "note": []})
    rules = reply_rules(format, TOOLS, grammar, "So: ", must_call=False)
    replies = [wander(format, rules, seed) for seed in range(60)]
    arguments = [call.arguments for reply in replies for call in reply.tool_calls]
    assert {reply.content[:7] for reply in replies} == {"", "So: yes", "So: n/a"}
    assert {each.get("city") for each in arguments} == {None, "Oslo", 'R"me'}
    assert not any("note" in each for each in arguments)


def test_with_no_tool_that_can_be_called_the_model_may_answer():
    rules = reply_rules(format := chat_format(), TOOLS[:1], Grammar("no", {"city": []}), "", must_call=True)
    assert wander(format, rules, 0).content == "no"


def test_what_cannot_be_constrained_is_refused_with_its_cause():
    with pytest.raises(OutriderError, match=r"can't be made a grammar.*look-a"):
        Matcher(format := chat_format(), reply_rules(format, TOOLS, Grammar("(?!x)."), "", must_call=False))
