"""Sudoku. A grid is its digits in reading order, with 0 for a blank, and has only one solution."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import isqrt
from typing import Annotated

from pydantic import Field

from outrider import OutriderError, Task
from outrider.envs.games import ILLEGAL, Game, MoveResult, Position, numbers, rows_of

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}
"""The height and width of a box, by the grid's size."""
FORCED, TIGHTEST, RIGHT, WRONG = 2.0, 1.0, 0.5, -1.0
USUAL_BLANKS, MOST_BLANKS = {4: 8, 6: 18, 9: 40}, {4: 11, 6: 25, 9: 55}
_RENAMINGS = 30
_RULES = (
    "Play Sudoku: fill each blank (.) so that every row, column and box of {height} rows by {width} columns "
    "holds the digits 1 to {size}. A move is a row, a column and a digit, counted from 1. A wrong digit is "
    "not written. Choosing a filled cell is illegal."
)


@dataclass(frozen=True)
class SudokuBoard:
    digits: tuple[int, ...]
    solution: tuple[int, ...]

    @property
    def size(self) -> int:
        return isqrt(len(self.digits))

    @property
    def is_won(self) -> bool:
        return self.digits == self.solution

    def picture(self, brief: bool = False) -> str:
        # Tokenizers join a run of dots, but tend to keep each digit apart.
        blank, gap = ("0", "") if brief else (".", " ")
        return rows_of([str(digit or blank) for digit in self.digits], self.size, gap)

    def moves(self) -> Sequence[str]:
        return [self._move(cell, digit) for cell in self._choices() for digit in range(1, self.size + 1)]

    def play(self, move: str) -> MoveResult:
        if not (named := numbers(move.split(), 3, self.size)):
            return MoveResult(self, ILLEGAL, is_lost=True)
        row, column, digit = named
        if self.digits[cell := (row - 1) * self.size + column - 1]:
            return MoveResult(self, ILLEGAL, is_lost=True)
        if digit != self.solution[cell]:
            return MoveResult(self, WRONG)
        choices = self._choices()
        reward = (
            FORCED if choices[cell] == 1 else TIGHTEST if choices[cell] == min(choices.values()) else RIGHT
        )
        return MoveResult(
            replace(self, digits=(*self.digits[:cell], digit, *self.digits[cell + 1 :])), reward
        )

    def best_move(self) -> str:
        choices = self._choices()
        cell = min(choices, key=choices.__getitem__)
        return self._move(cell, self.solution[cell])

    def completion(self, start: Position) -> float:
        assert isinstance(start, SudokuBoard)
        return 1 - self.digits.count(0) / start.digits.count(0)

    def _choices(self) -> dict[int, int]:
        """Count the candidates of each blank."""
        grid = SudokuGrid(self.digits)
        return {cell: grid.candidates(cell).bit_count() for cell in grid.blanks()}

    def _move(self, cell: int, digit: int) -> str:
        return f"{cell // self.size + 1} {cell % self.size + 1} {digit}"


class Sudoku(Game):
    """Fill the grid, one digit to a move. A win earns 1, an illegal move -1, and running out of steps 0."""

    size: int = 9
    blanks: Annotated[int, Field(ge=1)] | None = None
    """By default, about half of the cells."""

    example = "2 4 1"

    def __init__(self) -> None:
        if self.size not in BOXES:
            raise OutriderError(f"Sudoku has no size={self.size}: choose from {', '.join(map(str, BOXES))}")
        self._blanks = self.blanks or USUAL_BLANKS[self.size]
        if self._blanks > (most := MOST_BLANKS[self.size]):
            raise OutriderError(
                f"blanks={self.blanks} rarely leaves one solution at size={self.size}: choose up to {most}"
            )
        height, width = BOXES[self.size]
        # In the paper's proportion: 100 steps for 40 blanks.
        self.introduce(_RULES.format(height=height, width=width, size=self.size), steps=5 * self._blanks // 2)

    def draw(self, dice: random.Random, belongs: Callable[[str], bool]) -> Task | None:
        grid = draw_solution(dice, self.size)
        # Swapping digits about gives another solution, far sooner than drawing one does.
        for _ in range(_RENAMINGS):
            names = dice.sample(range(1, self.size + 1), self.size)
            solution = [names[digit - 1] for digit in grid]
            if belongs(family := str(solution)) and (digits := dig(dice, solution, self._blanks)):
                board = SudokuBoard(tuple(digits), tuple(solution))
                return self.task_of(board, family, digits=digits, solution=solution)
        return None

    def opening(self) -> SudokuBoard:
        return SudokuBoard(tuple(self.task.hidden["digits"]), tuple(self.task.hidden["solution"]))


class SudokuGrid:
    """Keeps a bit for each digit in each row, column and box, so that a cell's candidates cost one look."""

    def __init__(self, digits: Sequence[int]) -> None:
        self.size, self.digits = isqrt(len(digits)), [0] * len(digits)
        self._units, self._used = _units(self.size), [0] * (3 * self.size)
        self._all = (2 << self.size) - 2
        for cell, digit in enumerate(digits):
            if digit:
                self.write(cell, digit)

    def write(self, cell: int, digit: int) -> None:
        """Write a digit, or erase with 0."""
        change = (1 << self.digits[cell]) ^ (1 << digit)
        self.digits[cell] = digit
        for unit in self._units[cell]:
            self._used[unit] ^= change

    def candidates(self, cell: int) -> int:
        """Return a bit for each digit that is absent from the cell's row, column and box."""
        row, column, box = self._units[cell]
        return self._all & ~(self._used[row] | self._used[column] | self._used[box])

    def blanks(self) -> list[int]:
        return [cell for cell, digit in enumerate(self.digits) if not digit]

    def solve(self, dice: random.Random | None = None) -> bool:
        """Fill the grid, or leave it as it was and return False."""
        return self._fill(self.blanks(), dice)

    def _fill(self, blanks: list[int], dice: random.Random | None) -> bool:
        if not blanks:
            return True
        tightest, fewest = 0, self.size + 1
        for cell in blanks:
            if (count := self.candidates(cell).bit_count()) < fewest:
                tightest, fewest = cell, count
                if count <= 1:
                    break
        digits, rest = list(_digits_of(self.candidates(tightest))), blanks.copy()
        rest.remove(tightest)
        if dice and fewest > 1:
            dice.shuffle(digits)
        for digit in digits:
            self.write(tightest, digit)
            if self._fill(rest, dice):
                return True
        self.write(tightest, 0)
        return False


def draw_solution(dice: random.Random, size: int) -> list[int]:
    grid = SudokuGrid([0] * size**2)
    grid.solve(dice)
    return grid.digits


def dig(dice: random.Random, solution: Sequence[int], blanks: int) -> list[int] | None:
    """Erase cells while the solution stays the only one. Return None if too few can go."""
    grid = SudokuGrid(solution)
    for cell in dice.sample(range(len(solution)), len(solution)):
        grid.write(cell, 0)
        rivals = _digits_of(grid.candidates(cell) & ~(1 << solution[cell]))
        if any(_allows(grid, cell, digit) for digit in rivals):
            grid.write(cell, solution[cell])
        elif not (blanks := blanks - 1):
            return grid.digits
    return None


def _digits_of(candidates: int) -> Iterator[int]:
    return (digit for digit in range(1, candidates.bit_length()) if candidates >> digit & 1)


def _allows(grid: SudokuGrid, cell: int, digit: int) -> bool:
    others = [blank for blank in grid.blanks() if blank != cell]
    grid.write(cell, digit)
    if is_solved := grid.solve():
        for blank in others:
            grid.write(blank, 0)
    grid.write(cell, 0)
    return is_solved


@cache
def _units(size: int) -> list[tuple[int, int, int]]:
    height, width = BOXES[size]
    return [
        (row, size + column, 2 * size + row // height * height + column // width)
        for row in range(size)
        for column in range(size)
    ]
