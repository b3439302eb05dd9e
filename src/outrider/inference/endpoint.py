"""A model at an OpenAI-compatible chat endpoint. Its episodes hold messages and no tokens."""

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from yarl import URL

from outrider.core.errors import ContextFullError, OutriderError, PolicyError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.connection import CONTEXT_FULL, Response, ServerConnection, TransientError, error_in
from outrider.inference.policy import ChatPolicy, Reply, Sampling
from outrider.inference.providers import (
    ROOMY_LIMIT,
    UNREADABLE_CALL,
    ProviderReply,
    Quirk,
    Quirks,
    Request,
    as_chat_completion,
    read_completion,
    read_model,
)
from outrider.inference.schemas import plain_name

logger = logging.getLogger(__name__)
MOST_WAITS_FOR_A_TURN = 100
# OpenRouter cuts the middle out of a prompt that is too long for a small model, unless it is told not to.
_FIELDS_BY_HOST = {"openrouter.ai": {"plugins": [{"id": "context-compression", "enabled": False}]}}
_NOTICES: dict[Quirk, str] = {
    "no_temperature": "%s takes no temperature, so it samples at its own.",
    "no_thinking": "%s can't both reason and call tools at this endpoint, so its reasoning is off.",
}
_SPENT_ON_REASONING = "%s spent a reply's whole limit before it said anything: raise --max-reply-tokens."
DEFAULT_TOKEN_BUDGET = 20_000_000
_ENOUGH_OLLAMA_CONTEXT = 8192
_LEAST_OLLAMA_CONTEXT = 2048
_TEMPLATE_TOKENS = 64
_PADDING = " 1 2 3 4"


class FilteredError(PolicyError):
    """The provider's filter withheld the reply, so the same request is not worth sending again."""


class _RefusedError(PolicyError):
    """The provider will not take the request as it is written."""

    def __init__(self, message: str, status: int, words: str) -> None:
        super().__init__(message)
        self.status, self.words = status, words


@dataclass
class TokenBudget:
    """The prompt and completion tokens that paid calls share. Calls in flight at the limit still finish."""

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


class Endpoint(ChatPolicy):
    """Talks to `base_url` and nowhere else: it follows no redirect, and reads no key by itself.

    Fields to add to each request follow the model's name, as in `gpt-5,reasoning_effort=low`.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        api_key: str | None = None,
        token_budget: int = DEFAULT_TOKEN_BUDGET,
        attempts: int = 5,
        timeout: float = 600,
    ) -> None:
        alias = f"the endpoint of {read_model(model)[0]}"
        self.connection = ServerConnection(base_url, api_key, suffix="/chat/completions", alias=alias)
        self.model, self.address = model, self.connection.address
        self._attempts, self._timeout = attempts, timeout
        self.budget = TokenBudget(token_budget)
        self._host_fields = _FIELDS_BY_HOST.get(URL(self.address).host or "", {})
        self._quirks: dict[str, Quirks] = {}
        self._ollama: dict[str, _OllamaContext] = {}
        self._told: set[tuple[str, str]] = set()
        self._replies = 0

    @property
    def name(self) -> str:
        return f"{self.model} at {self.address}"

    def check(self, flag: str = "--base-url") -> None:
        """Fail now if nothing answers at the address. It spends no tokens, and any status will do."""
        try:
            self.connection.request_now("models", seconds=10)
        except PolicyError as error:
            raise OutriderError(
                f"can't reach {self.address} ({error}): start the server or mend {flag}"
            ) from None

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        sampling: Sampling,
        *,
        must_answer: bool,
        model: str | None = None,
    ) -> Reply:
        reply = await self._ask(model or self.model, messages, tools, sampling, must_answer)
        return Reply(reply.message, reply.finish == "cut_off", reply.prompt_tokens, reply.completion_tokens)

    async def write(
        self, messages: Sequence[Message], *, model: str | None = None, whole: bool = True
    ) -> str:
        """Return a greedy reply that is to be relied on, not scored. Anything less raises `PolicyError`."""
        try:
            reply = await self._ask(model or self.model, messages, (), Sampling(temperature=0.0), True)
        except ContextFullError:
            raise PolicyError("the request does not fit its context") from None
        if reply.is_refusal:
            raise PolicyError(f"it refused: {self.connection.quote(reply.message.content)}")
        if reply.finish == "cut_off" and (whole or reply.is_empty):
            raise PolicyError("it ran out of tokens: try MODEL,reasoning_effort=low or MODEL,max_tokens=N")
        if not (text := reply.message.content.strip()):
            raise PolicyError("its reply was empty")
        return text

    async def disconnect(self) -> None:
        await self.connection.close()

    async def _ask(
        self,
        model: str,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        sampling: Sampling,
        must_answer: bool,
    ) -> ProviderReply:
        name, fields = read_model(model)
        request = Request(name, self._host_fields | fields, messages, tools, sampling, must_answer)
        try:
            reply, quirks = await self._negotiate(request, self._quirks.get(model, frozenset()))
            if reply.is_ollama:
                context = self._ollama.setdefault(name, _OllamaContext(self.connection, name))
                await context.check(request, reply, partial(self._send_patiently, quirks=quirks))
        except _RefusedError as error:
            raise self._final(request, error) from None
        # Only what led to a reply is kept, since a complaint can be misread.
        self._quirks[model] = quirks - {"roomy"}
        notices = [notice for quirk, notice in _NOTICES.items() if quirk in quirks]
        if reply.finish == "cut_off" and reply.is_empty and sampling.max_tokens:
            notices.append(_SPENT_ON_REASONING)
        for notice in notices:
            if (notice, name) not in self._told:
                self._told.add((notice, name))
                logger.warning(notice, name)
        return reply

    async def _negotiate(self, request: Request, quirks: Quirks) -> tuple[ProviderReply, Quirks]:
        """Send the request in one way after another. Each round adds a quirk, so the rounds are few."""
        best: tuple[ProviderReply, Quirks] | None = None
        while True:
            try:
                reply = await self._send_patiently(request, quirks)
            except _RefusedError as error:
                if (changed := _after_refusal(request, quirks, error)) is not None:
                    quirks = changed
                    continue
                if best is None:
                    raise
                return best
            best = reply, quirks
            if (changed := _after_reply(request, quirks, reply)) is None:
                return best
            quirks = changed

    def _final(self, request: Request, error: _RefusedError) -> Exception:
        if error.status in (400, 413, 422) and CONTEXT_FULL.search(error.words):
            # On turn one, a reply limit that leaves no room is a wrong setting, not the model's doing.
            is_first = all(message.role != "assistant" for message in request.messages)
            has_limit = request.sampling.max_tokens or any("max_" in name for name in request.fields)
            if not (is_first and has_limit and re.search("max_tokens|completion|output", error.words)):
                context = self._ollama.get(request.model)
                return context.overflow() if context else ContextFullError()
        if error.status == 401 and not self.connection.headers:
            return PolicyError(f"{error}. No key was sent: name its variable with this model's key-env flag")
        if error.status in (404, 405) and "model" not in error.words.lower():
            return PolicyError(
                f"{error}. The URL should stop before /chat/completions, as in https://host/v1"
            )
        return PolicyError(str(error))

    async def _send_patiently(self, request: Request, quirks: Quirks) -> ProviderReply:
        failures = waits = 0
        while True:
            replies = self._replies
            try:
                return await self._send(request, quirks)
            except TransientError as error:
                failures += 1
                if failures >= self._attempts:
                    raise
                await asyncio.sleep(error.pause(failures))
                # While other calls get through, a rate limit is a queue and no outage.
                if error.status == 429 and self._replies > replies and waits < MOST_WAITS_FOR_A_TURN:
                    failures, waits = 0, waits + 1

    async def _send(self, request: Request, quirks: Quirks) -> ProviderReply:
        self.budget.check()
        route = "responses" if "responses_api" in quirks else "chat/completions"
        response = await self.connection.request(route, request.body(quirks), self._timeout)
        reply = self._read(response, request, quirks)
        # A server that reports no usage is charged a token for each four bytes.
        estimate = (response.sent_bytes + len(response.content)) // 4
        self.budget.spend(reply.prompt_tokens + reply.completion_tokens or estimate)
        who = self.connection.name
        if reply.finish == "filtered":
            raise FilteredError(f"{who} withheld the reply ({self.connection.quote(reply.reason)})")
        if reply.finish == "failed":
            raise TransientError(f"{who} did not finish the reply ({self.connection.quote(reply.reason)})")
        self._replies += 1
        return reply

    def _read(self, response: Response, request: Request, quirks: Quirks) -> ProviderReply:
        if response.ok and not response.content.strip():
            # A busy provider holds the connection with blank lines, and may then give up.
            raise TransientError(f"{self.connection.name} sent an empty body")
        try:
            body: Any = json.loads(response.content) if response.ok else None
            if response.ok and not error_in(body):
                tools = request.tools if "plain_tools" in quirks else ()
                body = as_chat_completion(body) if "responses_api" in quirks else body
                return read_completion(
                    body, request.sampling.stop, {plain_name(t.name): t.name for t in tools}
                )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            quoted = self.connection.quote(response.text)
            raise PolicyError(f"{self.connection.name} sent no chat completion: {quoted}") from None
        error, failure = response.error(), self.connection.failure(response)
        # These are the model's own doing, though they come as errors.
        if request.tools and re.search("error parsing tool call|tool_use_failed", error.words):
            return ProviderReply(Message(role="assistant", tool_calls=(UNREADABLE_CALL,)), "whole")
        if "output limit was reached" in error.words:
            return ProviderReply(Message(role="assistant"), "cut_off")
        if isinstance(failure, TransientError):
            raise failure
        if re.search("content.?(filter|policy|exists risk)|flagged", error.words, re.I):
            raise FilteredError(str(failure))
        raise _RefusedError(str(failure), error.status, error.words)


class _OllamaContext:
    """The context that one model is loaded with, which is by default far less than it can take.

    Ollama cuts a prompt that is too long, and says nothing. Its chat route has no way to forbid that.
    """

    def __init__(self, connection: ServerConnection, model: str) -> None:
        self._connection, self._model = connection, model
        self._size: int | None = None
        self._longest_prompt = _LEAST_OLLAMA_CONTEXT

    async def check(
        self, request: Request, reply: ProviderReply, send: Callable[[Request], Awaitable[ProviderReply]]
    ) -> None:
        """Raise unless the model saw the whole request while it wrote."""
        self._size = await self._ask_size() or self._size  # It may have been restarted with more.
        self._longest_prompt = max(self._longest_prompt, reply.prompt_tokens)
        if self._size and reply.prompt_tokens + reply.completion_tokens > self._size:
            raise self.overflow()
        # Messages are dropped only if one more would not fit, and a token holds at least a byte.
        longest = max(len(message.model_dump_json().encode()) for message in request.messages)
        if reply.prompt_tokens + longest + _TEMPLATE_TOKENS <= (self._size or self._longest_prompt):
            return
        # The oldest message goes first. So if making it longer adds no tokens, something was cut.
        messages = list(request.messages)
        at = next((at for at, message in enumerate(messages) if message.role != "system"), 0)
        messages[at] = messages[at].model_copy(update={"content": messages[at].content + _PADDING})
        fields = {**request.fields, "max_tokens": 1}
        padded = await send(replace(request, messages=messages, fields=fields))
        if 0 < padded.prompt_tokens <= reply.prompt_tokens:
            raise self.overflow()

    def overflow(self) -> Exception:
        """A small context is the server's setting, and no mistake of the model's."""
        if (self._size or self._longest_prompt) >= _ENOUGH_OLLAMA_CONTEXT:
            return ContextFullError()
        size = f" of {self._size:,} tokens" if self._size else ""
        return PolicyError(
            f"Ollama would cut the conversation to fit its context{size}: "
            "start it with OLLAMA_CONTEXT_LENGTH=32768, or raise the model's num_ctx"
        )

    async def _ask_size(self) -> int | None:
        names = (self._model.lower(), f"{self._model.lower()}:latest")
        # A gateway may pass on nothing but /v1.
        with suppress(PolicyError, ValueError, LookupError, TypeError, AttributeError):
            for model in json.loads((await self._connection.request("../api/ps")).content)["models"]:
                if model["name"].lower() in names:
                    return int(model["context_length"])
        return None


def _after_refusal(request: Request, quirks: Quirks, error: _RefusedError) -> Quirks | None:
    if "responses_api" in quirks and error.status in (404, 405, 501):
        # A gateway may pass on the advice to use that API, and not the API.
        return quirks - {"responses_api"} | {"no_thinking"}
    if error.status not in (400, 404, 422) or CONTEXT_FULL.search(error.words):
        return None
    quirk = request.quirk_for(quirks, error.words)
    return None if quirk is None else quirks | {quirk}


def _after_reply(request: Request, quirks: Quirks, reply: ProviderReply) -> Quirks | None:
    """Notice what a provider ignored, where another would have refused it."""
    changed = quirks
    if request.must_answer and reply.message.tool_calls:
        changed |= {"no_tool_choice"}
    if reply.is_ollama and any('"$ref"' in json.dumps(tool.parameters) for tool in request.tools):
        changed |= {"plain_tools"}
    if reply.finish == "cut_off" and reply.is_empty and reply.completion_tokens < ROOMY_LIMIT // 2:
        changed |= {"roomy"}  # The provider's default limit was spent on reasoning.
    return None if changed == quirks or request.body(changed) == request.body(quirks) else changed
