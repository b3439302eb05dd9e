"""Searching and reading an index."""

import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Self

from outrider.core.errors import OutriderError
from outrider.corpus import analyser
from outrider.corpus.keywords import Keywords, Scored
from outrider.corpus.layout import Edition, Manifest
from outrider.corpus.ranking import rank_corpus
from outrider.corpus.snippets import choose_snippet
from outrider.corpus.store import Document, Passage, Store
from outrider.corpus.vectors import count_vectors, map_vectors, nearest

MAX_QUERY_TERMS = 64


@dataclass(frozen=True)
class Hit:
    id: str
    document: str
    """The document's name."""
    snippet: str
    score: float


class Index:
    """A read-only view of an index as it was when opened. Any number of threads may share it."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        manifest = Manifest.read(self.path)
        if not manifest.edition:
            raise OutriderError(f"indexing into {self.path} has not finished: run `outrider index` again")
        edition = Edition(self.path, manifest.edition)
        edition.check_whole()
        self.fingerprint: str = manifest.fingerprint
        self.passage_count: int = manifest.passages
        self.has_vectors: bool = count_vectors(edition.vectors) >= manifest.passages
        self._vectors = map_vectors(edition.vectors, manifest.passages) if self.has_vectors else None
        self._keywords = Keywords(edition.keywords)
        self._store = Store(edition.store)

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def documents(self) -> list[Document]:
        return [record.document() for record in self._store.records()]

    def find_documents(self, name: str) -> list[Document]:
        """Find by file name, relative path or JSON Lines id, and more loosely if nothing has it exactly."""
        exact, folded, bare = self._names
        return list(exact.get(name) or folded.get(_fold(name)) or bare.get(_fold(name), []))

    def passages(self, id: str) -> list[Passage]:
        """List the passages under a document, section or passage id, in reading order."""
        return self._store.passages(self._store.positions(id))

    def read(self, id: str) -> str:
        """Return the text under an id, a passage to a line."""
        return "\n".join(passage.text for passage in self.passages(id))

    def terms(self, text: str) -> list[str]:
        """List the stemmed terms that keyword search sees in a text."""
        return analyser.terms(text)

    def passage_frequency(self, term: str) -> int:
        """Count the passages that hold a stemmed term."""
        return self._keywords.frequency(term)

    def keyword_search(
        self, query: str, *, within: str | None = None, k: int = 3, snippet_chars: int = 200
    ) -> list[Hit]:
        """Rank passages by BM25. Over the whole corpus, their documents' names and openings count too."""
        self._scope(within)
        rarities = self._rarities(query, within)
        if not rarities or k < 1:
            return []
        if within is None:
            ranked = rank_corpus(self._keywords, self._store, rarities, k)
        else:
            ranked = self._keywords.passages(rarities, within, k)
        return self._hits(ranked, rarities, snippet_chars)

    def semantic_search(
        self, query: str, *, within: str | None = None, k: int = 3, snippet_chars: int = 200
    ) -> list[Hit]:
        """Rank passages by the cosine of their vectors with the query's."""
        if self._vectors is None:
            raise OutriderError(
                f"{self.path} lacks vectors: run `outrider index` again without --no-semantic, to its end"
            )
        scope = self._scope(within)
        if not query.strip() or k < 1:
            return []
        ranked = nearest(self._vectors, analyser.normalise(query), scope, k)
        return self._hits(ranked, self._rarities(query, within), snippet_chars)

    def _scope(self, within: str | None) -> range:
        return range(self.passage_count) if within is None else self._store.positions(within)

    def _rarities(self, query: str, within: str | None) -> dict[str, float]:
        """Weigh the query's terms. A party's name is rare in the corpus, but not in its own contract."""
        document = within.partition(":")[0] if within else None
        terms = sorted(list(dict.fromkeys(analyser.terms(query)))[:MAX_QUERY_TERMS])
        return {term: self._keywords.rarity(term, document) for term in terms}

    def _hits(self, ranked: list[Scored], rarities: dict[str, float], snippet_chars: int) -> list[Hit]:
        hits = []
        for position, score in ranked:
            passage = self._store.passage_at(position)
            snippet = choose_snippet(passage.text, rarities, snippet_chars)
            hits.append(Hit(passage.id, self._store.record_at(position).name, snippet, score))
        return hits

    @cached_property
    def _names(self) -> list[dict[str, list[Document]]]:
        """Documents by their exact names, by folded names, and by those without the extension."""
        tables: list[dict[str, list[Document]]] = [defaultdict(list) for _ in range(3)]
        for document in self.documents():
            is_file = PurePosixPath(document.path).name == document.name
            names = {document.name, document.path} if is_file else {document.name}
            folded = set(map(_fold, names))
            bare = {name.rpartition(".")[0] for name in folded} if is_file else set()
            for table, keys in zip(tables, (names, folded, bare), strict=True):
                for key in keys:
                    table[key].append(document)
        return tables


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip().replace("\\", "/").removeprefix("./")
