"""Question files in CSV and Excel."""

import csv
from datetime import date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook

from outrider import OutriderError
from outrider.corpus.questions import Question, read_questions, read_splits, read_wordings, write_rows


def workbook(path, rows, style=None):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    if style:
        book.active["B2"].number_format = style
    book.save(path)
    return path


@pytest.mark.parametrize("mark", ",;\t")
def test_a_csv_file_as_people_save_it(tmp_path, mark):
    text = (
        "\ufeffOur questions, second draft\r\n\r\n Questions |ANSWER*|Document|Evidence|Notes\r\n"
        'Who, or what; pays?|Zoë|"a.md\r\nb.md"|"Zoë\r\npays"|\r\n||||\r\n'
        "Question|Answer|Document|Evidence|Notes\r\nWhen?|4 March 2019\r\n"
    )
    text = text.replace("Who, or what; pays?", '"Who, or what; pays?"').replace("|", mark)
    (tmp_path / "q.csv").write_bytes(text.encode())
    who, when = read_questions(tmp_path / "q.csv")
    assert (who.question, who.answer) == ("Who, or what; pays?", "Zoë")
    assert (who.documents, who.evidence) == (("a.md", "b.md"), ("Zoë\npays",))
    assert (when.kind, when.source) == ("date", f"{tmp_path / 'q.csv'}, row 7")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.csv", b"ask,answer\nWho?,Me", "no column headed 'question'"),
        ("q.csv", b"question,answer\nWho, me?,Yes", "row 2: it has more cells"),
        ("q.csv", b'question,answer\n"Who?,Me\nWhy?,So', "row 2: not CSV"),
        ("q.csv", b"question,answer,Answer\nWho?,Me,You", "row 1: 'answer' is given twice"),
        ("q.csv", b"question,Our view,Document\nWho?,Me,a.md", "'Our view' but no 'answer'"),
        ("q.csv", b"question,\nWho?,Me", "no header but no 'answer'"),
        ("q.jsonl", b'{"question": "Who?", "solution": "Me"}', "'solution' but no 'answer'"),
        ("q.csv", b"question\nWho?", "no row with an answer"),
        ("q.csv", b"question,answer,quote\nWho?,Me,I do", "row 2: .*no 'document'.*--locate"),
        ("q.csv", b"question,answer\nWhen?,03/04/2019", "row 2: the date '03/04/2019' is ambiguous"),
        ("q.csv", b"question,answer\nWhen?,43528", "row 2: .* may be a date"),
        ("q.csv", b"question;answer\nHow many?;1.234", "row 2: .* '1.234' is ambiguous"),
        ("q.csv", "question,answer\nWho?,Наташа".encode("cp1251"), "save it as UTF-8"),
        ("q.xlsx", b"question,answer", "as a workbook"),
        ("q.xls", b"", r"save it as \.xlsx"),
    ],
)
def test_a_bad_table_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OutriderError, match=f"{name}.*{cause}"):
        read_questions(tmp_path / name)


@pytest.mark.parametrize(
    ("value", "style", "answer", "kind"),
    [
        (datetime(2019, 3, 4), "dd/mm/yyyy", "2019-03-04", "date"),
        (date(2019, 3, 1), "mmm-yy", "March 2019", "text"),
        (0.075, "0.0%", "7.5%", "number"),
        (0.1 + 0.2, "General", "0.3", "number"),
        (2500, "[$€-407]#,##0", "€2,500", "number"),
        (2500, "[$-409]#,##0", "2,500", "number"),
        (0.08333333, "0.00%", "8.33%", "number"),
        (1234.5678, '"$"#,##0.00', "$1,234.57", "number"),
        (-2.665, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "-$2.67", "number"),
        (5000, "[$EUR] #,##0", "EUR 5,000", "number"),
        (2.5, "0.##", "2.5", "number"),
        (2500000, '0.0,,"M"', "2500000", "number"),
        (12345, "0.00E+00", "12345", "number"),
        (1.5, "# ?/?", "1.5", "number"),
        (12, "@", "12", "number"),
        (12, '0 "months"', "12 months", "duration"),
        (30, 'General\\ "days"', "30 days", "duration"),
        (datetime(2019, 3, 4, 9, 30), "yyyy-mm-dd h:mm", "2019-03-04", "date"),
        (datetime(2019, 3, 4, 9, 30), "dd/mm/yyyy", "2019-03-04", "date"),
        (2134, "00000", "02134", "text"),
        (True, "General", "yes", "yesno"),
    ],
)
def test_a_cell_reads_as_excel_shows_it(tmp_path, value, style, answer, kind):
    path = workbook(tmp_path / "q.xlsx", [["question", "answer"], ["What?", value]], style)
    assert [(q.answer, q.kind) for q in read_questions(path)] == [(answer, kind)]


@pytest.mark.parametrize(("value", "cause"), [("#N/A", "error #N/A"), ("=1+1", "no saved value")])
def test_a_cell_with_no_value_matters_only_if_it_is_used(tmp_path, value, cause):
    assert read_questions(
        workbook(tmp_path / "q.xlsx", [["question", "answer", "notes"], ["What?", "x", value]])
    )
    with pytest.raises(OutriderError, match=f"sheet 'Sheet', row 2: 'answer' .*{cause}"):
        read_questions(workbook(tmp_path / "q.xlsx", [["question", "answer"], ["What?", value]]))


def test_a_cover_sheet_a_title_and_merged_cells(tmp_path):
    book = Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Ours")
    for row in [["Questions"], [], [None, "Question", "Document"], [None, "Who?", "a.md"], [None, "Why?"]]:
        sheet.append(row)
    sheet.merge_cells("C4:C5")
    book.save(tmp_path / "test.xlsx")
    assert [q.documents for q in read_splits(tmp_path)["test"]] == [("a.md",), ("a.md",)]
    (tmp_path / "test.csv").write_text("question\nWho?")
    with pytest.raises(OutriderError, match="keep one"):
        read_splits(tmp_path)


@pytest.mark.parametrize(
    "header",
    [
        ["Question", "Ground truth", "File name", "Quote"],
        ["Query", "Expected response", "Document name", "Quotes"],
        ["question", "ground_truth", "filename", "Excerpt:"],
    ],
)
def test_common_headers_are_read(tmp_path, caplog, header):
    [read] = read_questions(
        workbook(tmp_path / "q.xlsx", [header, ["Law?", "Ohio", "a.md", "of Ohio"], header])
    )
    assert read == Question(read.id, "Law?", "text", "Ohio", ("a.md",), ("of Ohio",))
    assert not caplog.messages


def test_the_surest_header_wins_and_the_ignored_are_named_once(tmp_path, caplog):
    (path := tmp_path / "q.csv").write_text("Question,Response,Ground truth,Owner,Spare\nLaw?,Texas,Ohio,Al,")
    assert [read_questions(path)[0].answer for _ in range(2)] == ["Ohio", "Ohio"]
    [warning] = caplog.messages
    assert "ignoring 'Response', 'Owner'." in warning


def test_a_sheet_of_passages_may_have_notes(tmp_path):
    (path := tmp_path / "q.csv").write_text("#,Question,Document,Notes\n1,Where?,a.md,hard")
    assert [question.kind for question in read_questions(path)] == ["passage"]


def test_dividers_and_unanswered_rows_are_skipped_by_name(tmp_path, caplog):
    rows = "id,question,answer,kind\n,Section A: leases\n1,Fee?,0\n2,Cap?\n3,Pets?,,absent\n4,Term?,TBD"
    (path := tmp_path / "q.csv").write_text(rows)
    assert [(q.id, q.kind) for q in read_questions(path)] == [("1", "number"), ("3", "absent")]
    assert "(row 2; row 4; row 6)" in caplog.text


@pytest.mark.parametrize(
    "text", ["Question\tAnswer\r\nWho, then?\tMe\r\n", '{"question": "Who, then?", "answer": "Me"}']
)
def test_a_txt_file_is_tabbed_or_json_lines(tmp_path, text):
    (tmp_path / "q.txt").write_text(text)
    assert [(q.question, q.answer) for q in read_questions(tmp_path / "q.txt")] == [("Who, then?", "Me")]


texts = st.text("ab=+-@'\",;|[] é", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=40)
@given(
    st.sampled_from([".csv", ".tsv", ".txt", ".xlsx"]),
    texts,
    st.lists(texts, min_size=1, max_size=2, unique=True),
)
def test_written_rows_read_back_the_same_and_hold_no_formula(tmp_path_factory, suffix, text, many):
    question = Question("q", text, "passage", "", tuple(many), tuple(many), text, generated=True)
    path = tmp_path_factory.getbasetemp() / f"round-trip{suffix}"
    write_rows(path, [question.row()])
    assert read_questions(path) == [question]
    if suffix == ".xlsx":
        assert all(cell.data_type == "s" for row in load_workbook(path).active for cell in row)
    else:
        rows = csv.reader(
            path.read_text("utf-8-sig").splitlines(), delimiter="," if suffix == ".csv" else "\t"
        )
        assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row)


@given(st.text('question,;\t"\n\r[]1\0', max_size=40))
def test_any_csv_text_is_read_or_refused(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text(f"question,document\n{text}")
    try:
        assert all(question.question for question in read_questions(path))
    except OutriderError as error:
        assert "any.csv" in str(error)


def test_wordings_are_read_from_a_sheet_with_no_labels(tmp_path):
    (tmp_path / "ideas.csv").write_text("Question\nWho pays?\n\nWhen is it due?\n")
    assert [row.question for row in read_wordings(tmp_path / "ideas.csv")] == ["Who pays?", "When is it due?"]
