"""Playing scripts through the one agent loop, in the demonstration's place."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.inference.policy import ScriptMaker
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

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

    def play(self, plan: ScriptMaker, tasks: Sequence[Task]) -> Played:
        """Leave out the tasks for which there is no script. A task has the same seed in every call."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        unplanned: set[str] = set()

        def planned(environment: Environment) -> Script | None:
            if (script := plan(environment)) is None:
                unplanned.add(environment.task.id)
            return script

        limits = self.limits.model_copy(update={"episode_timeout": min(seconds, self.limits.episode_timeout)})
        runner = Runner(self.environment, Demonstrator(script=planned), limits, concurrency=self.concurrency)
        episodes = runner.play(plan_rollouts(tasks, samples=1, seed=0))
        return {episode.task_id: episode for episode in episodes if episode.task_id not in unplanned}
