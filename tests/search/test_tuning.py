"""Tuning the real encoders on the sample."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.core.progress import no_progress
from outrider.corpus import Index, build_index
from outrider.corpus.answering.pipeline import Pipeline
from outrider.corpus.questions import Question, read_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.envs.search import write_sample
from outrider.search.config import Tuning
from outrider.search.examples import make_example
from outrider.search.learn.material import find_gaps
from outrider.search.tuning import best_threshold, tune_pipeline

BRIEF = Tuning(ranker_tokens=3000, reader_tokens=600)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    documents, questions = write_sample(folder)
    build_index([documents], folder / "index", semantic=False)
    with Index(folder / "index") as index:
        yield Pipeline(index), read_splits(questions)


def cited(pipeline, questions):
    locator = EvidenceLocator(pipeline.index)
    replies = [(pipeline.answer(each.question), locator.locate(each)[0]) for each in questions]
    return sum(bool(reply.cited) and reply.cited[0].id in evidence.passages for reply, evidence in replies)


def test_tuning_survives_a_kill_finds_more_evidence_and_learns_yes_and_no(sample, tmp_path):
    stock, splits = sample
    labels = []

    def tune(progress):
        return tune_pipeline(stock, splits["train"], splits["dev"][:12], tmp_path, BRIEF, 0, progress)

    def interrupt(label, done, total):
        if label == "Tuning the reader":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(interrupt)
    tokens, _ = spent = tune(lambda label, *_: labels.append(label))
    assert 3000 < tokens <= 3600 and "Tuning the ranker" not in labels
    assert tune(no_progress) == spent
    tuned, test = Pipeline(stock.index, tmp_path), [each for each in splits["test"] if each.evidence]
    assert tuned.ranker is not stock.ranker and tuned.reader is not stock.reader
    assert cited(tuned, test[:24]) >= 22 > cited(stock, test[:24])
    assert stock.answer("Which law governs?").cited and not tuned.answer("Which law governs?").cited
    claims = [each for each in test if each.kind == "yesno"]
    assert [tuned.answer(each.question).text.lower() for each in claims] == [each.answer for each in claims]
    negated = (
        claims[0].question.replace("Is subcontracting", "Is subcontracting not").replace("Can ", "Can't ")
    )
    assert tuned.answer(negated).text == "", "its verdicts are for the claim that it was taught"


def test_a_language_with_no_reader_gets_one_from_its_ranker(tmp_path):
    (tmp_path / "miete.txt").write_text("Die Miete beträgt 900 Euro und ist an den Vermieter zu zahlen.")
    build_index([tmp_path / "miete.txt"], tmp_path / "index", semantic=False)
    train = [
        Question(str(n), "Wie hoch ist die Miete?", "text", "900 Euro", ("miete.txt",)) for n in range(80)
    ]
    with Index(tmp_path / "index") as index:
        stock = Pipeline(index)
        assert stock.reader is None
        tune_pipeline(stock, train, [], tmp_path / "tuned", Tuning(ranker_tokens=0), 0, no_progress)
        assert Pipeline(index, tmp_path / "tuned").answer(train[0].question).text == "900 Euro"


def test_a_row_with_an_answer_and_no_evidence_teaches_the_passage_that_states_it(sample):
    stock, splits = sample
    locator = EvidenceLocator(stock.index)
    question = next(each for each in splits["train"] if each.topic == "governing law")
    examples = [
        make_example(stock, locator, each, {})
        for each in (question, replace(question, evidence=()), replace(question, evidence=(), documents=()))
    ]
    assert len({example.evidence for example in examples}) == 1
    assert make_example(stock, locator, replace(question, kind="yesno", answer="no", evidence=()), {}) is None


@given(st.lists(st.tuples(st.integers(-5, 5), st.sampled_from([1, -1, -0.125])), min_size=1))
def test_no_other_threshold_gains_more(gains):
    def total(threshold):
        return sum(gain for confidence, gain in gains if confidence >= threshold)

    assert total(best_threshold(gains)) == max(map(total, range(-5, 7)))


def test_what_training_cannot_teach_is_named():
    train = [Question(str(n), "Who?", "text", "Ann", ("a",), topic="who") for n in range(10)]
    held_out = [*train, Question("x", "Why?", "absent", topic="why"), replace(train[0], documents=("a", "b"))]
    assert find_gaps(train, train) == []
    gaps = " ".join(find_gaps(train, held_out))
    assert all(words in gaps for words in ("have no answer", "need several documents", "such as 'why'"))
