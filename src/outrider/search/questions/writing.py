"""Choose the documents, have questions written about them, and save the splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from zlib import crc32

import numpy as np
from pydantic import BaseModel

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.corpus import Document, Index
from outrider.corpus.questions import SPLITS, Question, split_by_document, write_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.corpus.questions.split import link_groups
from outrider.inference.endpoint import Endpoint
from outrider.search.questions.model_writer import ModelWriter, ReplyCache
from outrider.search.questions.rule_writer import RuleWriter
from outrider.storage import FolderFormat

DEFAULT_COUNT = 1200
FOLDER = FolderFormat("questions", 1)
_PAIR_SHARE = 0.02

_RUN = 5
_KEEP_ONE_IN = 4
_BOILERPLATE = 20
"""A run of words in more documents than this belongs to a form, and does not make them copies."""
_SHARED = 0.6


class TooFewDocumentsError(OutriderError):
    """The corpus, less what is excluded, can't fill three splits."""


class QuestionsReport(BaseModel):
    writer: str
    """`local`, or the model and its address."""
    splits: dict[str, int]
    kinds: dict[str, int]
    two_documents: int
    documents: int
    """How many the questions are about."""
    excluded_documents: int
    """Those named, and their near-duplicates."""
    rejected: dict[str, int] = {}
    """A model's candidates that were dropped, by reason."""
    tokens: int = 0


def write_questions(
    index: Path,
    out: Path,
    *,
    exclude: Collection[str] = (),
    writer: Endpoint | None = None,
    examples: Sequence[Question] = (),
    count: int = DEFAULT_COUNT,
    seed: int = 0,
    progress: Progress = no_progress,
) -> QuestionsReport:
    """Write about `count` questions as train, dev and test files. The same call again goes on, or is free.

    None is about a document in `exclude` or a near-duplicate of one. `examples` steer a `writer` only.
    """
    if count < len(SPLITS):
        raise OutriderError(f"the count must be at least {len(SPLITS)}, for train, dev and test")
    FOLDER.check_writable(out)
    with Index(index) as corpus:
        barred = _named(corpus, exclude)
        identity = {
            "index": corpus.fingerprint,
            "exclusions": digest(barred),
            "model": writer.model if writer else None,
            "examples": digest([example.row() for example in examples] if writer else []),
            "count": count,
            "seed": seed,
        }
        if writer and not FOLDER.holds(out):
            writer.check()
        with FOLDER.lock(out):
            if finished := _earlier_report(out, identity):
                return finished
            groups = duplicate_groups(corpus)
            documents, excluded = _eligible(corpus, groups, barred, seed)
            FOLDER.write(out, identity)
            replies = ReplyCache(writer, out) if writer else None
            author = (
                ModelWriter(corpus, documents, replies, examples, seed, progress)
                if replies
                else RuleWriter(corpus, documents, seed, progress)
            )
            splits = _written(corpus, author, groups, count)
            every = [question for questions in splits.values() for question in questions]
            EvidenceLocator(corpus).check(every)
            report = QuestionsReport(
                writer=writer.name if writer else "local",
                splits={split: len(questions) for split, questions in splits.items()},
                kinds=dict(Counter(question.kind for question in every).most_common()),
                two_documents=sum(len(question.documents) > 1 for question in every),
                documents=len({name for question in every for name in question.documents}),
                excluded_documents=excluded,
                rejected=dict(author.rejected.most_common()) if isinstance(author, ModelWriter) else {},
                tokens=replies.tokens if replies else 0,
            )
            write_splits(out, splits)
            FOLDER.write(out, {**identity, "report": report.model_dump()})
            return report


def duplicate_groups(index: Index) -> dict[str, str]:
    """Give each document's id its group's. Two are joined when most of the shorter one is in the other."""
    ids = [document.id for document in index.documents()]
    exact: dict[str, list[str]] = defaultdict(list)
    runs = []
    for id in ids:
        words = re.findall(r"\w+", index.read(id).casefold())
        copies = exact[digest(" ".join(words))]
        copies.append(id)
        runs.append(_sampled_runs(words if len(copies) == 1 else []))
    links = [*exact.values(), *([ids[a], ids[b]] for a, b in _overlapping(runs))]
    return {id: group for row, group in zip(links, link_groups(links), strict=True) for id in row}


def _earlier_report(out: Path, identity: Mapping[str, object]) -> QuestionsReport | None:
    """Settings may change until a split is saved: replies are kept by their request, so none goes stale."""
    written = [(out / f"{split}.jsonl").exists() for split in SPLITS]
    if not any(written):
        return None
    saved = FOLDER.read(out)
    if changed := [key for key in identity if saved.get(key) != identity[key]]:
        raise OutriderError(f"{out} holds questions that differ in their {changed[0]}: choose a new folder")
    return QuestionsReport.model_validate(saved["report"]) if all(written) and "report" in saved else None


def _written(
    index: Index, author: RuleWriter | ModelWriter, groups: Mapping[str, str], count: int
) -> dict[str, list[Question]]:
    """Pair documents only once they have a split, since pairs would otherwise chain them all together."""
    pairs = round(_PAIR_SHARE * count)
    splits = _split(index, author.write(count - pairs), groups)
    total = sum(map(len, splits.values()))
    for questions in splits.values():
        ids = {index.find_documents(question.documents[0])[0].id for question in questions}
        wanted = round(min(pairs, _PAIR_SHARE * total + 1) * len(questions) / total)
        questions += author.pairs({id: groups[id] for id in ids}, wanted)
    return {split: _finished(questions) for split, questions in splits.items()}


def _named(index: Index, names: Collection[str]) -> set[str]:
    """A name that fits several documents excludes them all."""
    if unknown := sorted(name for name in names if not index.find_documents(name)):
        raise OutriderError(f"the index has no document {unknown[0]!r} to exclude: give its file's name")
    return {document.id for name in names for document in index.find_documents(name)}


def _eligible(
    index: Index, groups: Mapping[str, str], barred: set[str], seed: int
) -> tuple[list[Document], int]:
    """Return the documents to ask about, in a random order, and how many were excluded."""
    closed = {groups[id] for id in barred}
    free = [document for document in index.documents() if groups[document.id] not in closed]
    if (separate := len({groups[document.id] for document in free})) < len(SPLITS):
        raise TooFewDocumentsError(
            f"train, dev and test need 3 documents that are neither excluded nor near-duplicates, and "
            f"{index.path} has {separate}: add documents"
        )
    named = [document for document in free if index.label(document)]
    return sorted(named, key=lambda document: digest(seed, document.path, document.name)), len(groups) - len(
        free
    )


def _split(
    index: Index, questions: Sequence[Question], groups: Mapping[str, str]
) -> dict[str, list[Question]]:
    def groups_of(question: Question) -> list[str]:
        return [groups[index.find_documents(name)[0].id] for name in question.documents]

    if (covered := len({group for question in questions for group in groups_of(question)})) < len(SPLITS):
        raise TooFewDocumentsError(
            f"questions could be written about {covered} separate documents, and train, dev and test need 3: "
            "add documents, or try another --model at a --base-url"
        )
    return split_by_document(questions, groups_of)


def _finished(questions: Sequence[Question]) -> list[Question]:
    """Give ids, and sort by them, so that the first rows of a file are a fair sample."""
    named = {f"g{digest(q.question, q.documents)[:10]}": q for q in questions}
    return [replace(named[id], id=id) for id in sorted(named)]


def _sampled_runs(words: list[str]) -> np.ndarray:
    """Hash every run of words, and keep a share that is the same in every document."""
    codes = np.array([crc32(word.encode()) for word in words], dtype=np.uint64)
    hashes = np.zeros(max(0, len(codes) - _RUN + 1), dtype=np.uint64)
    for offset in range(_RUN):
        hashes = hashes * np.uint64(1_000_003) + codes[offset : offset + len(hashes)]
    return np.unique(hashes[hashes % _KEEP_ONE_IN == 0])


def _overlapping(runs: list[np.ndarray]) -> list[tuple[int, int]]:
    hashes = np.concatenate(runs)
    order = hashes.argsort(kind="stable")
    owners = np.repeat(np.arange(len(runs)), list(map(len, runs)))[order]
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    sizes = np.bincount(owners[np.repeat(counts <= _BOILERPLATE, counts)], minlength=len(runs))
    telling = (counts > 1) & (counts <= _BOILERPLATE)
    shared: Counter[tuple[int, int]] = Counter()
    for start, count in zip(starts[telling], counts[telling], strict=True):
        shared.update(combinations(owners[start : start + count].tolist(), 2))
    return [(a, b) for (a, b), count in shared.items() if count >= _SHARED * min(sizes[a], sizes[b])]
