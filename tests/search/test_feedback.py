"""From a colleague's mark to the next `learn`."""

import json

import pytest
from support.in_process import invoke
from support.leases import LEASES, lease, write_leases
from support.manual import UNTUNED, set_flags
from support.serving import serving

from outrider import OutriderError, learn
from outrider.corpus import build_index
from outrider.corpus.questions import Question, read_splits, write_splits

TENANTS = {**LEASES, "attic.txt": ("Wren Maps", "Peru"), "cellar.txt": ("Tern Books", "Malta")}
LAW, RENT = "Which country's laws govern the lease of {}?", "How much rent does {} pay?"
QUICKLY = "--no-agent", "--no-semantic", *set_flags(UNTUNED)


def labelled(name, answer=None):
    tenant, country = TENANTS[name]
    return Question(name, LAW.format(tenant), "text", answer or country, (name,), (country,))


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The documents, and the feedback that a service has collected on each."""
    documents = write_leases((folder := tmp_path_factory.mktemp("marked")) / "documents")
    for name, details in TENANTS.items():
        (documents / name).write_text(lease(*details), encoding="utf-8")
    build_index([documents], folder / "leases", semantic=False)
    with serving(folder / "state", str(folder / "leases"), model=None) as service:

        def mark(question, **verdict):
            answer = json.loads(service.http.post("/v1/ask", json={"question": question}).text)
            assert service.http.post("/v1/feedback", json={"answer": answer, **verdict}).json()["is_row"]

        mark(LAW.format("Quillon Ferries"), verdict="right")
        for name in "orchard.txt", "studio.txt", "attic.txt", "cellar.txt":
            correction = {"answer": "nine hundred crowns a month", "document": name}
            mark(RENT.format(TENANTS[name][0]), verdict="wrong", correction=correction)
    return documents, folder / "state/feedback/leases"


def test_alone_it_is_a_question_file(marked, tmp_path):
    documents, feedback = marked
    invoke("learn", documents, "--questions", feedback, "--no-generate", "--out", tmp_path, *QUICKLY)
    assert sum(map(len, read_splits(tmp_path / "questions").values())) == 5
    with pytest.raises(OutriderError, match="to use it alone, give it as --questions"):
        learn(documents, feedback=feedback, out=tmp_path)


def test_beside_other_questions_it_joins_training_and_stays_out_of_the_score(marked, tmp_path, caplog):
    documents, served = marked
    held_out = {"dev": [labelled("orchard.txt")], "test": [labelled("studio.txt")]}
    write_splits(
        tmp_path / "own", {"train": [labelled("harbour.txt", "Sweden"), labelled("attic.txt")], **held_out}
    )
    gone = {"question": "Who pays?", "answer": "Nobody", "document": "withdrawn.txt"}
    (more := tmp_path / "more.jsonl").write_text(f"{json.dumps(gone)}\n")

    def trained_on():
        settings = {"agent": False, "semantic": False, "config": UNTUNED}
        report = learn(
            documents, questions=tmp_path / "own", feedback=[served, more], out=tmp_path / "run", **settings
        )
        splits = read_splits(tmp_path / "run/questions")
        assert "Training questions from feedback: 3." in report.notes
        assert {part: splits[part] for part in held_out} == held_out
        return sorted((question.documents[0], question.answer) for question in splits["train"])

    rent = "nine hundred crowns a month"
    expected = [("attic.txt", "Peru"), ("attic.txt", rent), ("cellar.txt", rent), ("harbour.txt", "Norway")]
    assert trained_on() == expected
    assert "dev and test is left out (2)" in caplog.text and "no longer fits is left out (1)" in caplog.text

    more.write_text(json.dumps(labelled("cellar.txt").row()))
    assert trained_on() == expected
    assert "since this run began is left out (1)" in caplog.text
