"""The environment: tasks, tools and a score. Each rollout gets its own instance."""

import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, dataclass_transform

from outrider.core.episode import Episode, Reward
from outrider.core.judge import Judge
from outrider.core.messages import Message, ToolCall
from outrider.core.options import resolve_options
from outrider.core.task import Task
from outrider.core.tools import TOOL_MARK, Tool


class Likelihood(Protocol):
    async def __call__(self, messages: Sequence[Message], continuation: str) -> list[float]:
        """Return the log-probability, at temperature 1, of each token of a reply that starts so.

        The episode's tools are in the prompt. Messages too many for the model lose their oldest turns.
        """


Script = Generator[ToolCall | str, str, None]
"""An agent written as code: it yields a call or a message, and is sent the result or the user's reply."""


@dataclass(frozen=True)
class RolloutId:
    """Which rollout an instance serves. A group shares one `seed`, so its members meet the same world."""

    sample: int = 0
    seed: int = 0
    step: int | None = None


@dataclass(frozen=True)
class TimeLimits:
    """Seconds for one call and for the episode. Past them it is an error, but see `tool_timed_out`."""

    call: float = math.inf
    episode: float = math.inf


@dataclass(frozen=True)
class Grammar:
    """What a reply may be: a valid call, or `answer_prefix` and then a match of a regular expression."""

    answer: str
    arguments: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The only values that the arguments of these names may have."""


@dataclass_transform(kw_only_default=True)
class _WithOptions(type):
    """Sets options before `__init__` runs, so a subclass's own `__init__` needs no arguments."""

    def __call__(cls, **options: Any) -> Any:
        instance: Any = object.__new__(cls)  # type: ignore[arg-type]
        vars(instance).update(values := resolve_options(cls, options))
        # One that names an option, as a dataclass's does, would otherwise put its default back.
        named = (
            getattr(instance.__init__, "__func__", None) and inspect.signature(instance.__init__).parameters
        )
        instance.__init__(**{name: value for name, value in values.items() if name in (named or ())})
        return instance


class Environment(metaclass=_WithOptions):
    """Subclass this with `instructions`, `tasks`, some `@tool` methods and `score`. The rest is optional.

    Annotated class attributes with a default are options. Tools, `score`, `setup`, `teardown` and
    `user_reply` may be `async`. Blocking ones run on one thread for each episode, under the tool timeout.
    """

    instructions = ""
    """The system prompt."""
    max_turns = 20
    """The replies that the agent gets, unless the user sets another limit."""
    max_reply_tokens = 512
    """The length of one reply from a local model, unless the user sets another limit."""
    answer_prefix: ClassVar[str | None] = None
    """If set, an agent that runs out of turns gets one more reply, which starts so and can call no tool."""
    version = 1
    """Raise it when a change to tools or scoring makes earlier results incomparable."""
    added_options: ClassVar[Mapping[str, Any]] = {}
    """Options that stored runs may lack, each with the value that behaves as those runs did."""
    safeguards: ClassVar[Collection[str]] = ()
    """Those of `added_options` that keep a grade right. A trained model does not bring its values of them."""
    demonstration_rate: ClassVar[float] = 1.0
    """The share of tasks on which the audit expects the demonstration to succeed."""
    accepts_tasks: ClassVar[bool] = True
    """Whether a service's client may send tasks of its own. Turn it off if `hidden` names files or hosts."""
    judge: ClassVar[Judge | None] = None
    """The judge that the user named, for an `async` score to ask, or None."""
    needs_logprobs = False
    """Set it if `score` asks `self.logprobs`. A policy that can't answer is then refused at the start."""
    logprobs: ClassVar[Likelihood | None] = None
    """Set for an `async` score if `needs_logprobs`. It stays None in a demonstration, which has no model."""

    task: Task
    rollout: RolloutId
    time_limits = TimeLimits()
    _ended = False
    _changes: tuple[dict[str, Any], ...] = ()

    def tasks(self, split: str) -> Iterable[Task]:
        """Yield the tasks of `train`, `dev` or `test`, the same ones on every call."""
        raise NotImplementedError

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        """Score an episode. `episode.answer` is None if a limit came first."""
        raise NotImplementedError

    # Resources and tools.

    def open_resources(self) -> Awaitable[None] | None:
        """Open what all episodes share, once. Each episode's instance gets the attributes set here."""
        return None

    def close_resources(self) -> Awaitable[None] | None:
        """Close what `open_resources` opened."""
        return None

    def setup(self) -> Awaitable[None] | None:
        """Prepare one episode. `self.task` and `self.rollout` are set."""
        return None

    def teardown(self) -> Awaitable[None] | None:
        """Clean up after one episode, however it ended."""
        return None

    def list_tools(self) -> Sequence[Tool]:
        """Return this episode's tools: by default the methods marked `@tool`, in their written order."""
        return [Tool.from_function(getattr(self, name)) for name in _marked_tools(type(self))]

    def tool_timed_out(self, call: ToolCall) -> Awaitable[None] | None:
        """Raise `ToolError` if this timeout is the model's mistake, and the episode goes on to be scored.

        A blocking tool may still be running on the episode's thread: stop it here, from another.
        """
        return None

    # For a tool to call.

    def end_episode(self) -> None:
        """Call this from a tool or `user_reply` to end the episode after it, as when a game is over."""
        self._ended = True

    def note_change(self, **change: Any) -> None:
        """Call this from a tool to put a change of state, as JSON values, in the episode's trace."""
        self._changes += (change,)

    # The conversation.

    def task_for(self, prompt: str) -> Task:
        """Make the task for a user's own prompt, for `ask` and `serve`. Its `hidden` is for the tools."""
        return Task(id="asked", prompt=prompt)

    def user_reply(self, message: str) -> str | Awaitable[str | None] | None:
        """Play the user: reply to a message that calls no tool, or return None to take it as the answer."""
        return None

    def respond(self, reply: Message) -> Sequence[Message] | Awaitable[Sequence[Message]]:
        """Take each whole reply and return the messages that follow, in place of tools and `user_reply`.

        It is for an environment with a loop of its own. Only `end_episode` or a limit then ends the episode.
        """
        raise NotImplementedError

    def extract_answer(self, message: str) -> str:
        """Return the part of the final message that is `episode.answer`, if a protocol adds other parts."""
        return message

    def reply_grammar(self) -> Grammar | None:
        """Constrain the next reply. The embedded engine keeps to it when it decodes greedily."""
        return None

    def describe_state(self) -> str | None:
        """Return the current state as text, and the model sees only the instructions and that."""
        return None

    def rewrite_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Choose what the model sees for its next reply. Changing what it has seen starts a new branch."""
        return messages

    # Scripts, for SFT and for the audit.

    def demonstrate(self) -> Script | None:
        """Solve `self.task` for SFT. Only demonstrations that succeed are trained on."""
        return None

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        """Name the known ways to seek reward without doing `self.task`. The audit checks that none pays."""
        return {}

    # For `rl.turn_reward`. Each is asked of a new instance that has `self.task`, with no `setup`.

    def gold_answer(self) -> str | None:
        """Return a right answer as the agent would write it, or None if this task has none."""
        return None

    def privileged_context(self) -> str | None:
        """State the hidden facts of this task, and not the calls to make. No rollout is shown them."""
        return None

    # Process rewards, which need all three.

    def save_state(self) -> Any:
        """Return all that a move can change, in a form that later moves leave as it is."""
        raise NotImplementedError

    def restore_state(self, state: Any) -> Awaitable[None] | None:
        """Go back to a saved state. The same one may be restored many times."""
        raise NotImplementedError

    def score_move(self, episode: Episode, before: Any) -> float | Awaitable[float | None] | None:
        """Be the oracle for the last reply, which has just been played from the saved state `before`.

        Return None if the search budget ran out: that move then earns nothing and is not trained on.
        """
        raise NotImplementedError

    # What a run records.

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        """Save what training needs, such as splits, under the run's folder. Return options to replace."""
        return {}

    def fingerprints(self) -> Mapping[str, str]:
        """Identify the data behind the tools, so that a run refuses to resume on other data."""
        return {}

    def grading_notes(self, tasks: Sequence[Task]) -> Sequence[str]:
        """Say what a reader of results on these tasks must know, such as that some are graded loosely."""
        return ()


@lru_cache(maxsize=256)
def _marked_tools(cls: type) -> list[str]:
    members = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    return [name for name, value in members.items() if getattr(value, TOOL_MARK, False) is True]
