"""How far a training has come."""

from collections.abc import Iterator

from pydantic import BaseModel, Field

from outrider.core.display import Block, Shown, Table, number, percent

_STOPS = {
    "steps": "It used all its steps.",
    "tokens": "The token budget ended it.",
    "minutes": "The time budget ended it.",
    "no_signal": "It stopped early, with nothing to learn from.",
}
_LATEST_CHECKS = 8


def is_trustworthy(errors: int, episodes: int) -> bool:
    """Past a tenth, those that were scored say little about the whole."""
    return 10 * errors <= episodes


class DevCheck(BaseModel):
    """A greedy evaluation on the dev split. Step 0 is the model before any RL."""

    step: int
    success_rate: float
    mean_reward: float
    episodes: int
    errors: int
    environments: dict[str, float | None] = {}
    """In a mixture, each one's success rate."""

    @property
    def merit(self) -> tuple[bool, float, float, int]:
        """Order by success, reward and lateness. A check with many errors says little, so is last."""
        return is_trustworthy(self.errors, self.episodes), self.success_rate, self.mean_reward, self.step


class Visit(BaseModel):
    """A task's latest group: when it was played, its success rate, and whether its rewards differed."""

    step: int
    success: float
    signal: bool


class TaskMemory(BaseModel):
    """What the task sampler knows. Each ratio is a pool's recent share of groups with signal."""

    drawn: int = 0
    visits: dict[str, Visit] = {}
    exploit_ratio: float = 0.5
    explore_ratio: float = 0.5
    environments: dict[str, "TaskMemory"] = {}
    """In a mixture, that of each one's own sampler."""

    def fork(self) -> "TaskMemory":
        """Return a copy that a step may change."""
        parts = {name: part.fork() for name, part in self.environments.items()}
        return self.model_copy(update={"visits": dict(self.visits), "environments": parts})


class TrainState(BaseModel, Shown):
    """How far a training has come. `trained_tokens` and `seconds` include SFT."""

    demonstrations: int = 0
    warm_start_tokens: int = 0
    warm_start_seconds: float = 0.0
    steps: int = 0
    updates: int = 0
    trained_tokens: int = 0
    seconds: float = 0.0
    kept_step: int = 0
    dev_checks: list[DevCheck] = []
    stop: str = ""
    episodes: int = 0
    errors: int = 0
    """Of the `episodes` of RL and of the checks on dev, those that failed."""

    # Only a resume needs these. They are in a checkpoint, and in no report.
    warm_start_batches: int = Field(default=0, exclude=True, repr=False)
    warm_start_done: bool = Field(default=False, exclude=True, repr=False)
    steps_without_update: int = Field(default=0, exclude=True, repr=False)
    next_step_tokens: int = Field(default=0, exclude=True, repr=False)
    checked_step: int | None = Field(default=None, exclude=True, repr=False)
    teacher: str | None = Field(default=None, exclude=True, repr=False)
    """The fingerprint of the local teacher."""
    task_memory: TaskMemory = Field(default_factory=TaskMemory, exclude=True, repr=False)

    def blocks(self) -> Iterator[Block]:
        failed = (
            f" {self.errors} of {self.episodes} episodes failed, and were left out." if self.errors else ""
        )
        yield (
            f"Trained on {self.demonstrations} demonstrations, then {self.steps} RL steps "
            f"({self.updates} updates): {self.trained_tokens:,} tokens in {self.seconds / 60:.1f} minutes. "
            f"{_STOPS.get(self.stop, '')}{failed}"
        )
        latest = self.dev_checks[-_LATEST_CHECKS:]
        names = [*dict.fromkeys(name for check in self.dev_checks for name in check.environments)]
        if rows := [
            (
                f"Step {check.step}{' (kept)' * (check.step == self.kept_step)}",
                percent(check.success_rate),
                *(percent(check.environments.get(name)) for name in names),
                number(check.mean_reward, 3),
                check.episodes,
            )
            for check in self.dev_checks
            if check in latest or check.step in (0, self.kept_step)
        ]:
            yield Table(("Check on dev", "Success", *names, "Mean reward", "Episodes"), rows)
