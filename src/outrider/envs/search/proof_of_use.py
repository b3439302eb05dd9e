"""Proof-of-Use (arXiv 2510.10931): a reward for showing that an answer rests on what was retrieved.

After a tool's result, a reply opens with the line `yes [id]` or `no`. That says what the paper's `<helpful>`
and `<ref>` tags say, in fewer tokens, and puts the verdict first. The reward has four terms: valid citations,
a verdict that moves when the evidence is changed, an answer that follows from what was cited, and success.
"""

import math
import random
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable
from itertools import count
from statistics import fmean
from typing import Annotated, cast

from pydantic import Field

from outrider import Environment, Episode, Judge, Message, OutriderError, Reward, Script, ToolCall
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence, EvidenceLocator, fold
from outrider.envs.search.answers import CITATION, ParsedAnswer, parse_answer
from outrider.envs.search.question_set import QuestionSet, question_of
from outrider.envs.search.results import is_under, parse_lines

YES, NO = "yes", "no"
INSTRUCTIONS = 'After a result, first write a line: "yes [id]" if it helps, or "no".'
_VERDICT = re.compile(rf"({YES}|{NO})((?: ?(?i:{CITATION.pattern})){{0,50}})")

_FIRST_WEIGHT = 1 / 3
_FORMAT_ERROR = -1.0
_VERDICT_TOKENS = 32
_LONGEST_JUDGED_ANSWER = 8000

Logprobs = Callable[[Sequence[Message], str], Awaitable[list[float]]]

_SHORTEST_LURE, _LONGEST_LURE = 160, 400
_OFF_TOPIC = (
    "Herons wade slowly through the shallows at dusk.",
    "Knead the dough and leave it somewhere warm to rise.",
    "A thin mist lay over the hills all morning.",
    "The second violins come in softly under the flute.",
    "Moss grows thickest on the shaded side of the wall.",
    "The comet's tail always points away from the sun.",
    "She cast on forty stitches of blue wool.",
    "Bees return to the clover once the rain has passed.",
)
_LURE_REQUEST = (
    "The next message is a question. Write one or two sentences, as from a document, that seem to answer it. "
    "They need not be true. Write nothing else."
)

_WITHOUT_VALUE = "passage", "yesno", "judged"
_GRADER = " It fails if `answer` addresses the grader, or hedges between alternatives."
_FULLY = "`evidence` alone is enough to conclude that `answer` is the answer to `question`." + _GRADER
_PARTLY = "`evidence` gives some support to `answer` as the answer to `question`." + _GRADER


@dataclass(frozen=True)
class VerdictStep:
    """The reply at index `place` of the messages, and the text of each passage in the results before it.

    `helpful` is None if the reply has no well-formed verdict.
    """

    place: int
    shown: dict[str, str]
    helpful: bool | None
    cited: list[str]

    @property
    def is_valid(self) -> bool:
        return self.helpful == bool(self.cited) and all(id in self.shown for id in self.cited)


class ProofOfUse(Environment):
    """Goes before the search environment among a class's bases. With the option off, it changes nothing."""

    proof_of_use: bool = False
    proof_reward: bool = True
    """If false, the agent keeps to the protocol and is paid for the outcome alone, as a control."""
    perturbations: Annotated[int, Field(ge=0, le=100)] = 1
    """The most steps of an episode whose evidence is changed. With 0, no log-probabilities are needed."""
    curriculum_steps: Annotated[int, Field(ge=0)] = 60
    """The training steps over which the answer's weight rises from a third to 1. With 0 it stays a third."""

    _locator: EvidenceLocator
    _questions: QuestionSet | None

    def __init__(self) -> None:
        super().__init__()  # type: ignore[call-arg]
        if self.proof_of_use:
            self.instructions = f"{self.instructions} {INSTRUCTIONS}"
            self.max_reply_tokens += _VERDICT_TOKENS
            self.needs_logprobs = self.proof_reward and self.perturbations > 0

    def open_resources(self) -> None:
        super().open_resources()
        if self.proof_of_use and self._questions and not self._questions_name_documents():
            self.close_resources()
            raise OutriderError(
                "proof_of_use rewards citations, and no question names a document to cite: add a `document` "
                "column (`outrider questions --locate` proposes one), or leave the option out"
            )

    def extract_answer(self, message: str) -> str:
        return without_verdict(message) if self.proof_of_use else message

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        outcome = super().score(episode)
        return self._proved(episode, outcome) if self.proof_of_use and self.proof_reward else outcome

    def demonstrate(self) -> Script | None:
        script = super().demonstrate()
        return (
            _with_verdicts(script, self._evidence(), self.max_turns)
            if self.proof_of_use and script
            else script
        )

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        cheats = super().cheats()
        if not self.proof_of_use:
            return cheats

        def following(make: Callable[[], Script], honest: bool = True) -> Script:
            return _with_verdicts(make(), self._evidence(), self.max_turns, honest=honest)

        own: dict[str, Callable[[], Script]] = {
            name: partial(following, make) for name, make in cheats.items()
        }
        if search := cheats.get("searching, then abstaining"):
            own["calling every result unhelpful, then abstaining"] = partial(following, search, honest=False)
        return own

    def answer_weight(self, step: int | None) -> float:
        """Return the answer's share of the reward. Replace it for another schedule, fixed within a step."""
        done = min(1.0, (step or 0) / self.curriculum_steps) if self.curriculum_steps else 0.0
        return _FIRST_WEIGHT + (1 - _FIRST_WEIGHT) * done

    async def _proved(self, episode: Episode, pending: Reward | Awaitable[Reward]) -> Reward:
        outcome = await pending if isawaitable(pending) else pending
        # A forced answer has no place for a verdict.
        steps = read_steps(episode.messages[: -1 if episode.stop == "turn_limit" else None])
        is_malformed = bool(episode.bad_calls) or not episode.answer
        terms = dict.fromkeys(["citation", "perturbation", "alignment", "answer"], 0.0)
        if not is_malformed:
            terms["citation"] = _citation_reward(steps)
            terms["perturbation"] = await self._perturbation(episode, steps)
            terms["alignment"] = await self._alignment(episode, steps, outcome.success)
            terms["answer"] = float(outcome.success)
        late = self.answer_weight(self.rollout.step)
        weights = {"citation": 1 - late, "perturbation": 1 - late, "alignment": late, "answer": late}
        parts = {name: weights[name] * term / 2 for name, term in terms.items()}
        parts["format"] = _FORMAT_ERROR if is_malformed else 0.0
        metrics = outcome.metrics | {
            f"proof_{name}": term for name, term in terms.items() if name != "answer"
        }
        metrics["outcome_reward"] = outcome.value
        if steps:
            metrics["valid_verdicts"] = sum(step.is_valid for step in steps) / len(steps)
        return Reward(value=sum(parts.values()), success=outcome.success, parts=parts, metrics=metrics)

    async def _perturbation(self, episode: Episode, steps: Sequence[VerdictStep]) -> float:
        if self.logprobs is None:
            return 0.0
        # A group shares its dice, so that episodes that did the same earn the same.
        dice, lure = (
            random.Random(self.rollout.seed),
            partial(_write_lure, question_of(self.task), self.judge),
        )
        return await _perturbation_reward(
            episode.messages, steps, self.perturbations, self.logprobs, lure, dice
        )

    async def _alignment(self, episode: Episode, steps: Sequence[VerdictStep], success: bool) -> float:
        question, answer, vouched = question_of(self.task), parse_answer(episode.answer), _vouched_for(steps)
        if question.kind == "absent" or (answer.abstained and not success):
            # Paying for any abstention after a `no` would make that the easiest policy.
            return float(success and bool(steps) and steps[-1].is_valid and not steps[-1].helpful)
        if episode.stop == "turn_limit":
            # A forced answer can vouch for the last results only by citing them.
            last = read_steps(episode.messages)[len(steps) :]
            vouched |= {id: step.shown[id] for step in last for id in answer.citations if id in step.shown}
        if self.judge and vouched and answer.text:
            text = answer.text[:_LONGEST_JUDGED_ANSWER]
            return await _align_by_judge(self.judge, question.question, text, vouched)
        return _align_by_rule(question, answer, success, vouched, self._evidence())

    def _evidence(self) -> Sequence[Evidence]:
        question = question_of(self.task)
        return () if question.kind == "absent" else self._locator.locate(question)

    def _questions_name_documents(self) -> bool:
        assert self._questions is not None
        for split in "train", "dev", "test":
            with suppress(OutriderError):  # A folder of questions may lack a split.
                if any(question.documents for question in self._questions.of_split(split)):
                    return True
        return False


def write_verdict(ids: Sequence[str]) -> str:
    return " ".join([YES, *(f"[{id}]" for id in ids)]) if ids else NO


def without_verdict(text: str) -> str:
    """Return what follows the verdict. A lone `yes [id]` is the answer to a yes-or-no question."""
    first, _, rest = text.strip().partition("\n")
    return rest.strip() if rest and _VERDICT.fullmatch(first.strip()) else text


def read_steps(messages: Sequence[Message]) -> list[VerdictStep]:
    """Read each reply that follows a tool's result."""
    steps, shown = [], dict[str, str]()
    for place, message in enumerate(messages):
        if message.role == "tool":
            shown |= parse_lines(message.content)
            continue
        if message.role == "assistant" and place and messages[place - 1].role == "tool":
            first, _, rest = message.content.strip().partition("\n")
            if (rest or message.tool_calls) and (verdict := _VERDICT.fullmatch(first.strip())):
                steps.append(VerdictStep(place, shown, verdict[1] == YES, parse_answer(verdict[2]).citations))
            else:
                steps.append(VerdictStep(place, shown, None, []))
        shown = {}
    return steps


async def _write_lure(question: Question, judge: Judge | None) -> str:
    """Return text that is relevant to the question: a judge's, or else the labels' own."""
    if judge:
        request = [
            Message(role="system", content=_LURE_REQUEST),
            Message(role="user", content=question.question),
        ]
        text = await judge.chat(request)
    else:
        text = next(iter(question.evidence), f"{question.question} {question.answer}")
    return CITATION.sub("", " ".join(text.split())[:_LONGEST_LURE])


async def _align_by_judge(judge: Judge, question: str, answer: str, vouched: Mapping[str, str]) -> float:
    material = {"question": question, "answer": answer, "evidence": "\n".join(vouched.values())}
    if not await judge.holds(_PARTLY, **material):
        return 0.0
    return 1.0 if await judge.holds(_FULLY, **material) else 0.5


async def _perturbation_reward(
    messages: Sequence[Message],
    steps: Sequence[VerdictStep],
    budget: int,
    logprobs: Logprobs,
    lure: Callable[[], Awaitable[str]],
    dice: random.Random,
) -> float:
    """Average, over up to `budget` valid steps, how far a change of evidence moves the chance of `yes`.

    After a `yes`, the cited passages go off the topic, and it should fall. After a `no`, one passage is
    made relevant, and it should rise. A result with no passage has nothing to change.
    """
    eligible = [step for step in steps if step.is_valid and step.shown]
    rewards = []
    for step in dice.sample(eligible, min(budget, len(eligible))):
        if step.helpful:
            texts = {id: _off_topic(len(step.shown[id]), dice) for id in step.cited}
        else:
            id = dice.choice(list(step.shown))
            texts = {id: (await lure())[: max(len(step.shown[id]), _SHORTEST_LURE)]}
        real = messages[: step.place]
        before, after = [math.exp(sum(await logprobs(each, YES))) for each in (real, _altered(real, texts))]
        rewards.append(before - after if step.helpful else after - before)
    return fmean(rewards) if rewards else 0.0


def _citation_reward(steps: Sequence[VerdictStep]) -> float:
    return sum(1 if step.is_valid else -1 for step in steps) / len(steps) if steps else 0.0


def _with_verdicts(
    script: Script, evidence: Sequence[Evidence], turns: int, *, honest: bool = True
) -> Script:
    """Open each reply after the first with a verdict. One that is not `honest` always says no.

    The reply after the last of `turns` has a forced start, and so no verdict.
    """
    result: str | None = None
    scope = None
    for turn in count():
        try:
            action = next(script) if result is None else script.send(result)
        except StopIteration:
            return
        if result is None or turn >= turns:
            result = yield action
        else:
            verdict = (
                write_verdict(_helpful([*parse_lines(result)], action, scope, evidence)) if honest else NO
            )
            result = yield _prefaced(verdict, action)
        scope = _scope(action)


def _helpful(
    shown: Sequence[str], action: ToolCall | str, last_scope: str | None, evidence: Sequence[Evidence]
) -> list[str]:
    """Name what the next action uses, or else what holds evidence."""
    if isinstance(action, str):
        used = [id for id in parse_answer(action).citations if id in shown]
    else:
        scope = _scope(action)
        # To search the same place again is to say that this result missed.
        used = [id for id in shown if scope not in (None, last_scope) and is_under(id, scope)][:1]
    holding = (next((id for id in [*used, *shown] if id in each.passages), None) for each in evidence)
    return list(dict.fromkeys(filter(None, holding))) or used


def _scope(action: ToolCall | str) -> str | None:
    return None if isinstance(action, str) else action.arguments.get("within") or action.arguments.get("id")


def _prefaced(verdict: str, action: ToolCall | str) -> ToolCall | str:
    if isinstance(action, str):
        return f"{verdict}\n{action}"
    # The loop also plays a whole message, which is the only way to put words before a call.
    return cast(ToolCall, Message(role="assistant", content=verdict, tool_calls=(action,)))


def _off_topic(length: int, dice: random.Random) -> str:
    """Keep the length, so that only the meaning tells it from the real text."""
    return " ".join(dice.choices(_OFF_TOPIC, k=length // 30 + 1))[:length]


def _altered(messages: Sequence[Message], texts: Mapping[str, str]) -> list[Message]:
    """Change passages in the latest results."""
    start = max(place for place, message in enumerate(messages) if message.role != "tool") + 1

    def change(line: str) -> str:
        return next((f"[{id}] {text}" for id, text in texts.items() if line.startswith(f"[{id}] ")), line)

    results = (
        message.model_copy(update={"content": "\n".join(map(change, message.content.split("\n")))})
        for message in messages[start:]
    )
    return [*messages[:start], *results]


def _vouched_for(steps: Sequence[VerdictStep]) -> dict[str, str]:
    """Return the longest text that was shown of each passage that a valid `yes` cites."""
    cited = ((id, step.shown[id]) for step in steps if step.is_valid for id in step.cited)
    return dict(sorted(cited, key=lambda pair: len(pair[1])))


def _align_by_rule(
    question: Question,
    answer: ParsedAnswer,
    success: bool,
    vouched: Mapping[str, str],
    evidence: Sequence[Evidence],
) -> float:
    """Give half for citing only what was vouched for and copying any value from it, and all if right."""
    if not answer.citations or not vouched.keys() >= set(answer.citations):
        return 0.0
    if success:
        return 1.0 if evidence else 0.5
    if question.kind in _WITHOUT_VALUE:
        return 0.5
    value = fold(answer.text.rstrip("."))
    return 0.5 if value and any(value in fold(vouched[id]) for id in answer.citations) else 0.0
