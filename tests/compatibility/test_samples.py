"""What earlier releases stored still opens whole, and unfinished work in it goes on."""

import json
import shutil
from pathlib import Path

import pytest
from support.samples import QUESTIONS, SAMPLES, learn_sample, serve_sample

from outrider import ask, compare, export_episodes, read_episodes
from outrider.corpus import Index
from outrider.corpus.questions import read_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.evaluation.summary import summarise
from outrider.inference.engine import Engine
from outrider.models.model import LanguageModel
from outrider.rollouts.event_loop import run_to_end
from outrider.runs.store import Run
from outrider.search.questions import write_questions
from outrider.service import to_rows


@pytest.fixture(autouse=True, params=sorted(each.name for each in SAMPLES.iterdir() if each.is_dir()))
def sample(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / request.param, tmp_path / "sample"))


def stored(path):
    return json.loads(Path(path).read_text())


def assert_sampled_by(model, episodes):
    rows, engine = to_rows(episodes), Engine(LanguageModel(model, "fp32"))
    assert len(rows) >= len(episodes) > 0
    for row in rows:
        again = run_to_end(engine.logprobs(row.prompt_ids, row.response_ids))
        assert [p * mask for p, mask in zip(again, row.mask, strict=True)] == pytest.approx(
            row.logprobs, abs=1e-3
        )


def test_the_index_has_every_passage_and_finds_each():
    files = {file.name: " ".join(file.read_text().split()) for file in Path("documents").iterdir()}
    with Index("run/index") as index:
        passages = {document.name: index.passages(document.id) for document in index.documents()}
        assert passages.keys() == files.keys()
        assert sum(map(len, passages.values())) == stored("run/index/index.json")["passages"]
        for name, found in passages.items():
            for passage in found:
                assert " ".join(passage.text.split()[-4:]) in files[name]
                assert passage.id in [hit.id for hit in index.keyword_search(passage.text, k=10)]


def test_the_generated_questions_have_their_evidence_and_are_not_written_again():
    splits, report = read_splits(Path("questions")), stored("questions/questions.json")["report"]
    assert {split: len(questions) for split, questions in splits.items()} == report["splits"]
    with Index("run/index") as index:
        EvidenceLocator(index).check([question for split in splits.values() for question in split])
    again = write_questions(Path("run/index"), Path("questions"), count=QUESTIONS)
    assert again.model_dump(include=set(report)) == report


def test_the_evaluations_give_the_figures_that_they_stored():
    evaluations = sorted(Path("run/evaluations").iterdir())
    assert len(evaluations) >= 2
    for folder in evaluations:
        [then], now = Run(folder).metrics("eval"), summarise(read_episodes(folder))
        for figure in "episodes", "success_rate", "mean_reward", "mean_turns", "mean_completion_tokens":
            assert getattr(now, figure) == pytest.approx(then[figure])
        assert compare(folder, "run").tasks == then["tasks"] > 0


def test_the_training_has_its_episodes_and_the_weights_that_sampled_them():
    counts = {
        phase: export_episodes("run", f"{phase}.jsonl", phase=phase).episodes for phase in ("rl", "dev")
    }
    assert counts == {"rl": 2, "dev": 2}
    assert [episode.reward.success for episode in read_episodes("run", "warm_start")] == [True, True]
    assert_sampled_by("run/checkpoints/warm-start", list(read_episodes("run")))


def test_the_training_goes_on_from_its_checkpoint():
    """A new setting or option fails this, until a run's identity leaves it out while it has its default."""
    before, first_step = stored("run/report.json")["training"], list(read_episodes("run"))
    after = learn_sample(steps=2).training
    assert (after.steps, after.updates, after.warm_start_seconds) == (2, 2, before["warm_start_seconds"])
    assert list(read_episodes("run", step=1)) == first_step


def test_the_agent_answers_and_needs_no_oracle_for_it():
    run = Run("run")
    run.manifest["config"]["limits"]["candidates"] = 4
    run.update_manifest()
    assert ask("run", "Who signed?").question == "Who signed?"


def test_the_service_has_its_jobs_and_its_policy_and_finishes_its_work():
    with serve_sample() as service:
        client = service.client
        assert (client.policy().version, client.policy().paused) == (1, True)
        assert [client.status(job).finished for job in ("finished", "unfinished")] == [2, 0]
        client.resume()
        episodes = [*client.episodes("finished"), *client.episodes("unfinished")]
    assert len(episodes) == 4
    assert_sampled_by(next(Path("service/adapters").iterdir()), episodes)
