"""The two kinds of policy: one continues token ids, and the other continues a conversation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from outrider.core.messages import Message
from outrider.core.tools import Tool

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat

DEFAULT_REPLY_TOKENS = 512


@dataclass(frozen=True)
class Sampling:
    """How to sample one reply. There is no top-k or top-p, which would bias training's ratios."""

    temperature: float = 1.0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    seed: int = 0
    pattern: str | None = None
    """A regular expression for the whole reply. Only greedy decoding has one, so RL is not biased."""
    turn: int = 0
    """The replies that the agent has given. A prompt's own assistant messages are not among them."""


@dataclass(frozen=True)
class Completion:
    """Sampled ids, the end token among them, with their log-probabilities at the sampling temperature.

    One that the back end did not give, or gave for another temperature, is None.
    """

    ids: list[int]
    logprobs: list[float | None] | None
    finish: Literal["end", "stop", "length"]
    version: int | None = None


@dataclass(frozen=True)
class Reply:
    """An assistant message, whether a length limit cut it off, and what it cost."""

    message: Message
    cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Policy:
    """What writes the agent's messages. Episodes record tokens if it has a `format`."""

    format: "ChatFormat | None" = None
    window: int | None = None
    number_format: str | None = None
    needs_whole_history = False
    """Whether it gives set replies in order, so that it can't write a summary and needs nothing dropped."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def fingerprint(self) -> str:
        """Identify the model, so that a run refuses to resume with another."""
        return self.name

    def reserve(self, episodes: int) -> None:
        """Hear that this many more episodes are in flight; a negative number releases them."""

    def rest(self) -> None:
        """Hear that this episode may make no call for a long while."""

    async def disconnect(self) -> None:
        """Drop what is tied to the running event loop. The policy stays usable."""


class TokenPolicy(Policy, ABC):
    """Token in, token out: the only kind whose episodes RL can train on."""

    format: "ChatFormat"

    @abstractmethod
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        """Continue the prompt, or raise `PolicyError` or `ContextFullError`."""

    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        """Return the log-probability of each given token at temperature 1. Not every policy can."""
        raise NotImplementedError

    @property
    def gives_logprobs(self) -> bool:
        return type(self).logprobs is not TokenPolicy.logprobs


class ChatPolicy(Policy, ABC):
    """Messages in, a message out."""

    @abstractmethod
    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        """Write the next message, or raise `PolicyError` or `ContextFullError`."""
