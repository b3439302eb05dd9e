"""Playing scripts through the one agent loop, in the demonstration's place."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outrider.core.environment import Environment, RolloutId, Script
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

Plan = Callable[[Environment], Script | None]
"""Makes an episode's script, once the episode is set up. None means that it has none for this task."""
Played = dict[str, Episode]
"""Episodes by their task's id."""


class OutOfTimeError(Exception):
    """The stage's deadline has passed."""


@dataclass
class Stage:
    environment: OpenEnvironment
    limits: Limits
    concurrency: int = 8
    deadline: float = math.inf

    def play(self, plan: Plan, tasks: Sequence[Task]) -> Played:
        """Leave out the tasks for which there is no script. A task has the same seed in every call."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        unplanned: set[str] = set()

        def instance(task: Task, rollout: RolloutId) -> Environment:
            environment = self.environment.instance(task, rollout)

            def planned() -> Script | None:
                if (script := plan(environment)) is None:
                    unplanned.add(task.id)
                return script

            vars(environment)["demonstrate"] = planned
            return environment

        recast = copy.copy(self.environment)
        vars(recast)["instance"] = instance
        limits = self.limits.model_copy(update={"episode_timeout": min(seconds, self.limits.episode_timeout)})
        player = Runner(recast, Demonstrator(), limits, concurrency=self.concurrency)
        episodes = player.play(plan_rollouts(tasks, samples=1, seed=0))
        return {episode.task_id: episode for episode in episodes if episode.task_id not in unplanned}


def demonstration(environment: Environment) -> Script | None:
    return type(environment).demonstrate(environment)
