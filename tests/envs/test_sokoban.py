import math
import random
from dataclasses import replace

import pytest

from outrider.envs.sokoban import DIRECTIONS, SokobanBoard, draw_level

ROOM = """\
# # # # # #
# _ _ _ _ #
# P X _ O #
# _ _ _ _ #
# _ _ _ _ #
# # # # # #"""


def levels(count, *settings):
    dice, found = random.Random(0), []
    while len(found) < count:
        found += filter(None, [draw_level(dice, *settings, budget=100_000)])
    return found


def searched_forwards(board):
    frontier, seen = {board}, {board}
    for distance in range(board.room.depth + 1):
        if any(position.is_won for position in frontier):
            return distance
        frontier = {position.moved(move) for position in frontier for move in DIRECTIONS} - seen
        seen |= frontier
    return math.inf


def wanderings(count, *settings):
    dice = random.Random(1)
    for board in levels(count, *settings):
        while not board.is_won and board.distance() < math.inf and dice.random() < 0.8:
            yield board
            board = board.moved(dice.choice(DIRECTIONS))


@pytest.mark.parametrize(
    ("moves", "reward", "is_lost", "completion"),
    [
        ("right", 2, False, 0.5),
        ("right right", 2, False, 1),
        ("up", 0, False, 0),
        ("left", -2, True, 0),
        ("north", -2, True, 0),
        ("up right down", 0, False, 0),
        ("up right down down", -2, True, 0),
    ],
)
def test_each_kind_of_move_gets_its_reward(moves, reward, is_lost, completion):
    board = start = SokobanBoard.from_picture(ROOM, depth=25, budget=1000)
    for move in moves.split():
        step = board.play(move)
        board = step.position
    assert (step.reward, step.is_lost, board.completion(start)) == (reward, is_lost, completion)


def test_a_box_pushes_no_other_and_a_solution_past_the_depth_is_none():
    crowded = SokobanBoard.from_picture(ROOM.replace("X _ O", "X V O"), depth=25, budget=1000)
    assert crowded.moved("right") == crowded
    assert SokobanBoard.from_picture(ROOM, depth=2, budget=1000).play("up").is_lost


@pytest.mark.parametrize("settings", [(5, 1, 4), (6, 2, 9)])
def test_rewards_agree_with_a_search_forwards(settings):
    met = set()
    for board in wanderings(20, *settings):
        distance = searched_forwards(board)
        assert board.distance() == distance
        for move in DIRECTIONS:
            left = math.inf if (after := board.moved(move)) == board else searched_forwards(after)
            met.add(expected := -2 if left == math.inf else 2 if left == distance - 1 else 0)
            assert board.play(move).reward == expected
    assert met == {-2, 0, 2}


def test_an_oracle_out_of_budget_is_right_or_silent():
    agreements = set()
    for board in wanderings(30, 6, 2, 12):
        for budget in 1, 30, 60:
            starved = replace(board, room=replace(board.room, budget=budget))
            for move in DIRECTIONS:
                step = starved.play(move)
                assert step.reward == board.play(move).reward or (step.reward is None and not step.is_lost)
                agreements.add(step.reward)
    assert agreements >= {None, 2, 0}


@pytest.mark.parametrize("settings", [(5, 1, 2), (6, 2, 8), (7, 3, 12)])
def test_levels_are_solvable_within_the_depth_and_survive_their_picture(settings):
    _, boxes, depth = settings
    for board in levels(15, *settings):
        assert 2 <= board.distance() <= depth
        assert board.picture().count("X") == board.picture(brief=True).count("X") == boxes
        assert SokobanBoard.from_picture(board.picture(), depth, 100_000) == board
