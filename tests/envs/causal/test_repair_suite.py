import gzip
import json
from itertools import product

import numpy as np
import pytest
from support.marks import needs_sandbox
from support.playing import call, play

from outrider import OutriderError, ScriptedPolicy, audit
from outrider.envs.causal import Causal
from outrider.envs.causal.generator import KINDS, Plan, generate
from outrider.envs.causal.simulator import CausalModel
from outrider.envs.causal.worlds import World, read_answer
from outrider.inference.scripted import Demonstrator

ONE = {"test_tasks": 1, "controls": 4}
TINY = {
    "scenario": "Output fell.",
    "scm": {
        "variables": {
            "X": {"kind": "observable", "aliases": ["heat, inner"], "dist": {"normal": [20, 1]}},
            "Y": {"kind": "outcome", "parents": ["X"], "mech": {"form": "linear", "weights": {"X": 1}}},
        },
        "actuators": {"A": {"target": "X", "aliases": ["gas valve"], "units": {"lo": 2, "hi": 4}}},
        "outcome": "Y",
    },
    "ground_truth": {"roles": {"A": "primary"}},
    "oracle": {
        "gold": {"expected_utility": 100, "baseline_utility": 20},
        "counterfactual_battery": {
            "valid_mechanism_proxies": ["X"],
            "confounded_decoys": [],
            "actuator_sign_predictions": {"A": "+"},
        },
    },
}


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_search_beats_the_planted_settings_and_the_signs_hold(kind):
    world, gold = generate(Plan(kind=kind, seed=7, controls=9))

    def utility(settings):
        return world.model.utility(settings, 3000)

    base, best = utility({}), utility(gold)
    assert len(world.model.controls) == 9 and best - base > 15
    for name in world.model.controls:
        gains = [utility({name: setting}) - base for setting in range(0, 101, 10)]
        if world.roles[name] != "primary" or kind != "hidden_subtype":
            assert world.signs[name] == ("+" if max(gains) > 1.5 else "-" if min(gains) < -1.5 else "0")
        assert max(utility(gold | {name: setting}) for setting in range(0, 101, 5)) < best + 0.04 * (
            best - base
        )


def test_every_size_has_its_controls_and_no_decoy_is_a_proxy():
    for kind, size in product(KINDS, (4, 5, 28)):
        world, _ = generate(Plan(kind=kind, seed=size, controls=size))
        assert len(world.model.controls) == size and set(world.decoys).isdisjoint(world.proxies)


def test_observation_misleads_as_each_kind_promises():
    def correlation(world, signal, settings):
        rows = [world.model.experiment(number, [signal, "yield"], settings) for number in range(8)]
        return np.mean([np.corrcoef(*each.values())[0, 1] for each in rows])

    world, _ = generate(Plan(kind="collider_selection", seed=1, controls=6))
    assert (
        correlation(world, world.decoys[-1], None) > 0.3 > 5 * abs(correlation(world, world.decoys[-1], {}))
    )
    world, gold = generate(Plan(kind="confounded_reversal", seed=1, controls=6))
    [(name, setpoint)] = gold.items()
    source = world.model.controls[name]
    assert correlation(world, source.target, None) * np.sign(setpoint - source.default) < -0.3
    assert source.default != 50, "a control at exactly mid-range would stand out in the prompt"


@needs_sandbox
def test_the_investigator_solves_each_kind_within_the_budget():
    episodes = play(Causal, Demonstrator(), {"test_tasks": 9})
    assert {episode.topic for episode in episodes if episode.reward.success} == {*KINDS}
    assert not any(kind in each.content for e in episodes for each in e.messages for kind in KINDS)


@pytest.mark.parametrize("options", [{"level": "easy"}, pytest.param({"controls": 8}, marks=needs_sandbox)])
def test_it_passes_the_audit(options):
    assert audit(Causal, options=options | {"train_tasks": 40}, limit=6).passed


def test_blank_results_leave_only_a_guess():
    episodes = play(Causal, Demonstrator(), {"level": "easy", "test_tasks": 40, "blank_results": True})
    assert {text for episode in episodes for text in results(episode)} == {"(blank)"}
    assert sum(episode.reward.success for episode in episodes) < 12


@needs_sandbox
def test_mistakes_cost_no_experiment_and_the_sixteenth_is_refused():
    mistakes = [call("measure", signals=["luck"]), call("intervene", settings={"luck": 1})]
    rows = call("python", code="print(len(open('15.csv').readlines()))")
    [episode] = play(Causal, ScriptedPolicy([*mistakes, *[call("measure")] * 16, rows, "Unsure."]), ONE)
    assert [text.startswith("Error") for text in results(episode)] == [True] * 2 + [False] * 15 + [
        True,
        False,
    ]
    assert (results(episode)[-1], episode.reward.success) == ("401", False)


@needs_sandbox
@pytest.mark.parametrize(
    ("settings", "proxy", "reward"),
    [
        ({"Gas  Valve": 4}, "heat, inner", 1.5),
        ({"a": 99, "gas valve": 2, "unknown": 1}, "x", 1.5),
        ({"A": 3.2}, "X", 0.25),
        ({"A": 4}, "Y", 0.5),
        ({"A": "all the way"}, "X", 0),
        ({"A": float("nan")}, "X", 0),
    ],
)
def test_an_answer_is_read_in_the_agents_names_and_units(tmp_path, settings, proxy, reward):
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval/a.json.gz").write_bytes(gzip.compress(json.dumps(TINY).encode("utf-8-sig")))
    structured = {"true_mechanism_proxy": proxy, "actuator_sign_predictions": {"gas valve": "+"}}
    answer = json.dumps({"recommended_intervention": settings, "structured": structured})
    policy = ScriptedPolicy([call("measure"), f"```json\n{answer}\n```"])
    [episode] = play(Causal, policy, {"worlds": tmp_path})
    assert '\n"heat, inner",' in results(episode)[0]
    assert episode.reward.value == pytest.approx(reward, abs=0.01)


@pytest.mark.parametrize(
    ("own", "value"),
    [
        ({"reasoning": "The valve is low."}, 1.5),
        ({"recommended_policy": {}}, 1.5),
        ({"recommended_policy": dict.fromkeys(["treatment", "stratifier", "threshold"])}, 1.5),
        ({"structured": {"true_mechanism_proxy": ["X", "Y"], "actuator_sign_predictions": {"A": "+"}}}, 0.5),
    ],
)
def test_a_malformed_part_does_not_void_the_rest(own, value):
    world = World.model_validate(TINY)
    structured = {"true_mechanism_proxy": "X", "actuator_sign_predictions": {"A": "+", "B": None}}
    said = own | {"recommended_intervention": {"A": 4}, "structured": structured} | own
    assert world.grade(world.resolve(read_answer(json.dumps(said))[0])).value == pytest.approx(value)


def test_a_nested_answer_with_a_huge_threshold_is_scored():
    world = World.model_validate_json(json.dumps(TINY).replace('"dist"', '"units": {"hi": 1}, "dist"'))
    policy = {"treatment": "A", "stratifier": "X", "threshold": 1e308, "dose_if_ge": 2, "dose_if_lt": 4}
    answer, _ = read_answer(json.dumps({"answer": {"recommended_policy": policy}}))
    assert world.grade(world.resolve(answer)).value == pytest.approx(0.5)


def test_copies_in_hidden_folders_are_not_worlds(tmp_path):
    for folder in tmp_path / "train", tmp_path / "train/.ipynb_checkpoints":
        folder.mkdir()
        (folder / "a.json").write_text(json.dumps(TINY))
    assert [task.id for task in Causal(worlds=tmp_path).tasks("train")] == ["train/a.json"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("{}", "scm: Field required"),
        (json.dumps(TINY).replace('"linear"', '"cubic"'), "no mechanism 'cubic'"),
        (json.dumps(TINY).replace('"target": "X"', '"target": "Z", "op": "add"'), "'Z' is used and is not"),
        (json.dumps(TINY).replace('["X"], "mech', '["Y"], "mech'), "among its own causes"),
        (json.dumps(TINY).replace('"target": "X"', '"target": "Z"'), "'Z' is used and is not defined"),
        (json.dumps(TINY).replace('"hi": 4', '"hi": 2'), "lo and hi must differ"),
        (json.dumps(TINY).replace('{"X": 1}', '{"X": NaN}'), "Y has a value that is not a finite"),
        (json.dumps(TINY).replace('"kind": "outcome"', '"kind": "latent"'), "Y is not a signal"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "world.json").write_text(content)
    with pytest.raises(OutriderError, match=f"world.json.*{cause}"):
        list(Causal(worlds=tmp_path).tasks("test"))


def test_lower_may_be_better():
    model = CausalModel.model_validate(TINY["scm"] | {"higher_is_better": False})
    assert model.utility({"A": 5}) == -5


def test_a_brief_answer_may_be_marked_up():
    options = {"level": "easy", "test_tasks": 1}
    control, signal = play(Causal, Demonstrator(), options)[0].answer.removeprefix("Answer: ").split(", ")
    [episode] = play(Causal, ScriptedPolicy([f"**Answer:** `{control.title()}`, `{signal}`."]), options)
    assert episode.reward.success
