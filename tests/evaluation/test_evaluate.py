import errno
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support.chat_server import chat_server, completion
from support.playing import Chatty, Echo, call

from outrider import (
    Endpoint,
    OutriderError,
    Reward,
    ScriptedPolicy,
    compare,
    evaluate,
    read_episodes,
    storage,
)
from outrider.runs import store
from outrider.runs.store import RUN, Run

PROMPTS = {"prompts": [str(number) for number in range(10)]}


def answering(right):
    return ScriptedPolicy(lambda messages: "7" if int(messages[0].content) < right else "no")


def test_a_summary_has_costs_and_stop_reasons():
    summary = evaluate(Echo, ScriptedPolicy([call(text="a"), call("nope"), "7"]), options=PROMPTS, samples=2)
    assert (summary.episodes, summary.tasks, summary.success_rate) == (20, 10, 1)
    assert (summary.mean_turns, summary.mean_tool_calls, summary.mean_bad_calls) == (3, 2, 1)
    assert summary.by_stop["answered"].episodes == 20


def test_an_interrupted_run_plays_only_what_is_missing_or_failed_even_after_a_move(tmp_path):
    played = []
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def script(messages):
        played.append(number := int(messages[0].content))
        if len(played) == 2:
            raise ConnectionError
        if len(played) == 6:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)
        return str(number)

    with pytest.raises(KeyboardInterrupt):
        evaluate(Echo, ScriptedPolicy(script), tmp_path / "run", options=PROMPTS, concurrency=1)
    assert len(played) < 10
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    summary = evaluate(Echo, ScriptedPolicy(script), moved, options=PROMPTS, concurrency=1)
    assert [played.count(number) for number in range(5)] == [1, 2, 1, 1, 1]
    assert (summary.episodes, summary.errors, summary.success_rate) == (10, 0, 0.1)


def test_a_full_disk_is_explained_and_keeps_finished_episodes(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def small_disk(*arguments, **named):
        database = connect(*arguments, **named)
        database.execute("PRAGMA max_page_count = 20")
        return database

    policy = ScriptedPolicy([call(text="x", times=10_000), "7"])
    with monkeypatch.context() as patch, pytest.raises(OutriderError, match=r"disk is full.*same command"):
        patch.setattr(sqlite3, "connect", small_disk)
        evaluate(Echo, policy, tmp_path, options=PROMPTS)
    assert 0 < len(list(read_episodes(tmp_path))) < 10
    assert evaluate(Echo, policy, tmp_path, options=PROMPTS).episodes == 10


def test_episodes_and_paid_calls_share_commits(tmp_path, monkeypatch):
    add, phases = Run.add, []
    monkeypatch.setattr(Run, "add", lambda run, phase, *rest: (phases.append(phase), add(run, phase, *rest)))
    monkeypatch.setattr(store, "PAUSE_SECONDS", 1000)
    with chat_server(lambda body: completion("7")) as server:
        summary = evaluate(Chatty, Endpoint("m", server.url), tmp_path, options=PROMPTS, samples=5)
    assert (summary.episodes, Run(tmp_path).metrics("spent")[0]["tokens"]) == (50, 100 * 100)
    assert phases.count("eval") == 2
    assert phases.count("spent") < 10


def test_a_kill_keeps_finished_episodes_and_counts_no_fewer_tokens_than_were_spent(tmp_path):
    script = (
        "import sys, outrider; from support.playing import Echo;"
        "model = outrider.Endpoint('m', sys.argv[1], token_budget=25_000);"
        f"outrider.evaluate(Echo, model, sys.argv[2], options={PROMPTS}, concurrency=1)"
    )

    def respond(body):
        if len(server.bodies) == 8:
            # No later episode ends, so nothing but the passing of time commits these.
            for _ in range(1000):
                if len(Run(tmp_path).scored("eval")) < 7:
                    time.sleep(0.02)
            process.kill()
            process.wait()
        return completion("7")

    with chat_server(respond) as server:
        command = [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}; {script}"]
        process = subprocess.Popen([*command, server.url, tmp_path])
        assert process.wait() == -signal.SIGKILL
        counted = Run(tmp_path).metrics("spent")[0]["tokens"]
        assert 700 <= counted <= 700 + 250
        assert evaluate(Echo, Endpoint("m", server.url), tmp_path, options=PROMPTS).episodes == 10
    assert (len(server.bodies), Run(tmp_path).metrics("spent")[0]["tokens"]) == (8 + 3, counted + 300)


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    storage.write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(storage.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        storage.write_atomically(tmp_path / "file", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_resuming_across_a_mismatch_names_the_cause(tmp_path):
    evaluate(Echo, answering(5), tmp_path, options=PROMPTS)
    with pytest.raises(OutriderError, match="different test tasks"):
        evaluate(Echo, answering(5), tmp_path, options=PROMPTS, limit=3)
    with pytest.raises(OutriderError, match=r"limits\.max_turns: None, then 2"):
        evaluate(Echo, answering(5), tmp_path, options=PROMPTS, limits={"max_turns": 2})


def test_a_rerun_never_reports_the_results_of_another_file_or_script(tmp_path):
    class Reading(Echo):
        data: Path | None = None

    for name, text in ("a", "one"), ("moved", "one"), ("b", "two"):
        (tmp_path / name).write_text(text)

    def run(name, answer="7"):
        return evaluate(
            Reading, ScriptedPolicy([answer]), tmp_path / "run", options={"data": tmp_path / name}
        )

    assert run("a") == run("moved")
    with pytest.raises(OutriderError, match="different option data"):
        run("b")
    with pytest.raises(OutriderError, match="different model"):
        run("a", answer="8")


def test_a_run_that_scored_nothing_may_start_over(tmp_path):
    with pytest.raises(OutriderError, match="every episode failed"):
        evaluate(Echo, ScriptedPolicy([]), tmp_path, options=PROMPTS)
    summary = evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, options=PROMPTS, limit=2)
    assert (summary.episodes, summary.errors) == (2, 0)


def test_a_judge_may_be_renamed_until_it_has_given_a_verdict(tmp_path):
    class Judged(Echo):
        async def score(self, episode):
            return Reward(value=1, success=self.task.id == "0" or await self.judge.holds("Fine?", text="7"))

    def run(name):
        return evaluate(Judged, answering(5), tmp_path, options=PROMPTS, judge=Endpoint(name, server.url))

    with chat_server(lambda body: completion("yes") if body["model"] == "right" else (404, {}, {})) as server:
        assert (run("rihgt").errors, run("right").errors) == (9, 0)
        with pytest.raises(OutriderError, match="judge"):
            run("another")


def test_resuming_under_other_versions_warns_and_keeps_both(tmp_path, caplog):
    evaluate(Echo, answering(5), tmp_path, options=PROMPTS)
    RUN.write(tmp_path, RUN.read(tmp_path) | {"packages": {"torch": "1.0"}})
    evaluate(Echo, answering(5), tmp_path, options=PROMPTS)
    assert "torch: '1.0', then" in caplog.text
    assert RUN.read(tmp_path)["packages"] == {"torch": "1.0"} != RUN.read(tmp_path)["later_packages"]


def test_a_second_writer_is_refused(tmp_path):
    with RUN.lock(tmp_path), pytest.raises(OutriderError, match="another process is writing"):
        evaluate(Echo, answering(5), tmp_path, options=PROMPTS)


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(OutriderError, match="not an outrider run"):
        evaluate(Echo, answering(5), tmp_path, options=PROMPTS)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_run_in_a_later_format_is_refused(tmp_path):
    evaluate(Echo, answering(5), tmp_path, options=PROMPTS)
    manifest = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(OutriderError, match="format 99"):
        read_episodes(tmp_path)


def test_compare_pairs_runs_names_other_differences_and_requires_the_same_tasks(tmp_path):
    evaluate(Echo, answering(2), tmp_path / "a", options=PROMPTS)
    evaluate(Echo, answering(8), tmp_path / "b", options=PROMPTS, seed=3)
    evaluate(Echo, answering(8), tmp_path / "fewer", options=PROMPTS, limit=9)
    result = compare(tmp_path / "a", tmp_path / "b")
    assert (result.difference, result.other_differences) == (0.6, ["different model", "seed: 0, then 3"])
    assert 0 < result.interval[0] < 0.6 < result.interval[1]
    with pytest.raises(OutriderError, match="different tasks"):
        compare(tmp_path / "a", tmp_path / "fewer")
