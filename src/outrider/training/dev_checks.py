"""Greedy checks on dev, which choose the checkpoint to keep."""

import logging
from collections.abc import Callable, Sequence

from outrider.core.display import percent
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.evaluation.summary import Summary, summarise
from outrider.runs.store import Run
from outrider.training import checkpoint
from outrider.training.context import Training
from outrider.training.failures import report_failures
from outrider.training.learner import Learner
from outrider.training.state import DevCheck

logger = logging.getLogger(__name__)


def check_dev(training: Training, tasks: Sequence[Task]) -> None:
    """Evaluate the model as it is now, and keep it if it is the best so far.

    If it has been checked already, as on resuming, only the episodes that failed are played.
    """
    state = training.state
    earlier = [*training.run.episodes("dev", state.steps)] if state.checked_step == state.steps else None
    episodes = [episode for episode in earlier or () if not episode.error]
    if episodes == earlier:
        return
    scored_ids = {episode.task_id for episode in episodes}

    def collect(episode: Episode) -> None:
        episodes.append(episode)
        training.progress("Checking on dev", len(episodes), len(tasks))

    if missing := [task for task in tasks if task.id not in scored_ids]:
        training.sampler.publish()
        training.sampler.sample("dev", missing, 1, 0.0, None, collect)
    report_failures(episodes, "the check on dev", "on dev")
    summary = summarise(episodes)
    if summary.success_rate is not None:
        state.dev_checks = [check for check in state.dev_checks if check.step != state.steps]
        rates = {
            name: part.success_rate for name, part in summary.by_topic.items() if training.config.mixture
        }
        state.dev_checks.append(DevCheck(step=state.steps, environments=rates, **summary.model_dump()))
        scored = summary.episodes - summary.errors
        each = "".join(f", {name} {percent(rate)}" for name, rate in rates.items())
        logger.info(
            "dev at step %d: success %s of %d%s", state.steps, percent(summary.success_rate), scored, each
        )
    best = max(state.dev_checks, key=lambda check: check.merit, default=None)
    if best is None or best.step == state.steps:
        state.kept_step = state.steps
        training.learner.save_weights(training.run.folder / checkpoint.BEST)
    if episodes:
        kept = state.kept_step == state.steps
        training.record("dev", state.steps, episodes, summary.model_dump(mode="json") | {"kept": kept})
    state.checked_step = state.steps
    training.save()


def restart_dev_checks(run: Run, learner: Learner, check: Callable[[], Summary | None]) -> None:
    """After a run's data has changed, leave its kept checkpoint one check, made on the new data.

    Later checks compete with that one alone. `check` evaluates the learner's model, if there is a dev split.
    """
    state = learner.restore(run.folder)
    if not state.dev_checks:
        return
    learner.model.load_weights(run.folder / checkpoint.BEST)
    summary = check()
    learner.restore(run.folder)
    state.dev_checks = [DevCheck(step=state.kept_step, **summary.model_dump())] if summary else []
    if state.checked_step == state.steps and any(each.error for each in run.episodes("dev", state.steps)):
        # Playing only its failed episodes again would mix the old data with the new.
        state.checked_step = state.steps - 1 if state.steps else None
    learner.save(run.folder, state)
