import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import Episode, ToolCall
from outrider.envs.ads import diagnosis_metrics
from outrider.envs.ads.reward import RootCause, read_decision, reward
from outrider.envs.ads.simulator import CAUSES

PRESSURE = "COMPETITIVE_PRESSURE"
US, US_MOBILE = {"geo": "US"}, {"geo": "US", "device": "mobile"}


def answer(cause, segments=None):
    listed = segments and [{"dimension": name, "value": value} for name, value in segments.items()]
    return json.dumps({"decision": {"root_cause": cause, "driver_segments": listed}, "evidence": []})


def score(text, cause=PRESSURE, where=US):
    return reward(text, CAUSES[cause], frozenset(where.items()))


@pytest.mark.parametrize(
    ("text", "cause", "where", "expected"),
    [
        (None, PRESSURE, US, 0),
        ("It is COMPETITIVE_PRESSURE in the US.", PRESSURE, US, 0),
        (answer("BID_INCREASE", US), PRESSURE, US, 0.05),
        (answer("SUNSPOTS"), PRESSURE, US, 0.05),
        (answer(PRESSURE), PRESSURE, US, 0.375),
        (answer(PRESSURE, {"geo": "UK"}), PRESSURE, US, 0.375),
        (answer(PRESSURE, {"geo": "US", "device": "tablet"}), PRESSURE, US_MOBILE, 0.483333333333),
        (answer(PRESSURE, US), PRESSURE, US_MOBILE, 0.5375),
        (answer(PRESSURE, US_MOBILE), PRESSURE, US, 0.5375),
        (answer(PRESSURE, US_MOBILE), PRESSURE, US_MOBILE, 1),
        (answer("BUDGET_CAP", US), "BUDGET_CAP", {}, 1),
        (answer("PLACEMENT_SHIFT", US), "PLACEMENT_SHIFT", {"placement": "TOP_OF_SEARCH"}, 1),
        (answer("NO_SIGNAL"), "NO_SIGNAL", {}, 1),
    ],
)
def test_the_table_of_rewards(text, cause, where, expected):
    scored = score(text, cause, where)
    assert (scored.value, scored.success) == (expected, expected == 1)
    assert sum(scored.parts.values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        '{"root_cause": "competitive pressure", "driver_segments": ["GEO = us"]}',
        '{"root_cause": "COMPETITIVE_PRESSURE", "driver_segments": {"geo": "US"}}',
        f"Here it is {{as asked}}:\n```json\n{answer(PRESSURE, US)}\n```",
        answer(PRESSURE, US)[:-3] + ' [oops, "cut off',
        answer(PRESSURE, US)[:-1] + ', "ruled_out": [{"root_cause": "BID_INCREASE"}]}',
        f"{answer('BID_INCREASE')} No, rather: {answer(PRESSURE, US)}",
    ],
)
def test_only_the_decision_must_be_readable(text):
    assert read_decision(text) == RootCause(PRESSURE, frozenset({("geo", "us")}))


@pytest.mark.parametrize("segments", [5, "US", [["geo", "US"]], [{"geo": ["US", "UK"]}], ["geo=US", None]])
def test_a_malformed_slice_is_no_slice(segments):
    assert score(json.dumps({"root_cause": PRESSURE, "driver_segments": segments})).value == 0.375


@pytest.mark.parametrize(
    "text",
    [
        '{"root_cause": " "}',
        json.dumps({"root_cause": list(CAUSES)}),
        '{"a":' * 3000,
        '{"a": ' + "9" * 5000 + "}",
    ],
    ids=["blank", "a list of causes", "deep", "a long number"],
)
def test_an_answer_with_no_one_cause_earns_nothing(text):
    assert score(text).value == 0


JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["geo=US", "geo", "US", "=", PRESSURE]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["dimension", "value", "geo"]), inner),
    max_leaves=6,
)


@given(st.text(alphabet='{}[]": ,a'), JSON, st.text())
def test_any_slice_with_the_right_cause_earns_between_the_bounds(before, segments, after):
    text = json.dumps({"decision": {"root_cause": PRESSURE, "driver_segments": segments}})
    assert 0.375 <= score(before + text + after).value <= 1


def test_the_papers_metrics():
    calls = [ToolCall(name="sql"), ToolCall(name="sql"), ToolCall(name="nope", error="no such tool")]
    tries = [answer(PRESSURE, US), answer(PRESSURE, US_MOBILE), None]
    episodes = [Episode(task_id="a", reward=score(text), calls=calls) for text in tries]
    tries = [answer("NO_SIGNAL"), answer(PRESSURE), answer(PRESSURE)]
    episodes += [Episode(task_id="b", reward=score(text, "NO_SIGNAL", {})) for text in tries]
    assert diagnosis_metrics([*episodes, Episode(task_id="c", error="failed")]) == pytest.approx(
        {
            **{"cause@1": 1 / 2, "cause@2": 5 / 6, "cause@3": 1},
            **{"full_attribution@1": 1 / 3, "full_attribution@2": 2 / 3, "full_attribution@3": 1},
            **{"jaccard": 0.75, "no_signal_accuracy": 1 / 3, "parsed": 5 / 6, "tool_calls": 1},
        }
    )
    assert diagnosis_metrics([]) == {}
