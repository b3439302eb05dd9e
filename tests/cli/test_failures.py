"""A failure is an error in the first line and the exit status, and no setting is dropped in silence."""

import json
import threading

import pytest
from support.chat_server import chat_server, completion
from support.playing import Echo, call, play
from typer.testing import CliRunner

from outrider import Endpoint, Message, OutriderError, Reward, ScriptedPolicy, Task, compare, evaluate, tool
from outrider.cli.main import app
from outrider.cli.results import report_failure
from outrider.runs.store import Run
from outrider.search.report import LearnReport, ReportRow
from outrider.training.state import TrainState

ENVIRONMENT = """
import asyncio
from support.playing import Echo
from outrider import tool

class Ten(Echo):
    prompts: list[str] = [str(number) for number in range(10)]

    @tool
    async def hang(self):
        await asyncio.sleep(3600)
"""


def run(*arguments):
    """Return the exit status, the lines of standard output, and the error."""
    result = CliRunner().invoke(app, [*map(str, arguments)])
    assert isinstance(result.exception, OutriderError | SystemExit | None), result.exception
    return result.exit_code, result.stdout.splitlines(), str(result.exception)


@pytest.fixture
def ten(tmp_path):
    (tmp_path / "ten.py").write_text(ENVIRONMENT)
    return f"{tmp_path}/ten.py:Ten"


def test_nine_failures_of_ten_lead_every_report_until_they_are_played_again(ten, tmp_path):
    def respond(body):
        is_served = is_up or body["messages"][0]["content"] == "0"
        return completion("7") if is_served else (404, {}, {"error": "gone"})

    with chat_server(respond) as server:
        command, is_up = ("eval", ten, "--model", "m", "--base-url", server.url, "--out"), False
        status, lines, _ = run(*command, tmp_path / "a")
        assert status == 3
        assert lines[0].startswith("Incomplete: 9 of 10 episodes failed, mostly with: ")
        assert lines[1].startswith("Success of the 1 scored: 100.0%")
        status, lines, _ = run(*command, tmp_path / "a", "--json")
        assert (status, json.loads("".join(lines))["errors"]) == (3, 9)
        status, lines, _ = run(*command, tmp_path / "study", "--max-turns", "1,2")
        assert (status, lines[0][:37]) == (3, "Incomplete: 18 of 20 episodes failed.")
        status, lines, _ = run("rescore", tmp_path / "a", "--env", ten, "--out", tmp_path / "again")
        assert (status, lines[0][:35]) == (3, "Incomplete: 9 of 10 episodes failed")

        is_up = True
        assert run(*command, tmp_path / "b")[0] == 0
        status, lines, _ = run("compare", tmp_path / "b", tmp_path / "a")
        assert status == 3
        assert lines[0].startswith(
            "Incomplete: 9 of the second run's episodes failed; 9 of 10 tasks are left"
        )
        assert compare(tmp_path / "b", tmp_path / "a").errors == (0, 9)

        asked = len(server.bodies)
        status, lines, _ = run(*command, tmp_path / "a")
        assert (status, lines[0][:15], len(server.bodies) - asked) == (0, "Success: 100.0%", 9)
    assert run("compare", tmp_path / "b", tmp_path / "a")[0] == 0
    assert run("rescore", tmp_path / "a", "--env", ten, "--out", tmp_path / "again")[0] == 0


def test_a_tool_that_always_hangs_fails_the_command(ten, tmp_path):
    with chat_server(lambda body: completion(calls=[("hang", "{}")])) as server:
        model = "--model", "m", "--base-url", server.url
        status, lines, error = run("eval", ten, *model, "--tool-timeout", 0.05, "--out", tmp_path / "run")
    assert (status, lines) == (1, [])
    assert error.endswith("every episode failed, mostly with: hang did not return within 0.05 s")


def test_an_endpoint_that_always_hangs_raises():
    release = threading.Event()
    with chat_server(lambda body: release.wait(120) and completion("7")) as server:
        with pytest.raises(OutriderError, match=r"every episode failed.*while waiting for the model"):
            evaluate(Echo, Endpoint("m", server.url), limits={"episode_timeout": 0.5})
        release.set()


def test_a_run_in_which_everything_hangs_stops_early(ten, tmp_path):
    with pytest.raises(OutriderError, match="the environment keeps failing"):
        evaluate(
            ten, ScriptedPolicy([call("hang")]), tmp_path / "run", samples=50, limits={"tool_timeout": 0.01}
        )
    assert Run(tmp_path / "run").count("eval")[0] < 200


def test_episodes_that_always_fail_do_not_keep_a_resumed_run_from_the_rest(tmp_path):
    policy = ScriptedPolicy(lambda messages: "7" if not 0 < int(messages[0].content) <= 70 else 1 / 0)
    terms = {"options": {"prompts": [*map(str, range(80))]}, "concurrency": 1}
    with pytest.raises(OutriderError, match="the model keeps failing"):
        evaluate(Echo, policy, tmp_path, **terms)
    summary = evaluate(Echo, policy, tmp_path, **terms)
    assert (summary.episodes, summary.errors) == (80, 70)


def test_learns_report_leads_with_its_failures():
    def report(errors, training_errors):
        row = ReportRow(name="Stock pipeline", questions=10, errors=errors, success_rate=1, interval=None)
        state = TrainState(episodes=100, errors=training_errors)
        rest = {"split": "test", "rl_gain": None, "verdict": "", "notes": [], "kept_evaluation": ""}
        return report_failure(LearnReport(rows=[row], training=state, **rest))

    assert report(0, 10) == ""
    assert report(9, 0).startswith("held-out episodes failed (9 of 10 for Stock pipeline).")
    assert report(0, 11).startswith("11 of the training's 100 episodes failed")


def test_a_forgotten_judge_is_named():
    class Judged(Echo):
        async def score(self, episode):
            return Reward(value=await self.judge.holds("Fine?", text=episode.answer))

    [episode] = play(Judged, ScriptedPolicy(["7"]))
    assert episode.stop == "score_error"
    assert episode.error.startswith("Judged asks a judge, and has none: give --judge MODEL and --judge-url")


def test_a_script_starts_at_its_first_action_whatever_the_prompt_holds():
    class FewShot(Echo):
        def tasks(self, split):
            yield Task(
                id="1", prompt=[Message(role=role, content="?") for role in ("user", "assistant", "user")]
            )

    [episode] = play(FewShot, ScriptedPolicy([call(text="a"), "7"]))
    assert (len(episode.calls), episode.answer, len(episode.replies)) == (1, "7", 2)


@pytest.mark.parametrize(
    "usage", [lambda size: 90, lambda size: min(size // 4, 300), lambda size: size // 4 + 700]
)
def test_old_results_are_dropped_at_an_endpoint_whatever_usage_it_reports(usage):
    class Pages(Echo):
        @tool
        def page(self):
            return "word " * 200

    def respond(body):
        *head, reply = completion(calls=[("page", "{}")])
        return *head, reply | {"usage": {"prompt_tokens": usage(len(json.dumps(body)))}}

    with chat_server(respond) as server:
        play(Pages, Endpoint("m", server.url), context="drop", max_context_tokens=2000)
    assert max(len(json.dumps(body)) for body in server.bodies) < 12_000
    assert {body["messages"][-1]["content"] for body in server.bodies[1:]} == {"word " * 200}


def test_a_summary_is_asked_for_again_if_reasoning_spent_its_limit():
    def respond(body):
        if body.get("tool_choice") != "none":
            return completion(calls=[("echo", '{"text": "word ", "times": 200}')])
        return completion("", finish="length") if "max_tokens" in body else completion("all is well")

    with chat_server(respond) as server:
        play(Echo, Endpoint("m", server.url), context="summary", max_context_tokens=2000)
    assert server.bodies[-1]["messages"][0]["content"] == "Go.\n\nNotes: all is well"


def test_settings_that_an_endpoint_can_not_follow_are_named(caplog):
    with chat_server(lambda body: completion("7")) as server:
        evaluate(Echo, Endpoint("m", server.url), limits={"max_context_tokens": 900, "context": "drop"})
        assert not caplog.messages
        evaluate(Echo, Endpoint("m", server.url), precision="4bit", limits={"max_context_tokens": 900})
    assert [message.split()[0] for message in caplog.messages] == ["max_context_tokens", "precision"]
