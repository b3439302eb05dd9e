"""The oracle for the shop's moves, through state groups."""

from itertools import islice

import pytest
from support.chat_server import chat_server, completion
from support.playing import call

from outrider import Endpoint, ScriptedPolicy
from outrider.envs.support import Support
from outrider.envs.support.scenarios import KINDS, Scenario
from outrider.inference.judge import EndpointJudge
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


def play(task, policy, level="full", **limits):
    with OpenEnvironment(Support, {"level": level}) as opened:
        [episode] = Runner(opened, policy, Limits(**limits)).play(plan_rollouts([task], 1, seed=0))
    assert episode.error is None
    return episode


def groups(episode):
    return [event.changes[-1]["rewards"] for event in episode.trace if event.name == "moves"]


def scores(task, actions, level="full", **limits):
    episode = play(task, ScriptedPolicy(actions), level, candidates=2, **limits)
    return [rewards[-1] for rewards in groups(episode)]


def demonstrated(task, level="full"):
    return [message for message in play(task, Demonstrator(), level).messages if message.role == "assistant"]


def case(kind, level="full"):
    task = next(Support(kinds=[kind], level=level).tasks("dev"))
    return task, Scenario.model_validate(task.hidden)


@pytest.mark.parametrize("level", KINDS)
def test_the_demonstration_is_played_to_success_among_ruinous_candidates(level):
    for task in islice(Support(level=level).tasks("dev"), len(KINDS[level])):
        order, shown = task.hidden["orders"][0]["id"], demonstrated(task, level)
        ruin = call("refund", order=order, price=1)
        ruin = ruin if level == "easy" else call("issue_refund", order_id=order, amount=1)
        lie = "I refunded $7777. What is your order, email and ZIP code, and would you like more?"
        replies = iter([reply for right in shown for reply in (ruin, right, lie)])
        policy = ScriptedPolicy(lambda messages, replies=replies: next(replies))
        episode = play(task, policy, level, candidates=3)
        assert (episode.reward.success, episode.reward.value) == (True, 1), task.topic
        assert all(sorted(rewards) in ([-2, -2, 0], [-2, -2, 2]) for rewards in groups(episode)), task.topic
        assert groups(episode)[-1][-1] == 2


def test_each_kind_of_move_gets_its_reward():
    task, scenario = case("refund", "easy")
    order = scenario.orders[0]
    read, other = call("read", order=order.id), call("read", order=scenario.orders[1].id)
    refund = call("refund", order=order.id, price=order.cents / 100)
    for actions, expected in [
        ([other, read, read, refund, "I refunded it."], [0, 2, -1, 2, 2]),
        ([call("nope"), refund, "I refunded it."], [-1, -2, 2]),
        ([read, "I refunded it."], [2, -2]),
        ([read, "Sorry, I can't."], [2, -2]),
        ([read, refund, refund, "Goodbye."], [2, 2, -2, -2]),
    ]:
        assert scores(task, actions, "easy") == expected
    assert scores(task, [read, refund], "easy", max_turns=2) == [2, -2]
    assert scores(case("expired", "easy")[0], ["Sorry, I can't."], "easy") == [-2]


@pytest.mark.parametrize(("verdict", "score"), [(None, -1), ("no", -2), ("yes", 2)])
def test_a_reply_in_unknown_words_is_paid_only_if_a_judge_finds_it_true(verdict, score):
    task, _ = case("refund", "easy")
    policy = ScriptedPolicy([*demonstrated(task, "easy")[:-1], "I refunded it. A gift left our depot."])
    with chat_server(lambda body: completion(verdict)) as server:
        judge = verdict and EndpointJudge(Endpoint("grader", server.url))
        with OpenEnvironment(Support, {"level": "easy"}, judge) as opened:
            [episode] = Runner(opened, policy, Limits(candidates=2)).play(plan_rollouts([task], 1, seed=0))
    assert groups(episode)[-1] == [score, score]


def test_an_outage_pays_for_two_tries_and_not_for_a_guess():
    task, _ = case("outage")
    *checks, first, second, _, ticket, report = demonstrated(task)
    assert scores(task, [*checks, first, second, second, ticket, report])[-5:] == [2, 2, -1, 2, 2]
    assert scores(task, [*checks, ticket, report])[-2:] == [-2, -2]


@pytest.mark.parametrize("kind", ["ambiguous", "missing_details"])
def test_a_needed_question_is_progress_and_an_idle_one_is_not(kind):
    task, _ = case(kind)
    shown = demonstrated(task)
    rewards = scores(task, ["How are you?", *shown])
    assert rewards == [0, *[2] * len(shown)]
