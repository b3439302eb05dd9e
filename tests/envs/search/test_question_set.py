"""Exact copies of a document count as one document."""

import pytest

from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question, split_by_document, write_rows, write_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.envs.search.question_set import QuestionSet

COPIED = [f"x{n}{mark}.txt" for n in range(10) for mark in ("", " (1)")]
SINGLE = [f"y{n}.txt" for n in range(10)]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    (folder / "documents").mkdir()
    for name in COPIED + SINGLE:
        (folder / "documents" / name).write_text(f"This is lease {name[:2]}.")
    build_index([folder / "documents"], folder / "index", semantic=False)
    with Index(folder / "index") as index:
        yield index


def about(*names):
    return [Question(name, f"Where in {name}?", "passage", documents=(name,)) for name in names]


def one_file(index, folder, names):
    write_rows(folder / "q.jsonl", [question.row() for question in about(*names)])
    return QuestionSet(folder / "q.jsonl", index, EvidenceLocator(index))


def test_copies_share_a_split_and_a_cluster(index, tmp_path):
    questions = one_file(index, tmp_path, COPIED)
    assert [len({q.id[:2] for q in split}) for split in questions.for_training().values()] == [7, 1, 2]
    clusters = [questions.task(question).cluster for question in about(*COPIED)]
    assert clusters[::2] == clusters[1::2] and len(set(clusters)) == 10


def test_other_documents_go_by_their_own_path(index, tmp_path):
    questions = one_file(index, tmp_path, SINGLE)
    paths = {name: index.find_documents(name)[0].path for name in SINGLE}
    assert {q.id: questions.task(q).cluster for q in about(*SINGLE)} == paths
    assert questions.for_training() == split_by_document(about(*SINGLE), lambda q: [paths[q.id]])


def test_a_copy_in_train_and_test_is_a_warning(index, tmp_path, caplog):
    write_splits(tmp_path, {"train": about("x0.txt"), "test": about("x0 (1).txt")})
    QuestionSet(tmp_path, index, EvidenceLocator(index))
    assert "not fully held out" in caplog.text


def test_the_rows_of_one_json_lines_file_are_separate_documents(tmp_path):
    (tmp_path / "all.jsonl").write_text("".join(f'{{"id": "{n}", "text": "Lease {n}."}}\n' for n in SINGLE))
    build_index([tmp_path / "all.jsonl"], tmp_path / "index", semantic=False)
    with Index(tmp_path / "index") as index:
        questions = one_file(index, tmp_path, SINGLE)
        assert [len(split) for split in questions.for_training().values()] == [7, 1, 2]
        assert len({questions.task(question).cluster for question in about(*SINGLE)}) == 10
