"""What the budget decides: when RL stops, how long is left, and the learning rate."""

import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from outrider.training.config import TrainConfig
from outrider.training.context import Training
from outrider.training.state import TrainState

_FORMATS = {
    "reward": "+.2f",
    "success": ".0%",
    "entropy": ".3f",
    "signal": ".0%",
    "guided": ".0%",
    "rescued": ".0%",
    "invalid": ".1%",
    "teacher_kl": ".3f",
    "turn_reward": "+.2f",
    "abstained": ".0%",
    "gap": ".4f",
    "drift": ".4f",
    "explore_ratio": ".0%",
    "exploit_ratio": ".0%",
    "tried": ".0%",
}


class BudgetTracker:
    """Make it when this process begins its RL steps."""

    def __init__(self, training: Training) -> None:
        self._training, self._state, self._budget = training, training.state, training.config.budget
        self._began = self._state.steps, self._state.trained_tokens, training.seconds

    def stop_reason(self) -> str | None:
        state, budget = self._state, self._budget
        if budget.step_limit is not None and state.steps >= budget.step_limit:
            return "steps"
        if budget.tokens and state.trained_tokens + max(1, state.next_step_tokens) > budget.tokens:
            return "tokens"
        if budget.minutes and self._training.seconds >= 60 * budget.minutes:
            return "minutes"
        return "no_signal" if state.steps_without_update >= self._training.config.rl.patience else None

    def show_progress(self, *, has_ended: bool = False) -> None:
        percent = 100 if has_ended else min(99, int(100 * _share_spent(self._training.config, self._state)))
        self._training.progress("RL, % of its budget", percent, 100)

    def step_line(self, metrics: Mapping[str, Any]) -> str:
        limit, left = self._budget.step_limit, self._seconds_left()
        parts = [f"step {self._state.steps}" + (f"/{limit}" if limit else "")]
        parts += [
            f"{name} {metrics[name]:{form}}"
            for name, form in _FORMATS.items()
            if metrics.get(name) is not None
        ]
        rates = ((name, metrics.get(f"success/{name}")) for name in self._training.config.mixture)
        parts += [f"{name} {rate:.0%}" for name, rate in rates if rate is not None]
        parts.append(f"tokens {self._state.trained_tokens:,}")
        if math.isfinite(left):
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)

    def _seconds_left(self) -> float:
        """Project the pace so far on to the nearest budget."""
        state, budget, now = self._state, self._budget, self._training.seconds
        steps, tokens, seconds = self._began
        spent, left = now - seconds, [math.inf]
        if budget.step_limit is not None:
            left.append(spent / (state.steps - steps) * (budget.step_limit - state.steps))
        if budget.tokens and state.trained_tokens > tokens:
            left.append(spent / (state.trained_tokens - tokens) * (budget.tokens - state.trained_tokens))
        if budget.minutes:
            left.append(max(0, 60 * budget.minutes - now))
        return min(left)


_WARM_UP_UPDATES = 3


def learning_rate(config: TrainConfig, state: TrainState) -> float:
    """Return the rate for the step that follows `state`."""
    if config.rl.schedule == "constant":
        return config.rl.learning_rate
    warmed = min(1, (state.updates + 1) / _WARM_UP_UPDATES)
    return config.rl.learning_rate * warmed * max(0, 1 - _share_spent(config, state))


def _share_spent(config: TrainConfig, state: TrainState) -> float:
    """Measure RL's part of the nearest budget. The clock counts only alone, since no rerun repeats it."""
    budget, shares = config.budget, []
    if budget.step_limit:
        shares.append(state.steps / budget.step_limit)
    if budget.tokens:
        before = state.warm_start_tokens
        shares.append((state.trained_tokens - before) / max(1, budget.tokens - before))
    if budget.minutes and not shares:
        start = state.warm_start_seconds
        shares.append((state.seconds - start) / max(1e-9, 60 * budget.minutes - start))
    return max(shares, default=0.0)
