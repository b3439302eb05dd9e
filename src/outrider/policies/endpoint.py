"""A model at an OpenAI-compatible chat endpoint. Its episodes hold messages and no tokens."""

import json
import re
import time
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_after_attempt
from tenacity.wait import wait_random_exponential

from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.policies.budget import DEFAULT_TOKEN_BUDGET, TokenBudget
from outrider.policies.calls import call_from_json
from outrider.policies.policy import ChatPolicy, Reply, Sampling

MAX_RETRY_AFTER = 120.0
_PASSING_STATUSES = {408, 409, 425, 429, *range(500, 600)} - {501, 505}
_CONTEXT_FULL = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long", re.I)


class _PassingError(PolicyError):
    """A failure that may be gone on the next attempt."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Endpoint(ChatPolicy):
    """Talks to `base_url` and nowhere else: it follows no redirect, and reads no key by itself."""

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
        try:
            url = httpx.URL(base_url.rstrip("/").removesuffix("/chat/completions"))
        except httpx.InvalidURL:
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise OutriderError(f"the base URL {base_url!r} should look like http://localhost:8000/v1")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise OutriderError("the API key holds a line break or a character that no key has")
        self.model = model
        self.address = str(url.copy_with(userinfo=b"", query=None))
        self._url, self._api_key, self._attempts, self._timeout = url, api_key, attempts, timeout
        self._client: httpx.AsyncClient | None = None
        self.budget = TokenBudget(token_budget)

    @property
    def name(self) -> str:
        return f"{self.model} at {self.address}"

    def check(self, flag: str = "--base-url") -> None:
        """Fail now if nothing answers at the address. It spends no tokens, and any status will do."""
        try:
            httpx.get(self._route("models"), headers=self._headers(), timeout=10)
        except httpx.HTTPError as error:
            raise OutriderError(
                f"can't reach {self.address} ({explain(error)}): start the server or mend {flag}"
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
        body: dict[str, Any] = {
            "model": model or self.model,
            "messages": [_to_wire(message) for message in messages],
            "temperature": sampling.temperature,
        }
        if sampling.max_tokens is not None:
            body["max_tokens"] = sampling.max_tokens
        if sampling.stop:
            body["stop"] = list(sampling.stop)
        if tools:
            body["tools"] = [tool.schema() for tool in tools]
            if must_answer:
                body["tool_choice"] = "none"
        self.budget.check()
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_PassingError),
            stop=stop_after_attempt(self._attempts),
            wait=_pause,
            reraise=True,
        )
        response: httpx.Response = await retrying(self._post, body)
        try:
            reply = _from_wire(response.json())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise PolicyError(f"{self.address} sent no chat completion: {self._quote(response)}") from None
        # A server that reports no usage is charged a token for each four bytes.
        estimate = (len(response.request.content) + len(response.content)) // 4
        self.budget.spend(reply.prompt_tokens + reply.completion_tokens or estimate)
        return reply

    async def disconnect(self) -> None:
        if self._client is not None:
            client, self._client = self._client, None
            await client.aclose()

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        if self._client is None:
            # The caller's concurrency is the limit on connections.
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
            timeout = httpx.Timeout(self._timeout, connect=10)
            self._client = httpx.AsyncClient(headers=self._headers(), timeout=timeout, limits=limits)
        try:
            response = await self._client.post(self._route("chat/completions"), json=body)
        except httpx.HTTPError as error:
            raise _PassingError(f"{self.address} did not answer: {explain(error)}") from None
        if response.is_success:
            return response
        if response.status_code in (400, 413) and _CONTEXT_FULL.search(response.text):
            # On turn one, a reply limit that leaves no room is a wrong setting, not the model's doing.
            is_first = all(message["role"] != "assistant" for message in body["messages"])
            if not (is_first and "max_tokens" in body and re.search("max_tokens|completion", response.text)):
                raise ContextFullError
        problem = f"{self.address} answered {response.status_code}: {self._quote(response)}"
        if response.status_code not in _PASSING_STATUSES:
            raise PolicyError(problem)
        wait = _retry_after(response.headers.get("Retry-After", ""))
        if wait is not None and wait > MAX_RETRY_AFTER:
            raise PolicyError(f"{problem} (it asks to wait {wait:.0f} s)")
        raise _PassingError(problem, wait)

    def _route(self, name: str) -> httpx.URL:
        return self._url.copy_with(path=f"{self._url.path.rstrip('/')}/{name}")

    def _headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}

    def _quote(self, response: httpx.Response) -> str:
        """Servers echo a refused key, and errors are stored with the run."""
        text = response.text.replace(self._api_key, "[key]") if self._api_key else response.text
        return " ".join(text[:300].split())


def _retry_after(header: str) -> float | None:
    """Read the header in either of its forms: seconds, or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header.strip()):
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return None


def _pause(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    if isinstance(error, _PassingError) and error.retry_after is not None:
        return error.retry_after
    return wait_random_exponential(multiplier=0.5, max=30)(state)


def _to_wire(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_call_id:
        wire["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        wire["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    return wire


def _from_wire(body: dict[str, Any]) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    wire = choice["message"]
    calls = []
    for call in wire.get("tool_calls") or ():
        function = call.get("function") or {}
        parsed = call_from_json(function.get("name"), function.get("arguments", {}))
        calls.append(parsed.model_copy(update={"id": str(call.get("id") or "")}))
    content = wire.get("content") or wire.get("refusal") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    reasoning = wire.get("reasoning_content") or wire.get("reasoning") or ""
    if content.lstrip().startswith("<think>"):
        reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
    return Reply(
        Message(role="assistant", content=content, reasoning=reasoning.strip(), tool_calls=tuple(calls)),
        cut_off=choice.get("finish_reason") == "length",
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
    )
