from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.corpus.indexing.splitter import LONGEST_PASSAGE, split
from outrider.corpus.readers.content import Block

BODY = "The keeper shall trim the lamp at dusk and record the weather in the station's log every night."


def sections(text):
    return [piece.section for piece in split([Block(text)])]


@pytest.mark.parametrize("gap", ["\n\n", "\r\n\r\n", "\n", "     ", " "])
def test_clauses_are_found_however_they_are_spaced(gap):
    lines = ["1. Duties", f"1.1 Lamp. {BODY}", f"1.2 Horn. {BODY}", f"2. Pay. {BODY}"]
    pieces = split([Block(gap.join(lines))])
    assert [(piece.place, piece.section) for piece in pieces] == [
        ((1, 1), "1. Duties > 1.1 Lamp"),
        ((1, 2), "1. Duties > 1.2 Horn"),
        ((2,), "2. Pay"),
    ]
    assert pieces[0].text == f"1. Duties 1.1 Lamp. {BODY}"


@pytest.mark.parametrize(
    "reference",
    [
        "For the rest see Section 1.2 Horn.",
        "This is subject to Section 1.2. The horn comes first.",
        "This is subject to Sections 1.1 and 1.2. The horn comes first.",
        "This is subject to Section\n1.2. The horn comes first.",
        "NOTHING UNDER SECTION 1.2 LIMITS THIS.",
        "The oil costs at most 1.2 Million crowns.",
        "It is late. Section 1.2 applies to it.",
        "The form is in Schedule 2. The keeper signs it.",
    ],
)
def test_a_reference_opens_no_clause(reference):
    pieces = split([Block(f"1.1 Lamp. {BODY} {reference} {BODY} 1.2 Horn. {BODY}")])
    assert [piece.section for piece in pieces] == ["1.1 Lamp", "1.2 Horn"]
    assert pieces[1].text == f"1.2 Horn. {BODY}"


def test_articles_hold_their_sections():
    text = f"ARTICLE I\n\nDUTIES\n\nSection 1.01 Lamp. {BODY} Section 1.02 Horn. {BODY} ARTICLE II PAY {BODY}"
    assert sections(text) == [
        "ARTICLE I DUTIES > Section 1.01 Lamp",
        "ARTICLE I DUTIES > Section 1.02 Horn",
        "ARTICLE II PAY",
    ]


def test_a_list_inside_a_clause_is_not_the_next_clause():
    text = f"7. Stores. {BODY} They are: 1. Oil. {BODY} 2. Wicks. {BODY} 8. Pay. {BODY}"
    assert sections(text) == ["7. Stores", "8. Pay"]


def test_a_contents_page_is_one_passage():
    names = ["Lamp", "Horn", "Boat", "Stores", "Visitors", "Weather", "Wrecks", "Holidays", "Uniform", "Pay"]
    contents = [f"{number}. {name} Rules" for number, name in enumerate(names, start=1)]
    pieces = split([Block("\n\n".join([*contents, *(f"{line}. {BODY}" for line in contents)]))])
    assert pieces[0].text == " ".join(contents)
    assert [piece.section for piece in pieces[1:]] == contents


def test_capitals_head_a_section_unless_they_head_every_page():
    text = (
        f"DUTIES\n\n{BODY}\n\nDRAFT COPY\n\n{BODY}\n\nDRAFT COPY\n\nWAGES\n\n{BODY}\n\nDRAFT COPY\n\n{BODY}"
    )
    assert sections(text) == ["DUTIES", "WAGES"]


def test_marked_headings_nest_and_stay_with_their_text():
    blocks = [
        Block("Manual", 1),
        Block("Lamp", 2),
        Block(BODY, page=1),
        Block("Horn", 2, page=2),
        Block(BODY),
    ]
    pieces = split(blocks)
    assert [(piece.place, piece.section, piece.text) for piece in pieces] == [
        ((1,), "Manual > Lamp", f"Manual Lamp {BODY}"),
        ((2,), "Manual > Horn", f"Horn {BODY}"),
    ]
    assert pieces[1].page == 2


def test_long_text_is_cut_evenly_at_sentences():
    pieces = split([Block(" ".join([BODY] * 40))])
    assert all(350 <= len(piece.text) <= 900 for piece in pieces)
    assert all(piece.text.startswith("The keeper") for piece in pieces)


def test_a_lettered_caption_is_not_cut_from_its_text():
    text = " ".join(f"({letter}) Night Watch. {BODY} {BODY} {BODY}" for letter in "abcdefgh")
    assert all(piece.text.startswith("(") for piece in split([Block(text)]))


def test_text_without_spaces_is_still_bounded():
    pieces = split([Block("灯" * 5000)])
    assert "".join(piece.text for piece in pieces) == "灯" * 5000
    assert max(len(piece.text) for piece in pieces) <= LONGEST_PASSAGE


fragments = st.one_of(
    st.sampled_from(
        ["1.", "2.", "3.", "1.1", "1.2", "2.1", "1.1.1", "1.1.2", "ARTICLE II", "IV.", "Section", "(a)"]
    ),
    st.sampled_from(["Lamp.", "NIGHT WATCH", "and", "灯。灯", "x" * 300]),
    st.integers(1, 15).map(lambda count: " ".join([BODY] * count)),
    st.text(max_size=20),
)
gaps = st.sampled_from([" ", " ", "\n", "\n\n", "\t", "\xa0", "\r\n", "\x0c", "    "])
texts = st.lists(st.tuples(fragments, gaps).map("".join), max_size=30).map("".join)
documents = st.lists(st.builds(Block, texts, st.sampled_from([None, None, None, 1, 2, 3, 4])), max_size=8)


@given(documents)
def test_passages_are_bounded_and_give_back_the_whole_text(blocks):
    pieces = split(blocks)
    assert " ".join(piece.text for piece in pieces) == " ".join(" ".join(b.text for b in blocks).split())
    assert all(0 < len(piece.text) <= LONGEST_PASSAGE for piece in pieces)


@given(documents)
def test_places_form_a_shallow_tree_in_reading_order(blocks):
    def check(places):
        children = [(number, [p[1:] for p in group]) for number, group in groupby(places, lambda p: p[0])]
        assert [number for number, _ in children] == list(range(1, len(children) + 1))
        for _, below in children:
            if below != [()]:
                assert () not in below, "a passage is never a section too"
                check(below)

    places = [piece.place for piece in split(blocks)]
    assert all(1 <= len(place) <= 3 for place in places)
    check(places)
