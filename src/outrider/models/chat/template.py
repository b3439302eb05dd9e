"""A model's chat format. Only its template writes control tokens; text from outside stays text."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, meta, nodes

from outrider.core.environment import Grammar
from outrider.core.errors import OutriderError, explain, suggest
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.models.chat import calls
from outrider.models.chat.dialect import (
    AGAIN,
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    SYSTEM,
    THOUGHT,
    TOOL,
    TemplateProbe,
    compact_turns,
    gist,
    lost_word,
    native_turn,
    one_call_a_turn,
    refusal,
    reply_text,
    user_first,
    with_listing,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A Unicode noncharacter. It is put inside each control token's spelling in outside text, and the
# pieces on either side are encoded apart, so the text is kept and the control token can't form.
_BREAK = "\ufdd0"
_BASE_MODEL_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{{ '\\n' }}{% endif %}"
)


class ChatFormat:
    """Turns messages into text and ids, and sampled ids into a message.

    What the template can do is found by trying it. If a call that it renders can be read back, its own
    tool calling is used; otherwise tools are listed in the system prompt, with the compact syntax. One
    under which a sample episode does not read back is refused. `options` are variables of the template.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        end_ids: Iterable[int] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.options = tokenizer, dict(options or {})
        self.template = None if tokenizer.chat_template else _BASE_MODEL_TEMPLATE
        source = tokenizer.get_chat_template(self.template, [TOOL.schema()])
        self._check_options(source)
        self.controls = controls = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if len(token.content) > 1 and (token.special or token.content[0] in "<[")
        }
        self._control = _any_of(controls)
        self._control_start = re.compile(f"(?={self._control.pattern})(.)", re.DOTALL)
        given = {*end_ids, *([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])}
        probe = TemplateProbe(
            self.apply, self._control, {text for text, id in controls.items() if id in given}
        )
        self._dialect = dialect = probe.dialect(source, getattr(tokenizer, "response_template", None))
        self.end_id = controls[dialect.end]
        self.end_ids = frozenset({self.end_id, controls[dialect.call_end], *given})
        self._end = _any_of(text for text, token_id in controls.items() if token_id in self.end_ids)
        self._call_mark = _any_of(it for it in controls if re.search("tool.?call", it) and it in source)
        self._can_skip_thinking = "enable_thinking" in source
        self._reader = reader = dialect.reader
        try:
            asked = self.render([QUESTION], [TOOL])
            self._blank, answer = self._written(ANSWER, [TOOL])
            self._answer_header = answer.partition(ANSWER.content)[0]
            self._check_round_trip(asked)
        except OutriderError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise refusal(f"fails on a short episode ({explain(error)[:200]})") from None
        is_told_not_to = bool(reader.prefill(asked)) and not reader.is_thinking(asked)
        self._thinks = reader.has_reasoning and not is_told_not_to
        self._gap = re.escape(self.force_start(asked, ""))
        self.reply_allowance = 1024 * self._thinks + 32 * dialect.has_own_calls
        """Tokens beyond an environment's default reply, for reasoning and for a wordier call syntax."""

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], *, prompt: bool = True) -> str:
        """Return the text that `encode` takes, ending with the opening of a reply if `prompt`."""
        return self.apply(self.turns(messages, tools), self.schemas(tools), prompt)

    def turns(self, messages: Sequence[Message], tools: Sequence[Tool], *, opening: bool = True) -> list[Any]:
        """Return messages as the template takes them. If not the `opening`, they start with a reply."""
        if self._dialect.has_own_calls:
            found = [native_turn(message) for message in messages]
        else:
            found = compact_turns(with_listing(messages, tools) if opening else messages, tools)
        found = self.escape(found)
        for rewrite in self._dialect.rewrites:
            if opening or rewrite is not user_first:
                found = rewrite(found)
        return found

    def schemas(self, tools: Sequence[Tool]) -> list[Any] | None:
        has_any = self._dialect.has_own_calls and tools
        return [self.escape(tool.schema()) for tool in tools] if has_any else None

    def escape(self, value: Any) -> Any:
        """Disarm control tokens in a string, or in all the strings of a JSON value."""
        if isinstance(value, str):
            text = value.replace(_BREAK, "\ufffd")
            # The plain search is far quicker, and most text has nothing to find.
            return self._control_start.sub(rf"\1{_BREAK}", text) if self._control.search(text) else text
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, rendered: str) -> list[int]:
        pieces = self.tokenizer(rendered.split(_BREAK), add_special_tokens=False, verbose=False)
        return [token_id for piece in pieces["input_ids"] for token_id in piece]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def prefill(self, prompt: str) -> str:
        """Return the marks of reasoning that end a prompt, which the template may leave out of the next."""
        return self._reader.prefill(prompt)

    def after_reply(self, rendered: str, reply: Message, last_id: int) -> tuple[list[int], str] | None:
        """Take rendered text that starts with a reply, which was sampled up to `last_id`.

        Return the end token if it is still due, and the text after it; or None if the sampled ids can't
        stand for the reply there.
        """
        dialect, end = self._dialect, self._end.search(rendered)
        is_call = dialect.has_own_calls and reply.tool_calls
        if end is None or not (is_call or self.controls[dialect.past_end] in self.end_ids):
            return None
        is_split = len(reply.tool_calls) > 1 and one_call_a_turn in dialect.rewrites
        if is_split or self.escape(reply.reasoning) not in rendered[: end.start()]:
            return None
        end_id, rest = self.controls[end[0]], rendered[end.end() :]
        if last_id not in self.end_ids:
            return [end_id], rest
        # Where a template has several end tokens, each says what comes next.
        return (
            ([], rest) if last_id == end_id or dialect.end == dialect.call_end == dialect.past_end else None
        )

    def force_start(self, prompt: str, prefix: str) -> str:
        """Return the text that makes the reply to this prompt an answer that begins with `prefix`."""
        return self._past_reasoning(prompt, self._blank) + self._answer_header + str(self.escape(prefix))

    def reply_pattern(self, grammar: Grammar, prefix: str, tools: Sequence[Tool]) -> str:
        """Return a regular expression for a reply. A model's own call syntax and reasoning are free."""
        answer = f"{re.escape(prefix)}(?:{grammar.answer})"
        if self._thinks:
            return f"{answer}|(?!{re.escape(prefix)})(?s:.*)"
        if self._dialect.has_own_calls:
            free = r"\s{0,2}(?:[<{]|\[[A-Z_]{4})(?s:.*)"
        else:
            free = calls.compact_pattern(tools, grammar.arguments)
        pattern = "|".join(filter(None, [answer, free]))
        return f"(?:{self._gap})?(?:{pattern})" if self._gap else pattern

    def parse(self, prompt: str, text: str, tools: Sequence[Tool]) -> Message:
        """Read the text that was sampled after a prompt, which may itself have opened the reasoning."""
        reply = self._reader.read(prompt, text, tools)
        if (
            tools
            and not (self._dialect.has_own_calls or reply.tool_calls)
            and self._call_mark.search(reply.content)
        ):
            # The model has called in a syntax that its prompt did not teach, which is no answer.
            call = calls.unreadable(f"write a call on one line, like {calls.COMPACT_EXAMPLE}")
            return reply.model_copy(update={"tool_calls": (call,)})
        return reply

    def write(self, prompt: str, reply: Message, tools: Sequence[Tool]) -> tuple[list[int], list[int]]:
        """Return the ids that would say a reply to this prompt, after those that skip the reasoning.

        The skip is no part of the reply: to train on it would teach a model never to think.
        """
        skip, text = self._write(prompt, reply, tools)
        end = self._dialect.call_end if reply.tool_calls else self._dialect.end
        return self.encode(skip) if skip else [], [*self.encode(text), self.controls[end]]

    def spell(self, reply: Message, tools: Sequence[Tool]) -> str:
        """Return the text of a reply to any prompt, with its end token."""
        text = self._write(self.render([QUESTION], tools), reply, tools)[1]
        return text + (self._dialect.call_end if reply.tool_calls else self._dialect.end)

    def leads(self) -> list[str]:
        """Return what may come before a spelt reply: the marks of no reasoning, and `THOUGHT`'s reasoning."""
        asked = self.render([QUESTION], [TOOL])
        (skip, answer), (_, thought) = (self._write(asked, reply, [TOOL]) for reply in (ANSWER, THOUGHT))
        return (
            [skip, thought.removesuffix(answer)] if self._thinks and THOUGHT.reasoning in thought else [skip]
        )

    def split(self, text: str) -> list[str | int]:
        """Cut what the template wrote into its plain text and the ids of its control tokens."""
        pieces = re.split(f"({self._control.pattern})", text)
        return [self.controls[piece] if at % 2 else piece for at, piece in enumerate(pieces) if piece]

    def apply(self, turns: list[Any], schemas: list[Any] | None, prompt: bool, template: str = "") -> str:
        return str(
            self.tokenizer.apply_chat_template(
                turns,
                tools=schemas,
                chat_template=template or self.template,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.options,
            )
        )

    def _write(self, prompt: str, reply: Message, tools: Sequence[Tool]) -> tuple[str, str]:
        reader, reasoning = self._reader, self.escape(reply.reasoning.strip())
        blank, body = self._written(reply.model_copy(update={"reasoning": ""}), tools)
        is_thinking = reader.is_thinking(prompt)
        if reasoning and (marks := reader.thoughts) and (is_thinking or not reader.prefill(prompt)):
            text = self._written(reply, tools)[1]
            if marks.open not in text or reasoning not in text:
                text = f"{marks.open}\n{reasoning}{_closing(marks.close)}{body}"
            return "", text.partition(marks.open)[2].lstrip() if is_thinking else text
        skip = self._past_reasoning(prompt, blank)
        return (skip, body) if skip.strip() else ("", skip + body)

    def _written(self, reply: Message, tools: Sequence[Tool]) -> tuple[str, str]:
        """Return a reply as the template writes it: any empty block of reasoning, and the rest.

        It is rendered with no past, which a template may rewrite when a reply is added.
        """
        text = reply_text(self.render([QUESTION, reply], tools, prompt=False), self._dialect.opening)
        return self._reader.split_blank(self._end.split(text, maxsplit=1)[0])

    def _past_reasoning(self, prompt: str, blank: str) -> str:
        """Return what leads from a prompt to a reply with no reasoning, given the template's empty block."""
        prefill, marks = self.prefill(prompt), self._reader.thoughts
        if not (prefill and marks):
            return blank if self._can_skip_thinking else ""
        if (written := blank.lstrip()).startswith(prefill):
            return written.removeprefix(prefill)
        if not self._reader.is_thinking(prompt):
            return ""
        return blank[blank.index(marks.close) :] if blank else _closing(marks.close)

    def _check_options(self, source: str) -> None:
        if not self.options:
            return
        template = parse_template(source)
        known = meta.find_undeclared_variables(template)
        known -= {node.name for node in template.find_all(nodes.Macro)}
        known -= {"messages", "raise_exception", "strftime_now", *self.tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        known -= inspect.signature(self.tokenizer.apply_chat_template).parameters.keys()
        if unknown := sorted(self.options.keys() - known):
            raise OutriderError(
                f"the model's chat template has no option {unknown[0]!r}: {suggest(unknown[0], known)}"
            )

    def _check_round_trip(self, asked: str) -> None:
        episode = [SYSTEM, QUESTION, CALL, RESULT, ANSWER, AGAIN]
        if word := lost_word(self.render(episode, [TOOL]), episode):
            lost = next((each for each in episode if each.content == word), CALL)
            raise refusal(f"loses or moves {'a call' if lost is CALL else f'a message of the {lost.role}'}")
        replies = {"an answer": ANSWER, "a call": CALL}
        samples = [(what, reply, *self._write(asked, reply, [TOOL])) for what, reply in replies.items()]
        # Reasoning in marks that are unknown would pass for the answer.
        shown = self.render([QUESTION, THOUGHT], [TOOL], prompt=False)
        thought = self._written(THOUGHT, [TOOL])[1]
        if THOUGHT.reasoning in shown:
            samples.append(("reasoning", THOUGHT, "", thought))
        for what, reply, skip, text in samples:
            read = self.parse(asked + skip if reply is not THOUGHT else "", text, [TOOL])
            if gist(read) != gist(reply):
                raise refusal(f"writes {what} that can't be read back, as {text[:120]!r}")


def parse_template(source: str) -> nodes.Template:
    # Transformers' own tag only opens a scope.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    return Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]).parse(
        source
    )


def _closing(mark: str) -> str:
    return f"\n{mark}\n\n" if mark == "</think>" else mark


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Match the longest. Shared beginnings are written once, so thousands of texts cost as much as a few."""

    def tree(ends: list[str]) -> str:
        if len(ends) == 1:
            return re.escape(ends[0])
        groups = groupby(filter(None, ends), lambda end: end[0])
        branches = (re.escape(first) + tree([end[1:] for end in group]) for first, group in groups)
        return f"(?:{'|'.join(branches)}){'' if ends[0] else '?'}"

    return re.compile(tree(ordered) if (ordered := sorted(texts)) else "(?!)")
