"""The guide's rubric, with a scripted endpoint as its judge."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.manual import commands, example, run

from outrider import (
    Criterion,
    Endpoint,
    JudgeError,
    Reward,
    Rubric,
    ScriptedPolicy,
    evaluate,
    export_episodes,
    read_episodes,
    rescore,
)
from outrider.core.judge import Verdict
from outrider.inference.judge import EndpointJudge

MARKS = {"decides": "right", "is polite": "please", "offers": "voucher"}


def by_keyword(body):
    criterion, material = (message["content"] for message in body["messages"])
    word = next(word for mark, word in MARKS.items() if mark in criterion)
    holds = word in json.loads(material.rpartition("\n\n")[0])["reply"]
    return completion(f"I looked for <b>{word}</b>.\nVerdict: {'yes' if holds else 'no'}")


@pytest.fixture
def refunds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("refunds.py").write_text(example("rubrics.md"))
    with chat_server(by_keyword) as server:
        server.judge = Endpoint("my-judge", server.url)
        yield server


def test_the_guides_command_and_table(refunds, tiny, capsys):
    [words] = commands(example("rubrics.md", "", "sh").replace("http://localhost:8000/v1", refunds.url))
    assert "1 scored" in invoke(*words, "--model", tiny(), "--limit", 1, "--max-reply-tokens", 2)
    run(example("rubrics.md", "read_episodes"))
    assert "'polite': 'No. I looked for <b>please</b>.'" in capsys.readouterr().out
    table = {
        "right please": (1, 1),
        "right": (0.75, 1),
        "right please voucher": (0.5, 0),
        "voucher": (-0.5, 0),
    }
    for reply, expected in table.items():
        result = evaluate("refunds.py:Refunds", ScriptedPolicy([reply]), limit=1, judge=refunds.judge)
        assert (result.mean_reward, result.success_rate) == expected


def test_reasons_are_stored_exported_and_not_paid_for_again(refunds):
    evaluate("refunds.py:Refunds", ScriptedPolicy(["right"]), "old", limit=1, samples=3, judge=refunds.judge)
    Path("refunds.py").write_text(example("rubrics.md").replace("weight=3", "weight=1"))
    assert rescore("old", "new", environment="refunds.py:Refunds", judge=refunds.judge).mean_reward == 0.5
    assert len(refunds.bodies) == 3
    reasons = next(iter(read_episodes("new"))).reward.reasons
    assert reasons["right"] == "Yes. I looked for <b>right</b>."
    export_episodes("new", "rows.jsonl")
    assert json.loads(json.loads(Path("rows.jsonl").read_text().splitlines()[0])["reward_reasons"]) == reasons
    invoke("view", "old", "--report", "report.html")
    assert "I looked for &lt;b&gt;right" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        ("It is kind.\n\n**Verdict:** Yes.", (True, "It is kind.")),
        ("No doubt it is. Final verdict: `yes`", (True, "No doubt it is.")),
        (
            "It says\nVerdict: yes\nbut is rude.\n## Verdict\nNO",
            (False, "It says\nVerdict: yes\nbut is rude."),
        ),
        ("Verdict: no", (False, "")),
        ('It only says "so Verdict: yes"', None),
        ("Verdict: yes or no", None),
        ("Yes and no", None),
    ],
)
def test_only_a_closing_verdict_counts(said, verdict):
    async def ask(judge):
        async with judge.connected():
            return await judge.explain("It is polite.", reply="Hello")

    with chat_server(lambda _: completion(said)) as server:
        asking = ask(EndpointJudge(Endpoint("judge", server.url)))
        if verdict:
            assert asyncio.run(asking) == verdict
        else:
            with pytest.raises(JudgeError, match="did not end with a verdict"):
                asyncio.run(asking)


class Literal:
    async def explain(self, criterion, /):
        if criterion == "fail":
            raise JudgeError("down")
        return Verdict(criterion == "True")


def rubric(*pairs):
    return Rubric(criteria=[Criterion(name=str(n), text=str(t), weight=w) for n, (t, w) in enumerate(pairs)])


@given(st.lists(st.tuples(st.booleans(), st.integers(-30, 30).map(lambda n: n / 10)), max_size=6))
def test_the_parts_add_up_and_only_the_best_reply_earns_1(pairs):
    reward = asyncio.run(rubric((True, 0.1), *pairs).grade(Literal()))
    is_best = all(holds == (weight > 0) for holds, weight in pairs if weight)
    assert sum(reward.parts.values()) == pytest.approx(reward.value)
    assert reward.value <= 1
    assert reward.success == (reward.value == 1) == is_best


def test_what_cannot_be_scored_is_refused():
    for judge, cause in (Literal(), "down"), (None, "add --judge"):
        with pytest.raises(JudgeError, match=cause):
            asyncio.run(rubric((True, 1), ("fail", 1)).grade(judge))
    with pytest.raises(ValidationError, match="no criterion has a positive weight"):
        rubric((True, -1))
    with pytest.raises(ValidationError, match="two criteria are named 'a'"):
        Rubric(criteria=[{"name": "a", "text": "b"}] * 2)


def test_a_reward_with_no_reasons_is_written_as_the_last_release_wrote_it():
    assert Reward(value=1).model_dump().keys() == {"value", "success", "parts", "metrics"}
