"""Reading a run's episodes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError, suggest
from outrider.runs.store import Run

Phase = Literal["eval", "warm_start", "rl", "guide", "dev"]


def read_episodes(run: str | Path, phase: Phase | None = None, step: int | None = None) -> Iterator[Episode]:
    """Yield stored episodes, even while the run is going. A training's default phase is `rl`."""
    stored = Run(run)
    return stored.episodes(_phase_of(stored, phase), step)


class Selection:
    """One phase's episodes, or one step's, each with its step. A choice that holds none is refused."""

    def __init__(self, run: Run, phase: str | None, step: int | None) -> None:
        self.run, self.phase, self.step = run, _phase_of(run, phase), step
        counts = run.select("SELECT phase, step, count(*) FROM episodes GROUP BY phase, step")
        steps = {number: count for its_phase, number, count in counts if its_phase == self.phase}
        self.count = sum(steps.values()) if step is None else steps.get(step, 0)
        if not counts:
            raise OutriderError(f"{run.folder} has no episodes yet: let it play some first")
        if not steps:
            phases = ", ".join(sorted({row[0] for row in counts}))
            raise OutriderError(f"{run.folder} has no {self.phase} episodes: choose a --phase from {phases}")
        if not self.count:
            raise OutriderError(
                f"{run.folder} has no {self.phase} episodes at step {step}: "
                f"its first is {min(steps)} and its last is {max(steps)}"
            )

    def __iter__(self) -> Iterator[tuple[int, Episode]]:
        return self.run.episodes_with_steps(self.phase, self.step)


def _phase_of(run: Run, phase: str | None) -> str:
    if phase and phase not in get_args(Phase):
        raise OutriderError(f"there is no phase {phase!r}: {suggest(phase, get_args(Phase))}")
    return phase or ("eval" if run.manifest["kind"] == "eval" else "rl")
