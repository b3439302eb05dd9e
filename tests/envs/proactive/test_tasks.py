import gzip
import json

import pytest

from outrider import OutriderError
from outrider.envs.proactive import write_sample
from outrider.envs.proactive.generator import TASKS
from outrider.envs.proactive.tasks import read_splits


def save(path, row):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(row))
    return path


def test_the_published_layout_reads_with_its_blemishes(tmp_path, row):
    save(tmp_path / "VibeSearch-Pro/001.json", row)
    save(tmp_path / "VibeSearch-Daily/task_001_灯塔 之\u200c旅.json", row | {"language": "zh-CN"})
    (tmp_path / "VibeSearch-Pro/._001.json").write_bytes(b"\x00\x05")
    daily, pro = read_splits(tmp_path)["test"]
    assert (daily.id, daily.topic, pro.id) == (
        "VibeSearch-Daily/7",
        "VibeSearch-Daily zh",
        "VibeSearch-Pro/7",
    )
    assert pro.triples == [
        ("Gannet Light", "stands on", "海岩岛 (Skerry)"),
        ("Gannet Light", "height", "31 m"),
    ]


def test_a_file_reads_the_same_however_it_was_saved(tmp_path, row):
    text = json.dumps(row, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert read_splits(tmp_path / "b.json.gz") == read_splits(save(tmp_path / "a.json", row))


def test_optional_fields_have_the_official_defaults(tmp_path, row):
    required = {name: row[name] for name in ("task_id", "final_query", "nodes", "triples")}
    [brief] = read_splits(save(tmp_path / "a.json", required | {"sub_queries": None}))["test"]
    assert (brief.initial_query, brief.sub_queries, brief.language) == (row["final_query"], [], "en")
    assert row["final_query"] in brief.persona


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"task_id": None}, "task_id"),
        ({"final_query": " "}, "final_query"),
        ({"nodes": [{"node_id": "a"}]}, "nodes[0].node_name"),
        ({"nodes": ["a"]}, "nodes[0]"),
        ({"triples": []}, "triples"),
        ({"triples": [{"head_id": "a", "relation": ["r"], "tail_id": "b"}]}, "triples[0].relation"),
        ({"sub_queries": "one"}, "sub_queries"),
        ({"language": "fr"}, "language"),
        ({"user_persona": "\ud800"}, "user_persona"),
    ],
)
def test_a_malformed_file_is_named_with_its_field(tmp_path, row, change, field):
    with pytest.raises(OutriderError) as error:
        read_splits(save(tmp_path / "bad.json", row | change))
    assert f"bad.json, line 1: {field}: " in str(error.value) and "\n" not in str(error.value)


def test_a_file_beside_the_splits_is_not_dropped_in_silence(tmp_path, row):
    save(tmp_path / "train/a.json", row)
    assert list(read_splits(tmp_path)) == ["train"]
    save(tmp_path / "validation/b.json", row)
    with pytest.raises(OutriderError, match=r"validation/b\.json is in no split"):
        read_splits(tmp_path)


def test_an_empty_folder_and_a_repeated_id_are_refused(tmp_path, row):
    with pytest.raises(OutriderError, match=r"holds no \.json"):
        read_splits(tmp_path)
    for name in "a.json", "b.json":
        save(tmp_path / name, row)
    with pytest.raises(OutriderError, match=r"b\.json, line 1: task_id: .*a\.json"):
        read_splits(tmp_path)


def test_generated_tasks_come_back_from_the_benchmarks_form(tmp_path, normal, monkeypatch):
    for split in TASKS:
        monkeypatch.setitem(TASKS, split, 4)
    corpus, tasks = write_sample(tmp_path)
    splits = read_splits(tasks)
    assert splits.keys() == TASKS.keys()
    for brief, task in zip(splits["dev"], normal.tasks("dev"), strict=True):
        assert (brief.initial_query, list(map(list, brief.triples))) == (task.prompt, task.hidden["triples"])
        assert brief.triples[0].head in corpus.read_text(encoding="utf-8")
