"""Sheets as other tools, Windows and people write them give their reference."""

import json

import pytest
from support.given_answers import evaluate_answers

from outrider import OutriderError
from outrider.corpus import build_index
from outrider.corpus.questions import read_questions, read_wordings, write_rows
from outrider.envs.search.given_answers import read_answers
from outrider.rollouts.loading import OpenEnvironment
from outrider.search.questions import locate_evidence

LAW = "Ohio law governs."
TOOLS = {
    "ragas": {"user_input": "Law?", "retrieved_contexts": [LAW], "response": "Texas", "reference": "Ohio"},
    "ragas 0.1": {"question": "Law?", "answer": "Texas", "contexts": [LAW], "ground_truth": "Ohio"},
    "ragas 0.0": {"question": "Law?", "answer": "Texas", "contexts": [LAW], "ground_truths": ["Ohio"]},
    "mixed": {"question": "Law?", "answer": "Texas", "contexts": [LAW], "reference": "Ohio"},
    "deepeval": {"input": "Law?", "actual_output": "Texas", "expected_output": "Ohio", "context": ["x"]},
    "deepeval's own": {"input": "Law?", "actualOutput": "Texas", "expectedOutput": "Ohio"},
    "short": {"question": "Law?", "answer": "Texas", "gt_answer": "Ohio"},
    "target": {"question": "Law?", "answer": "Texas", "target": "Ohio"},
    "scored": {"question": "Law?", "answer": "Texas", "reference": "Ohio", "context_recall": 1},
    "ours and theirs": {"Question": "Law?", "Answer": "Ohio", "Prediction": "Texas"},
    "theirs and ours": {"Question": "Law?", "Answer": "Texas", "Expected answer": "Ohio"},
}


def layouts(row):
    """As `DataFrame.to_csv` and each `orient` of `to_json` write one row."""
    yield "q.csv", f",{','.join(row)}\n0," + ",".join(f'"{cell}"' for cell in row.values())
    yield "q.jsonl", json.dumps(row)
    columns, split = {k: {"0": v} for k, v in row.items()}, {"columns": [*row], "data": [[*row.values()]]}
    for document in [row], columns, split, {"0": row}, {k: [v] for k, v in row.items()}:
        yield "q.json", json.dumps(document, indent=2)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sheets")
    filler = "The keeper sweeps the yard and oils the gate. " * 12
    (folder / "alder.md").write_text(
        f"# A\n\n{LAW} The Tenant: {filler}\n\n# B\n\nThe Tenant: pays. {filler}"
    )
    build_index([folder / "alder.md"], folder / "index", semantic=False)
    return folder / "index"


@pytest.mark.parametrize("tool", TOOLS)
def test_the_reference_and_the_systems_answer_are_never_mistaken(tmp_path, tool):
    for name, text in layouts(TOOLS[tool]):
        (path := tmp_path / name).write_text(text)
        [question], [given] = read_questions(path), read_answers(path)
        assert (question.question, question.answer, given.answer) == ("Law?", "Ohio", "Texas")
        assert given.quotes == ((LAW,) if tool.startswith(("ragas", "mixed")) else ())
        assert read_wordings(path)[0].question == "Law?"
        write_rows(copy := tmp_path / f"copy-{name}", [question.row() | question.own_cells])
        assert read_questions(copy) == [question]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"user_input": "Law?", "response": "Texas"}, "own answers and no reference"),
        ({"question": "Law?", "answer": "Texas", "contexts": [LAW]}, "own answers and no reference"),
        ({"input": "Law?", "actual_output": "Texas"}, "no 'answer'"),
        ({"input": "Law?", "actual_output": "Texas", "expected_output": ""}, "no row with an answer"),
        ({"question": "Law?", "answer": "Texas", "ground_truth": "nan"}, "no row with an answer"),
        ({"question": "Law?", "answer": "Texas", "reference": "Ohio"}, "either may hold"),
        ({"question": "Law?", "answer": ["Ohio", "N/A"]}, "says that there is none"),
    ],
)
def test_a_sheet_with_no_sure_reference_is_refused(tmp_path, row, cause):
    for name, text in layouts(row):
        (tmp_path / name).write_text(text)
        with pytest.raises(OutriderError, match=cause):
            read_questions(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_windows_encodings(tmp_path, encoding, end):
    (path := tmp_path / "q.txt").write_bytes(
        f"Question\tAnswer\tReference{end}Inn?\tHéron’s\t§4".encode(encoding)
    )
    assert read_questions(path)[0].answer == "Héron’s"


@pytest.mark.parametrize(
    ("question", "answer", "kind"),
    [
        ("Is there a fee?", "Not in the manual", "absent"),
        ("What is the fee?", "not covered", "absent"),
        ("What is the fee?", "The documents do not say.", "absent"),
        ("What is the fee?", "No information available", "absent"),
        ("Is flood damage covered?", "Not covered", "yesno"),
        ("May I sublet?", "N", "yesno"),
        ("Failover?", "Run pg_ctl promote or call pg_promote()", "judged"),
        ("Who pays?", "The tenant must pay", "judged"),
        ("Why?", "To save disk space", "judged"),
        ("Which film?", "Run Lola Run", "text"),
        ("Which book?", "Not Without Laughter", "text"),
    ],
)
def test_kinds(tmp_path, question, answer, kind):
    (path := tmp_path / "q.csv").write_text(f"question,answer\n{question},{answer}")
    assert read_questions(path)[0].kind == kind


@pytest.mark.parametrize(
    "text",
    [
        '''question,answer\nLaw?,"[""Ohio"", ""OH"", ""O'Hio""]"''',
        '''question,answers\nLaw?,"['Ohio' 'OH'\n ""O'Hio""]"''',
        "question,answer,Also accepted\nLaw?,Ohio,OH; O'Hio",
        "question,Answer,Answer 2,Answer 3\nLaw?,Ohio,OH,O'Hio",
    ],
)
def test_several_right_answers(tmp_path, text):
    (tmp_path / "q.csv").write_text(text)
    [question] = read_questions(tmp_path / "q.csv")
    assert (question.answer, question.other_answers) == ("Ohio", ("OH", "O'Hio"))
    write_rows(tmp_path / "copy.xlsx", [question.row()])
    assert read_questions(tmp_path / "copy.xlsx") == [question]


def test_a_ragas_test_set_has_no_system(tmp_path):
    for name, text in layouts({"question": "Law?", "contexts": [LAW], "ground_truth": "Ohio"}):
        (tmp_path / name).write_text(text)
        assert read_questions(tmp_path / name)[0].answer == "Ohio"


def test_the_folder_of_a_reviewed_file_stands_for_it(index, tmp_path):
    row = {"question": "Law?", "answer": ["Ohio", "OH"], "source_file": "C:\\docs\\alder.md"}
    write_rows(tmp_path / "questions.jsonl", [row])
    with OpenEnvironment("search", {"index": index, "questions": tmp_path}) as search:
        assert search.tasks("test")[0].hidden["other_answers"] == ["OH"]


def test_locating_keeps_the_whole_sheet_and_says_what_it_could_not_place(index, tmp_path):
    (tmp_path / "q.csv").write_text(
        "Question,Answer,Owner,Notes,Notes\nLeases\nLaw?,Ohio,Al,a,b\nWho signs?,Zed,Bo\nCap?,TBD,Cy\n"
    )
    report = locate_evidence(index, tmp_path / "q.csv", tmp_path / "out.csv")
    assert [*report.reasons.values()] == ["'Who signs?': no passage was seen to state 'Zed'"]
    _, divider, law, signs, cap = report.out.read_text().splitlines()
    assert ",Leases," in divider and law.endswith(",Al,a,b,yes") and ",Bo," in signs and ",TBD," in cap


def test_a_questions_own_quote_is_placed_and_an_abstention_needs_none(index, tmp_path):
    asked = {"question": "Who?", "answer": "yes", "document": "alder.md", "evidence": "The Tenant:"}
    absent = {"question": "Pets?", "kind": "absent", "document": "alder.md"}
    write_rows(tmp_path / "q.jsonl", [asked, absent])
    write_rows(tmp_path / "a.jsonl", [asked, {"question": "Pets?", "answer": "I don't know"}])
    options = {"index": index, "questions": tmp_path / "q.jsonl"}
    summary = evaluate_answers(tmp_path / "a.jsonl", options=options)
    assert (summary.success_rate, summary.notes, summary.parts) == (1, [], {})
    assert summary.metrics["evidence_cited"] == 1


def test_a_date_that_pandas_wrote_as_milliseconds_is_a_date(tmp_path):
    rows = [{"question": question, "answer": 1551657600000} for question in ("When?", "How many?")]
    write_rows(path := tmp_path / "q.jsonl", rows)
    assert [question.answer for question in read_questions(path)] == ["2019-03-04", "1551657600000"]


def test_a_failed_lookup_is_no_reference_and_a_finding_is_one(tmp_path):
    answers = ["#N/A", "No evidence of fraud was found.", "No evidence of that in the documents"]
    write_rows(path := tmp_path / "q.csv", [{"question": "Any fraud?", "answer": each} for each in answers])
    assert [question.kind for question in read_questions(path)] == ["judged", "absent"]
