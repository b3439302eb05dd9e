"""The stock pipeline on a bare index, with the real models."""

import json

import pytest
import torch
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.leases import LEASES, lease, write_leases

from outrider import Agent, Endpoint, OutriderError, ask, read_episodes
from outrider.corpus import Index, build_index
from outrider.corpus.answering.candidates import Feedback
from outrider.corpus.encoders import _most_agreed

FILLER = "The pump stands in the cellar beside the boiler, where it was fitted last spring. "
MANUAL = f"""# Pump manual

## Priming

{FILLER * 4}To prime the pump, open the bleed valve and pour in water until no air comes out. Then close it.

## Noise

The pump rattles because air is trapped in the impeller. We do not know of any other cause [d1:1] for it.

## Settings

To silence the alarm at night, put these lines in the controller's file:

```
# alarm = loud
alarm = quiet
```
"""


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = write_leases(tmp_path_factory.mktemp("stock") / "documents")
    (folder / "pump.md").write_text(MANUAL)
    build_index([folder], folder.parent / "index")
    return folder.parent / "index"


@pytest.fixture(scope="module")
def agent(index):
    with Agent(index) as agent:
        yield agent


@pytest.mark.parametrize(("file", "tenant", "country"), [(file, *lease) for file, lease in LEASES.items()])
def test_a_casual_question_is_answered_from_the_document_that_it_names(agent, file, tenant, country):
    answer = agent.ask(f"which country's laws govern the {tenant.split()[0].lower()} lease")
    assert (country in answer.answer, [each.document for each in answer.citations]) == (True, [file])


def test_a_how_to_and_a_why_get_the_documents_own_sentences(agent):
    how, why = agent.ask_all(["how do I prime the pump?", "Why does the pump rattle?"])
    assert "open the bleed valve and pour in water" in how.answer
    assert "air is trapped in the impeller. We do not know" in why.answer
    assert [citation.section for citation in why.citations] == ["Pump manual > Noise"]


def test_quoted_code_keeps_its_lines(agent):
    assert "# alarm = loud\nalarm = quiet" in agent.ask("how do I silence the alarm at night?").answer


def test_a_question_for_a_place_gets_its_sentences_and_no_stray_words(agent):
    assert (
        "No dog, cat or parrot may be kept"
        in agent.ask("Which clause of the Quillon lease bans pets?").answer
    )


def test_other_documents_show_how_a_clause_is_worded(tmp_path):
    clause = "Party shall procure and maintain a policy of general liability with a reputable underwriter"
    rest = lease("{0}", "Malta")
    for number in range(8):
        text = f"{rest}\n4. Insurance. Each {clause}, as insurance against accident."
        (tmp_path / f"{number}.txt").write_text(text.format(f"Tenant {number}"))
    (tmp_path / "odd.txt").write_text(f"{rest}\n4. Each {clause}.".format("Vexmoor"))
    build_index(sorted(tmp_path.iterdir()), tmp_path / "index")
    with Index(tmp_path / "index") as index:
        record = max(index.store.records(), key=lambda each: each.name)
        passages = index.passages(record.id)
        scores = Feedback(index).scores("insurance against accident", record, passages)
        assert [clause in each.text for each in passages] == [score > 0.5 for score in scores]


def test_spans_that_overlap_pool_their_chances():
    firsts, lasts = torch.tensor([9, 0, 1, 2]), torch.tensor([9, 3, 3, 3])
    best, chance = _most_agreed(firsts, lasts, torch.tensor([0.3, 0.2, 0.25, 0.2]))
    assert (best, chance) == (2, pytest.approx(0.65))


def test_it_says_what_is_missing_and_abstains_off_the_subject(agent):
    missing, off = agent.ask_all(["what is the rent in the zorblax lease?", "who won the world cup in 1998?"])
    assert (missing.answer, missing.abstained) == ('I don\'t know. No document matches "zorblax".', True)
    assert (off.abstained, off.citations) == (True, [])


def test_an_unknown_word_that_may_be_a_verb_is_not_called_a_name(agent):
    assert agent.ask("How do I bake bread?").answer == 'I don\'t know. No document has the word "bake".'


def test_a_writer_sees_only_the_citations_and_keeps_them(index, agent):
    plain, requests = agent.ask(question := "how do I prime the pump?"), []

    def write(body):
        requests.append(json.loads(body["messages"][-1]["content"]))
        return completion("Fill it with water." if len(requests) == 1 else "I don't know.")

    with chat_server(write) as server, Agent(index, writer=Endpoint("large", server.url)) as writing:
        written = writing.ask(question)
        refused, off = writing.ask_all([question, "who won the world cup in 1998?"])
    assert written == plain.model_copy(update={"answer": "Fill it with water."})
    assert requests == [{"question": question, "passages": [plain.citations[0].quote]}] * 2
    assert refused.abstained and off.abstained


def test_within_overrides_any_name(agent):
    answer = agent.ask("Which laws govern the Quillon lease?", within="studio.txt")
    assert [citation.document for citation in answer.citations] == ["studio.txt"]


def test_the_commands_ask_and_measure_it(index, tmp_path):
    answer = json.loads(invoke("ask", index, "How much is the Brambleworth deposit?", "--json"))
    assert "two thousand" in answer["answer"] and "two thousand" in answer["citations"][0]["quote"]
    rows = [
        {
            "question": f"Which country's laws govern the lease of {tenant}?",
            "answer": country,
            "document": file,
        }
        for file, (tenant, country) in LEASES.items()
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = "-o", f"index={index}", "-o", f"questions={tmp_path / 'q.jsonl'}", "--out", tmp_path / "run"
    assert json.loads(invoke("eval", "search", "--as", "pipeline", *given, "--json"))["success_rate"] == 1
    assert {episode.completion_tokens for episode in read_episodes(tmp_path / "run")} == {0}


@pytest.mark.parametrize("part", ["ranker", "reader"])
def test_a_model_of_another_kind_is_refused(index, part):
    with pytest.raises(OutriderError, match=f"is not a {part}"):
        Agent(index, options={part: "sentence-transformers/all-MiniLM-L6-v2"})


def test_a_german_corpus_gets_multilingual_models(tmp_path):
    sections = {
        "Miete": "Die Miete beträgt 900 Euro und ist am ersten Tag des Monats an den Vermieter zu zahlen.",
        "Tiere": "Hunde und Katzen dürfen nur mit der Erlaubnis des Vermieters gehalten werden.",
    }
    (tmp_path / "vertrag.md").write_text(
        "".join(f"## {name}\n\n{text}\n\n" for name, text in sections.items())
    )
    build_index([tmp_path / "vertrag.md"], tmp_path / "index", semantic=False)
    assert "nur mit der Erlaubnis" in ask(tmp_path / "index", "Darf ich einen Hund halten?").answer
