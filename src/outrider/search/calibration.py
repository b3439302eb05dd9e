"""Setting the pipeline's rules: how it weighs its scores, and when it says that it doesn't know."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from outrider.core.progress import Progress
from outrider.corpus.answering.pipeline import THRESHOLDS, Pipeline, Prediction, RankedPassage, Ranking, Rules
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence, EvidenceLocator
from outrider.envs.search.answers import ABSTENTION, write_answer
from outrider.envs.search.reward import succeeds

_FEWEST = 10
_FEWEST_FOR_THRESHOLD = 40
_CHOICES: dict[str, tuple[Any, ...]] = {
    "pool_weight": (0.0, 0.25, 0.5, 1.0, 2.0),
    "named_weight": (0.0, 0.5, 1.0, 2.0, 4.0, 8.0),
    "topic_weight": (0.0, 0.5, 1.0, 2.0, 4.0),
    "support_weight": (0.0, 1.0),
    "least_span_chance": (0.0, 0.15),
    "explains": (True, False),
    "margin_weight": (0.0, 0.25, 0.5, 1.0),
    "span_weight": (0.0, 0.5, 1.0),
}
_LEAST_GAIN = 0.007
"""A smaller gain on dev is noise."""
_WRONG_ANSWER_COST = 0.1
_SAMPLE, _ALWAYS = 200, 0.95


class _Case(NamedTuple):
    question: Question
    evidence: Sequence[Evidence]
    search: Ranking

    def is_right(self, reply: Prediction) -> bool:
        answer = write_answer(reply.text, [each.id for each in reply.cited]) if reply.cited else ABSTENTION
        return succeeds(answer, self.question, self.evidence)

    def without_evidence(self) -> Ranking:
        results = (r for r in self.search.results if not any(r.id in each.passages for each in self.evidence))
        return replace(self.search, results=tuple(results))


def scope_rules(pipeline: Pipeline, locator: EvidenceLocator, train: Sequence[Question]) -> Rules:
    """Learn how many documents an answer rests on, whether names help, and whether all use them."""
    labelled = [each for each in train if each.documents and each.kind != "absent"]
    rules = pipeline.rules
    if len(labelled) < _FEWEST:
        return rules
    sample, found = labelled[:: 1 + len(labelled) // _SAMPLE], {}
    for keeps in True, False:
        pipeline.rules = rules.model_copy(update={"keeps_to_names": keeps})
        found[keeps] = sum(_is_found(pipeline, each, locator.locate(each)) for each in sample) / len(sample)
    pipeline.rules = rules
    keeps = found[True] >= found[False] - 0.03
    named = [any(not r.is_entry for r in pipeline.name(each.question).documents) for each in sample]
    learned = {
        "keeps_to_names": keeps,
        "needs_name": keeps and sum(named) >= _ALWAYS * len(sample),
        "documents": median_low(len(each.documents) for each in labelled),
    }
    return rules.model_copy(update=learned)


def _is_found(pipeline: Pipeline, question: Question, evidence: Sequence[Evidence]) -> bool:
    naming = pipeline.name(question.question)
    if naming.missing:
        return False
    shortlist, _ = pipeline.shortlist(naming, pipeline.gather(naming), 3 * len(evidence))
    search = Ranking(naming, tuple(RankedPassage(candidate, 0, prior) for candidate, prior in shortlist))
    ids = {each.id for each in pipeline.eligible(search, pipeline.rules)}
    return all(each.passages & ids for each in evidence)


def calibrate(
    pipeline: Pipeline, locator: EvidenceLocator, dev: Sequence[Question], progress: Progress
) -> Rules:
    """Try each rule's choices in turn on dev, each with its best thresholds."""
    rules, cases = pipeline.rules, []
    if len(dev) < _FEWEST:
        return rules
    for done, question in enumerate(dev):
        progress("Setting thresholds on dev", done, len(dev))
        cases.append(_Case(question, locator.locate(question), pipeline.search(question.question)))
    best, _ = _with_thresholds(pipeline, cases, rules, paired=False)
    for name, choices in [*_CHOICES.items(), *_CHOICES.items()]:
        for trial in (rules.model_copy(update={name: choice}) for choice in choices):
            if (
                worth := _with_thresholds(pipeline, cases, trial, paired=False)[0]
            ) > best + _LEAST_GAIN * len(dev):
                best, rules = worth, trial
    progress("Setting thresholds on dev", len(dev), len(dev))
    return _with_thresholds(pipeline, cases, rules, paired=True)[1]


def _with_thresholds(
    pipeline: Pipeline, cases: Sequence[_Case], rules: Rules, paired: bool
) -> tuple[float, Rules]:
    """If `paired`, each question is also put with its evidence taken away, and should then get no answer."""
    eager = rules.eager()
    gains: dict[str, list[tuple[float, float]]] = {name: [] for name in THRESHOLDS}
    total, thresholds = 0.0, {}
    for case in cases:
        total += (abstaining := case.is_right(Prediction()))
        if (reply := pipeline.decide(case.search, eager)).cited:
            gain = 1 if case.is_right(reply) else -max(abstaining, _WRONG_ANSWER_COST * paired)
            gains[reply.cited[0].threshold].append((reply.confidence, gain))
        if paired and not abstaining and (lure := pipeline.decide(case.without_evidence(), eager)).cited:
            gains[lure.cited[0].threshold].append((lure.confidence, -_WRONG_ANSWER_COST))
    for name in THRESHOLDS:
        if len(gains[name]) >= _FEWEST_FOR_THRESHOLD:
            thresholds[name] = best_threshold(gains[name])
        total += sum(gain for at, gain in gains[name] if at >= thresholds.get(name, getattr(rules, name)))
    return total, rules.model_copy(update=thresholds)


def best_threshold(gains: Sequence[tuple[float, float]]) -> float:
    """Given each answer's confidence and what giving it gains, return the cut with the greatest total."""
    ordered = sorted(gains, reverse=True)
    best, total, threshold = 0.0, 0.0, ordered[0][0] + 1
    for (confidence, gain), (below, _) in zip(ordered, [*ordered[1:], (ordered[-1][0] - 2, 0)], strict=True):
        total += gain
        if total >= best and below < confidence:
            best, threshold = total, (confidence + below) / 2
    return threshold
