"""The two objectives. Each adds to the trained weights' gradient, and passes may be cut anywhere.

A token's weight is fixed before packing, so the gradient does not depend on how rows are split into passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.models.model import LanguageModel
from outrider.training.config import Rl
from outrider.training.constrained import sampled_logprobs
from outrider.training.packing import Pack
from outrider.training.tree_pass import target_logprobs

_MAX_LOG_RATIO = 20.0
_SYNTAX_WEIGHT = 0.2
"""The pull towards what a grammar allows, beside advantages that are usually under 1."""


@dataclass(frozen=True)
class Drift:
    """Means over sampled tokens: distance from the sampler's log-probability, clipping, truncation and KL."""

    gap: float
    clipped: float
    truncated: float
    kl: float
    invalid: float
    """The probability that the model, left free, would have given a token that its grammar rules out."""
    logprobs: list[Tensor]
    """The trainer's own, for each pack."""


def imitate(model: LanguageModel, packs: Sequence[Pack], episodes: int) -> float:
    """Add the gradient of the demonstrations' negative log-likelihood, and return that loss."""
    total = 0.0
    for pack in packs:
        logprobs = target_logprobs(model, pack)
        loss = -(logprobs.new_tensor([target.weight for target in pack.targets]) * logprobs).sum() / episodes
        loss.backward()
        total += loss.item()
    return total


def reinforce(
    model: LanguageModel,
    packs: Sequence[Pack],
    episodes: int,
    rl: Rl,
    reference: Sequence[Tensor] = (),
    start: Sequence[Tensor] = (),
) -> Drift:
    """Add the gradient of GRPO's clipped objective, with truncated importance weights.

    `reference` has each pack's log-probabilities for KL, and `start` those before the step's first update,
    if there has been one. The clip bounds the move from `start`. The weight, `start` over the sampler's
    probability, corrects for a sampler that rounds otherwise or is some versions behind. For a
    demonstration's token it is 1: the less likely that token, the more there is to learn from it.
    """
    sums, own = torch.zeros(6, device="cpu"), []
    for number, pack in enumerate(packs):
        logprobs, of_allowed = sampled_logprobs(model, pack, rl.temperature)
        sampled, is_sampled, advantages, weights = logprobs.new_tensor(
            [
                (each.sampled_logprob or 0.0, each.sampled_logprob is not None, each.advantage, each.weight)
                for each in pack.targets
            ]
        ).T
        own.append(logprobs.detach())
        before = (start or own)[number]
        importance = ((before - sampled) * is_sampled).clamp(max=_MAX_LOG_RATIO).exp()
        ratio = (logprobs - before).clamp(max=_MAX_LOG_RATIO).exp()
        free, clipped = ratio * advantages, ratio.clamp(1 - rl.clip_low, 1 + rl.clip_high) * advantages
        kl = logprobs.new_zeros(())
        if reference:
            # Schulman's k3 estimate. It holds for sampled tokens only: on a guide's or a teacher's, which the
            # model may find very unlikely, its gradient has no bound.
            log_ratio = ((reference[number] - logprobs) * is_sampled).clamp(max=_MAX_LOG_RATIO)
            kl = log_ratio.exp() - log_ratio - 1
        objective = importance.clamp(max=rl.importance_cap) * torch.minimum(free, clipped)
        # Teaching the syntax of worse episodes too makes the model sure of them before it has explored.
        objective = objective + _SYNTAX_WEIGHT * (advantages >= 0) * of_allowed
        loss = (weights * (rl.kl * kl - objective)).sum() / episodes
        if loss.requires_grad:
            loss.backward()
        measures = [(logprobs - sampled).abs(), clipped < free, importance > rl.importance_cap, kl]
        measures += [-of_allowed.expm1(), is_sampled]
        sums += torch.stack([(measure * is_sampled).sum() for measure in measures]).detach().cpu()
    gap, clipped_share, truncated, mean_kl, invalid = (sums[:-1] / sums[-1].clamp(min=1)).tolist()
    return Drift(gap, clipped_share, truncated, mean_kl, invalid, own)
