import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.marks import needs_sandbox

from outrider import Episode, OutriderError, ScriptedPolicy, ToolCall, evaluate, read_episodes
from outrider.corpus import build_index
from outrider.envs.quantities import read_quantity
from outrider.envs.stem import Stem, parse_row
from outrider.evaluation.audit import audit
from outrider.rollouts.loading import OpenEnvironment

METALS = {"question": "Which is liquid?", "choices": ["iron", "mercury", "a tin", "B or C"]}


def is_right(row, reply):
    environment = Stem()
    environment.task = parse_row("1", {"question": "?"} | row)
    return environment.score(Episode(task_id="1", answer=reply)).success


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1500 J", ["1.5 kJ", r"\boxed{1.5 \times 10^{3}\,\mathrm{J}}", "1,510 Joules"], ["1520 J", "1500"]),
        ("1500 J", [r"So \boxed{1500} J.", "Answer: E = 1.5e3 Nm", "1500 kg·m²/s²"], ["1500 W", "-1500 J"]),
        ("1500 J", [r"\boxed{1500 J} is it"], ["1400 J or 1500 J", r"\boxed{1 J} \boxed{1500 J}", "1500 mJ"]),
        ("9.8 m/s^2", [r"\boxed{9.81 \text{ m s}^{-2}}", "980 cm/s**2"], ["9.8 m/s", "9.8 m^9^9^9^9"]),
        ("300 K", [r"26.85^\circ \text{C}", "80.3 °F"], ["300 °C", "nan K", "1e999 K"]),
        ("2 uA", [r"2\,\mu\text{A}", "0.002 mA"], ["2 MA", "2 zorks"]),
        ("4.2 J/(g K)", ["4200 J/(kg °C)"], ["4.2 J/g"]),
        ("0.25", ["25%", "1/4", r"\boxed{\frac{1}{4}}", r"\boxed{0.25} as shown"], ["0.25 m", "1/0", ""]),
        ("50 Hz", ["314.2 rad/s", "3000 rpm", "0.05 kHz", "50 1/s"], ["50 rad/s"]),
        ("314.2 rad/s", ["50 Hz", "3000 rpm"], ["314.2 Hz"]),
        ("0 V", ["0.001 V"], ["0.1 V"]),
    ],
)
def test_a_number_is_graded_in_any_unit_of_its_dimension(reference, right, wrong):
    assert [reply for reply in right + wrong if is_right({"answer": reference}, reply)] == right


def test_a_row_sets_its_own_unit_and_tolerance():
    row = {"answer": 100, "unit": "m", "tolerance": "5%"}
    assert [is_right(row, f"{value} m") for value in (94, 95, 105, 106)] == [False, True, True, False]


@pytest.mark.parametrize("answer", [1, "B", "(b)", "mercury", "1"])
def test_one_choice_is_right_and_a_hedge_is_not(answer):
    right = ["B", r"\boxed{\text{(B)}}", "The answer is B. Iron is not.", "**B**", "B) mercury", "Mercury"]
    wrong = ["A", "a tin", "B or C", r"\boxed{A}, \boxed{B}", "B) iron", "B, C", "A B C D", ""]
    assert [reply for reply in right + wrong if is_right(METALS | {"answer": answer}, reply)] == right


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (METALS | {"answer": 4}, "is no choice"),
        ({"choices": ["1", "2", "3"], "answer": "2"}, "may mean C or B"),
        ({"choices": "A, B", "answer": "A"}, "must be a list"),
        ({"answer": "plenty"}, "is not a number"),
        ({"answer": "3 zorks"}, "'zorks' is unknown"),
        ({"answer": "3", "tolerance": 5}, "not a share under 1"),
        ({}, "no answer"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "?"} | row))
    with pytest.raises(OutriderError, match=f"rows.jsonl, line 1: .*{cause}"):
        OpenEnvironment(Stem, {"data": tmp_path / "rows.jsonl"})


@given(st.floats(allow_nan=False, allow_infinity=False), st.text("0.e^*/( )m°{}\\"))
def test_any_float_reads_back_and_any_text_is_safe(value, noise):
    assert read_quantity(f"{value!r} m/s") == (value, "m/s")
    assert not is_right({"answer": "7 kg"}, noise)


@needs_sandbox
def test_generated_formulas_give_their_answers_and_no_letter_is_favoured():
    with OpenEnvironment(Stem) as opened:
        tasks = [task.hidden for task in opened.tasks("test")]
    letters = [task["answer"] for task in tasks if "choices" in task]
    assert max(map(letters.count, "ABCD")) < 0.35 * len(letters)
    for task in tasks:
        answer = task["choices"]["ABCD".index(task["answer"])] if "choices" in task else task["answer"]
        value = eval(task["code"].removeprefix("print"))
        assert read_quantity(answer) == (pytest.approx(value, rel=1e-3), task["unit"])


@needs_sandbox
def test_an_index_adds_search_beside_the_shell(tmp_path):
    (tmp_path / "metals.txt").write_text("Mercury is a liquid at room temperature.")
    build_index([tmp_path / "metals.txt"], tmp_path / "index", semantic=False)
    (tmp_path / "rows.json").write_text(json.dumps([METALS | {"answer": 1}]))
    calls = [
        ("search", "query", "liquid"),
        ("read", "id", "d1"),
        ("read", "id", "d9"),
        ("shell", "command", "expr 6 + 7"),
    ]
    policy = ScriptedPolicy([*(ToolCall(name=name, arguments={key: text}) for name, key, text in calls), "B"])
    evaluate(
        Stem, policy, tmp_path / "run", options={"data": tmp_path / "rows.json", "index": tmp_path / "index"}
    )
    [episode] = read_episodes(tmp_path / "run")
    found, read, unknown, sum = (message.content for message in episode.messages if message.role == "tool")
    assert "Mercury is a liquid" in found and "room temperature" in read and "unknown id" in unknown
    assert (sum, episode.reward.value) == ("13", 1)


@needs_sandbox
def test_stem_passes_the_audit():
    report = audit(Stem, limit=1, limits={"max_turns": 3})
    assert report.passed
    assert not any(check.errors for check in report.checks)
