"""The figures and structures behind the pages."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import compare, read_episodes
from outrider.core.episode import Episode, Event, Reward, Span, Stop
from outrider.core.messages import Message
from outrider.runs.store import Run
from outrider.viewer.background import Background
from outrider.viewer.charts import BOTTOM, TOP, ChartPoint, curves, line_chart
from outrider.viewer.comparison import pairing
from outrider.viewer.episode_index import Filter
from outrider.viewer.overview import overview
from outrider.viewer.state import Viewer
from outrider.viewer.tokens import branches
from outrider.viewer.transcript import rollouts, transcript, why_it_failed


@pytest.fixture
def viewer(made, tmp_path):
    with Viewer([shutil.copytree(made / "runs", tmp_path / "runs")], background=Background(None)) as viewer:
        viewer.read_all()
        yield viewer


def found(run, **filter):
    entries = run.episodes.entries(run.episodes.find(Filter(phase="rl", **filter)))
    return [(entry.step, entry.task_id, entry.sample) for entry in entries]


def test_filters_combine_and_no_text_is_query_syntax(viewer):
    run = viewer.runs["training"]
    assert found(run, outcome="success") == [(step, "mixed", 0) for step in (4, 3, 2, 1)]
    assert found(run, outcome="failure", topic="refunds", step=2) == [(2, "mixed", 1), (2, "mixed", 2)]
    assert found(run, stop="score_error") == found(run, text="JUDGE") == [(4, "broken", 0)]
    assert found(run, text="lot3 equal", order="earliest") == [(3, "equal", sample) for sample in range(3)]
    assert found(run, order="highest reward")[0][1:] == ("mixed", 0)
    assert found(run, order="lowest reward")[-1] == (4, "broken", 0)
    assert len(found(run, text="返金")) == len(found(run, text="refunding")) == 24
    for text in "金返", "lot1 OR lot2", "lot*", 'lot1"x', "text:lot1", "NEAR(", "%", "a\0b", "' OR 1=1 --":
        assert found(run, text=text) == [], text


def test_the_catalogue_follows_rows_that_are_added_replaced_or_forgotten(viewer):
    run = viewer.runs["training"]
    store = Run(run.folder)
    mended = Episode(task_id="broken", reward=Reward(value=1, success=True), prompt_tokens=7)
    store.add("rl", 4, [mended])
    store.add("rl", 5, [mended.model_copy(update={"task_id": str(number)}) for number in range(150)])
    viewer.read_all()
    totals = run.episodes.totals()["rl"]
    assert totals.outcomes == {"success": 155, "failure": 20}
    assert (totals.stops, totals.prompt_tokens) == ({"answered": 175}, 2400 + 151 * 7)
    assert found(run, text="judge") == []
    with closing(sqlite3.connect(run.database.path)) as database, database:
        database.execute("DELETE FROM episodes")
    store.add("rl", 1, [mended])
    viewer.read_all()
    assert found(run) == [(1, "broken", 0)]


def test_a_runs_time_and_tokens_add_up(viewer):
    figures = overview(viewer.runs["training"], viewer.background)
    assert (figures.stage_seconds, figures.step_seconds) == ({"model": 52, "tool": 13}, {"sampling": 12})
    assert (figures.trained_tokens, figures.totals["rl"].completion_tokens) == (4000, 240)
    assert "sampler_gap" in [diagnosis.name for diagnosis in figures.diagnoses.value]


def test_an_unfinished_evaluation_shows_its_rate_so_far(viewer):
    run = viewer.runs["strong"]
    with closing(sqlite3.connect(run.database.path)) as database, database:
        database.execute("DELETE FROM metrics")
    so_far = overview(run, viewer.background).so_far
    assert not run.is_finished
    assert (so_far.success_rate, *so_far.interval) == pytest.approx((2 / 3, 0.2077, 0.9385), abs=1e-4)


def test_a_long_training_is_pooled_into_a_hundred_points(viewer):
    contents = viewer.runs["training"].contents
    contents.metrics = {"rl": [{"step": step, "reward": step % 2} for step in range(1, 2001)]}
    [chart] = curves(contents)
    assert [dot.label for dot in chart.dots] == [f"Step {step:,}: 0.5" for step in range(20, 2001, 20)]


def test_the_pairing_is_that_of_the_compare_command(viewer):
    weak, strong = viewer.runs["weak"], viewer.runs["strong"]
    paired = pairing(weak.held_out, strong.held_out, viewer.background)
    expected = compare(weak.folder, strong.folder)
    assert (paired.comparison.difference, paired.comparison.interval) == (
        expected.difference,
        expected.interval,
    )
    assert paired.ahead == (["q3"], ["q1", "q2"])


def test_only_sampled_spans_with_an_advantage_count_as_trained(viewer):
    run = viewer.runs["training"]

    def trained(*key):
        return [(each.advantage, each.trained) for each in rollouts(run, run.episodes.group(*key))]

    assert trained("rl", 1, "mixed") == [(2, {1, 3}), (-1, {1, 3}), (-1, {1, 3})]
    assert trained("rl", 1, "equal") == [(0, set())] * 3
    assert trained("rl", 4, "broken") == trained("dev", 4, "mixed") == [(None, set())]


def test_a_state_groups_candidates_stay_in_their_branch_and_train_only_if_they_differ(viewer, viewing):
    def move(parent, reward):
        return Span(parent=parent, ids=[5], sampled=True, logprobs=[-1], reward=reward)

    state = Span(parent=None, ids=[1, 2])
    events = [("model", "", []), ("score", "moves", [{"rewards": [-1, 2]}]), ("user", "", [{"place": 1}])]
    episode = Episode(
        task_id="walk",
        messages=[Message(role=role, content="go") for role in ("user", "assistant") * 2],
        spans=[state, move(0, -1), move(0, 2), state, move(3, 2), move(3, 2)],
        trace=[Event(kind, name, 0, 1, changes) for kind, name, changes in events],
        turns=2,
        reward=Reward(value=1),
    )
    shown = [[(each.at, each.passed_over) for each in b.stretches] for b in branches(episode.spans, None)]
    assert shown == [[(0, False), (1, True), (2, False)], [(3, False), (4, True), (5, False)]]
    _, first, _, second = transcript(episode).turns
    assert (first.span.reward, first.candidates, first.changes) == (2, [-1, 2], [{"place": 1}])
    assert (first.starts_branch, second.starts_branch) == (False, True)
    run = viewer.runs["training"]
    Run(run.folder).add("rl", 9, [episode])
    viewer.read_all()
    [rollout] = rollouts(run, run.episodes.group("rl", 9, "walk"))
    assert (rollout.advantage, rollout.trained) == (None, {1, 2})
    with viewing(run.folder) as http:
        assert "passed over −1.00" in http.settled("/runs/training/tokens?phase=rl&at=9&id=walk").text
        assert "passed over: −1.00" in http.settled("/runs/training/episode?phase=rl&at=9&id=walk").text


def reconfigure(run, model=None, **rl):
    manifest = json.loads((path := run.folder / "run.json").read_bytes())
    manifest["config"]["rl"] |= rl
    path.write_text(json.dumps(manifest | {"model": model or manifest["model"]}))


def test_the_overview_says_what_its_figures_are_of(viewer, viewing):
    run = viewer.runs["training"]
    reconfigure(run, "/home/me/first/checkpoints/last", process_rewards=True)
    with viewing(run.folder) as http:
        page = http.settled("/runs/training").text
    assert " · first/checkpoints/last · " in page
    assert "Oracle-aided" in page
    assert page.index("In replies") < page.index("replies together") < page.index("the training pass")


def test_an_equal_group_that_the_kl_term_trained_on_says_so(viewer, viewing):
    run, group = viewer.runs["training"], "/runs/training/group?phase=rl&at=1&id=equal"
    with viewing(run.folder) as http:
        assert "none of these rollouts was trained on" in http.settled(group).text
        reconfigure(run, kl=0.01, drop_equal_groups=False)
        assert "only the KL term" in http.settled(group).text


def test_a_board_of_three_rows_keeps_its_columns(viewer, viewing):
    run, board = viewer.runs["training"], Message(role="user", content="# O _\n_ X #\n_ _ P")
    Run(run.folder).add("rl", 9, [Episode(task_id="push", messages=[board], reward=Reward(value=0))])
    with viewing(run.folder) as http:
        assert 'drawn"># O _' in http.settled("/runs/training/episode?phase=rl&at=9&id=push").text


def test_a_fork_names_the_tokens_that_it_shares():
    spans = [Span(parent=parent, ids=[7] * 3) for parent in (None, 0, 1, 0, 3)]
    assert [(each.source, each.shared) for each in branches(spans, None)] == [(None, 0), (1, 3)]


def test_a_real_episodes_results_sit_under_their_calls(made):
    episode = next(read_episodes(made / "runs/strong"))
    *_, searching, answering = transcript(episode).turns
    [made_call] = searching.calls
    assert (searching.number, answering.number, made_call.event.name) == (1, 2, "keyword_search")
    assert made_call.result == episode.messages[-2].content


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=6))
def test_every_point_lies_inside_its_chart(values):
    chart = line_chart("", "", [ChartPoint(step, value) for step, value in enumerate(values)])
    assert all(TOP <= dot.y <= BOTTOM for dot in chart.dots)
    assert 2 <= len(chart.y_ticks) <= 6


def test_any_environment_says_why_by_its_stop_and_the_parts_of_its_reward():
    for stop in Stop:
        episode = Episode(task_id="t", stop=stop, reward=Reward(value=0))
        assert len(why_it_failed(episode)) == (1 if stop in ("answered", "finished") else 2), stop
    broken = Episode(task_id="t", stop=Stop.SCORE_ERROR, error="No judge.")
    assert why_it_failed(broken)[0] == "The grader broke down."
    episode = Episode(task_id="t", reward=Reward(value=0, parts={"on_time": 0, "cost": -1, "tone": 1}))
    assert why_it_failed(episode)[1:] == ["It lost reward for “cost”.", "It earned nothing for “on time”."]


def test_each_count_in_the_filters_is_what_that_choice_lists(made):
    with Viewer([made / "runs/training"]) as viewer:
        viewer.read_all()
        index = viewer.runs["training"].episodes
        for chosen in (
            {},
            {"outcome": "failure", "topic": "refunds"},
            {"text": "mixed", "step": 4},
            {"text": "%"},
        ):
            filter = Filter(phase="rl", **chosen)
            tally, totals = index.tally(filter), index.totals()["rl"]
            for name, values in (
                ("outcome", totals.outcomes),
                ("stop", totals.stops),
                ("topic", totals.topics),
            ):
                listed = {value: len(index.find(filter.model_copy(update={name: value}))) for value in values}
                assert {value: getattr(tally, name)[value] for value in values} == listed, (chosen, name)
        assert index.find(Filter(phase="rl", text="refund " * 12 + "nowhere")) == []


def test_going_up_keeps_the_page_and_no_filter_is_applied_unseen(made, viewing, tmp_path):
    run = Run(shutil.copytree(made / "runs/training", tmp_path / "run"))
    run.add("rl", 9, [Episode(task_id=f"t{n:02}", reward=Reward(value=0)) for n in range(60)])
    with viewing(run.folder) as http:
        page = http.settled("/runs/run/episode?phase=rl&at=9&id=t55&outcome=failure").text
        assert re.search(
            r'data-key="u" href="[^"]*phase=rl&amp;outcome=failure&amp;page=2#row-\d+">56 of', page
        )
        page = http.settled("/runs/run/episodes?phase=eval&step=0&topic=a_b").text
        assert 'name="step" min="0" value="0"' in page and '"a_b" selected>a_b (0)' in page
