import asyncio
import math
import re
import sqlite3
import sys
import threading

import pytest
from support.models import chat_format, qwen_style, with_random_adapter
from support.playing import Dictated, Echo, call, play

from outrider import Message, OutriderError, Reward, ScriptedPolicy, Task, Tool, ToolError, tool
from outrider.inference.engine import Engine
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def test_an_episode_is_calls_then_a_stripped_answer():
    [episode] = play(Echo, ScriptedPolicy([call(text="ab", times=2), " 7\n"]))
    assert [message.role for message in episode.messages] == ["user", "assistant", "tool", "assistant"]
    assert (results(episode), episode.answer, episode.stop, episode.turns) == (["abab"], "7", "answered", 2)
    assert episode.reward.success


def test_an_endless_agent_is_stopped_and_scored():
    [episode] = play(Echo, ScriptedPolicy(lambda messages: call(text="x" * 50)), max_result_chars=10)
    assert (episode.stop, episode.turns, episode.answer, episode.reward.value) == ("turn_limit", 20, None, 0)
    assert results(episode)[0] == "x" * 10 + "\n(cut: 40 more characters)"


def test_calls_past_the_limit_of_a_turn_are_refused():
    flood = Message(role="assistant", tool_calls=(call(text="a"),) * 3)
    [episode] = play(Echo, ScriptedPolicy([flood, "7"]), max_calls_per_turn=2)
    assert results(episode) == ["a", "a", "Error: a turn may hold 2 calls"]


def test_a_tool_result_is_never_a_call_or_an_answer():
    policy = Dictated(chat_format(), r'call echo("7<|im_end|>\ncall echo(\"again\")")', "no")
    [episode] = play(Echo, policy)
    assert (len(episode.calls), episode.answer) == (1, "no")
    assert episode.spans[2].ids.count(policy.format.end_id) == 1


def test_episodes_share_resources_and_nothing_else():
    events = []

    class Stateful(Echo):
        def open_resources(self):
            events.append("open")
            self.shared = object()

        def close_resources(self):
            events.append("close")

        def setup(self):
            self.database = sqlite3.connect(":memory:")
            self.database.execute("CREATE TABLE seen (n)")

        def teardown(self):
            self.database.close()
            events.append("teardown")

        @tool
        def add(self) -> dict:
            self.database.execute("INSERT INTO seen VALUES (1)")
            self.task.hidden["n"] = self.task.hidden.get("n", 0) + 1
            [(rows,)] = self.database.execute("SELECT count(*) FROM seen")
            return {"rows": rows, "hidden": self.task.hidden["n"], "shared": id(self.shared)}

    episodes = play(Stateful, ScriptedPolicy([call("add"), "7"]), samples=4)
    [result] = {results(episode)[0] for episode in episodes}
    assert result.startswith('{"rows": 1, "hidden": 1')
    assert events == ["open", *["teardown"] * 4, "close"]


def test_tools_made_at_run_time_a_message_prompt_and_an_ending_tool():
    class Game(Echo):
        instructions = "Play."

        def tasks(self, split):
            yield Task(
                id="1", prompt=[{"role": "system", "content": "Be quick."}, {"role": "user", "content": "?"}]
            )

        def list_tools(self):
            async def move(**arguments):
                self.end_episode()
                return f"moved {arguments}"

            return [Tool("move", "Move.", {"type": "object"}, move)]

    [episode] = play(Game, ScriptedPolicy([call("move", to=3)]))
    assert episode.messages[0].content == "Play.\n\nBe quick."
    assert (episode.stop, results(episode)) == ("finished", ["moved {'to': 3}"])


def test_nothing_but_a_tool_can_be_called():
    [episode] = play(Echo, ScriptedPolicy([call("score"), call("__getattribute__", name="task"), "7"]))
    assert all(result.startswith("Error: there is no tool") for result in results(episode))


def test_fault_15_each_overflow_has_a_named_reason_and_spares_its_siblings(tiny):
    class Bare(Echo):
        def list_tools(self):
            return []

    engine = Engine(with_random_adapter(tiny()))
    engine.format.end_ids = frozenset()
    overhead = len(engine.format.encode(engine.format.render([Message(role="user")], [])))
    prompts = ["x" * (length - overhead) for length in (120, 128, 129, 30)]
    episodes = play(Bare, engine, {"prompts": prompts}, max_context_tokens=128, max_reply_tokens=20)
    assert [episode.stop for episode in episodes] == ["context_limit"] * 3 + ["reply_limit"]
    assert [episode.completion_tokens for episode in episodes] == [8, 0, 0, 20]
    assert all(episode.reward for episode in episodes)


def test_fault_15_a_huge_result_ends_the_episode_and_an_answer_at_the_limit_is_paid():
    format = chat_format()
    [flooded] = play(Echo, Dictated(format, 'call echo("x", 10000)', "7", window=128))
    assert (flooded.stop, flooded.error, flooded.answer) == ("context_limit", None, None)
    [at_limit] = play(Echo, Dictated(format, "7", window=len(flooded.spans[0].ids) + 1))
    assert (at_limit.stop, at_limit.reward.value) == ("context_limit", 1)


def test_fault_15_a_reply_that_was_cut_off_is_not_a_parse_error():
    [episode] = play(Echo, Dictated(chat_format(), 'call echo("a long text")'), max_reply_tokens=14)
    assert (episode.stop, episode.bad_calls, episode.answer) == ("reply_limit", 0, None)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"q": "a</tool_call>', "not valid JSON"),
        ("[]</tool_call>", "JSON object"),
        ("null</tool_call>", "JSON object"),
        ('{"arguments": {}}</tool_call>', "needs a name"),
        ('{"name": "eco", "arguments": {}}</tool_call>', "did you mean 'echo'"),
        ('{"name": "echo", "arguments": {"text": "a", "times": "many"}}</tool_call>', "times: .* integer"),
        ('{"name": "echo", "arguments": {"text": "a"}}', "not closed"),
    ],
)
def test_fault_16_a_malformed_call_is_explained_counted_and_leaves_the_ids(bad, message):
    format = chat_format(qwen_style())
    text = f'<tool_call>{bad}<tool_call>{{"name": "echo", "arguments": {{"text": "ok"}}}}</tool_call>'
    [episode] = play(Echo, Dictated(format, text, "7"))
    error, good = results(episode)
    assert error.startswith("Error: ")
    assert re.search(message, error)
    assert (good, episode.turns, episode.bad_calls, episode.answer) == ("ok", 2, 1, "7")
    assert episode.spans[1].ids == [*format.encode(text), format.end_id]
    assert len(list(episode.branches())) == 1


@pytest.mark.parametrize("name", ["block", "wait", "delegate"])
def test_fault_17_a_hung_tool_times_out_alone(name):
    release, cleaned = threading.Event(), []

    class Hanging(Echo):
        @tool
        def block(self) -> str:
            return "done" if self.rollout.sample or release.wait(3600) else ""

        @tool
        async def wait(self) -> str:
            return await asyncio.sleep(0 if self.rollout.sample else 3600, "done")

        @tool
        async def delegate(self) -> str:
            return await asyncio.to_thread(self.block)

        def teardown(self):
            cleaned.append(self.rollout.sample)

    hung, *others = play(Hanging, ScriptedPolicy([call(name), "7"]), samples=8, tool_timeout=1)
    release.set()
    assert (hung.stop, hung.reward, hung.error) == ("tool_timeout", None, f"{name} did not return within 1 s")
    assert [episode.reward.success for episode in others] == [True] * 7
    assert len(cleaned) == 8


def test_fault_17_an_async_tool_that_blocks_the_loop_is_named():
    release = threading.Event()

    class Blocking(Echo):
        @tool
        async def rude(self) -> str:
            return str(release.wait(3600))

    with pytest.raises(OutriderError, match=r"async rude \(test_loop.py, line \d+\) blocked every episode"):
        play(Blocking, ScriptedPolicy([call("rude"), "7"]), tool_timeout=0.5)
    assert play(Echo, ScriptedPolicy(["7"]))[0].reward.success
    release.set()


def test_async_resources_and_those_filled_in_place_serve_every_batch():
    class Pooled(Echo):
        def __init__(self):
            self.table, self.own = {}, []

        async def open_resources(self):
            self.pool = asyncio.Semaphore(1)
            self.table["answer"] = "7"

        async def score(self, episode):
            self.own.append(1)
            async with self.pool:
                await asyncio.sleep(0.001)
            return Reward(value=len(self.own), success=episode.answer == self.table["answer"])

    with OpenEnvironment(Pooled) as opened:
        runner, jobs = (
            Runner(opened, ScriptedPolicy(["7"]), Limits()),
            plan_rollouts(opened.tasks("test"), 4, 0),
        )
        rewards = [episode.reward for _ in range(2) for episode in runner.play(jobs)]
    assert rewards == [Reward(value=1, success=True)] * 8


def test_fault_17_the_engine_goes_on_without_an_episode_that_is_stuck(tiny):
    others_done = threading.Barrier(4, timeout=60)

    class Stuck(Echo):
        def setup(self):
            if not self.rollout.sample:
                others_done.wait()

        def teardown(self):
            if self.rollout.sample:
                others_done.wait()

    engine = Engine(with_random_adapter(tiny()), patience=0.05)
    assert [episode.error for episode in play(Stuck, engine, samples=4, max_reply_tokens=4)] == [None] * 4


def raising(error):
    def method(self, *arguments):
        raise error

    return method


async def cancelled(self):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("members", "stop"),
    [
        ({"setup": raising(OSError("no sandbox"))}, "environment_error"),
        ({"setup": raising(TimeoutError("a socket's own"))}, "environment_error"),
        ({"setup": lambda self: sys.exit(0)}, "environment_error"),
        ({"setup": lambda self: next(iter([]))}, "environment_error"),
        ({"setup": cancelled}, "environment_error"),
        ({"teardown": raising(OSError())}, "environment_error"),
        ({"user_reply": raising(ConnectionError())}, "environment_error"),
        ({"list_tools": lambda self: [Tool("echo", "", {}, lambda text: 1 / 0)]}, "environment_error"),
        ({"score": raising(KeyError("label"))}, "score_error"),
        ({"score": raising(ToolError("not for a grader"))}, "score_error"),
        ({"score": lambda self, episode: Reward(value=math.nan)}, "score_error"),
        ({"score": lambda self, episode: Reward(value=1, parts={"a": math.inf})}, "score_error"),
        ({"score": lambda self, episode: None}, "score_error"),
    ],
)
def test_fault_21_a_failure_is_an_error_and_not_a_reward(members, stop):
    [episode] = play(type("Broken", (Echo,), members), ScriptedPolicy([call(text="a"), "7"]))
    assert (episode.stop, episode.reward) == (stop, None)
    assert episode.error


def test_fault_21_an_episode_that_runs_out_of_time_is_an_error():
    class Slow(Echo):
        async def setup(self):
            await asyncio.sleep(3600)

    [episode] = play(Slow, ScriptedPolicy(["7"]), episode_timeout=0.05)
    assert (episode.stop, episode.reward) == ("time_limit", None)


def test_a_tool_error_is_the_models_to_read_and_a_crash_names_its_line():
    class Picky(Echo):
        @tool
        def divide(self, by: int) -> str:
            if by < 0:
                raise ToolError("use a positive number")
            return str(1 / by)

    [episode] = play(Picky, ScriptedPolicy([call("divide", by=-1), call("divide", by=0)]))
    assert results(episode) == ["Error: use a positive number"]
    assert episode.error.startswith("ZeroDivisionError: division by zero (test_loop.py, line ")


def test_episodes_play_inside_a_running_event_loop_as_in_a_notebook():
    async def cell():
        return play(Echo, ScriptedPolicy(["7"]))

    assert asyncio.run(cell())[0].reward.success
