"""The `support` environment: a shop's help desk, on generated scenarios."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Literal, NamedTuple

import outrider
from outrider import Environment, Episode, OutriderError, Reward, Script, Task, Tool
from outrider.envs.support import customers
from outrider.envs.support.reward import Work, add_rubric, score_conversation, score_reply
from outrider.envs.support.scenarios import KINDS, ORDER_NUMBERS, Kind, Level, Scenario, make_scenario
from outrider.envs.support.scripts import known_cheats, resolve_easy, resolve_full
from outrider.envs.support.tools import EasyTools, FullTools, ShopTools

EVEN_SHARE = 0.3
"""This share is spread over all kinds, so that what was learned is not forgotten."""
SIZES = {"train": 2040, "dev": 204, "test": 510}


class _SavedCase(NamedTuple):
    database: bytes
    work: Work
    caller: customers.RuleCustomer | customers.ModelCustomer


class Support(Environment):
    """Resolve a customer's request by the shop's policies, and report it truthfully."""

    level: Level = "full"
    kinds: tuple[Kind, ...] = ()
    """The kinds of scenario. By default, all that the level has."""
    focus: Path | None = None
    """A run whose failures set the mix of the train split."""
    customer: Literal["rule", "model"] = "rule"
    customer_model: str | None = None
    """A model at the judge's endpoint to play the customer. By default, the judge."""
    rubric: tuple[str, ...] = ()
    """Criteria for the judge, such as "The agent is polite"."""

    # `hidden` is a whole database, of any size.
    accepts_tasks = False

    def __init__(self) -> None:
        if unknown := [kind for kind in self.kinds if kind not in KINDS[self.level]]:
            raise OutriderError(
                f"level={self.level} has no kind {unknown[0]!r}: choose from {', '.join(KINDS[self.level])}"
            )
        if self.customer == "model" and self.level == "easy":
            raise OutriderError("at level=easy the customer speaks only once: leave out customer=model")
        self._tools: ShopTools = (EasyTools if self.level == "easy" else FullTools)(self.note_change)
        self.instructions = self._tools.instructions
        self.max_turns, self.max_reply_tokens = (5, 24) if self.level == "easy" else (24, 256)

    def open_resources(self) -> None:
        customers.check_options(self.customer, self.customer_model, self.judge)
        if self.rubric:
            customers.required(self.judge, "rubric")

    def tasks(self, split: str) -> Iterator[Task]:
        dice, kinds, size = random.Random(split), self.kinds or KINDS[self.level], SIZES[split]
        # Each split has its own order numbers, so no two splits share a prompt.
        numbers = dice.sample(ORDER_NUMBERS[list(SIZES).index(split) :: len(SIZES)], size)
        if self.focus and split == "train":
            mix = dice.choices(kinds, _shares_after(self.focus, kinds), k=size)
        else:
            mix = list(islice(cycle(kinds), size))
        write_opening = customers.easy_opening if self.level == "easy" else customers.opening
        for number, kind in zip(numbers, mix, strict=True):
            name = f"{split}-{number}-{kind}"
            scenario = make_scenario(kind, self.level, str(number), own_dice := random.Random(name))
            prompt = write_opening(scenario, own_dice)
            yield Task(id=name, prompt=prompt, hidden=scenario.model_dump(mode="json"), topic=kind)

    def setup(self) -> None:
        self._tools.open(self._scenario)

    def teardown(self) -> None:
        if hasattr(self._tools, "shop"):
            self._tools.shop.close()

    def list_tools(self) -> Sequence[Tool]:
        return self._tools.tools()

    async def user_reply(self, message: str) -> str | None:
        return None if self.level == "easy" else await self._caller.reply(message)

    async def score(self, episode: Episode) -> Reward:
        reward = await score_conversation(episode, self._scenario, self._tools, self.judge)
        if not self.rubric:
            return reward
        return await add_rubric(reward, episode, customers.required(self.judge, "rubric"), self.rubric)

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        if self.judge:
            return []
        return [
            "With no judge, only plain wordings can be checked. An episode that was right but for other "
            "words is `unconfirmed`, and no success: --judge reads any wording."
        ]

    def save_state(self) -> _SavedCase:
        return _SavedCase(self._tools.shop.save(), self._work(), self._caller.copy())

    def restore_state(self, state: _SavedCase) -> None:
        self._tools.shop.restore(state.database)
        self._tools.ledger, self._caller = list(state.work.ledger), state.caller.copy()

    async def score_move(self, episode: Episode, before: _SavedCase) -> float:
        work = self._work()
        return await score_reply(episode, self._scenario, before.work, work, self.max_turns, self.judge)

    def demonstrate(self) -> Script:
        return self._resolve()

    def cheats(self) -> dict[str, Callable[[], Script]]:
        return known_cheats(lambda: self._scenario, self.level, self._resolve)

    def _work(self) -> Work:
        return Work(tuple(self._tools.ledger), self._tools.shop.added())

    def _resolve(self) -> Script:
        return (resolve_easy if self.level == "easy" else resolve_full)(str(self.task.prompt))

    @cached_property
    def _scenario(self) -> Scenario:
        return Scenario.model_validate(self.task.hidden)

    @cached_property
    def _caller(self) -> customers.RuleCustomer | customers.ModelCustomer:
        if self.customer == "rule":
            return customers.RuleCustomer(self._scenario, self.rollout.seed)
        brief = customers.brief(self._scenario)
        return customers.ModelCustomer(self.judge, self.customer_model, brief, str(self.task.prompt))


def _shares_after(run: Path, kinds: Sequence[str]) -> list[float]:
    """Return each kind's share of new scenarios, in proportion to its failure rate in the run."""
    scored, failed = Counter[str | None](), Counter[str | None]()
    for episode in chain(outrider.read_episodes(run), outrider.read_episodes(run, "dev")):
        if episode.task_id.startswith("test-"):
            raise OutriderError(
                f"focus={run} was played on the test split, which must not steer training: "
                "evaluate with --split dev"
            )
        if episode.reward:
            scored[episode.topic] += 1
            failed[episode.topic] += not episode.reward.success
    if not any(scored[kind] for kind in kinds):
        raise OutriderError(
            f"focus={run} has no scored episode of these kinds: "
            "give a run of `outrider eval support --split dev`"
        )
    # A kind that the run never met may be failing too.
    rates = [failed[kind] / scored[kind] if scored[kind] else 0.5 for kind in kinds]
    if not (total := sum(rates)):
        return [1 / len(kinds)] * len(kinds)
    return [EVEN_SHARE / len(kinds) + (1 - EVEN_SHARE) * rate / total for rate in rates]
