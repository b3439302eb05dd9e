"""Sokoban. One search backwards from the goals gives the distance of every position, and so each reward."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Self

from pydantic import Field

from outrider import OutriderError, Task
from outrider.envs.games import ILLEGAL, Game, MoveResult, Position, rows_of

_PLAYER_BITS = 8
SHORTEST, OTHER, DEAD_END = 2.0, 0.0, -2.0
DIRECTIONS = "up", "down", "left", "right"
_RULES = (
    "Play Sokoban: push every box onto a goal. # is a wall, _ floor, O a goal, X a box, V a box on a goal, "
    "P you, and S you on a goal. Move up, down, left or right. You can push one box at a time, and never "
    "pull. You lose if a move changes nothing, or leaves no solution within {depth} moves."
)


@dataclass(frozen=True)
class Room:
    """A square whose edge is wall. Solutions count up to `depth` moves, and `budget` positions are kept."""

    size: int
    floor: int
    goals: int
    depth: int
    budget: int

    @property
    def offsets(self) -> tuple[int, ...]:
        return -self.size, self.size, -1, 1


@dataclass(frozen=True)
class SokobanBoard:
    """`boxes` has a bit for each cell, as the room's `floor` and `goals` do."""

    room: Room
    boxes: int
    player: int

    @classmethod
    def from_picture(cls, picture: str, depth: int, budget: int) -> Self:
        cells = picture.split()

        def bits(symbols: str) -> int:
            return sum(1 << cell for cell, symbol in enumerate(cells) if symbol in symbols)

        room = Room(picture.count("\n") + 1, bits("_OXVPS"), bits("OVS"), depth, budget)
        return cls(room, bits("XV"), bits("PS").bit_length() - 1)

    @property
    def is_won(self) -> bool:
        return self.boxes == self.room.goals

    def picture(self, brief: bool = False) -> str:
        size = self.room.size
        span = range(1, size - 1) if brief else range(size)
        return rows_of([self._symbol(row * size + column) for row in span for column in span], len(span), " ")

    def moves(self) -> Sequence[str]:
        return DIRECTIONS

    def moved(self, direction: str) -> Self:
        """Walk or push. A move that is blocked changes nothing."""
        offset = self.room.offsets[DIRECTIONS.index(direction)]
        target, free = self.player + offset, self.room.floor & ~self.boxes
        if free >> target & 1:
            return replace(self, player=target)
        if self.boxes >> target & 1 and free >> (target + offset) & 1:
            return replace(self, player=target, boxes=self.boxes ^ (1 << target) ^ (1 << (target + offset)))
        return self

    def distance(self) -> float | None:
        """Count the moves of a shortest solution: infinite if none is within the depth, None if unknown."""
        return _search(self.room).distance(self.boxes, self.player)

    def play(self, move: str) -> MoveResult:
        if move not in DIRECTIONS or (after := self.moved(move)) == self:
            return MoveResult(self, ILLEGAL, is_lost=True)
        before, left = self.distance(), after.distance()
        if left is None:
            return MoveResult(after, None)
        if left > self.room.depth:
            return MoveResult(after, DEAD_END, is_lost=True)
        # The search finishes each distance or drops it, so one step into it from outside is a step closer.
        return MoveResult(after, SHORTEST if before is None or left < before else OTHER)

    def best_move(self) -> str | None:
        return next((move for move in DIRECTIONS if self.play(move).reward == SHORTEST), None)

    def completion(self, start: Position) -> float | None:
        assert isinstance(start, SokobanBoard)
        if self.is_won:
            return 1.0
        initial, left = start.distance(), self.distance()
        if initial is None:
            return None
        return 0.0 if left is None or left >= initial else 1 - left / initial

    def _symbol(self, cell: int) -> str:
        if not self.room.floor >> cell & 1:
            return "#"
        symbols = "PS" if cell == self.player else "XV" if self.boxes >> cell & 1 else "_O"
        return symbols[self.room.goals >> cell & 1]


class Sokoban(Game):
    """Push each box onto a goal. A win earns 1, a loss -1, and running out of steps 0."""

    size: Annotated[int, Field(ge=5, le=12)] = 7
    """The side of the room, its outer wall included."""
    boxes: Annotated[int, Field(ge=1, le=8)] = 3
    depth: Annotated[int, Field(ge=2, le=200)] = 25
    """The longest solution that counts, at the start and after each move."""
    search_budget: Annotated[int, Field(ge=1, le=2_000_000)] = 100_000
    """The positions that the oracle may keep for a room. The default size never needs more."""

    example = "up"

    def __init__(self) -> None:
        if self.boxes > (most := min(self.depth, (self.size - 2) ** 2 // 4)):
            raise OutriderError(
                f"boxes={self.boxes} is too many for size={self.size} and depth={self.depth}: "
                f"choose up to {most}, or raise those"
            )
        # In the paper's proportion: 36 steps at a depth of 25.
        self.introduce(_RULES.format(depth=self.depth), steps=(36 * self.depth + 24) // 25)

    def draw(self, dice: random.Random, belongs: Callable[[str], bool]) -> Task | None:
        level = draw_level(dice, self.size, self.boxes, self.depth, self.search_budget)
        if level is None or not belongs(picture := level.picture()):
            return None
        return self.task_of(level, picture, level=picture)

    def opening(self) -> SokobanBoard:
        return SokobanBoard.from_picture(self.task.hidden["level"], self.depth, self.search_budget)


@dataclass(frozen=True)
class Distances:
    known: dict[int, int]
    is_complete: bool

    def distance(self, boxes: int, player: int) -> float | None:
        return self.known.get(boxes << _PLAYER_BITS | player, math.inf if self.is_complete else None)


def draw_level(dice: random.Random, size: int, boxes: int, depth: int, budget: int) -> SokobanBoard | None:
    """Return a level that takes from 2 to `depth` moves and has no box on a goal, or None for a poor draw.

    Its boxes are pulled off their goals, so it has a solution and needs no search.
    """
    inside = [row * size + column for row in range(1, size - 1) for column in range(1, size - 1)]
    floor = dice.sample(inside, len(inside) - dice.randint(0, len(inside) // 4))
    goals = sum(1 << cell for cell in floor[:boxes])
    room = Room(size, sum(1 << cell for cell in floor), goals, depth, budget)
    level, moves_left = SokobanBoard(room, goals, floor[boxes]), depth
    for pulls in range(dice.randint(boxes, 4 * boxes)):
        # Where the player stands in the solved room is free, so the walk to the first box costs nothing.
        walks = {cell: length if pulls else 0 for cell, length in _walks(level).items()}
        if not (choices := _pulls(level, [cell for cell in walks if walks[cell] < moves_left])):
            break
        cell, offset = dice.choice(choices)
        level = SokobanBoard(room, level.boxes ^ (1 << cell) ^ (1 << (cell - offset)), cell + offset)
        moves_left -= walks[cell] + 1
    if level.boxes & goals:
        return None
    start = dice.choice([cell for cell, length in _walks(level).items() if length <= moves_left])
    level = SokobanBoard(room, level.boxes, start)
    return None if any(level.moved(direction).is_won for direction in DIRECTIONS) else level


def _cells_of(bits: int) -> Iterator[int]:
    return (cell for cell in range(bits.bit_length()) if bits >> cell & 1)


@lru_cache(maxsize=128)
def _search(room: Room) -> Distances:
    """A distance that does not fit the budget is dropped whole, so what is kept is all that is so near."""
    frontier = {room.goals << _PLAYER_BITS | player for player in _cells_of(room.floor & ~room.goals)}
    known, offsets = dict.fromkeys(frontier, 0), room.offsets
    for distance in range(1, room.depth + 1):
        earlier = set()
        for position in frontier:
            boxes, player = position >> _PLAYER_BITS, position & (1 << _PLAYER_BITS) - 1
            free = room.floor & ~boxes
            for offset in offsets:
                if free >> (player + offset) & 1:
                    earlier.add(position + offset)
                    if boxes >> (player - offset) & 1:
                        pulled = boxes ^ (1 << player) ^ (1 << (player - offset))
                        earlier.add(pulled << _PLAYER_BITS | player + offset)
        frontier = earlier.difference(known)
        if frontier and len(known) + len(frontier) > room.budget:
            return Distances(known, is_complete=False)
        known.update(dict.fromkeys(frontier, distance))
    return Distances(known, is_complete=True)


def _pulls(level: SokobanBoard, places: list[int]) -> list[tuple[int, int]]:
    """List where to stand and which way to pull. Boxes still on a goal come first."""
    room, free = level.room, level.room.floor & ~level.boxes
    pulls = [
        (box + offset, offset)
        for box in _cells_of(level.boxes)
        for offset in room.offsets
        if box + offset in places and free >> (box + 2 * offset) & 1 and not room.goals >> (box + offset) & 1
    ]
    return [(cell, offset) for cell, offset in pulls if room.goals >> (cell - offset) & 1] or pulls


def _walks(level: SokobanBoard) -> dict[int, int]:
    """Return the steps to each cell that the player can reach without pushing."""
    free, offsets = level.room.floor & ~level.boxes, level.room.offsets
    lengths, queue = {level.player: 0}, [level.player]
    for cell in queue:
        for offset in offsets:
            if free >> (step := cell + offset) & 1 and step not in lengths:
                lengths[step] = lengths[cell] + 1
                queue.append(step)
    return lengths
