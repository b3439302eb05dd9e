"""Measure the `proactive` world with scripted agents, or give avg@N and best@N for a stored evaluation."""

import argparse
import asyncio
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from outrider import Episode, Script, read_episodes
from outrider.envs.proactive import Proactive
from outrider.envs.proactive.grading import grade
from outrider.envs.proactive.graph import parse_graph
from outrider.envs.proactive.tasks import Brief
from outrider.evaluation.intervals import difference_interval
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

ASKS, SILENT = "asks", "never asks"
METRICS = [f"{unit}_{name}" for unit in ("triple", "node") for name in ("precision", "recall", "f1")]


class Scripted(Proactive):
    """Plays one of the cheats in place of the demonstration."""

    agent = ASKS

    def demonstrate(self) -> Script | None:
        return super().demonstrate() if self.agent == ASKS else self.cheats()[self.agent]()


def agents(difficulty: str, split: str, limit: int | None) -> dict[str, Any]:
    """Play the demonstration and every cheat. `plain_f1` credits lucky guesses too."""
    with OpenEnvironment(Scripted, {"difficulty": difficulty}) as world:
        tasks = world.tasks(split, limit)
        briefs = [Brief(id=task.id, **task.hidden) for task in tasks]
        played = {}
        for Scripted.agent in [ASKS, *world.prototype.cheats()]:
            played[Scripted.agent] = Runner(world, Demonstrator(), Limits()).play(plan_rollouts(tasks, 1, 0))
    figures = {name: _row(episodes, briefs) for name, episodes in played.items()}
    gains = [_f1(asks) - _f1(silent) for asks, silent in zip(played[ASKS], played[SILENT], strict=True)]
    interval = difference_interval(gains, [task.cluster for task in tasks])
    return {
        "tasks": len(tasks),
        **figures,
        "gain of asking": {"triple_f1": fmean(gains), "interval": interval},
    }


def samples(run: Path) -> dict[str, Any]:
    """avg@N is the mean over each task's samples; best@N takes its sample with the best triple F1."""
    by_task = defaultdict(list)
    for episode in read_episodes(run):
        if episode.reward:
            by_task[episode.task_id].append(episode.reward.metrics)
    best = [max(scored, key=lambda metrics: metrics["triple_f1"]) for scored in by_task.values()]
    return {
        "tasks": len(by_task),
        "avg@N": {
            name: fmean(fmean(metrics[name] for metrics in scored) for scored in by_task.values())
            for name in METRICS
        },
        "best@N": {name: fmean(metrics[name] for metrics in best) for name in METRICS},
    }


def _row(episodes: Sequence[Episode], briefs: Sequence[Brief]) -> dict[str, float]:
    if failed := [episode.error for episode in episodes if episode.error]:
        raise SystemExit(f"{len(failed)} episodes failed: {failed[0]}")
    rewards = [episode.reward for episode in episodes if episode.reward]
    graphs = (parse_graph(episode.answer or "") for episode in episodes)
    return {
        "reward": fmean(reward.value for reward in rewards),
        "success": fmean(reward.success for reward in rewards),
        "triple_f1": fmean(map(_f1, episodes)),
        "node_f1": fmean(reward.metrics["node_f1"] for reward in rewards),
        "plain_f1": fmean(asyncio.run(grade(*pair)).value for pair in zip(graphs, briefs, strict=True)),
        "tool_calls": fmean(len(episode.calls) for episode in episodes),
    }


def _f1(episode: Episode) -> float:
    assert episode.reward
    return episode.reward.metrics["triple_f1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    scripted, stored = (commands.add_parser(f.__name__, help=f.__doc__) for f in (agents, samples))
    scripted.add_argument("--difficulty", choices=["normal", "easy"], default="normal")
    scripted.add_argument("--split", default="test")
    scripted.add_argument("--limit", type=int)
    stored.add_argument("run", type=Path)
    for command, measure in (scripted, agents), (stored, samples):
        command.add_argument("--json", action="store_true")
        command.set_defaults(measure=measure)
    arguments = vars(parser.parse_args())
    as_json, measure = arguments.pop("json"), arguments.pop("measure")
    figures = measure(**arguments)
    if as_json:
        print(json.dumps(figures))
        return
    for name, row in json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3)).items():
        print(f"{name}: {row}")


if __name__ == "__main__":
    main()
