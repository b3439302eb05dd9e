"""Failed episodes are left out of training, and never in silence."""

import logging
from collections import Counter
from collections.abc import Sequence

from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError
from outrider.training.state import TrainState

logger = logging.getLogger(__name__)


def report_failures(episodes: Sequence[Episode], whole: str, place: str) -> None:
    """Warn of some failures at a `place`, and stop if the `whole` failed."""
    if episodes and all(episode.error for episode in episodes):
        raise OutriderError(f"every episode of {whole} failed, mostly with: {_commonest_error(episodes)}")
    warn_of_failures(episodes, place)


def warn_of_failures(episodes: Sequence[Episode], place: str) -> None:
    if failed := [episode for episode in episodes if episode.error]:
        cause = _commonest_error(failed)
        logger.warning("%d episodes %s failed and are left out, mostly with: %s", len(failed), place, cause)


def warn_of_failed_demonstrations(episodes: Sequence[Episode], place: str) -> None:
    """A demonstration may give up on a task, which is a policy's error and no fault."""
    warn_of_failures([episode for episode in episodes if episode.stop is not Stop.POLICY_ERROR], place)


def why_nothing_was_learned(state: TrainState) -> str:
    """Return nothing if the weights have learned. An update on equal rewards alone teaches them nothing."""
    if state.demonstrations or (state.updates and state.steps_without_update < state.steps):
        return ""
    if state.steps:
        why = f"none of the {state.steps} RL steps had a gradient, as when all of a group's rewards are equal"
        mend = "add a demonstration, or change the tasks or the reward"
    else:
        why, mend = "the budget left no RL step", "raise it"
    return f"the model learned nothing, since there was no SFT and {why}: {mend}"


def _commonest_error(episodes: Sequence[Episode]) -> str | None:
    return Counter(episode.error for episode in episodes).most_common(1)[0][0]
