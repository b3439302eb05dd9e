import pytest
from support.command import outrider_json
from support.leases import write_leases

from outrider import OutriderError
from outrider.corpus import build_index
from outrider.corpus.questions import read_questions
from outrider.search.questions import locate_evidence

ROWS = """question,answer,document,evidence
Whose law applies to the Brambleworth Cider lease?,Portugal,,
Whose law applies to the Quillon Ferries lease?,Portugal,,
How much is the deposit?,2000,studio.txt,
May Quillon Ferries keep a parrot?,no,,
What pets are barred?,"No dog, cat or parrot may be kept without permission from the landlord.",orchard.txt,
Whose courts hear it?,Norway,harbour.txt,laws of Norway
"""


@pytest.fixture
def folder(tmp_path):
    build_index([write_leases(tmp_path / "leases")], tmp_path / "index", semantic=False)
    (tmp_path / "mine.csv").write_text(ROWS)
    return tmp_path


def test_evidence_is_proposed_only_where_the_right_document_states_the_answer(folder):
    out = folder / "located.xlsx"
    report = outrider_json("questions", folder / "index", "--locate", folder / "mine.csv", "--out", out)
    assert (report["proposed"], report["unchanged"]) == (3, 1)
    assert [source.rpartition(", ")[2] for source in report["not_found"]] == ["row 3", "row 5"]
    law, wrong, deposit, _, pets, given = read_questions(out)
    assert law.documents == ("orchard.txt",)
    assert "laws of Portugal" in law.evidence[0]
    assert wrong.documents == wrong.evidence == ()
    assert "two thousand crowns" in deposit.evidence[0]
    assert "parrot" in pets.evidence[0]
    assert given.evidence == ("laws of Norway",)


def test_a_quote_finds_its_document(tmp_path):
    (documents := tmp_path / "documents").mkdir()
    for name, rent in {"Alder": 900, "Birch": 700}.items():
        (documents / f"{name}.txt").write_text(f"{name} Lease\n\nOhio law governs. The rent is ${rent}.")
    (documents / "copy.txt").write_text((documents / "Alder.txt").read_text())
    build_index([documents], tmp_path / "index", semantic=False)
    (tmp_path / "mine.txt").write_text(
        "Question\tAnswer\tEvidence\nwhere is the rent set?\t\tthe rent is $900\n"
        "Which law governs the Birch Lease?\tOhio\tOhio law governs\n"
        "which law governs?\tOhio\tOhio law governs\nwho pays?\tAl\tThe rent is on Al\n"
    )
    report = locate_evidence(tmp_path / "index", tmp_path / "mine.txt", tmp_path / "located")
    located = read_questions(report.out, loose_quotes=True)
    assert [q.documents for q in located] == [("Alder.txt",), ("Birch.txt",), (), ()]
    assert (located[0].kind, located[0].evidence) == ("passage", ("the rent is $900",))
    assert (report.proposed, report.unchanged, len(report.not_found)) == (2, 0, 2)


def test_a_folder_gets_a_file_of_the_same_name_and_nothing_is_overwritten(folder):
    report = locate_evidence(folder / "index", folder / "mine.csv", folder / "located")
    assert report.out.read_text(encoding="utf-8-sig").split("\n")[0].endswith(",proposed")
    with pytest.raises(OutriderError, match="exists"):
        locate_evidence(folder / "index", folder / "mine.csv", folder)
