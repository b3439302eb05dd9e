"""Made-up episodes, and the gradient that an update takes from them."""

import random

import torch

from outrider import Episode, Reward
from outrider.core.episode import Span
from outrider.models.sharding import gathered
from outrider.training.config import TrainConfig
from outrider.training.distributed import ProcessGroup
from outrider.training.grpo import make_batch
from outrider.training.learner import Learner, load_model


def make_group(rewards, seed=0, forks=True):
    """Episodes of uneven lengths with one prompt. Each pair also shares its first reply and result."""
    dice = random.Random(seed)

    def ids(low, high):
        return [dice.randrange(250) for _ in range(dice.randrange(low, high))]

    prompt, group = ids(20, 40), []
    for number, reward in enumerate(rewards):
        if number % 2 == 0 or not forks:
            call, result = ids(2, 6), ids(10, 60)
        spans = [
            Span(
                parent=n - 1 if n else None,
                ids=ids,
                sampled=n % 2,
                logprobs=[-5.5] * len(ids) if n % 2 else None,
            )
            for n, ids in enumerate([prompt, call, result, ids(2, 9)])
        ]
        group.append(Episode(task_id=str(seed), sample=number, spans=spans, reward=Reward(value=reward)))
    return group


def make_learner(source, *settings, team=None):
    config, team = (
        TrainConfig.load({"precision": "fp32", "max_grad_norm": 1e9}, *settings),
        team or ProcessGroup(),
    )
    return Learner(load_model(source, config, team), config, team), config


def update(learner, config, groups, rate=1e-3):
    return learner.reinforce(make_batch(groups, config, learner.model.shares_prefixes), rate)


def momentum(learner):
    """Return Adam's first moment. After one update, it is a tenth of the gradient."""
    state = learner.optimizer.state()
    return torch.cat([gathered(state[name]).flatten().cpu() for name in state if name.endswith(".exp_avg")])
