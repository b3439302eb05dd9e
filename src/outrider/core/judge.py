"""A judge: a model that an environment's `score` may ask about what no rule can grade."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from outrider.core.errors import OutriderError
from outrider.core.messages import Message


class JudgeError(OutriderError):
    """The judge gave no verdict, so the episode is an error and earns no reward."""


class Verdict(NamedTuple):
    """Whether a criterion holds, and the judge's reason if it was asked for one."""

    holds: bool
    reason: str = ""


class Judge(Protocol):
    """A model that an environment may ask to grade prose, as `self.judge`."""

    async def holds(self, criterion: str, /, **material: str) -> bool:
        """Say whether named texts meet a criterion, or raise `JudgeError`.

        The criterion is trusted. Anything that an agent or a document wrote belongs in `material`.
        """

    async def explain(self, criterion: str, /, **material: str) -> Verdict:
        """Ask as `holds` does, with the reason given first. The result has `holds` and `reason`."""

    async def chat(self, messages: Sequence[Message], *, model: str | None = None) -> str:
        """Return a free reply, as for a simulated user, or raise `JudgeError`.

        `model` names another model at the judge's endpoint.
        """
