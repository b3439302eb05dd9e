"""The rollouts of one task at one step, and what training made of each."""

from dataclasses import dataclass

from pydantic import ValidationError

from outrider.core.episode import Episode
from outrider.training.advantages import episode_advantages, span_advantages
from outrider.training.config import Rl
from outrider.viewer.listing import Entry
from outrider.viewer.runs import ShownRun

MOST_ROLLOUTS = 64


@dataclass(frozen=True)
class Rollout:
    """`trained` holds the indexes of the spans that carried loss. If none did, `untrained` says why."""

    entry: Entry
    episode: Episode
    advantage: float | None
    trained: frozenset[int]
    untrained: str


def rollouts(run: ShownRun, entries: list[Entry]) -> list[Rollout]:
    """Advantages are not stored. They are worked out again as the trainer does, with the run's settings."""
    found = [(entry, episode) for entry in entries if (episode := run.catalogue.episode(entry))]
    rl = _settings(run)
    is_rl = bool(found) and entries[0].phase == "rl"
    advantages = episode_advantages([episode for _, episode in found], rl) if is_rl else [None] * len(found)
    kl_trains = bool(rl.kl) and (any(advantages) or not rl.drop_equal_groups)
    return [
        _rollout(entry, episode, advantage, kl_trains)
        for (entry, episode), advantage in zip(found, advantages, strict=True)
    ]


def _settings(run: ShownRun) -> Rl:
    stored = run.manifest.config.get("rl")
    known = stored.items() if isinstance(stored, dict) else ()
    try:
        return Rl.model_validate({name: value for name, value in known if name in Rl.model_fields})
    except ValidationError:
        return Rl()


def _rollout(entry: Entry, episode: Episode, advantage: float | None, kl_trains: bool) -> Rollout:
    trained = frozenset(at for at, span in enumerate(episode.spans) if span.sampled)
    untrained = ""
    if entry.phase not in ("rl", "warm_start", "guide"):
        untrained = "evaluations are not trained on"
    elif episode.reward is None:
        untrained = "an error is left out of the loss"
    elif any(span.reward is not None for span in episode.spans):
        # Each move is set against the others at its state, so the episode has no advantage of its own.
        advantage, trained = None, frozenset(span_advantages([episode])[0])
        untrained = "" if trained else "the candidates at each state earned the same"
    elif entry.phase == "rl" and not (advantage or kl_trains):
        untrained = "its advantage is 0"
    return Rollout(entry, episode, advantage, frozenset() if untrained else trained, untrained)
