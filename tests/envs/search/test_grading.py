"""Reading a final answer, and grading its words."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.corpus.questions import Question
from outrider.envs.search import parse_answer
from outrider.envs.search.grading import copy_answer, is_right


def graded(kind, reference, answer, question="Which law governs the new deal?", evidence=()):
    return is_right(Question("1", question, kind, reference, evidence=evidence), parse_answer(answer).text)


@pytest.mark.parametrize(
    ("written", "text", "citations"),
    [
        ("Answer: New York [d12:9:2]", "New York", ["d12:9:2"]),
        ("**Final answer:** New York [D12:9].", "New York.", ["d12:9"]),
        ("[2018] SGCA 3 [d1:2, d3][d1:2]\n[d4:1]", "[2018] SGCA 3", ["d1:2", "d3", "d4:1"]),
        ("see d1:2 [sic] [d]", "see d1:2 [sic] [d]", []),
        (None, "", []),
    ],
)
def test_an_answer_is_taken_apart(written, text, citations):
    answer = parse_answer(written)
    assert (answer.text, answer.citations, answer.abstained) == (text, citations, False)


@pytest.mark.parametrize(
    "text",
    [
        "I don't know",
        "Answer: I DON’T KNOW.",
        "i dont know",
        "Sorry, I really do not know [d1:2]",
        "I'm not sure, perhaps Texas [d1:2]",
        "I was unable to find it.",
        "I couldn't find that in the documents.",
        "The contract does not specify this.",
        "Unknown [d1:2]",
    ],
)
def test_abstentions(text):
    assert parse_answer(text).abstained


@pytest.mark.parametrize(
    "text", ["No", "No, it does not specify a cap.", "Losses, known or unknown [d1:2]", "I know: Texas", ""]
)
def test_answers_that_do_not_abstain(text):
    assert not parse_answer(text).abstained


@pytest.mark.parametrize(
    ("kind", "reference", "answers"),
    [
        ("text", "New York", ["new york.", "**New York**", "the State of New York", "New York law"]),
        ("text", "New York", ["It is governed by the laws of the State of New York", "New York [2018]"]),
        ("text", "State of Ohio", ["Ohio"]),
        ("text", "China", ["People’s Republic of China"]),
        ("text", "Fen & Dun, L.L.C.", ["Fen and Dun LLC"]),
        ("text", "Zürich", ["Zurich"]),
        ("text", "東京", ["東京。"]),
        ("text", "C++", ["c++."]),
        ("date", "2019-03-04", ["March 4, 2019", "4th day of March, 2019", "It was signed on 4 Mar. 2019."]),
        (
            "date",
            "2019-03-21",
            ["21/03/2019", "3/21/19", "twenty-first of March 2019", "21s t of March 2019"],
        ),
        ("duration", "30 days", ["thirty (30) days", "30-day", "not less than 30 calendar days' notice"]),
        ("duration", "30 days", ["30 days or more", "30 days, under Section 9.2", "30 (thirty) days"]),
        ("duration", "1 year", ["12 months", "a year", "one-year", "twelve months (1 year)"]),
        ("duration", "18 months", ["1 year and 6 months", "1.5 years", "one and a half years"]),
        ("duration", "180 days", ["one hundred and eighty (180) days"]),
        ("number", "$2,500,000", ["2.5 million dollars", "2500000", "USD 2,500,000.00"]),
        ("number", "5%", ["five percent (5%)", "5"]),
        ("number", "–5", ["-5", "minus five"]),
        ("yesno", "yes", ["Yes.", "true", "Yes, no consent is needed"]),
        ("yesno", "no", ["No, it may not."]),
    ],
)
def test_right_answers(kind, reference, answers):
    assert [answer for answer in answers if not graded(kind, reference, answer)] == []


@pytest.mark.parametrize(
    ("kind", "reference", "answers"),
    [
        ("text", "New York", ["New York or Texas", "New York, Texas", "not New York", "York", "State of"]),
        ("text", "Virginia", ["West Virginia", "State of West Virginia", "University of Virginia"]),
        ("text", "Mexico", ["new Mexico"]),
        ("text", "Republic of China", ["People's Republic of China"]),
        ("text", "B", ["A, B"]),
        ("date", "2019-03-04", ["April 3, 2019", "March 2019", "3 or 4 March 2019", "03/04/2019"]),
        ("date", "2019-03-04", ["2019-03-04, 2019-04-03", "not on March 4, 2019"]),
        ("duration", "30 days", ["30", "1 month", "30 business days", "30 or 60 days", "10-30 days"]),
        ("duration", "30 days", ["30 days, 60 days", "thirty (60) days", "130 days", "30 days or never"]),
        ("number", "$5", ["€5", "5%", "5 million", "5k", "0.5", ".5", "4-5", "not 5"]),
        ("yesno", "yes", ["No", "yes or no", "Yes/No", "yesterday", "maybe yes"]),
    ],
)
def test_wrong_answers(kind, reference, answers):
    assert [answer for answer in answers if graded(kind, reference, answer)] == []


@pytest.mark.parametrize("kind", ["text", "number"])
@pytest.mark.parametrize(
    ("one", "other"),
    [("3.5", "35"), ("35", "3.5"), ("-5", "5"), ("5", "-5"), ("1918", "1914, 1918 or 1939")],
)
def test_fault_24_numbers_are_not_over_normalised(kind, one, other):
    assert not graded(kind, one, other)


@pytest.mark.parametrize(("one", "other"), [("C++", "C#"), ("C++", "C"), ("The The", ""), ("?", "!")])
def test_fault_24_words_are_not_over_normalised(one, other):
    assert not graded("text", one, other) and not graded("text", other, one)
    assert graded("text", one, one)


def test_repeating_the_choices_of_a_question_is_wrong():
    question = "Is rent due monthly or yearly?"
    assert graded("text", "monthly", "Monthly", question)
    assert not graded("text", "monthly", "monthly, yearly", question)


def test_an_ambiguous_date_counts_as_the_document_spells_it():
    assert graded("date", "2019-03-04", "03/04/2019", evidence=("Dated 03/04/2019",))
    assert not graded("date", "2019-03-04", "04/03/2019", evidence=("Dated 03/04/2019",))


def test_an_answer_is_copied_as_the_text_spells_it():
    question = Question("1", "?", "duration", "1 year")
    assert copy_answer(question, "on 30 days' notice, for twelve (12) months") == "twelve (12) months"
    assert copy_answer(question, "for 11 years") is None


IDS = st.lists(st.integers(1, 999), min_size=1, max_size=4).map(lambda path: "d" + ":".join(map(str, path)))
REFERENCES = {"text": "Ohio", "date": "2019-03-04", "duration": "30 days", "number": "17.5", "yesno": "yes"}


@given(st.text(st.characters(exclude_characters="[]")), st.lists(IDS, unique=True))
def test_citations_are_read_in_order_after_any_text(text, ids):
    assert parse_answer(text + "".join(f" [{id}]" for id in ids)).citations == ids


@given(st.text())
def test_arbitrary_text_is_graded_wrong(text):
    assert not any(graded(kind, reference, f"x{text}") for kind, reference in REFERENCES.items())


@given(
    st.lists(st.integers(0, 999), min_size=2, unique=True), st.sampled_from([", ", " or ", " ", "/", "; "])
)
def test_no_list_of_values_is_right(values, separator):
    for kind, unit in [("number", ""), ("text", ""), ("duration", " days")]:
        guesses = [f"{value}{unit}" for value in values]
        assert not any(graded(kind, guess, separator.join(guesses)) for guess in guesses)


@pytest.mark.parametrize("piece", ["9", "1,", "[d1:", "[d1, ", "one ", "i ", "a.", "-", "(", "no "])
def test_a_runaway_reply_is_graded(piece):
    assert not any(graded(kind, reference, piece * 10_000) for kind, reference in REFERENCES.items())
