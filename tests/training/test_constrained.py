"""`rl.constrained`: the trainer has the constrained sampler's probabilities, and teaches the grammar."""

from functools import cache
from typing import Literal

import pytest
import torch
from support.models import (
    PLAIN,
    assert_close,
    byte_tokenizer,
    save_tiny_model,
    stock_copy,
    with_random_adapter,
)

from outrider import Environment, Grammar, OutriderError, Reward, Task, evaluate, tool, train
from outrider.inference.constraints import Matcher, restrict
from outrider.inference.engine import Engine
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts
from outrider.runs.store import Run
from outrider.training import grpo
from outrider.training.config import TrainConfig
from outrider.training.constrained import sampled_logprobs
from outrider.training.loss import reinforce


class Doors(Environment):
    max_turns = 3
    max_reply_tokens = 16

    def tasks(self, split):
        yield Task(id=split, prompt=split[0])

    @tool
    def go(self, to: Literal[1, 2, 3]) -> str:
        if to == 2:
            self.end_episode()
        return "ok"

    def score(self, episode):
        is_out = [call.arguments for call in episode.calls] == [{"to": 2}]
        return Reward(value=float(is_out), success=is_out)


class Endless(Doors):
    def reply_grammar(self):
        return Grammar("yes|no")

    def end_episode(self):
        pass


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its tokenizer has no marks of reasoning, in which a random model would get lost."""

    @cache
    def folder(architecture="llama", **shape):
        tokenizer = byte_tokenizer(PLAIN, tags=[])
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, tokenizer, **shape)

    return folder


def constrained(**rl):
    return TrainConfig.load({"precision": "fp32", "rl": {"constrained": True, **rl}})


def play(model, config, samples=4, drafts=True):
    with OpenEnvironment(Endless) as environment:
        runner = Runner(environment, Engine(model, drafts=drafts), config.limits_at(1), config.rl.temperature)
        return runner.play(plan_rollouts(environment.tasks("train"), samples, 0))


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
def test_the_trainer_has_the_probabilities_of_the_constrained_sampler(tiny, architecture):
    model, config = with_random_adapter(tiny(architecture)), constrained(temperature=0.7)
    group = play(model, config)
    for number, episode in enumerate(group):
        episode.reward = Reward(value=number % 2)
    batch = grpo.make_batch([group], config, model.shares_prefixes)
    drift = reinforce(model, batch.packs, batch.episodes, config.rl)
    sampled = torch.tensor([target.sampled_logprob for pack in batch.packs for target in pack.targets])
    assert (torch.cat(drift.logprobs) - sampled).abs().max() < 1e-3
    assert (sampled == 0).any()
    assert (sampled < -0.1).any()
    assert drift.invalid > 0.9


def test_both_terms_are_those_of_the_stock_model(tiny, tmp_path):
    model, config = with_random_adapter(tiny()), constrained(drop_equal_groups=False)
    [episode] = play(model, config, samples=1)
    [pack] = grpo.make_batch([[episode]], config, True).packs
    prompt, reply = episode.spans[:2]
    logits = stock_copy(model, tmp_path)(input_ids=torch.tensor([prompt.ids + reply.ids])).logits[
        0, len(prompt.ids) - 1 :
    ]
    matcher, expected = Matcher(model.format, reply.grammar), []
    for row, token in zip(logits.log_softmax(-1), reply.ids, strict=False):
        of_allowed = restrict(row[None], [matcher.allowed()]).logsumexp(-1)[0]
        expected.append(torch.stack([row[token] - of_allowed, of_allowed]))
        matcher.take(token)
    found = torch.stack(sampled_logprobs(model, pack, 1.0), 1)[: len(expected)]
    assert_close(found.detach(), torch.stack(expected).detach())


def test_the_first_replies_are_calls_and_the_last_is_an_answer(tiny):
    model = with_random_adapter(tiny())

    def turns(**rl):
        episodes = play(model, constrained(**rl), samples=12)
        assert all(each.answer in ("yes", "no") and not each.bad_calls for each in episodes)
        return min(each.turns for each in episodes), max(each.turns for each in episodes)

    assert (turns(min_calls=0), turns(min_calls=2)) == ((1, 3), (3, 3))


def test_drafts_change_no_constrained_token(tiny):
    model = with_random_adapter(tiny())
    drafted, plain = (
        [[span.ids for span in each.spans] for each in play(model, constrained(), drafts=drafts)]
        for drafts in (True, False)
    )
    assert drafted == plain


def test_a_random_model_learns_the_task_and_then_needs_no_grammar(tiny, tmp_path):
    model = tiny(hidden_size=64, initializer_range=0.1)
    rl = {"tasks_per_step": 1, "group_size": 6, "learning_rate": 0.01, "schedule": "constant"}
    settings = {"budget.steps": 30, "dev.tasks": 0, "limits.max_turns": 1}
    assert evaluate(Doors, model, precision="fp32").success_rate == 0
    train(Doors, model, out=tmp_path / "run", config=TrainConfig.load(constrained(**rl), settings))
    invalid = [step["invalid"] for step in Run(tmp_path / "run").metrics() if "invalid" in step]
    assert invalid[0] > 0.9 > 0.5 > invalid[-1]
    assert evaluate(Doors, tmp_path / "run", precision="fp32").success_rate == 1


def test_a_server_cannot_be_constrained(tmp_path):
    config = TrainConfig.load(constrained(), {"sampler": {"kind": "vllm", "urls": "http://127.0.0.1:9"}})
    with pytest.raises(OutriderError, match=r"rl\.constrained needs the trainer's own engine"):
        train(Doors, out=tmp_path, config=config)
