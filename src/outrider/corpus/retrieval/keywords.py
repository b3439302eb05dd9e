"""BM25 over passages, and over documents by what identifies them."""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from math import log
from pathlib import Path
from tempfile import TemporaryDirectory

import tantivy
from tantivy import Occur, Query

from outrider.core.errors import OutriderError
from outrider.corpus.retrieval.shards import (
    Positions,
    Shard,
    gather_segments,
    list_segments,
    plan_shards,
    read_shards,
    write_shards,
)
from outrider.corpus.retrieval.terms import Searchable, analyser, is_exact, searchable
from outrider.corpus.store import Passage, PassageStore, Record

Scored = tuple[int, float]
"""A passage's position, and its score."""

_PASSAGE_WEIGHTS = {"text": 1.0, "section": 0.5}
_DOCUMENT_WEIGHTS = {"name": 0.5, "opening": 1.0, "text": 2.0}
_EXACT_WEIGHT = 1.5
"""Against a word of the text. Identifiers have a field of their own, so they make no passage longer."""
_TABLES = "passages", "documents"
_OPENING_CHARACTERS = 1500
_WRITER_BYTES = 64_000_000
_CASE_CHANGE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)")


def write_keywords(folder: Path, store: PassageStore, language: str, old: Path) -> None:
    """Write the tables of a store's documents, taking from the `old` tables what has not changed."""
    shards, sources = [], []
    scratch = folder / "shards"
    for shard, records in plan_shards(store.records(), _whole_shards(old), language):
        source = old if shard.segments else scratch / str(shard.last)
        if not shard.segments:
            try:
                _write_shard(source, shard, ((r, store.passages(r.positions)) for r in records), language)
            except ValueError as error:  # This is how tantivy reports a full disk.
                raise OutriderError(
                    f"can't write {folder} ({error}): mend this, then run the command again"
                ) from None
            shard.segments = [id for table in _TABLES for id in list_segments(source / table)]
        shards.append(shard)
        sources.append((source, shard.segments))
    for table in _TABLES:
        gather_segments(folder / table, [(source / table, segments) for source, segments in sources])
    write_shards(folder, shards)
    shutil.rmtree(scratch, ignore_errors=True)


def spaced_name(name: str) -> str:
    """File names run words together: AcmeSupplyAgreement2019."""
    return _CASE_CHANGE.sub(" ", name)


class Keywords:
    def __init__(self, folder: Path) -> None:
        positions = Positions(folder)
        self._passages = _Table(folder / "passages", _PASSAGE_WEIGHTS, positions)
        self._documents = _Table(folder / "documents", _DOCUMENT_WEIGHTS, positions)

    def frequency(self, term: str) -> int:
        return self._passages.frequency(term)

    def rarity(self, term: str, within: str | None = None) -> float:
        """BM25's inverse frequency, among all passages or among those under an id."""
        searcher, schema = self._passages.searcher, self._passages.schema
        if within is None:
            total, count = searcher.num_docs, self.frequency(term)
        else:
            total = searcher.doc_freq("under", within)
            holding = self._under(within, Query.term_query(schema, _field(term), term, "basic"))
            count = searcher.search(holding, 1).count  # type: ignore[attr-defined]
        return _rarity(count, total)

    def passages(self, rarities: Mapping[str, float], within: str | None, limit: int) -> list[Scored]:
        """Rank passages, perhaps under an id, with these rarities in place of the corpus's."""
        query = self._passages.any_of({term: rarity / self.rarity(term) for term, rarity in rarities.items()})
        return self._passages.best(self._under(within, query) if within else query, limit)

    def documents(self, terms: Iterable[str], limit: int) -> list[Scored]:
        """Rank documents, each known by the position of its first passage."""
        return self._documents.best(self._documents.any_of(dict.fromkeys(terms, 1.0)), limit)

    def documents_with(
        self, terms: Iterable[str], fields: Iterable[str], limit: int
    ) -> tuple[int, list[int]]:
        """Count the documents that have every term in one of these fields, and give some of them."""
        table = self._documents
        each = ([Query.term_query(table.schema, field, term, "basic") for field in fields] for term in terms)
        query = Query.boolean_query([(Occur.Must, Query.disjunction_max_query(one)) for one in each])
        count = table.searcher.search(query, 1).count  # type: ignore[attr-defined]
        return count, [position for position, _ in table.best(query, limit)] if limit else []

    def has_near(self, term: str) -> bool:
        """Say whether a document has a term that is one slip of the finger away."""
        query = Query.fuzzy_term_query(self._documents.schema, "text", term, 1, True)
        return bool(self._documents.searcher.search(query, 1, count=False).hits)

    def _under(self, id: str, query: Query) -> Query:
        scope = Query.const_score_query(Query.term_query(self._passages.schema, "under", id, "basic"), 0)
        return Query.boolean_query([(Occur.Must, scope), (Occur.Must, query)])


class _Table:
    def __init__(self, folder: Path, weights: Mapping[str, float], positions: Positions) -> None:
        # Tantivy takes a lock file even to read. Opened through links, an index may be read-only, and
        # the files stay mapped once the links are gone. A thread of tantivy's may put the lock back
        # during the clean-up.
        with TemporaryDirectory(prefix="outrider-", ignore_cleanup_errors=True) as links:
            for file in folder.absolute().glob("[!.]*"):
                Path(links, file.name).symlink_to(file)
            try:
                index = tantivy.Index.open(links)
                index.config_reader("manual")
            except ValueError as error:
                raise OutriderError(f"{folder} is damaged ({error}): index into a new folder") from None
            self.schema, self.searcher, self._weights = index.schema, index.searcher(), weights
        self._positions, self.frequency = positions, lru_cache(maxsize=16_384)(self._frequency)

    def _frequency(self, term: str) -> int:
        try:
            return self.searcher.doc_freq(_field(term), term)
        except ValueError:  # An index of an earlier version has no field for identifiers.
            return 0

    def any_of(self, boosts: Mapping[str, float]) -> Query:
        """Build the query from terms. With no parser, nothing in a query is syntax."""
        matches = [
            Query.boost_query(Query.term_query(self.schema, field, term, "freq"), weight * boost)
            for term, boost in boosts.items()
            if not is_exact(term)
            for field, weight in self._weights.items()
        ]
        for term in filter(is_exact, boosts):
            rarity = _rarity(self.frequency(term), self.searcher.num_docs)
            score = _EXACT_WEIGHT * self._weights["text"] * boosts[term] * rarity
            matches.append(
                Query.const_score_query(Query.term_query(self.schema, "exact", term, "basic"), score)
            )
        return Query.boolean_query([(Occur.Should, match) for match in matches])

    def best(self, query: Query, limit: int) -> list[Scored]:
        """Break ties by position. Tantivy breaks them by segment, which differs between builds."""
        limit = min(limit, self.searcher.num_docs)
        wanted = limit + 8
        while True:
            hits = self.searcher.search(query, wanted, count=False).hits
            # The order of a sum moves its last bits.
            scores = [round(score, 3) for score, _ in hits]
            if len(hits) < wanted or scores[-1] < scores[limit - 1]:
                break
            wanted *= 8
        keys = self.searcher.fast_field_values("position", [address for _, address in hits])
        scored = [(self._positions[int(key or 0)], score) for key, score in zip(keys, scores, strict=True)]
        return sorted(scored, key=lambda hit: (-hit[1], hit[0]))[:limit]


def _whole_shards(folder: Path) -> list[Shard]:
    """Damaged tables give none, so that an update mends them."""
    try:
        Keywords(folder)
    except OutriderError:
        return []
    return read_shards(folder)


def _write_shard(
    folder: Path, shard: Shard, contents: Iterable[tuple[Record, list[Passage]]], language: str
) -> None:
    with (
        _writer(folder / "passages", _PASSAGE_WEIGHTS, language) as passage_writer,
        _writer(folder / "documents", _DOCUMENT_WEIGHTS, language) as document_writer,
    ):
        for record, passages in contents:
            texts, headings = [searchable(passage.text) for passage in passages], cache(searchable)
            for position, passage, text in zip(record.positions, passages, texts, strict=True):
                entry = _entry(shard.key(position), text=text, section=headings(passage.section))
                segments = passage.id.split(":")
                for depth in range(len(segments)):
                    entry.add_text("under", ":".join(segments[: depth + 1]))
                passage_writer.add_document(entry)
            name = searchable(f"{record.title} {spaced_name(record.name)} {record.name}")
            opening = searchable(" ".join(passage.text for passage in passages)[:_OPENING_CHARACTERS])
            whole = Searchable(" ".join(t.words for t in texts), [term for t in texts for term in t.exact])
            document_writer.add_document(
                _entry(shard.key(record.first), name=name, opening=opening, text=whole)
            )


@contextmanager
def _writer(folder: Path, fields: Iterable[str], language: str) -> Iterator[tantivy.IndexWriter]:
    schema = tantivy.SchemaBuilder()
    schema.add_unsigned_field("position", fast=True)
    for field in ("under", "exact"):
        schema.add_text_field(field, tokenizer_name="raw", index_option="basic")
    for field in fields:
        schema.add_text_field(field, tokenizer_name="terms", index_option="freq")
    folder.mkdir(parents=True)
    index = tantivy.Index(schema.build(), str(folder))
    index.config_reader("manual")
    index.register_tokenizer("terms", analyser(language))
    with index.writer(_WRITER_BYTES, num_threads=1) as writer:
        yield writer


def _entry(key: int, **texts: Searchable) -> tantivy.Document:
    entry = tantivy.Document()
    entry.add_unsigned("position", key)
    for field, text in texts.items():
        entry.add_text(field, text.words)
    for term in {term for text in texts.values() for term in text.exact}:
        entry.add_text("exact", term)
    return entry


def _field(term: str) -> str:
    return "exact" if is_exact(term) else "text"


def _rarity(count: int, total: int) -> float:
    return log(1 + (total - count + 0.5) / (count + 0.5))
