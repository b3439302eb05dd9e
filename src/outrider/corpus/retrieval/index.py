"""Searching and reading an index."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np
from numpy.typing import NDArray

from outrider.core.errors import OutriderError
from outrider.corpus.retrieval.keywords import Keywords, Scored
from outrider.corpus.retrieval.snippets import CANDIDATES, VALUE_TERMS, asked_values, choose_snippet, rerank
from outrider.corpus.retrieval.terms import normalise, query_terms, terms
from outrider.corpus.store import (
    Document,
    Edition,
    IndexManifest,
    Passage,
    PassageStore,
    cosines,
    count_vectors,
    map_vectors,
)
from outrider.process import set_library_defaults

_ENDS = 3

_SPARE_DOCUMENTS = 7
_PASSAGE_SHARE = 0.5
_REPEAT_DISCOUNT = 0.85
"""Each further passage of one document counts for less, so that a close rival is shown too."""

_KEYWORD_CANDIDATES = 50
VECTOR_SHARE = 0.7
"""The middle of the best range on SciFact's training queries."""


@dataclass(frozen=True)
class Hit:
    id: str
    document: str
    """The document's name."""
    snippet: str
    score: float
    section: str = ""
    page: int | None = None


class Index:
    """A read-only view of an index as it was when opened. Any number of threads may share it."""

    def __init__(self, path: Path | str, *, favour_values: bool = False) -> None:
        set_library_defaults()
        self.path = Path(path)
        self._value_terms = VALUE_TERMS.keys() if favour_values else set()
        manifest = IndexManifest.read(self.path)
        if not manifest.edition:
            raise OutriderError(f"indexing into {self.path} has not finished: run `outrider index` again")
        edition = Edition(self.path, manifest.edition)
        edition.check_whole()
        self.fingerprint: str = manifest.fingerprint
        self.passage_count: int = manifest.passages
        self.language: str = manifest.language
        self.has_vectors: bool = count_vectors(edition.vectors) >= manifest.passages
        self.vectors = map_vectors(edition.vectors, manifest.passages) if self.has_vectors else None
        self.keywords = Keywords(edition.keywords)
        self.store = PassageStore(edition.store)

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def documents(self) -> list[Document]:
        return [record.document() for record in self.store.records()]

    def find_documents(self, name: str) -> list[Document]:
        """Find by file name, relative path or JSON Lines id, and more loosely if nothing has it exactly.

        `./NDA.docx` is a path only, so it does not fit `old/NDA.docx`.
        """
        exact, folded, bare = self._names
        return list(exact.get(name) or folded.get(_fold(name)) or bare.get(_fold(name), []))

    def label(self, document: Document) -> str:
        """Return the shortest spelling that finds this document alone, or nothing if there is none."""
        spellings = (document.name, document.path, f"./{document.path}")
        return next((name for name in spellings if self.find_documents(name) == [document]), "")

    def shown_name(self, id: str) -> str:
        """Name an id's document for a person: by its path, if another has the same name."""
        document = self.store.record_of(id).document()
        return self.label(document) or document.name

    def copies(self, id: str) -> list[Document]:
        """List the other documents with exactly the same passages. Their ids differ in the first segment."""
        id = self.store.record_of(id).id
        openings, alike = self._openings
        return [
            self.store.record_of(other).document()
            for other in alike[openings[id]]
            if other != id and self._wording(other) == self._wording(id)
        ]

    def passages(self, id: str) -> list[Passage]:
        """List the passages under a document, section or passage id, in reading order."""
        return self.store.passages(self.store.positions(id))

    def read(self, id: str) -> str:
        """Return the text under an id, a passage to a line."""
        return "\n".join(passage.text for passage in self.passages(id))

    def terms(self, text: str) -> list[str]:
        """List the stemmed terms that keyword search sees in a text."""
        return terms(text, self.language)

    def embed(self, query: str) -> NDArray[np.float32]:
        from outrider.corpus.encoders import shared_embedder

        vector: NDArray[np.float32] = shared_embedder(self.language).embed_query(normalise(query))
        return vector

    def passage_frequency(self, term: str) -> int:
        """Count the passages that hold a stemmed term."""
        return self.keywords.frequency(term)

    def keyword_search(
        self, query: str, *, within: str | None = None, k: int = 3, snippet_chars: int = 200
    ) -> list[Hit]:
        """Rank passages by BM25. Over the whole corpus, their documents' names and openings count too."""
        self._scope(within)
        rarities = self.rarities(query, within)
        if not rarities or k < 1:
            return []
        return self._hits(self._by_keyword(rarities, within, k), rarities, snippet_chars)

    def semantic_search(
        self, query: str, *, within: str | None = None, k: int = 3, snippet_chars: int = 200
    ) -> list[Hit]:
        """Rank passages by the cosine of their vectors with the query's."""
        vectors, scope = self._whole_vectors(), self._scope(within)
        if not query.strip() or k < 1:
            return []
        ranked = best_of(cosines(vectors, self.embed(query), scope), scope, k)
        return self._hits(ranked, self.rarities(query, within), snippet_chars)

    def hybrid_search(
        self,
        query: str,
        *,
        within: str | None = None,
        k: int = 3,
        snippet_chars: int = 200,
        vector_share: float = VECTOR_SHARE,
    ) -> list[Hit]:
        """Rank passages by their keyword scores and their cosines together."""
        vectors, scope = self._whole_vectors(), self._scope(within)
        if not query.strip() or k < 1:
            return []
        rarities = self.rarities(query, within)
        by_keyword = self._by_keyword(rarities, within, max(k, _KEYWORD_CANDIDATES)) if rarities else []
        ranked = _fuse(by_keyword, cosines(vectors, self.embed(query), scope), scope, k, vector_share)
        return self._hits(ranked, rarities, snippet_chars)

    def _by_keyword(self, rarities: dict[str, float], within: str | None, k: int) -> list[Scored]:
        if within is None:
            return _rank_corpus(self.keywords, self.store, rarities, k)
        scope = self._scope(within)
        scores = dict(self.keywords.passages(rarities, within, max(k, CANDIDATES)))
        texts = {position: self.store.passage_at(position).text for position in scores}
        # A value that is asked for may have none of the query's words beside it.
        asked = rarities.keys() & self._value_terms
        for position in {*scope[:_ENDS], *scope[-_ENDS:]} - set(scores) if asked else ():
            if asked_values(text := self.store.passage_at(position).text, asked):
                scores[position], texts[position] = 0.0, text
        return rerank(
            scores.items(), texts, self.store.record_at(scope.start).first, rarities, self.language, asked
        )[:k]

    def _whole_vectors(self) -> NDArray[np.float32]:
        if self.vectors is None:
            raise OutriderError(
                f"{self.path} lacks vectors: run `outrider index` again without --no-semantic, to its end"
            )
        return self.vectors

    def _wording(self, document: str) -> list[tuple[str, str]]:
        return [(passage.id.partition(":")[2], passage.text) for passage in self.passages(document)]

    def _scope(self, within: str | None) -> range:
        return range(self.passage_count) if within is None else self.store.positions(within)

    def rarities(self, query: str, within: str | None) -> dict[str, float]:
        """Weigh the query's terms. A party's name is rare in the corpus, but not in its own contract."""
        document = within.partition(":")[0] if within else None
        sought = query_terms(query, self.language, self.keywords.frequency)
        return {term: self.keywords.rarity(term, document) for term in sought}

    def _hits(self, ranked: list[Scored], rarities: dict[str, float], snippet_chars: int) -> list[Hit]:
        hits, asked = [], rarities.keys() & self._value_terms
        for position, score in ranked:
            passage = self.store.passage_at(position)
            snippet = choose_snippet(passage.text, rarities, snippet_chars, self.language, asked)
            hits.append(
                Hit(
                    passage.id,
                    self.store.record_at(position).name,
                    snippet,
                    score,
                    passage.section,
                    passage.page,
                )
            )
        return hits

    @cached_property
    def _openings(self) -> tuple[dict[str, tuple[int, int]], dict[tuple[int, int], list[str]]]:
        """How each document opens, and the documents that open in each way."""
        openings, alike = self.store.openings(), defaultdict(list)
        for id, opening in openings.items():
            alike[opening].append(id)
        return openings, alike

    @cached_property
    def _names(self) -> list[dict[str, list[Document]]]:
        """Documents by their exact names, by folded names, and by those without the extension."""
        tables: list[dict[str, list[Document]]] = [defaultdict(list) for _ in range(3)]
        for document in self.documents():
            is_file = PurePosixPath(document.path).name == document.name
            names = {document.name, document.path, f"./{document.path}"} if is_file else {document.name}
            folded = set(map(_fold, names))
            bare = {name.rpartition(".")[0] for name in folded} if is_file else set()
            for table, keys in zip(tables, (names, folded, bare), strict=True):
                for key in keys:
                    table[key].append(document)
        return tables


def best_of(scores: NDArray[np.float32], among: range, k: int) -> list[Scored]:
    return [(among[at], round(float(scores[at]), 4)) for at in np.argsort(-scores, kind="stable")[:k]]


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip().replace("\\", "/")


def _rank_corpus(
    keywords: Keywords, store: PassageStore, rarities: Mapping[str, float], k: int
) -> list[Scored]:
    """A passage earns its own score and its document's."""
    ranked: list[Scored] = []
    for first, document_score in keywords.documents(rarities, k + _SPARE_DOCUMENTS):
        # A document that matches by its file name alone is shown by its opening.
        passages = keywords.passages(rarities, store.record_at(first).id, k) or [(first, 0.0)]
        for repeat, (position, score) in enumerate(passages):
            total = (document_score + _PASSAGE_SHARE * score) * _REPEAT_DISCOUNT**repeat
            ranked.append((position, round(total, 3)))
    return sorted(ranked, key=lambda hit: (-hit[1], hit[0]))[:k]


def _fuse(
    by_keyword: list[Scored],
    cosines: NDArray[np.float32],
    among: range,
    k: int,
    vector_share: float = VECTOR_SHARE,
) -> list[Scored]:
    """Add each passage's cosine to its keyword score, taken as a share of the best. Ranks alone would
    forget how far ahead a clear winner is."""
    scores = vector_share * cosines
    for position, score in by_keyword:
        scores[position - among.start] += (1 - vector_share) * score / (by_keyword[0][1] or 1)
    return best_of(scores, among, k)
