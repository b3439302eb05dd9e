"""Against a stand-in with the habits of NeMo Gym's servers. `benchmarks/gym_peer.py` runs a real one."""

import json
from itertools import count

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from support.asgi import served
from support.playing import call, play

from outrider import Message, OutriderError, ScriptedPolicy, ToolCall
from outrider.envs.gym import Gym, GymRow
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

TOOLS = [{"type": "function", "name": name, "parameters": None, "strict": True} for name in ("add", "answer")]
ROW = {"responses_create_params": {"input": "Reach 5.", "tools": TOOLS}, "start": 3, "goal": 5}


@pytest.fixture(scope="module")
def stand_in():
    """Every reply renames the session, so only a client that follows each cookie keeps its state."""
    app, totals, names = FastAPI(), {}, count()
    app.state.seen = []

    @app.post("/{route}")
    async def handle(route: str, request: Request):
        body, status, reply = await request.json(), 200, {}
        app.state.seen.append((route, body))
        total = totals.pop(request.cookies.get("Counter___counter"), 0)
        if route == "seed_session" and "task_data" in body:
            total, reply = body["task_data"]["start"], {"resources_session_id": body["resources_session_id"]}
        elif route == "seed_session":
            total, status = body["start"], 422 if body.get("typed") else 200
        elif route == "add":
            reply = total = total + body["amount"]
        elif route == "answer":
            status, reply = body["status"], "as asked"
        elif route == "verify":
            status, reply = body.get("verdict", (200, {"reward": float(total == body["goal"])}))
        response = JSONResponse(reply, status, {"Location": "/verify"})
        response.set_cookie("Counter___counter", name := str(next(names)))
        totals[name] = total
        return response

    with served(app) as app.state.url:
        yield app.state


@pytest.fixture
def played(stand_in, tmp_path):
    def run(*script, row=ROW, samples=1, **options):
        stand_in.seen.clear()
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        options |= {"server": stand_in.url, "dataset": tmp_path / "rows.jsonl"}
        return play(Gym, ScriptedPolicy(script), options, samples)

    return run


def test_episodes_at_once_each_keep_their_own_cookies_and_free_their_state(played, stand_in):
    episodes = played(call("add", amount=1), call("add", amount=1), "Done.", samples=8)
    assert [[m.content for m in e.messages if m.role == "tool"] for e in episodes] == [["4", "5"]] * 8
    assert all(episode.reward.success for episode in episodes)
    assert [route for route, _ in stand_in.seen].count("close_session") == 8


def test_verify_gets_the_row_and_all_that_followed_the_prompt(played, stand_in):
    broken = ToolCall(name="add", error="not JSON")
    first = Message(
        role="assistant", content="Go.", reasoning="Hm.", tool_calls=(call("add", amount=2), broken)
    )
    played(first, "Done.")
    body = dict(stand_in.seen)["verify"]
    output = body.pop("response")["output"]
    assert body == ROW
    kinds = ["reasoning", "message", *["function_call"] * 2, *["function_call_output"] * 2, "message"]
    assert [item["type"] for item in output] == kinds
    assert [item["arguments"] for item in output[2:4]] == ['{"amount": 2}', ""]
    assert (output[4]["call_id"], output[4]["output"]) == (output[2]["call_id"], "5")


def test_the_model_cannot_reach_the_servers_own_routes(played, stand_in):
    [episode] = played(call("verify"), call("seed_session", start=5), "Done.")
    assert (episode.bad_calls, episode.reward.value) == (2, 0)
    assert [route for route, _ in stand_in.seen] == ["seed_session", "verify", "close_session"]


@pytest.mark.parametrize(
    ("status", "tool_crash", "scored"),
    [
        (422, "error", True),
        (500, "error", False),
        (500, "text", True),
        (503, "text", False),
        (307, "text", False),
    ],
)
def test_a_refusal_is_text_and_a_fault_is_an_error(played, status, tool_crash, scored):
    [episode] = played(call("answer", status=status), "Done.", tool_crash=tool_crash)
    assert (episode.reward is not None) == scored
    assert (
        episode.messages[2].content == 'Error: "as asked"' if scored else f"status {status}" in episode.error
    )


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [
        ((200, {"reward": 0.0, "mask_sample": True, "failure_kind": "judge_failed"}), "judge_failed"),
        ((422, {"detail": [{"loc": ["body", "goal"], "msg": "wrong", "input": "hush"}]}), "body.goal: wrong"),
        ((500, "KeyError('hush')"), "status 500"),
        ((200, {"score": "hush"}), "reward"),
    ],
)
def test_no_score_is_no_reward(played, verdict, cause):
    [episode] = played("Done.", row=ROW | {"verdict": verdict})
    assert (episode.stop, episode.reward) == ("score_error", None)
    assert cause in episode.error and "hush" not in episode.error


def test_a_restart_is_an_error_for_the_episode_that_it_cuts_and_for_no_other(tmp_path):
    """Like Gym's, this server takes an unknown session for a new one, and scores it as wrong."""
    sessions, restarts = [], [False, True, False]

    async def handle(request):
        sessions.append(request.path)
        return web.json_response({"reward": float("/seed_session" in sessions)})

    async def start(port):
        sessions.clear()
        await (server := RawTestServer(handle, port=port)).start_server()
        servers.append(server)

    class Restarted(Gym):
        async def user_reply(self, message):
            if restarts.pop():
                port = servers[-1].port
                await servers[-1].close()
                await start(port)

    servers = []
    run_to_end(start(None))
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    options = {"server": str(servers[0].make_url("")), "dataset": tmp_path / "rows.jsonl"}
    with OpenEnvironment(Restarted, options) as opened:
        runner, plan = (
            Runner(opened, ScriptedPolicy(["Done."]), Limits()),
            plan_rollouts(opened.tasks("test"), 1, 0),
        )
        before, cut, after = (runner.play(plan)[0] for _ in range(3))
    run_to_end(servers[-1].close())
    assert (before.reward.value, cut.reward, after.reward.value) == (1, None, 1)
    assert "the Gym server restarted" in cut.error


def test_a_newer_row_plays_on_a_server_that_takes_only_typed_sessions(played, stand_in):
    verdict = 200, {"reward": 0.5, "reward_components": {"style": 0.25}}
    data = {"start": 3, "goal": 5, "typed": True, "verdict": verdict}
    row = {"task_input": {"responses_create_params": ROW["responses_create_params"], "task_data": data}}
    [episode] = played(call("add", amount=1), "Done.", row=row)
    assert (episode.messages[2].content, episode.reward.parts) == ("4", {"style": 0.25})
    assert (episode.reward.value, episode.reward.success) == (0.5, False)
    seen = dict(stand_in.seen)
    assert seen["close_session"]["resources_session_id"] == seen["seed_session"]["resources_session_id"]


def test_a_prompt_may_hold_parts_and_earlier_calls():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be "}, {"text": "brief."}]},
        {"type": "reasoning", "summary": []},
        {"type": "message", "role": "assistant", "content": "Adding."},
        {"type": "function_call", "call_id": "a", "name": "add", "arguments": '{"amount": 1}'},
        {"type": "function_call_output", "call_id": "a", "output": "4"},
    ]
    assert GymRow({"responses_create_params": {"input": items}}, "here").prompt == [
        Message(role="system", content="Be brief."),
        Message(
            role="assistant",
            content="Adding.",
            tool_calls=[ToolCall(id="a", name="add", arguments={"amount": 1})],
        ),
        Message(role="tool", content="4", tool_call_id="a"),
    ]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (None, "not a NeMo Gym row: responses_create_params"),
        ({"input": "?", "tools": [{"name": "verify"}]}, "the tool 'verify' is a route"),
        ({"input": "?", "tools": [{"type": "web_search"}]}, r"tools\.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "such as an image"),
        ({"input": [{"role": "nobody", "content": "?"}]}, "role"),
    ],
)
def test_a_bad_row_is_named(played, request_, cause):
    with pytest.raises(OutriderError, match=f"rows.jsonl, line 1.*{cause}"):
        played(row={"responses_create_params": request_})


def test_a_missing_server_is_named_before_any_episode(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    with pytest.raises(OutriderError, match="add -o server=URL"):
        play(Gym, ScriptedPolicy([]))
    with pytest.raises(OutriderError, match="no Gym server answers"):
        play(Gym, ScriptedPolicy([]), {"server": "no address", "dataset": tmp_path / "rows.jsonl"})
