"""Measure how the rate of episodes grows with Ray workers, when tools wait and each worker has fixed slots.

It runs itself in a network namespace, since Ray is never to reach the machine's network from here.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from tempfile import TemporaryDirectory

from outrider import Environment, Episode, Reward, ScriptedPolicy, Task, ToolCall, tool
from outrider.rollouts.cluster import Cluster, open_workers
from outrider.rollouts.cluster.startup import connect_to_ray
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

TOOL_CALLS = 2


class Waiting(Environment):
    seconds: float = 0.5

    def tasks(self, split: str) -> Iterable[Task]:
        return [Task(id="wait", prompt="Wait.")]

    @tool
    def wait(self) -> str:
        time.sleep(self.seconds)
        return "Done."

    def score(self, episode: Episode) -> Reward:
        return Reward(value=len(episode.calls))


def rate(count: int, slots: int, episodes: int, seconds: float) -> float:
    """Episodes a second, from when every worker is ready."""
    policy = ScriptedPolicy([ToolCall(name="wait")] * TOOL_CALLS + ["Done."])
    cluster, limits = Cluster(address="local", workers=count, slots=slots), Limits()
    with (
        OpenEnvironment(Waiting, {"seconds": seconds}) as opened,
        open_workers(cluster, [opened], limits, episodes) as workers,
    ):
        assert workers is not None
        while workers.alive < count:
            time.sleep(0.1)
        runner = Runner(opened, policy, limits, concurrency=episodes, workers=workers)
        jobs = plan_rollouts(opened.tasks("test"), episodes, seed=0)
        runner.play(jobs[:count])
        start = time.perf_counter()
        played = runner.play(jobs)
        elapsed = time.perf_counter() - start
    assert all(episode.reward and episode.reward.value == TOOL_CALLS for episode in played)
    return episodes / elapsed


def run_apart() -> int:
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    inside = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh", sys.executable, *sys.argv, "--apart"]
    with TemporaryDirectory(prefix="ray") as home:
        return subprocess.run(
            [*unshare, *inside], env=os.environ | {"HOME": home, "RAY_TMPDIR": home}
        ).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--episodes", type=int, default=128)
    parser.add_argument("--tool-seconds", type=float, default=0.5)
    parser.add_argument("--apart", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.apart:
        sys.exit(run_apart())
    with connect_to_ray(Cluster(address="local", workers=4)):
        one, four = (rate(count, given.slots, given.episodes, given.tool_seconds) for count in (1, 4))
    ideal = given.slots / (TOOL_CALLS * given.tool_seconds)
    figures = {"ideal_of_one": ideal, "one_worker": one, "four_workers": four, "ratio": four / one}
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
