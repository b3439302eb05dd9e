"""The pipeline: match names, gather candidates, rank them, read the best, and answer or abstain.

It works with pretrained models as they are. `outrider.search` tunes it, and saves it as a folder.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import log
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import BaseModel

from outrider.corpus.answering.candidates import Candidate, CandidatePool, Feedback, gather
from outrider.corpus.answering.names import Names, Naming
from outrider.corpus.answering.topics import Route, Topics
from outrider.corpus.language import models_for, sentence_spans
from outrider.corpus.retrieval.index import Index
from outrider.corpus.store import Record
from outrider.storage import FolderFormat

if TYPE_CHECKING:
    from outrider.corpus.encoders import AnswerSpan, Ranker, Reader

PIPELINE = FolderFormat("pipeline", 1)
RANKER, READER, TOPICS = "ranker", "reader", "topics.safetensors"
THRESHOLDS = "threshold", "named_threshold", "topic_threshold"
_MOST_READ = 2
"""The best passages, which the reader reads."""
_FAMILIAR_CANDIDATES = 6
_ANSWER_CHARS = 600
_SUPPORT_TEMPERATURE = 4.0
_WANTS_EXPLAINING = re.compile(
    r"\bwhy\b|\bhow (?:do|does|did|can|could|should|would|to|is|are)\b|\bwhat (?:happens|should)\b"
    r"|(?:^|[,.:] )(?:is|are|was|were|do|does|did|can|could|may|must|should|will|has|have)\b"
    r"|^(?:find|show|quote|point|explain|describe)\b|\bwhere (?:does|in) (?:the )?document\b"
    r"|\b(?:which|what) (?:clause|section|paragraph|provision|part|page)\b",
    re.IGNORECASE,
)
"""English grammar for a how-to, a why, a yes or no, and a place in a document: a few words answer none."""
_loading = threading.Lock()


class Rules(BaseModel, frozen=True):
    """How scores become an answer. These defaults suit the stock models, and tuning sets them on dev."""

    candidates: int = 16
    pool_weight: float = 1.0
    """What the first stage's score adds to the ranker's."""
    named_weight: float = 2.0
    """The same, within a long document that the question names."""
    topic_weight: float = 1.0
    """The same, for a question that training had."""
    support_weight: float = 1.0
    """What it adds that other passages of the same document fit too."""
    span_weight: float = 0.5
    """What the log-probability of the reader's span adds, in choosing between passages."""
    margin_weight: float = 0.0
    """What the reader's odds against there being no answer add."""
    threshold: float = -3.0
    """The least confidence with which to answer."""
    named_threshold: float = -10.5
    """The same, within a document that the question names."""
    topic_threshold: float = -10.5
    """The same, for a question that training had."""
    least_span_chance: float = 0.15
    """Below this the answer is whole sentences."""
    explains: bool = True
    """Whether a how-to or a why gets sentences."""
    documents: int = 1
    """How many documents an answer cites, even if no name joins them."""
    keeps_to_names: bool = True
    """Whether a name confines the search to its documents, and a missing one ends it."""
    needs_name: bool = False
    """Whether a question that names no document goes unanswered, since any of them could answer it."""

    def eager(self) -> "Rules":
        """Return the same rules with no threshold."""
        return self.model_copy(update=dict.fromkeys(THRESHOLDS, -np.inf))


@dataclass(frozen=True)
class RankedPassage:
    candidate: Candidate
    fit: float
    """The ranker's logit."""
    prior: float
    """The first stage's log-probability."""
    familiarity: float = 0.0
    support: float = 0.0
    """By how much its document's passages together outscore the best of them."""
    span: "AnswerSpan | None" = None

    @property
    def id(self) -> str:
        return self.candidate.passage.id

    @property
    def threshold(self) -> str:
        """Which of `THRESHOLDS` an answer from here must pass."""
        return THRESHOLDS[self.candidate.is_named * (1 + (self.familiarity == 1))]

    def score(self, rules: Rules) -> float:
        weight = rules.named_weight if self.candidate.is_confined else rules.pool_weight
        weight += self.familiarity * (rules.topic_weight - weight)
        return self.fit + weight * self.prior + rules.support_weight * self.support

    def merit(self, rules: Rules) -> float:
        """The score, once the reader has been heard."""
        if self.span is None:
            return self.score(rules)
        heard = rules.span_weight * log(self.span.chance + 1e-4) + rules.margin_weight * self.span.margin
        return self.score(rules) + heard


@dataclass(frozen=True)
class Ranking:
    """A question's ranked passages, the best first."""

    naming: Naming
    results: tuple[RankedPassage, ...]
    route: Route | None = None


@dataclass(frozen=True)
class Prediction:
    """With no `cited` passage it abstains. `text` is empty where the form is `sentences`."""

    text: str = ""
    cited: tuple[RankedPassage, ...] = ()
    confidence: float = -np.inf


class Pipeline:
    """Threads may share one. `folder` holds a tuned pipeline; `ranker` and `reader` replace stock models."""

    def __init__(
        self,
        index: Index,
        folder: Path | None = None,
        *,
        ranker: str | None = None,
        reader: str | None = None,
    ) -> None:
        stored, stock = PIPELINE.read(folder) if folder else {}, models_for(index.language)

        def choose(part: str, given: str | None, default: str | None) -> str | None:
            is_tuned = folder and (folder / part).is_dir()
            return str(folder / part) if folder and is_tuned else given or stored.get(part) or default

        self.index, self.rules = index, Rules(**stored.get("rules", {}))
        self.ranker_name = str(choose(RANKER, ranker, stock.ranker))
        self.reader_name = choose(READER, reader, stock.reader)
        self.topics = Topics.load(folder / TOPICS) if folder and (folder / TOPICS).exists() else None
        with _loading:
            self.ranker = _ranker(self.ranker_name, _stamp(self.ranker_name))
            self.reader = _reader(self.reader_name, _stamp(self.reader_name)) if self.reader_name else None
            name = ranker or stored.get(RANKER) or stock.ranker
            self.stock_ranker = _ranker(name, _stamp(name)) if self.topics else self.ranker
        if index.has_vectors or self.topics:
            index.embed("load")
        self.gather = partial(gather, index, Feedback(index))
        tokenizer = (self.reader or self.ranker).encoder.tokenizer
        self.names = Names(
            index, lambda word: len(tokenizer.encode(f" {word}", add_special_tokens=False)) == 1
        )

    def answer(self, question: str, within: str | None = None, hidden: Collection[str] = ()) -> Prediction:
        return self.decide(self.search(question, within, hidden), self.rules)

    def search(self, question: str, within: str | None = None, hidden: Collection[str] = ()) -> Ranking:
        """Rank passages under the id `within`, or anywhere but in the `hidden` documents."""
        naming = self.name(question, within, hidden)
        if naming.missing or self.lacks_name(naming, within):
            return Ranking(naming, ())
        return self.rank(naming, self.gather(naming, within, hidden))

    def name(self, question: str, within: str | None = None, hidden: Collection[str] = ()) -> Naming:
        naming = self.names.find(question, hidden)
        if not (self.rules.keeps_to_names or within):
            return Naming(tuple(each for each in naming.documents if each.is_entry), question)
        if within and within.partition(":")[0] not in [each.id for each in naming.documents[:1]]:
            return Naming((), question)
        return replace(naming, missing="") if within else naming

    def lacks_name(self, naming: Naming, within: str | None) -> bool:
        return self.rules.needs_name and not (naming.documents or within)

    def shortlist(
        self, naming: Naming, pool: CandidatePool, count: int
    ) -> tuple[list[tuple[Candidate, float]], Route | None]:
        """Return the first stage's best, each with its log-probability of being the evidence."""
        route = self.topics.route(self.index, naming.query) if self.topics else None
        chances = self.topics.chances(route, pool) if self.topics and route else pool.chances()
        best = np.argsort(-chances, kind="stable")[:count]
        return [(pool.candidates[at], log(chances[at] + 1e-12)) for at in best], route

    def rank(self, naming: Naming, pool: CandidatePool) -> Ranking:
        shortlist, route = self.shortlist(naming, pool, self.rules.candidates)
        if route and route.familiarity == 1:
            shortlist = shortlist[:_FAMILIAR_CANDIDATES]
        texts = [candidate.text() for candidate, _ in shortlist]
        fits = self.ranker.score(naming.query, texts)
        if route and route.familiarity < 1:
            # A ranker that was tuned on a few topics is worse than the stock one on others.
            share, general = (1 - route.familiarity) / 2, self.stock_ranker.score(naming.query, texts)
            fits = [fit + share * (other - fit) for fit, other in zip(fits, general, strict=True)]
        support = _support([candidate for candidate, _ in shortlist], fits)
        results = (
            RankedPassage(each, fit, prior, route.familiarity if route else 0, support.get(each.record, 0.0))
            for (each, prior), fit in zip(shortlist, fits, strict=True)
        )
        return Ranking(naming, tuple(sorted(results, key=lambda each: -each.score(self.rules))), route)

    def read(self, query: str, results: Sequence[RankedPassage]) -> list[RankedPassage]:
        if self.reader is None:
            return list(results)
        spans = self.reader.read(query, [each.candidate.lines() for each in results])
        return [replace(each, span=span) for each, span in zip(results, spans, strict=True)]

    def decide(self, search: Ranking, rules: Rules) -> Prediction:
        """Choose the answer and its citations, or abstain."""
        ranked = sorted(self.eligible(search, rules), key=lambda each: -each.score(rules))
        if not ranked:
            return Prediction()
        form = self.form(search, ranked[0], rules)
        best, text = ranked[0], "" if form in ("span", "sentences") else form.capitalize()
        cited = [best, *self._companions(best, ranked, rules)]
        if form == "span":
            read = self.read(search.naming.query, cited if len(cited) > 1 else ranked[:_MOST_READ])
            best = max(read, key=lambda each: each.merit(rules))
            cited = [best, *(each for each in cited if each.id != best.id)][: len(cited)]
            is_sure = best.familiarity == 1 or (best.span and best.span.chance >= rules.least_span_chance)
            text = self.words(best) if is_sure else ""
        confidence = best.fit + (rules.margin_weight * best.span.margin if best.span else 0)
        confidence += best.familiarity * rules.topic_weight * best.prior
        if confidence < getattr(rules, best.threshold):
            return Prediction(confidence=confidence)
        return Prediction(text, tuple(cited), confidence)

    def form(self, search: Ranking, result: RankedPassage, rules: Rules) -> str:
        learned = self.topics.form(search.route, result.candidate) if self.topics and search.route else None
        explains = rules.explains and _WANTS_EXPLAINING.search(search.naming.query)
        form = learned or ("sentences" if explains else "span")
        return "sentences" if form == "span" and self.reader is None else form

    def words(self, result: RankedPassage) -> str:
        return result.candidate.passage.text[result.span.start : result.span.end] if result.span else ""

    def sentences(self, query: str, text: str) -> str:
        """Return the stretch of a passage's sentences that answers best."""
        spans = sentence_spans(text)
        starts: dict[int, int] = {}
        for start, end in spans:
            starts.setdefault(max(e for _, e in spans if e <= max(end, start + _ANSWER_CHARS)), start)
        stretches = [text[start:end] for end, start in starts.items()]
        return stretches[int(np.argmax(self.ranker.score(query, stretches))) if len(stretches) > 1 else 0]

    def are_linked(self, one: Candidate, other: Candidate) -> bool:
        """Say whether either passage calls the other's document by its title."""
        pairs = (one, other), (other, one)
        return any(record == b.record for a, b in pairs for _, record in self.names.mentioned(a.passage.text))

    def eligible(self, search: Ranking, rules: Rules) -> list[RankedPassage]:
        """An answer about a named document comes from it, or from one that is joined to it by a name."""
        named = [each.candidate for each in search.results if each.candidate.is_named]
        if not (rules.keeps_to_names and named):
            return list(search.results)
        return [
            each
            for each in search.results
            if each.candidate.is_named or any(self.are_linked(each.candidate, one) for one in named)
        ]

    def _companions(
        self, best: RankedPassage, ranked: Sequence[RankedPassage], rules: Rules
    ) -> list[RankedPassage]:
        """Find the passages of other documents that a question about several also rests on."""
        others: dict[str, RankedPassage] = {}
        for each in ranked:
            if each.candidate.record != best.candidate.record:
                others.setdefault(each.candidate.record.id, each)

        def is_joined(other: RankedPassage) -> bool:
            is_entry = other.candidate.record.is_entry
            both_named = other.candidate.is_named and best.candidate.is_named
            differ = other.candidate.record.document().title != best.candidate.record.document().title
            return is_entry and differ and (both_named or self.are_linked(best.candidate, other.candidate))

        joined = list(filter(is_joined, others.values()))
        return list({each.id: each for each in [*joined[:1], *others.values()]}.values())[
            : max(rules.documents - 1, bool(joined))
        ]


def _support(candidates: Sequence[Candidate], fits: Sequence[float]) -> dict[Record, float]:
    """A page that is about a subject has several passages on it, and one that only mentions it has one."""
    by_record = defaultdict(list)
    for candidate, fit in zip(candidates, fits, strict=True):
        if not (candidate.record.is_entry or candidate.is_named):
            by_record[candidate.record].append(fit / _SUPPORT_TEMPERATURE)
    return {
        record: _SUPPORT_TEMPERATURE * float(np.logaddexp.reduce(scaled) - max(scaled))
        for record, scaled in by_record.items()
    }


def _stamp(name: str) -> int:
    """A folder may be tuned again while the process lives."""
    return Path(name).stat().st_mtime_ns if Path(name).is_dir() else 0


@lru_cache(maxsize=2)
def _ranker(name: str, stamp: int) -> "Ranker":
    from outrider.corpus.encoders import Ranker

    return Ranker(name)


@lru_cache(maxsize=2)
def _reader(name: str, stamp: int) -> "Reader":
    from outrider.corpus.encoders import Reader

    return Reader(name)
