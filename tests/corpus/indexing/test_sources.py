import json
import os

import pytest

from outrider import OutriderError
from outrider.corpus import Index, build_index, check_sources
from outrider.corpus.indexing import sources
from outrider.storage import FolderFormat


@pytest.fixture
def indexed(tmp_path):
    def index_files(files):
        for name, data in files.items():
            path = tmp_path / "docs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        report = build_index([tmp_path / "docs"], tmp_path / "index", semantic=False)
        return Index(tmp_path / "index"), [(skipped.path, skipped.reason) for skipped in report.skipped]

    return index_files


def test_markdown_reads_as_it_renders(indexed):
    source = (
        "---\nauthor: Ada\n---\n# The *Lamp* Book\n\nUse [good oil](https://example.org) &amp; `wicks`.\n\n"
        "3. Trim\n4. Light\n\n| Item | Cost |\n| --- | --- |\n| Oil | 4 |\n\n```\n# no heading\n```\n\n"
        "<!-- unseen -->\n<div>Seen</div>\n"
    )
    index, _ = indexed({"book.md": source})
    assert index.documents()[0].title == "The Lamp Book"
    assert " ".join(index.read("d1").split()) == (
        "author: Ada The Lamp Book Use good oil & wicks. 3. Trim 4. Light Item | Cost Oil | 4 "
        "# no heading Seen"
    )


def test_text_from_windows_reads_the_same(indexed):
    text = "LAMP BOOK\n\nThe café closes\nat dusk.\n"
    index, _ = indexed({"a.txt": text, "b.TXT": text.replace("\n", "\r\n").encode("utf-8-sig")})
    assert index.read("d1") == index.read("d2") == "LAMP BOOK The café closes at dusk."
    assert [document.title for document in index.documents()] == ["LAMP BOOK"] * 2


def test_bad_rows_are_named_and_the_rest_indexed(indexed):
    rows = [
        '\ufeff{"_id": "a", "title": "Lamps", "text": "Trim the wick.", "metadata": {}}',
        "",
        '{"id": 7, "title": null, "text": "Sound the horn."}',
        '{"id": "b", "text": ',
        '{"id": "c"}',
        '{"id": "a", "text": "Again."}',
        '{"id": "d", "text": " "}',
        "[]",
    ]
    index, skipped = indexed({"rows.jsonl": "\r\n".join(rows)})
    assert [(d.name, d.path, d.title) for d in index.documents()] == [
        ("a", "rows.jsonl", "Lamps"),
        ("7", "rows.jsonl", "7"),
    ]
    assert index.read("d1") == "Lamps Trim the wick."
    causes = [
        "row 4: Invalid JSON",
        "row 5: text",
        "row 6: row 1 has the same id",
        "row 7: it has no",
        "row 8:",
    ]
    for (path, reason), cause in zip(skipped, causes, strict=True):
        assert path == "rows.jsonl"
        assert reason.startswith(cause)


def test_a_file_of_other_rows_does_not_flood_the_report(indexed):
    _, skipped = indexed({"a.txt": "Oil.", "questions.jsonl": '{"question": "Why?"}\n' * 50})
    assert len(skipped) == 11
    assert skipped[-1] == ("questions.jsonl", "40 more rows can't be read")


def test_unreadable_files_are_skipped_by_name(indexed, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROW_BYTES", 100)
    monkeypatch.setattr(sources, "size_limit", lambda suffix: 100)
    (tmp_path / "docs").mkdir()
    os.mkfifo(tmp_path / "docs/pipe.txt")
    (tmp_path / "docs/broken.txt").symlink_to("nowhere")
    (tmp_path / "docs/loop").symlink_to(".")
    rows = [json.dumps({"id": id, "text": text}) for id, text in [("long", "oil " * 90), ("short", "oil")]]
    index, skipped = indexed(
        {
            "good.txt": "Oil.",
            "empty.md": " \n",
            "latin.txt": "Арендатор".encode("cp1251"),
            "wide.txt": "Oil".encode("utf-16-le"),
            "photo.png": b"\x89PNG",
            "huge.txt": "oil " * 90,
            "rows.jsonl": "\n".join(rows),
            ".hidden.txt": "Oil.",
            ".git/notes.txt": "Oil.",
        }
    )
    assert [document.name for document in index.documents()] == ["good.txt", "short"]
    causes = {
        "broken.txt": "opened",
        "empty.md": "no text",
        "huge.txt": "larger",
        "latin.txt": "UTF-8",
        "photo.png": "format",
        "pipe.txt": "opened",
        "rows.jsonl": "row 1: it is larger",
        "wide.txt": "UTF-8",
    }
    assert [path for path, _ in skipped] == list(causes)
    assert all(causes[path] in reason for path, reason in skipped)


@pytest.mark.parametrize("out", ["index", "run/index"])
def test_output_inside_the_sources_is_not_indexed(tmp_path, out):
    (tmp_path / "a.txt").write_text("Oil.")
    FolderFormat("run", 1).write(tmp_path / "run", {})
    (tmp_path / "run/report.md").write_text("The answers.")
    for _ in range(2):
        report = build_index([tmp_path], tmp_path / out, semantic=False)
        assert (report.documents, report.skipped) == (1, [])


def test_several_paths_give_each_file_once(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "same.txt").write_text(f"From {folder}.")
    build_index([tmp_path / "a", tmp_path / "b", tmp_path / "a/same.txt"], tmp_path / "index", semantic=False)
    assert [document.path for document in Index(tmp_path / "index").documents()] == [
        "a/same.txt",
        "b/same.txt",
    ]


def test_documents_are_found_exactly_before_loosely(indexed):
    files = ["Caf\xe9.txt", "x/lease.txt", "y/lease.txt", "x/Lease.md", "v1.2.txt"]
    index, _ = indexed(
        {name: f"This is {name}" for name in files} | {"r.jsonl": '{"id": "a.b", "text": "Oil"}'}
    )

    def paths(name):
        return [document.path for document in index.find_documents(name)]

    assert paths("CAFE\u0301.TXT") == paths("café") == ["Caf\xe9.txt"]
    assert paths("lease.txt") == ["x/lease.txt", "y/lease.txt"]
    assert paths("y/lease.txt") == paths("y\\lease") == ["y/lease.txt"]
    assert len(paths("lease")) == 3
    assert paths("v1.2") == ["v1.2.txt"]
    assert paths("a.b") == ["r.jsonl"]
    assert paths("a") == paths("r.jsonl") == paths("") == []


def test_sources_are_checked_before_anything_is_written(tmp_path):
    with pytest.raises(OutriderError, match="missing does not exist"):
        build_index([tmp_path / "missing"], tmp_path / "index")
    with pytest.raises(OutriderError, match="it is empty"):
        build_index([tmp_path], tmp_path / "index")
    assert not list(tmp_path.iterdir())
    (tmp_path / "blank.txt").touch()
    with pytest.raises(OutriderError, match=r"blank\.txt: it has no text"):
        check_sources([tmp_path])
