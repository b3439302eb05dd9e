import json
import shutil

import pytest
from support.command import outrider, outrider_json, refusal

from outrider import OutriderError, ask, compare, evaluate, learn, read_episodes, train
from outrider.envs.search import write_sample
from outrider.evaluation.paired import Comparison
from outrider.training.checkpoint import TrainState
from outrider.workflows.report import verdict

QUICK = {
    "warm_start.demonstrations": 4,
    "rl": {"tasks_per_step": 2, "group_size": 2},
    "budget.steps": 1,
    "dev.tasks": 2,
    "limits.max_reply_tokens": 4,
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The sample's documents, and one file with a hundred of its questions."""
    folder = tmp_path_factory.mktemp("inputs")
    documents, questions = write_sample(folder)
    rows = (questions / "train.jsonl").read_text().splitlines()[:100]
    (folder / "mine.jsonl").write_text("\n".join(rows))
    return documents, folder / "mine.jsonl"


@pytest.fixture(scope="module")
def learned(inputs, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("learned") / "run"
    return out, learn(inputs[0], questions=inputs[1], out=out, model=tiny(), semantic=False, config=QUICK)


def saved_documents(run, split):
    rows = map(json.loads, (run / "questions" / f"{split}.jsonl").read_text().splitlines())
    return {str(row["document"]) for row in rows if row.get("document")}


def test_learn_splits_by_document_and_reports_on_held_out_questions(learned):
    run, report = learned
    assert saved_documents(run, "test")
    assert not saved_documents(run, "test") & (saved_documents(run, "train") | saved_documents(run, "dev"))
    assert [row.name for row in report.rows] == [
        "One-shot retrieval, top passage",
        "One-shot retrieval, top three",
        "Untrained",
        "Warm start",
        "After RL",
    ]
    assert report.rows[0].success_rate < report.rows[1].success_rate
    assert report.verdict.startswith("RL did not help")
    held_out = {episode.task_id for episode in read_episodes(run / report.kept_evaluation)}
    trained = {
        episode.task_id for phase in ("warm_start", "rl", "dev") for episode in read_episodes(run, phase)
    }
    assert len(held_out) == report.rows[-1].questions
    assert not held_out & trained
    assert compare(run / report.rows[2].evaluation, run).tasks == len(held_out)


def test_a_run_copied_elsewhere_resumes_and_answers_and_refuses_other_documents(
    learned, inputs, tiny, tmp_path
):
    run, documents = (
        shutil.copytree(learned[0], tmp_path / "run"),
        shutil.copytree(inputs[0], tmp_path / "docs"),
    )

    def again():
        return learn(documents, questions=inputs[1], out=run, model=tiny(), semantic=False, config=QUICK)

    assert again().rows == learned[1].rows
    index_before = (run / "index/index.json").read_text()
    (documents / "new.txt").write_text("A document that was not there before.")
    with pytest.raises(OutriderError, match="different index"):
        again()
    assert (run / "index/index.json").read_text() == index_before
    shutil.rmtree(documents)
    assert ask(run, "Which law governs?").citations == []


def test_train_saves_its_splits_and_eval_uses_the_file_whole(learned, inputs, tiny, tmp_path, caplog):
    options = {"index": learned[0] / "index", "questions": inputs[1]}
    train("search", tiny(), out=tmp_path, options=options, config=QUICK)
    assert saved_documents(tmp_path, "test") == saved_documents(learned[0], "test")
    assert evaluate("search", tmp_path, options=options, limits={"max_reply_tokens": 1}).episodes == 100
    assert "training split" in caplog.text


def test_bad_questions_are_named_by_file_and_row_before_anything_is_written(inputs, tiny, tmp_path):
    rows = inputs[1].read_text().splitlines()
    misquoted = next(row for row in map(json.loads, rows) if row.get("evidence"))
    misquoted |= {"id": "new", "evidence": "words that it never says"}
    for bad in "{not json", json.dumps(misquoted):
        (tmp_path / "bad.jsonl").write_text("\n".join([*rows[:2], bad, *rows[2:]]))
        with pytest.raises(OutriderError, match=r"bad\.jsonl.* 3\b"):
            learn(inputs[0], questions=tmp_path / "bad.jsonl", out=tmp_path / "run", model=tiny())
        assert not (tmp_path / "run").exists()


def test_a_missing_or_empty_folder_is_refused(inputs, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in "missing", "empty":
        assert name in refusal("learn", name, "--questions", inputs[1], "--out", "run", cwd=tmp_path)


def test_the_demo_prints_its_table_and_answers_and_ask_works_on_its_run(tiny, tmp_path):
    settings = ["warm_start.demonstrations=4", "budget.steps=1", "dev.tasks=2", "limits.max_reply_tokens=4"]
    result = outrider("demo", "--model", tiny(), *(f"--set={setting}" for setting in settings), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for expected in "One-shot retrieval, top passage", "Untrained", "After RL", "RL did not help", "?\n":
        assert expected in result.stdout
    assert "step 1/1  reward" in result.stderr
    assert outrider_json("ask", tmp_path / "runs/demo", "Who pays?").keys() >= {"answer", "citations"}


@pytest.mark.parametrize(
    ("difference", "interval", "kept", "start", "end"),
    [
        (0.1, (0.02, 0.2), 10, "RL helped: +10.0 points", "keeps step 10."),
        (0.02, (-0.03, 0.07), 10, "RL did not help measurably", "keeps step 10."),
        (-0.1, (-0.2, -0.02), 0, "RL did not help: -10.0 points", "keeps the warm start."),
    ],
)
def test_the_verdict_claims_only_what_the_interval_shows(difference, interval, kept, start, end):
    counts = {"first": 0, "second": 0, "tasks": 9, "gained": 0, "lost": 0, "unpaired": 0}
    gain = Comparison(difference=difference, interval=interval, **counts)
    said = verdict(gain, TrainState(steps=20, updates=20, kept_step=kept))
    assert said.startswith(start)
    assert said.endswith(end)
