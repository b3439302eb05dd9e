"""The reward: the bands of Kalyan and Andrews, with terms inside each band that follow ART-E's."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider import Episode, Reward
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence
from outrider.envs.search.answers import ParsedAnswer, parse_answer
from outrider.envs.search.grading import is_right
from outrider.envs.search.meaning import says_only_no_answer, spelled
from outrider.envs.search.results import Trail, document_of


@dataclass(frozen=True)
class Bands:
    """Where each band starts, and the size of a term inside the failing bands and the successful one."""

    success: float
    abstained: float
    wrong: float
    bad_call: float
    progress_credit: float
    success_bonus: float

    @property
    def best_failure(self) -> float:
        return max(self.abstained, self.wrong, self.bad_call) + 4 * self.progress_credit


def reward_for(
    episode: Episode,
    question: Question,
    evidence: Sequence[Evidence],
    trail: Trail,
    bands: Bands,
    verdict: bool | None = None,
    passage: str = "",
) -> Reward:
    """Score an episode. Of its text, only the final answer is read.

    `verdict` is a judge's, on a prose answer. With none, prose may quote `passage`, its first citation.
    """
    answer = parse_answer(episode.answer)
    abstained = declines(question, answer)
    attempted = bool(answer.text or answer.citations) and not abstained
    needed = () if question.kind == "absent" else evidence
    # Later citations never count, so citing everything buys nothing.
    counted = answer.citations[: len(needed)]
    seen = set(map(document_of, trail.shown))
    progress = {
        "found_document": all(seen.intersection(map(document_of, e.passages)) for e in needed),
        "evidence_shown": all(e.passages & trail.shown for e in needed),
        "evidence_cited": attempted and all(e.passages.intersection(counted) for e in needed),
    }
    if question.kind == "absent":
        right = success = abstained
    else:
        right = attempted and (is_right(question, answer.text, passage) if verdict is None else verdict)
        success = right and progress["evidence_cited"]

    if success:
        terms = {
            "few_citations": len(needed) / len(answer.citations) if needed else 1.0,
            # A bonus for each turn saved would punish a second search, and spend training on groups that
            # have all succeeded.
            "few_turns": episode.stop != "turn_limit",
            "no_bad_calls": not episode.bad_calls,
        }
        parts = {"band": bands.success} | {name: bands.success_bonus * term for name, term in terms.items()}
    else:
        band = bands.bad_call if episode.bad_calls else bands.abstained if abstained else bands.wrong
        earned = {name: bool(needed) and done for name, done in progress.items()}
        # A model that can't succeed would learn to type one id by heart, if any that exists earned this.
        earned["valid_ids"] = trail.followed_ids > 0 and not (trail.guessed_ids or trail.unknown_ids)
        parts = {"band": band} | {name: bands.progress_credit * done for name, done in earned.items()}

    metrics: dict[str, float] = {
        "attempted_answer": attempted,
        "abstained": abstained,
        "out_of_turns": episode.stop == "turn_limit",
        "bad_call": episode.bad_calls > 0,
        "unknown_id": trail.unknown_ids > 0,
        "searches": trail.searches,
        "reads": trail.reads,
        "citations": len(answer.citations),
    }
    if needed:
        metrics |= progress
        metrics["evidence_read"] = all(e.passages & trail.read for e in needed)
    elif question.kind != "absent":
        metrics["success_without_document"] = success
    if question.kind == "judged" and verdict is None:
        metrics["prose_unconfirmed"] = bool(answer.text) and progress["evidence_cited"] and not right
    if question.kind != "passage":
        metrics["answer_correct"] = right
    # Every term is always present, so that the means of the parts add up to the mean reward.
    parts = dict.fromkeys(_TERMS, 0.0) | parts
    return Reward(value=sum(parts.values()), success=success, parts=parts, metrics=metrics)


def declines(question: Question, answer: ParsedAnswer) -> bool:
    """Say whether an answer abstains. Where the reference is itself "unknown", that is an answer."""
    if question.kind == "absent":
        return answer.abstained or says_only_no_answer(spelled(answer.text))
    return answer.abstained and not (question.kind in ("text", "judged") and is_right(question, answer.text))


def succeeds(answer: str, question: Question, evidence: Sequence[Evidence]) -> bool:
    """Grade a reply of the pipeline, for choosing its rules and never for a report.

    A bare citation stands for whole sentences, which is the best that it can give for prose.
    """
    episode = Episode(task_id=question.id, answer=answer)
    verdict = True if question.kind == "judged" and not parse_answer(answer).text else None
    return reward_for(episode, question, evidence, Trail(), Bands(1, 0, 0, 0, 0, 0), verdict).success


_TERMS = (
    *("band", "few_citations", "few_turns", "no_bad_calls"),
    *("found_document", "evidence_shown", "evidence_cited", "valid_ids"),
)
