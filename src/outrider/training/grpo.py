"""One GRPO step: from groups of scored episodes to an update."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outrider.core.episode import Episode
from outrider.models.model import LanguageModel
from outrider.training.advantages import episode_advantages, reward_advantages, span_advantages
from outrider.training.config import Rl, TrainConfig
from outrider.training.constrained import sampled_logprobs
from outrider.training.forks import credit_forks
from outrider.training.guides import Guide
from outrider.training.loss import Drift, reinforce
from outrider.training.optimizer import Optimizer
from outrider.training.packing import Bonuses, Pack, Row, count_tokens, episode_rows, pack_rows
from outrider.training.passes import Passes

_PROBED_TOKENS = 16


@dataclass(frozen=True)
class Batch:
    """A step's passes. The loss is a mean over `episodes`, and `signal` is the share of unequal groups."""

    packs: list[Pack]
    episodes: int
    signal: float
    tokens: int
    teacher_kl: float | None = None


def make_batch(
    groups: Sequence[Sequence[Episode]],
    config: TrainConfig,
    share: bool,
    guides: Sequence[Guide] = (),
    bonuses: Sequence[Sequence[Bonuses]] = (),
    teach: Callable[[Sequence[Row]], tuple[list[Row], float]] | None = None,
) -> Batch:
    """`bonuses` has the turn rewards of each episode, and `teach` corrects the rows of those that failed."""
    rl, teacher_kl = config.rl, None
    if rl.process_rewards:
        rows, episodes, signal = _process_rows(groups)
    else:
        rows, failed, episodes, signal = _outcome_rows(groups, bonuses, rl)
        if teach and failed:
            failed, teacher_kl = teach(failed)
        rows += failed
    rows += (row for guide in guides for row in guide.rows())
    packs = pack_rows(rows, config.pass_tokens, share)
    return Batch(packs, episodes + len(guides), signal, count_tokens(packs) * rl.epochs, teacher_kl)


def _outcome_rows(
    groups: Sequence[Sequence[Episode]], bonuses: Sequence[Sequence[Bonuses]], rl: Rl
) -> tuple[list[Row], list[Row], int, float]:
    """The second rows are those for a teacher."""
    rows: list[Row] = []
    for_teacher: list[Row] = []
    episodes = groups_with_signal = 0
    for number, group in enumerate(groups):
        advantages = episode_advantages(group, rl)
        own: Sequence[Bonuses] = bonuses[number] if bonuses else [{}] * len(group)
        has_signal = any(advantages) or any(own)
        groups_with_signal += has_signal
        kept = _kept(group, has_signal, rl)
        episodes += len(kept)
        made = {at: [*episode_rows(group[at], advantages[at] or 0.0, own[at])] for at in kept}
        taught = _taught(group, rl)
        if rl.credit == "fork" and rl.method == "grpo":
            whole = {*taught, *(at for at in kept if own[at])}
            made = credit_forks(made, reward_advantages(group, rl), whole)
        for at in kept:
            if at in taught:
                for_teacher += made[at]
            # With no advantage and no other term, an episode's gradient is zero without any pass.
            elif advantages[at] or own[at] or rl.kl or rl.constrained:
                rows += made[at]
    return rows, for_teacher, episodes, groups_with_signal / len(groups)


def _kept(group: Sequence[Episode], has_signal: bool, rl: Rl) -> list[int]:
    """Return the places of the episodes that the loss is a mean over."""
    outcomes = {at: episode.reward.success for at, episode in enumerate(group) if episode.reward}
    successes = [at for at, success in outcomes.items() if success]
    taught = _taught(group, rl)
    if rl.method == "rejection":
        return successes + taught
    if rl.drop_equal_groups and not has_signal:
        # One success is enough to teach a grammar.
        return successes[: rl.constrained] + taught
    return [*outcomes]


def _taught(group: Sequence[Episode], rl: Rl) -> list[int]:
    return [at for at, each in enumerate(group) if rl.teacher and each.reward and not each.reward.success]


def _process_rows(groups: Sequence[Sequence[Episode]]) -> tuple[list[Row], int, float]:
    """Here a group is the replies sampled at one state, and each of them counts as an episode."""
    scored = [episode for group in groups for episode in group if not episode.error]
    rows: list[Row] = []
    replies = states = unequal_states = 0
    for episode, advantages in zip(scored, span_advantages(scored), strict=True):
        states += len({span.parent for span in episode.spans if span.sampled})
        unequal_states += len({episode.spans[index].parent for index in advantages})
        replies += len(advantages)
        rows += episode_rows(episode, advantages)
    return rows, replies, unequal_states / max(1, states)


def update(
    model: LanguageModel,
    optimizer: Optimizer,
    batch: Batch,
    config: TrainConfig,
    reference_weights: Mapping[str, Tensor],
    learning_rate: float,
) -> dict[str, Any]:
    """Update once for each epoch. The gap is the first epoch's, before this step has moved the weights."""
    rl, passes = config.rl, Passes(model, optimizer, batch.packs)
    reference: Sequence[Tensor] = ()
    drifts: list[Drift] = []

    def add_gradient(packs: Sequence[Pack]) -> Drift:
        start = passes.for_each_pack(drifts[0].logprobs if drifts else ())
        return reinforce(model, packs, batch.episodes, rl, passes.for_each_pack(reference), start)

    if rl.kl:
        with model.using_weights(reference_weights), torch.no_grad():
            reference = passes.run(
                lambda own: [sampled_logprobs(model, pack, rl.temperature)[0] for pack in own]
            )
    norms = []
    for _ in range(rl.epochs):
        drifts.append(passes.run(add_gradient))
        norms.append(optimizer.step(learning_rate))
    gap, kl, clipped, truncated, invalid = passes.means(
        drifts[0].gap, drifts[0].kl, drifts[-1].clipped, drifts[0].truncated, drifts[0].invalid
    )
    return {
        "gap": gap,
        "kl": kl,
        "clipped": clipped,
        "truncated": truncated,
        "grad_norm": norms[0],
        "updated": any(norm is not None for norm in norms),
        **({"invalid": invalid} if rl.constrained else {}),
    }


@torch.no_grad()
def probe_gap(model: LanguageModel, episodes: Sequence[Episode], config: TrainConfig) -> float | None:
    """Measure the sampler-trainer gap on the start of one reply, for a step that has no training pass."""
    rows = (row for episode in episodes for row in episode_rows(episode, 0.0))
    if (row := min(rows, key=lambda row: row.targets[0].source, default=None)) is None:
        return None
    end = row.targets[0].source + _PROBED_TOKENS
    start_of_row = Row(row.ids[:end], [target for target in row.targets if target.source < end])
    return reinforce(model, pack_rows([start_of_row], config.pass_tokens), 1, config.rl).gap
