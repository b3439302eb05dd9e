"""Tuning the pipeline on a user's questions, into a folder: its encoders and topics, and then its rules."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import median_low
from typing import Any, NamedTuple

import torch

from outrider.core.digest import digest
from outrider.core.progress import Progress
from outrider.corpus.answering.candidates import Candidate
from outrider.corpus.answering.pipeline import (
    PIPELINE,
    RANKER,
    READER,
    THRESHOLDS,
    TOPICS,
    Pipeline,
    Prediction,
    RankedPassage,
    Ranking,
    Rules,
)
from outrider.corpus.encoders import Encoder, Ranker, Reader
from outrider.corpus.questions import Question, fingerprint_questions
from outrider.corpus.questions.evidence import Evidence, EvidenceLocator
from outrider.envs.search.answers import ABSTENTION, write_answer
from outrider.envs.search.reward import succeeds
from outrider.search.config import Tuning
from outrider.search.encoder_tuning import tune_ranker, tune_reader
from outrider.search.examples import Example, make_example
from outrider.search.topic_fitting import fit_topics
from outrider.storage import PARTIAL

_MOST_QUESTIONS = 5000
_MOST_DEV = 300
_TUNED_RULES = {"candidates": 12, "threshold": -2.0, "named_threshold": -9.0, "topic_threshold": -6.0}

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


def tune_pipeline(
    stock: Pipeline,
    train: Sequence[Question],
    dev: Sequence[Question],
    folder: Path,
    settings: Tuning,
    seed: int,
    progress: Progress,
    any_data: bool = False,
) -> tuple[int, float]:
    """Return the tokens and the seconds that it took. With `any_data`, one that was finished stays."""
    index = stock.index
    record = PIPELINE.read(folder) if PIPELINE.holds(folder) else {}
    models = {RANKER: stock.ranker_name, READER: stock.reader_name}
    questions = fingerprint_questions({"train": train, "dev": dev})
    source = digest(index.fingerprint, index.has_vectors, questions, models, settings.model_dump(), seed)
    terms = digest(models, settings.model_dump(), seed)
    stays = any_data and "fingerprint" in record and record.get("terms", terms) == terms
    if record.get("source") != source and not stays:
        shutil.rmtree(folder, ignore_errors=True)
        record = {**models, "source": source, "terms": terms, "tokens": {}, "seconds": 0.0}
    if "fingerprint" in record:
        return sum(record["tokens"].values()), record["seconds"]
    began, locator = time.monotonic() - record["seconds"], EvidenceLocator(index)

    def save(**fields: object) -> None:
        record.update(fields, seconds=time.monotonic() - began)
        PIPELINE.write(folder, record)

    def keep(part: str, encoder: Encoder, tokens: int) -> None:
        if tokens:
            shutil.rmtree(folder / part, ignore_errors=True)
            encoder.save(partial := folder / f"{part}{PARTIAL}")
            partial.rename(folder / part)
        save(tokens=record["tokens"] | {part: tokens})

    save()
    (folder / TOPICS).unlink(missing_ok=True)
    pipeline = Pipeline(index, folder)
    train = Random(seed).sample(train, min(len(train), _MOST_QUESTIONS))
    pipeline.rules = _scope_rules(pipeline, locator, train)
    examples: list[Example] = []
    shared: dict[Candidate, Candidate] = {}
    for done, question in enumerate(sorted(train, key=lambda each: each.documents), start=1):
        examples += filter(None, [make_example(pipeline, locator, question, shared)])
        progress("Gathering passages", done, len(train))
    if topics := fit_topics(index, Random(seed).sample(examples, len(examples))):
        topics.save(folder / TOPICS)
    pipeline.topics = topics
    torch.manual_seed(seed)
    if RANKER not in record["tokens"]:
        ranker = Ranker(stock.ranker_name, tunable=True)
        tokens = tune_ranker(ranker, pipeline, examples, settings.ranker_tokens, Random(seed), progress)
        keep(RANKER, ranker.encoder, tokens)
    if READER not in record["tokens"]:
        # A language with no pretrained reader gets one from its ranker's layers.
        reader = Reader(stock.reader_name or stock.ranker_name, tunable=True)
        tokens = tune_reader(reader, pipeline, examples, settings.reader_tokens, Random(seed), progress)
        keep(READER, reader.encoder, tokens)
    rules, tuned = pipeline.rules, Pipeline(index, folder)
    tuned.rules = rules.model_copy(update=_TUNED_RULES if record["tokens"][RANKER] else {})
    save(rules=_calibrate(tuned, locator, dev[:_MOST_DEV], progress).model_dump())
    save(fingerprint=digest({name: value for name, value in record.items() if name != "seconds"}))
    return sum(record["tokens"].values()), record["seconds"]


def best_threshold(gains: Sequence[tuple[float, float]]) -> float:
    """Given each answer's confidence and what giving it gains, return the cut with the greatest total."""
    ordered = sorted(gains, reverse=True)
    best, total, threshold = 0.0, 0.0, ordered[0][0] + 1
    for (confidence, gain), (below, _) in zip(ordered, [*ordered[1:], (ordered[-1][0] - 2, 0)], strict=True):
        total += gain
        if total >= best and below < confidence:
            best, threshold = total, (confidence + below) / 2
    return threshold


def _scope_rules(pipeline: Pipeline, locator: EvidenceLocator, train: Sequence[Question]) -> Rules:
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


def _calibrate(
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
