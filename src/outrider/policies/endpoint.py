"""A model at an OpenAI-compatible chat endpoint. Its episodes hold messages and no tokens."""

import asyncio
import json
import re
from collections.abc import Sequence
from typing import Any

from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.policies.budget import DEFAULT_TOKEN_BUDGET, TokenBudget
from outrider.policies.calls import call_from_json
from outrider.policies.connection import CONTEXT_FULL, Connection, PassingError, Response
from outrider.policies.policy import ChatPolicy, Reply, Sampling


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
        self.connection = Connection(base_url, api_key, suffix="/chat/completions")
        self.model, self.address = model, self.connection.address
        self._attempts, self._timeout = attempts, timeout
        self.budget = TokenBudget(token_budget)

    @property
    def name(self) -> str:
        return f"{self.model} at {self.address}"

    def check(self, flag: str = "--base-url") -> None:
        """Fail now if nothing answers at the address. It spends no tokens, and any status will do."""
        import httpx

        try:
            httpx.get(str(self.connection.route("models")), headers=self.connection.headers, timeout=10)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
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
        response = await self._post_patiently(body)
        try:
            reply = _from_wire(json.loads(response.content))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            quoted = self.connection.quote(response.text)
            raise PolicyError(f"{self.address} sent no chat completion: {quoted}") from None
        # A server that reports no usage is charged a token for each four bytes.
        estimate = (response.sent_bytes + len(response.content)) // 4
        self.budget.spend(reply.prompt_tokens + reply.completion_tokens or estimate)
        return reply

    async def disconnect(self) -> None:
        await self.connection.close()

    async def _post_patiently(self, body: dict[str, Any]) -> Response:
        for attempt in range(1, self._attempts):
            try:
                return await self._post(body)
            except PassingError as error:
                await asyncio.sleep(error.pause(attempt))
        return await self._post(body)

    async def _post(self, body: dict[str, Any]) -> Response:
        response = await self.connection.request("chat/completions", body, self._timeout)
        if response.ok:
            return response
        if response.status in (400, 413) and CONTEXT_FULL.search(response.text):
            # On turn one, a reply limit that leaves no room is a wrong setting, not the model's doing.
            is_first = all(message["role"] != "assistant" for message in body["messages"])
            if not (is_first and "max_tokens" in body and re.search("max_tokens|completion", response.text)):
                raise ContextFullError
        raise self.connection.failure(response)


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
        id = str(call.get("id") or "")
        calls.append(call_from_json(function.get("name"), function.get("arguments", {}), id))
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
