"""Backtracking leaves a failed group at its most doubtful tokens, and what it finds is trained on."""

import asyncio
import math
import random
from collections import Counter

import pytest
import torch
from support.colours import SETTINGS, Colours

from outrider import Episode, Reward, read_episodes, train
from outrider.core.episode import Span
from outrider.inference.engine import Engine
from outrider.inference.policy import Detour, Sampling
from outrider.inference.sampling import Draw, sample_except
from outrider.models.model import LanguageModel
from outrider.runs.store import Run
from outrider.training.backtracking import Backtracker, untried_routes
from outrider.training.config import TrainConfig


def episode(*turns):
    """Each turn is the ids shown, and the probability of each token that was sampled after them."""
    spans = []
    for shown, reply in turns:
        spans.append(Span(parent=len(spans) - 1 if spans else None, ids=shown))
        logprobs = [math.log(chance) for chance in reply.values()]
        spans.append(Span(parent=len(spans) - 1, ids=[*reply], sampled=True, logprobs=logprobs))
    return Episode(task_id="t", spans=spans)


def test_routes_lead_to_the_most_unexplored_probability_and_bar_all_that_was_tried():
    group = [
        episode(([1], {10: 0.9, 11: 1.0}), ([2], {20: 0.5, 21: 0.9999})),
        episode(([1], {10: 0.9, 11: 1.0}), ([2], {22: 0.3})),
        episode(([1], {12: 0.08, 13: 0.1})),
    ]
    routes = untried_routes(group, 9)
    found = [[(detour.ids, detour.barred) for _, detour in route] for route in routes]
    # They have 0.9 * 0.2, 0.08 * 0.9 and 0.02 left. The sure tokens get no route.
    assert found == [[((10, 11), ()), ((), (20, 22))], [((12,), (13,))], [((), (10, 12))]]
    assert [prompt for prompt, _ in routes[0]] == [hash((1,)), hash((1, 10, 11, 2))]
    assert untried_routes(group, 2) == routes[:2]
    assert untried_routes([Episode(task_id="t")], 2) == []


def test_an_untried_token_is_drawn_in_proportion_and_keeps_its_own_probability():
    chances, dice = torch.tensor([0.9, 0.06, 0.03, 0.01]), random.Random(0)
    draws = [Draw(row, 2, dice.random()) for row in range(2000)]
    picks = sample_except(2 * chances.log().expand(2000, -1), draws, [(0, 2)] * 2000)
    assert dict(Counter(token for token, _ in picks)) == pytest.approx({1: 2000 * 6 / 7, 3: 2000 / 7}, abs=50)
    assert all(
        math.exp(logprob) == pytest.approx(chances[token].item(), rel=1e-4) for token, logprob in picks
    )
    only_one = torch.tensor([[-math.inf, 3.0, -math.inf]])
    assert sample_except(only_one, draws[:1], [(1,)]) == [(1, 0)]


@pytest.mark.parametrize("grammar", [None, "start: /[a-f]{6}/"])
def test_a_detour_keeps_its_start_and_leaves_at_the_barred_token(tiny, grammar):
    engine, prompt = Engine(LanguageModel(tiny(), "fp32")), [5, 6, 7]

    async def play():
        first = await engine.generate(prompt, Sampling(max_tokens=6, grammar=grammar))
        start = Detour(tuple(first.ids[:2]), tuple(first.logprobs[:2]), (first.ids[2],))
        detours = [Detour(tuple(first.ids), tuple(first.logprobs)), *[start] * 20]
        terms = (Sampling(max_tokens=6, seed=n, grammar=grammar, detour=it) for n, it in enumerate(detours))
        repeated, *others = await asyncio.gather(*(engine.generate(prompt, each) for each in terms))
        return first, repeated, others, await engine.logprobs(prompt, others[0].ids)

    first, repeated, others, scored = asyncio.run(play())
    assert repeated == first
    assert all(other.ids[:2] == first.ids[:2] and other.ids[2] != first.ids[2] for other in others)
    if grammar:
        assert set("".join(engine.format.decode(other.ids) for other in others)) <= set("abcdef")
    else:
        assert others[0].logprobs == pytest.approx(scored, abs=1e-4)


def test_a_route_is_followed_once_though_its_prompt_comes_again(tiny):
    engine = Engine(LanguageModel(tiny(), "fp32"))
    replies = [Span(parent=0, ids=[9], sampled=True, logprobs=[-0.0001]), Span(parent=None, ids=[5])]
    again = Span(parent=2, ids=[8], sampled=True, logprobs=[-1])
    [route] = untried_routes([Episode(task_id="t", spans=[Span(parent=None, ids=[5]), *replies, again])], 4)

    async def play(policy, *prompts):
        return [(await policy.generate([id], Sampling(max_tokens=1, seed=3))).ids for id in prompts]

    repeated, left, last = asyncio.run(play(Backtracker(engine, route), 5, 5, 5))
    assert (repeated, [last]) == ([9], asyncio.run(play(engine, 5)))
    assert left != [8]
    assert last != [9]
    assert asyncio.run(play(Backtracker(engine, route), 6, 5))[1] == last


class Misled(Colours):
    """SFT leaves the model sure of red, and then RL pays for any other colour."""

    def demonstrate(self):
        yield "red;"

    def score(self, episode):
        right = episode.answer in (["red;"] if self.rollout.step is None else ["gold", "green", "blue"])
        return Reward(value=right, success=right)


def test_backtracking_finds_and_teaches_what_sampling_no_longer_tries(colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)

    def steps(backtracks):
        own = {"warm_start": {"demonstrations": 40, "learning_rate": 0.01}, "budget.steps": 7}
        own |= {"rl": {"group_size": 2, "guided": False, "backtracks": backtracks}, "dev.tasks": 0}
        train(Misled, colour_model, out=tmp_path / str(backtracks), config=TrainConfig.load(SETTINGS, own))
        return Run(tmp_path / str(backtracks)).metrics("rl")

    plain, backtracked = steps(0), steps(2)
    assert sum(step["success"] for step in backtracked) > 1 + sum(step["success"] for step in plain)
    first = backtracked[0]
    assert (first["success"], first["episodes"], first["updated"], plain[0]["updated"]) == (0, 8, True, False)
    assert 0 < first["backtracks"] <= 8
    found = list(read_episodes(tmp_path / "2", "guide", step=1))
    assert len(found) == 4 * first["rescued"]
    assert all(each.reward.success and each.sample >= 2 for each in found)
