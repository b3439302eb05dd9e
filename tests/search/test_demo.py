"""The demo with all its real models, on fewer contracts."""

import re

from support.in_process import invoke

from outrider import Agent
from outrider.corpus.questions import read_splits
from outrider.envs.search import sample
from outrider.search.demo import showcase

SETTINGS = "tuning.ranker_tokens=8000", "tuning.reader_tokens=4000", "budget.steps=0"


def test_it_answers_casual_and_two_step_questions_and_abstains(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_SIZES", {"train": (28, 1), "dev": (4, 1), "test": (3, 1)})
    run = tmp_path / "demo"
    printed = invoke("demo", "--out", run, *(f"--set={setting}" for setting in SETTINGS))
    assert (
        "The run keeps the agent after SFT" in printed and 'No document has the word "thornwick"' in printed
    )
    with Agent(run) as agent:
        *casual, two_steps, missing, off_subject = agent.ask_all(showcase(run / "questions"))
    cited = [
        (each, words)
        for each, words in zip(casual, ("laws", "invoice", "liability"), strict=True)
        if each.citations
    ]
    assert len(cited) >= 2, "so brief a training may leave it one doubt"
    for answer, words in cited:
        [citation] = answer.citations
        assert all(word in citation.quote for word in (words, *answer.answer.split()))
        assert any(party in answer.question for party in re.split(r"\W", citation.document)[:2])
    [asked] = [each for each in read_splits(run / "questions")["test"] if each.question == two_steps.question]
    assert two_steps.answer == asked.answer
    assert [citation.document for citation in two_steps.citations] == list(asked.documents)
    assert missing.abstained and off_subject.abstained
