import contextlib
import io
import json

import pytest
from support.marks import needs_sandbox

from outrider import Episode, OutriderError, ScriptedPolicy, ToolCall, evaluate, read_episodes
from outrider.core.environment import RolloutId
from outrider.envs.math import Math
from outrider.envs.math.grading import is_copied, is_worked_out
from outrider.evaluation.audit import audit
from outrider.rollouts.loading import OpenEnvironment

ROWS = [
    {
        "question": "Three jars hold 400 pins each. How many?",
        "answer": "3*400=<<3*400=1200>>1200\n#### 1,200",
    },
    {"Problem": "Halve one.", "solution": r"It is $\boxed{\tfrac{1}{2}}$.", "subject": "Halves"},
    {"prompt": "What is nothing?", "answer": 0, "id": 7},
]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@needs_sandbox
def test_generated_answers_are_what_their_code_prints():
    with OpenEnvironment(Math) as opened:
        tasks = opened.tasks("test")
    assert (len(tasks), len({task.topic for task in tasks})) == (500, 12)
    for task in tasks:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(task.hidden["code"], {})
        assert printed.getvalue() == task.hidden["answer"] + "\n"


@needs_sandbox
def test_a_generated_problem_pays_nothing_for_its_own_calculation():
    with OpenEnvironment(Math) as opened:
        task = next(task for task in opened.tasks("test") if task.topic == "product")
        environment = opened.instance(task, RolloutId())
        undone = next(environment.cheats()["leaving the calculation undone"]())
        assert eval(undone.removeprefix("\\boxed")) == {int(task.hidden["answer"])}
        replies = undone, task.hidden["answer"]
        assert [environment.score(Episode(task_id="1", answer=reply)).value for reply in replies] == [0, 1]


def test_copying_the_problem_is_no_answer():
    assert is_copied("(x+1)^2", r"Expand $\left(x + 1\right)^{2}$.", "x^2+2x+1")
    assert is_copied("12*34", "Compute 12 * 34.", "408")
    assert not is_copied(r"\sqrt2", r"Which is greater, 1 or $\sqrt2$?", r"\sqrt{2}")
    assert not is_copied("5", "Solve x + 5 = 10.", "5.0")


def test_a_number_in_any_dress_is_worked_out():
    done = ["1,200", r"\$12", "12 km", r"x = \frac{7}{3}", r"2\frac{1}{3}", "2 1/3", "30*40 = 1,200", "2.5"]
    undone = ["30*40", r"\binom{20}{3}", r"x = \frac{9-2}{3}", "2^{10}", r"\lfloor 9/2 \rfloor", "5!", ""]
    assert list(filter(is_worked_out, done + undone)) == done


@needs_sandbox
def test_an_agent_calculates_in_a_python_that_remembers(tmp_path):
    def agent(messages):
        results = [message.content for message in messages if message.role == "tool"]
        if len(results) == 2:
            return f"The answer is {results[1]}."
        return ToolCall(name="python", arguments={"code": ["jars = 3", "print(jars * 400)"][len(results)]})

    options = {"data": save(tmp_path / "rows.jsonl", [ROWS[0], ROWS[2]])}
    summary = evaluate(Math, ScriptedPolicy(agent), tmp_path / "run", options=options)
    assert (summary.success_rate, summary.metrics["used_python"]) == (0.5, 1)
    assert {episode.task_id: episode.reward.value for episode in read_episodes(tmp_path / "run")}["7"] == 0


@needs_sandbox
def test_rows_in_each_layout_are_read_and_training_splits_one_file(tmp_path):
    with OpenEnvironment(Math, {"data": save(tmp_path / "rows.jsonl", ROWS)}) as opened:
        tasks, for_training = opened.tasks("test"), opened.prepare_training(tmp_path / "run")
    assert [task.hidden["answer"] for task in tasks] == ["1,200", r"\tfrac{1}{2}", "0"]
    assert (tasks[0].hidden["code"], tasks[1].topic) == ("print(3*400)", "Halves")
    assert tasks[0].hidden["solution"] == "3*400=1200\n\\boxed{1,200}"
    with OpenEnvironment(Math, for_training) as opened:
        split = [task for name in ("train", "dev", "test") for task in opened.tasks(name)]
    assert sorted(task.id for task in split) == sorted(task.id for task in tasks)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"answer": "1"}, "no problem"),
        ({"question": "?", "answer": float("nan")}, "no answer"),
        ({"question": "?", "solution": "Think."}, "no answer"),
        ({"question": "?", "answer": "so\n####"}, "no answer"),
        ({"question": "?", "answer": ["1"]}, "'answer' is a list"),
        ({"question": "?", "answer": "1" * 1001}, "the answer has over 1000"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(OutriderError, match=f"rows.jsonl, line 2: {cause}"):
        OpenEnvironment(Math, {"data": save(tmp_path / "rows.jsonl", [ROWS[0], row])})


@needs_sandbox
def test_math_passes_the_audit():
    report = audit(Math, limit=1, limits={"max_turns": 3})
    assert report.passed
    assert not any(check.errors for check in report.checks)
