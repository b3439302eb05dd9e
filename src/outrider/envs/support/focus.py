"""The closed loop: a run's failures decide how often each kind of scenario comes up next."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import outrider
from outrider import OutriderError

EVEN_SHARE = 0.3
"""This share is spread over all kinds, so that what was learned is not forgotten."""


def shares_after(run: Path, kinds: Sequence[str]) -> list[float]:
    """Return each kind's share of new scenarios, in proportion to its failure rate in the run."""
    scored, failed = Counter[str | None](), Counter[str | None]()
    for episode in chain(outrider.read_episodes(run), outrider.read_episodes(run, "dev")):
        if episode.task_id.startswith("test-"):
            raise OutriderError(
                f"focus={run} was played on the test split, which must not steer training: "
                "evaluate with --split dev"
            )
        if episode.reward:
            scored[episode.topic] += 1
            failed[episode.topic] += not episode.reward.success
    if not any(scored[kind] for kind in kinds):
        raise OutriderError(
            f"focus={run} has no scored episode of these kinds: "
            "give a run of `outrider eval support --split dev`"
        )
    # A kind that the run never met may be failing too.
    rates = [failed[kind] / scored[kind] if scored[kind] else 0.5 for kind in kinds]
    if not (total := sum(rates)):
        return [1 / len(kinds)] * len(kinds)
    return [EVEN_SHARE / len(kinds) + (1 - EVEN_SHARE) * rate / total for rate in rates]
