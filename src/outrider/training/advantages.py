"""Advantages: each episode against its group, or with process rewards each move against its rivals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from outrider.core.episode import Episode, Reward
from outrider.training.config import Rl

_MOST_ABSTAINING = 0.75


def episode_advantages(group: Sequence[Episode], rl: Rl) -> list[float | None]:
    if rl.method == "rejection":
        # The gradient is then that of SFT on the successes.
        return [float(episode.reward.success) if episode.reward else None for episode in group]
    advantages = reward_advantages(group, rl)
    return _with_exploration(advantages, group, rl.exploration) if any(advantages) else advantages


def reward_advantages(group: Sequence[Episode], rl: Rl) -> list[float | None]:
    """Say which episodes did better, with no bonus for exploring."""
    rewards = [episode.reward.value if episode.reward else None for episode in group]
    if rl.abstention:
        rewards = _with_abstention([episode.reward for episode in group], rl.abstention)
    return group_advantages(rewards, rl.scale_advantages, rl.min_spread)


def _with_abstention(rewards: Sequence[Reward | None], weight: float) -> list[float | None]:
    """Price an abstention that is no success against the group's failed attempts.

    A fixed price above a wrong answer's wins on every task while the model is weak, and it never tries again.
    So beside a success, abstaining earns no more than failing does. With none, it earns more only while
    under three quarters of the group's other rollouts abstain, and less after that.
    """
    values = [reward.value if reward else None for reward in rewards]
    failed = {at: reward for at, reward in enumerate(rewards) if reward and not reward.success}
    declined = [at for at, reward in failed.items() if reward.metrics.get("abstained")]
    if not declined or len(declined) == len(failed):
        return values
    wrong = fmean(reward.value for at, reward in failed.items() if at not in declined)
    is_hopeless = len(failed) == len(values) - values.count(None)
    # The group has signal only because one abstained and one tried, so those two say nothing of the rate.
    rate = (len(declined) - 1) / (len(failed) - 2) if len(failed) > 2 else _MOST_ABSTAINING
    for at in declined:
        values[at] = (
            wrong + weight * (1 - rate / _MOST_ABSTAINING) if is_hopeless else min(wrong, failed[at].value)
        )
    return values


def _with_exploration(
    advantages: Sequence[float | None], group: Sequence[Episode], weight: float
) -> list[float | None]:
    """Favour the less likely episodes, by at most about `weight` deviations.

    A policy gradient is in proportion to an action's probability. So an answer that is common, and right
    for some tasks, crowds out a rare one that is right for others, until no group holds the rare one again.
    """
    pairs = zip(group, advantages, strict=True)
    surprises = [None if advantage is None else _mean_surprise(episode) for episode, advantage in pairs]
    clipped = [each and min(1.0, max(-1.0, each)) for each in group_advantages(surprises, scale=False)]
    unit = weight * pstdev(each for each in advantages if each is not None)
    return [
        advantage if advantage is None or bonus is None else advantage + unit * bonus
        for advantage, bonus in zip(advantages, group_advantages(clipped, scale=False), strict=True)
    ]


def _mean_surprise(episode: Episode) -> float | None:
    logprobs = [each for span in episode.spans for each in span.logprobs or () if each is not None]
    return -fmean(logprobs) if logprobs else None


def has_signal(group: Sequence[Episode], rl: Rl) -> bool:
    return any(span_advantages(group)) if rl.process_rewards else any(episode_advantages(group, rl))


def group_advantages(
    rewards: Sequence[float | None], scale: bool, min_spread: float = 0.0
) -> list[float | None]:
    """Centre rewards on their mean, and divide by their deviation if `scale`.

    A missing reward stays missing and out of the mean. Rewards that differ by no more than `min_spread`,
    or by rounding alone, give exactly 0, where arithmetic would give noise for scaling to blow up.
    """
    scored = [reward for reward in rewards if reward is not None]
    if not scored or math.isclose(min(scored), max(scored), rel_tol=1e-9, abs_tol=min_spread + 1e-12):
        return [None if reward is None else 0.0 for reward in rewards]
    mean, unit = fmean(scored), pstdev(scored) if scale else 1.0
    return [None if reward is None else (reward - mean) / unit for reward in rewards]


_EPSILON = 1e-8


def span_advantages(episodes: Sequence[Episode]) -> list[dict[int, float]]:
    """Map span indexes to advantages, for each episode of one batch.

    Rewards are centred in their state group, and then standardised over the batch. Left out, and so not
    to be trained on: failed episodes, spans with no reward, and groups whose rewards are all equal.
    """
    centred = [_centred(episode) for episode in episodes]
    kept = [value for values in centred for value in values.values()]
    if not kept:
        return centred
    mean, unit = fmean(kept), pstdev(kept) + _EPSILON
    return [{index: (value - mean) / unit for index, value in values.items()} for values in centred]


def _centred(episode: Episode) -> dict[int, float]:
    groups: dict[int | None, dict[int, float]] = defaultdict(dict)
    for index, span in enumerate(episode.spans):
        if span.reward is not None and episode.error is None:
            groups[span.parent][index] = span.reward
    return {
        index: reward - fmean(group.values())
        for group in groups.values()
        if pstdev(group.values()) > _EPSILON
        for index, reward in group.items()
    }
