"""Building and updating an index. An id never comes to name different text."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path

from outrider.core.progress import Progress, no_progress
from outrider.corpus.keywords import write_keywords
from outrider.corpus.language import detect_language, models_for
from outrider.corpus.layout import EDITION_PREFIX, INDEX_FORMAT, Edition, Manifest
from outrider.corpus.parsed import PARSED_FOLDER, KeepingReader
from outrider.corpus.readers.isolation import IsolatedReader, check_tesseract
from outrider.corpus.sources import (
    FileWarning,
    Skipped,
    Source,
    SourceFile,
    check_sources,
    list_files,
    nothing_readable,
    parse_or_skip,
    read_sources,
)
from outrider.corpus.splitter import split
from outrider.corpus.store import Record, Store, StoreWriter, name_passages
from outrider.corpus.vectors import copy_vectors, embed_missing

_LANGUAGE_SAMPLE = 200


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
    progress: Progress = no_progress,
) -> IndexReport:
    """Make `out` the index of exactly these paths. Keyword search works before embedding starts.

    With `add`, its other documents stay, and one is replaced only by a file with the same relative path.
    """
    out = Path(out)
    if ocr:
        check_tesseract()
    check_sources(paths, ocr=ocr)
    with INDEX_FORMAT.lock(out):
        if not INDEX_FORMAT.holds(out):
            Manifest().write(out)
        skipped: list[Skipped] = []
        warnings: list[FileWarning] = []
        _remove_other_editions(out)
        try:
            manifest = _update(out, list_files(paths), ocr, add, skipped, warnings, progress)
        finally:
            _remove_other_editions(out)
        shutil.rmtree(out / PARSED_FOLDER, ignore_errors=True)
        edition = Edition(out, manifest.edition)
        with closing(Store(edition.store)) as store:
            warnings += [
                FileWarning(r.path, line) for r in store.records() for line in r.warnings.splitlines()
            ]
            if semantic:
                embed_missing(edition.vectors, store, manifest.passages, manifest.language, progress)
    return IndexReport(manifest.documents, manifest.passages, skipped, warnings)


def _update(
    out: Path,
    files: list[SourceFile],
    ocr: bool,
    add: bool,
    skipped: list[Skipped],
    warnings: list[FileWarning],
    progress: Progress,
) -> Manifest:
    manifest = Manifest.read(out)
    old, new = Edition(out, manifest.edition), Edition(out, manifest.edition + 1)
    new.folder.mkdir()
    with ExitStack() as stack:
        old_store = None
        if manifest.edition:
            old.check_whole()
            old_store = stack.enter_context(closing(Store(old.store)))
        known = old_store.records() if old_store else []
        writer = stack.enter_context(closing(StoreWriter(new.store)))
        reader = stack.enter_context(closing(KeepingReader(out / PARSED_FOLDER, ocr)))
        reusable = [record for record in known if not (ocr and record.needs_ocr)]
        present = {file.path for file in files} | {record.path for record in known if add}
        kept, written = _read_changes(
            files, reusable, present, manifest.last_number, reader, writer, skipped, progress
        )
        if add:
            replaced = {(record.path, record.name): record for record in written}
            kept = [record for record in known if (record.path, record.name) not in replaced]
            for was in known:
                # The same file read again, with OCR, replaces nothing.
                if (now := replaced.get((was.path, was.name))) and now.digest != was.digest:
                    reason = f"it replaced {was.name} ({was.id}), which had the same path, and is {now.id}"
                    warnings.append(FileWarning(now.path, reason))
        last_number = manifest.last_number + len(written)
        if not written:
            if not kept:
                raise nothing_readable(files[0].location if files else out, skipped)
            if kept == known:
                return manifest
        if old_store:
            for record in kept:
                writer.add(record, old_store.passages(record.positions))
        writer.finish()
    with closing(Store(new.store)) as store:
        records = store.records()
        passages = records[-1].positions.stop
        sample = range(0, passages, -(-passages // _LANGUAGE_SAMPLE))
        language = detect_language(store.passage_at(position).text for position in sample)
        if models_for(language).embedder == models_for(manifest.language).embedder:
            copy_vectors(old.vectors, new.vectors, [record.positions for record in kept])
        write_keywords(new.keywords, store.contents(), language)
        manifest = Manifest(
            edition=new.number,
            fingerprint=store.fingerprint(),
            documents=len(records),
            passages=passages,
            language=language,
            last_number=last_number,
        )
    manifest.write(out)
    return manifest


def _read_changes(
    files: list[SourceFile],
    known: list[Record],
    present: set[str],
    last_number: int,
    reader: IsolatedReader,
    writer: StoreWriter,
    skipped: list[Skipped],
    progress: Progress,
) -> tuple[list[Record], list[Record]]:
    """Write the new and changed documents. Return the unchanged ones in order, and the written ones."""
    unclaimed = defaultdict(list)
    for record in known:
        unclaimed[record.digest].append(record)
    kept, written = [], []
    for done, file in enumerate(files):
        progress("Reading files", done, len(files))
        for source in read_sources(file, reader, skipped):
            if same := _claim(unclaimed.get(source.digest, []), source, present):
                kept.append(replace(same, name=source.name, path=source.path))
            elif content := parse_or_skip(source, skipped):
                last_number += 1
                title = " ".join(content.title.split())
                record = Record(last_number, source.name, source.path, title, source.digest, 0, 0)
                record = replace(record, warnings="\n".join(content.warnings), needs_ocr=content.needs_ocr)
                writer.add(record, name_passages(record.id, split(content.blocks)))
                written.append(record)
    progress("Reading files", len(files), len(files))
    return sorted(kept, key=lambda record: record.number), written


def _claim(identical: list[Record], source: Source, present: set[str]) -> Record | None:
    """Take the record of this same file, or of one that has moved here. A copy gets its own number."""
    stayed = [record for record in identical if record.path == source.path]
    moved = [record for record in identical if record.path not in present]
    if record := next(iter(stayed + moved), None):
        identical.remove(record)
    return record


def _remove_other_editions(out: Path) -> None:
    current = Edition(out, Manifest.read(out).edition).folder
    for folder in out.glob(f"{EDITION_PREFIX}[0-9]*"):
        if folder != current:
            # On a shared file system, files that a reader holds open stay until the next update.
            shutil.rmtree(folder, ignore_errors=True)
