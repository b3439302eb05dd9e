import json

import pytest
from support.command import outrider_json
from support.playing import Echo, call

from outrider import Episode, OutriderError, ScriptedPolicy, evaluate, read_episodes
from outrider.cli.export import command
from outrider.core.episode import Span
from outrider.runs import export as module
from outrider.runs.export import export_episodes
from outrider.runs.store import Run

TEXT = 'Naïve "text"\r\n\u2028\x00 with 漢字'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its first episodes have no call and no error, so a reader can't guess those from the start."""

    def agent(messages):
        if messages[0].content == "fail":
            raise ConnectionError("gone")
        return call(text=TEXT, times=1) if messages[-1].content == "call" else "7"

    prompts = ["plain"] * 7 + ["call", "fail"]
    evaluate(
        Echo, ScriptedPolicy(agent), folder := tmp_path_factory.mktemp("run"), options={"prompts": prompts}
    )
    spans = [Span(parent=None, ids=[1, 2]), Span(parent=0, ids=[3, 4], sampled=True, logprobs=[-0.5, None])]
    for step in 1, 2:
        Run(folder).add("rl", step, [Episode(task_id="0", spans=spans)])
    return folder


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(name, "1")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def rows(file):
        kind, small = ("json", {"chunksize": 1024}) if file.suffix == ".jsonl" else ("parquet", {})
        cache = str(tmp_path / "cache")
        return datasets.load_dataset(
            kind, data_files=str(file), split="train", cache_dir=cache, **small
        ).to_list()

    return rows


def test_datasets_loads_the_same_rows_from_both_formats(run, load, tmp_path):
    assert outrider_json("export", run, "--out", tmp_path / "a.jsonl")["episodes"] == 9
    export_episodes(run, tmp_path / "a.parquet")
    rows = load(tmp_path / "a.parquet")
    assert rows == load(tmp_path / "a.jsonl")
    assert [row["reward"] for row in rows] == [1.0] * 8 + [None]
    assert rows[8]["error"] == "ConnectionError: gone"
    assert [each["content"] for each in rows[7]["messages"]] == ["call", "", TEXT, "7"]
    [sent] = json.loads(rows[7]["messages"][1]["tool_calls"])
    assert sent["function"] == {"name": "echo", "arguments": {"text": TEXT, "times": 1}}
    assert len(json.loads(rows[7]["trace"])) == len(list(read_episodes(run))[7].trace)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_one_steps_tokens(run, load, name, tmp_path):
    export_episodes(run, tmp_path / name, phase="rl", step=2, tokens=True)
    [row] = load(tmp_path / name)
    assert (row["step"], [span["parent"] for span in row["spans"]]) == (2, [-1, 0])
    assert (row["spans"][1]["ids"], row["spans"][1]["logprobs"]) == ([3, 4], [-0.5, None])


def test_a_misspelt_phase_is_refused_and_not_read_as_empty(run):
    with pytest.raises(OutriderError, match="no phase 'RL'"):
        read_episodes(run, "RL")


def test_mistakes_are_named_and_no_file_is_overwritten(run, tmp_path, monkeypatch):
    (kept := tmp_path / "kept.jsonl").write_text("mine")
    monkeypatch.setattr(module, "find_spec", lambda _: None)
    for out, flags, words in [
        (kept, {}, "exists"),
        (tmp_path / "a.csv", {}, r"\.jsonl or \.parquet"),
        (tmp_path / "a.parquet", {}, "pip install"),
        (tmp_path / "a.jsonl", {"merged": True}, "--merged"),
        (tmp_path / "a.jsonl", {"phase": "dev"}, "from eval, rl"),
        (tmp_path / "folder", {"step": 0}, "for episodes"),
    ]:
        with pytest.raises(OutriderError, match=words):
            command(run, out, **flags)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
