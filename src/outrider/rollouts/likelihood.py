"""The policy's log-probabilities, in the messages and text that an environment knows."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.core.errors import PolicyError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.policy import TokenPolicy
from outrider.rollouts.context import cut_results, drop_oldest


@dataclass(frozen=True)
class PolicyLikelihood:
    policy: TokenPolicy
    tools: Sequence[Tool]

    async def __call__(self, messages: Sequence[Message], continuation: str) -> list[float]:
        format, window = self.policy.format, self.policy.window
        ids = format.encode(format.escape(continuation))

        def fits(shown: Sequence[Message]) -> bool:
            return window is None or len(self._prompt(shown)) + len(ids) <= window

        if not fits(messages):
            messages = cut_results(drop_oldest(messages, 0, fits), 0, fits)
            if not fits(messages):
                raise PolicyError(f"the text to score is longer than the model's window of {window} tokens")
        return await self.policy.logprobs(self._prompt(messages), ids) if ids else []

    def _prompt(self, messages: Sequence[Message]) -> list[int]:
        format = self.policy.format
        rendered = format.render(messages, self.tools)
        return format.encode(rendered + format.force_start(rendered, ""))
