"""These tests run the real embedding model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.leases import lease, write_leases

from outrider.corpus import Index, UnknownIdError, build_index, store
from outrider.corpus.encoders import shared_embedder


def embedding_progress(docs, out):
    reports = []
    build_index([docs], out, progress=lambda *report: reports.append(report))
    return [done for label, done, _ in reports if label.startswith("Embedding")]


def test_search_by_meaning(tmp_path):
    build_index([write_leases(tmp_path / "docs")], tmp_path / "index")
    index = Index(tmp_path / "index")
    assert index.keyword_search("pets allowed?") == []
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: index.semantic_search("pets allowed?", within="d2"), range(8)))
    assert all(hits == found[0] for hits in found)
    assert found[0][0].id == "d2:3"
    assert {hit.id for hit in index.semantic_search("pets allowed?")} == {"d1:3", "d2:3", "d3:3"}
    assert index.semantic_search(" ") == []
    with pytest.raises(UnknownIdError):
        index.semantic_search("pets", within="d9")


def test_hybrid_search_finds_by_either_words_or_meaning(tmp_path):
    build_index([write_leases(tmp_path / "docs")], tmp_path / "index")
    index = Index(tmp_path / "index")
    assert index.hybrid_search("pets allowed?", within="d2")[0].id == "d2:3"
    assert {hit.document for hit in index.hybrid_search("Brambleworth pets allowed?")} == {"orchard.txt"}
    assert index.hybrid_search("Iceland")[0].id == "d3:4"
    assert index.hybrid_search(" ") == []


def test_padding_and_order_do_not_change_a_vector():
    texts = ["A far longer sentence, about the lamp and its keeper. " * 60, "Oil.", "The horn sounds in fog."]
    together = shared_embedder("english").embed(texts)
    alone = np.concatenate([shared_embedder("english").embed([text]) for text in texts])
    assert np.array_equal(together, alone)


def test_embedding_resumes_and_keywords_work_meanwhile(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PASSAGES_PER_SAVE", 4)
    docs, out = write_leases(tmp_path / "docs"), tmp_path / "index"

    def interrupt(label, done, total):
        if label.startswith("Embedding") and done == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_index([docs], out, progress=interrupt)
    assert not Index(out).has_vectors
    assert Index(out).keyword_search("parrot")
    with (out / "edition-1/vectors.f32").open("ab") as file:
        file.write(b"part of a row")
    assert embedding_progress(docs, out) == [8, 12, 15]
    assert embedding_progress(docs, out) == []
    build_index([docs], tmp_path / "whole")
    assert (out / "edition-1/vectors.f32").read_bytes() == (
        tmp_path / "whole/edition-1/vectors.f32"
    ).read_bytes()


def test_an_update_embeds_only_what_changed(tmp_path):
    docs, out = write_leases(tmp_path / "docs"), tmp_path / "index"
    build_index([docs], out)
    before = Index(out).semantic_search("money", within="d3")
    (docs / "orchard.txt").write_text(lease("Tern Books", "Malta"))
    build_index([docs], out, semantic=False)
    fingerprint = Index(out).fingerprint
    assert embedding_progress(docs, out) == [10, 15]
    index = Index(out)
    assert index.fingerprint == fingerprint
    assert index.semantic_search("money", within="d3") == before
    assert index.semantic_search("Maltese courts")[0].id == "d4:4"
