"""`eval --max-turns 0,1,2` and `eval --blank-evidence`."""

import json

import pytest
from support.chat_server import chat_server, completion
from support.in_process import invoke

from outrider import OutriderError, compare, read_episodes
from outrider.runs.store import Run

DIGGING = """
from outrider import Environment, Reward, Task, tool

class Digging(Environment):
    blank_evidence: bool = False

    def tasks(self, split):
        return [Task(id=str(depth), prompt="Dig.", hidden={"depth": depth}) for depth in range(1, 5)]

    @tool
    def dig(self) -> str:
        self.depth = getattr(self, "depth", 0) + 1
        return "gold" if self.depth == self.task.hidden["depth"] and not self.blank_evidence else "mud"

    def score(self, episode):
        return Reward(value=0, success=episode.answer == "gold")
"""


def digger(body):
    is_done = body["messages"][-1]["content"] == "gold"
    return completion("gold") if is_done else completion(calls=[("dig", "{}")])


@pytest.fixture
def dig(tmp_path):
    (tmp_path / "digging.py").write_text(DIGGING)
    with chat_server(digger) as server:
        flags = "--model", "m", "--base-url", server.url, "--out", tmp_path / "out"
        server.run = lambda *more: invoke("eval", f"{tmp_path}/digging.py:Digging", *flags, *more)
        yield server


def test_the_curve_resumes_grows_and_is_made_of_runs_that_compare(dig, tmp_path):
    points = json.loads(dig.run("--max-turns", "4, 1,2", "--json"))["points"]
    assert [(each["max_turns"], each["success_rate"]) for each in points] == [(1, 0), (2, 0.25), (4, 0.75)]
    assert [each["gain"] and each["gain"]["difference"] for each in points] == [None, 0.25, 0.5]
    assert 0 < points[2]["interval"][0] < 0.75 < points[2]["interval"][1]
    assert compare(points[0]["run"], points[2]["run"]).difference == 0.75
    assert len(dig.bodies) == 4 + 8 + 13
    table = dig.run("--max-turns", "1,2,4,8")
    assert len(dig.bodies) == 25 + 14
    assert table.splitlines()[4].split()[:2] == ["8", "100.0%"]
    assert json.loads((tmp_path / "out/study.json").read_text())["spent"] == 3900
    with pytest.raises(OutriderError, match="holds another run"):
        dig.run("--max-turns", "1,2", "--seed", 1)


def test_all_points_share_one_token_budget(dig):
    with pytest.raises(OutriderError, match="1,000 tokens are spent"):
        dig.run("--max-turns", "1,2", "--token-budget", 1000, "--concurrency", 1)
    assert len(dig.bodies) == 10


def test_one_number_is_one_run_and_blank_evidence_is_an_option(dig, tmp_path):
    assert (
        json.loads(dig.run("--max-turns", 5, "--blank-evidence", "--context", "drop", "--json"))[
            "success_rate"
        ]
        == 0
    )
    identity = Run(tmp_path / "out").manifest["identity"]
    assert (identity["limits"]["max_turns"], identity["options"]) == (5, {"blank_evidence": True})
    assert identity["limits"]["context"] == "drop"
    with pytest.raises(OutriderError, match="`blank_evidence`, and math has none"):
        invoke("eval", "math", "--out", tmp_path / "other", "--blank-evidence")


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ("0,1", "naive RAG.*Digging has not"),
        ("1,,2", "takes a number, or a list"),
        ("1.5", "takes a number, or a list"),
        ("-1,2", "each 0 or more"),
        ("0", "1 or more"),
    ],
)
def test_a_bad_list_is_refused_before_anything_is_played(dig, tmp_path, turns, cause):
    with pytest.raises(OutriderError, match=cause):
        dig.run("--max-turns", turns)
    assert (dig.bodies, (tmp_path / "out").exists()) == ([], False)


def test_no_turns_is_naive_rag(tmp_path):
    with chat_server(lambda body: completion("I don't know")) as server:
        flags = "--model", "m", "--base-url", server.url, "--limit", 2, "-o", "passages=3"
        assert "0 (naive RAG)" in invoke("eval", "search", "--out", tmp_path, "--max-turns", "0,2", *flags)
    assert ["tools" in body for body in server.bodies] == [False, False, True, True]
    for episode in read_episodes(tmp_path / "turns-0"):
        assert episode.messages[1].content.count("\n[d") == 3
    assert compare(tmp_path / "turns-0", tmp_path / "turns-2").tasks == 2


def test_naive_rag_is_blanked_too(tmp_path):
    with chat_server(lambda body: completion("I don't know")) as server:
        flags = "--model", "m", "--base-url", server.url, "--limit", 1, "-o", "passages=3"
        invoke("eval", "search", "--out", tmp_path, "--max-turns", "0,1", "--blank-evidence", *flags)
    [episode] = read_episodes(tmp_path / "turns-0")
    assert episode.messages[1].content.count("] blank\n") == 3
