"""Question files: what they accept, what they refuse, and how one is split."""

import json
from datetime import date
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.corpus.questions import (
    Question,
    fingerprint_questions,
    read_questions,
    read_splits,
    split_by_document,
    write_splits,
)
from outrider.corpus.questions.rows import parse_row
from outrider.corpus.values import FINDERS, find_amounts, find_dates, find_durations


def save(path, *rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def about(*documents, id):
    return Question(str(id), f"Question {id}?", "passage", documents=documents)


def test_a_file_as_people_save_it(tmp_path):
    first = {" Question ": "Renews?", "ANSWER": True, "Kind": "Yes/No", "Document": "a.txt", "notes": {}}
    second = {"question": "Fee?", "answer": 1250.0, "id": 7, "documents": ["a", "b"], "evidence": "x\u2028y"}
    text = f"\r\n{json.dumps(first)}\r\n  \r\n{json.dumps(second, ensure_ascii=False)}"
    (path := tmp_path / "q.jsonl").write_bytes(text.encode("utf-8-sig"))
    renews, fee = read_questions(path)
    assert (renews.kind, renews.answer, renews.documents) == ("yesno", "yes", ("a.txt",))
    assert fee == Question("7", "Fee?", "number", "1250", ("a", "b"), ("x\u2028y",))
    assert fee.source == f"{path}, row 4"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ("New York", "text"),
        ("March 2019", "text"),
        ("Room 12", "text"),
        ("02134", "text"),
        ("Fenvane Media, Inc. and Dunreach Foods Ltd.", "text"),
        ("2019-03-04", "date"),
        ("4th day of March, 2019", "date"),
        ("13/04/2019", "date"),
        ("thirty (30) days", "duration"),
        ("$1,200.50", "number"),
        (0, "number"),
        ("No.", "yesno"),
        (False, "yesno"),
        ("Yes, with consent", "yesno"),
        ("No (see clause 4)", "yesno"),
        ("Yes, if the landlord agrees and the tenant pays the costs", "judged"),
        ("No. 5", "text"),
        ("No-fault cover", "text"),
        ("No later than May", "text"),
        ("N/A", "absent"),
        ("Not specified in the contract.", "absent"),
        ("I don’t know", "absent"),
        ("None", "text"),
        ("2019-03-04T09:30:00Z", "date"),
        ("March 4, 2019 at 9:30 AM", "date"),
        ("The buyer pays for all shipping.", "judged"),
        ("", "passage"),
        (None, "passage"),
        (float("nan"), "passage"),
    ],
)
def test_the_kind_is_inferred_from_the_answer(answer, kind):
    assert parse_row({"question": "?", "answer": answer, "document": "a"}, "here").kind == kind


def test_a_row_with_no_answer_and_no_document_is_absent():
    assert parse_row({"question": "?", "answer": ""}, "here").kind == "absent"


@pytest.mark.parametrize("answer", ["N/A", "Yes, with consent", "2019-03-04 09:30"])
def test_a_stated_kind_keeps_the_answer_as_written(answer):
    question = parse_row({"question": "?", "answer": answer, "kind": "text"}, "here")
    assert (question.kind, question.answer) == ("text", answer)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"question": "a', "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[]", "not a JSON object"),
        ({"answer": "x"}, "no 'question'"),
        ({"question": "?", "Question": "!"}, "given twice"),
        ({"question": "?", "anwser": "x"}, "no 'answer'"),
        ({"question": "?", "answer": {"x": "y"}}, "'answer' must be text"),
        ({"question": "?", "answer": "x", "id": "first"}, "duplicate id 'first'.*row 1"),
        ({"question": "?", "answer": "x", "kind": "txet"}, "did you mean 'text'"),
        ({"question": "?", "kind": "text"}, "needs an 'answer'"),
        ({"question": "?", "kind": "passage"}, "needs a 'document'"),
        ({"question": "?", "answer": "x", "evidence": "x"}, "no 'document'"),
        ({"question": "?", "answer": "2019-02-30", "kind": "date"}, "not one date"),
        ({"question": "?", "answer": "30 or 60 days", "kind": "duration"}, "not one duration"),
        ({"question": "?", "answer": "1,5", "kind": "number"}, "not one number"),
        ({"question": "?", "answer": "maybe", "kind": "yesno"}, "not one yesno"),
        ({"question": "?", "answer": "03/04/2019"}, "ambiguous: write 2019-03-04 or 2019-04-03"),
    ],
)
def test_a_bad_row_is_named_on_one_line(tmp_path, row, cause):
    path = save(tmp_path / "q.jsonl", {"id": "first", "question": "?", "answer": "x"}, "", row)
    with pytest.raises(OutriderError, match=rf"q\.jsonl, row 3: .*{cause}") as raised:
        read_questions(path)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), (b"\n", "no questions"), (b"\x81\x8d", "not UTF-8")]
)
def test_an_unusable_file_is_named(tmp_path, content, cause):
    path = tmp_path / "q.jsonl"
    if content:
        path.write_bytes(content)
    with pytest.raises(OutriderError, match=cause):
        read_questions(path)


def test_missing_ids_are_unique_and_survive_edits_to_other_rows(tmp_path):
    a, b = {"question": "A?", "answer": "x"}, {"question": "B?", "answer": "x"}
    ids = [question.id for question in read_questions(save(tmp_path / "1.jsonl", a, b, b))]
    assert len(set(ids)) == 3
    assert read_questions(save(tmp_path / "2.jsonl", b))[0].id == ids[1]


def test_a_folder_needs_splits_and_ids_are_unique_across_them(tmp_path):
    with pytest.raises(OutriderError, match=r"no train\.jsonl"):
        read_splits(tmp_path)
    for split in ("train", "test"):
        save(tmp_path / f"{split}.jsonl", {"id": 1, "question": split, "answer": "x"})
    with pytest.raises(OutriderError, match=r"test\.jsonl, row 1: duplicate id"):
        read_splits(tmp_path)


def test_splits_are_saved_once_and_an_interrupted_save_is_finished(tmp_path):
    splits = split_by_document([about(f"é{n}.txt", id=n) for n in range(10)])
    write_splits(tmp_path, splits)
    (tmp_path / "dev.jsonl").unlink()
    with pytest.raises(OutriderError, match="holds other questions"):
        write_splits(tmp_path, splits | {"test": splits["test"][1:]})
    assert not (tmp_path / "dev.jsonl").exists()
    write_splits(tmp_path, splits)
    assert fingerprint_questions(read_splits(tmp_path)) == fingerprint_questions(splits)


@pytest.mark.parametrize(("count", "sizes"), [(3, [1, 1, 1]), (10, [7, 1, 2]), (200, [140, 20, 40])])
def test_split_sizes(count, sizes):
    splits = split_by_document([about(f"{n}.txt", id=n) for n in range(count)])
    assert [len(questions) for questions in splits.values()] == sizes


def test_linked_documents_count_as_one():
    with pytest.raises(OutriderError, match="at least 3 separate documents, and these cover 2"):
        split_by_document([about("a", "b", id=1), about("b", "c", id=2), about("d", id=3)])


@given(st.lists(st.sets(st.sampled_from("abcdefghijklmnop"), max_size=2), max_size=40), st.randoms())
def test_no_document_is_in_two_splits_whatever_the_order(documents, random):
    questions = [about(*names, id=n) for n, names in enumerate([*documents, "x", "y", "z"])]
    splits = split_by_document(questions)
    names = [{name for question in split for name in question.documents} for split in splits.values()]
    assert sum(map(len, names)) == len(set().union(*names))
    assert all(splits.values()) and sum(map(len, splits.values())) == len(questions)
    random.shuffle(questions)
    assert list(map(set, split_by_document(questions).values())) == list(map(set, splits.values()))


CELLS = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=3
)
FIELDS = ("answer", "document", "evidence", "id", "topic")


@given(st.fixed_dictionaries({"question": st.text(min_size=1)}, optional=dict.fromkeys(FIELDS, CELLS)))
def test_any_row_is_refused_or_reads_back_the_same(row):
    try:
        question = parse_row(row, "here")
    except OutriderError:
        return
    assert parse_row(json.loads(json.dumps(question.row())), "there") == question


@given(
    st.dates(date(1000, 1, 1)),
    st.sampled_from(["%Y-%m-%d", "%B %d, %Y", "%d %b %Y", "%dth day of %B, %Y", "%b. %d %Y", "%d-%b-%Y"]),
)
def test_dates_are_found_in_any_spelling(day, spelling):
    assert [found.value for found in find_dates(f"signed {day.strftime(spelling)}, by")] == [{day}]


@given(st.decimals(-(10**12), 10**12, places=2), st.sampled_from(["{:f}", "{:,f}", "${:,f}", "{:f}%"]))
def test_numbers_are_found_exactly(number, spelling):
    assert [found.value.number for found in find_amounts(f"is {spelling.format(number)}.")] == [
        Fraction(number)
    ]


@given(st.integers(0, 500))
def test_twelve_months_are_a_year(years):
    assert find_durations(f"{12 * years} months")[0].value == find_durations(f"{years}-year")[0].value


PIECES = "one twenty hundred million and a half ( ) 1 30 2019 , . / - $ % May first th day of years é İ ٣ ſ"


@given(st.lists(st.sampled_from([*PIECES.split(), *" " * 20])).map("".join))
def test_finders_take_any_text(text):
    for find in FINDERS.values():
        assert all(0 <= found.start < found.end <= len(text) for found in find(text))
