"""Building and updating an index. An id never comes to name different text."""

import hashlib
import logging
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.corpus.indexing.origins import (
    Origins,
    UpdatePlan,
    find_folders,
    left_behind,
    make_plan,
    read_origins,
    write_origins,
)
from outrider.corpus.indexing.sources import (
    FileWarning,
    Skipped,
    Source,
    SourceFile,
    check_sources,
    full_path,
    list_files,
    nothing_readable,
    parse_or_skip,
    read_sources,
)
from outrider.corpus.indexing.splitter import name_passages, split
from outrider.corpus.language import detect_language, models_for
from outrider.corpus.readers import READING
from outrider.corpus.readers.content import Content
from outrider.corpus.readers.isolation import IsolatedReader, check_tesseract, ocr_languages
from outrider.corpus.retrieval.keywords import write_keywords
from outrider.corpus.store import (
    EDITION_PREFIX,
    INDEX_FORMAT,
    Edition,
    IndexManifest,
    PassageStore,
    Record,
    StoreWriter,
    copy_vectors,
    embed_missing,
)
from outrider.process import set_library_defaults
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)
_LANGUAGE_SAMPLE = 200
_MOST_NAMED = 10
_STAYS = (
    "the given folder may be another than the one that it came from, "
    "so it stays, unless you run `outrider index` with --replace"
)
_IN_DOUBT = (
    "{path!r} was indexed in {folder}, which is gone, and the given folder looks like it but lacks that "
    "version: run `outrider index` with --replace and all your paths if it is the same folder, "
    "or with --add if it is another"
)

_PARSED_FOLDER = "parsed"
_CONTENT = TypeAdapter(Content)


@dataclass(frozen=True)
class IndexReport:
    documents: int
    passages: int
    skipped: list[Skipped]
    warnings: list[FileWarning]


def build_index(
    paths: Sequence[Path | str],
    out: Path | str,
    *,
    semantic: bool = True,
    ocr: bool = False,
    add: bool = False,
    replace: bool = False,
    resuming: bool = False,
    leave_out: Sequence[Path] = (),
    progress: Progress = no_progress,
) -> IndexReport:
    """Bring `out` up to date with these paths. Keyword search works before embedding starts.

    Files that were deleted under them are dropped, unless `add`. Other documents stay, unless `replace`.
    A run that is `resuming` takes a copy of a folder for that folder, and reads no unchanged file again.
    """
    set_library_defaults()
    out = Path(out)
    if add and replace:
        raise OutriderError("--add drops nothing, and --replace all other documents: give one of them")
    if ocr:
        check_tesseract()
    unseen = paths if replace else _not_yet_indexed(paths, out)
    if unseen or not paths:
        check_sources(unseen, ocr=ocr)
    with INDEX_FORMAT.lock(out):
        if not INDEX_FORMAT.holds(out):
            IndexManifest().write(out)
        update = _UpdateRequest(
            paths, ocr, add, replace, resuming, progress, {each.resolve() for each in leave_out}
        )
        _remove_other_editions(out)
        try:
            manifest = _update(out, update)
        finally:
            _remove_other_editions(out)
        if names := update.dropped:
            more = f", and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            logger.info("Dropped from the index: %s%s.", ", ".join(map(repr, names[:_MOST_NAMED])), more)
        shutil.rmtree(out / _PARSED_FOLDER, ignore_errors=True)
        edition, warnings = Edition(out, manifest.edition), update.warnings
        with closing(PassageStore(edition.store)) as store:
            warnings += [
                FileWarning(r.path, line) for r in store.records() for line in r.warnings.splitlines()
            ]
            if semantic:
                embed_missing(edition.vectors, store, manifest.passages, manifest.language, progress)
    return IndexReport(manifest.documents, manifest.passages, update.skipped, warnings)


@dataclass
class _UpdateRequest:
    """The arguments of `build_index`, and what there is to tell afterwards."""

    paths: Sequence[Path | str]
    ocr: bool
    add: bool
    drops_others: bool
    resuming: bool
    progress: Progress
    left_out: set[Path]
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[FileWarning] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)


class _IndexChanges:
    """Reads the given files against what an index has: which documents are new, which stay, and which go.

    `kept` are the old documents that stay, in order, and `written` those given to the writer.
    """

    def __init__(
        self, update: _UpdateRequest, old: Edition, store: PassageStore | None, reader: IsolatedReader
    ) -> None:
        self._update, self._store, self._reader = update, store, reader
        self.known = store.records() if store else []
        self.kept: list[Record] = []
        self.written: list[Record] = []
        files = [file for file in list_files(update.paths) if file.location.resolve() not in update.left_out]
        self._digests: dict[str, set[str]] = defaultdict(set)
        for record in self.known:
            self._digests[record.path].add(record.digest)
        stored = read_origins(old, [record.path for record in self.known])
        self._before = find_folders(stored, files, self._unchanged_share, update.resuming)
        self._left_behind = left_behind(stored, self._before)
        roots = [] if update.add else [*map(full_path, update.paths)]
        self._plan: UpdatePlan = make_plan(self._before, files, roots, fresh=update.drops_others)

    def read(self, writer: StoreWriter, last_number: int) -> None:
        update, files, unclaimed = self._update, self._plan.files, defaultdict(list)
        for record in self.known:
            if not (update.ocr and record.needs_ocr):
                unclaimed[record.digest].append(record)
        rest = {record.number: record for record in self.known}
        for done, file in enumerate(files):
            update.progress("Reading files", done, len(files))
            for source in read_sources(file, self._reader, update.skipped):
                if same := self._claim(unclaimed.get(source.digest, []), source):
                    del rest[same.number]
                if content := self._misread(same, source) if same else parse_or_skip(source, update.skipped):
                    number, title = last_number + len(self.written) + 1, " ".join(content.title.split())
                    record = Record(number, source.name, source.path, title, source.digest, 0, 0)
                    record = replace(
                        record, warnings="\n".join(content.warnings), needs_ocr=content.needs_ocr
                    )
                    writer.add(record, name_passages(record.id, split(content.blocks)))
                    self.written.append(record)
                elif same:
                    self.kept.append(replace(same, name=source.name, path=source.path))
        update.progress("Reading files", len(files), len(files))
        self._settle([*rest.values()])
        self.kept.sort(key=lambda record: record.number)

    def origins(self) -> Origins:
        origins = {record.path: self._plan.origins[record.path] for record in (*self.kept, *self.written)}
        was_read = {record.number: self._before[record.path].reading for record in self.known}
        for record in self.kept if self._update.resuming else ():
            origins[record.path] = replace(origins[record.path], reading=was_read[record.number])
        return origins

    def is_outdated(self) -> bool:
        """Say whether the keywords were written by an earlier release, which knew other terms."""
        return not self._update.resuming and all(each.reading < READING for each in self._before.values())

    def _unchanged_share(self, path: str, location: Path) -> float:
        sources = read_sources(SourceFile(location, path, location.parent), self._reader, [])
        return len(self._digests[path] & {source.digest for source in sources}) / (
            len(self._digests[path]) or 1
        )

    def _is_left_out(self, record: Record) -> bool:
        is_given = record.path in self._plan.read_again or record.path in self._plan.unopened
        return record.path in self._plan.deleted or (self._update.drops_others and not is_given)

    def _claim(self, identical: list[Record], source: Source) -> Record | None:
        """Take the record of this same file, or of one that has moved here. A copy gets its own number."""
        plan = self._plan

        def has_moved(record: Record) -> bool:
            return self._is_left_out(record) or (record.path in plan.astray and record.name == source.name)

        stayed = (r for r in identical if r.path in plan.read_again and plan.paths[r.path] == source.path)
        if record := next(chain(stayed, filter(has_moved, identical)), None):
            identical.remove(record)
        return record

    def _misread(self, record: Record, source: Source) -> Content | None:
        """Return an unchanged file's content, if an earlier release made other passages of it."""
        if not self._store or self._update.resuming or self._before[record.path].reading >= READING:
            return None
        # What only OCR could read must not be lost for a forgotten --ocr.
        if not (content := parse_or_skip(source, [])) or content.needs_ocr > record.needs_ocr:
            return None
        is_same = self._store.passages(record.positions) == name_passages(record.id, split(content.blocks))
        return None if is_same else content

    def _settle(self, rest: list[Record]) -> None:
        """Replace, drop or keep each document that was not found unchanged."""
        update, plan = self._update, self._plan
        successors = {(record.path, record.name): record for record in self.written}
        stayed: dict[str, FileWarning] = {}
        for was in rest:
            is_read, path = was.path in plan.read_again, plan.paths[was.path]
            # A file's name may have changed its letter case. A row's name is its id.
            name = path.rpartition("/")[2] if was.path.rpartition("/")[2] == was.name else was.name
            if is_read and (now := successors.get((path, name))):
                # The same file read again, with OCR, replaces nothing.
                if update.add and now.digest != was.digest:
                    reason = f"it replaced {was.name} ({was.id}), which had the same path, and is {now.id}"
                    update.warnings.append(FileWarning(path, reason))
            elif self._is_left_out(was) or (is_read and not update.add):
                update.dropped.append(was.name)
            else:
                self.kept.append(replace(was, path=path))
                if self._is_in_doubt(was.path) and not update.add:
                    raise OutriderError(_IN_DOUBT.format(path=was.path, folder=self._before[was.path].folder))
                if was.path in plan.rivalled:
                    stayed[path] = FileWarning(path, _STAYS)
        update.warnings += stayed.values()

    def _is_in_doubt(self, path: str) -> bool:
        """Keeping such a file may leave a stale version, and dropping it may lose another client's."""
        origin, rival = self._before[path], self._plan.rivalled.get(path)
        is_namesake = rival is not None and origin.was_recorded and rival.name == origin.folder.name
        is_gone = not (origin.location and origin.folder.is_dir())
        return is_gone and (is_namesake or path in self._left_behind)


class _CachingReader(IsolatedReader):
    """Keeps what was parsed until its edition is whole, so that a kill does not cost hours of OCR.

    Failures are not kept: a file may have timed out only because the machine was busy.
    """

    def __init__(self, folder: Path, ocr: bool) -> None:
        super().__init__(ocr)
        self._folder = folder

    def read(self, format: str, data: bytes) -> Content:
        digest = hashlib.sha256(f"{READING}\0{format}\0{ocr_languages() if self._ocr else ''}\0".encode())
        digest.update(data)
        path = self._folder / f"{digest.hexdigest()}.json"
        with suppress(FileNotFoundError, ValidationError):
            return _CONTENT.validate_json(path.read_bytes())
        content = super().read(format, data)
        write_atomically(path, _CONTENT.dump_json(content))
        return content


def _not_yet_indexed(paths: Sequence[Path | str], index: Path) -> Sequence[Path | str]:
    """A folder that was indexed may since have lost all its documents. Any other must hold one."""
    if not INDEX_FORMAT.holds(index):
        return paths
    origins = read_origins(Edition(index, IndexManifest.read(index).edition), ()).values()
    parents = {location.parent for origin in origins if (location := origin.location)}
    folders = {folder for parent in parents for folder in (parent, *parent.parents)}
    unseen = [path for path in paths if not (Path(path).is_dir() and full_path(path) in folders)]
    # Beside such a folder, a bad file is only skipped.
    return paths if len(unseen) == len(paths) else [path for path in unseen if not Path(path).is_file()]


def _update(out: Path, update: _UpdateRequest) -> IndexManifest:
    manifest = IndexManifest.read(out)
    old, new = Edition(out, manifest.edition), Edition(out, manifest.edition + 1)
    new.folder.mkdir()
    with ExitStack() as stack:
        old_store = None
        if manifest.edition:
            old.check_whole()
            old_store = stack.enter_context(closing(PassageStore(old.store)))
        writer = stack.enter_context(closing(StoreWriter(new.store)))
        reader = stack.enter_context(closing(_CachingReader(out / _PARSED_FOLDER, update.ocr)))
        changes = _IndexChanges(update, old, old_store, reader)
        changes.read(writer, manifest.last_number)
        kept, last_number = changes.kept, manifest.last_number + len(changes.written)
        if not changes.written:
            if not kept:
                raise nothing_readable(update.paths[0], update.skipped)
            if kept == changes.known and not changes.is_outdated():
                write_origins(old, changes.origins())
                return manifest
        write_origins(new, changes.origins())
        if old_store:
            writer.copy(kept, old_store)
        writer.finish()
    with closing(PassageStore(new.store)) as store:
        records = store.records()
        passages = records[-1].positions.stop
        sample = range(0, passages, -(-passages // _LANGUAGE_SAMPLE))
        language = detect_language(store.passage_at(position).text for position in sample)
        if models_for(language).embedder == models_for(manifest.language).embedder:
            copy_vectors(old.vectors, new.vectors, [record.positions for record in kept])
        write_keywords(new.keywords, store, language, old.keywords)
        manifest = IndexManifest(
            edition=new.number,
            fingerprint=store.fingerprint(),
            documents=len(records),
            passages=passages,
            language=language,
            last_number=last_number,
        )
    manifest.write(out)
    return manifest


def _remove_other_editions(out: Path) -> None:
    current = Edition(out, IndexManifest.read(out).edition).folder
    for folder in out.glob(f"{EDITION_PREFIX}[0-9]*"):
        if folder != current:
            # On a shared file system, files that a reader holds open stay until the next update.
            shutil.rmtree(folder, ignore_errors=True)
