"""What keyword search leaves out, how it orders versions of a document, and how it seeks values."""

import pytest

from outrider.corpus import Index, build_index
from outrider.corpus.retrieval.snippets import choose_snippet
from outrider.envs.search.results import parse_lines
from outrider.rollouts.loading import OpenEnvironment

FILLER = "The keeper sweeps the yard and oils the gate. " * 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trimming")
    documents = {
        "a": ["Alder Lease, Rider 1. See rule 2."],
        "b": ["Alder Lease, Rider 2. See rule 1."],
        "c": [
            "Birch Farm lets a field.",
            f"Storm warnings are posted. {FILLER} Nobody may damage a fence.",
            f"Storm damage is mended. {FILLER} Nobody may borrow a fence.",
            "The date of each visit is noted, and that date is final.",
            "Birch Farm may wait out a storm.",
            "Signed on 4 March 2019.",
        ],
    }
    for name, sections in documents.items():
        (folder / f"{name}.md").write_text("".join(f"## Part\n\n{text} {FILLER}\n\n" for text in sections))
    build_index(sorted(folder.glob("*.md")), folder / "index", semantic=False)
    return folder


def shown(folder, query, within=None, **options):
    with OpenEnvironment("search", {"index": folder / "index", **options}) as opened:
        return parse_lines(opened.prototype.keyword_search(query, within))


def test_names_alone_show_one_hit_for_each_likely_document(folder):
    assert list(shown(folder, "Birch Farm")) == ["d3:1"]
    assert "(c)" not in shown(folder, "Birch Farm")["d3:1"]
    assert len(shown(folder, "Birch Farm", trim_hits=False)) == 2
    assert len(shown(folder, "Birch Farm storm")) == 3


@pytest.mark.parametrize(("number", "names"), [(1, ["(a)", "(b)"]), (2, ["(b)", "(a)"])])
def test_versions_are_told_apart_by_the_order_of_words(folder, number, names):
    assert [text[:3] for text in shown(folder, f"Alder Lease Rider {number}").values()] == names


def test_hits_far_behind_the_best_are_left_out_within_a_document(folder):
    assert list(shown(folder, "storm mended", "d3")) == ["d3:3"]
    assert len(shown(folder, "storm mended", "d3", trim_hits=False)) == 3


def test_close_words_lift_a_passage_and_an_asked_value_does_so_only_for_stored_agents(folder):
    with Index(folder / "index") as index:
        assert index.keyword_search("storm damage", within="d3")[0].id == "d3:3"
    assert "d3:6" not in shown(folder, "date", "d3")
    assert "d3:6" in shown(folder, "date", "d3", tools_version=1)
    with Index(folder / "index", favour_values=True) as index:
        [hit] = index.keyword_search("date", within="d3", k=1, snippet_chars=40)
    assert hit.id == "d3:6" and "4 March 2019" in hit.snippet


def test_a_snippet_runs_on_to_an_asked_value_in_its_sentence_only():
    text = "It renews for one year unless either side objects in writing{}ten days before it would end."
    weights = {"renew": 9.0, "durat": 1.0}
    assert choose_snippet(text.format(" at least "), weights, 60, value_terms=weights).endswith("ten days")
    assert "ten days" not in choose_snippet(text.format(". Allow "), weights, 60, value_terms=weights)
    assert "ten days" not in choose_snippet(text.format(" at least "), {"renew": 9.0}, 60)
