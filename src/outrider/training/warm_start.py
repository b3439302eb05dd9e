"""The warm start's material: demonstrations that succeed, in batches that fit the budget."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress
from outrider.core.task import Task
from outrider.training.config import TrainConfig
from outrider.training.order import batch_at, shuffled
from outrider.training.packing import Pack, count_tokens, episode_rows, pack_rows
from outrider.training.sources import EpisodeSource

logger = logging.getLogger(__name__)
_CHUNK = 64


def demonstrate(
    source: EpisodeSource, tasks: Sequence[Task], config: TrainConfig, progress: Progress
) -> list[Episode]:
    """Play the environment's demonstration through the agent loop, until enough have succeeded."""
    wanted = min(config.warm_start.demonstrations, len(tasks))
    if not wanted or not source.has_demonstration:
        logger.info("No warm start: %s.", "there is no demonstration" if wanted else "it is turned off")
        return []
    # A demonstration that fails nine times in ten is not worth a search through every task.
    untried = shuffled(tasks, config.seed, "demonstrations")[: 10 * wanted]
    kept: list[Episode] = []
    failures: Counter[str] = Counter()
    while untried and len(kept) < wanted:
        count = min(_CHUNK, wanted - len(kept))
        for episode in source.demonstrate(untried[:count]):
            if episode.reward and episode.reward.success:
                kept.append(episode)
            else:
                failures[episode.error or f"it stopped as `{episode.stop}` without success"] += 1
        untried = untried[count:]
        progress("Demonstrations", len(kept) if untried else wanted, wanted)
    cause = failures.most_common(1)[0][0] if failures else ""
    if not kept:
        raise OutriderError(
            f"no demonstration succeeded, mostly because {cause}: "
            "mend it, or set warm_start.demonstrations = 0"
        )
    dropped = f" ({failures.total()} others were dropped, mostly because {cause})" if failures else ""
    logger.info("Warm start on %d demonstrations%s.", len(kept), dropped)
    return kept


def plan_batches(demonstrations: Sequence[Episode], config: TrainConfig, share: bool) -> list[list[Pack]]:
    """Pack each batch, and stop at the warm start's share of a token budget."""
    settings = config.warm_start
    allowed = (config.budget.tokens or math.inf) * settings.budget_share
    batches = []
    for number in range(settings.epochs * math.ceil(len(demonstrations) / settings.batch_size)):
        episodes = batch_at(demonstrations, settings.batch_size, number, config.seed, "warm start")
        rows = [row for episode in episodes for row in episode_rows(episode, advantage=1.0)]
        packs = pack_rows(rows, config.pass_tokens, share)
        allowed -= count_tokens(packs)
        if allowed < 0:
            logger.info("The token budget leaves room for %d batches of the warm start.", number)
            break
        batches.append(packs)
    return batches


def learning_rate(peak: float, batch: int, batches: int) -> float:
    """Rise over the first twentieth, hold, and fall in a line over the second half."""
    return peak * min((batch + 1) / math.ceil(batches / 20), 1, 2 * (batches - batch) / batches)
