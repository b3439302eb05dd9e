import random
from collections import Counter

import pytest

from outrider.envs.sudoku import BOXES, SudokuBoard, dig, draw_solution


def candidates(digits, cell, size):
    height, width = BOXES[size]
    row, column = divmod(cell, size)
    return set(range(1, size + 1)) - {
        digits[r * size + c]
        for r in range(size)
        for c in range(size)
        if r == row or c == column or (r // height, c // width) == (row // height, column // width)
    }


def solutions(digits, size):
    if 0 not in digits:
        yield digits
        return
    cell = digits.index(0)
    for digit in candidates(digits, cell, size):
        yield from solutions([*digits[:cell], digit, *digits[cell + 1 :]], size)


def boards(count, size, blanks):
    dice = random.Random(0)
    while count:
        if digits := dig(dice, solution := draw_solution(dice, size), blanks):
            count -= 1
            yield SudokuBoard(tuple(digits), tuple(solution))


@pytest.mark.parametrize(("count", "size", "blanks"), [(60, 4, 11), (15, 6, 22), (8, 9, 40)])
def test_a_puzzle_has_its_blanks_and_exactly_one_solution(count, size, blanks):
    for board in boards(count, size, blanks):
        assert board.digits.count(0) == blanks
        assert list(solutions(list(board.digits), size)) == [list(board.solution)]
        for cell, digit in enumerate(board.solution):
            assert candidates([*board.solution[:cell], 0, *board.solution[cell + 1 :]], cell, size) == {digit}


def test_rewards_follow_the_candidates():
    met = Counter()
    for board in [*boards(12, 6, 25), *boards(6, 9, 55)]:
        size = board.size
        counts = {at: len(candidates(board.digits, at, size)) for at, d in enumerate(board.digits) if not d}
        for cell, count in counts.items():
            place, digit = f"{cell // size + 1} {cell % size + 1}", board.solution[cell]
            right, wrong = board.play(f"{place} {digit}"), board.play(f"{place} {digit % size + 1}")
            assert right.reward == (2 if count == 1 else 1 if count == min(counts.values()) else 0.5)
            assert right.position.completion(board) == pytest.approx(1 / len(counts))
            assert (wrong.position, wrong.reward, wrong.is_lost) == (board, -1, False)
            met[right.reward] += 1
    assert set(met) == {2, 1, 0.5}


@pytest.mark.parametrize("move", ["1 2 2", "0 1 1", "5 1 1", "1 1 5", "1 1 0", "1 1", "1 1 1 1", "¹ 1 1", ""])
def test_a_filled_cell_or_a_number_out_of_range_loses(move):
    solution = tuple(map(int, "1234341221434321"))
    board = SudokuBoard((0, *solution[1:]), solution)
    assert (board.play(move).reward, board.play(move).is_lost) == (-2, True)
    assert board.play("1 1 1").position.is_won
