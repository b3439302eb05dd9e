"""The one training loop: SFT, then GRPO until the budget ends, with checks on dev."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing, nullcontext
from statistics import fmean
from typing import Any

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress
from outrider.core.task import Task
from outrider.models.model import LanguageModel
from outrider.process import old_objects_unwalked
from outrider.runs.store import Run
from outrider.training import checkpoint, grpo
from outrider.training.budget import BudgetTracker, learning_rate
from outrider.training.config import TrainConfig
from outrider.training.context import Training
from outrider.training.dev_checks import check_dev
from outrider.training.failures import (
    report_failures,
    warn_of_failed_demonstrations,
    warn_of_failures,
    why_nothing_was_learned,
)
from outrider.training.groups import GroupCollector, Prefetcher, StepGroups
from outrider.training.guides import DEFAULT_BACKTRACKS, Guide, find_guides, is_guided, may_backtrack
from outrider.training.learner import Learner
from outrider.training.packing import Bonuses
from outrider.training.plan import Plan
from outrider.training.sampler import NO_LOGPROBS
from outrider.training.state import TrainState
from outrider.training.task_samplers import mixed
from outrider.training.teacher import Teacher
from outrider.training.trackers import tracking
from outrider.training.turn_rewards import HOOKS, TurnRewards
from outrider.training.warm_start import run_sft

logger = logging.getLogger(__name__)
_MASTERED = 0.01
"""Below this share of invalid tokens, a grammar has nothing left to teach."""


def describe_training(name: str, model: LanguageModel, config: TrainConfig) -> dict[str, Any]:
    """Return what a run records beside its identity."""
    settings = config.model_dump(mode="json")
    return {"model": name, "base": model.base, "dtype": model.number_format, "config": settings}


def run_training(run: Run, plan: Plan, learner: Learner, progress: Progress) -> TrainState:
    """Train into a run, going on from its checkpoint."""
    config, tasks = plan.config, plan.tasks
    with (
        plan.open_sampler(run, learner) as sampler,
        closing(sampler),
        tracking(run, config.trackers) as update_trackers,
        old_objects_unwalked() if learner.model.device.type == "cuda" else nullcontext(),
    ):
        for split, found in tasks.items():
            run.add_tasks(split, found)
        state = learner.restore(run.folder)
        _forget_lost_work(run, state)
        if state.seconds:
            logger.info(
                "Resuming after %d RL steps and %d trained tokens.", state.steps, state.trained_tokens
            )
        teacher = _load_teacher(learner.model, config, state)
        # A sampler with another model is refused now, before any long work.
        sampler.publish()
        training = Training(run, learner, config, state, progress, update_trackers, sampler, teacher)
        if not state.warm_start_done:
            run_sft(training, tasks["train"], plan.teacher)
        dev = mixed(tasks["dev"], dict.fromkeys(config.mixture, 1), config.seed, "dev")
        _run_rl(training, tasks["train"], dev[: config.dev.tasks])
    state.episodes, state.errors = map(sum, zip(run.count("rl"), run.count("dev"), strict=True))
    if nothing := why_nothing_was_learned(state):
        logger.warning("%s", nothing)
    return state


def _load_teacher(student: LanguageModel, config: TrainConfig, state: TrainState) -> Teacher | None:
    if not (name := config.rl.teacher):
        return None
    teacher = Teacher(name, student, config)
    known, state.teacher = state.teacher, teacher.model.fingerprint()
    if state.steps and known != state.teacher:
        raise OutriderError(f"the teacher {name} has changed since this run began: choose a new --out")
    return teacher


def _forget_lost_work(run: Run, state: TrainState) -> None:
    """What came after the checkpoint is done again, and may draw other tasks or never be reached."""
    checked = -1 if state.checked_step is None else state.checked_step
    run.forget_after(
        {"warm_start": state.warm_start_batches, "rl": state.steps, "guide": state.steps, "dev": checked}
    )


def _run_rl(training: Training, tasks: Sequence[Task], dev_tasks: Sequence[Task]) -> None:
    state, config, folder = training.state, training.config, training.run.folder
    if config.rl.kl:
        training.learner.set_reference(folder / checkpoint.WARM_START)
    if state.steps % config.dev.every == 0 or state.checked_step == state.steps:
        check_dev(training, dev_tasks)
    budget = BudgetTracker(training)
    with closing(Prefetcher(training, GroupCollector(training.sampler, tasks, config))) as prefetcher:
        while not (stop := budget.stop_reason()):
            budget.show_progress()
            if metrics := _step(training, prefetcher):
                logger.info("%s", budget.step_line(metrics))
            # A check may replace the best weights, so its step must never be trained a second time.
            is_checked = bool(metrics) and state.steps % config.dev.every == 0
            if not metrics or is_checked or state.steps % config.checkpoint_every == 0:
                training.save()
            if is_checked:
                check_dev(training, dev_tasks)
    budget.show_progress(has_ended=True)
    if state.checked_step != state.steps:
        if state.steps % config.checkpoint_every:
            training.save()
        check_dev(training, dev_tasks)
    training.learner.save_weights(folder / checkpoint.LAST)
    if stop == "no_signal":
        logger.warning(
            "Stopped after %d steps with nothing to learn from: every group's rewards were equal. If all "
            "fail, add SFT, rl.constrained or easier tasks; if all succeed, harder ones.",
            state.steps_without_update,
        )
    state.stop = stop


def _step(training: Training, prefetcher: Prefetcher) -> dict[str, Any] | None:
    """Take one step and return its metrics, or return None if it would pass the token budget."""
    state, config, model = training.state, training.config, training.model
    step, began = state.steps + 1, training.seconds
    drawn = prefetcher.next_step()
    episodes = drawn.episodes
    if all(episode.error for episode in episodes):
        training.run.add("rl", step, episodes)
    report_failures(episodes, f"step {step}", f"of step {step}")
    guides, guide_metrics = _guides(training, drawn, step)
    sampled = training.seconds
    bonuses, turn_reward = _turn_rewards(training, drawn)
    teach = training.teacher.correct if training.teacher else None
    batch = grpo.make_batch(drawn.groups, config, model.shares_prefixes, guides, bonuses, teach)
    if (batch.signal or config.rl.teacher) and _lacks_logprobs(episodes):
        raise OutriderError(NO_LOGPROBS)
    if state.trained_tokens + batch.tokens > (config.budget.tokens or math.inf):
        state.next_step_tokens = batch.tokens
        return None

    metrics = _describe_episodes(episodes) | drawn.metrics | guide_metrics | {"signal": batch.signal}
    optional = {"teacher_kl": batch.teacher_kl, "turn_reward": turn_reward}
    metrics |= {name: value for name, value in optional.items() if value is not None}
    for name in config.mixture:
        if own := [each.reward for each in episodes if each.reward and each.topic == name]:
            metrics[f"reward/{name}"] = fmean(reward.value for reward in own)
            metrics[f"success/{name}"] = fmean(reward.success for reward in own)
    if share := metrics.get("unscored_moves"):
        logger.warning(
            "The oracle could not score %.0f%% of the moves: raise its search budget.", 100 * share
        )
    if step == 1 and config.rl.abstention and "abstained" not in metrics:
        logger.warning("rl.abstention has had no effect: no reward of step 1 has the metric `abstained`.")
    lag = metrics["lag"] = _lag(episodes, model.version)
    if batch.packs:
        rate = metrics["learning_rate"] = learning_rate(config, state)
        metrics |= training.learner.reinforce(batch, rate)
    else:
        metrics |= {"gap": training.learner.probe_gap(episodes), "updated": False}
    if lag:
        # The distance from an older version's log-probabilities is learning, and no fault of the sampler's.
        metrics |= {"drift": metrics["gap"], "gap": None}

    state.steps, state.next_step_tokens, state.task_memory = step, 0, drawn.memory
    state.updates += bool(metrics["updated"])
    was_taught = guides or batch.teacher_kl is not None or metrics.get("invalid", 0) > _MASTERED
    learned = metrics["updated"] and (batch.signal or was_taught)
    state.steps_without_update = 0 if learned else state.steps_without_update + 1
    state.trained_tokens += batch.tokens
    metrics |= {
        "trained_tokens": state.trained_tokens,
        "sampling_seconds": sampled - began,
        "training_seconds": training.seconds - sampled,
    }
    training.run.add("guide", step, (guide.episode for guide in guides))
    training.record("rl", step, episodes, metrics)
    return metrics


def _guides(training: Training, drawn: StepGroups, step: int) -> tuple[list[Guide], dict[str, float]]:
    """Backtrack only where the demonstration has given no guide, since that costs rollouts."""
    sampler, rl = training.sampler, training.config.rl
    groups = {task.id: group for task, group in zip(drawn.tasks, drawn.groups, strict=True)}
    guides, metrics = list[Guide](), dict[str, float]()

    def demonstrate(tasks: Sequence[Task]) -> list[Episode]:
        warn_of_failed_demonstrations(played := sampler.demonstrate(tasks), "of the guides")
        return played

    def backtrack(tasks: Sequence[Task]) -> list[Episode]:
        played = sampler.backtrack(tasks, groups, rl.backtracks or DEFAULT_BACKTRACKS, step)
        warn_of_failures(played, "of backtracking")
        metrics["backtracks"] = len(played)
        return played

    if is_guided(training.config, training.state):
        guides = find_guides(demonstrate, sampler.with_demonstration(drawn.tasks), groups, rl)
        metrics["guided"] = len(guides) / len(groups)
    open_tasks = may_backtrack(training.config, training.state, drawn.tasks, drawn.episodes)
    if open_tasks and sampler.can_backtrack:
        shown, metrics["backtracks"] = {guide.episode.task_id for guide in guides}, 0
        found = find_guides(backtrack, [task for task in open_tasks if task.id not in shown], groups, rl)
        guides, metrics["rescued"] = guides + found, len(found) / len(groups)
    return guides, metrics


def _turn_rewards(training: Training, drawn: StepGroups) -> tuple[list[list[Bonuses]], float | None]:
    rl, model = training.config.rl, training.model
    if not rl.turn_reward:
        return [], None
    scorer = TurnRewards(
        rl.turn_reward, rl.turn_weight, model.format, model.window, training.learner.logprobs
    )
    return scorer.score(
        drawn.groups, [training.sampler.hint(task, HOOKS[rl.turn_reward]) for task in drawn.tasks]
    )


def _lacks_logprobs(episodes: Sequence[Episode]) -> bool:
    sampled = [episode for episode in episodes if episode.spans]
    return bool(sampled) and not any(next(episode.trained_branches(), None) for episode in sampled)


def _describe_episodes(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Entropy is estimated as the mean surprise of the sampled tokens, in nats."""
    rewards = [episode.reward for episode in episodes if episode.reward]
    logprobs = (each for episode in episodes for span in episode.spans for each in span.logprobs or ())
    surprises = [-logprob for logprob in logprobs if logprob is not None]
    moves = [span.reward for episode in episodes for span in episode.spans if span.reward is not None]
    unscored = [each.metrics["unscored_moves"] for each in rewards if "unscored_moves" in each.metrics]
    abstained = [each.metrics["abstained"] for each in rewards if "abstained" in each.metrics]
    return {
        "reward": fmean(reward.value for reward in rewards),
        "success": fmean(reward.success for reward in rewards),
        "entropy": fmean(surprises) if surprises else None,
        "turns": fmean(episode.turns for episode in episodes),
        "episodes": len(episodes),
        "errors": len(episodes) - len(rewards),
        **({"abstained": fmean(abstained)} if abstained else {}),
        **({"move_reward": fmean(moves)} if moves else {}),
        **({"unscored_moves": fmean(unscored)} if any(unscored) else {}),
    }


def _lag(episodes: Sequence[Episode], version: int) -> int:
    """Count the updates since the oldest version that sampled any of these."""
    versions = (span.version for episode in episodes for span in episode.spans if span.version is not None)
    return version - min(versions, default=version)
