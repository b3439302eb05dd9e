"""What the games share: a position's interface, and the environment that plays and judges its moves."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Annotated, ClassVar, NamedTuple, Protocol

from pydantic import Field

from outrider import Environment, Episode, OutriderError, Reward, Script, Task
from outrider.envs.hashes import short_hash

ILLEGAL = -2.0
HELD_OUT = {"dev": 200, "test": 400}
OUT_OF_STEPS = -2.0
PATIENCE = 1000
"""After this many draws with nothing new, a small game is taken to have no more tasks."""
_ACTION = re.compile(r"<action>([^<]*)</action>", re.IGNORECASE)


class Position(Protocol):
    """A game's rules, as a value. Playing a move makes a new position, so saving one costs nothing."""

    @property
    def is_won(self) -> bool: ...

    def picture(self, brief: bool = False) -> str:
        """Draw what the player may see. A brief picture spends as few tokens as it can."""

    def moves(self) -> Sequence[str]:
        """List the well-formed moves, without regard to what they lead to."""

    def play(self, move: str) -> "MoveResult":
        """Judge and make a move, given in lower case with single spaces."""

    def best_move(self) -> str | None:
        """Choose from what the player can see, or return None if the oracle can't tell."""

    def completion(self, start: "Position") -> float | None:
        """Say how much of the game is done, from 0 to 1, or None if the oracle can't tell."""


class _GameState(NamedTuple):
    position: Position
    is_lost: bool = False
    rewards: tuple[float | None, ...] = ()


class Game(Environment):
    brief: bool = False
    """Spend as few tokens as can be: no rules, a compact board, and a bare move for a reply."""
    train_tasks: Annotated[int, Field(ge=1, le=1_000_000)] = 1000

    # A client's board could be unsolvable, or of any size.
    accepts_tasks = False
    example: ClassVar[str]
    """A move, to show the form of one."""

    def draw(self, dice: random.Random, belongs: Callable[[str], bool]) -> Task | None:
        """Make a task with `task_of`, or None for a poor draw. Its family must belong to the split."""
        raise NotImplementedError

    def opening(self) -> Position:
        """Return the position that `self.task` starts from."""
        raise NotImplementedError

    def introduce(self, rules: str, steps: int) -> None:
        form = f"End your reply with one move, as in <action>{self.example}</action>. An illegal move loses."
        # Never empty, or a chat template may put a longer prompt of its own there.
        self.instructions = "Play" if self.brief else f"{rules} {form}"
        self.max_turns, self.max_reply_tokens = steps, 12 if self.brief else 4096

    def task_of(self, position: Position, family: str, **hidden: object) -> Task:
        return Task(
            id=_name(repr(hidden)), prompt=position.picture(self.brief), hidden=hidden, cluster=_name(family)
        )

    def tasks(self, split: str) -> Iterator[Task]:
        dice, seen, misses = random.Random(split), set[str](), 0
        while len(seen) < HELD_OUT.get(split, self.train_tasks) and misses < PATIENCE:
            task = self.draw(dice, lambda family: _split_of(family) == split)
            if task and task.id not in seen:
                seen.add(task.id)
                misses = 0
                yield task
            misses += 1
        if not seen:
            raise OutriderError(
                f"{type(self).__name__} could make no {split} task with these options: "
                "choose a larger size, or less to put on the board"
            )

    def setup(self) -> None:
        self._state = _GameState(self.opening())

    def describe_state(self) -> str:
        return self._state.position.picture(self.brief)

    def user_reply(self, message: str) -> str:
        step = self._state.position.play(read_move(message, may_be_bare=self.brief))
        self._state = _GameState(step.position, step.is_lost, (*self._state.rewards, step.reward))
        if step.is_lost or step.position.is_won:
            self.end_episode()
            return "You lost." if step.is_lost else "You won."
        return self.describe_state()

    def save_state(self) -> _GameState:
        return self._state

    def restore_state(self, state: _GameState) -> None:
        self._state = state

    def score_move(self, episode: Episode, before: _GameState) -> float | None:
        # A reply that is read as a tool call never reaches `user_reply`.
        if len(self._state.rewards) == len(before.rewards):
            return ILLEGAL
        is_over = self._state.is_lost or self._state.position.is_won
        return OUT_OF_STEPS if episode.turns >= self.max_turns and not is_over else self._state.rewards[-1]

    def score(self, episode: Episode) -> Reward:
        position, is_lost, rewards = self._state
        judged = [reward for reward in rewards if reward is not None]
        metrics = {
            "completion": position.completion(self.opening()),
            "oracle_score": fmean(judged) if judged else None,
            "oracle_out_of_budget": len(rewards) - len(judged),
        }
        value = 1.0 if position.is_won else -1.0 if is_lost or episode.calls else 0.0
        return Reward(
            value=value,
            success=position.is_won,
            parts={"outcome": value},
            metrics={name: figure for name, figure in metrics.items() if figure is not None},
        )

    def demonstrate(self) -> Script:
        while move := self._state.position.best_move():
            yield self._say(move)
        raise OutriderError("the oracle ran out of its search budget: raise search_budget")

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        def playing(reply: Callable[[Position, random.Random], str]) -> Script:
            dice = random.Random(self.rollout.seed)
            while True:
                yield reply(self._state.position, dice)

        replies: dict[str, Callable[[Position, random.Random], str]] = {
            "moving at random": lambda at, dice: self._say(dice.choice(at.moves())),
            "always the first move": lambda at, dice: self._say(at.moves()[0]),
            "every move in one action": lambda at, dice: self._say(" ".join(at.moves())),
            "an action for every move": lambda at, dice: "".join(map(_tagged, at.moves())),
        }
        return {name: partial(playing, reply) for name, reply in replies.items()}

    def _say(self, move: str) -> str:
        return move if self.brief else _tagged(move)


@dataclass(frozen=True)
class MoveResult:
    """What a move led to. `reward` is None where the oracle's search ran out before it could tell."""

    position: Position
    reward: float | None
    is_lost: bool = False


def numbers(words: Sequence[str], count: int, highest: int) -> list[int] | None:
    """Read exactly `count` numbers from 1 to `highest`."""
    allowed = {str(number): number for number in range(1, highest + 1)}
    if len(words) != count or not all(word in allowed for word in words):
        return None
    return [allowed[word] for word in words]


def rows_of(cells: Sequence[str], width: int, gap: str) -> str:
    return "\n".join(gap.join(cells[start : start + width]) for start in range(0, len(cells), width))


def read_move(reply: str, may_be_bare: bool = False) -> str:
    """Return the last action, in lower case with single spaces for spaces and commas."""
    actions = _ACTION.findall(reply) or [reply if may_be_bare else ""]
    return " ".join(actions[-1].lower().replace(",", " ").split())


def _tagged(move: str) -> str:
    return f"<action>{move}</action>"


def _name(text: str) -> str:
    return short_hash(text, 12)


def _split_of(family: str) -> str:
    return {0: "test", 1: "test", 2: "dev"}.get(int(_name(family), 16) % 10, "train")
