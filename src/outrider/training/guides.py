"""Guides: a success for each group that had none, from the demonstration or from backtracking."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.training.advantages import episode_advantages
from outrider.training.config import Rl, TrainConfig
from outrider.training.packing import Row, episode_rows
from outrider.training.state import TrainState
from outrider.training.task_samplers import environment_of

DEFAULT_BACKTRACKS = 4


class Guide(NamedTuple):
    """A success, with the advantage that it would have had as one more member of its group."""

    episode: Episode
    advantage: float

    def rows(self) -> Iterator[Row]:
        """No token counts as sampled. A backtrack's rare one would have a KL gradient with no bound."""
        for row in episode_rows(self.episode, self.advantage):
            yield Row(row.ids, [target._replace(sampled_logprob=None) for target in row.targets])


def is_guided(config: TrainConfig, state: TrainState) -> bool:
    """By default, only a model that has imitated the demonstration is drawn back to it."""
    if config.rl.guided is not None:
        return config.rl.guided
    return state.demonstrations > 0 and not config.warm_start.episodes and not config.rl.process_rewards


def may_backtrack(
    config: TrainConfig, state: TrainState, tasks: Sequence[Task], episodes: Sequence[Episode]
) -> Sequence[Task]:
    """By default, leave out an environment with no success in this step: it may never report one."""
    if config.rl.process_rewards or config.rl.backtracks == 0:
        return []
    if config.rl.backtracks:
        return tasks

    def source(task_id: str) -> str:
        return environment_of(task_id) if config.mixture else ""

    succeeding = {source(each.task_id) for each in episodes if each.reward and each.reward.success}
    return [] if is_guided(config, state) else [task for task in tasks if source(task.id) in succeeding]


def find_guides(
    play: Callable[[Sequence[Task]], list[Episode]],
    tasks: Sequence[Task],
    groups: Mapping[str, Sequence[Episode]],
    rl: Rl,
) -> list[Guide]:
    """Play the tasks whose groups were scored and never succeeded, and keep each one's best success."""
    failed = [task for task in tasks if _has_failed(groups[task.id])]
    best: dict[str, tuple[float, Episode]] = {}
    for episode in play(failed) if failed else ():
        reward = episode.reward
        if reward and reward.success and reward.value > best.get(episode.task_id, [-math.inf])[0]:
            best[episode.task_id] = reward.value, episode
    guides = (
        Guide(episode, episode_advantages([*groups[task], episode], rl)[-1] or 0.0)
        for task, (_, episode) in best.items()
    )
    return [guide for guide in guides if guide.advantage > 0]


def _has_failed(group: Sequence[Episode]) -> bool:
    successes = [episode.reward.success for episode in group if episode.reward]
    return bool(successes) and not any(successes)
