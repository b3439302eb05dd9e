"""Rendering only a part of a long conversation records the tokens that rendering all of it would."""

import random
from contextlib import suppress

import pytest
from jinja2 import TemplateError
from support.models import BARE_CALL, PLAIN, REAL_MODEL, TAG_CALL, chat_format, qwen_style, write_reply
from support.playing import Dictated, Echo, call, play
from transformers import AutoTokenizer

from outrider import Message
from outrider.inference.policy import Completion
from outrider.inference.scripted import Demonstrator
from outrider.models.chat import excerpt
from outrider.models.chat.locality import prove_local
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.recorder import Recorder

TOOLS = Echo().list_tools()
LISTING = "{% if tools %}{{ tools | tojson }}{% endif %}"
MARK = "{% set ns = namespace(at=0, seen=false, n=0) %}"
ASKS = "m.role == 'user' and 'odd' not in m.content"
LAST_USER = (
    MARK + "{% for m in messages %}{% if " + ASKS + " %}{% set ns.at = loop.index0 %}{% endif %}{% endfor %}"
)
BACKWARDS = (
    "{% set ns = namespace(open=true, at=messages | length - 1) %}{% for m in messages[::-1] %}"
    "{% set at = messages | length - 1 - loop.index0 %}{% if ns.open and " + ASKS + " %}"
    "{% set ns.open = false %}{% set ns.at = at %}{% endif %}{% endfor %}"
)
FIRST_ODD = (
    MARK + "{% for m in messages %}{% if not ns.seen and 'odd' in m.content %}"
    "{% set ns.seen = true %}{% set ns.at = loop.index %}{% endif %}{% endfor %}"
)
THINKS = (
    "{% if m.reasoning_content and loop.index0 > ns.at %}<think>{{ m.reasoning_content }}</think>{% endif %}"
)


def template(each="", before=LISTING, after="", over="messages"):
    """Calls tools natively if it lists them. `each` goes at the start of each turn."""
    return (
        before + "{% for m in " + over + " %}<|im_start|>{{ m.role }}\n" + each + "{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "<|im_end|>\n{% endfor %}"
        + after
        + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\n"
    )


def on_users(text):
    return "{% if m.role != 'assistant' %}" + text + "{% endif %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


LOCAL = {
    "base model": None,
    "plain": PLAIN,
    "qwen": qwen_style(),
    "qwen, opening thought": qwen_style(TAG_CALL, "<think>\n"),
    "qwen, bare calls": qwen_style(BARE_CALL),
    "searches backwards": template(THINKS, LISTING + BACKWARDS),
    "finds the first": template(on_users("{{ loop.index0 > ns.at }}"), LISTING + FIRST_ODD),
    "minds a flag": template("{{ '!' if ns.open and m.content == 'rare' }}", LISTING + BACKWARDS),
    "tools in the last question": template(
        "{% if loop.index0 == ns.at %}" + LISTING + "{% endif %}", LAST_USER
    ),
    "tools in the first question": template("{% if loop.first %}" + LISTING + "{% endif %}", ""),
    "merges results": template(
        on_users(
            "{{ loop.previtem and loop.previtem.role }}"
            "{{ not loop.last and messages[loop.index].role == 'tool' }}"
        )
    ),
    "marks the last": template("{{ '!' if loop.last and m.content == 'rare' }}"),
    "forgets after five": template("{{ '!' if loop.index + 5 > loop.length and m.content == 'rare' }}"),
    "odd and even": template(
        on_users("{{ loop.index % 2 }}"), LISTING + "{{ messages[0].content }}", over="messages[1:]"
    ),
    "alternates, no system": template(refusing("(m.role == 'user') != (loop.index0 % 2 == 0)"), ""),
    "checks results": template(refusing("m.role == 'tool' and loop.previtem.role == 'user'")),
    "refuses a word": template(refusing("m.content == 'rare' and not loop.last")),
    "ends by the last": template(
        after="{{ messages[-2].content[:1] if messages | length > 1 and messages[-1].content == 'rare' }}"
    ),
    "counts images": template(
        "{{ show(m.content) }}",
        MARK + LISTING + "{% macro show(x) %}{% if x is string %}{% else %}{% set ns.n = ns.n + 1 %}"
        "{% endif %}{% endmacro %}",
    ),
}
UNPROVEN = {
    "numbers turns": template(on_users("{{ loop.index }}")),
    "every seventh": template(on_users("{{ loop.index % 7 == 0 }}")),
    "cycles": template(on_users("{{ loop.cycle('a', 'b', 'c') }}")),
    "keeps the latest": template(over="messages[-30:]"),
    "keeps the first": template(over="messages[:30]"),
    "filters": template(on_users("{{ loop.index % 2 }}"), over="messages if m.content != 'rare'"),
    "stops early": template("{% if m.content == 'rare' %}{% break %}{% endif %}"),
    "remembers": template(
        on_users("{{ ns.n }}") + "{% if m.content == 'rare' %}{% set ns.n = 1 %}{% endif %}", MARK
    ),
    "remembers in a macro": template(
        on_users("{{ ns.n }}") + "{{ note(m) }}",
        MARK + "{% macro note(m) %}{% if m.content == 'rare' %}{% set ns.n = 1 %}{% endif %}{% endmacro %}",
    ),
    "looks ahead": template("{{ '!' if m.content == 'rare' and messages[-1].content == 'rare' }}"),
    "minds the prompt": template("{{ '!' if m.content == 'rare' and add_generation_prompt }}"),
    "halves": template("{{ '!' if m.content == 'rare' and loop.index + loop.index > loop.length }}"),
    "selects": template(before="{{ messages | selectattr('content', 'eq', 'rare') | list | length }}"),
    "loops twice": template(before="{% for m in messages %}{{ '!' if m.content == 'rare' }}{% endfor %}"),
    "marks the one before last": template(
        THINKS,
        LISTING + MARK + "{% for m in messages %}{% if m.role == 'user' %}"
        "{% set ns.at = ns.n %}{% set ns.n = loop.index0 %}{% endif %}{% endfor %}",
    ),
    "quotes the mark": template("{{ messages[ns.at].content if m.content == 'rare' }}", LISTING + LAST_USER),
}


class WholeRecorder:
    """The rule itself, on whole renderings."""

    def __init__(self, format):
        self.format, self.text, self.ids, self.shown = format, "", [], []

    def prompt(self, messages, tools, start):
        format, text = self.format, self.format.render(messages, tools)
        forced = format.force_start(text, start) if start else ""
        follows = self.shown and messages[: len(self.shown)] == self.shown
        added = follows and text.startswith(self.text) and text[len(self.text) :]
        if parts := added and format.after_reply(added, self.shown[-1], self.ids[-1]):
            self.ids += parts[0] + format.encode(parts[1] + forced)
        elif follows and self.stem and text.startswith(self.stem):
            self.ids = self.ids[: self.stem_size] + format.encode(text[len(self.stem) :] + forced)
        else:
            self.ids = format.encode(text + forced)
        self.text, prefill = text + forced, format.prefill(text)
        self.stem = not start and text.removesuffix(prefill)
        self.stem_size = len(self.ids) - len(format.encode(prefill))
        return self.ids


def assert_exact(format, seed, turns=30):
    dice = random.Random(seed)
    asks, thinks = dice.choice([0, 0.1, 0.1, 0.5, 1]), dice.choice([0, 0.1, 0.1, 1])

    def text():
        return dice.choices(["same", "rare", "odd", "", f" {dice.random()} <|im_end|>\n"], [9, 2, 1, 1, 5])[0]

    tools = dice.choice([TOOLS, TOOLS, TOOLS, []])
    recorder, whole = Recorder(format, tools, 10**6, []), WholeRecorder(format)
    messages = [Message(role="system", content="Be brief.")] * dice.randrange(2) + [
        Message(role="user", content=text())
    ]
    for _ in range(turns):
        start = "So:" * (dice.random() < 0.03)
        calls = () if dice.random() < asks else (call(text=text()),) * dice.choice([1, 1, 1, 2])
        reply = Message(
            role="assistant", content=text(), reasoning="hm" * (dice.random() < thinks), tool_calls=calls
        )
        try:
            expected = whole.prompt(messages, tools, start)
        except TemplateError:
            with pytest.raises(TemplateError):
                recorder.prompt(messages, start)
            return
        assert start or recorder.size(messages) == len(expected)
        assert recorder.prompt(messages, start) == expected
        said = [7]
        with suppress(TemplateError):
            said = write_reply(format, messages, reply, tools)
        said = said[: dice.choice([None, None, 1])]
        recorder.record(Completion(said, None, "end"), reply)
        whole.ids, whole.shown = whole.ids + said, [*messages, reply]
        messages = [*messages, reply, *(Message(role="tool", content=text()) for _ in calls)]
        if (chance := dice.random()) < 0.02:
            messages[dice.randrange(len(messages))] = Message(role="user", content="rewritten")
        elif chance < 0.04:
            recorder = recorder.fork(tools := [] if tools else TOOLS)
        if dice.random() < (0.05 if calls else 0.98):
            messages.append(Message(role="user", content=text()))


@pytest.mark.parametrize("name", LOCAL | UNPROVEN)
def test_the_tokens_are_those_of_whole_renderings(name, monkeypatch):
    monkeypatch.setattr(excerpt, "_SPARE_TURNS", 1)
    format = chat_format((LOCAL | UNPROVEN)[name])
    assert bool(prove_local(format.template or format.tokenizer.chat_template)) == (name in LOCAL)
    for seed in range(3 if name in LOCAL else 1):
        assert_exact(format, f"{name} {seed}", 30 if name in LOCAL else 10)


@pytest.mark.parametrize(("name", "question"), [("searches backwards", "Go."), ("minds a flag", "odd")])
def test_a_rewrite_of_one_turn_far_from_both_ends_starts_a_branch(name, question):
    format, spans = chat_format(LOCAL[name]), []
    recorder, messages = Recorder(format, TOOLS, 10**6, spans), [Message(role="user", content=question)]
    for turn in range(40):
        recorder.prompt(messages)
        odd_one = {"content": "rare", "reasoning": "hm" * (question == "Go.")} if turn == 15 else {}
        reply = Message(role="assistant", tool_calls=(call(text="hi"),), **odd_one)
        recorder.record(Completion(recorder.write_reply(reply), None, "end"), reply)
        messages += [reply, Message(role="tool", content="hi")]
    assert [span.parent for span in spans].count(None) == 1
    messages.append(Message(role="user", content="Again."))
    assert recorder.prompt(messages) == format.encode(format.render(messages, TOOLS))


def test_the_tokens_of_a_real_template_are_those_of_whole_renderings():
    format = ChatFormat(AutoTokenizer.from_pretrained(REAL_MODEL))
    assert prove_local(format.tokenizer.chat_template)
    for seed in range(3):
        assert_exact(format, seed)


class Endless(Echo):
    def user_reply(self, message):
        return "Again."

    def demonstrate(self):
        while True:
            yield call(text="hi")


@pytest.mark.parametrize("context", ["stop", "summary"])
@pytest.mark.parametrize(
    ("source", "says"),
    [
        (PLAIN, 'call echo("hi")'),
        (qwen_style(), "hello"),
        (
            qwen_style(),
            '<think>\nhm\n</think>\n\n<tool_call>{"name":"echo","arguments":{"text":"hi"}}</tool_call>',
        ),
        (qwen_style(), None),
    ],
    ids=["compact calls", "user replies", "reasoning and calls", "demonstration"],
)
def test_the_text_rendered_and_encoded_grows_in_line_with_the_turns(source, says, context, monkeypatch):
    format, lengths = chat_format(source), []
    apply, encode = format.apply, format.encode
    monkeypatch.setattr(format, "apply", lambda *given: (text := apply(*given), lengths.append(len(text)))[0])
    monkeypatch.setattr(format, "encode", lambda text: (lengths.append(len(text)), encode(text))[1])

    def characters(turns):
        lengths.clear()
        policy = Dictated(format, says) if says else Demonstrator(format)
        [episode] = play(Endless, policy, max_turns=turns, max_context_tokens=10**6, context=context)
        assert (episode.turns, len(list(episode.branches()))) == (turns, 1)
        return sum(lengths)

    assert characters(90) < 3.6 * characters(30)
