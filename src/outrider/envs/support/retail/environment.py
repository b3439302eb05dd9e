"""tau2-bench's retail tasks as an environment."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

from outrider import Environment, Episode, OutriderError, Reward, Task, Tool
from outrider.envs.support import customers
from outrider.envs.support.retail.files import RetailTask, read_domain
from outrider.envs.support.retail.grading import mentions, replay
from outrider.envs.support.retail.tools import WRITES, RetailTools
from outrider.envs.support.reward import transcript

MAX_ERRORS = 10
_HELLO = "Hello, I need some help."
_HANDED_OVER = "Here is my situation, written as a note to me:"


class Retail(Environment):
    """Serve a retail customer under the benchmark's policy."""

    data: Path | None = None
    """A folder with db.json, tasks.json, split_tasks.json and policy.md."""
    all_tasks: bool = False
    """Put every task in the test split, as the benchmark's `base` split does."""
    customer: Literal["rule", "model"] = "rule"
    customer_model: str | None = None

    max_turns = 100
    # `hidden` may hold any number of actions to replay, and of assertions to pay a judge for.
    accepts_tasks = False
    _replies = 0

    def open_resources(self) -> None:
        if self.data is None:
            raise OutriderError("tau2's retail tasks need their data: add -o data=FOLDER")
        customers.check_options(self.customer, self.customer_model, self.judge)
        self._domain = read_domain(self.data)
        self.instructions = self._domain.policy

    def tasks(self, split: str) -> Iterator[Task]:
        domain = self._domain
        splits = {"test": list(domain.tasks)} if self.all_tasks else domain.splits
        for task in (domain.tasks[id] for id in splits.get(split, ())):
            prompt = _HELLO if self.customer == "model" else f"{_HANDED_OVER}\n{task.user_scenario.brief()}"
            yield Task(id=task.id, prompt=prompt, hidden=task.model_dump(mode="json"))

    def list_tools(self) -> Sequence[Tool]:
        return list(self._tools.by_name.values())

    async def user_reply(self, message: str) -> str | None:
        if self.customer == "model":
            return await self._caller.reply(message)
        self._replies += 1
        is_listening = customers.requests(message) and self._replies <= 2 * customers.PATIENCE
        return "Yes, if that fits my note. It is all that I can tell you." if is_listening else None

    async def score(self, episode: Episode) -> Reward:
        criteria = self._case.evaluation_criteria
        said = [message.content for message in episode.messages if message.role == "assistant"]
        told = all(any(mentions(text, fact) for text in said) for fact in criteria.communicate_info or ())
        errors = sum(m.role == "tool" and m.content.startswith("Error: ") for m in episode.messages)
        checks = {"ended": episode.answer is not None and errors < MAX_ERRORS}
        if "DB" in criteria.reward_basis:
            target = replay(self._domain.database, criteria.actions or ())
            checks["database"] = self._tools.store.changes() == target.changes
        has_assertions = "NL_ASSERTION" in criteria.reward_basis and bool(criteria.nl_assertions)
        if "COMMUNICATE" in criteria.reward_basis or (has_assertions and not self.judge):
            checks["communicated"] = told
        if has_assertions and self.judge:
            conversation = transcript(episode)
            verdicts = [
                await self.judge.holds(assertion, conversation=conversation)
                for assertion in criteria.nl_assertions or ()
            ]
            checks["assertions"] = all(verdicts)
        parts = {name: float(passed) for name, passed in checks.items()}
        metrics = {"unverified_writes": float(self._tools.unverified_writes), "tool_errors": float(errors)}
        return Reward(
            value=math.prod(parts.values()), success=all(checks.values()), parts=parts, metrics=metrics
        )

    def fingerprints(self) -> dict[str, str]:
        content = self._domain.database.model_dump_json() + self._domain.policy
        return {"database and policy": hashlib.sha256(content.encode()).hexdigest()[:16]}

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        notes = [
            "These are outrider's tools, customer and grader, so this is not an official tau2-bench score."
        ]
        if self.customer == "rule":
            notes.append("The customer gave its whole scenario at once, which is easier: see customer=model.")
        judged = sum(bool(task.hidden["evaluation_criteria"]["nl_assertions"]) for task in tasks)
        if judged and not self.judge:
            notes.append(
                f"With no judge, {judged} tasks' assertions were replaced by their communicate_info."
            )
        if doubtful := [task.id for task in tasks if self._has_refused_write(task)]:
            notes.append(
                "The tools refuse a reference write, so the target lacks it, in these tasks: "
                f"{', '.join(doubtful)}."
            )
        return notes

    def _has_refused_write(self, task: Task) -> bool:
        """A mistyped id would let an idle agent pass. It is no error, as the benchmark has such writes."""
        actions = RetailTask.model_validate(task.hidden).evaluation_criteria.actions or ()
        return bool(replay(self._domain.database, (a for a in actions if a.name in WRITES)).refused)

    @cached_property
    def _case(self) -> RetailTask:
        return RetailTask.model_validate(self.task.hidden)

    @cached_property
    def _tools(self) -> RetailTools:
        return RetailTools(self._domain.database, self.note_change)

    @cached_property
    def _caller(self) -> customers.ModelCustomer:
        return customers.ModelCustomer(
            self.judge, self.customer_model, self._case.user_scenario.brief(), _HELLO
        )
