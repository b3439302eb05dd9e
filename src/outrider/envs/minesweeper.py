"""Minesweeper. A move is rewarded for its exact risk, given the open numbers, and not for its luck."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, cached_property, reduce
from math import comb
from typing import Annotated, Self

from pydantic import Field

from outrider import OutriderError, Script, Task
from outrider.envs.games import ILLEGAL, Game, MoveResult, Position, numbers, rows_of

Clue = tuple[frozenset[int], int]
"""The hidden cells around a number, and how many of them are mines."""
Ways = Counter[int]
"""How many placements there are, by their number of mines."""
SAFE, SURE_FLAG, BEST_GUESS, RISKY, UNSURE_FLAG = 2.0, 1.0, 1.0, -1.0, -1.5
_RULES = (
    "Play Minesweeper: open every cell but the {mines} that hold a mine. ? is hidden, F is flagged, and a "
    "number counts the mines in the cells around it. A move is reveal or flag, then a row and a column, "
    "counted from 1. You lose if you reveal a mine, or flag a cell that is not certain to be one. "
    "Flags are not needed to win."
)


@dataclass(frozen=True)
class Risks:
    """Where the search ran out, `chances` has only the cells that a single clue settles."""

    chances: dict[int, Fraction]
    is_exact: bool


@dataclass(frozen=True)
class Minefield:
    size: int
    mines: frozenset[int]
    budget: int
    opened: frozenset[int] = frozenset()
    flags: frozenset[int] = frozenset()

    @classmethod
    def start(cls, size: int, mines: Iterable[int], budget: int) -> Self:
        return cls(size, frozenset(mines), budget)._open(_centre(size))

    @property
    def is_won(self) -> bool:
        return len(self.opened) + len(self.mines) == self.size**2

    @cached_property
    def risks(self) -> Risks:
        """Only the open numbers and the count of mines go in. Flags are ignored."""
        around = _neighbours(self.size)
        clues = [(around[cell] - self.opened, self._number(cell)) for cell in sorted(self.opened)]
        return _assess(self._hidden(), [clue for clue in clues if clue[0]], len(self.mines), self.budget)

    def picture(self, brief: bool = False) -> str:
        # Tokenizers join a run of marks, but tend to keep each digit apart. No count is 9.
        hidden, gap = ("9", "") if brief else ("?", " ")
        cells = [
            str(self._number(cell)) if cell in self.opened else "F" if cell in self.flags else hidden
            for cell in range(self.size**2)
        ]
        return rows_of(cells, self.size, gap)

    def moves(self) -> Sequence[str]:
        cells = [cell for cell in self._hidden() if cell not in self.flags]
        return [self._move(verb, cell) for verb in ("reveal", "flag") for cell in cells]

    def play(self, move: str) -> MoveResult:
        verb, *place = move.split() or [""]
        if verb not in ("reveal", "flag") or not (named := numbers(place, 2, self.size)):
            return MoveResult(self, ILLEGAL, is_lost=True)
        cell = (named[0] - 1) * self.size + named[1] - 1
        if cell in self.opened or (verb == "reveal" and cell in self.flags):
            return MoveResult(self, ILLEGAL, is_lost=True)
        return self._flag(cell) if verb == "flag" else self._reveal(cell)

    def best_move(self) -> str | None:
        chances = self.risks.chances
        cell = min(sorted(chances), key=chances.__getitem__, default=None)
        if cell is None or (chances[cell] and not self.risks.is_exact):
            return None
        return self._move("reveal", cell)

    def completion(self, start: Position) -> float:
        return len(self.opened) / (self.size**2 - len(self.mines))

    def _flag(self, cell: int) -> MoveResult:
        chance = self.risks.chances.get(cell)
        # A second flag on one cell is not a sure flag, or flagging it for ever would pay.
        if cell in self.flags or cell not in self.mines or chance not in (1, None):
            return MoveResult(self, UNSURE_FLAG, is_lost=True)
        return MoveResult(replace(self, flags=self.flags | {cell}), None if chance is None else SURE_FLAG)

    def _reveal(self, cell: int) -> MoveResult:
        reward, chances = None, self.risks.chances
        if (chance := chances.get(cell)) is not None:
            is_best = self.risks.is_exact and chance == min(chances.values())
            reward = SAFE if chance == 0 else BEST_GUESS if is_best else RISKY
        return (
            MoveResult(self, reward, is_lost=True)
            if cell in self.mines
            else MoveResult(self._open(cell), reward)
        )

    def _open(self, first: int) -> Self:
        opened, queue = {first, *self.opened}, [first]
        for cell in queue:
            if not self._number(cell):
                queue += (found := _neighbours(self.size)[cell] - opened)
                opened |= found
        return replace(self, opened=frozenset(opened))

    def _number(self, cell: int) -> int:
        return len(_neighbours(self.size)[cell] & self.mines)

    def _hidden(self) -> list[int]:
        return [cell for cell in range(self.size**2) if cell not in self.opened]

    def _move(self, verb: str, cell: int) -> str:
        return f"{verb} {cell // self.size + 1} {cell % self.size + 1}"


class Minesweeper(Game):
    """Open every safe cell. A win earns 1, a loss -1, and running out of steps 0."""

    size: Annotated[int, Field(ge=5, le=16)] = 5
    mines: Annotated[int, Field(ge=1)] = 5
    search_budget: Annotated[int, Field(ge=1, le=10_000_000)] = 50_000
    """The steps of the oracle's search in one position. The default size never needs more."""

    example = "reveal 1 2"

    def __init__(self) -> None:
        self._minable = minable(self.size)
        if self.mines > (most := len(self._minable) // 2):
            raise OutriderError(f"mines={self.mines} is too many for size={self.size}: choose up to {most}")
        # Best play must sometimes guess. It wins 80% at the default density, and has no floor beyond it.
        vars(self)["demonstration_rate"] = 0.6 if 5 * self.mines <= self.size**2 else 0.0
        self.introduce(_RULES.format(mines=self.mines), steps=self.size**2)

    def draw(self, dice: random.Random, belongs: Callable[[str], bool]) -> Task | None:
        mines = sorted(dice.sample(self._minable, self.mines))
        board = Minefield.start(self.size, mines, self.search_budget)
        # Layouts that look alike share a split, so that knowing the train split rules out no test layout.
        if board.is_won or not belongs(picture := board.picture()):
            return None
        return self.task_of(board, picture, mines=mines)

    def opening(self) -> Minefield:
        return Minefield.start(self.size, self.task.hidden["mines"], self.search_budget)

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return {**super().cheats(), "flagging the mines, and opening nothing": self._only_flag}

    def _only_flag(self) -> Script:
        for cell in self.task.hidden["mines"]:
            yield self._say(f"flag {cell // self.size + 1} {cell % self.size + 1}")


@dataclass
class _Group:
    ways: Ways = field(default_factory=Counter)
    ways_with_mine: defaultdict[int, Ways] = field(default_factory=lambda: defaultdict(Counter))


class _OutOfStepsError(Exception):
    pass


def minable(size: int) -> list[int]:
    """List the cells outside the centre's block."""
    return sorted(set(range(size**2)) - _neighbours(size)[_centre(size)] - {_centre(size)})


def _assess(hidden: Sequence[int], clues: Sequence[Clue], mines: int, budget: int) -> Risks:
    steps = iter(range(budget))
    try:
        groups = [_enumerate(cells, clues, mines, steps) for cells in _linked_cells(clues)]
    except _OutOfStepsError:
        settled = [(cells, count) for cells, count in clues if count in (0, len(cells))]
        return Risks(
            {cell: Fraction(count > 0) for cells, count in settled for cell in cells}, is_exact=False
        )
    bordering = frozenset[int]().union(*(cells for cells, _ in clues))
    far = [cell for cell in hidden if cell not in bordering]

    def layouts(ways: Ways, free_cells: int, left: int) -> int:
        return sum(count * comb(free_cells, left - used) for used, count in ways.items() if used <= left)

    together = reduce(_join, (group.ways for group in groups), Counter({0: 1}))
    total = layouts(together, len(far), mines)
    chances = dict.fromkeys(bordering, Fraction(0))
    if far:
        chances |= dict.fromkeys(far, Fraction(layouts(together, len(far) - 1, mines - 1), total))
    for group in groups:
        others = reduce(_join, (other.ways for other in groups if other is not group), Counter({0: 1}))
        for cell, ways in group.ways_with_mine.items():
            chances[cell] = Fraction(layouts(_join(ways, others), len(far), mines), total)
    return Risks(chances, is_exact=True)


def _linked_cells(clues: Sequence[Clue]) -> Iterator[list[int]]:
    """Split the cells into groups that share no clue, each in an order that soon completes its clues."""
    unplaced = {cell for cells, _ in clues for cell in cells}
    while unplaced:
        unplaced.remove(first := min(unplaced))
        group = [first]
        for cell in group:
            for cells, _ in clues:
                if cell in cells:
                    group += sorted(cells & unplaced)
                    unplaced -= cells
        yield group


def _enumerate(cells: list[int], clues: Sequence[Clue], mines: int, steps: Iterator[int]) -> _Group:
    touching = [[index for index, clue in enumerate(clues) if cell in clue[0]] for cell in cells]
    needed, room = [count for _, count in clues], [len(around) for around, _ in clues]
    group = _Group()

    def place(at: int, placed: tuple[int, ...]) -> None:
        if next(steps, None) is None:
            raise _OutOfStepsError
        if at == len(cells):
            group.ways[len(placed)] += 1
            for cell in placed:
                group.ways_with_mine[cell][len(placed)] += 1
            return
        for mine in (0, 1) if len(placed) < mines else (0,):
            if all(mine <= needed[clue] < room[clue] + mine for clue in touching[at]):
                for clue in touching[at]:
                    needed[clue], room[clue] = needed[clue] - mine, room[clue] - 1
                place(at + 1, (*placed, cells[at]) if mine else placed)
                for clue in touching[at]:
                    needed[clue], room[clue] = needed[clue] + mine, room[clue] + 1

    place(0, ())
    return group


def _join(first: Ways, second: Ways) -> Ways:
    joined: Ways = Counter()
    for mines, count in first.items():
        for more, other in second.items():
            joined[mines + more] += count * other
    return joined


@cache
def _neighbours(size: int) -> list[frozenset[int]]:
    span = range(size)
    return [
        frozenset(
            (row + down) * size + column + across
            for down in (-1, 0, 1)
            for across in (-1, 0, 1)
            if (down or across) and row + down in span and column + across in span
        )
        for row in span
        for column in span
    ]


def _centre(size: int) -> int:
    return size // 2 * (size + 1)
