"""An update writes few shards, and searches as an index that was written in one go."""

import random
import shutil

import pytest

from outrider.corpus import Index, build_index
from outrider.corpus.retrieval import keywords, shards

WORDS = ["rent", "roof", "tenant", "repairs", "§12.3(a)", "work_mem", "deposit", "notice", "crowns", "keys"]


@pytest.fixture
def docs(tmp_path, monkeypatch):
    for name, value in {"_FEWEST_PASSAGES": 4, "_USUAL_SHARDS": 4, "_MOST_SHARDS": 6}.items():
        monkeypatch.setattr(shards, name, value)
    (docs := tmp_path / "docs").mkdir()
    for number in range(16):
        write(docs / f"{number:02}.md", random.Random(number))
    build_index([docs], tmp_path / "index", semantic=False)
    return docs


def write(file, dice):
    parts = (" ".join(dice.choices(WORDS, k=dice.randint(20, 60))) for _ in range(2))
    file.write_text("".join(f"## Part\n\n{part}.\n\n" for part in parts))


def results(folder):
    with Index(folder) as index:
        ids = [None, *(document.id for document in index.documents())]
        return [
            index.keyword_search(query, within=id, k=40) for query in ("roof keys", "12.3(a)") for id in ids
        ]


@pytest.mark.parametrize("seed", range(2))
def test_after_any_changes_every_score_is_that_of_one_table(docs, tmp_path, monkeypatch, seed):
    dice, out = random.Random(seed), tmp_path / "index"
    for step in range(6):
        dice.choice(sorted(docs.iterdir())).unlink()
        dice.choice(sorted(docs.iterdir())).rename(docs / f"roof{step}.md")
        for file in dice.choice(sorted(docs.iterdir())), docs / f"new{step}.md", docs / f"more{step}.md":
            write(file, dice)
        build_index([docs], out, semantic=False)
    updated, [folder] = results(out), out.glob("*/keywords")
    assert 1 < len(shards.read_shards(folder)) <= 7
    monkeypatch.setattr(shards, "_FEWEST_PASSAGES", 1000)
    with Index(out) as index:
        shutil.rmtree(folder)
        keywords.write_keywords(folder, index.store, index.language, tmp_path / "none")
    assert results(out) == updated


def test_only_the_changed_files_shard_is_written_and_its_old_words_are_gone(docs, tmp_path, monkeypatch):
    (docs / "05.md").write_text("The zebra is secret.")
    build_index([docs], out := tmp_path / "second", semantic=False)
    written, entry = [], keywords._entry
    monkeypatch.setattr(keywords, "_entry", lambda key, **texts: written.append(texts) or entry(key, **texts))
    (docs / "05.md").write_text("A horse.")
    build_index([docs], out, semantic=False)
    assert sum("name" in texts for texts in written) <= 5
    with Index(out) as index:
        assert (index.passage_frequency("zebra"), index.keyword_search("horse")[0].id) == (0, "d17:1")


def test_an_update_mends_damaged_tables(docs, tmp_path):
    next(tmp_path.glob("index/*/keywords/passages/*.term")).unlink()
    (docs / "new.md").write_text("A horse.")
    build_index([docs], tmp_path / "index", semantic=False)
    assert all(results(tmp_path / "index")[:2])
