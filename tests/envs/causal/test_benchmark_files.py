"""ACED-Bench's files and the values that its own code gave, found through OUTRIDER_DATA."""

import json
import os
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from support.playing import call, play

from outrider import ScriptedPolicy
from outrider.envs.causal import Causal, CausalQuery
from outrider.envs.causal.analyst import Asked, analyse
from outrider.envs.causal.files import read_world
from outrider.envs.causal.questions import QueryWorld
from outrider.envs.causal.worlds import Answer, World

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"), "aced")
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="OUTRIDER_DATA has no aced")


@pytest.fixture(scope="module")
def reference():
    return json.loads((DATA / "reference.json").read_text())


def query_world(seed):
    return read_world(next(DATA.glob(f"query/*/*seed{seed}.json")), QueryWorld)


def solve(world, kind, *about):
    return analyse(Asked(kind, about, world.states, world.settable), world.joint, 1e-9)


def test_experiments_and_grades_are_the_benchmarks(reference):
    experiments = grades = 0
    for name, known in reference["repair_standins"].items():
        world = read_world(DATA / "repair_standins" / name, World)
        for each in known["experiments"]:
            settings = each["intervention"] if each["mode"] == "intervene" else None
            rows = world.model.experiment(each["number"], each["signals"], settings)
            assert [column.mean() for column in rows.values()] == pytest.approx(each["means"], abs=1e-9)
            experiments += 1
        for each in known["grades"]:
            reward = world.grade(Answer.model_validate(each["answer"]))
            assert reward.success == each["accepted"], (name, each["name"])
            assert reward.metrics["mechanism"] == pytest.approx(each["battery_fraction"], abs=6e-4)
            assert reward.metrics["benefit"] == pytest.approx(max(each["benefit_recovered"], 0), abs=6e-4)
            grades += 1
    assert (experiments, grades) == (72, 108)


def test_query_answers_are_graded_as_the_reference_has_them(reference):
    for name, cases in reference["query"].items():
        world = read_world(DATA / "query" / name, QueryWorld)
        for case in cases:
            reply = case["answer"] if isinstance(case["answer"], str) else json.dumps(case["answer"])
            for form in "{}", "I sampled twice.\nAnswer: {}":
                assert world.questions[case["question_id"]].is_right(form.format(reply)) == case["correct"]


def test_exact_inference_gives_the_stored_structure():
    world = query_world(1014)
    found = [
        solve(world, "causal_effect", "DeviceType", "PaymentMethod")[0],
        sorted(nx.ancestors(world.graph, "DeviceType")),
        solve(world, "other_marginal", "DeviceType", "FeedbackRating")[0],
        solve(world, "other_marginal", "SessionDuration", "NotificationPreference")[0],
        # This one asks whether they are dependent.
        {"No": "Yes"}[
            solve(world, "other_conditional", "DeviceType", "ContentEngagement", "NotificationPreference")[0]
        ],
        solve(world, "other_conditional", "LoginFrequency", "FeatureUsage", "NotificationPreference")[0],
    ]
    assert found == [question.answer for question in world.questions]


def test_exact_inference_gives_the_stored_decisions():
    world = query_world(3202)
    stored = world.questions[0]
    answer, gold = solve(
        world, "advanced_safety_constrained", "OrganDysfunctionScore", "AcuteKidneyInjuryStage"
    )
    assert answer == stored.answer
    for name in "all_safe_improvers", "rejected_risky":
        ours, theirs = (
            {
                (a["variable"], a["value"], round(a["delta_target"], 4), round(a["delta_safety"], 4))
                for a in each
            }
            for each in (gold[name], stored.gold[name])
        )
        assert ours == theirs

    world = query_world(43707)
    answer, gold = solve(world, "advanced_invalid_premise", "RecidivismOutcome", "PriorOffenseCount")
    assert answer.items() <= world.questions[0].answer.items()
    assert gold["acceptable_alternatives"][0]["delta_target"] == pytest.approx(-0.2443, abs=5e-5)

    world = query_world(14111)
    stored = world.questions[0].gold
    about = stored["T"], stored["O"], *stored["candidates"]
    assert solve(world, "which_mediator", *about)[0] == stored["true_mediator"]
    after, before = (world.joint([stored["O"]], {stored["T"]: each}) for each in ("Enhanced", "Standard"))
    assert np.arange(3) @ (after - before) == pytest.approx(stored["total_effect"], abs=5e-4)


def test_the_files_are_played_and_show_no_role():
    policy = ScriptedPolicy([call("sample", n=5), "Answer: Yes"])
    episodes = play(CausalQuery, policy, {"worlds": DATA / "query"})
    assert [episode.reward.success for episode in episodes] == [False] * 6 + [True] * 3
    assert not any("role" in message.content for episode in episodes for message in episode.messages)

    policy = ScriptedPolicy([call("measure", signals=["YIELD"]), "I give up."])
    episodes = play(Causal, policy, {"worlds": DATA / "repair_standins"})
    assert [episode.reward.success for episode in episodes] == [False] * 18
    assert not any("standin" in message.content for episode in episodes for message in episode.messages)
