import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.leases import LEASES, lease, write_leases

from outrider import OutriderError
from outrider.corpus import Index, UnknownIdError, build_index
from outrider.corpus.retrieval.snippets import choose_snippet


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leases")
    build_index([write_leases(folder / "docs")], folder / "index", semantic=False)
    with Index(folder / "index") as opened:
        yield opened


def ids(found):
    return [item.id for item in found]


def index_rows(folder, texts):
    rows = [json.dumps({"id": f"row{number}", "text": text}) for number, text in enumerate(texts)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    build_index([folder / "rows.jsonl"], folder / "index", semantic=False)
    return Index(folder / "index")


def test_names_find_the_document_and_a_second_search_the_passage(index):
    assert index.keyword_search("Lease Agreement Marlowe Brambleworth")[0].document == "orchard.txt"
    [hit] = index.keyword_search("governing law", within="d2")
    assert hit.id == "d2:4"
    assert "Portugal" in hit.snippet


def test_a_passage_is_credited_for_its_documents_identity(index):
    assert index.keyword_search("orchard parrot")[0].id == "d2:3"
    assert ids(index.keyword_search("studio")) == ["d3:1"]


def test_close_rivals_share_the_hits(index):
    assert [hit.document for hit in index.keyword_search("crowns")] == list(LEASES)


def test_a_search_within_credits_headings(index):
    assert ids(index.keyword_search("payments", within="d1")) == ["d1:2:1", "d1:2:2"]
    assert ids(index.keyword_search("crowns parrot deposit", within="d1:2")) == ["d1:2:2", "d1:2:1"]
    assert ids(index.keyword_search("crowns", within="d1:2:1")) == ["d1:2:1"]


def test_a_name_that_fills_its_document_counts_for_little_within_it(tmp_path):
    chores = ["sweep", "paint", "heat", "lock", "air", "guard"]
    clauses = [
        f"Quillon shall {chore} the whole of the boathouse before the end of every week." for chore in chores
    ]
    clauses.append("All insurance for the boathouse shall be bought before the end of every year.")
    contract = " ".join(f"{number}. {clause}" for number, clause in enumerate(clauses, start=1))
    index = index_rows(tmp_path, [contract, *["Buy insurance."] * 50])
    assert index.keyword_search("Quillon insurance", within="d1")[0].id == "d1:7"


@pytest.mark.parametrize("query", ["zephyr", "ZÉPHYR", "Ze\u0301phyr's"])
def test_case_and_accents_do_not_matter(index, query):
    assert index.keyword_search(query)[0].document == "studio.txt"


def test_terms_and_their_frequencies(index):
    assert index.terms("The parrots' ﬁles") == ["parrot", "file"]
    assert (index.passage_frequency("parrot"), index.passage_frequency("okapi"), index.passage_count) == (
        3,
        0,
        15,
    )


@pytest.mark.parametrize(
    "query", ['"parrot', "-parrot", "NOT parrot", "(parrot*^", "text:parrot", "parrot\ud800"]
)
def test_search_syntax_is_text(index, query):
    assert ids(index.keyword_search(query, within="d1")) == ["d1:3"]


@pytest.mark.parametrize("query", ["", "*", "the", "okapi"])
def test_a_query_that_matches_nothing_finds_nothing(index, query):
    assert index.keyword_search(query) == index.keyword_search(query, within="d1") == []


def test_a_shorter_id_reads_the_parent(index):
    assert index.read("d1:2") == index.read("d1:2:1") + "\n" + index.read("d1:2:2")
    assert index.read("d1").split() == lease(*LEASES["harbour.txt"]).split()
    [passage] = index.passages("d1:2:2")
    assert (passage.document, passage.section) == ("d1", "1. Payments > 1.2 Deposit")


@pytest.mark.parametrize(
    "id",
    [
        "d9",
        "d1:9",
        "d1:2:1:1",
        "d1:",
        "d01",
        "d1:%",
        "",
        "d" + "9" * 30,
        pytest.param("d1" + ":1" * 40000, id="long"),
    ],
)
def test_an_unknown_id_is_refused(index, id):
    for call in (index.read, index.passages, lambda id: index.keyword_search("", within=id)):
        with pytest.raises(UnknownIdError):
            call(id)


def test_ties_go_to_the_earlier_passage_and_d1_is_not_d10(tmp_path):
    index = index_rows(tmp_path, ["The same oil."] * 200)
    assert ids(index.keyword_search("oil")) == ["d1:1", "d2:1", "d3:1"]
    assert ids(index.keyword_search("oil", within="d1", k=10**12)) == ids(index.passages("d1")) == ["d1:1"]


def test_threads_share_an_index(index):
    def look(query):
        return index.keyword_search(query, snippet_chars=40), index.read("d2")

    queries = ["rent", "Quillon deposit", "parrot", "laws"] * 50
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(look, queries)) == list(map(look, queries))


def test_semantic_search_without_vectors_names_the_mend(index):
    assert not index.has_vectors
    with pytest.raises(OutriderError, match="--no-semantic"):
        index.semantic_search("pets")


def test_a_snippet_shows_the_rarest_terms_and_what_follows():
    filler = "and so the parties go on talking about the premises " * 6
    text = f"Notice is given {filler}until it renews for a further period of eleven months {filler}in the end"
    snippet = choose_snippet(text, {"notic": 1.0, "renew": 4.0}, 100)
    assert "renews for a further period of eleven months" in snippet
    assert text.startswith(choose_snippet(text, {"okapi": 9.0}, 100))


@given(
    st.lists(st.sampled_from(["oil", "Lamp.", "wicks,", "a", "lighthouse"]), min_size=1), st.integers(10, 80)
)
def test_a_snippet_is_whole_words_and_shows_a_match(words, length):
    text = " ".join(words)
    snippet = choose_snippet(text, {"wick": 1.0}, length)
    assert 0 < len(snippet) <= length
    assert f" {snippet} " in f" {text} "
    assert ("wicks" in snippet) == ("wicks" in text)
