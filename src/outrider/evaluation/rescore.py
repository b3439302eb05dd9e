"""Scoring a run's stored episodes again, into a new evaluation."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import Field

from outrider.core.digest import digest
from outrider.core.display import Block, describe_rate, number
from outrider.core.episode import Episode, Event, Stop
from outrider.core.errors import OutriderError
from outrider.core.judge import Verdict
from outrider.core.progress import Progress, no_progress
from outrider.core.task import Task
from outrider.evaluation.summary import Summary, describe_errors, summarise
from outrider.inference.endpoint import Endpoint
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.identity import identify, locate, reopen
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import EnvironmentSource, OpenEnvironment
from outrider.rollouts.replay import score_again
from outrider.rollouts.runner import Runner, plan_rollouts
from outrider.runs.episodes import Selection
from outrider.runs.spending import charging, open_judge
from outrider.runs.store import RUN, Run, committing

logger = logging.getLogger(__name__)
_LISTED, _SHOWN = 20, 5


class Rescoring(Summary):
    """The new scores. Figures about changes are over the episodes that have both an old score and a new."""

    changed: int
    gained: int
    lost: int
    reward_change: float | None
    diverged: int
    divergences: list[str]
    """Where the first few replays departed from what was stored."""
    keeps_diverged: bool = Field(default=False, exclude=True, repr=False)

    def blocks(self) -> Iterator[Block]:
        if scored := self.episodes - self.errors:
            yield (
                f"Success: {describe_rate(self.success_rate, self.interval)} of "
                f"{scored} episodes. Mean reward: {number(self.mean_reward, 3)}."
            )
        if self.reward_change is not None:
            yield (
                f"{self.changed} rewards changed, and the mean by {self.reward_change:+.3f}. "
                f"{self.gained} episodes now succeed, and {self.lost} no longer do."
            )
        if self.diverged:
            fate = "" if self.keeps_diverged else " and are left out (--keep-diverged scores them)"
            yield f"{self.diverged} replays diverged{fate}:"
            yield from (f"  {divergence}" for divergence in self.divergences[:_SHOWN])


def rescore(
    run: str | Path,
    out: str | Path,
    *,
    environment: EnvironmentSource | None = None,
    options: Mapping[str, Any] | None = None,
    phase: str | None = None,
    step: int | None = None,
    keep_diverged: bool = False,
    concurrency: int = 32,
    judge: Endpoint | None = None,
    progress: Progress = no_progress,
) -> Rescoring:
    """Replay stored replies, with no model, and score them. The same call again does only what is missing.

    `options` replace the run's own. A replay that diverges is an error, unless `keep_diverged`.
    """
    selection, folder = Selection(original := Run(run), phase, step), Path(out)
    if folder.resolve().is_relative_to(original.folder.resolve()):
        raise OutriderError(f"the original run is never changed: choose an --out outside {run}")
    if original.manifest["identity"].get("rescored", {}).get("phase", "eval") != "eval":
        raise OutriderError(f"{run} no longer has its training's steps and seeds: rescore that training")
    if concurrency < 1:
        raise OutriderError("concurrency must be at least 1")
    RUN.check_writable(folder)
    if not judge and "judge" in original.manifest["identity"]:
        logger.warning("%s had a judge, and this has none: add --judge to grade as it did.", run)
    with reopen(original, environment, options, open_judge(judge, folder)) as opened:
        if opened.prototype.needs_logprobs:
            raise OutriderError(
                f"{opened.name} scores with the model's log-probabilities, and a replay has no model: "
                "turn that off with -o, or evaluate again"
            )
        replays = _Replays(selection, opened, keep_diverged)
        with Run.writing(folder, "eval", *replays.describe(folder)) as new:
            new.add_tasks(replays.split, replays.tasks.values())
            if opened.judge:
                opened.judge.verdicts = _Verdicts(original, new)
            with charging(new, opened.judge):
                run_to_end(replays.play_into(new, concurrency, progress), replays.limits.tool_timeout)
            summary = summarise(new.episodes())
            summary.notes = opened.grading_notes([*replays.tasks.values()])
            new.add("eval", 0, [], summary.model_dump(mode="json"))
    if summary.errors:
        logger.warning("%s", describe_errors(summary))
    return _report(new, summary).model_copy(update={"keeps_diverged": keep_diverged})


@dataclass(frozen=True)
class _Verdicts:
    """What the original's judge has already answered is not paid for again."""

    original: Run
    new: Run

    def verdict(self, key: str) -> Verdict | None:
        return self.new.verdict(key) if (known := self.original.verdict(key)) is None else known

    def add_verdict(self, key: str, verdict: Verdict) -> None:
        self.new.add_verdict(key, verdict)


def _report(run: Run, summary: Summary) -> Rescoring:
    """Read from the new run alone, so that a resumed call reports what an unbroken one would."""
    changes, flips, divergences = [], Counter[int](), []
    for episode in run.episodes():
        if not episode.trace or episode.trace[-1].name != EVENT:
            continue
        [note] = episode.trace[-1].changes
        if note["divergence"]:
            step = f", step {note['step']}" if note["step"] else ""
            divergences.append(f"task {episode.task_id}{step}, sample {note['sample']}: {note['divergence']}")
        if episode.reward and (old := note["old_reward"]):
            changes.append(episode.reward.value - old["value"])
            flips[episode.reward.success - old["success"]] += 1
    return Rescoring(
        **dict(summary),
        changed=sum(abs(change) > 1e-9 for change in changes),
        gained=flips[1],
        lost=flips[-1],
        reward_change=fmean(changes) if changes else None,
        diverged=len(divergences),
        divergences=divergences[:_LISTED],
    )


EVENT = "rescored"
"""The last event in a replayed episode's trace. It holds the old reward, and any divergence."""


class _Replays:
    def __init__(self, selection: Selection, environment: OpenEnvironment, keep_diverged: bool) -> None:
        self._selection, self._environment, self._keep_diverged = selection, environment, keep_diverged
        self._config = config = selection.run.manifest["config"]
        self.limits = Limits(**config["limits"])
        self.split = config.get("split") or ("dev" if selection.phase == "dev" else "train")
        self._samples = Counter(episode.task_id for _, episode in selection)
        tasks = environment.tasks(self.split, config.get("limit"))
        self.tasks: dict[str, Task] = {task.id: task for task in tasks if task.id in self._samples}
        if not self.tasks:
            raise OutriderError(
                f"{environment.name} has none of the run's {self.split} tasks, such as "
                f"{min(self._samples)!r}: give the environment and the options that the run had"
            )

    def describe(self, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the new run's identity and details, in the form of an evaluation's."""
        selection, manifest = self._selection, self._selection.run.manifest
        old = manifest["identity"]
        sampled_at = old["rl"]["temperature"] if selection.phase == "rl" else old.get("temperature", 0.0)
        terms = {"samples": max(self._samples.values()), "temperature": sampled_at, "seed": old["seed"]}
        source = {"phase": selection.phase, "step": selection.step, "keep_diverged": self._keep_diverged}
        identity = identify(self._environment, {self.split: [*self.tasks.values()]}, "")
        identity["fingerprints"] |= {"model": old["fingerprints"]["model"], "original run": digest(old)}
        details = {
            "model": manifest["model"],
            "dtype": manifest["dtype"],
            "config": {"split": self.split, "limits": self._config["limits"], **terms},
            "paths": locate(self._environment.plain_options(paths=True), folder),
        }
        return identity | terms | {"limits": old["limits"], "rescored": source}, details

    async def play_into(self, run: Run, concurrency: int, progress: Progress) -> None:
        scored, total = run.scored("eval"), self._selection.count
        done = count(len(scored) + 1)
        missing = (each for each in self._numbered() if (each[2].task_id, each[0]) not in scored)

        def keep(episode: Episode) -> None:
            store(episode)
            progress("Scoring again", next(done), total)

        # Each replay brings its own policy.
        runner = Runner(self._environment, Demonstrator(), self.limits.unaided(), concurrency=concurrency)
        with committing(run) as store:
            await runner.play_each(missing, lambda each: self._play(*each), keep)

    def _numbered(self) -> Iterator[tuple[int, int, Episode]]:
        """A training may meet a task in many steps, so there its samples are numbered through."""
        seen: Counter[str] = Counter()
        for step, stored in self._selection:
            yield stored.sample if self._selection.phase == "eval" else seen[stored.task_id], step, stored
            seen[stored.task_id] += 1

    async def _play(self, sample: int, step: int, stored: Episode) -> Episode:
        task, divergence = self.tasks.get(stored.task_id), None
        if stored.error and stored.stop is not Stop.SCORE_ERROR:
            return stored.model_copy(update={"sample": sample})
        if task is None:
            episode, divergence = stored.model_copy(), "its task is gone"
        else:
            rl_step = step if self._selection.phase == "rl" else None
            _, rollout = plan_rollouts([task], 1, self._config["seed"], rl_step)[0]
            instance = self._environment.instance(task, replace(rollout, sample=stored.sample))
            episode, divergence = await score_again(instance, stored, self.limits)
        if divergence and not (self._keep_diverged and task and episode.reward):
            episode.reward, episode.stop, episode.error = None, Stop.ENVIRONMENT_ERROR, "the replay diverged"
        old = stored.reward and stored.reward.model_dump(include={"value", "success"})
        note = {"step": step, "sample": stored.sample, "old_reward": old, "divergence": divergence}
        episode.trace = [*episode.trace, Event("score", EVENT, stored.seconds, 0.0, [note])]
        return episode.model_copy(update={"sample": sample})
