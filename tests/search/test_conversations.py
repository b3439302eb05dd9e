"""Follow-ups, lists of documents and spreadsheets, with the stock pipeline's real models."""

import csv
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import load_workbook
from support.in_process import invoke
from support.leases import LEASES, lease, write_leases
from typer.testing import CliRunner

from outrider import Agent, OutriderError
from outrider.cli.main import app
from outrider.corpus import Index, build_index
from outrider.corpus.answering.conditions import read_condition, wants_a_list
from outrider.corpus.answering.follow_ups import FollowUps
from outrider.corpus.answering.kinds import Kinds
from outrider.corpus.answering.names import Names
from outrider.corpus.answering.places import other_forms

FIRST = "Which law governs the lease of Quillon Ferries?"
FORMULA = "=2+2.txt"
TRICKY = lease("Wren Maps, a company of Norway", "New Zealand") + (
    "\n4. Telescopes. The tenant may mount a telescope on the roof to watch comets.\n"
)
PAGES = {
    "kettle.md": "# Boiling\n\nThe kettle holds two litres. Descale it with vinegar once a month.\n",
    "bicycle.md": "# Riding\n\nThe bicycle has seven gears. Oil its chain after every wet ride.\n",
    "orchid.md": "# Plants\n\nWater the orchid weekly. It flowers in March, and dislikes draughts.\n",
}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = write_leases(tmp_path_factory.mktemp("leases") / "documents")
    (folder / FORMULA).write_text(TRICKY)
    build_index([folder], folder.parent / "index")
    return folder.parent / "index"


@pytest.fixture(scope="module")
def agent(index):
    with Agent(index) as agent:
        yield agent


def converse(agent, *questions):
    answers = []
    for question in questions:
        answers.append(agent.ask(question, history=answers))
    return answers[-1]


def cited(answer):
    return [citation.document for citation in answer.citations]


@pytest.mark.parametrize(
    ("questions", "document", "words"),
    [
        ([FIRST, "And how much is its deposit?"], "harbour.txt", "two thousand"),
        ([FIRST, "what about the Brambleworth lease?"], "orchard.txt", "Portugal"),
        ([FIRST, "And Zéphyr Pictures?", "Thanks!", "How much is the rent?"], "studio.txt", "nine hundred"),
        ([FIRST, "how do I boil an egg", "How much is its deposit?"], "harbour.txt", "two thousand"),
        ([FIRST, "How much is the rent?", "Same for Brambleworth Cider"], "orchard.txt", "nine hundred"),
        ([FIRST, "How much is the deposit of Brambleworth Cider?"], "orchard.txt", "two thousand"),
        ([FIRST, "Who may watch comets with a telescope?"], FORMULA, "tenant"),
        (["Who may watch comets with a telescope?", "Which law governs it?"], FORMULA, "New Zealand"),
        (
            ["Which leases are governed by Iceland law?", "How much is its rent?"],
            "studio.txt",
            "nine hundred",
        ),
    ],
)
def test_a_follow_up_keeps_what_it_leaves_out_and_nothing_else(agent, questions, document, words):
    answer = converse(agent, *questions)
    assert (cited(answer), answer.question) == ([document], questions[-1])
    assert words in answer.answer


@pytest.mark.parametrize(
    "later",
    [
        ["How do I boil an egg?"],
        ["What about the Thornwick lease?"],
        ["And the Thornwick lease?", "Its rent?"],
    ],
)
def test_the_old_document_does_not_answer_for_another_subject_or_a_missing_one(agent, later):
    assert converse(agent, FIRST, *later).abstained


def test_a_pronoun_keeps_to_its_document_even_if_only_another_has_the_subject(agent):
    assert FORMULA not in cited(converse(agent, FIRST, "Does it allow a telescope on the roof?"))


def test_a_chats_plain_messages_serve_as_history_even_if_they_cite_what_is_not_there(agent):
    history = [{"role": "user", "content": FIRST}, {"role": "assistant", "content": "Norway\n[d99:1] x"}]
    answer = agent.ask("And the lease of Brambleworth Cider?", history=history)
    assert answer.understood == "Which law governs the lease of Brambleworth Cider?"


def test_the_commands_lines_are_a_conversation_unless_they_are_separate(index):
    lines = f"{FIRST}\nwhat about the Brambleworth lease?\n"
    assert re.search(
        r"\(Which law governs the Brambleworth lease\?\)\n.*Portugal\n", invoke("ask", index, input=lines)
    )
    apart = json.loads(invoke("ask", index, "--separate", "--json", input=lines))
    assert [each["understood"] for each in apart] == lines.splitlines()


def test_a_question_that_fails_loses_no_earlier_answer(index):
    result = CliRunner().invoke(app, ["ask", str(index), "--json"], input=f"{FIRST}\n{'x' * 100_000}\n")
    assert result.exit_code and [each["question"] for each in json.loads(result.stdout)] == [FIRST]


def test_among_pages_on_their_own_subjects_only_a_pronoun_looks_back(tmp_path):
    for name, text in PAGES.items():
        (tmp_path / name).write_text(text)
    build_index([tmp_path / name for name in PAGES], tmp_path / "index", semantic=False)
    with Agent(tmp_path / "index") as agent:
        first = "How often do I water the orchid?"
        assert "March" in (answer := converse(agent, first, "When does it flower?")).answer
        assert "orchid" in answer.understood
        assert converse(agent, first, "How many gears are there?").understood == "How many gears are there?"


WORDS = st.sampled_from(
    ["Quillon", "Ferries", "lease", "Which", "leases", "it", "and", "?", ":", "é", "7", "\n"]
)


@pytest.fixture(scope="module")
def kinds(index):
    with Index(index) as opened:
        yield Kinds(opened)


@pytest.fixture(scope="module")
def follow_ups(kinds):
    return FollowUps(kinds.corpus.index, Names(kinds.corpus.index), kinds)


@given(st.lists(st.lists(WORDS, min_size=1, max_size=4).map(" ".join), min_size=1, max_size=3))
def test_any_conversation_gives_a_question_and_a_first_question_is_left_alone(follow_ups, questions):
    whole = follow_ups.make_whole(questions[-1], [(each, "[d1:1] x") for each in questions[:-1]])
    assert whole.text if questions[:-1] else whole.text == questions[0]


@pytest.mark.parametrize(
    ("questions", "documents"),
    [
        (["Which leases are governed by Norway law?"], ["harbour.txt"]),
        (["list all contracts governed by the laws of new zealand or Iceland"], [FORMULA, "studio.txt"]),
        (["Which leases allow a telescope on the roof?"], [FORMULA]),
        (["Which documents mention Brambleworth?"], ["orchard.txt"]),
        (["How many leases are governed by the laws of Peru?"], []),
        (["Are any leases governed by Norwegian law?"], ["harbour.txt"]),
        (["Which leases are governed by the laws of Zealand?"], []),
        (["Which leases forbid a telescope on the roof?"], []),
        ([FIRST, "Which leases are governed by Norway law?", "What about Portugal?"], ["orchard.txt"]),
    ],
)
def test_a_list_has_the_documents_whose_own_clause_says_so(agent, questions, documents):
    answer = converse(agent, *questions)
    count, *lines = answer.answer.splitlines()
    assert (sorted(cited(answer)), answer.is_list, answer.abstained) == (documents, True, not documents)
    assert count == f"Found in {len(documents)} of 4 documents."
    for line, citation in zip(lines, answer.citations, strict=True):
        assert line.removeprefix(f"[{citation.id}] {citation.document}: ") in citation.quote


def test_a_question_of_its_own_does_not_take_over_the_last_one(agent):
    question = "Who signed leases with Brambleworth?"
    assert converse(agent, "List leases under Norway law", question).understood == question


@pytest.mark.parametrize(
    ("question", "meeting", "failing"),
    [
        ("Which leases cap rent at $250,000?", ["It is $250,000.", "250,000.00"], ["$1,250,000", "$50,000"]),
        ("Which leases give 30 days?", ["thirty (30) days"], ["30,000 days", "1.30 days", "130 days"]),
        ("Which leases are dated 2020, 2021?", ["June 5,2020", "in 2021."], ["in 2022"]),
        ("Which leases are dated June 5, 2021?", ["June 5, 2021"], ["June 5, 2020", "in 2021"]),
        ("Which leases are under Virginia law?", ["LAWS OF VIRGINIA"], ["West Virginia"]),
        ("Which leases are under Portuguese or Iceland law?", ["Portugal", "Iceland"], ["Norway"]),
    ],
)
def test_a_value_is_matched_whole(kinds, question, meeting, failing):
    condition = read_condition(question, kinds)
    assert [t for t in meeting + failing if condition.has_values(t, kinds.corpus.words(t))] == meeting


@pytest.mark.parametrize(
    ("subject", "meeting", "failing"),
    [
        ("forbid subletting", ["Neither party may sublet.", "Subletting is prohibited."], ["It may sublet."]),
        ("allow subletting", ["It may sublet."], ["It must not sublet.", "It cannot sublet."]),
        ("renew automatically", ["It renews, unless rent is not paid."], ["It will not renew."]),
    ],
)
def test_a_sentence_that_says_the_opposite_does_not_count(kinds, subject, meeting, failing):
    condition = read_condition(f"Which leases {subject}?", kinds)
    assert [each for each in meeting + failing if not condition.is_denied_by(each)] == meeting


@pytest.mark.parametrize(
    "pair", ["japan japanese", "scotland scottish", "ireland irish", "germany german", "france french"]
)
def test_a_place_and_its_adjective_lead_to_each_other(pair):
    place, adjective = pair.split()
    assert adjective in other_forms(place) and place in other_forms(adjective)


@pytest.mark.parametrize("condition", ["have no deposit", "aren't under Norway law", "ended before 2010"])
def test_a_list_that_passages_cannot_show_is_refused(agent, condition):
    with pytest.raises(OutriderError, match="ask --each"):
        agent.ask(f"Which leases {condition}?")


@pytest.mark.parametrize(
    "question",
    [
        "Which animals are forbidden?",
        "What documents must the tenant hand back?",
        "Which agreements does it replace?",
        "Which contracts are annexed to the Quillon lease?",
        "What is the lease's rent?",
    ],
)
def test_a_question_about_things_in_a_document_is_no_list(kinds, question):
    assert not wants_a_list(question, kinds)


def test_a_list_can_be_asked_for_in_any_words(index):
    assert f"] {FORMULA}: 4. Telescopes. The tenant" in invoke(
        "ask", index, "telescope on the roof", "--list"
    )


@pytest.mark.parametrize("name", ["law.csv", "law.xlsx"])
def test_a_spreadsheet_has_each_documents_answer_as_text_and_overwrites_nothing(index, tmp_path, name):
    command = "ask", index, "Which country's laws govern?", "--each", "--out", tmp_path / name
    assert "each of 4 documents, and 4 have an answer" in invoke(*command)
    if name.endswith(".csv"):
        _, *rows = csv.reader((tmp_path / name).read_text("utf-8-sig").splitlines())
    else:
        _, *cells = load_workbook(tmp_path / name).active.rows
        assert not any(cell.data_type == "f" for row in cells for cell in row)
        rows = [[cell.value for cell in row] for row in cells]
    expected = {file: country for file, (_, country) in LEASES.items()}
    assert {row[0]: row[1] for row in rows} == expected | {
        "'" * name.endswith(".csv") + FORMULA: "New Zealand"
    }
    assert all(row[1] in row[4] for row in rows)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    with pytest.raises(OutriderError, match="exists"):
        invoke(*command)


def test_an_interrupted_spreadsheet_goes_on_but_not_for_another_question(agent, tmp_path):
    def stop(label, done, total):
        if done == 2:
            raise OutriderError("stopped")

    def first_count(question, out):
        counts = []
        answers = agent.ask_each(question, out=out, progress=lambda *report: counts.append(report[1]))
        assert [each.answer for each in answers] == [each.answer for each in agent.ask_each(question)]
        return counts[0]

    for name in "same.csv", "other.csv":
        with pytest.raises(OutriderError, match="stopped"):
            agent.ask_each("How much is the rent?", out=tmp_path / name, progress=stop)
        with (tmp_path / f"{name}.progress").open("a") as notes:
            notes.write('{"question": "cut sh')
    assert first_count("How much is the rent?", tmp_path / "same.csv") > 2
    assert first_count("How much is the deposit?", tmp_path / "other.csv") == 1
