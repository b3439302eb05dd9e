"""The figures and structures behind the pages."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError, compare, read_episodes
from outrider.core.episode import Episode, Event, Reward, Span
from outrider.core.messages import Message
from outrider.corpus import Index
from outrider.corpus.questions import read_questions, read_splits, write_splits
from outrider.runs.store import Run
from outrider.viewer.background import Background, Result
from outrider.viewer.charts import BOTTOM, TOP, Point, line_chart
from outrider.viewer.curves import curves
from outrider.viewer.groups import rollouts
from outrider.viewer.listing import Filter
from outrider.viewer.overview import overview
from outrider.viewer.pairing import pairing
from outrider.viewer.review import Review
from outrider.viewer.shelf import Shelf
from outrider.viewer.sources import Sources, mark
from outrider.viewer.tokens import branches
from outrider.viewer.transcript import transcript


@pytest.fixture
def shelf(made, tmp_path):
    with Shelf([shutil.copytree(made / "runs", tmp_path / "runs")], background=Background(None)) as shelf:
        shelf.read_all()
        yield shelf


def found(run, **filter):
    entries = run.catalogue.entries(run.catalogue.find(Filter(phase="rl", **filter)))
    return [(entry.step, entry.task_id, entry.sample) for entry in entries]


def test_filters_combine_and_no_text_is_query_syntax(shelf):
    run = shelf.runs["training"]
    assert found(run, outcome="success") == [(step, "mixed", 0) for step in (4, 3, 2, 1)]
    assert found(run, outcome="failure", topic="refunds", step=2) == [(2, "mixed", 1), (2, "mixed", 2)]
    assert found(run, stop="score_error") == found(run, text="JUDGE") == [(4, "broken", 0)]
    assert found(run, text="lot3 equal", order="earliest") == [(3, "equal", sample) for sample in range(3)]
    assert found(run, order="highest reward")[0][1:] == ("mixed", 0)
    assert found(run, order="lowest reward")[-1] == (4, "broken", 0)
    assert len(found(run, text="返金")) == len(found(run, text="refunding")) == 24
    for text in "金返", "lot1 OR lot2", "lot*", 'lot1"x', "text:lot1", "NEAR(", "%", "a\0b", "' OR 1=1 --":
        assert found(run, text=text) == [], text


def test_the_catalogue_follows_rows_that_are_added_replaced_or_forgotten(shelf):
    run = shelf.runs["training"]
    store = Run(run.folder)
    mended = Episode(task_id="broken", reward=Reward(value=1, success=True), prompt_tokens=7)
    store.add("rl", 4, [mended])
    store.add("rl", 5, [mended.model_copy(update={"task_id": str(number)}) for number in range(150)])
    shelf.read_all()
    totals = run.catalogue.totals()["rl"]
    assert totals.outcomes == {"success": 155, "failure": 20}
    assert (totals.stops, totals.prompt_tokens) == ({"answered": 175}, 2400 + 151 * 7)
    assert found(run, text="judge") == []
    with closing(sqlite3.connect(run.records.path)) as database, database:
        database.execute("DELETE FROM episodes")
    store.add("rl", 1, [mended])
    shelf.read_all()
    assert found(run) == [(1, "broken", 0)]


def test_a_runs_time_and_tokens_add_up(shelf):
    figures = overview(shelf.runs["training"], shelf.background)
    assert (figures.stage_seconds, figures.step_seconds) == ({"model": 52, "tool": 13}, {"sampling": 12})
    assert (figures.trained_tokens, figures.totals["rl"].completion_tokens) == (4000, 240)
    assert "sampler_gap" in [diagnosis.name for diagnosis in figures.diagnoses.value]


def test_an_unfinished_evaluation_shows_its_rate_so_far(shelf):
    run = shelf.runs["strong"]
    with closing(sqlite3.connect(run.records.path)) as database, database:
        database.execute("DELETE FROM metrics")
    so_far = overview(run, shelf.background).so_far
    assert not run.is_finished
    assert (so_far.success_rate, *so_far.interval) == pytest.approx((2 / 3, 0.2077, 0.9385), abs=1e-4)


def test_a_long_training_is_pooled_into_a_hundred_points(shelf):
    contents = shelf.runs["training"].contents
    contents.metrics = {"rl": [{"step": step, "reward": step % 2} for step in range(1, 2001)]}
    [chart] = curves(contents)
    assert [dot.label for dot in chart.dots] == [f"Step {step:,}: 0.5" for step in range(20, 2001, 20)]


def test_the_pairing_is_that_of_the_compare_command(shelf):
    weak, strong = shelf.runs["weak"], shelf.runs["strong"]
    paired = pairing(weak.held_out, strong.held_out, shelf.background)
    expected = compare(weak.folder, strong.folder)
    assert (paired.comparison.difference, paired.comparison.interval) == (
        expected.difference,
        expected.interval,
    )
    assert paired.ahead == (["q3"], ["q1", "q2"])


def test_only_sampled_spans_with_an_advantage_count_as_trained(shelf):
    run = shelf.runs["training"]

    def trained(*key):
        return [(each.advantage, each.trained) for each in rollouts(run, run.catalogue.group(*key))]

    assert trained("rl", 1, "mixed") == [(2, {1, 3}), (-1, {1, 3}), (-1, {1, 3})]
    assert trained("rl", 1, "equal") == [(0, set())] * 3
    assert trained("rl", 4, "broken") == trained("dev", 4, "mixed") == [(None, set())]


def test_a_state_groups_candidates_stay_in_their_branch_and_train_only_if_they_differ(shelf, viewing):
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
    run = shelf.runs["training"]
    Run(run.folder).add("rl", 9, [episode])
    shelf.read_all()
    [rollout] = rollouts(run, run.catalogue.group("rl", 9, "walk"))
    assert (rollout.advantage, rollout.trained) == (None, {1, 2})
    with viewing(run.folder) as http:
        assert "passed over −1.00" in http.settled("/runs/training/tokens?phase=rl&at=9&id=walk").text
        assert "passed over: −1.00" in http.settled("/runs/training/episode?phase=rl&at=9&id=walk").text


def reconfigure(run, model=None, **rl):
    manifest = json.loads((path := run.folder / "run.json").read_bytes())
    manifest["config"]["rl"] |= rl
    path.write_text(json.dumps(manifest | {"model": model or manifest["model"]}))


def test_the_overview_says_what_its_figures_are_of(shelf, viewing):
    run = shelf.runs["training"]
    reconfigure(run, "/home/me/first/checkpoints/last", process_rewards=True)
    with viewing(run.folder) as http:
        page = http.settled("/runs/training").text
    assert " · first/checkpoints/last · " in page
    assert "Oracle-aided" in page
    assert page.index("In replies") < page.index("replies together") < page.index("the training pass")


def test_an_equal_group_that_the_kl_term_trained_on_says_so(shelf, viewing):
    run, group = shelf.runs["training"], "/runs/training/group?phase=rl&at=1&id=equal"
    with viewing(run.folder) as http:
        assert "none of these rollouts was trained on" in http.settled(group).text
        reconfigure(run, kl=0.01, drop_equal_groups=False)
        assert "only the KL term" in http.settled(group).text


def test_a_groups_page_waits_for_documents_that_are_still_opening(shelf, viewing, monkeypatch):
    monkeypatch.setattr("outrider.viewer.library.Library.sources", lambda *_: Result(pending=True))
    with viewing(shelf.runs["strong"].folder) as http:
        http.settled("/runs/strong/episodes")
        assert 'data-live="300"' in http.get("/runs/strong/group?phase=eval&at=0&id=q1").text


def test_a_board_of_three_rows_keeps_its_columns(shelf, viewing):
    run, board = shelf.runs["training"], Message(role="user", content="# O _\n_ X #\n_ _ P")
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


def test_evidence_is_marked_across_passages_whatever_its_case_and_quotes():
    pieces = list(
        mark(
            ["Pay the “Rent” in", "full. Then go.", "準拠法は日本法とする"], ['THE "rent" in full', "日本法"]
        )
    )
    quoted = [[text for text, is_quoted in passage if is_quoted] for passage in pieces]
    assert quoted == [["the “Rent” in"], ["full"], ["日本法"]]


@given(
    st.lists(st.text("ab .(\n法", max_size=12), max_size=4),
    st.lists(st.text("ab (*法", max_size=4), max_size=2),
)
def test_marking_never_changes_a_passage(texts, quotes):
    assert ["".join(text for text, _ in pieces) for pieces in mark(texts, quotes)] == texts


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=6))
def test_every_point_lies_inside_its_chart(values):
    chart = line_chart("", "", [Point(step, value) for step, value in enumerate(values)])
    assert all(TOP <= dot.y <= BOTTOM for dot in chart.dots)
    assert 2 <= len(chart.y_ticks) <= 6


def test_a_review_of_splits_survives_a_restart_and_never_overwrites_anothers_files(made, tmp_path):
    first, second, third = read_questions(made / "asked.jsonl")
    write_splits(tmp_path / "set", {"train": [first, second], "test": [third]})
    with Index(made / "index") as index:
        review = Review(tmp_path / "set", Sources(index))
        review.decide(review.items[2], "dropped", {})
        assert read_splits(review.out) == {"train": [first, second]}
        review = Review(tmp_path / "set", Sources(index))
        assert (review.counts(), review.next_open(2)) == ({"open": 2, "dropped": 1}, 1)
        review.decide(review.items[2], "open", {})
        assert read_splits(review.out) == read_splits(tmp_path / "set")
        with pytest.raises(OutriderError, match="is not one date"):
            review.decide(review.items[0], "mended", {"question": "When?", "answer": "soon", "kind": "date"})
        (review.out / "review.json").unlink()
        with pytest.raises(OutriderError, match="is not empty"):
            review.decide(review.items[0], "accepted", {})


@pytest.mark.parametrize("way_back", ["open", "accepted"])
def test_a_mended_question_comes_back_from_a_drop_as_it_was_mended(made, tmp_path, way_back):
    asked = tmp_path / "asked.jsonl"
    shutil.copy(made / "asked.jsonl", asked)
    with Index(made / "index") as index:
        review = Review(asked, Sources(index))
        item, kept = review.items[0], review.out / "questions.jsonl"
        review.decide(item, "mended", item.original.row() | {"question": "Whose law?"})
        review.decide(item, "dropped", {})
        assert [question.id for question in read_questions(kept)] == ["q2", "q3"]
        review = Review(asked, Sources(index))
        review.decide(item, way_back, {})
        assert (review.verdict(item), read_questions(kept)[0].question) == ("mended", "Whose law?")
        review.decide(item, "open", {})
        assert read_questions(kept)[0] == item.original
