"""Questions written by a model, for which a server on loopback stands in."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chat_server import chat_server, completion
from support.command import outrider_json

from outrider import OutriderError
from outrider.corpus import build_index
from outrider.corpus.questions import read_splits
from outrider.inference.endpoint import Endpoint
from outrider.search.questions import write_questions
from outrider.search.questions.model_writer import read_drafts

THINGS = ["barge", "crane", "drill", "easel", "forge", "glider", "hoist", "kiln", "lathe", "mast"]
DEALS = [(thing, f"{prefix}{thing}".title()) for prefix in ("zor", "quil", "vex") for thing in THINGS]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hires")
    (folder / "documents").mkdir()
    for days, (thing, firm) in enumerate(DEALS, start=2):
        (folder / "documents" / f"{firm}.md").write_text(
            f"# {firm} hire\n\n## Parties\n\n{firm} hires one {thing} from the yard, on the terms below, "
            f"which {firm} has read and signed.\n\n## Return\n\nEverything comes back after {days} days, "
            "cleaned and dried, to the gate by which it left the yard in the first place.\n\n## Storage\n\n"
            "It must be kept under a roof, locked, and well away from any open water or any open fire.\n"
        )
    build_index([folder / "documents"], folder / "index", semantic=False)
    return folder / "index"


def author(body):
    """Write good candidates, and one with each fault."""
    documents = json.loads(body["messages"][-1]["content"])["documents"]
    facts = [
        re.search(r"(\w+) hires one (\w+).*(Everything .* (\d+ days))", d["text"], re.S) for d in documents
    ]
    firm, thing, quote, days = facts[0].groups()
    if len(facts) == 2:
        question = f"Does {firm} or {facts[1][1]} get longer with the {thing}?"
        return completion(
            json.dumps([{"question": question, "evidence": [quote, facts[1][3]], "realism": 1}])
        )
    good = {
        "question": f"How long can {firm} have the {thing}?",
        "answer": days,
        "evidence": [quote],
        "realism": 1,
    }
    hired = {"answer": "the yard", "evidence": f"{firm} hires one {thing} from the yard", "realism": 0.9}
    candidates = [
        good,
        {"question": f"Who insures the {thing} of {firm}?", "unanswerable": True, "realism": 0.9},
        good | {"question": f"For how long can {firm} have a {thing}?"},
        good | {"realism": 0.1},
        good | {"evidence": ["It is due on the last day of June."]},
        good | {"answer": "99 weeks"},
        good | {"question": f"For {firm}: {quote}?"},
        good | {"question": "What about xylophones?"},
        good | hired | {"question": f"Who does {firm} hire a {thing} from?"},
        good | hired | {"question": f"Which {thing} terms has {firm} signed?", "answer": ""},
        {"question": "No realism?"},
    ]
    return completion(f"Here you are:\n```json\n{json.dumps(candidates)}\n```")


def test_a_document_that_the_provider_filters_is_passed_over(index, tmp_path):
    def wary(body):
        return completion(finish="content_filter") if "Zorkiln" in str(body) else author(body)

    with chat_server(wary) as server:
        write_questions(index, tmp_path, count=60, writer=Endpoint("big", server.url))
    asked = {name for split in read_splits(tmp_path).values() for q in split for name in q.documents}
    assert asked and "Zorkiln.md" not in asked


def test_the_command_filters_candidates_and_follows_examples(index, tmp_path):
    examples = tmp_path / "mine.csv"
    examples.write_text("Question;Answer;Document\nWho fuels the Zorkiln kiln?;a secret;Zorkiln.md\n")
    with chat_server(author) as server:
        report = outrider_json(
            *("questions", index, "--out", tmp_path / "out", "--count", 100),
            *("--model", "big", "--base-url", server.url, "--examples", examples, "--exclude", examples),
        )
    assert report["rejected"].keys() == {
        "malformed",
        "unrealistic",
        "quote not in document",
        "answer not in quote",
        "copies its evidence",
        "does not identify its document",
        "repeats another",
        "too easy",
    }
    assert report["tokens"] == 100 * len(server.bodies)
    assert report["two_documents"] > 0
    assert 0 < report["kinds"]["absent"] < 5
    assert all("Who fuels" in str(body) and "a secret" not in str(body) for body in server.bodies)
    assert not any("Zorkiln hires" in str(body) for body in server.bodies)
    assert all(question.generated for split in read_splits(tmp_path / "out").values() for question in split)


def test_the_budget_survives_resuming_and_nothing_is_asked_twice(index, tmp_path):
    with chat_server(author) as server:
        for _ in range(2):
            with pytest.raises(OutriderError, match="800 tokens are spent, of 500"):
                write_questions(index, tmp_path / "a", writer=Endpoint("big", server.url, token_budget=500))
        assert len(server.bodies) == 8
        resumed = write_questions(index, tmp_path / "a", writer=Endpoint("big", server.url))
        assert len({str(body) for body in server.bodies}) == len(server.bodies)
        assert write_questions(index, tmp_path / "b", writer=Endpoint("big", server.url)) == resumed
    assert read_splits(tmp_path / "a") == read_splits(tmp_path / "b")


def test_a_useless_model_is_stopped_and_another_may_take_over(index, tmp_path):
    stopped = pytest.raises(OutriderError, match=r"no usable question \(malformed: 24\)")
    with chat_server(lambda body: completion("Sorry.")) as server, stopped:
        write_questions(index, tmp_path, writer=Endpoint("small", server.url))
    with chat_server(lambda body: (401, {}, "bad key")) as server, pytest.raises(OutriderError, match="401"):
        write_questions(index, tmp_path, writer=Endpoint("big", server.url))
    with chat_server(author) as server:
        report = write_questions(index, tmp_path, writer=Endpoint("big", server.url))
    assert report.tokens == 100 * (24 + len(server.bodies))


@given(st.lists(st.text(max_size=20), min_size=1, max_size=4), st.text(max_size=20), st.integers(1, 10))
def test_whole_candidates_are_read_from_a_cut_off_reply(questions, noise, cut):
    reply = json.dumps({"questions": [{"question": q, "realism": 1} for q in [*questions, "last"]]})
    assert [candidate.question for candidate in read_drafts(reply[: -2 - cut])] == questions
    assert read_drafts(noise)
