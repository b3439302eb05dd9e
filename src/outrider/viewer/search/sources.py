"""A search run's index and questions, and the passages behind an answer, with the evidence marked."""

import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import HTTPException

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.corpus import Index, Passage, UnknownIdError, build_index
from outrider.corpus.language import LETTER
from outrider.corpus.questions import Question, question_source, read_questions, read_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.corpus.retrieval.following import index_stamp
from outrider.corpus.store import IndexManifest
from outrider.envs.search import write_sample
from outrider.viewer.background import Background, BackgroundResult
from outrider.viewer.database import Stamp, stamp_of
from outrider.viewer.runs import ShownRun
from outrider.viewer.state import Viewer

_MOST_SHOWN = 4
_PASSAGES_EITHER_SIDE = 150
_WORD = re.compile(rf"{LETTER}|(?:(?!{LETTER})\w)+")
# What the tools put round a passage's words: a name or a score in front, and leads or a proposal behind.
_AROUND_A_HIT = re.compile(r"^\(\d\) (?:[^:]{1,40}: )?|^\(.*?\) | See: .*| => .*")


@dataclass(frozen=True)
class MarkedPassage:
    """A passage in pieces, each with whether it is quoted evidence."""

    passage: Passage
    pieces: list[tuple[str, bool]]
    cited: bool
    evidence: bool


@dataclass(frozen=True)
class DocumentExcerpt:
    id: str
    document: str
    passages: list[MarkedPassage]

    @property
    def is_passage(self) -> bool:
        return any(marked.passage.id == self.id for marked in self.passages)


@dataclass(frozen=True)
class CitationCheck:
    """What an answer cites, and the evidence that it does not.

    `needed` has the passages that hold the evidence in each document. `unknown` ids name no passage, `stale`
    ones no longer name what they did, and there was no room for `more`.
    """

    question: Question | None
    needed: list[frozenset[str]]
    cited: list[DocumentExcerpt] = field(default_factory=list)
    missed: list[DocumentExcerpt] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    stale: Collection[str] = ()
    more: list[str] = field(default_factory=list)
    problem: str = ""

    @property
    def evidence(self) -> frozenset[str]:
        return frozenset[str]().union(*self.needed)


class Sources:
    """`has_changed` says that the index is not the one that the run searched."""

    def __init__(
        self, index: Index, questions: Sequence[Question] = (), problem: str = "", has_changed: bool = False
    ) -> None:
        self.index, self.locator, self.problem = index, EvidenceLocator(index), problem
        self.questions, self.has_changed = {question.id: question for question in questions}, has_changed

    @cached_property
    def file_names(self) -> list[str]:
        """Spell each document in a way that finds it alone."""
        return sorted(
            (self.index.label(each) or each.id for each in self.index.documents()), key=str.casefold
        )

    def check_citations(
        self, question: Question | None, citations: Sequence[str] = (), stale: Collection[str] = ()
    ) -> CitationCheck:
        needed, problem = self._needed(question)
        citations = [id for id in citations if id not in stale]
        unknown = [id for id in citations if self._first(id) is None]
        known = [id for id in citations if id not in unknown]
        uncited = sorted(frozenset[str]().union(*needed).difference(citations), key=_reading_order)
        apart = {*uncited, *known}
        cited = [self.excerpt(id, question, citations, leave=apart) for id in known[:_MOST_SHOWN]]
        missed: list[DocumentExcerpt] = []
        more, shown = known[_MOST_SHOWN:], set[str]()
        for id in uncited:
            if id in shown:
                continue
            if len(missed) == _MOST_SHOWN:
                more.append(id)
            else:
                missed.append(self.excerpt(id, question, citations, leave=citations))
                shown.update(marked.passage.id for marked in missed[-1].passages)
        return CitationCheck(question, needed, cited, missed, unknown, stale, more, problem or self.problem)

    def outdated(self, shown: Mapping[str, str]) -> set[str]:
        """Take the words that each id was shown with, and return the ids whose passages lack them now."""
        return {id for id, words in shown.items() if not self._still_says(id, words)}

    def best_matches(self, question: Question) -> list[DocumentExcerpt]:
        """For a question with no evidence to show, search its document: the answer may be there after all."""
        if self._needed(question)[0]:
            return []
        named = [found for name in question.documents for found in self.index.find_documents(name)]
        query, scope = f"{question.question} {question.answer}", named[0].id if named else None
        return [self.excerpt(hit.id, None, (), 0) for hit in self.index.keyword_search(query, within=scope)]

    def excerpt(
        self,
        id: str,
        question: Question | None,
        citations: Sequence[str],
        around: int = 1,
        leave: Collection[str] = (),
    ) -> DocumentExcerpt:
        """Show the first passage under an id, among those of its neighbours that are not to be left out."""
        first = self.index.passages(id)[0]
        document = self.index.passages(first.document)
        at, evidence = document.index(first), frozenset[str]().union(*self._needed(question)[0])
        passages = document[max(0, at - around) : at + around + 1]
        pieces = mark([passage.text for passage in passages], question.evidence if question else ())
        marked = [
            MarkedPassage(passage, parts, passage.id in citations, passage.id in evidence)
            for passage, parts in zip(passages, pieces, strict=True)
            if passage == first or passage.id not in leave
        ]
        return DocumentExcerpt(id, self.index.shown_name(id), marked)

    def document(self, id: str, question: Question | None, cited: Sequence[str] = ()) -> DocumentExcerpt:
        """Show as much round a passage as a page of its own has room for."""
        try:
            return self.excerpt(id, question, cited, _PASSAGES_EITHER_SIDE)
        except UnknownIdError:
            raise HTTPException(404, f"The index has no passage {id[:40]!r}.") from None

    def _first(self, id: str) -> Passage | None:
        try:
            return self.index.passages(id)[0]
        except UnknownIdError:
            return None

    def _still_says(self, id: str, shown: str) -> bool:
        if (passage := self._first(id)) is None:
            return False
        if shown == passage.text:
            return True
        text = _bare(passage.text)
        pieces = [_bare(piece) for piece in re.split(r"…|\.\.\.", _AROUND_A_HIT.sub("", shown))]
        return any(map(str.strip, pieces)) and all(piece in text for piece in pieces if piece.strip())

    def _needed(self, question: Question | None) -> tuple[list[frozenset[str]], str]:
        """List the passages that hold a question's quotes in each document, or say why there are none."""
        if question is None or not question.evidence or question.kind == "absent":
            return [], ""
        try:
            return [evidence.passages for evidence in self.locator.locate(question)], ""
        except OutriderError as error:
            return [], str(error).removeprefix(f"{question.source}: ")


class SourceFinder:
    """Finds each run's sources. A manifest may name any path, so only those that were given are opened."""

    def __init__(self, viewer: Viewer) -> None:
        indexes, questions = viewer.paths.get("index", ()), viewer.paths.get("questions", ())
        for path in questions:
            if not path.exists():
                raise OutriderError(f"{path} does not exist")
        for index in indexes:
            IndexManifest.read(index)
        self.indexes, self.questions = (
            list(dict.fromkeys(map(Path.resolve, each))) for each in (indexes, questions)
        )
        self._viewer, self._resources, self._lock = viewer, ExitStack(), threading.RLock()
        self._patient = Background(patience=None)
        self._indexes: dict[Path, tuple[object, Index]] = {}
        self._samples: dict[bool, tuple[Path, Path]] = {}

    def close(self) -> None:
        with self._lock:
            for _, index in self._indexes.values():
                index.close()
            self._resources.close()

    def sources(self, run: ShownRun, wait: bool = False) -> BackgroundResult[Sources]:
        if not is_search(run):
            return BackgroundResult()
        background = self._patient if wait else self._viewer.background
        indexes = filter(None, [self._given(run, "index"), *self.indexes])
        questions = filter(None, [self._given(run, "questions"), *self.questions])
        revision = run.stamps[0], *map(index_stamp, indexes), *map(questions_stamp, questions)
        found = background.recall(("sources", run.slug), revision, lambda: self._open(run))
        # What was opened before may quote a document that has since been amended or deleted.
        return BackgroundResult(pending=True) if found.pending else found

    def index(self, path: Path) -> Index:
        """Return an index as it is now. One that it replaces closes when the last page lets go of it."""
        with self._lock:
            stamp = index_stamp(path)
            if path not in self._indexes or self._indexes[path][0] != stamp:
                if not all(
                    each.resolve().is_relative_to(path) or self._viewer.allows(each)
                    for each in path.rglob("*")
                ):
                    raise OutriderError(f"the index {path.name} has a link out of it, which is not followed")
                self._indexes[path] = stamp, Index(path)
            return self._indexes[path][1]

    def index_of(self, run: ShownRun) -> Index:
        if "index" not in run.manifest.paths:
            index = self.index(self._built_in(run)[0])
            if index.fingerprint != run.manifest.identity.fingerprints.get("index"):
                raise OutriderError("the run has no index yet, or used another version's built-in sample")
            return index
        if own := self._given(run, "index"):
            return self.index(own)
        for index in map(self.index, self.indexes):
            if index.fingerprint == run.manifest.identity.fingerprints.get("index"):
                return index
        raise OutriderError("the index is not in the run's folder: start the viewer with --index INDEX")

    def _open(self, run: ShownRun) -> Sources:
        index = self.index_of(run)
        own = self._given(run, "questions") if "index" in run.manifest.paths else self._built_in(run)[1]
        questions: list[Question] = []
        problem = (
            "the questions are not in the run's folder, and `outrider view` was given no --questions PATH"
        )
        # A run that has moved names no path that was given, so its questions are known by their wording.
        for path in [own] if own else self.questions:
            try:
                found = [question for split in read_question_set(path).values() for question in split]
            except OutriderError as error:
                problem = str(error).replace(f"{path.parent}/", "")
            else:
                if own or _were_asked(run, found):
                    questions, problem = found, ""
                    break
        is_same = index.fingerprint == run.manifest.identity.fingerprints.get("index", index.fingerprint)
        # A run of `learn` that went on after its documents changed has episodes from the index before.
        is_continued = any(run.folder.glob("earlier-[0-9]*"))
        return Sources(index, questions, problem, has_changed=not is_same or is_continued)

    def _given(self, run: ShownRun, name: str) -> Path | None:
        for place in run.manifest.paths.get(name, ()):
            with suppress(OSError, ValueError):
                if self._viewer.allows(path := (run.folder / place).resolve()) and path.exists():
                    return path
        return None

    def _built_in(self, run: ShownRun) -> tuple[Path, Path]:
        chains = bool(run.manifest.identity.options.get("chains"))
        with self._lock:
            if chains not in self._samples:
                scratch = self._resources.enter_context(TemporaryDirectory(prefix="outrider-sample-"))
                documents, questions = write_sample(folder := Path(scratch).resolve(), chains=chains)
                build_index([documents], folder / "index", semantic=False)
                self._samples[chains] = folder / "index", questions
            return self._samples[chains]


def read_question_set(path: Path) -> dict[str, list[Question]]:
    """Read a folder's splits, or one file."""
    if link := path.is_dir() and next(
        (file for file in path.iterdir() if not file.resolve().is_relative_to(path.resolve())), None
    ):
        raise OutriderError(f"{link.name} is a link out of its folder, which is not followed")
    return read_splits(path) if question_source(path).is_dir() else {"questions": read_questions(path)}


def questions_stamp(path: Path) -> tuple[Stamp, ...]:
    """Return what changes whenever a question file does, or any in a folder."""
    return tuple(map(stamp_of, sorted(path.iterdir()) if path.is_dir() else [path]))


def mark(texts: Sequence[str], quotes: Sequence[str]) -> Iterator[list[tuple[str, bool]]]:
    """Cut each text at the quotes, which may run from one to the next and differ in case and punctuation."""
    whole = "\n".join(texts)
    quoted = bytearray(len(whole))
    for words in filter(None, map(_WORD.findall, quotes)):
        for found in re.finditer(r"\W*".join(map(re.escape, words)), whole, re.IGNORECASE):
            quoted[found.start() : found.end()] = b"\1" * len(found[0])
    for text, start in zip(texts, accumulate((len(text) + 1 for text in texts), initial=0), strict=False):
        runs = [(len(list(run)), bool(flag)) for flag, run in groupby(quoted[start : start + len(text)])]
        ends = accumulate(length for length, _ in runs)
        yield [(text[end - length : end], flag) for end, (length, flag) in zip(ends, runs, strict=True)]


def is_search(run: ShownRun) -> bool:
    """The baselines, and a user's own subclass of `search`, go by other names."""
    identity = run.manifest.identity
    return identity.environment == "search" or {"index", "questions"} <= identity.fingerprints.keys()


def _were_asked(run: ShownRun, questions: Sequence[Question]) -> bool:
    wordings = {question.id: question.question for question in questions}
    rows = run.database.select("SELECT task_id, episode FROM episodes WHERE NOT failed LIMIT 8").rows
    played = ((id, Episode.model_validate_json(episode)) for id, episode in rows)
    return bool(rows) and all(
        id in wordings and any(wordings[id] in message.content for message in episode.messages)
        for id, episode in played
    )


def _reading_order(id: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", id)]


def _bare(text: str) -> str:
    return f" {' '.join(_WORD.findall(text))} "
