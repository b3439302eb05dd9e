import asyncio
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.chat_server import chat_server, completion
from support.playing import call

from outrider import Endpoint, OutriderError, ScriptedPolicy
from outrider.envs.mcp import Mcp
from outrider.envs.mcp_tools import McpTools
from outrider.envs.task_files import SplitFiles
from outrider.inference.judge import EndpointJudge
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

PROGRAM = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]
COMMAND = shlex.join(PROGRAM)
SUM = {"question": "Add 2 and 3.", "answer": 5}


def saved(folder, *rows):
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "questions.jsonl"


def played(opened, *script, task=0, samples=1):
    runner = Runner(opened, ScriptedPolicy(script), Limits(), concurrency=1)
    return runner.play(plan_rollouts([opened.tasks("test")[task]], samples, seed=0))


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


@contextmanager
def named(transport):
    if transport == "stdio":
        yield COMMAND
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    with subprocess.Popen([*PROGRAM, str(address[1])], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(address) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{address[1]}/mcp"
        finally:
            process.kill()


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_real_server_plays_episodes_and_its_death_is_no_reward(transport, tmp_path):
    options = {"questions": saved(tmp_path, SUM), "isolate": False}
    with (
        named(transport) as server,
        OpenEnvironment(Mcp, {"server": server, **options}) as opened,
    ):
        tools = [tool["function"] for tool in opened.interface()["tools"]]
        assert [tool["name"] for tool in tools] == ["add", "process_read", "draw", "die", "erase"]
        assert (tools[0]["description"], tools[0]["parameters"]["required"]) == (
            "Add to the total.",
            ["amount"],
        )

        [right] = played(opened, call("add", amount=2), call("add", amount=3), "It is 5.")
        assert (results(right), right.reward.value) == (["2", "5"], 1)

        [wrong] = played(opened, call("add", amount=-1), call("add", amount="x"), call("draw"), "5 or 6")
        negative, mistyped, picture = results(wrong)
        assert negative.startswith("Error: ") and "the amount is negative" in negative
        assert mistyped.startswith("Error: ") and "amount" in mistyped
        assert (picture, wrong.reward.value) == ("(image, which can't be shown)", 0)

        for action in call("die"), call("add", amount=1):
            [failed] = played(opened, action, "5")
            assert (failed.stop, failed.reward) == ("environment_error", None)
            assert "the MCP server" in failed.error


def test_an_episode_has_its_own_server_with_only_the_named_tools_and_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("KEPT", "secret")
    options = {"variables": '["GIVEN"]', "tools": ["add", "process_read"]}
    reads = [call("process_read", variable=name) for name in ("GIVEN", "KEPT", "")]
    with OpenEnvironment(Mcp, {"server": COMMAND, "questions": saved(tmp_path, SUM), **options}) as opened:
        for episode in played(opened, call("add", amount=5), call("erase"), *reads, "5", samples=2):
            total, refusal, given, kept, process = results(episode)
            assert (total, given, kept) == ("5", "yes", "unset") and "no tool 'erase'" in refusal
            with pytest.raises(ProcessLookupError):
                os.kill(int(process), 0)


def test_by_default_a_tool_marked_as_writing_is_left_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ONLY_MARKED_TOOLS", "yes")
    options = {"server": COMMAND, "questions": saved(tmp_path, SUM), "variables": ["ONLY_MARKED_TOOLS"]}
    with OpenEnvironment(Mcp, options) as opened:
        assert [tool["function"]["name"] for tool in opened.interface()["tools"]] == ["process_read"]
        [episode] = played(opened, call("erase"), "5")
    assert "no tool 'erase'" in results(episode)[0]
    assert "left out: erase." in caplog.text


def test_prose_goes_to_the_judge_and_abstaining_is_right_only_with_no_answer(tmp_path):
    rows = (
        {"prompt": "Why?", "answer": "It rained.", "kind": "judged"},
        {"question": "?", "kind": "absent"},
        SUM,
    )
    options = {"server": COMMAND, "questions": saved(tmp_path, *rows), "tools": ["process_read"]}
    with pytest.raises(OutriderError, match="line 1: its answer is prose: add --judge"):
        OpenEnvironment(Mcp, options)
    with (
        chat_server(lambda body: completion("yes" if "wet" in str(body) else "no")) as judge,
        OpenEnvironment(Mcp, options, EndpointJudge(Endpoint("judge", judge.url))) as opened,
    ):
        answers = [(0, "It was wet."), (0, "Sun."), (1, "I don't know"), (1, "5"), (2, "I don't know")]
        assert [played(opened, text, task=n)[0].reward.value for n, text in answers] == [1, 0, 1, 0, 0]
        # Its one tool is marked read-only, so the episodes share a server.
        first, second = played(opened, call("process_read"), "5", task=2, samples=2)
        assert results(first) == results(second)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '{"user_input": "Sum?", "response": "4"}', "a system's own answers"),
        ("a.csv", "Question,Answer,Ground truth\nOne?,4,5\nTwo?,4,", "row 3: it has no 'answer'"),
    ],
)
def test_a_systems_own_answer_is_never_the_reference(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(OutriderError, match=cause):
        OpenEnvironment(Mcp, {"server": COMMAND, "questions": tmp_path / name})


def test_a_cell_may_list_answers_and_unmarked_tools_must_be_named(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nHow often?,\"['annually', '12 months']\"")
    options = {"server": COMMAND, "questions": tmp_path / "a.csv"}
    with pytest.raises(OutriderError, match="add, draw, die are not marked as read-only"):
        OpenEnvironment(Mcp, options)
    with OpenEnvironment(Mcp, options | {"tools": ["add"]}) as opened:
        question = opened.tasks("test")[0].hidden["question"]
    assert (question.answer, question.other_answers) == ("annually", ("12 months",))


def test_the_sample_needs_no_options():
    with OpenEnvironment("mcp") as opened:
        splits = [opened.tasks(split) for split in ("train", "dev", "test")]
        assert len({task.prompt for tasks in splits for task in tasks}) == sum(map(len, splits)) == 300
        episodes = Runner(opened, Demonstrator(), Limits()).play(plan_rollouts(splits[2], 1, seed=0))
    assert [episode.reward.success for episode in episodes] == [True] * 42


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ("no-such-program --key=secret", "no-such-program"),
        (shlex.join([sys.executable, "-c", "raise SystemExit('no database')"]), "no database"),
        ("'unclosed", "No closing quotation"),
        (" ", "none is named"),
    ],
)
def test_a_server_that_cannot_start_gets_one_line(server, cause):
    with pytest.raises(OutriderError, match=f"can't connect to the MCP server .*{cause}") as caught:
        asyncio.run(McpTools.connect(server))
    assert "secret" not in str(caught.value) and "\n" not in str(caught.value)


def test_one_file_is_evaluated_whole_and_split_for_training_with_its_ids(tmp_path):
    files = SplitFiles(saved(tmp_path, *({"question": str(n % 20)} for n in range(40))))
    splits = SplitFiles(files.save_for_training(tmp_path / "run")).splits
    assert [len(entries) for entries in splits.values()] == [32, 4, 4]
    assert sum(len({entry.row["question"] for entry in entries}) for entries in splits.values()) == 20
    whole = {entry.id: entry.row for entry in files.splits["test"]}
    assert len(whole) == 40 and whole == {e.id: e.row for entries in splits.values() for e in entries}
