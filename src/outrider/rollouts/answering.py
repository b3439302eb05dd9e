"""Answering a user: one unscored episode of a run's own environment, with the earlier turns passed in."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from outrider.core.answer import Answer, DocumentAnswer, QuestionError, as_code
from outrider.core.environment import Environment, RolloutId
from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError, explain, raised_at
from outrider.core.messages import Message, ToolCall, encodable
from outrider.core.task import Task
from outrider.inference.policy import PolicySource
from outrider.rollouts.clock import EpisodeClock, describe_discreetly
from outrider.rollouts.identity import reopen, trained_source
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import EnvironmentSource
from outrider.rollouts.loop import run_episode
from outrider.rollouts.tracing import trace
from outrider.runs.store import Run

MAX_QUESTION_CHARS = 10_000
MAX_EXCHANGES = 20
TOO_LONG = "the question is too long for the model's context: shorten it"
_EPISODES_AT_ONCE = 64
_NO_DOCUMENTS = "this agent has no documents to go through"
_GIVE_A_TASK = "have the tools look it up, or write `task_for(prompt)` to supply it"

History = Sequence[Answer | Message | Mapping[str, Any]]
"""Earlier answers, or the earlier messages of a chat, the oldest first."""
Watcher = Callable[[Sequence[Message]], object]


class Exchange(NamedTuple):
    """An earlier question, and the reply as the user saw it."""

    question: str
    reply: str


@dataclass(frozen=True)
class Request:
    """One question, with what came before it and who is to hear how it goes."""

    question: str
    policy: PolicySource | None
    earlier: Sequence[Exchange] = ()
    within: str | None = None
    on_call: Callable[[ToolCall], object] | None = None
    watch: Watcher | None = None
    progress: Callable[[int, int], object] | None = None
    discreet: bool = False
    as_list: bool | None = None


class Answerer(ABC):
    """A trained run, less its language model, which each question brings. Use it in a `with` block.

    It keeps nothing between questions, and any number may be asked at once on outrider's event loop.
    """

    needs_model = True
    has_documents = False
    description = ""

    def __init__(self, limits: Limits, at_once: int | None = None) -> None:
        self._limits, self._places = limits, asyncio.Semaphore(at_once or _EPISODES_AT_ONCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    def find(self, name: str) -> str:
        """Return the id that an id or a file's name stands for."""
        raise QuestionError("`within` names a document, and this agent has none: leave it out")

    def file_names(self, like: str = "", limit: int | None = None) -> list[str]:
        """List the names that `within` takes and that hold `like`, in any case."""
        return []

    def question_row(self, right: Answer) -> dict[str, Any] | None:
        """Turn an answer that a person vouches for into a row to train on, if the environment has rows."""
        return None

    def check(self, question: str, within: str | None = None) -> None:
        """Raise `QuestionError` for what `answer` would refuse at once. It may block for a moment."""
        if not question.strip():
            raise QuestionError("the question is empty")
        if len(question) > MAX_QUESTION_CHARS:
            raise QuestionError(f"the question is too long, at over {MAX_QUESTION_CHARS:,} characters")
        if within is not None:
            self.find(within)

    async def answer(
        self,
        question: str,
        policy: PolicySource | None,
        *,
        history: History = (),
        within: str | None = None,
        on_call: Callable[[ToolCall], object] | None = None,
        watch: Watcher | None = None,
        progress: Callable[[int, int], object] | None = None,
        discreet: bool = False,
        as_list: bool | None = None,
    ) -> Answer:
        """Answer a question that follows the messages of `history`. Give a `policy` if it `needs_model`.

        `watch` is given the messages so far before each turn. `progress` hears how many of how many documents
        a list has been through. If `discreet`, an error leaves out the environment's own message.
        By default the question's wording says whether it is answered `as_list`.
        """
        await asyncio.to_thread(self.check, question, within)
        question, earlier = encodable(question.strip()), _exchanges(history)
        return await self._answer(
            Request(question, policy, earlier, within, on_call, watch, progress, discreet, as_list)
        )

    async def answer_each(
        self,
        question: str,
        policy: PolicySource | None,
        *,
        progress: Callable[[int, int], object] | None = None,
        discreet: bool = False,
        done: Sequence[DocumentAnswer] = (),
        on_answer: Callable[[DocumentAnswer], object] | None = None,
    ) -> list[DocumentAnswer]:
        """Ask every document but those that are `done`, and return all the answers in the index's order."""
        raise QuestionError(_NO_DOCUMENTS)

    def fingerprint(self) -> str:
        """Identify the documents and what answers from them, apart from the language model."""
        raise QuestionError(_NO_DOCUMENTS)

    @abstractmethod
    async def _answer(self, request: Request) -> Answer: ...

    async def _play(self, environment: Environment, policy: PolicySource | None, request: Request) -> Episode:
        assert policy is not None
        if watch := request.watch:
            rewrite = environment.rewrite_history

            def watched(messages: Sequence[Message]) -> Sequence[Message]:
                watch(messages)
                return rewrite(messages)

            vars(environment)["rewrite_history"] = watched
        # The place comes first, so that no time limit runs in the queue.
        async with self._places:
            policy.reserve(1)
            try:
                with policy.lease() as leased:
                    clock = _Observer(request)
                    episode = await run_episode(
                        environment, leased, self._limits, 0.0, scored=False, clock=clock
                    )
                    trace(episode, type(environment).__name__, leased)
            finally:
                policy.reserve(-1)
        if episode.error:
            raise OutriderError(f"the agent failed: {episode.error}")
        return episode


class EnvironmentAnswerer(Answerer):
    """Serves a run of any environment. `source` and `options` replace the run's own."""

    def __init__(
        self, run: Run, source: EnvironmentSource | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(trained_limits(run))
        self._environment = reopen(run, source or trained_source(run), options, None)
        has_user = self._environment.cls.user_reply is not Environment.user_reply
        self._needs_tools = not has_user and self._environment.interface()["tools"] != []
        instructions = " ".join(self._environment.prototype.instructions.split())
        told = f" It was told: {instructions}" if instructions else ""
        self.description = f"An agent that was trained in the environment {self._environment.name}.{told}"

    def close(self) -> None:
        self._environment.__exit__(None, None, None)

    async def _answer(self, request: Request) -> Answer:
        if request.as_list:
            raise QuestionError(_NO_DOCUMENTS)
        earlier = [each for each in request.earlier if each.reply]
        episode = await self._episode(request, earlier)
        # A small model that never trained on a conversation copies an earlier reply, and calls no tool.
        if earlier and self._needs_tools and not episode.calls:
            alone = await self._episode(request, [])
            episode = alone if alone.calls else episode
        words = _outcome(episode)
        said = words or f"The agent gave no answer ({episode.stop.replace('_', ' ')})."
        answer = Answer(
            question=request.question, answer=said, citations=[], abstained=not words, has_documents=False
        )
        return with_record(answer, episode)

    async def _episode(self, request: Request, earlier: Sequence[Exchange]) -> Episode:
        """Drop the older half of the exchanges for as long as the prompt is too long."""
        while True:
            environment = await asyncio.to_thread(self._instance, request, earlier)
            if (episode := await self._play(environment, request.policy, request)).turns:
                return episode
            if not earlier:
                raise QuestionError(TOO_LONG)
            earlier = earlier[(len(earlier) + 1) // 2 :]

    def _instance(self, request: Request, earlier: Sequence[Exchange]) -> Environment:
        environment = self._environment.instance(Task(id="asked", prompt=request.question), RolloutId())
        try:
            task = environment.task_for(request.question)
        except OutriderError as error:
            raise QuestionError(str(error)) from None
        except Exception as error:
            raise OutriderError(f"task_for failed: {_Observer(request).describe(error)}") from error
        if not isinstance(task, Task):
            raise OutriderError(f"task_for gave a {type(task).__name__}: return a Task")
        update = {"prompt": _after(earlier, task.prompt), "hidden": _Supplied(task.hidden)}
        # The user is real, so a message to the user ends the episode.
        vars(environment).update(task=task.model_copy(update=update), user_reply=lambda message: None)
        return environment


def trained_limits(run: Run) -> Limits:
    """Return the limits that a run was trained under, less an oracle's help, which no user's question has."""
    return Limits(**run.manifest["config"]["limits"]).unaided()


def _messages(history: History) -> list[Message]:
    messages = []
    for each in history:
        if isinstance(each, Answer):
            messages += [Message(role="user", content=each.question)]
            messages += [Message(role="assistant", content=each.text)]
        elif isinstance(each, Mapping):
            try:
                messages.append(Message(role=each.get("role", ""), content=each.get("content") or ""))
            except ValidationError as error:
                raise QuestionError(f"history has a bad message: {explain(error)}") from None
        elif isinstance(each, Message):
            messages.append(each)
        else:
            raise QuestionError(f"history holds a {type(each).__name__}: give answers, or chat messages")
    return messages


def _exchanges(history: History) -> list[Exchange]:
    """Pair each of the user's latest messages with the last reply to it, which may be none."""
    found: list[Exchange] = []
    for message in _messages(history):
        if message.role == "user" and (question := message.content.strip()):
            found.append(Exchange(question[:MAX_QUESTION_CHARS], ""))
        elif message.role == "assistant" and found and message.content.strip():
            found[-1] = found[-1]._replace(reply=message.content.strip()[:MAX_QUESTION_CHARS])
    return found[-MAX_EXCHANGES:]


def with_record(answer: Answer, episode: Episode) -> Answer:
    """Add the question as played, the episode's cost, and its calls with the errors that the model read."""
    results = {each.tool_call_id: each.content for each in episode.messages if each.role == "tool"}
    calls = [
        call.model_copy(update={"error": result.removeprefix("Error: ")})
        if (result := results.get(call.id, "")).startswith("Error: ")
        else call
        for call in episode.calls
    ]
    cost = episode.model_dump(include={"prompt_tokens", "completion_tokens"})
    return answer.model_copy(update={"understood": answer.question, "calls": calls, **cost})


def _outcome(episode: Episode) -> str:
    """Where a tool ends the episode, the agent's answer is the call itself."""
    if episode.stop is Stop.FINISHED and episode.calls:
        return episode.last_reply.content.strip() or as_code(episode.calls[-1])
    return (episode.answer or "").strip()


def _after(earlier: Sequence[Exchange], prompt: str | list[Message]) -> str | list[Message]:
    if not earlier:
        return prompt
    *opening, last = [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt
    for question, reply in earlier:
        opening += [Message(role="user", content=question), Message(role="assistant", content=reply)]
    return [*opening, last]


class _NotSuppliedError(KeyError):
    pass


class _Supplied(dict[str, Any]):
    """The `hidden` of a user's task, whose missing keys can be told from any other dictionary's."""

    def __missing__(self, key: str) -> Any:
        raise _NotSuppliedError(key)


class _Observer(EpisodeClock):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request

    def observe(self, message: Message) -> None:
        if self._request.on_call:
            for call in message.tool_calls:
                self._request.on_call(call)

    def describe(self, error: Exception) -> str:
        if isinstance(error, _NotSuppliedError):
            return (
                f"its environment reads task.hidden[{error}]{raised_at(error)}, "
                f"which a user's prompt lacks: {_GIVE_A_TASK}"
            )
        return describe_discreetly(error) if self._request.discreet else super().describe(error)
