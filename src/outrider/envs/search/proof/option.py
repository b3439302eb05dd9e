"""The `proof_of_use` option of `search`: its prompt, its reward and its curriculum."""

import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Annotated

from pydantic import Field

from outrider import Environment, Episode, OutriderError, Reward, Script
from outrider.corpus.questions.evidence import Evidence, EvidenceLocator
from outrider.envs.search.answers import parse_answer
from outrider.envs.search.proof import protocol
from outrider.envs.search.proof.alignment import align_by_judge, align_by_rule, vouched_for
from outrider.envs.search.proof.perturbation import perturbation_reward, write_lure
from outrider.envs.search.proof.verdicts import with_verdicts
from outrider.envs.search.question_set import QuestionSet, question_of

_FIRST_WEIGHT = 1 / 3
_FORMAT_ERROR = -1.0
_VERDICT_TOKENS = 32
_LONGEST_JUDGED_ANSWER = 8000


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
            self.instructions = f"{self.instructions} {protocol.INSTRUCTIONS}"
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
        return protocol.without_verdict(message) if self.proof_of_use else message

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        outcome = super().score(episode)
        return self._proved(episode, outcome) if self.proof_of_use and self.proof_reward else outcome

    def demonstrate(self) -> Script | None:
        script = super().demonstrate()
        return (
            with_verdicts(script, self._evidence(), self.max_turns)
            if self.proof_of_use and script
            else script
        )

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        cheats = super().cheats()
        if not self.proof_of_use:
            return cheats

        def following(make: Callable[[], Script], honest: bool = True) -> Script:
            return with_verdicts(make(), self._evidence(), self.max_turns, honest=honest)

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
        steps = protocol.read_steps(episode.messages[: -1 if episode.stop == "turn_limit" else None])
        is_malformed = bool(episode.bad_calls) or not episode.answer
        terms = dict.fromkeys(["citation", "perturbation", "alignment", "answer"], 0.0)
        if not is_malformed:
            terms["citation"] = protocol.citation_reward(steps)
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

    async def _perturbation(self, episode: Episode, steps: Sequence[protocol.Step]) -> float:
        if self.logprobs is None:
            return 0.0
        # A group shares its dice, so that episodes that did the same earn the same.
        dice, lure = random.Random(self.rollout.seed), partial(write_lure, question_of(self.task), self.judge)
        return await perturbation_reward(
            episode.messages, steps, self.perturbations, self.logprobs, lure, dice
        )

    async def _alignment(self, episode: Episode, steps: Sequence[protocol.Step], success: bool) -> float:
        question, answer, vouched = question_of(self.task), parse_answer(episode.answer), vouched_for(steps)
        if question.kind == "absent" or (answer.abstained and not success):
            # Paying for any abstention after a `no` would make that the easiest policy.
            return float(success and bool(steps) and steps[-1].is_valid and not steps[-1].helpful)
        if episode.stop == "turn_limit":
            # A forced answer can vouch for the last results only by citing them.
            last = protocol.read_steps(episode.messages)[len(steps) :]
            vouched |= {id: step.shown[id] for step in last for id in answer.citations if id in step.shown}
        if self.judge and vouched and answer.text:
            text = answer.text[:_LONGEST_JUDGED_ANSWER]
            return await align_by_judge(self.judge, question.question, text, vouched)
        return align_by_rule(question, answer, success, vouched, self._evidence())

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
