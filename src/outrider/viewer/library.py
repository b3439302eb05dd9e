"""Where a search run's index and questions are."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question, question_source, read_questions, read_splits
from outrider.corpus.retrieval.following import index_stamp
from outrider.envs.search import write_sample
from outrider.viewer.background import Background, Result
from outrider.viewer.records import Stamp, stamp_of
from outrider.viewer.runs import ShownRun
from outrider.viewer.shelf import Shelf
from outrider.viewer.sources import Sources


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


class Library:
    """Finds each run's sources. A manifest may name any path, so only those that were given are opened."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._resources, self._lock = shelf, ExitStack(), threading.RLock()
        self._indexes: dict[Path, tuple[object, Index]] = {}
        self._samples: dict[bool, tuple[Path, Path]] = {}

    def close(self) -> None:
        with self._lock:
            for _, index in self._indexes.values():
                index.close()
            self._resources.close()

    def sources(self, run: ShownRun, background: Background | None = None) -> Result[Sources]:
        if not run.is_search:
            return Result()
        background = background or self._shelf.background
        indexes = filter(None, [self._given(run, "index"), *self._shelf.indexes])
        questions = filter(None, [self._given(run, "questions"), *self._shelf.questions])
        revision = run.stamps[0], *map(index_stamp, indexes), *map(questions_stamp, questions)
        found = background.recall(("sources", run.slug), revision, lambda: self._open(run))
        # What was opened before may quote a document that has since been amended or deleted.
        return Result(pending=True) if found.pending else found

    def index(self, path: Path) -> Index:
        """Return an index as it is now. One that it replaces closes when the last page lets go of it."""
        with self._lock:
            stamp = index_stamp(path)
            if path not in self._indexes or self._indexes[path][0] != stamp:
                if not all(
                    each.resolve().is_relative_to(path) or self._shelf.allows(each)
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
        for index in map(self.index, self._shelf.indexes):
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
        for path in [own] if own else self._shelf.questions:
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
                if self._shelf.allows(path := (run.folder / place).resolve()) and path.exists():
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


def _were_asked(run: ShownRun, questions: Sequence[Question]) -> bool:
    wordings = {question.id: question.question for question in questions}
    rows = run.records.select("SELECT task_id, episode FROM episodes WHERE NOT failed LIMIT 8").rows
    played = ((id, Episode.model_validate_json(episode)) for id, episode in rows)
    return bool(rows) and all(
        id in wordings and any(wordings[id] in message.content for message in episode.messages)
        for id, episode in played
    )
