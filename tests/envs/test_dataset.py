"""Tasks from CSV, Parquet, folders of shards, and a stand-in for the hub."""

import csv
import datetime
import gzip
import io
import json
from decimal import Decimal
from pathlib import Path
from typing import ClassVar

import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from support.hub import stand_in_hub
from support.in_process import invoke
from support.manual import QUICK, commands, example, set_flags

from outrider import Message, OutriderError, Reward, Rubric, ScriptedPolicy, evaluate, read_episodes, rescore
from outrider.corpus.table_rows import read_table
from outrider.envs.code import Code
from outrider.envs.dataset import DatasetEnvironment
from outrider.envs.math import Math
from outrider.envs.stem import Stem
from outrider.envs.task_files import SplitFiles
from outrider.rollouts.loading import OpenEnvironment


class Sums(DatasetEnvironment):
    columns: ClassVar = {"question": str, "answer": int, "tags": list[str] | None}

    def score(self, episode):
        return Reward(value=0, success=episode.answer == str(self.task.hidden["answer"]))


def as_parquet(rows):
    parquet.write_table(
        rows if isinstance(rows, arrow.Table) else arrow.Table.from_pylist(rows), out := io.BytesIO()
    )
    return out.getvalue()


def as_csv(rows, **dialect):
    """A list is written as pandas writes it."""
    csv.writer(out := io.StringIO(), **dialect).writerows([rows[0], *(map(row.get, rows[0]) for row in rows)])
    return out.getvalue()


def sums(start, stop):
    return as_parquet([{"question": f"{n} + 1?", "answer": n + 1} for n in range(start, stop)])


def tasks(data, split="test", cls=Sums):
    with OpenEnvironment(cls, {"data": data}) as opened:
        return opened.tasks(split)


def sizes(data):
    return [len(tasks(data, split)) for split in ("train", "dev", "test")]


texts = st.text('aé,;"|\t\n [', min_size=1, max_size=8).map(lambda text: f"x{text}x")
rows = st.fixed_dictionaries(
    {"question": texts, "answer": st.integers(-999, 999), "tags": st.none() | st.lists(texts, max_size=2)}
)


@settings(max_examples=25)
@given(st.lists(rows, min_size=1, max_size=3))
def test_every_way_of_saving_gives_the_same_tasks(tmp_path_factory, rows):
    headed = [
        {"": at} | {f" {key.title()}": value for key, value in row.items()} for at, row in enumerate(rows)
    ]
    for name, content in {
        "a.jsonl": "\n".join(map(json.dumps, rows)).encode(),
        "a.parquet": as_parquet(rows),
        "a.csv": as_csv(rows).encode(),
        "b.CSV": f"sep=;\r\nSums, all of them;;\r\n\r\n{as_csv(headed, delimiter=';')};;\r\n".encode(
            "utf-8-sig"
        ),
        "a.tsv": as_csv(rows, delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
        "a.csv.gz": gzip.compress(as_csv(rows).encode()),
    }.items():
        (file := tmp_path_factory.getbasetemp() / name).write_bytes(content)
        assert [(task.prompt, task.hidden) for task in tasks(file)] == [
            (row["question"], row) for row in rows
        ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "question,answer\nOne, two?,3", "row 2: it has more cells than the header"),
        ("a.csv", 'question,answer\n"One,3\nTwo,4', "not CSV"),
        ("a.csv", "question;answer\nOne;1.234", "row 2: with semicolons.*'1.234' is ambiguous"),
        (
            "a.csv",
            "question,answer\nOne,1\n\nTwo,two",
            "row 4: 'answer' is 'two': Input should be a valid integer",
        ),
        ("a.csv", "question,result\nOne,1", "row 2: it has no 'answer', only 'question', 'result'"),
        ("a.csv", "question,answer,answer\nOne,1,2", "'answer' is given twice"),
        ("a.csv", "question,Answer,ANSWER\nOne,1,2", "may both be 'answer'"),
        ("a.csv", "One,1\nTwo,2", "no column headed 'question'"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.jsonl", '{"question": "One", "answer": NaN}', "line 1: it has no 'answer'"),
        ("a.xlsx", "PK", "save it as CSV"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        pytest.param("a.parquet", sums(0, 3)[:-9], "as Parquet", id="cut"),
        pytest.param("a.parquet", as_parquet([{"image": {"data": b"1"}}]), "'image' holds bytes", id="image"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(OutriderError, match=cause):
        tasks(tmp_path / name)


def test_an_id_is_found_in_any_letter_case(tmp_path):
    (tmp_path / "a.csv").write_text("ID,Question,Answer\n007,One?,1")
    assert [task.id for task in tasks(tmp_path / "a.csv")] == ["007"]


@pytest.mark.parametrize("shared", ["question", "cluster"])
def test_copies_and_clusters_are_held_out_whole(tmp_path, shared):
    class Grouped(Sums):
        columns: ClassVar = {"question": str, shared: str}

    rows = [{"id": n, "question": f"{n}?", shared: f"{n % 10}?"} for n in range(50)]
    (tmp_path / "a.csv").write_text(as_csv(rows))
    with OpenEnvironment(Grouped, {"data": tmp_path / "a.csv"}) as opened:
        saved = opened.prepare_training(tmp_path)["data"]
    splits = [
        [task.hidden[shared] for task in tasks(saved, name, Grouped)] for name in ("train", "dev", "test")
    ]
    assert [(len(split), len(set(split))) for split in splits] == [(40, 8), (5, 1), (5, 1)]


def test_a_splits_file_may_have_capitals_and_one_that_is_passed_over_is_named(tmp_path, caplog):
    for name in "Train.CSV", "Dev.csv", "test.csv":
        (tmp_path / name).write_text("question,answer\nOne?,1\nTwo?,2")
    (tmp_path / "test.parquet").write_bytes(sums(0, 3))
    assert sizes(tmp_path) == [2, 2, 3]
    assert "the test split is read from test.parquet, not test.csv" in caplog.text


def test_parquets_values_are_those_of_json(tmp_path):
    cells = {"a": arrow.array([0.1], "float32"), "b": [datetime.date(2020, 1, 2)], "c": [Decimal("1.50")]}
    cells |= {"d": [float("nan")], "e": [{"f": [1]}], "__index_level_0__": [7]}
    (tmp_path / "a").write_bytes(as_parquet(arrow.table(cells)))
    [(_, row)] = read_table(tmp_path / "a", ())
    assert row == {"a": 0.1, "b": "2020-01-02", "c": "1.50", "e": {"f": [1]}}


def test_a_chat_and_a_rubric_are_read_from_csv(tmp_path):
    class Chats(Sums):
        columns: ClassVar = {"chat": list[Message], "rubric": Rubric, "topic": str}

        def score(self, episode):
            return Reward(value=0)

    chat, rubric = [{"role": "user", "content": "Hi"}], {"criteria": [{"name": "a", "text": "b"}]}
    (tmp_path / "a.csv").write_text(
        as_csv([{"chat": json.dumps(chat), "rubric": json.dumps(rubric), "topic": "[]"}])
    )
    [task] = tasks(tmp_path / "a.csv", cls=Chats)
    assert (task.prompt, task.hidden["rubric"], task.topic) == ([Message(**chat[0])], Rubric(**rubric), "[]")
    assert (
        evaluate(Chats, ScriptedPolicy(["?"]), tmp_path / "run", options={"data": tmp_path / "a.csv"}).errors
        == 0
    )
    with pytest.raises(OutriderError, match="need types"):
        SplitFiles(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("cls", "row"),
    [
        (Math, {"id": 1, "problem": "Half of 3?", "answer": 1.5}),
        (Stem, {"id": 1, "question": "Which?", "choices": ["it's", "b, c"], "answer": 1}),
        (
            Code,
            {"task_id": 1, "text": "Do.", "code": "def f():\n    pass\n", "test_list": ["assert not f()"]},
        ),
    ],
)
def test_built_in_environments_read_every_format_alike(cls, row, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.envs.sandboxed.SandboxedEnvironment.open_resources", lambda self: None)
    found = []
    for name, content in (
        ("a.json", json.dumps(row).encode()),
        ("a.csv", as_csv([row]).encode()),
        ("a", as_parquet([row])),
    ):
        (tmp_path / name).write_bytes(content)
        found += tasks(tmp_path / name, cls=cls)
    assert found == found[:1] * 3


SHARDS = {
    "data/train-00000-of-00002.parquet": sums(0, 12),
    "data/train-00001-of-00002-ab12.parquet": sums(12, 20),
    "data/test-00000-of-00001.parquet": sums(20, 23),
    "README.md": b"Sums",
}


def test_a_folder_of_shards_is_read_only_if_whole(tmp_path):
    (tmp_path / "data").mkdir()
    for name, content in SHARDS.items():
        (tmp_path / name).write_bytes(content)
    assert sizes(tmp_path) == [20, 0, 3]
    (tmp_path / next(iter(SHARDS))).unlink()
    with pytest.raises(OutriderError, match="is one of 2"):
        tasks(tmp_path)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with stand_in_hub(monkeypatch) as repositories:
        subsets = {"easy/train/0.parquet": sums(0, 2), "easy/validation/0.parquet": sums(2, 3)}
        repositories |= {
            "team/sums": {"files": SHARDS},
            "team/subsets": {"files": subsets | {"hard/test.csv": b"question,answer\n9 + 9?,18"}},
            "team/one": {"files": {"rows.parquet": sums(0, 4), "dataset_infos.json": b"{}"}},
            "team/script": {"files": {"script.py": b"raise SystemExit"}},
        }
        yield repositories


def test_a_data_set_on_the_hub(hub, tmp_path):
    for name, expected in {
        "sums@v1": [20, 0, 3],
        "sums/data/test-00000-of-00001.parquet": [3, 3, 3],
        "subsets/easy": [2, 1, 0],
        "subsets/hard": [1, 1, 1],
        "one": [4, 4, 4],
    }.items():
        assert sizes(f"hf://datasets/team/{name}") == expected
    options = {"data": "hf://datasets/team/sums"}
    with OpenEnvironment(Sums, options) as opened, opened.prepared(tmp_path / "saved") as prepared:
        splits = [{task.prompt for task in prepared.tasks(split)} for split in ("train", "dev", "test")]
    assert ([*map(len, splits)], len(set().union(*splits))) == ([18, 2, 3], 23)
    evaluate(Sums, ScriptedPolicy(["21"]), tmp_path / "run", options=options)
    assert rescore(tmp_path / "run", tmp_path / "again", environment=Sums).success_rate == 1 / 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (
            "hf://datasets/team/subsets",
            r"several subsets \(easy, hard\): name one, as hf://datasets/team/subsets/easy",
        ),
        ("hf://datasets/team/script", "it needs Parquet, CSV or JSON files"),
        ("hf://datasets/team/none", "cannot fetch hf://datasets/team/none.*check its name"),
        ("hf://sums", "write hf://datasets/OWNER/NAME"),
        ("team/sums", "for a data set on the hub, write hf://datasets/team/sums"),
    ],
)
def test_a_wrong_name_on_the_hub_says_what_to_write(hub, name, cause):
    with pytest.raises(OutriderError, match=cause):
        tasks(name)


def test_the_guide(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tickets.csv").write_text(example("datasets.md", "", "csv"))
    Path("triage.py").write_text(example("datasets.md") + example("datasets.md", "prompt_for"))
    training, evaluation = commands(example("datasets.md", "", "sh"))
    invoke(*training, "--model", tiny(), "--steps", 1, *set_flags(QUICK))
    assert "1 scored" in invoke(*evaluation, "--max-reply-tokens", 2, "--precision", "fp32")
    [episode] = read_episodes("runs/held-out")
    ticket = episode.messages[1].content.removeprefix("Ticket: ").removesuffix("\nTeam:")
    assert ticket in Path("runs/triage/data/test.jsonl").read_text()
    assert ticket not in Path("runs/triage/data/train.jsonl").read_text()
