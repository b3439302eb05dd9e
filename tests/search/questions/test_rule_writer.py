"""Questions written with no model, and the demonstration that they get."""

import os
from random import Random

import pytest
from support.command import outrider_json, refusal
from support.leases import write_leases

from outrider import OutriderError
from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question, read_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.envs.search import Search
from outrider.envs.search.demonstration import ScriptedSearcher
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.question_set import question_of
from outrider.envs.search.wording import naming_query, sought_words
from outrider.search.questions import write_questions
from outrider.search.questions.checks import gives_itself_away
from outrider.search.questions.points import fact_points, own_date
from outrider.search.questions.reading import Lexicon, Subject, read_text
from outrider.search.questions.writing import duplicate_groups

CHARTER = """BOAT CHARTER

This Charter is made on 4 March 2019 between Quillon Ferries Ltd., a Delaware corporation,
and Zorbel Tours LLC (the hirer).

1. Hire. The hirer pays a cleaning fee of $250. The cleaning is done at the quay, and the fee is final.

2. Moorings. The boat shall be kept in Bergen. Note that the boat is small.
The deposit shall be returned within ten days.

3. Fines. There is a late fee of $10. On holidays there is a late fee of $20. Till then the deposit is held.
"""


@pytest.fixture(scope="module")
def written(contracts, tmp_path_factory):
    out = tmp_path_factory.mktemp("written")
    return out, write_questions(contracts[0], out, count=200)


def test_a_document_is_named_and_its_facts_are_found(tmp_path):
    (tmp_path / "charter.txt").write_text(CHARTER)
    build_index([tmp_path / "charter.txt"], tmp_path / "index", semantic=False)
    with Index(tmp_path / "index") as index:
        text = read_text(index, index.documents()[0])
    lexicon = Lexicon.of([text])
    subject = Subject(text, lexicon)
    phrases = {subject.phrase(Random(seed)) for seed in range(60)}
    assert "the Boat Charter between Quillon Ferries Ltd. and Zorbel Tours LLC" in phrases
    assert not any("Delaware" in phrase for phrase in phrases)
    assert [point.answer for point in own_date(text, subject.noun)] == ["2019-03-04"]
    facts = {(p.slots.get("thing"), p.answer) for p in fact_points(text, subject.noun, lexicon)}
    assert facts >= {("cleaning fee", "$250"), ("boat", "Bergen"), ("deposit", "ten days")}
    assert not any(answer in ("$10", "$20") for _, answer in facts), "two values fit the late fee"


def test_questions_are_marked_checked_varied_and_split_by_document(contracts, written):
    out, report = written
    splits = read_splits(out)
    every = [question for questions in splits.values() for question in questions]
    assert report.splits == {split: len(questions) for split, questions in splits.items()}
    assert 180 <= len(every) <= 202
    assert all(question.generated and not gives_itself_away(question) for question in every)
    assert {"passage", "date", "duration", "absent"} <= report.kinds.keys()
    assert report.two_documents > 0
    assert len({" ".join(question.question.split()[:2]) for question in every}) > 50
    assert all(copy_answer(q, " ".join(q.evidence)) is not None for q in every if q.kind != "absent")
    with Index(contracts[0]) as index:
        locator, groups = EvidenceLocator(index), duplicate_groups(index)
        asked = [{groups[e.document.id] for q in qs for e in locator.locate(q)} for qs in splits.values()]
    assert sum(map(len, asked)) == len(set().union(*asked))


def test_excluding_a_document_excludes_its_near_copy(contracts, tmp_path):
    index, original = contracts
    report = write_questions(index, tmp_path, exclude=["twin.txt"], count=300)
    named = {name for split in read_splits(tmp_path).values() for q in split for name in q.documents}
    assert report.excluded_documents >= 2
    assert len(named) > 60
    assert named.isdisjoint({"twin.txt", original})


def test_the_command_writes_the_same_files_in_another_process(contracts, written, tmp_path):
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    report = outrider_json("questions", contracts[0], "--out", tmp_path, "--count", 200, env=environment)
    assert report == written[1].model_dump()
    assert read_splits(tmp_path) == read_splits(written[0])


def test_a_folder_is_finished_or_refused_and_never_overwritten(contracts, written, tmp_path):
    out, report = written
    (out / "dev.jsonl").unlink()
    assert write_questions(contracts[0], out, count=200) == report
    assert (out / "dev.jsonl").exists()
    with pytest.raises(OutriderError, match="differ in their seed"):
        write_questions(contracts[0], out, count=200, seed=1)
    (tmp_path / "train.jsonl").write_text("mine")
    with pytest.raises(OutriderError, match="not empty"):
        write_questions(contracts[0], tmp_path)


def test_bad_requests_are_named(contracts, tmp_path):
    with pytest.raises(OutriderError, match=r"no document 'nowhere\.txt' to exclude"):
        write_questions(contracts[0], tmp_path / "out", exclude=["nowhere.txt"])
    build_index([write_leases(tmp_path / "leases")], tmp_path / "index", semantic=False)
    with pytest.raises(OutriderError, match="need 3 documents"):
        write_questions(tmp_path / "index", tmp_path / "out", exclude=["harbour.txt"])
    assert "--base-url" in refusal("questions", contracts[0], "--out", tmp_path / "out", "--model", "big")


def test_the_demonstration_copies_the_question_and_mostly_reaches_an_answer(contracts, written):
    search = Search(index=contracts[0], questions=written[0])
    search.open_resources()
    tasks, answered = list(search.tasks("train")), 0
    questions = [question_of(task) for task in tasks]
    demonstrator = ScriptedSearcher(search.corpus, EvidenceLocator(search.corpus))
    for question in questions:
        script = demonstrator.solve(question)
        assert question.generated
        steps = [next(script)]
        try:
            while not isinstance(steps[-1], str):
                steps.append(script.send(getattr(search, steps[-1].name)(**steps[-1].arguments)))
        except StopIteration:
            continue
        answered += 1
        if len(question.documents) == 1:
            assert all(
                word in question.question.lower() for word in steps[1].arguments["query"].lower().split()
            )
    search.close_resources()
    assert answered > 0.85 * len(tasks)


@pytest.mark.parametrize(
    ("question", "names", "sought"),
    [
        ("Locate the clause on late rent in Alder Inc.'s Lease.", "Alder Inc. Lease", "late rent"),
        ('What does "Sleep in old mice" say about diet?', "Sleep in old mice", "diet"),
        ("I have the Birch Lease. Who may keep pets?", "Birch Lease", "keep pets"),
    ],
)
def test_a_question_divides_into_names_and_what_is_sought(question, names, sought):
    assert (naming_query(question), " ".join(sought_words(question))) == (names, sought)


def test_names_may_be_copied_from_the_evidence_but_not_its_words_or_the_answer():
    quote = "Old Alder Mill Trading Company Limited must mend the roof of the mill within a week in Ohio."

    def gives(text):
        return gives_itself_away(Question("q", text, "text", "Ohio", ("a",), (quote,)))

    assert not gives("Where does Old Alder Mill Trading Company Limited make repairs?")
    assert gives("Who must mend the roof of the mill?")
    assert gives("Are repairs made in Ohio?")
