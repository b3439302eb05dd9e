"""The loop of SFT, on an environment's demonstrations or on chats. Its settings are `warm_start`."""

import logging
import math
from collections.abc import Iterator, Sequence

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.training.config import TrainConfig
from outrider.training.context import Fitting
from outrider.training.packing import Pack, count_tokens, episode_rows, pack_rows
from outrider.training.task_samplers import batch_at

logger = logging.getLogger(__name__)
BATCHES_PER_CHECKPOINT = 8


def plan_batches(episodes: Sequence[Episode], config: TrainConfig, share: bool) -> list[list[Episode]]:
    """Stop at SFT's share of a token budget."""
    settings, budget = config.warm_start, config.budget.tokens
    batches, spent = [], 0
    for number in range(settings.epochs * math.ceil(len(episodes) / settings.batch_size)):
        batch = batch_at(episodes, settings.batch_size, number, config.seed, "warm start")
        if (
            budget
            and (spent := spent + count_tokens(pack_episodes(batch, config, share)))
            > budget * settings.budget_share
        ):
            logger.info("The token budget leaves room for %d batches of SFT.", number)
            break
        batches.append(batch)
    return batches


def imitate(fitting: Fitting, batches: Sequence[Sequence[Episode]]) -> Iterator[None]:
    """Train on the batches that the state has not reached, while there is time, and yield after each."""
    model, state, config = fitting.model, fitting.state, fitting.config
    deadline = 60 * (config.budget.minutes or math.inf) * config.warm_start.budget_share
    untrained = None if state.warm_start_batches else model.version
    while (number := state.warm_start_batches) < len(batches) and fitting.seconds < deadline:
        fitting.progress("SFT", number, len(batches))
        rate = learning_rate(config.warm_start.learning_rate, number, len(batches))
        packs = pack_episodes(batches[number], config, model.shares_prefixes)
        loss = fitting.learner.imitate(packs, len(batches[number]), rate)
        state.warm_start_batches += 1
        state.trained_tokens += count_tokens(packs)
        metrics = {"loss": loss if math.isfinite(loss) else None, "trained_tokens": state.trained_tokens}
        fitting.record("warm_start", number + 1, [], metrics)
        if model.version != untrained:
            if state.warm_start_batches % (BATCHES_PER_CHECKPOINT * config.checkpoint_every) == 0:
                fitting.save()
            yield
    fitting.progress("SFT", len(batches), len(batches))
    if state.warm_start_batches and model.version == untrained:
        raise OutriderError('no gradient of SFT was finite: set precision = "fp32", or check the model')


def pack_episodes(episodes: Sequence[Episode], config: TrainConfig, share: bool) -> list[Pack]:
    rows = (row for episode in episodes for row in episode_rows(episode, advantage=1.0))
    return pack_rows(rows, config.pass_tokens, share)


def learning_rate(peak: float, batch: int, batches: int) -> float:
    """Rise over the first twentieth, hold, and fall in a line over the second half."""
    return peak * min((batch + 1) / math.ceil(batches / 20), 1, 2 * (batches - batch) / batches)
