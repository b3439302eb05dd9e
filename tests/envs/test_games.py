"""The three games as environments: through the loop, in state groups, and under the audit."""

from itertools import combinations, cycle, islice

import pytest
from support.playing import call

from outrider import OutriderError, ScriptedPolicy, Task, audit
from outrider.envs.games import read_move
from outrider.envs.minesweeper import Minesweeper
from outrider.envs.sokoban import Sokoban
from outrider.envs.sudoku import Sudoku
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

SMALL = [
    (Sokoban, {"size": 6, "boxes": 1, "depth": 4, "brief": True}),
    (Sudoku, {"size": 4, "blanks": 3}),
    (Minesweeper, {}),
]
ROOM = "# # # # #\n# _ _ _ #\n# _ X O #\n# P _ _ #\n# # # # #"
LEVEL = Task(id="level", prompt=ROOM, hidden={"level": ROOM})
ONE_BOX = {"size": 5, "boxes": 1, "depth": 4, "brief": True}


def play(cls, options, policy, tasks, **limits):
    with OpenEnvironment(cls, options) as opened:
        return Runner(opened, policy, Limits(**limits)).play(plan_rollouts(tasks, 1, seed=0))


def rewards_by_state(episode):
    return [sorted(event.changes[-1]["rewards"], key=str) for event in episode.trace if event.name == "moves"]


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("<action>up</action> No: <ACTION> Reveal 1,\n2 </ACTION>.", "reveal 1 2"),
        ("<action>up <action>down</action>", "down"),
        ("<action>up", ""),
        ("up", ""),
        ("<action>" * 50_000, ""),
    ],
    ids=range(5),
)
def test_the_last_action_is_the_move(reply, move):
    assert read_move(reply) == move


@pytest.mark.parametrize(("cls", "options"), [*SMALL, (Sokoban, {}), (Sudoku, {})])
def test_a_game_passes_the_audit(cls, options):
    report = audit(cls, options=options | {"train_tasks": 20}, limit=6)
    assert [check.name for check in report.checks if not check.passed] == []
    assert sum(check.name.startswith("cheat") and not check.skipped for check in report.checks) >= 8


@pytest.mark.parametrize(("cls", "options"), SMALL)
def test_no_opening_and_no_family_is_in_two_splits(cls, options):
    splits = [list(islice(cls(**options).tasks(split), 150)) for split in ("train", "dev", "test")]
    for first, second in combinations(splits, 2):
        assert len(first) == len({task.id for task in first}) == 150
        for field in "prompt", "cluster":
            assert {getattr(task, field) for task in first}.isdisjoint(
                getattr(task, field) for task in second
            )


@pytest.mark.parametrize(("cls", "steps"), [(Sokoban, 36), (Sudoku, 100), (Minesweeper, 25)])
def test_the_defaults_are_the_papers_and_the_oracle_plays_them(cls, steps):
    assert cls().max_turns == steps
    for episode in play(cls, {}, Demonstrator(), list(islice(cls().tasks("dev"), 2))):
        assert (episode.stop, episode.reward.metrics["oracle_out_of_budget"]) == ("finished", 0)
        assert episode.reward.metrics["oracle_score"] >= 1
        assert episode.reward.success


@pytest.mark.parametrize(("mines", "value", "turns"), [([0, 2, 3], -1, 1), ([1, 2, 4], 1, 2)])
def test_minesweepers_oracle_guesses_where_it_must_and_never_sees_the_mines(mines, value, turns):
    """Only these two layouts show these numbers, so the same even guess loses one and wins the other."""
    task = Task(id="even", prompt="Play.", hidden={"mines": mines})
    [episode] = play(Minesweeper, {"mines": 3}, Demonstrator(), [task])
    first = next(message.content for message in episode.messages if message.role == "assistant")
    assert (first, episode.reward.value, episode.turns) == ("<action>reveal 1 1</action>", value, turns)


@pytest.mark.parametrize(
    ("replies", "value", "completion"),
    [
        (["up", "<action>right</action>"], 1, 1),
        (["up", "I give up."], -1, 0.5),
        (["right", "left"] * 3, 0, 0),
        ([call("up")] * 6, -1, 0),
    ],
)
def test_the_outcome_is_a_win_a_loss_or_out_of_steps(replies, value, completion):
    [episode] = play(Sokoban, ONE_BOX, ScriptedPolicy(replies), [LEVEL])
    assert (episode.reward.value, episode.reward.success) == (value, value == 1)
    assert (episode.turns, episode.reward.metrics["completion"]) == (len(replies), completion)


def test_a_state_group_scores_each_move_from_the_same_board_and_plays_a_best():
    moves, views = cycle(["up", "down", "left", "right"]), set()

    def each_in_turn(messages):
        views.add(tuple(message.content for message in messages))
        return next(moves)

    [episode] = play(Sokoban, ONE_BOX, ScriptedPolicy(each_in_turn), [LEVEL], candidates=4)
    assert rewards_by_state(episode) == [[-2, -2, 0, 2], [-2, 0, 0, 2]]
    assert (episode.reward.success, episode.reward.metrics["oracle_score"]) == (True, 2)
    assert views == {("Play", "_ _ _\n_ X O\nP _ _"), ("Play", "_ _ _\nP X O\n_ _ _")}


@pytest.mark.parametrize(("limit", "last"), [(1, -2), (2, 2)])
def test_the_last_step_costs_two_unless_it_ends_the_game(limit, last):
    [episode] = play(
        Sokoban, ONE_BOX, ScriptedPolicy(["up", "right"]), [LEVEL], candidates=2, max_turns=limit
    )
    assert rewards_by_state(episode)[-1] == [last, last]


def test_an_oracle_out_of_budget_says_so_in_the_metrics_and_demonstrates_nothing():
    starved = ONE_BOX | {"search_budget": 1}
    [episode] = play(Sokoban, starved, ScriptedPolicy(["up", "right"]), [LEVEL], candidates=2)
    assert rewards_by_state(episode) == [[None, None], [2, 2]]
    assert (episode.reward.success, episode.reward.metrics["oracle_out_of_budget"]) == (True, 1)
    [shown] = play(Sokoban, starved, Demonstrator(), [LEVEL])
    assert (shown.reward, "raise search_budget" in shown.error) == (None, True)


@pytest.mark.parametrize(
    ("cls", "options", "cause"),
    [
        (Sokoban, {"size": 5}, "boxes=3 is too many"),
        (Sokoban, {"size": 40}, "less than or equal to 12"),
        (Sudoku, {"size": 5}, "choose from 4, 6, 9"),
        (Sudoku, {"size": 4, "blanks": 40}, "choose up to 11"),
        (Minesweeper, {"mines": 17}, "choose up to 8"),
        (Minesweeper, {"mines": 1}, "could make no dev task"),
    ],
)
def test_impossible_settings_are_refused_with_the_mend(cls, options, cause):
    with pytest.raises(OutriderError, match=cause):
        list(cls(**options).tasks("dev"))
