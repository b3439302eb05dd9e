import numpy as np
import pytest
from support.marks import needs_sandbox
from support.playing import call, play

from outrider import ScriptedPolicy, audit
from outrider.envs.ml_debug import MlDebug
from outrider.envs.ml_debug.cases import Plan, generate
from outrider.envs.ml_debug.causes import FAULTS
from outrider.envs.ml_debug.probe import auc
from outrider.envs.ml_debug.project import assignment
from outrider.envs.ml_debug.reward import read_diagnosis, reward
from outrider.inference.scripted import Demonstrator

LEVELS = ["easy", "config", pytest.param("code", marks=needs_sandbox)]


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def only(cause):
    class Only(MlDebug):
        def tasks(self, split):
            yield next(task for task in super().tasks(split) if task.topic == cause)

    return Only


@pytest.mark.parametrize(
    ("answer", "changes", "score", "value"),
    [
        (None, 0, 0.6, 0),
        ("Answer: sentinel: age", 0, 0.6, 0.3),
        ("Answer: unscaled", 8, 0.8, 0.1),
        ("Answer: sentinel: rent", 1, 0.7, 0.35),
        ("Answer: sentinel: age", 1, 0.8, 1),
    ],
)
def test_the_reward(answer, changes, score, value):
    earned = reward(answer, "sentinel", "age", changes, score, faulty=0.6, repaired=0.8)
    assert (earned.value, earned.success) == (pytest.approx(value), value == 1)


def test_doing_nothing_pays_only_with_the_answer_none():
    values = [reward(answer, "none", None, 0, 0.8, 0.8, 0.8).value for answer in (None, "unscaled", "none")]
    assert values == [0, 0, pytest.approx(1)]


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("I dropped it.\n**Answer:** `target_leak: Age`.", ("target_leak", "age")),
        ("Cause: over_regularized", ("over_regularised", None)),
        ("Answer: bad_source: source:web", ("bad_source", "web")),
        ("Answer: Target leak in column age", ("target_leak", "age")),
        ("Answer: unit_shift, rent (100 times larger)", ("unit_shift", "rent")),
        ("Answer: sentinel (age)", ("sentinel", "age")),
        ("Answer: none (no fault found)", ("none", None)),
        ("Answer: sentinel, unit_shift", (None, None)),
        ("Answer: sentinel or unit_shift", (None, None)),
        ("Answer: not unscaled", (None, None)),
        ("Answer: unscaled: none", ("unscaled", None)),
        ("Answer: unscaled: imbalance", (None, None)),
    ],
)
def test_reading_a_diagnosis(reply, read):
    assert read_diagnosis(reply) == read


def test_auc_counts_the_pairs_in_order():
    rng = np.random.default_rng(0)
    for _ in range(20):
        values, labels = rng.integers(5, size=30).astype(float), np.arange(30) % 2
        area = (np.sign(values[labels == 1, None] - values[labels == 0]).mean() + 1) / 2
        assert auc(values, labels) == pytest.approx(max(area, 1 - area))


@pytest.mark.parametrize("domain", ["retail", "farming"])
def test_each_bug_is_one_change_that_does_harm_and_its_last_form_is_held_out(domain):
    for cause, fault in FAULTS.items():
        case = generate(Plan(seed=1, cause=cause, domain=domain), "code")
        assert case.repaired_score >= max(0.75, case.faulty_score + 0.08)
        assert case.repaired.changes_from(case.project) == 1
        assert (f"= {fault.bugs[-1]}\n" in "".join(case.project.sources.values())) == (domain == "farming")


@pytest.mark.parametrize("cause", ["none", "sentinel", "bad_source", "imbalance"])
def test_five_statements_are_wrong_and_a_harmless_one_has_its_setting_on(cause):
    project = generate(Plan(seed=2, cause=cause, domain="retail"), "code").project
    text = "".join(project.sources.values())
    wrong = [fault for fault in FAULTS.values() if f" {assignment(fault.variable)[1]}\n" not in text]
    assert len(wrong) == 5
    always_on = {"drop", "missing", "lowercase", "exclude", "split_by_entity", "balance"}
    assert all(getattr(project.config, fault.setting) for fault in wrong if fault.setting in always_on)


def test_a_safeguard_is_often_off_in_a_sound_project():
    configs = [
        generate(Plan(seed=n, cause="none", domain="retail"), "config").project.config for n in range(60)
    ]
    for setting in "scale", "scale_live", "sort_labels", "balance", "split_by_entity":
        assert 4 <= sum(not getattr(config, setting) for config in configs) <= 50


def test_the_held_out_split_shares_no_domain():
    environment = MlDebug(held_out=True)
    train, test = ({task.hidden["domain"] for task in environment.tasks(each)} for each in ("train", "test"))
    assert test == {"farming", "shipping"} and not train & test


@pytest.mark.parametrize("level", LEVELS)
def test_the_debugger_repairs_from_measurements_alone(level):
    episodes = play(MlDebug, Demonstrator(), {"level": level, "test_tasks": 30})
    assert sum(episode.reward.success for episode in episodes) >= 27
    assert not any(cause in text for each in episodes for text in results(each) for cause in FAULTS)
    blind = play(MlDebug, Demonstrator(), {"level": level, "test_tasks": 30, "blank_results": True})
    assert all(episode.reward.success == (episode.topic == "none") for episode in blind)


@pytest.mark.parametrize("level", LEVELS)
def test_it_passes_the_audit(level):
    assert audit(MlDebug, options={"level": level, "train_tasks": 30}, limit=6).passed


def test_bad_settings_are_refused_and_runs_are_counted():
    mistakes = [
        ("luck", "1"),
        ("drop", "luck"),
        ("rate", "nan"),
        ("steps", 10**9),
        ("exclude", "web app mail phone"),
    ]
    calls = [*(call("set", key=key, value=value) for key, value in mistakes), *[call("run")] * 4]
    [episode] = play(only("none"), ScriptedPolicy([*calls, "Answer: none"]))
    assert [text.startswith("Error") for text in results(episode)] == [True] * 5 + [False] * 3 + [True]
    assert episode.reward.success


@needs_sandbox
@pytest.mark.parametrize(
    ("code", "cause"),
    [("1 / 0", "ZeroDivisionError"), ("return [1]", "one prediction"), ("while True: pass", "ran for over")],
)
def test_code_that_fails_is_not_a_repair_and_not_an_error(code, cause):
    line = "    def predict(self, table):\n"
    edit = call("edit", file="train.py", old=line, new=f"{line}        {code}\n")
    options = {"level": "code", "sandbox_seconds": 1 if "while" in code else 20}
    [episode] = play(only("unscaled"), ScriptedPolicy([edit, "Answer: unscaled"]), options)
    assert episode.reward.value == pytest.approx(0.3) and cause in episode.reward.reasons["repair"]


def test_another_tasks_context_tells_nothing_of_this_one():
    def agreeing(context):
        found = []
        for task in MlDebug(level="easy", test_tasks=28).tasks("test"):
            environment = MlDebug(level="easy", context=context)
            environment.task = task
            found.append(task.topic.replace("none", "no fault") in environment.privileged_context())
        return sum(found)

    assert agreeing("own") == 28 and agreeing("other") < 10
