"""What a pool needs of anything that serves its model. `engine` and `servers` have the token back ends."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.core.errors import ContextFullError, OutriderError
from outrider.inference.connection import UNAVAILABLE
from outrider.inference.endpoint import Endpoint, TokenBudget
from outrider.inference.policy import DEFAULT_REPLY_TOKENS, Completion, Sampling

if TYPE_CHECKING:
    from outrider.models.adapter import Adapter


@dataclass(frozen=True, eq=False)
class Weights:
    """One publication. Version numbers may recur, so caches are keyed by `salt`, which never does."""

    version: int = 0
    adapter: "Adapter | None" = None
    replaced: bool = False
    """Whether a trainer has overwritten the base weights, in its own engines or through `folder`."""
    folder: Path | None = None
    """A whole model, which each server reads in place of its base weights."""
    salt: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def is_original(self) -> bool:
        return self.adapter is None and not self.replaced


class Backend:
    """A method raises `TransientError` if it is out of reach, and `OutriderError` if it refuses."""

    address: str | None = None
    window: int | None = None
    can_restart = True
    """Whether someone else may start it afresh, with the weights that lie on its disk."""

    async def ping(self) -> None:
        """See that it answers, in a way that is quick even when it is busy."""

    async def check(self, weights: Weights) -> None:
        """See that it serves the model that these weights belong to, and learn its window."""

    def vet(self, weights: Weights) -> None:
        """Refuse weights that it could never serve, without asking it."""

    async def load(self, weights: Weights) -> None:
        """Make it ready to serve these weights."""

    async def unload(self, weights: Weights, kept: Weights) -> None:
        """Free what `load` took, unless `kept` needs it too."""

    def reserve(self, episodes: int) -> None:
        """Hear that this many more episodes are placed here; a negative number releases them."""

    async def disconnect(self) -> None:
        """End the calls in flight. The back end stays usable."""


class TokenBackend(Backend, ABC):
    @abstractmethod
    async def generate(self, prompt: Sequence[int], sampling: Sampling, weights: Weights) -> Completion:
        """Continue the prompt with weights that are loaded."""

    def _within_window(self, prompt: Sequence[int], sampling: Sampling) -> Sampling:
        """Always set the reply's limit: servers' defaults are 16, 128 and none."""
        longest = sampling.max_tokens or DEFAULT_REPLY_TOKENS
        if self.window is not None:
            longest = min(longest, self.window - len(prompt))
        if longest < 1:
            raise ContextFullError
        return replace(sampling, max_tokens=longest)


class ChatBackend(Backend):
    """A plain chat endpoint, which gives no tokens."""

    def __init__(self, url: str, model: str, api_key: str | None, budget: TokenBudget) -> None:
        # The pool makes the further attempts, since it can make them elsewhere.
        self.endpoint = Endpoint(model, url, api_key=api_key, attempts=1)
        self.endpoint.budget, self.address = budget, self.endpoint.address

    async def ping(self) -> None:
        """Spend no tokens. Many endpoints list no models, so nearly any answer will do."""
        response = await self.endpoint.connection.request("models")
        if response.status in UNAVAILABLE:
            raise self.endpoint.connection.failure(response)

    def vet(self, weights: Weights) -> None:
        if not weights.is_original:
            raise OutriderError(
                f"{self.address} is a chat endpoint, which takes no weights and gives no tokens to version: "
                "serve the model with the embedded engine, vLLM or SGLang"
            )

    async def disconnect(self) -> None:
        await self.endpoint.disconnect()
