"""What `learn` trained on is never scored, whatever its documents are called later."""

from dataclasses import replace

from outrider.corpus import build_index
from outrider.corpus.questions import Question, write_rows, write_splits
from outrider.search.learn.material import read_given
from outrider.search.learn.revision import revised_material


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
