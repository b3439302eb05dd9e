"""No decision on a question is lost, or made on what its page did not show."""

import html
import json
import re
import shutil
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from outrider import OutriderError
from outrider.core.digest import digest
from outrider.corpus import Index
from outrider.corpus.questions import read_questions, read_splits, write_rows, write_splits
from outrider.viewer.search.review import REVIEW, Review
from outrider.viewer.search.review_pages import changed_cells, texts_of
from outrider.viewer.search.sources import Sources

FIRST = "/questions/mine-jsonl/1"


@pytest.fixture
def mine(made, tmp_path):
    return shutil.copy(made / "asked.jsonl", tmp_path / "mine.jsonl")


@pytest.fixture
def review(made):
    with Index(made / "index") as index:
        yield lambda path: Review(path, Sources(index))


def form(page):
    """Return what a browser would send from a question's page."""
    hidden = {
        name: html.unescape(value) for name, value in re.findall(r'hidden" name="(\w+)" value="(.*)"', page)
    }
    return hidden | json.loads(hidden["shown"])


def kept(folder, name="mine"):
    return read_questions(folder / f"{name}-reviewed/questions.jsonl")


def test_a_second_viewer_decides_nothing_that_it_has_not_shown(made, mine, viewing, tmp_path):
    given = {"indexes": [made / "index"], "questions": [mine]}
    with viewing(**given) as first, viewing(**given) as second:
        stale = form(second.get(FIRST).text)
        mend = form(first.get(FIRST).text) | {"verdict": "mended", "question": "Whose law?"}
        assert [first.post(FIRST, data=mend).status_code for _ in "ab"] == [303, 303]
        page = second.post(FIRST, data=stale | {"verdict": "accepted", "topic": ""}).text
        assert "was mended after your page was shown" in page and 'name="topic" value=""' in page
        assert (kept(tmp_path)[0].question, kept(tmp_path)[0].topic) == ("Whose law?", "law")
        second.post(FIRST, data=form(page) | {"verdict": "accepted", "topic": ""})
        first.post(FIRST, data={"verdict": "accepted"})
        assert (kept(tmp_path)[0].question, kept(tmp_path)[0].topic) == ("Whose law?", None)


def test_a_decision_follows_its_question_when_the_file_is_edited(made, mine, viewing, tmp_path):
    with viewing(indexes=[made / "index"], questions=[mine]) as http:
        one, two = (form(http.get(f"/questions/mine-jsonl/{number}").text) for number in (1, 2))
        mine.write_text("\n".join(mine.read_text().splitlines()[:0:-1]))
        reply = http.post(FIRST, data=one | {"verdict": "mended", "question": "A long new wording?"})
        assert reply.status_code == 409 and "A long new wording?" in reply.text
        mine.write_text("\n".join(mine.read_text().splitlines()[::-1]) + "\n")
        http.post("/questions/mine-jsonl/2", data=two | {"verdict": "dropped"})
        assert [question.id for question in kept(tmp_path)] == ["q3"]


def test_going_up_from_a_question_keeps_the_filter_and_the_page(made, viewing, tmp_path):
    write_rows(tmp_path / "mine.jsonl", [{"question": f"Number {n}?", "answer": "x"} for n in range(60)])
    with viewing(indexes=[made / "index"], questions=[tmp_path / "mine.jsonl"]) as http:
        page = http.get("/questions/mine-jsonl/55?verdict=open").text
    assert 'data-key="u" href="/questions/mine-jsonl?verdict=open&amp;page=2#row-55"' in page


def test_namesakes_get_a_folder_each_and_keep_it(mine, review, tmp_path):
    write_rows(tmp_path / "mine.csv", [{"id": "c1", "question": "Who?", "answer": "Marlowe"}])
    lines, sheet = review(mine), review(tmp_path / "mine.csv")
    lines.decide(lines.items[0], "dropped", {})
    sheet.decide(sheet.items[0], "accepted", {})
    assert [[each.id for each in kept(tmp_path, name)] for name in ("mine", "mine.csv")] == [
        ["q2", "q3"],
        ["c1"],
    ]
    shutil.rmtree(lines.out)
    assert review(tmp_path / "mine.csv").counts() == {"accepted": 1}


def test_a_review_from_the_first_release_goes_on(mine, review, tmp_path):
    row = json.loads(mine.read_text().splitlines()[0])
    write_rows(mine, [row := row | {"answer": "Ask the courts of Norway"}])
    key = digest(row | {"kind": "text", "evidence": [row["evidence"]]})
    REVIEW.write(tmp_path / "mine-reviewed", {"decisions": {key: {"verdict": "dropped"}}})
    write_rows(tmp_path / "mine.csv", [{"question": "Who?", "answer": "Marlowe"}])
    assert review(mine).counts() == {"dropped": 1}
    assert review(tmp_path / "mine.csv").out.name == "mine.csv-reviewed"


def test_a_reviewed_file_that_was_edited_is_not_written_over(mine, review):
    going = review(mine)
    going.decide(going.items[0], "accepted", {})
    result = going.out / "questions.jsonl"
    result.write_text(edited := result.read_text().replace("Which law", "What law"))
    with pytest.raises(OutriderError, match="has been edited"):
        going.decide(going.items[1], "dropped", {})
    assert (result.read_text(), going.counts()) == (edited, {"accepted": 1, "open": 2})
    result.unlink()
    going.decide(going.items[1], "dropped", {})
    assert [question.id for question in read_questions(result)] == ["q1", "q3"]


def test_an_answer_typed_for_a_question_that_has_none_needs_a_kind(review, tmp_path):
    write_rows(tmp_path / "mine.jsonl", [{"question": "How long is the lease?", "kind": "absent"}])
    going = review(tmp_path / "mine.jsonl")
    with pytest.raises(OutriderError, match="the kind 'absent' has no answer, so '30 days' would never be"):
        going.decide(going.items[0], "mended", {"answer": ["30 days"]})
    going.decide(going.items[0], "mended", {"answer": ["30 days"], "kind": ""})
    assert (kept(tmp_path)[0].kind, kept(tmp_path)[0].answer) == ("duration", "30 days")
    going.decide(going.items[0], "mended", {"kind": "text"})
    with pytest.raises(OutriderError, match="says that there is no answer"):
        going.decide(going.items[0], "mended", {"answer": ["Not in the manual"]})


def test_a_mend_changes_only_what_was_typed(review, tmp_path):
    row = {"question": "Whose law?", "answer": ["Norway", "Norge"], "document": "harbour.txt"}
    write_rows(tmp_path / "mine.jsonl", [row | {"evidence": "laws of\nNorway", "owner": "Ada"}])
    going = review(tmp_path / "mine.jsonl")
    before = going.items[0].original.row()
    typed = texts_of(before) | {"evidence": "laws of Norway\r\nheard in its courts"}
    going.decide(going.items[0], "accepted", changed_cells(typed, texts_of(before), before))
    stored = json.loads((going.out / "questions.jsonl").read_text())
    assert (stored["answer"], stored["owner"]) == (["Norway", "Norge"], "Ada")
    assert stored["evidence"] == ["laws of\nNorway", "heard in its courts"]


def test_another_systems_sheet_keeps_its_columns_and_its_review_reads_back(review, tmp_path):
    book = Workbook()
    book.active.append(["question", "answer", "contexts", "ground_truth", "checked on"])
    for wording in "Whose law?", "Which courts?":
        book.active.append([wording, "Peru", "[]", "Norway", datetime(2024, 3, 1)])
    book.save(tmp_path / "mine.xlsx")
    going = review(tmp_path / "mine.xlsx")
    going.decide(going.items[0], "mended", {"answer": ["Iceland"]})
    going.decide(going.items[1], "mended", {"answer": [], "kind": "absent"})
    again = [item.original for item in review(going.out).items]
    assert [(each.kind, each.answer) for each in again] == [("text", "Iceland"), ("absent", "")]
    assert {"Peru", "2024-03-01"} <= set(again[0].own_cells.values())


@given(st.text("a \n\r\u2028", max_size=8), st.lists(st.text("a \n\r\u2028", max_size=6), max_size=3))
def test_a_form_that_is_sent_as_it_was_shown_changes_nothing(question, quotes):
    row = {"question": question, "evidence": quotes}
    sent = {name: re.sub(r"\r\n?|\n", "\r\n", text) for name, text in texts_of(row).items()}
    assert changed_cells(sent, texts_of(row), row) == {}


def test_a_review_of_splits_survives_a_restart_and_never_overwrites_anothers_files(made, tmp_path):
    first, second, third = read_questions(made / "asked.jsonl")
    write_splits(tmp_path / "set", {"train": [first, second], "test": [third]})
    with Index(made / "index") as index:
        review = Review(tmp_path / "set", Sources(index))
        review.decide(review.items[2], "dropped", {})
        assert read_splits(review.out) == {"train": [first, second]}
        review = Review(tmp_path / "set", Sources(index))
        assert (review.counts(), review.next_open(2)) == ({"open": 2, "dropped": 1}, 1)
        review.decide(review.items[2], "open", {})
        assert read_splits(review.out) == read_splits(tmp_path / "set")
        with pytest.raises(OutriderError, match="is not one date"):
            review.decide(review.items[0], "mended", {"question": "When?", "answer": "soon", "kind": "date"})
        (review.out / "review.json").unlink()
        with pytest.raises(OutriderError, match="is not empty"):
            review.decide(review.items[0], "accepted", {})


@pytest.mark.parametrize("way_back", ["open", "accepted"])
def test_a_mended_question_comes_back_from_a_drop_as_it_was_mended(made, tmp_path, way_back):
    asked = tmp_path / "asked.jsonl"
    shutil.copy(made / "asked.jsonl", asked)
    with Index(made / "index") as index:
        review = Review(asked, Sources(index))
        item, kept = review.items[0], review.out / "questions.jsonl"
        review.decide(item, "mended", item.original.row() | {"question": "Whose law?"})
        review.decide(item, "dropped", {})
        assert [question.id for question in read_questions(kept)] == ["q2", "q3"]
        review = Review(asked, Sources(index))
        review.decide(item, way_back, {})
        assert (review.verdict(item), read_questions(kept)[0].question) == ("mended", "Whose law?")
        review.decide(item, "open", {})
        assert read_questions(kept)[0] == item.original
