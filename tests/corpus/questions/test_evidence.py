"""Quotes and file names, matched to passages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import EvidenceLocator

PADDING = " ".join(f"Rule{n} applies." for n in range(25))
"""Very short sections would share a passage."""
FILES = {
    "lease.md": f"# Lease\n\n## Rent\n\nThe tenant’s “ﬁrst” rent is due at the café.\nNo pets. {PADDING}\n\n"
    f"## Repairs\n\nThe landlord mends the roof — and the drains. {PADDING.replace('Rule', 'Note')}\n\n"
    f"## Rules\n\nNo smoking. No pets. {PADDING.replace('Rule', 'Term')}\n",
    "loan.txt": "The loan is repaid in June.",
    "old/memo.txt": "An old memo.",
    "new/memo.txt": "A new memo.",
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence")
    for name, text in FILES.items():
        (path := folder / "documents" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    build_index([folder / "documents"], folder / "index", semantic=False)
    with Index(folder / "index") as index:
        yield index


def locate(index, documents, *quotes):
    question = Question("1", "?", "passage", "", tuple(documents), quotes, source="q.jsonl, row 9")
    return [evidence.passages for evidence in EvidenceLocator(index).locate(question)]


def holding(index, *words):
    passages = [passage for document in index.documents() for passage in index.passages(document.id)]
    return {passage.id for passage in passages if any(word in passage.text for word in words)}


def test_a_retyped_quote_is_found(index):
    assert locate(index, ["lease.md"], 'THE TENANT\'S  "first"\nrent is due at the cafe\u0301') == [
        holding(index, "tenant")
    ]
    assert locate(index, ["lease.md"], "roof - and") == [holding(index, "roof")]


def test_every_occurrence_counts(index):
    [passages] = locate(index, ["lease.md"], "No pets.")
    assert passages == holding(index, "tenant", "smoking") and len(passages) == 2


@given(st.data())
def test_any_stretch_of_a_document_is_found_in_the_passages_that_it_covers(index, data):
    passages = index.passages(index.find_documents("lease.md")[0].id)
    words = [(word, passage.id) for passage in passages for word in passage.text.split()]
    start = data.draw(st.integers(0, len(words) - 4))
    stretch = words[start : data.draw(st.integers(start + 4, len(words)))]
    assert locate(index, ["lease.md"], " ".join(word for word, _ in stretch)) == [{id for _, id in stretch}]


def test_each_document_gets_its_quotes_or_else_all_its_passages(index):
    lease, loan = locate(index, ["lease.md", "loan.txt", "lease"], "mends the roof")
    assert (lease, loan) == (holding(index, "roof"), holding(index, "June"))


@pytest.mark.parametrize(
    ("document", "quote", "cause"),
    [
        ("lease.md", "repaid in June", "'repaid in June' is not in lease.md"),
        ("lease.md", "\u200b", "is not in lease.md"),
        ("deed.txt", "x", "no document 'deed.txt'"),
        ("memo.txt", "memo", "fits 2 documents"),
    ],
)
def test_a_label_that_does_not_fit_names_its_row(index, document, quote, cause):
    with pytest.raises(OutriderError, match=f"^q.jsonl, row 9: .*{cause}"):
        locate(index, [document], quote)


def test_an_exact_copy_counts_and_a_near_copy_does_not(index_files):
    lease = FILES["lease.md"]
    near = lease.replace("No smoking", "No singing")
    index, _ = index_files({"a/lease.md": lease, "b/lease.md": lease.replace("\n", "\r\n"), "near.md": near})
    assert [[copy.id for copy in index.copies(id)] for id in ("d1", "d2", "d3")] == [["d2"], ["d1"], []]
    assert locate(index, ["lease.md"], "mends the roof") == [{"d1:2", "d2:2"}]


def test_a_quote_needs_no_cell_bars_or_note_marks(index_files):
    index, _ = index_files({"a.txt": "Oil[^1] costs: Lamp | 4 coins"})
    assert locate(index, ["a.txt"], "Oil costs: Lamp\t4 coins") == [{"d1:1"}]


def test_each_of_two_files_with_one_name_can_be_named(index_files):
    index, _ = index_files({"NDA.txt": "Five years.", "old/NDA.txt": "Two years."})
    with pytest.raises(OutriderError, match=r"fits 2 documents: write \./NDA\.txt or old/NDA\.txt$"):
        locate(index, ["NDA.txt"], "years")
    assert [index.label(document) for document in index.documents()] == ["./NDA.txt", "old/NDA.txt"]
    for name, id in {"./NDA.txt": "d1", ".\\nda": "d1", "old/NDA.txt": "d2", "./old/NDA.txt": "d2"}.items():
        assert [document.id for document in index.find_documents(name)] == [id]
    assert {hit.document for hit in index.keyword_search("years")} == {"NDA.txt"}
