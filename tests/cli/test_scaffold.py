import runpy

import pytest

from outrider import OutriderError
from outrider.cli.new import command, scaffold
from outrider.runs.store import Run


def test_the_new_environment_passes_its_own_tests_which_hold_the_audit(tmp_path, capsys):
    command("Order-desk", tmp_path / "my work")
    assert f"outrider audit '{tmp_path}/my work/order_desk.py:OrderDesk'" in capsys.readouterr().out
    written = runpy.run_path(str(tmp_path / "my work" / "test_order_desk.py"))
    tests = [test for name, test in written.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()


def test_it_trains(tiny, tmp_path):
    from outrider import train

    config = {
        "budget.steps": 1,
        "dev.tasks": 0,
        "precision": "fp32",
        "rl": {"tasks_per_step": 1, "group_size": 2},
    }
    config["warm_start"] = {"demonstrations": 24, "learning_rate": 0.01}
    state = train(scaffold("sorting_desk", tmp_path).environment, tiny(), out=tmp_path / "run", config=config)
    losses = [metrics["loss"] for metrics in Run(tmp_path / "run").metrics("warm_start")]
    assert (state.demonstrations, state.steps) == (24, 1)
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("task", "task.py:MyTask"), ("none", "none.py:MyNone"), ("SQLQuiz2.py", "sqlquiz2.py:SQLQuiz2")],
)
def test_awkward_names_give_a_class_that_loads(name, expected, tmp_path):
    file, cls = expected.split(":")
    assert scaffold(name, tmp_path).environment == str(tmp_path / expected)
    assert next(runpy.run_path(str(tmp_path / file))[cls]().tasks("dev")).id == "10001"


@pytest.mark.parametrize(
    "name", ["", "2048", "a/b", "class", "random", "numpy", "é", "a" * 41, "mine", "ours"]
)
def test_a_name_that_cannot_work_or_is_taken_writes_nothing(name, tmp_path):
    for existing in "mine.py", "test_ours.py":
        (tmp_path / existing).write_text("kept")
    with pytest.raises(OutriderError):
        scaffold(name, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept", "kept"]
