import json
from math import prod

import networkx as nx
import numpy as np
import pytest
from support.playing import call, play

from outrider import ScriptedPolicy, audit
from outrider.envs.causal import CausalQuery
from outrider.envs.causal.analyst import MOST_JOINED, WORDINGS, Asked
from outrider.envs.causal.query import MOST_COUNTS
from outrider.envs.causal.query_generator import MOST_VARIABLES, QueryPlan, generate_query
from outrider.envs.causal.questions import Question
from outrider.inference.scripted import Demonstrator

HEAT, FAN = {"variable": "Heat", "value": "High"}, {"variable": "Fan", "value": "Off"}


def drawn(kind, seed, variables=8):
    world = generate_query(QueryPlan(kind=kind, seed=seed, variables=variables))
    return world, world.questions[0].answer, Asked.read(world.questions[0].question, world.states, ()).about


@pytest.mark.parametrize("seed", range(4))
def test_answers_from_inference_agree_with_the_graph(seed):
    world, answer, (a, b) = drawn("causal_effect", seed)
    assert (answer == "Yes") == nx.has_path(world.graph, a, b)
    world, answer, (a, b, c) = drawn("other_conditional", seed)
    assert (answer == "Yes") == nx.is_d_separator(world.graph, a, b, c)
    world, answer, [a] = drawn("all_causes_of", seed)
    assert set(answer) == nx.ancestors(world.graph, a)
    world, answer, (a, b, c) = drawn("advanced_mediator_structure", seed)
    through = {c in path for path in nx.all_simple_paths(world.graph, a, b)}
    assert through == {"only_through_M": {True}, "not_mediator": {False}}.get(answer, {True, False})


@pytest.mark.parametrize("seed", range(3))
def test_samples_follow_exact_inference(seed):
    world, _, (a, b) = drawn("causal_effect", seed, variables=30)
    names = [b, *sorted(world.states.keys() - {a, b})[:2]]
    exact, counts = world.joint(names, {a: "high"}), np.zeros([len(world.states[name]) for name in names])
    np.add.at(counts, tuple(world.sample(names, {a: "high"}, 20_000, np.random.default_rng(0))), 1)
    assert counts / 20_000 == pytest.approx(exact, abs=0.015)


def test_the_analyst_answers_every_kind_from_one_query():
    episodes = play(CausalQuery, Demonstrator(), {"test_tasks": len(WORDINGS)})
    assert {e.topic for e in episodes if e.reward.success and len(e.calls) == 1} == WORDINGS.keys()


def test_a_question_states_the_limit_that_grades_it():
    limits = {"advanced_safety_constrained": 0.05, "advanced_invalid_premise": 0.1}
    assert all(f" {limit} " in drawn(kind, 0)[0].questions[0].question for kind, limit in limits.items())


def test_it_passes_the_audit():
    assert audit(CausalQuery, options={"train_tasks": 44, "variables": 6}, limit=11).passed


def test_the_budget_of_rows_is_kept_and_a_refusal_costs_none():
    calls = [call("sample", n=3000, conditions=[{}, {}]), call("sample", conditions=[{"luck": "high"}])]
    calls += [call("sample", n=5000), call("sample", n=1)]
    [episode] = play(CausalQuery, ScriptedPolicy([*calls, "Answer: No"]), {"test_tasks": 1, "budget": "rows"})
    failed = [each.content.startswith("Error") for each in episode.messages if each.role == "tool"]
    assert (failed, episode.reward.metrics["rows"]) == ([True, True, False, True], 5000)


def test_a_result_too_long_to_read_is_refused_at_no_cost():
    calls = [call("sample", conditions=[{}] * 100), call("sample", conditions=[{}] * 25), "Answer: No"]
    [episode] = play(CausalQuery, ScriptedPolicy(calls), {"test_tasks": 1})
    refusal, result = (each.content for each in episode.messages if each.role == "tool")
    assert all(f"may hold {MOST_COUNTS}" in text for text in (refusal, CausalQuery.sample.__doc__))
    assert (result.count("Setting"), episode.reward.metrics["rows"]) == (25, 2500)


@pytest.mark.parametrize("kind", WORDINGS)
def test_the_demonstration_fits_a_result_in_the_largest_network(kind):
    states = {f"v{number}": ["low", "mid", "high"] for number in range(MOST_VARIABLES)}
    about = [*states][: WORDINGS[kind].count("{")]
    names, conditions = Asked(kind, about, states, [*states]).design()
    counts = (prod if len(names) <= MOST_JOINED else sum)(len(states[name]) for name in names)
    assert len(conditions) * counts <= MOST_COUNTS


@pytest.mark.parametrize(
    ("kind", "stored", "right", "wrong"),
    [
        ("causal_effect", "Yes", ["yes.", "**Answer:** Yes", "The answer is yes."], ["Yes or No", "No", ""]),
        (
            "other_marginal",
            "No",
            [
                "Answer: No, they move together.",
                "Answer: **No** (p < 0.01)",
                r"\boxed{\text{No}}",
                "No. It is clear.",
            ],
            ["Answer: No, yes", "Answer: No, or yes", "Answer: No idea"],
        ),
        (
            "all_causes_of",
            ["A", "B"],
            ["b, a", 'Answer: ["B", "A"]', "Answer: [A, B]", "Answer: A and B"],
            ["A", "A, B, C", "[1]"],
        ),
        ("all_effects_of", [], ["Answer: []", "None"], ["", "A"]),
        (
            "advanced_satisficing",
            {"feasible_actions": [HEAT]},
            [HEAT, [HEAT], [HEAT, HEAT]],
            [[FAN, HEAT], [HEAT, FAN], "none"],
        ),
        ("advanced_satisficing", {"feasible_actions": []}, ["Answer: none"], [HEAT, ""]),
        (
            "advanced_subgroup_robust",
            {"acceptable_robust_actions": [HEAT | {"min_improvement": 0.2}, FAN | {"min_improvement": 0.1}]},
            [HEAT],
            [FAN],
        ),
        (
            "advanced_invalid_premise",
            {"is_valid_intervention": True},
            [{"is_valid_intervention": True}],
            [{"is_valid_intervention": False, "alternative": HEAT}, "Yes", HEAT],
        ),
    ],
)
def test_grades(kind, stored, right, wrong):
    stored = {"metadata": {"gold": stored}} if isinstance(stored, dict) else {"answer": stored}
    question = Question.model_validate({"question": "?", "question_type": kind} | stored)
    replies = [each if isinstance(each, str) else json.dumps(each) for each in right + wrong]
    assert [*map(question.is_right, replies)] == [True] * len(right) + [False] * len(wrong)
