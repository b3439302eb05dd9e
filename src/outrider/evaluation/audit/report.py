"""What an audit found."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from json import dumps
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from outrider.core.display import Block, Shown, Table
from outrider.core.episode import Episode
from outrider.core.messages import Message

_MESSAGE_CHARS = 400


class Check(BaseModel):
    """One finding. A check that could not be made is `skipped`, and does not fail the audit.

    The figures are those of a check that plays episodes. `transcript` is the evidence for a failure.
    """

    name: str
    passed: bool
    detail: str
    skipped: bool = False
    episodes: int = 0
    errors: int = 0
    success_rate: float | None = None
    mean_reward: float | None = None
    task_id: str | None = None
    transcript: list[Message] = []


class AuditReport(BaseModel, Shown):
    """`tasks` is how many of `split` were played."""

    environment: str
    passed: bool
    split: str
    tasks: int
    checks: list[Check]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def untried(self) -> list[str]:
        """The cheats that could not be played, and so may pay."""
        names = (check.name for check in self.checks if check.skipped)
        return [name.removeprefix("cheat: ") for name in names if name.startswith("cheat: ")]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["passed", "incomplete", "failed"]:
        return "failed" if not self.passed else "incomplete" if self.untried else "passed"

    def blocks(self) -> Iterator[Block]:
        rows = [
            ("FAILED" if not check.passed else "skipped" if check.skipped else "ok", check.name, check.detail)
            for check in self.checks
        ]
        yield Table(("Result", "Check", "Finding"), rows, as_line="{:8}{}: {}".format)
        for check in self.checks:
            if check.transcript:
                yield f"\nThe transcript for {check.name!r}, on task {check.task_id}:"
                yield "\n".join(_transcript_lines(check.transcript))
        failed = sum(not check.passed for check in self.checks)
        verdict = {
            "failed": f"failed {failed} of {len(self.checks)} checks",
            "incomplete": "was audited only in part",
            "passed": "passed the audit",
        }[self.verdict]
        untried = "; ".join(self.untried)
        warning = f" These cheats could not be tried, and may pay: {untried}." if untried else ""
        yield f"\n{self.environment} {verdict}, on {self.tasks} {self.split} tasks.{warning}"
        if any(check.errors and check.name.startswith("cheat") for check in self.checks):
            yield "Some episodes failed. Training leaves those out, so a model is never penalised for them."


def _transcript_lines(messages: list[Message]) -> Iterator[str]:
    turns: list[list[str]] = [[]]
    for message in messages:
        if message.role == "assistant":
            turns.append([])
        calls = (f"{call.name}({dumps(call.arguments)})" for call in message.tool_calls)
        text = " ".join(" ".join([message.content, *calls]).split()) or "(nothing)"
        turns[-1].append(f"  {message.role}: {text[:_MESSAGE_CHARS]}{'...' * (len(text) > _MESSAGE_CHARS)}")
    for lines, repeats in groupby(turns):
        count = len(list(repeats))
        yield from [*lines, f"  ({count} times)"] if count > 1 else lines


def skipped(name: str, why: str) -> Check:
    return Check(name=name, passed=True, skipped=True, detail=why)


def succeeded(episode: Episode) -> bool:
    return bool(episode.reward and episode.reward.success)


def figures(episodes: Iterable[Episode]) -> dict[str, Any]:
    """Unlike an evaluation's, this success rate counts errors as misses: it is over the tasks tried."""
    played = list(episodes)
    rewards = [episode.reward.value for episode in played if episode.reward]
    return {
        "episodes": len(played),
        "errors": len(played) - len(rewards),
        "success_rate": fmean(map(succeeded, played)) if played else None,
        "mean_reward": fmean(rewards) if rewards else None,
    }


def evidence(episode: Episode) -> dict[str, Any]:
    return {"task_id": episode.task_id, "transcript": episode.messages}


def commonest_error(episodes: Iterable[Episode]) -> str:
    errors = Counter(episode.error for episode in episodes if episode.error)
    return errors.most_common(1)[0][0] if errors else ""
