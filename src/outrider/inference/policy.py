"""A policy gives a reply to a prompt. One kind continues token ids, and another continues a conversation."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from outrider.core.environment import Environment, Script
from outrider.core.messages import Message
from outrider.core.tools import Tool

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat

DEFAULT_REPLY_TOKENS = 512


class Detour(NamedTuple):
    """Tokens of an earlier reply to begin with. The next may be any but the `barred` ones."""

    ids: tuple[int, ...]
    logprobs: tuple[float | None, ...]
    barred: tuple[int, ...] = ()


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
    grammar: str | None = None
    """A grammar in Lark, which the embedded engine keeps to at any temperature."""
    detour: Detour | None = None
    """How the reply must begin. Only the embedded engine takes one."""


@dataclass(frozen=True)
class Completion:
    """Sampled ids, the end token among them, with their log-probabilities at the sampling temperature.

    One that the back end did not give, or gave for another temperature, is None.
    """

    ids: list[int]
    logprobs: list[float | None] | None
    finish: Literal["end", "stop", "length"]
    version: int | None = None
    grammar: str | None = None
    """If one was kept to, each log-probability is among the tokens that it allowed."""


@dataclass(frozen=True)
class Reply:
    """An assistant message, whether a length limit cut it off, what it cost, and any sampled tokens."""

    message: Message
    cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    completion: Completion | None = None


ScriptMaker = Callable[[Environment], Script | None]
"""Makes an episode's script, once the episode is set up. None means that it has none for this task."""


@dataclass(frozen=True)
class Prompt:
    """One request for a reply, in each form that a policy may take it."""

    messages: Sequence[Message]
    tools: Sequence[Tool]
    sampling: Sampling
    must_answer: bool = False
    ids: Sequence[int] = ()
    """The messages as tokens, if the policy has a format. `read` then parses what is sampled after them."""
    read: Callable[[Completion], Message] | None = None
    follow: Callable[[ScriptMaker], Awaitable[Message]] | None = None
    """Runs the episode's script to its next action. Only the agent loop, which has the environment, can."""


class PolicySource(ABC):
    """What gives each episode its policy: a pool gives a place on a back end, and a policy gives itself."""

    @abstractmethod
    def lease(self) -> "AbstractContextManager[Policy]":
        """Give one episode its policy, to the block's end."""

    def reserve(self, episodes: int) -> None:  # noqa: B027
        """Hear that this many more episodes are in flight; a negative number releases them."""

    async def check_usable(self, error: str) -> None:  # noqa: B027
        """Hear that an episode failed at the model, and raise if all later ones would."""

    async def disconnect(self) -> None:  # noqa: B027
        """Drop what is tied to the running event loop. It stays usable."""


class Policy(PolicySource):
    """What writes the agent's messages. Episodes record tokens if it has a `format`."""

    format: "ChatFormat | None" = None
    window: int | None = None
    number_format: str | None = None
    needs_whole_history = False
    """Whether it gives set replies in order, so that it can't write a summary and needs nothing dropped."""
    is_demonstration = False
    """Whether it follows the environment's own script, and so has one reply to give and no model."""

    @abstractmethod
    async def reply(self, prompt: Prompt) -> Reply:
        """Write the next message, or raise `PolicyError` or `ContextFullError`."""

    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        """Return the log-probability of each given token at temperature 1. Not every policy can."""
        raise NotImplementedError

    @property
    def gives_logprobs(self) -> bool:
        return type(self).logprobs is not Policy.logprobs

    @property
    def name(self) -> str:
        return type(self).__name__

    def fingerprint(self) -> str:
        """Identify the model, so that a run refuses to resume with another."""
        return self.name

    def lease(self) -> "AbstractContextManager[Policy]":
        return nullcontext(self)

    def rest(self) -> None:
        """Hear that this episode may make no call for a long while."""


class TokenPolicy(Policy):
    """Token in, token out: the only kind whose episodes RL can train on."""

    format: "ChatFormat"

    async def reply(self, prompt: Prompt) -> Reply:
        assert prompt.read is not None
        completion = await self.generate(prompt.ids, prompt.sampling)
        message, cut_off = prompt.read(completion), completion.finish == "length"
        return Reply(message, cut_off, len(prompt.ids), len(completion.ids), completion)

    @abstractmethod
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        """Continue the ids."""


class ChatPolicy(Policy):
    """Messages in, a message out."""

    async def reply(self, prompt: Prompt) -> Reply:
        return await self.chat(prompt.messages, prompt.tools, prompt.sampling, must_answer=prompt.must_answer)

    @abstractmethod
    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        """Continue the conversation."""
