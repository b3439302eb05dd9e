"""Reading a run's episodes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from outrider.core.episode import Episode
from outrider.rollouts.store import Run


def read_episodes(
    run: str | Path, phase: Literal["eval", "warm_start", "rl", "dev"] | None = None, step: int | None = None
) -> Iterator[Episode]:
    """Yield stored episodes, even while the run is going. A training's default phase is `rl`."""
    stored = Run(run)
    return stored.episodes(phase or ("eval" if stored.manifest["kind"] == "eval" else "rl"), step)
