"""Random prefix trees, and attention over them in both directions."""

import random

import torch

from outrider.models.attention import Attended
from outrider.training.packing import Row, Target, pack_rows
from outrider.training.tree_pass import TreePlan


def random_tree(seed, rows=5):
    dice, sequences = random.Random(seed), [[1]]
    for _ in range(rows):
        stem = dice.choice(sequences)
        added = dice.choice([1, 2, 21, 22, 64, 129, 140])
        sequences.append(stem[: dice.randint(1, len(stem))] + [dice.randrange(250) for _ in range(added)])
    rows = [Row(ids, [Target(len(ids) - 1, n, 0, 0, 0)]) for n, ids in enumerate(sequences)]
    return sequences, pack_rows(rows, 10_000)[0]


def gradient(model):
    flat = torch.cat([weight.grad.flatten() for weight in model.trainable().values()])
    model.network.zero_grad()
    return flat


def attend_both_ways(pack, layer, query, key, value, grad):
    plan, given = TreePlan(pack.chains, key.device), (query.contiguous(), key, value, torch.empty_like(grad))
    return given[-1], *plan.attend_backward(layer, Attended(*given, plan.attend(layer, *given)), grad)
