"""The policy's log-probabilities, in the messages and text that an environment knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from outrider.core.errors import PolicyError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.policy import Policy
from outrider.rollouts.context import cut_results, drop_oldest

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat


@dataclass(frozen=True)
class PolicyLikelihood:
    policy: Policy
    format: "ChatFormat"
    tools: Sequence[Tool]

    async def __call__(self, messages: Sequence[Message], continuation: str) -> list[float]:
        format, window = self.format, self.policy.window
        ids = format.encode(format.escape(continuation))

        def fits(shown: Sequence[Message]) -> bool:
            return window is None or len(self._prompt(shown)) + len(ids) <= window

        if not fits(messages):
            messages = cut_results(drop_oldest(messages, 0, fits), 0, fits)
            if not fits(messages):
                raise PolicyError(f"the text to score is longer than the model's window of {window} tokens")
        return await self.policy.logprobs(self._prompt(messages), ids) if ids else []

    def _prompt(self, messages: Sequence[Message]) -> list[int]:
        rendered = self.format.render(messages, self.tools)
        return self.format.encode(rendered + self.format.force_start(rendered, ""))
