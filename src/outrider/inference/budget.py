"""The budget that paid calls share."""

from collections.abc import Callable
from dataclasses import dataclass

from outrider.core.errors import PolicyError

DEFAULT_TOKEN_BUDGET = 20_000_000


@dataclass
class TokenBudget:
    """Prompt and completion tokens together. Calls that are in flight at the limit still finish."""

    limit: int = DEFAULT_TOKEN_BUDGET
    spent: int = 0
    save: Callable[[int], object] | None = None

    def check(self) -> None:
        if self.spent >= self.limit:
            raise PolicyError(
                f"{self.spent:,} tokens are spent, of {self.limit:,}: raise --token-budget to go on"
            )

    def spend(self, tokens: int) -> None:
        self.spent += tokens
        if self.save:
            self.save(self.spent)
