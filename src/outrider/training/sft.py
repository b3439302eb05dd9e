"""`sft`: supervised fine-tuning on a file of chats, with no environment."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from outrider.core.digest import digest
from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.devices import named_device
from outrider.models.model import LanguageModel
from outrider.runs.store import RUN, Run
from outrider.training import checkpoint
from outrider.training.chats import Chat, as_episode, read_chats
from outrider.training.config import ConfigSource, TrainConfig
from outrider.training.context import Fitting
from outrider.training.distributed import join_processes
from outrider.training.dry_run import choose_model, require_memory
from outrider.training.imitation import BATCHES_PER_CHECKPOINT, imitate, pack_episodes, plan_batches
from outrider.training.learner import Learner, follow, load_model
from outrider.training.task_samplers import shuffled
from outrider.training.trackers import check_trackers, tracking
from outrider.training.trainer import describe_training

logger = logging.getLogger(__name__)
_HELD_OUT = 10
"""One chat in this many."""
_FOR_RL = {"rl", "sampler", "ray", "mixture"}


class LossCheck(BaseModel):
    """The mean loss of a token of the validation chats' replies, in nats, after some batches."""

    step: int
    loss: float | None


class SftResult(BaseModel):
    """`RUN/adapter` has the weights after `kept_batch`, whose validation loss was the lowest."""

    chats: int = 0
    validation_chats: int = 0
    batches: int = 0
    trained_tokens: int = 0
    seconds: float = 0.0
    kept_batch: int = 0
    validation: list[LossCheck] = []


def sft(
    chats: str | Path,
    model: str | Path | None = None,
    *,
    out: str | Path,
    validation: str | Path | None = None,
    config: ConfigSource = None,
    progress: Progress = no_progress,
) -> SftResult:
    """Fine-tune a model on a file of chats. The same call again goes on from the last checkpoint.

    With no `validation` file, a tenth of the chats are held out. Give `out` to `train` as its model for RL.
    """
    asked, folder = TrainConfig.load({"warm_start.budget_share": 1}, config), Path(out)
    model, settings = choose_model(model, asked), asked.sized_for(named_device(asked.device))
    with join_processes(settings.parallel, settings.device) as processes, ExitStack() as stack:
        if not processes.is_leader:
            follow(processes)
            return SftResult()
        RUN.check_writable(folder)
        _check_settings(asked)
        splits = _split(
            read_chats(Path(chats)), read_chats(Path(validation)) if validation else None, settings
        )
        require_memory(model, settings, processes.size)
        loaded = load_model(model, settings, processes)
        train, held_out = (_episodes(found, loaded, settings, progress) for found in splits)
        details = describe_training(str(model), loaded, settings) | {"interface": _interface(splits[0])}
        identity, defaults = _identity(splits, loaded, settings), TrainConfig().identity()
        run = stack.enter_context(Run.writing(folder, "sft", identity, details, defaults))
        learner = Learner(loaded, settings, processes)
        update_trackers = stack.enter_context(tracking(run, settings.trackers))
        state = learner.restore(folder)
        return _fit(Fitting(run, learner, settings, state, progress, update_trackers), train, held_out)


def _check_settings(config: TrainConfig) -> None:
    check_trackers(config.trackers)
    unused = sorted(config.model_fields_set & _FOR_RL) + ["budget.steps"] * (config.budget.steps is not None)
    for_episodes = config.warm_start.model_fields_set & {
        "demonstrations",
        "episodes",
        "probe_tasks",
        "probe_share",
    }
    for name in [*unused, *(f"warm_start.{name}" for name in sorted(for_episodes))]:
        logger.warning("%s has no effect on chats.", name)


def _split(chats: list[Chat], given: list[Chat] | None, config: TrainConfig) -> tuple[list[Chat], list[Chat]]:
    """Chats with the same opening stay together, or the validation loss would reward memory."""

    def opening(chat: Chat) -> str:
        # A greeting before the user speaks, or an example with no weight, may open every chat.
        asked = next((at for at, message in enumerate(chat.messages) if message.role == "user"), 0)
        return digest(chat.messages[: next((at for at in chat.trained if at > asked), chat.trained[0])])

    if given is not None:
        if shared := {*map(opening, chats)} & {*map(opening, given)}:
            logger.warning(
                "%d validation chats open as a training chat does, which flatters them.", len(shared)
            )
        return chats, given
    openings = [*map(opening, chats)]
    counts = Counter(openings)
    distinct = shuffled(sorted(counts), config.seed, "validation")
    # An opening as common as "Hi" would take most of the chats with it.
    rare = [each for each in distinct if _HELD_OUT * counts[each] <= len(chats)]
    held = {*rare[: min(len(distinct) // _HELD_OUT, config.dev.tasks)]}
    if not held and config.dev.tasks:
        logger.info("There are under %d distinct chats, so none is held out for validation.", _HELD_OUT)
    train, held_out = (
        [chat for chat, each in zip(chats, openings, strict=True) if (each in held) == is_held]
        for is_held in (False, True)
    )
    return train, held_out


def _episodes(
    chats: Sequence[Chat], model: LanguageModel, config: TrainConfig, progress: Progress
) -> list[Episode]:
    window = min(config.limits.max_context_tokens, model.window or config.limits.max_context_tokens)
    episodes = []
    for number, chat in enumerate(chats):
        episodes.append(as_episode(chat, f"chat {number + 1}", model.format, window))
        progress("Reading chats", number + 1, len(chats))
    if cut := [chat for chat, each in zip(chats, episodes, strict=True) if each.stop is Stop.CONTEXT_LIMIT]:
        mend = "shorten them" if window == model.window else "raise limits.max_context_tokens"
        if not any(episode.spans for episode in episodes):
            raise OutriderError(f"no reply fits in {window:,} tokens, as at {cut[0].place}: {mend}")
        logger.warning(
            "%d chats pass %d tokens, such as %s. Replies that do not fit are left out: %s.",
            *(len(cut), window, cut[0].place, mend),
        )
    return [episode for episode in episodes if episode.spans]


def _interface(chats: Sequence[Chat]) -> dict[str, Any]:
    """An export names the instructions and the tools, if every chat has the same."""
    instructions = {chat.messages[0].content if chat.messages[0].role == "system" else "" for chat in chats}
    tools = [{"type": "function", "function": tool} for tool in chats[0].tools]
    return {
        "instructions": instructions.pop() if len(instructions) == 1 else "",
        "tools": tools if all(chat.tools == chats[0].tools for chat in chats) else None,
    }


def _identity(splits: Sequence[Sequence[Chat]], model: LanguageModel, config: TrainConfig) -> dict[str, Any]:
    train, held_out = (digest([digest(*chat[1:]) for chat in chats]) for chats in splits)
    fingerprints = {"chats": train, "validation chats": held_out, "model": model.fingerprint()}
    settings = {name: value for name, value in config.identity().items() if name not in _FOR_RL}
    return {"environment": "chats", "options": {}, "fingerprints": fingerprints, **settings}


def _fit(fitting: Fitting, train: Sequence[Episode], held_out: Sequence[Episode]) -> SftResult:
    run, state, config = fitting.run, fitting.state, fitting.config
    run.forget_after(dict.fromkeys(["warm_start", "validation"], state.warm_start_batches))
    if next(run.episodes("warm_start"), None) is None:
        run.add("warm_start", 0, train)
    batches = plan_batches(train, config, fitting.model.shares_prefixes)
    if not batches:
        raise OutriderError("the token budget leaves no room for one batch: raise it")
    epoch = math.ceil(len(train) / config.warm_start.batch_size)

    def is_due() -> bool:
        done = state.warm_start_batches
        return done % epoch == 0 or done % (BATCHES_PER_CHECKPOINT * config.dev.every) == 0

    if is_due():
        _check(fitting, held_out)
    for _ in imitate(fitting, batches):
        if is_due():
            _check(fitting, held_out)
    _check(fitting, held_out)
    fitting.learner.save_weights(run.folder / checkpoint.LAST)
    checks = _checks(run)
    return SftResult(
        chats=len(train),
        validation_chats=len(held_out),
        batches=state.warm_start_batches,
        trained_tokens=state.trained_tokens,
        seconds=state.seconds,
        kept_batch=_best(checks).step,
        validation=checks if held_out else [],
    )


def _check(fitting: Fitting, held_out: Sequence[Episode]) -> None:
    """Measure the model as it is now, unless that has been done, and keep it if it is the best so far."""
    done, checks = fitting.state.warm_start_batches, _checks(fitting.run)
    if checks and checks[-1].step == done:
        return
    # A check may replace the kept weights, so its batches must never be trained a second time.
    fitting.save()
    packs = pack_episodes(held_out, fitting.config, fitting.model.shares_prefixes)
    loss = fitting.learner.mean_loss(packs) if packs else math.nan
    check = LossCheck(step=done, loss=loss if math.isfinite(loss) else None)
    if held_out:
        logger.info("validation loss after %d batches: %.3f", done, loss)
    if is_kept := _best([*checks, check]) is check:
        fitting.learner.save_weights(fitting.run.folder / checkpoint.BEST)
    fitting.record("validation", done, [], {"loss": check.loss, "kept": is_kept})


def _checks(run: Run) -> list[LossCheck]:
    return [LossCheck(**metrics) for metrics in run.metrics("validation")]


def _best(checks: Sequence[LossCheck]) -> LossCheck:
    return min(checks, key=lambda check: (math.inf if check.loss is None else check.loss, -check.step))
