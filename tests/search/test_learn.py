import json
import shutil
from dataclasses import replace

import pytest
from safetensors import safe_open
from safetensors.torch import save_file
from support.chat_server import chat_server, completion
from support.command import refusal
from support.leases import write_leases
from support.serving import serving

from outrider import (
    Agent,
    Endpoint,
    OutriderError,
    ask,
    compare,
    evaluate,
    export,
    learn,
    read_episodes,
    train,
)
from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question, read_questions, read_splits, write_rows, write_splits
from outrider.envs.search import write_sample
from outrider.evaluation.compare import Comparison
from outrider.runs.store import Run
from outrider.search.learn.material import choose_material, documents_of, read_given
from outrider.search.learn.revision import revised_material
from outrider.search.questions.writing import TooFewDocumentsError
from outrider.search.report import verdict
from outrider.training.state import TrainState

QUICK = {
    "warm_start.demonstrations": 4,
    "rl": {"tasks_per_step": 2, "group_size": 2},
    "budget.steps": 1,
    "dev.tasks": 2,
    "limits.max_reply_tokens": 4,
    "tuning": {"ranker_tokens": 0, "reader_tokens": 0},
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
def few_documents(inputs, tmp_path_factory):
    """Those of the first sixteen questions, and four more to generate questions about."""
    folder = tmp_path_factory.mktemp("few")
    for name in list(dict.fromkeys(each.documents[0] for each in read_questions(inputs[1])))[:7]:
        shutil.copy(inputs[0] / name, folder)
    return folder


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
    names = ["Stock pipeline", "Tuned pipeline", "Agent after SFT", "Agent after RL"]
    assert [row.name for row in report.rows] == names
    assert 0 == report.rows[2].success_rate < report.rows[0].success_rate < report.rows[1].success_rate
    assert report.ladder[1].startswith("An agent on top of it, after SFT, did not help: -")
    assert "pipeline: it was best on dev" in report.ladder[-1]
    assert report.verdict.startswith("RL did not help")
    held_out = {episode.task_id for episode in read_episodes(run / report.kept_evaluation)}
    trained = {
        episode.task_id for phase in ("warm_start", "rl", "dev") for episode in read_episodes(run, phase)
    }
    assert len(held_out) == report.rows[-1].questions
    assert not held_out & trained
    assert compare(run / report.rows[2].evaluation, run).tasks == len(held_out)


def test_a_run_copied_elsewhere_resumes_and_answers(learned, inputs, tiny, tmp_path):
    run, documents = (
        shutil.copytree(learned[0], tmp_path / "run"),
        shutil.copytree(inputs[0], tmp_path / "docs"),
    )

    def again():
        return learn(documents, questions=inputs[1], out=run, model=tiny(), semantic=False, config=QUICK)

    assert again().rows == learned[1].rows
    assert (run / "index/index.json").read_text() == (learned[0] / "index/index.json").read_text()
    shutil.rmtree(documents)
    question = read_questions(run / "questions/test.jsonl")[0]
    assert ask(run, question.question).citations[0].document == question.documents[0]


def test_after_the_documents_change_it_keeps_its_training_and_measures_again(learned, inputs, tiny, tmp_path):
    run, documents = (
        shutil.copytree(learned[0], tmp_path / "run"),
        shutil.copytree(inputs[0], tmp_path / "documents"),
    )
    terms = {"questions": inputs[1], "out": run, "model": tiny(), "semantic": False, "config": QUICK}
    held_out = read_questions(run / "questions/test.jsonl")
    gone = next(question.documents[0] for question in held_out if question.documents)
    (documents / gone).unlink()
    (documents / "new.txt").write_text("The lighthouse keeper is Morwenna Quill.")
    report = learn(documents, **terms)
    left = [question for question in held_out if gone not in question.documents]
    assert read_questions(run / "questions/test.jsonl") == left
    assert {row.questions for row in report.rows} == {len(left)}
    assert f"is gone: {len(held_out) - len(left)}." in " ".join(report.notes)
    assert (
        report.training.model_copy(update={"dev_checks": learned[1].training.dev_checks})
        == learned[1].training
    )
    assert report.rows[1].seconds == learned[1].rows[1].seconds, "the pipeline is not tuned again"
    assert (run / "evaluations/check-warm-start").is_dir()
    assert (run / "earlier-1/report.json").read_text() == (learned[0] / "report.json").read_text()
    with Index(run / "index") as index:
        assert (index.find_documents(gone), len(index.find_documents("new.txt"))) == ([], 1)
        for folder in (run / "evaluations").iterdir():
            assert Run(folder).manifest["identity"]["fingerprints"]["index"] == index.fingerprint
    assert learn(documents, **terms).rows == report.rows
    assert not (run / "earlier-2").exists()
    with pytest.raises(OutriderError, match="other documents"):
        learn(write_leases(tmp_path / "leases"), **terms)


def test_checks_on_earlier_documents_do_not_choose_the_checkpoint(learned, inputs, tiny, tmp_path):
    run = shutil.copytree(learned[0], tmp_path / "run")
    documents = shutil.copytree(inputs[0], tmp_path / "documents")
    # As if the agent after SFT had been perfect on the earlier documents.
    with safe_open(file := run / "checkpoints/state.safetensors", "pt") as stored:
        metadata, tensors = (
            stored.metadata(),
            {key: stored.get_tensor(key).clone() for key in stored.offset_keys()},
        )
    state = json.loads(metadata["state"]) | {"kept_step": 0}
    state["dev_checks"][0]["success_rate"] = 1.0
    save_file(tensors, file, metadata | {"state": json.dumps(state)})
    shutil.copytree(run / "checkpoints/warm-start", run / "adapter", dirs_exist_ok=True)

    (documents / "new.txt").write_text("The lighthouse keeper is Morwenna Quill.")
    terms = {"questions": inputs[1], "out": run, "model": tiny(), "semantic": False}
    training = learn(documents, config=QUICK | {"budget.steps": 2}, **terms).training
    assert [(check.step, check.success_rate) for check in training.dev_checks] == [(0, 0), (2, 0)]
    assert training.kept_step == 2


def test_the_questions_of_a_renamed_document_keep_their_split(tmp_path):
    (documents := tmp_path / "documents").mkdir()
    questions = []
    for n in range(20):
        (documents / f"signed-{n}.txt").write_text(rent := f"The rent is {n} crowns.")
        questions.append(Question(str(n), "What is the rent?", "text", f"{n} crowns", (f"{n}.txt",), (rent,)))
    build_index([documents], tmp_path / "index", semantic=False)
    write_splits(tmp_path / "questions", {"train": questions[:15], "test": questions[15:]})
    renamed = (replace(each, documents=(f"signed-{each.id}.txt",)) for each in questions)
    write_rows(tmp_path / "mine.jsonl", [each.row() for each in renamed])
    given = read_given(tmp_path / "mine.jsonl", "test")
    material = revised_material(tmp_path, tmp_path / "index", given, "test", False, tmp_path / "generated")
    found = {name: [int(each.id) for each in part] for name, part in material.splits.items()}
    assert found == {"train": [*range(15)], "test": [*range(15, 20)]}


def test_eval_serve_and_export_use_the_kept_rung_and_the_adapter_is_still_the_agent(learned, tmp_path):
    run, report = learned
    options = {"index": run / "index", "questions": run / "questions"}
    kept = next(row for row in report.rows if row.evaluation == report.kept_evaluation)
    assert evaluate("search", run, options=options).success_rate == kept.success_rate > 0
    evaluate(
        "search",
        run / "adapter",
        tmp_path / "agent",
        options=options,
        limit=1,
        limits={"max_reply_tokens": 2},
    )
    [episode] = read_episodes(tmp_path / "agent")
    assert episode.completion_tokens and "\n\n[d" in episode.messages[1].content
    question = read_questions(run / "questions/test.jsonl")[0].question
    with serving(tmp_path / "state", str(run), model=None) as service:
        served = json.loads(service.http.post("/v1/ask", json={"question": question}).text)
    assert served == {"event": "answer", **ask(run, question).model_dump()}
    assert {"pipeline", "adapter_config.json"} <= set(export(run, tmp_path / "export").files)
    with Agent(run / "index", options={"pipeline": tmp_path / "export/pipeline"}) as agent:
        assert agent.ask(question).citations
    evaluate(
        "search",
        tmp_path / "export",
        tmp_path / "again",
        options=options,
        limit=1,
        limits={"max_reply_tokens": 2},
    )
    assert next(read_episodes(tmp_path / "again")).messages[:2] == episode.messages[:2]


def test_a_run_with_no_agent_answers_and_a_later_call_adds_one_without_tuning_again(inputs, tiny, tmp_path):
    terms = {"questions": inputs[1], "out": tmp_path / "run", "semantic": False, "config": QUICK}
    first = learn(inputs[0], agent=False, **terms)
    assert [row.name for row in first.rows] == ["Stock pipeline", "Tuned pipeline"]
    assert ask(tmp_path / "run", read_questions(inputs[1])[0].question).citations
    assert export(tmp_path / "run", tmp_path / "export").files == ["export.json", "pipeline"]
    with pytest.raises(OutriderError, match="different questions"):
        learn(inputs[0], agent=False, **terms | {"questions": inputs[1].parent / "questions"})
    assert learn(inputs[0], model=tiny(), **terms).rows[1].seconds == first.rows[1].seconds
    with pytest.raises(OutriderError, match="leave out --no-agent"):
        learn(inputs[0], agent=False, **terms)


def test_train_saves_its_splits_and_eval_uses_the_file_whole(learned, inputs, tiny, tmp_path, caplog):
    options = {"index": learned[0] / "index", "questions": inputs[1]}
    config = {name: value for name, value in QUICK.items() if name != "tuning"}
    train("search", tiny(), out=tmp_path, options=options, config=config)
    assert saved_documents(tmp_path, "test") == saved_documents(learned[0], "test")
    assert evaluate("search", tmp_path, options=options, limits={"max_reply_tokens": 1}).episodes == 100
    assert "training split" in caplog.text


def test_bad_questions_are_named_by_file_and_row_and_can_be_mended_in_the_same_run(inputs, tiny, tmp_path):
    rows = inputs[1].read_text().splitlines()
    misquoted = next(row for row in map(json.loads, rows) if row.get("evidence"))
    misquoted |= {"id": "new", "evidence": "words that it never says"}
    for bad in "{not json", json.dumps(misquoted):
        (tmp_path / "bad.jsonl").write_text("\n".join([*rows[:2], bad, *rows[2:]]))
        with pytest.raises(OutriderError, match=r"bad\.jsonl.* 3\b"):
            learn(inputs[0], questions=tmp_path / "bad.jsonl", out=tmp_path / "run", model=tiny())
        assert not (tmp_path / "run/evaluations").exists()
    with pytest.raises(OutriderError, match="stopped before any training"):
        ask(tmp_path / "run", "Who pays?")
    mended = learn(
        inputs[0], questions=inputs[1], out=tmp_path / "run", model=tiny(), semantic=False, config=QUICK
    )
    assert mended.training.steps == 1


def test_a_sheet_of_questions_among_the_documents_is_not_indexed(tmp_path):
    sheet = write_leases(tmp_path / "documents") / "mine.csv"
    sheet.write_text("question,answer,document\nWho pays?,Zorblax,nowhere.txt\n")
    with pytest.raises(OutriderError, match=r"nowhere\.txt"):
        learn(sheet.parent, questions=sheet, out=tmp_path / "run", agent=False)
    with Index(tmp_path / "run/index") as index:
        assert [each.name for each in index.documents()] == ["harbour.txt", "orchard.txt", "studio.txt"]


def test_with_no_questions_it_trains_and_reports_on_generated_ones(few_documents, tiny, tmp_path):
    report = learn(
        few_documents, out=tmp_path, model=tiny(), semantic=False, config=QUICK | {"budget.steps": 0}
    )
    assert "All the questions are generated" in report.notes[0]
    assert report.training.demonstrations == 4
    assert report.kept_evaluation.endswith("stock"), "generated questions can't show that tuning helps"
    assert not saved_documents(tmp_path, "test") & saved_documents(tmp_path, "train")
    again = revised_material(tmp_path, tmp_path / "index", {}, "test", False, tmp_path / "generated")
    assert again.splits == read_splits(tmp_path / "questions")


def test_a_few_questions_are_all_kept_for_the_test_with_their_documents(
    inputs, few_documents, tiny, tmp_path, caplog
):
    caplog.set_level("INFO", "outrider")
    (tmp_path / "few.jsonl").write_text("\n".join(inputs[1].read_text().splitlines()[:16]))
    with chat_server(lambda body: completion("I don't know")) as server:
        report = learn(
            few_documents,
            questions=tmp_path / "few.jsonl",
            out=(run := tmp_path / "run"),
            model=tiny(),
            semantic=False,
            baseline=Endpoint("large", server.url),
            config=QUICK,
        )
    assert [(row.name, row.questions) for row in report.rows[2:5]] == [
        ("large, plain RAG", 16),
        ("large, prompted agent", 16),
        ("Agent after SFT", 16),
    ]
    assert report.rows[2].lead.tasks == 16
    assert Run(run).metrics("spent")[0]["tokens"] == 2 * 16 * 100, "both baselines are on the run's budget"
    assert "generated questions about other documents" in report.notes[0]
    assert "may teach little about how yours are worded" in caplog.text
    assert "at least 22 points either way" in caplog.text
    for split in "train", "dev":
        rows = list(map(json.loads, (run / f"questions/{split}.jsonl").read_text().splitlines()))
        assert all(row["generated"] for row in rows)
        assert not any(
            name in str(row.get("document")) for row in rows for name in saved_documents(run, "test")
        )


def test_questions_that_steer_a_writer_stay_out_of_the_score(inputs):
    given = {"whole": read_questions(inputs[1])[:40]}
    steering = []

    def generator(held_out, examples):
        steering.extend(examples)
        assert held_out == given["whole"]
        return {"train": [], "dev": [], "test": []}

    scored = choose_material(given, "test", None, True, generator).splits["test"]
    assert (len(steering), len(scored)) == (5, 35)
    assert not set(steering) & set(scored)
    assert choose_material(given, "dev", None, True, generator).splits["dev"] == [], (
        "tuning spares the user's"
    )


def test_a_run_on_generated_questions_reports_on_a_folders_dev_and_then_its_test(
    inputs, few_documents, tiny, tmp_path
):
    rows = [question for question in read_questions(inputs[1]) if question.documents][:12]
    write_splits(tmp_path / "own", {"dev": rows[:3], "test": rows[-2:]})
    settings = QUICK | {"budget.steps": 0, "concurrency": 3}
    terms = {"questions": tmp_path / "own", "out": tmp_path / "run", "semantic": False, "config": settings}
    for split, count in ("dev", 3), ("test", 2):
        report = learn(few_documents, model=tiny(), split=split, **terms)
        assert (report.rows[-1].questions, report.rows[-1].evaluation) == (
            count,
            f"evaluations/{split}-warm-start",
        )
        assert Run(tmp_path / "run" / report.kept_evaluation).manifest["config"]["concurrency"] == 3


def test_rows_that_name_no_document_keep_their_likely_ones_out_of_training(learned, inputs):
    rows = [question for question in read_questions(inputs[1]) if question.documents][:20]
    with Index(learned[0] / "index") as index:
        guessed = documents_of(index, [replace(row, documents=(), evidence=()) for row in rows])
    assert guessed >= {row.documents[0] for row in rows}


def test_a_few_questions_are_split_if_they_leave_no_document_to_generate_from(inputs):
    def generator(exclude, examples):
        raise TooFewDocumentsError("no documents are left")

    given = {"whole": read_questions(inputs[1])[:40]}
    assert choose_material(given, "test", None, False, generator).splits is None
    with pytest.raises(OutriderError, match="no documents are left"):
        choose_material(given, "test", True, False, generator)


def test_a_missing_or_empty_folder_is_refused(inputs, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in "missing", "empty":
        assert name in refusal("learn", name, "--questions", inputs[1], "--out", "run", cwd=tmp_path)


@pytest.mark.parametrize(
    ("difference", "interval", "kept", "start", "end"),
    [
        (0.1, (0.02, 0.2), 10, "RL helped: +10.0 points", "that of step 10."),
        (0.02, (-0.03, 0.07), 10, "RL did not help measurably", "that of step 10."),
        (-0.1, (-0.2, -0.02), 0, "RL did not help: -10.0 points", "that of SFT."),
    ],
)
def test_the_verdict_claims_only_what_the_interval_shows(difference, interval, kept, start, end):
    counts = {"first": 0, "second": 0, "tasks": 9, "gained": 0, "lost": 0, "unpaired": 0}
    gain = Comparison(difference=difference, interval=interval, **counts)
    said = verdict(gain, TrainState(steps=20, updates=20, kept_step=kept))
    assert said.startswith(start)
    assert said.endswith(end)
