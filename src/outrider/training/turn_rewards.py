"""A reward for each turn, which the model itself gives with the help of what only the environment knows.

Both kinds are read from an episode's recorded ids, so they work with any sampler, and a group's rollouts
share their prefixes. Neither changes the episode's reward: each is a bonus on the advantage of some replies.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from statistics import fmean, pstdev
from typing import NamedTuple

from outrider.core.episode import Episode
from outrider.core.messages import Message
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.loading import Hint
from outrider.training.config import TurnReward
from outrider.training.packing import Bonus, Bonuses, Row, Target

HOOKS: dict[TurnReward, str] = {"answer_gain": "gold_answer", "privileged": "privileged_context"}
"""The environment's method that each kind asks."""
MAX_HINT_TOKENS = 128
_LEAST_GAIN_SPREAD = 1.0
"""In nats. Where no rollout found anything, smaller differences are noise, and are not scaled up."""
_MAX_SHIFT, _LEAST_SHIFT_SPREAD = 2.0, 0.1
_PROMPT_END = 64


class Turn(NamedTuple):
    """A reply, with the index of its span and the ids before it. A malformed or repeated call is `wasted`."""

    span: int
    prompt: list[int]
    ids: list[int]
    reply: Message
    is_wasted: bool


Scores = list[list[float | None]]
"""For each episode of a group, a figure for each turn that has one."""


class TurnRewards:
    """`logprobs` gives the model's log-probability of each target of some rows."""

    def __init__(
        self,
        kind: TurnReward,
        weight: float,
        format: ChatFormat,
        window: int | None,
        logprobs: Callable[[Sequence[Row]], list[list[float]]],
    ) -> None:
        self._is_gain, self._weight = kind == "answer_gain", weight
        self._format, self._window, self._logprobs = format, window, logprobs

    def score(
        self, groups: Sequence[Sequence[Episode]], hints: Sequence[Hint | None]
    ) -> tuple[list[list[Bonuses]], float | None]:
        """Return each episode's bonuses, and in nats the mean gain of an episode or shift of a call."""
        turns = [
            [list(turns_of(episode)) if hint and episode.reward else [] for episode in group]
            for group, hint in zip(groups, hints, strict=True)
        ]
        make_rows = self._answer_rows if self._is_gain else self._call_rows
        asked = [
            [[self._fitting(make_rows(turn, hint)) for turn in own] if hint else [] for own in group]
            for group, hint in zip(turns, hints, strict=True)
        ]
        # One call for the whole step, so that its instructions are read once.
        found = iter(
            self._logprobs([row for group in asked for own in group for rows in own for row in rows])
        )
        bonuses = []
        means: list[float] = []
        for group, group_rows in zip(turns, asked, strict=True):
            read = [[list(islice(found, len(rows))) for rows in own] for own in group_rows]
            if self._is_gain:
                scores = [gains_to_go([sum(each[0]) if each else None for each in own]) for own in read]
                means += (own[0] for own in scores if own and own[0] is not None)
                standard = against_same_turn(scores)
            else:
                scores = [[fmean(each[0]) - fmean(each[1]) if each else None for each in own] for own in read]
                means += (score for own in scores for score in own if score is not None)
                standard = against_all_calls(scores)
            bonuses.append([*map(self._bonuses, group, standard)])
        return bonuses, fmean(means) if means else None

    def _bonuses(self, turns: Sequence[Turn], scores: Sequence[float | None]) -> Bonuses:
        bonuses = {}
        for turn, score in zip(turns, scores, strict=True):
            if self._weight and score and not (turn.is_wasted and score > 0):
                bonuses[turn.span] = Bonus(
                    self._weight * score, 0 if self._is_gain else self._call_start(turn)
                )
        return bonuses

    def _fitting(self, rows: list[Row]) -> list[Row]:
        return [] if self._window and any(len(row.ids) >= self._window for row in rows) else rows

    def _answer_rows(self, turn: Turn, hint: Hint) -> list[Row]:
        """Put the gold answer in place of the reply."""
        format, prefix = self._format, hint.answer_prefix
        ending = format.decode(turn.prompt[-_PROMPT_END:])
        # The prompt of a forced answer has the prefix already.
        lead = "" if prefix and ending.endswith(prefix) else format.force_start(ending, prefix)
        words = f" {hint.text.removeprefix(prefix).lstrip()}" if prefix[-1:].strip() else hint.text
        answer = format.encode(format.escape(words))[:MAX_HINT_TOKENS]
        prompt = turn.prompt + (format.encode(lead) if lead else [])
        return [_row(prompt, answer, range(len(answer)))] if answer else []

    def _call_rows(self, turn: Turn, hint: Hint) -> list[Row]:
        """Return the sampled call after the prompt with the context, and after the prompt as it was."""
        if not turn.reply.tool_calls:
            return []
        format, controls = self._format, {*self._format.controls.values()}
        context, history = hint.text.casefold(), format.decode(turn.prompt).casefold()

        def is_scored(token: int) -> bool:
            # A word that only the context holds would pay for guessing.
            word = format.decode([token]).strip().casefold()
            return token not in controls and (word not in context or word in history)

        scored = [at for at in range(self._call_start(turn), len(turn.ids)) if is_scored(turn.ids[at])]
        prompts = with_context(turn.prompt, hint.text, format), turn.prompt
        return [_row(prompt, turn.ids, scored) for prompt in prompts] if scored else []

    def _call_start(self, turn: Turn) -> int:
        """Count the tokens up to the end of the reasoning."""
        reasoning, decode = turn.reply.reasoning.strip(), self._format.decode
        return bisect_left(range(len(turn.ids)), True, key=lambda end: reasoning in decode(turn.ids[:end]))


def turns_of(episode: Episode) -> Iterator[Turn]:
    paths: list[list[int]] = []
    for span in episode.spans:
        paths.append(([] if span.parent is None else paths[span.parent]) + span.ids)
    sampled = (index for index, span in enumerate(episode.spans) if span.sampled)
    refused, made = {call.id for call in episode.calls if call.error}, []
    for index, reply in zip(sampled, episode.replies, strict=True):
        ids, calls = episode.spans[index].ids, [(call.name, call.arguments) for call in reply.tool_calls]
        is_malformed = any(call.error or call.id in refused for call in reply.tool_calls)
        is_repeated = bool(calls) and all(call in made for call in calls)
        made += calls
        yield Turn(
            index, paths[index][: len(paths[index]) - len(ids)], ids, reply, is_malformed or is_repeated
        )


def with_context(prompt: Sequence[int], context: str, format: ChatFormat) -> list[int]:
    """Add text to the end of the first message. No id around it is encoded again."""
    ends, controls = format.end_ids, {*format.controls.values()}
    # Where only replies have an end token, as in Mistral's, the mark that opens the first reply serves.
    if ends.isdisjoint(format.encode(format.render([Message(role="user", content="?")], ()))):
        first_reply = next((at for at, token in enumerate(prompt) if token in ends), len(prompt))
        marks = (at for at in reversed(range(first_reply)) if prompt[at] in controls)
    else:
        marks = (at for at, token in enumerate(prompt) if token in ends)
    end = next(marks, 0)
    added = format.encode(format.escape(f"\n\n{context}"))[:MAX_HINT_TOKENS]
    return [*prompt[:end], *added, *prompt[end:]]


def gains_to_go(logprobs: Sequence[float | None]) -> list[float | None]:
    """Pay each turn the rise from its prompt to the episode's last.

    So a call that only leads to the evidence is paid too, and more turns earn no more.
    """
    last = logprobs[-1] if logprobs else None
    return [None if each is None or last is None else last - each for each in logprobs]


def against_same_turn(gains: Scores) -> Scores:
    """Standardise each turn's gain among the group's. A last reply is a rival that gained nothing."""
    columns = [_standardised(column, _LEAST_GAIN_SPREAD) for column in zip_longest(*gains)]
    return [
        [columns[turn][number] if turn + 1 < len(own) else None for turn in range(len(own))]
        for number, own in enumerate(gains)
    ]


def against_all_calls(shifts: Scores) -> Scores:
    clipped = [each and max(-_MAX_SHIFT, min(_MAX_SHIFT, each)) for own in shifts for each in own]
    standard = iter(_standardised(clipped, _LEAST_SHIFT_SPREAD))
    return [list(islice(standard, len(own))) for own in shifts]


def _standardised(scores: Sequence[float | None], least_spread: float) -> list[float | None]:
    known = [each for each in scores if each is not None] or [0.0]
    mean, unit = fmean(known), max(pstdev(known), least_spread)
    # The same prompt in two passes differs by rounding, which is no signal.
    is_flat = max(known) - min(known) < least_spread / 20
    return [None if each is None else 0.0 if is_flat else (each - mean) / unit for each in scores]


def _row(prompt: list[int], reply: Sequence[int], scored: Sequence[int]) -> Row:
    targets = [Target(len(prompt) + at - 1, reply[at], None, 0.0, 0.0) for at in scored]
    return Row([*prompt, *reply[: scored[-1]]], targets)
