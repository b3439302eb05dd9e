"""Ollama cuts a prompt that is too long, and says nothing. Its chat route has no way to forbid that."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from outrider.core.errors import ContextFullError, PolicyError
from outrider.inference.connection import Connection
from outrider.inference.providers.replies import Said
from outrider.inference.providers.requests import Request

ENOUGH_CONTEXT = 8192
_LEAST_DEFAULT_CONTEXT = 2048
_TEMPLATE_TOKENS = 64
_PADDING = " 1 2 3 4"


class OllamaContext:
    """The context that one model is loaded with, which is by default far less than it can take."""

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection, self._model = connection, model
        self._size: int | None = None
        self._longest_prompt = _LEAST_DEFAULT_CONTEXT

    async def check(self, request: Request, said: Said, send: Callable[[Request], Awaitable[Said]]) -> None:
        """Raise unless the model saw the whole request while it wrote."""
        self._size = await self._ask_size() or self._size  # It may have been restarted with more.
        self._longest_prompt = max(self._longest_prompt, said.prompt_tokens)
        if self._size and said.prompt_tokens + said.completion_tokens > self._size:
            raise self.overflow()
        # Messages are dropped only if one more would not fit, and a token holds at least a byte.
        longest = max(len(message.model_dump_json().encode()) for message in request.messages)
        if said.prompt_tokens + longest + _TEMPLATE_TOKENS <= (self._size or self._longest_prompt):
            return
        # The oldest message goes first. So if making it longer adds no tokens, something was cut.
        messages = list(request.messages)
        at = next((at for at, message in enumerate(messages) if message.role != "system"), 0)
        messages[at] = messages[at].model_copy(update={"content": messages[at].content + _PADDING})
        fields = {**request.fields, "max_tokens": 1}
        if (
            0
            < (await send(replace(request, messages=messages, fields=fields))).prompt_tokens
            <= said.prompt_tokens
        ):
            raise self.overflow()

    def overflow(self) -> Exception:
        """A small context is the server's setting, and no mistake of the model's."""
        if (self._size or self._longest_prompt) >= ENOUGH_CONTEXT:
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
