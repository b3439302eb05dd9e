"""SFT before RL: gathering demonstrations that succeed, and imitating them. Its settings are `warm_start`."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.inference.endpoint import Endpoint
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import SPLITS
from outrider.rollouts.runner import Rollout, plan_rollouts
from outrider.runs.store import Run, task_digest
from outrider.training import checkpoint
from outrider.training.context import Training
from outrider.training.failures import report_failures, warn_of_failed_demonstrations
from outrider.training.imitation import imitate, plan_batches
from outrider.training.task_samplers import mixed, shuffled

logger = logging.getLogger(__name__)
_CHUNK = 64
TEACHER = "teacher"


def run_sft(training: Training, tasks: Sequence[Task], teacher: Endpoint | None) -> None:
    run, state, config = training.run, training.state, training.config
    if next(run.episodes("warm_start"), None) is None:
        run.add("warm_start", 0, gather_demonstrations(training, tasks, teacher))
    demonstrations = list(run.episodes("warm_start"))
    if batches := plan_batches(demonstrations, config, training.model.shares_prefixes):
        training.sampler.make_room()
    for _ in imitate(training, batches):
        pass
    state.demonstrations = min(len(demonstrations), state.warm_start_batches * config.warm_start.batch_size)
    state.warm_start_tokens, state.warm_start_seconds = state.trained_tokens, training.seconds
    state.warm_start_done = True
    training.learner.forget_moments()
    training.learner.save_weights(run.folder / checkpoint.WARM_START)
    training.save()


def gather_demonstrations(
    training: Training, tasks: Sequence[Task], teacher: Endpoint | None
) -> list[Episode]:
    sampler, settings = training.sampler, training.config.warm_start
    if not settings.demonstrations:
        logger.info("No SFT: it is turned off.")
        return []
    taught = training.run.folder / TEACHER if teacher else settings.episodes
    if not taught and not sampler.has_demonstration:
        logger.info("No SFT: there is no demonstration.")
        return []
    if settings.probe_tasks and _is_capable(training, tasks):
        return []
    if not taught:
        shown = _successes(training, sampler.with_demonstration(tasks), sampler.demonstrate)
        _warn_of_long_replies(shown, training.config.limits)
        return shown
    if teacher:
        asked = shuffled(tasks, training.config.seed, "teacher")[: settings.demonstrations]
        sampler.ask_teacher(teacher, asked, taught, training.progress)
    found = read_successes(taught, tasks)
    stored = {id: episode for id, (_, episode) in found.items()}

    def replay(some: Sequence[Task]) -> list[Episode]:
        return sampler.replay(stored, [found[task.id][0] for task in some])

    return _successes(training, [task for task in tasks if task.id in found], replay)


def _is_capable(training: Training, tasks: Sequence[Task]) -> bool:
    """Count successes, since rewards that differ by a penalty for format say little of the task."""
    config, settings = training.config, training.config.warm_start
    probed = mixed(tasks, config.mixture, config.seed, "probe")[: settings.probe_tasks]
    episodes: list[Episode] = []

    def collect(episode: Episode) -> None:
        episodes.append(episode)
        training.progress("Probing the model", len(episodes), len(probed) * config.rl.group_size)

    training.sampler.sample("train", probed, config.rl.group_size, config.rl.temperature, None, collect)
    report_failures(episodes, "the probe before SFT", "of the probe")
    solved = len({episode.task_id for episode in episodes if episode.reward and episode.reward.success})
    capable = solved / len(probed) >= settings.probe_share
    verdict = "there is no SFT" if capable else "it needs SFT"
    logger.info("The model solved %d of %d tasks at least once, so %s.", solved, len(probed), verdict)
    return capable


def _successes(
    training: Training, tasks: Sequence[Task], play: Callable[[Sequence[Task]], list[Episode]]
) -> list[Episode]:
    """Play demonstrations through the agent loop, until enough have succeeded."""
    wanted = min(training.config.warm_start.demonstrations, len(tasks))
    # A demonstration that fails nine times in ten is not worth a search through every task.
    untried = mixed(tasks, training.config.mixture, training.config.seed, "demonstrations")[: 10 * wanted]
    kept: list[Episode] = []
    dropped: list[Episode] = []
    while untried and len(kept) < wanted:
        count = min(_CHUNK, wanted - len(kept))
        for episode in play(untried[:count]):
            (kept if episode.reward and episode.reward.success else dropped).append(episode)
        untried = untried[count:]
        training.progress("Demonstrations", len(kept) if untried else wanted, wanted)
    failures = Counter(each.error or f"it stopped as `{each.stop}` without success" for each in dropped)
    cause = failures.most_common(1)[0][0] if failures else ""
    if not kept:
        raise OutriderError(
            f"no demonstration succeeded, mostly because {cause}: "
            "mend it, or set warm_start.demonstrations = 0"
        )
    warn_of_failed_demonstrations(dropped, "of the demonstration")
    others = f" ({failures.total()} others were dropped, mostly because {cause})" if failures else ""
    logger.info("SFT on %d demonstrations%s.", len(kept), others)
    return kept


def _warn_of_long_replies(shown: Sequence[Episode], limits: Limits) -> None:
    # A summary's tokens look like a reply's, and have a limit of their own.
    if limits.max_reply_tokens and limits.context != "summary":
        longest = max((len(span.ids) for each in shown for span in each.spans if span.sampled), default=0)
        if longest > limits.max_reply_tokens:
            logger.warning(
                "The demonstrations have replies of up to %d tokens, and the model is cut off at %d: "
                "raise limits.max_reply_tokens.",
                *(longest, limits.max_reply_tokens),
            )


_MEND = "run `outrider eval` with --split train on the same environment and data"


def read_successes(folder: Path, tasks: Sequence[Task]) -> dict[str, tuple[Rollout, Episode]]:
    """Return an evaluation's first clean success on each of these tasks, with the rollout that it was."""
    run = Run(folder)
    if run.manifest["kind"] != "eval":
        raise OutriderError(f"warm_start.episodes = {folder} is not an evaluation: {_MEND}")
    played = {pair for split in SPLITS for pair in run.task_digests(split).items()}
    same = {task.id: task for task in tasks if (task.id, task_digest(task)) in played}
    if not same:
        raise OutriderError(f"warm_start.episodes = {folder} played none of the train tasks: {_MEND}")
    found: dict[str, tuple[Rollout, Episode]] = {}
    for episode in run.episodes():
        is_clean = episode.reward and episode.reward.success and not episode.bad_calls
        if is_clean and (task := same.get(episode.task_id)) and task.id not in found:
            rollout = plan_rollouts([task], episode.sample + 1, run.manifest["identity"]["seed"])[-1]
            found[task.id] = rollout, episode
    if not found:
        raise OutriderError(f"{folder} has no success on a train task: choose a stronger teacher")
    return found
