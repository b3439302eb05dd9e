"""The real verifiers, in both of its APIs, beside its own runners."""

import json
import os
import subprocess

import pytest
from support.chat_server import chat_server, completion
from support.guests import PROGRAMS, play, venv, watched_sockets
from support.playing import call

from outrider import Message, OutriderError, Task
from outrider.envs.verifiers import Verifiers
from outrider.rollouts.loading import OpenEnvironment


def calls(*made):
    return Message(role="assistant", content="Wait.", tool_calls=made)


def replies(prefix):
    """What the model says after each message."""
    deposit = f"{prefix}deposit"
    return {
        "Say yes.": "yes",
        "Say no.": "I won't",
        "Say a number.": "4",
        "Guess.": "6",
        "Guess blind.": "6",
        "Guess on.": "1",
        "Not 1.": "1",
        "Not 6.": "7",
        "Add 2 and 3.": calls(call("subtract", a=2), call("add", a=2, b=3)),
        "5": "It is 5",
        "Save ten.": calls(call(deposit, amount=3), call(deposit, amount=4)),
        "Balance 7.": calls(call(deposit, amount=1)),
        "Balance 8.": "Saved.",
    }


def own_runner(venv_name, program, said, folder):
    """Return each task's reward and metrics, and the prompts that the runner sent."""

    def respond(body):
        reply = said[body["messages"][-1]["content"]]
        reply = Message(role="assistant", content=reply) if isinstance(reply, str) else reply
        made = [(each.name, json.dumps(each.arguments)) for each in reply.tool_calls]
        status, _, whole = completion(reply.content, made)
        whole |= {"id": "0", "created": 0, "model": "scripted", "object": "chat.completion"}
        [choice] = whole["choices"]
        choice["index"], whole["usage"]["total_tokens"] = 0, 100
        for index, each in enumerate(choice["message"]["tool_calls"] or ()):
            each |= {"index": index, "id": f"{len(body['messages'])}-{index}"}
        if not body.get("stream"):
            return status, {"Content-Type": "application/json"}, whole
        choice["delta"], whole["object"] = choice.pop("message"), "chat.completion.chunk"
        events = f"data: {json.dumps(whole)}\n\ndata: [DONE]\n\n"
        return status, {"Content-Type": "text/event-stream"}, events.encode()

    with chat_server(respond) as server:
        command = [venv(venv_name) / "bin/python", PROGRAMS / program, server.url]
        variables = os.environ | {"PYTHONPATH": str(PROGRAMS), "HOME": str(folder), "NO_PROXY": "127.0.0.1"}
        printed = subprocess.check_output(command, cwd=folder, env=variables, timeout=600)
    prompts = [[(each["role"], each["content"]) for each in body["messages"]] for body in server.bodies]
    return json.loads(printed.splitlines()[-1]), sorted(prompts)


def opening(venv_name, program, folder):
    options = {"venv": venv(venv_name), "path": PROGRAMS / program, "whole": True}
    with watched_sockets(folder) as sockets:
        opened = OpenEnvironment(Verifiers, options)
    with opened:
        opened.sockets = sockets
        yield opened


@pytest.fixture(scope="module")
def classic(tmp_path_factory):
    yield from opening("verifiers-0.3", "classic_kinds.py", tmp_path_factory.mktemp("classic"))


@pytest.fixture(scope="module")
def taskset(tmp_path_factory):
    yield from opening("verifiers", "taskset_kinds.py", tmp_path_factory.mktemp("taskset"))


def one(opened, prompt, script, **limits):
    [task] = [each for each in opened.tasks("test") if prompt in ([m.content for m in each.prompt] or [None])]
    return play(opened, [task], script, **limits)[0]


@pytest.mark.parametrize(
    ("api", "venv_name", "program", "prefix", "values"),
    [
        ("classic", "verifiers-0.3", "classic_kinds.py", "", [1.125, 0.0625, 1, 0.5, 0, 0.5, 1, 0.8]),
        ("taskset", "verifiers", "taskset_reference.py", "bank_", [1, 1.8, 1]),
    ],
)
def test_prompts_and_rewards_are_those_of_its_own_runner(
    api, venv_name, program, prefix, values, request, tmp_path
):
    opened, said, prompts = request.getfixturevalue(api), replies(prefix), []

    def script(messages):
        prompts.append([(message.role, message.content) for message in messages])
        return said[messages[-1].content]

    episodes = play(opened, opened.tasks("test"), script)
    assert [episode.error for episode in episodes] == [None] * len(values)
    assert [episode.reward.value for episode in episodes] == pytest.approx(values)
    theirs, their_prompts = own_runner(venv_name, program, said, tmp_path)
    assert [[episode.reward.value, episode.reward.metrics] for episode in episodes] == theirs
    assert sorted(prompts) == their_prompts
    assert {host for _, host in opened.sockets()} <= {"127.0.0.1", "::1"}
    assert ("socket.bind", "127.0.0.1") in opened.sockets()


def test_an_episode_holds_every_message_and_call(classic):
    episode = one(classic, "Add 2 and 3.", lambda messages: replies("")[messages[-1].content])
    assert [message.role for message in episode.messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]
    assert (episode.answer, episode.stop, len(episode.calls), episode.bad_calls) == (
        "It is 5",
        "answered",
        2,
        1,
    )
    blind = one(classic, "Guess blind.", ["6", "7"])
    assert [message.content for message in blind.messages] == ["Guess blind.", "6", "Not 6.", "7"]


@pytest.mark.parametrize(
    ("api", "prompt", "reply", "cause"),
    [
        ("classic", "Say a number.", "four", "reward function whole_number: invalid literal"),
        ("classic", "Guess.", "break", "the game's server is down"),
        ("classic", "Guess.", "listen", "only on loopback"),
        ("taskset", "Say yes.", "break", "the grader is down"),
    ],
)
def test_a_failure_is_an_error(api, prompt, reply, cause, request):
    episode = one(request.getfixturevalue(api), prompt, [reply])
    assert episode.reward is None
    assert cause in episode.error


def test_a_rubric_that_counts_on_its_crashes_can_have_them_as_zero(classic, monkeypatch):
    monkeypatch.setitem(classic.given, "reward_crash", "zero")
    assert one(classic, "Say a number.", ["four"]).reward.value == 0


@pytest.mark.parametrize(("api", "prefix", "value"), [("classic", "", 0.3), ("taskset", "bank_", 0.3)])
def test_the_models_mistakes_and_our_limits_are_scored(api, prefix, value, request):
    opened = request.getfixturevalue(api)
    unreadable = call(f"{prefix}deposit").model_copy(update={"error": "not JSON"})
    cut = one(opened, "Save ten.", [call(f"{prefix}deposit", amount=3), unreadable], max_turns=2)
    assert (cut.stop, cut.bad_calls, cut.reward.value) == ("turn_limit", 1, pytest.approx(value))
    assert one(opened, "Say yes.", [""]).reward.success is False
    guessing = one(opened, "Guess." if api == "classic" else None, ["1", "2"], max_turns=2)
    assert (guessing.stop, guessing.reward.value) == ("turn_limit", 0)


def test_a_users_own_prompt_meets_the_tools(taskset):
    script = [call("bank_deposit", amount=2), "Done."]
    [episode] = play(taskset, [Task(id="asked", prompt="Pay in two.")], script)
    assert [message.content for message in episode.messages] == [
        "Obey.",
        "Pay in two.",
        "",
        "Balance 2.",
        "Done.",
    ]
    assert episode.reward is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "add -o env=ID"),
        ({"path": "missing.py"}, "there is no file or folder missing.py"),
        ({"env": "wordle", "venv": "."}, "has no bin/python"),
        ({"env": "wordle"}, "pip install verifiers`, and add -o venv="),
    ],
)
def test_a_wrong_start_names_its_cause(options, cause):
    with pytest.raises(OutriderError, match=cause):
        OpenEnvironment(Verifiers, options)


def test_a_shell_is_given_only_where_the_user_says():
    args = {"agent": {"harness": {"id": "bash"}}}
    with pytest.raises(OutriderError, match="runs the model's commands: say where"):
        OpenEnvironment(
            Verifiers, {"venv": venv("verifiers"), "path": PROGRAMS / "taskset_kinds.py", "args": args}
        )
