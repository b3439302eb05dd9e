"""Matching a question's names to documents."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.leases import lease, write_leases

from outrider.corpus import Index, build_index
from outrider.corpus.answering.names import Names
from outrider.corpus.language import sentence_spans

ORDINARY = {"landlord", "birch", "lease", "law", "rent", "blue", "harbor", "estates", "pictures", "pets"}
ORDINARY |= {"may", "raise", "what", "does", "own", "which", "our", "say", "about", "keep", "bought", "who"}
PAGES = {
    "kestrel.md": "# Kestrel Bay\n\nKestrel Bay is a film that was directed by Mara Quill.",
    "quill.md": "# Mara Quill\n\nMara Quill is a director who was born in Lima.",
    "rain.md": "# Rain (film)\n\nRain is a film about a flood.",
}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = write_leases(tmp_path_factory.mktemp("names") / "documents")
    for name, text in (PAGES | {"scan001.txt": lease("Blue Harbor Ltd.", "Malta")}).items():
        (folder / name).write_text(text)
    build_index([folder], folder.parent / "index", semantic=False)
    with Index(folder.parent / "index") as index:
        yield Names(index, ORDINARY.__contains__)


def named(naming):
    return [record.name for record in naming.documents]


@pytest.mark.parametrize("case", [str, str.lower, str.upper])
@pytest.mark.parametrize(
    ("question", "file", "query"),
    [
        ("Which law governs the Quillon Ferries lease?", "harbour.txt", "which law governs the document?"),
        ("Brambleworth rent", "orchard.txt", "document rent"),
        ("What does Zephyr pay?", "studio.txt", "what does document pay?"),
        ("In the lease of Blue Harbor Ltd., who pays?", "scan001.txt", "in the document, who pays?"),
        ("Are pets allowed under the Orchard lease?", "orchard.txt", "are pets allowed under the document?"),
    ],
)
def test_a_name_chooses_its_document_in_any_case_and_leaves_the_question(names, case, question, file, query):
    naming = names.find(case(question))
    assert (named(naming), naming.query.lower(), naming.missing) == ([file], query, "")


@pytest.mark.parametrize(
    "question",
    ["May the landlord raise the rent?", "may the landlord own lease", "What does Marlowe Estates own?", "?"],
)
def test_words_that_many_documents_share_choose_none(names, question):
    naming = names.find(question)
    assert (naming.documents, naming.query, naming.missing) == ((), question, "")


@pytest.mark.parametrize(
    ("question", "missing"),
    [
        ("Which law governs the Zorblax lease?", "Zorblax"),
        ("which law governs the zorblax lease", "zorblax"),
        ("rent in the birch lease?", "birch"),
        ("what does our agreement with zorblax say about pets", "zorblax"),
        ("Who signed for Harbor Blue Estates?", "Harbor Blue Estates"),
        ("What is the rent in the lease of Quillon and Zorblax Vandelay?", "Zorblax Vandelay"),
        ("May Quillon Ferries keep a parrot that it bought in Antwerp?", ""),
        ("which law goverms a lease", ""),
        ("which lease say subletting", ""),
    ],
)
def test_a_name_that_no_document_has_is_reported(names, question, missing):
    assert names.find(question).missing == missing


@pytest.mark.parametrize(
    ("question", "missing", "is_guess"),
    [
        ("Do I bake bread?", "bake", True),
        ("what does zorblax pay", "zorblax", True),
        ("What does Zorblax pay?", "Zorblax", False),
        ("rent in the zorblax lease?", "zorblax", False),
    ],
)
def test_only_capitals_or_its_place_show_that_an_unknown_word_is_a_name(names, question, missing, is_guess):
    naming = names.find(question)
    assert (naming.missing, naming.is_guess) == (missing, is_guess)


@pytest.mark.parametrize(
    ("question", "file", "missing"),
    [
        ("which law governs the blue harbor supply agreement", None, "blue"),
        ("what does our agreement with first bank say about notice", None, "first bank"),
        ("can we audit first bank ltd", None, "bank ltd"),
        ("when did we sign with zorblax therapeutics", None, "zorblax"),
        ("can we audit vexmoor therapeutics", "0.txt", ""),
        ("the latest vexmoor agreement, notice pls", "0.txt", ""),
        ("can we cancel the supply agreement", None, ""),
        ("is there an agreement with written notice", None, ""),
    ],
)
def test_a_missing_name_shows_in_lower_case_by_its_place_or_its_spelling(
    index_files, question, file, missing
):
    clauses = "".join(
        f"\n\n{n}. Terms. We may cancel or audit on written notice, and pay the bank on the first day."
        for n in range(1, 6)
    )
    parties = "Vexmoor Therapeutics", "Quillon Ltd", "Marlowe Ltd", "Okonkwo Ltd"
    files = {f"{n}.txt": f"SUPPLY AGREEMENT\n\nThis is for {p}.{clauses}" for n, p in enumerate(parties)}
    common = ORDINARY | {"when", "did", "sign", "can", "latest", "governs"}
    naming = Names(index_files(files)[0], common.__contains__).find(question)
    assert naming.missing == missing
    assert missing or named(naming) == [file] * bool(file)


def test_a_hidden_document_is_missing(names):
    question = "Which law governs the Quillon Ferries lease?"
    naming = names.find(question, hidden=[names.find(question).documents[0].id])
    assert (naming.documents, naming.missing) == ((), "Quillon Ferries")


def test_short_documents_are_named_together_and_stay_in_the_question(names):
    naming = names.find(question := "is kestrel bay older than mara quill?")
    assert (sorted(named(naming)), naming.query) == (["kestrel.md", "quill.md"], question)


def test_a_passage_mentions_documents_by_title_but_not_by_a_common_word(names):
    found = names.mentioned("It was shot in the rain by Mara Quill.")
    assert [(name, record.name) for name, record in found] == [("Mara Quill", "quill.md")]


@given(
    st.lists(st.sampled_from(["Quillon", "lease", "é", "北京", "S.A.", "?", "_", "\n", "(", "Rain", "of"]))
)
def test_any_question_gets_names_that_it_holds(names, words):
    naming = names.find(question := " ".join(words))
    assert all(name in question for name in (*naming.names, naming.missing))


@given(
    st.lists(
        st.sampled_from(["Section 4.", "U.S. law applies.", "The rent is due each month.", "no", "好。"])
    )
)
def test_sentences_cover_their_text(pieces):
    text = " ".join(pieces)
    assert "".join(text[start:end] for start, end in sentence_spans(text)).replace(" ", "") == text.replace(
        " ", ""
    )


@pytest.mark.parametrize("asked", ["Security Deposit in", "Effective Date of"])
def test_a_capitalised_subject_stays_in_the_question(names, asked):
    assert names.find(f"What is the {asked} the Quillon lease?").query == f"What is the {asked} the document?"


def test_a_script_with_no_capitals_names_documents_by_their_titles_alone(index_files):
    index, _ = index_files(
        {"北京合同.txt": "承租人每月支付租金五千元。", "上海合同.txt": "不得养猫，也不得养狗。"}
    )
    assert Names(index).find("每月租金是多少？").documents == ()
    assert named(Names(index).find("上海合同的租金是多少？")) == ["上海合同.txt"]


def test_the_subject_has_no_word_in_place_of_the_name(names):
    assert names.find("In the Quillon lease, who pays?").subject == "who pays?"


def test_a_manuals_passing_words_name_no_page_and_none_is_missing(index_files):
    body = "".join(
        f"\n\n## Part {n}\n\n" + "The server keeps its settings in a file. " * 15 for n in range(5)
    )
    pages = {
        "cmd-disconnect.md": f"# DISCONNECT{body}",
        "cmd-flush.md": f"# Flushing{body} The OS may disconnect a client.",
        "idle.md": f"# Idle clients{body} It can disconnect them.",
        **{f"other-{name}.md": f"# {name.title()}{body}" for name in ("backup", "roles", "locks")},
    }
    names = Names(index_files(pages)[0])
    for question in "What changes after an OS upgrade?", "how do i disconnect the slowest client":
        assert (named(naming := names.find(question)), naming.missing) == ([], "")


def test_a_title_that_many_share_does_not_answer_for_a_missing_party(index_files):
    files = {f"{n}.txt": lease(f"Tenant {n}", "Malta") for n in range(90)}
    files |= {f"farm{n}.txt": lease(f"Grower {n}", "Malta").replace("LEASE", "FARM LEASE") for n in range(3)}
    names = Names(index_files(files)[0], {"farm", "lease", "agreement"}.__contains__)
    assert len(names.find("What is the rent under the Farm Lease Agreement?").documents) == 3
    asked = "Can Zorblax Vandelay keep more than one dog under the Farm Lease Agreement?"
    assert names.find(asked).missing == "Zorblax Vandelay"


def test_a_name_far_from_the_one_that_chooses_stays_in_the_question(index_files):
    files = {f"{n}.txt": lease(f"Tenant {n}", "Malta") for n in range(5)}
    names = Names(index_files(files | {"a.txt": lease("Vexmoor, with its agent Zorblax", "Malta")})[0])
    asked = "what would the tenant have to pay each month if it ever wished to replace Zorblax?"
    assert names.find(f"In the Vexmoor lease, {asked}").subject == asked


def test_a_title_and_a_companys_form_leave_with_the_name_even_from_a_short_contract(index_files):
    text = "SUPPLY AGREEMENT\n\nThis is between {} plc and a buyer, who will pay on the first day of a month."
    parties = "Vexmoor", "Quillon", "Zorblax"
    names = Names(index_files({f"{n} agreement.txt": text.format(p) for n, p in enumerate(parties)})[0])
    naming = names.find("What is the Term of the Supply Agreement of Vexmoor plc?")
    assert (named(naming), naming.query) == (["0 agreement.txt"], "What is the Term of the document?")


def test_a_title_of_address_ends_no_sentence():
    text = "The officers stayed in the living room with Mrs. Huff and Prof. Lane. They left at noon."
    assert [text[slice(*span)] for span in sentence_spans(text)][1:] == ["They left at noon."]
