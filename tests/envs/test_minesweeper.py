import random
from dataclasses import replace
from fractions import Fraction
from itertools import combinations

import pytest

from outrider.envs.minesweeper import Minefield, minable


def number(cell, mines, size):
    return sum(abs(cell // size - mine // size) < 2 and abs(cell % size - mine % size) < 2 for mine in mines)


def brute_force(board):
    hidden = [cell for cell in range(board.size**2) if cell not in board.opened]
    shown = {cell: number(cell, board.mines, board.size) for cell in board.opened}
    clues = sorted(shown.items(), key=lambda clue: -clue[1])
    layouts = [
        layout
        for layout in combinations(hidden, len(board.mines))
        if all(number(cell, layout, board.size) == count for cell, count in clues)
    ]
    return {cell: Fraction(sum(cell in layout for layout in layouts), len(layouts)) for cell in hidden}


def positions(count, size, mines):
    """Safe cells are opened at random, which leaves clues apart and cells next to no number."""
    dice = random.Random(0)
    for _ in range(count):
        board = Minefield.start(size, dice.sample(minable(size), mines), 50_000)
        while not board.is_won:
            yield board
            row, column = divmod(dice.choice(sorted({*range(size**2)} - board.opened - board.mines)), size)
            board = board.play(f"reveal {row + 1} {column + 1}").position


def place(cell, size):
    return f"{cell // size + 1} {cell % size + 1}"


@pytest.mark.parametrize(("count", "size", "mines"), [(25, 5, 5), (15, 6, 4)])
def test_chances_and_rewards_agree_with_brute_force(count, size, mines):
    met = set()
    for board in positions(count, size, mines):
        chances = brute_force(board)
        assert (board.risks.chances, board.risks.is_exact) == (chances, True)
        for cell, chance in chances.items():
            reveal, flag = (board.play(f"{verb} {place(cell, size)}") for verb in ("reveal", "flag"))
            assert reveal.reward == (2 if chance == 0 else 1 if chance == min(chances.values()) else -1)
            assert reveal.is_lost == (cell in board.mines)
            assert (flag.reward, flag.is_lost) == ((1, False) if chance == 1 else (-1.5, True))
            met.add((reveal.reward, reveal.is_lost))
        assert board.play(board.best_move()).reward == (1 if min(chances.values()) else 2)
    assert met >= {(2, False), (-1, False), (-1, True)}
    assert size == 6 or met >= {(1, False), (1, True)}


def test_an_oracle_out_of_budget_says_so_and_is_right_or_silent():
    met = set()
    for board in positions(20, 5, 5):
        starved = replace(board, budget=1)
        assert not starved.risks.is_exact
        assert starved.risks.chances.items() <= board.risks.chances.items()
        for move in board.moves():
            reward = starved.play(move).reward
            assert reward in (None, board.play(move).reward)
            met.add(reward)
        assert starved.best_move() is None or board.play(starved.best_move()).reward == 2
    assert met >= {None, 1, -1, -1.5}


def test_zeros_open_their_neighbours_and_a_flag_pays_once():
    board = Minefield.start(5, [0, 2, 24], 50_000)
    assert board.picture() == "? ? ? 1 0\n1 2 1 1 0\n0 0 0 0 0\n0 0 0 1 1\n0 0 0 1 ?"
    assert board.completion(board) == 21 / 22
    flagged = board.play("flag 5 5").position
    assert flagged.picture(brief=True) == "99910\n12110\n00000\n00011\n0001F"
    assert flagged.risks == board.risks
    assert flagged.play("reveal 1 2").position.is_won
    assert (flagged.play("flag 5 5").reward, flagged.play("flag 5 5").is_lost) == (-1.5, True)
    for move in "reveal 5 5", "reveal 3 3", "flag 3 3", "reveal 0 1", "reveal 1 6", "open 1 2", "reveal", "":
        assert (flagged.play(move).reward, flagged.play(move).is_lost) == (-2, True)
