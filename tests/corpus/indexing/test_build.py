import shutil
import signal
import subprocess
import sys

import pytest
from support.leases import lease, write_leases

from outrider import OutriderError
from outrider.corpus import Index, UnknownIdError, build_index
from outrider.corpus.indexing import build
from outrider.corpus.readers.isolation import IsolatedReader
from outrider.corpus.store import INDEX_FORMAT


@pytest.fixture
def docs(tmp_path):
    return write_leases(tmp_path / "docs")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


def update(docs, out):
    build_index([docs], out, semantic=False)
    with Index(out) as index:
        return {document.path: document.id for document in index.documents()}


def snapshot(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def index_until_killed(docs, out):
    """Die with the next edition whole but for its keywords."""
    script = (
        "import os, sys; from outrider.corpus.indexing import build;"
        "build.write_keywords = lambda *_: os.kill(os.getpid(), 9);"
        "build.build_index([sys.argv[1]], sys.argv[2], semantic=False)"
    )
    assert subprocess.run([sys.executable, "-c", script, docs, out]).returncode == -signal.SIGKILL


def test_unchanged_files_change_nothing(docs, out):
    first = build_index([docs], out, semantic=False)
    before = snapshot(out)
    (docs / "harbour.txt").touch()
    assert build_index([docs], out, semantic=False) == first
    assert snapshot(out) == before


def test_an_id_never_names_different_text(docs, out):
    assert update(docs, out) == {"harbour.txt": "d1", "orchard.txt": "d2", "studio.txt": "d3"}
    old = Index(out)
    (docs / "studio.txt").unlink()
    assert update(docs, out) == {"harbour.txt": "d1", "orchard.txt": "d2"}
    (docs / "attic.txt").write_text(lease("Tern Books", "Malta"))
    (docs / "harbour.txt").write_text(lease("Quillon Ferries", "Chile"))
    assert update(docs, out) == {"orchard.txt": "d2", "attic.txt": "d4", "harbour.txt": "d5"}
    new = Index(out)
    assert new.passages("d2") == old.passages("d2")
    assert new.fingerprint != old.fingerprint
    assert new.keyword_search("Norway Iceland") == []
    assert new.keyword_search("Chile")[0].id == "d5:4"
    with pytest.raises(UnknownIdError):
        new.read("d1")
    assert old.keyword_search("Norway")[0].id == "d1:4", "an open index stays as it was"
    assert len(list(out.glob("edition-*"))) == 1


def test_a_moved_file_keeps_its_id_and_a_copy_gets_its_own(docs, out):
    update(docs, out)
    (docs / "orchard.txt").rename(docs / "cider.txt")
    shutil.copy(docs / "studio.txt", docs / "a-copy.txt")
    assert update(docs, out) == {
        "harbour.txt": "d1",
        "cider.txt": "d2",
        "studio.txt": "d3",
        "a-copy.txt": "d4",
    }


def test_only_the_changed_row_gets_a_new_id(tmp_path, out):
    for text in ("Wicks.", "Horns."):
        (tmp_path / "r.jsonl").write_text(f'{{"id": "a", "text": "{text}"}}\n{{"id": "b", "text": "Oil."}}\n')
        update(tmp_path / "r.jsonl", out)
    assert [(document.id, document.name) for document in Index(out).documents()] == [("d2", "b"), ("d3", "a")]


def test_builds_agree_and_an_index_moves_without_its_sources(docs, out, tmp_path):
    update(docs, out)
    update(write_leases(tmp_path / "other"), tmp_path / "second")
    moved = out.rename(tmp_path / "moved ?#%20 é")
    shutil.rmtree(docs)
    first, second = Index(moved), Index(tmp_path / "second")
    assert first.fingerprint == second.fingerprint
    assert first.keyword_search("tenant crowns", k=9) == second.keyword_search("tenant crowns", k=9)
    assert not any(str(tmp_path).encode() in data for _, data in snapshot(moved).values())


def test_searching_writes_nothing_so_an_index_may_be_read_only(docs, out):
    update(docs, out)
    for lock in out.rglob("*.lock"):
        lock.unlink()
    before = sorted(out.rglob("*"))
    assert Index(out).keyword_search("rent")
    assert sorted(out.rglob("*")) == before


def test_a_killed_update_leaves_the_old_index(docs, out):
    update(docs, out)
    (docs / "harbour.txt").write_text(lease("Quillon Ferries", "Chile"))
    index_until_killed(docs, out)
    assert Index(out).keyword_search("Norway")[0].id == "d1:4"
    assert update(docs, out)["harbour.txt"] == "d4"


def test_a_killed_first_build_says_so_and_continues(docs, out):
    index_until_killed(docs, out)
    with pytest.raises(OutriderError, match="has not finished"):
        Index(out)
    assert update(docs, out)["harbour.txt"] == "d1"


def test_a_second_writer_is_refused(docs, out):
    with INDEX_FORMAT.lock(out), pytest.raises(OutriderError, match="another process"):
        update(docs, out)


@pytest.mark.parametrize("name", ["thesis.txt", "index.json"])
def test_someone_elses_folder_is_not_touched(docs, out, name):
    (out / "edition-1").mkdir(parents=True)
    (out / name).write_text("{}")
    with pytest.raises(OutriderError, match="not an outrider index"):
        update(docs, out)
    assert sorted(path.name for path in out.iterdir()) == ["edition-1", name]


def test_a_damaged_index_is_named(docs, out):
    update(docs, out)
    (out / "edition-1/passages.sqlite").write_text("torn" * 100)
    with pytest.raises(OutriderError, match="damaged"):
        Index(out).read("d1")
    shutil.rmtree(out / "edition-1/keywords")
    with pytest.raises(OutriderError, match="keywords is missing"):
        Index(out)


def test_keyword_work_loads_no_torch(docs, out):
    script = (
        "import sys; from outrider.corpus import *; build_index([sys.argv[1]], sys.argv[2], semantic=False);"
        "Index(sys.argv[2]).keyword_search('rent'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, docs, out], check=True)


def test_adding_keeps_documents_whose_files_are_gone_and_replaces_only_what_it_can_read(docs, out):
    before = update(docs, out)
    changed, emptied, untouched = sorted(before)
    shutil.rmtree(docs)
    docs.mkdir()
    (docs / changed).write_text(lease("Wren Maps", "Peru"))
    (docs / emptied).write_text("")
    (docs / "new.txt").write_text(lease("Owl Clocks", "Chile"))
    for _ in range(2):
        assert build_index([docs], out, semantic=False, add=True).documents == 4
        with Index(out) as index:
            after = {document.path: document.id for document in index.documents()}
        assert [after[name] for name in (emptied, untouched)] == [before[emptied], before[untouched]]
        assert {after[changed], after["new.txt"]} == {"d4", "d5"}


def test_parsing_survives_a_kill_and_is_then_cleared(docs, out, monkeypatch):
    (docs / "a.html").write_text("<p>Oil burns.</p>")
    (docs / "b.html").write_text("<p>Gas burns.</p>")
    index_until_killed(docs, out)
    (docs / "b.html").write_text("<p>Coal burns.</p>")
    parsed, read = [], IsolatedReader.read
    monkeypatch.setattr(build, "check_sources", lambda *_, **__: None)
    monkeypatch.setattr(IsolatedReader, "read", lambda *given: parsed.append(given[2]) or read(*given))
    ids = update(docs, out)
    assert parsed == [b"<p>Coal burns.</p>"]
    assert [Index(out).read(ids[name]) for name in ("a.html", "b.html")] == ["Oil burns.", "Coal burns."]
    assert not (out / "parsed").exists()


def test_adding_reports_what_it_replaces(docs, out):
    update(docs, out)
    (docs / "harbour.txt").write_text(lease("Quillon Ferries", "Chile"))
    [warning] = build_index([docs], out, semantic=False, add=True).warnings
    assert warning.path == "harbour.txt"
    assert warning.reason == "it replaced harbour.txt (d1), which had the same path, and is d4"
    assert build_index([docs], out, semantic=False, add=True).warnings == []
