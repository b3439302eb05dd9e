"""A model's replies and their cost, kept in the questions' folder so that nothing is paid for twice."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path

from outrider.core.digest import digest
from outrider.core.errors import ContextFullError, OutriderError
from outrider.core.messages import Message
from outrider.inference.endpoint import Endpoint, FilteredError, TokenBudget
from outrider.inference.policy import Sampling
from outrider.rollouts.event_loop import run_to_end
from outrider.storage import write_atomically


class Replies:
    def __init__(self, endpoint: Endpoint, folder: Path) -> None:
        self._endpoint, self._folder = endpoint, folder / "replies"
        self._ledger = self._folder / "spent.json"
        self.tokens: int = json.loads(self._ledger.read_bytes()) if self._ledger.exists() else 0

    def to(self, requests: Sequence[Sequence[Message]]) -> list[str]:
        """Send together the requests that have no saved reply."""
        paths = [
            self._folder / f"{digest(self._endpoint.model, [m.content for m in r])}.json" for r in requests
        ]
        if missing := {path: asked for path, asked in zip(paths, requests, strict=True) if not path.exists()}:
            run_to_end(self._fetch(missing))
        return [json.loads(path.read_bytes()) for path in paths]

    async def _fetch(self, requests: dict[Path, Sequence[Message]]) -> None:
        given = self._endpoint.budget
        # A budget that saves itself is a larger run's, and already counts what was spent here.
        budget = self._endpoint.budget = given if given.save else TokenBudget(given.limit, self.tokens)
        before, at_start = self.tokens, budget.spent

        async def ask(path: Path, messages: Sequence[Message]) -> None:
            try:
                text = (
                    await self._endpoint.chat(messages, (), Sampling(), must_answer=False)
                ).message.content
            except FilteredError:
                text = ""  # Asking again would be filtered again, and other documents will do.
            self.tokens = before + budget.spent - at_start
            write_atomically(self._ledger, json.dumps(self.tokens))
            write_atomically(path, json.dumps(text))

        try:
            # One failure must not cancel the calls in flight, which are paid for.
            outcomes = await asyncio.gather(
                *(ask(*item) for item in requests.items()), return_exceptions=True
            )
        finally:
            self._endpoint.budget = given
            await self._endpoint.disconnect()
        for error in filter(None, outcomes):
            if isinstance(error, ContextFullError):
                raise OutriderError(f"{self._endpoint.name} has too short a context: it needs 8,192 tokens")
            raise error
