import json
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from hypothesis import given, settings
from hypothesis import strategies as st
from support.asgi import served
from support.playing import Chatty, call, play

from outrider import Environment, Message, Reward, ScriptedPolicy, Task, tool
from outrider.envs.gym import Gym, response
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.service import gym
from outrider.service.catalog import Catalog
from outrider.service.gym import gym_router
from outrider.service.schema import RequestError

torn_down = []


class Safe(Environment):
    instructions = "Open it."
    max_turns = 3

    def tasks(self, split):
        return [Task(id=f"{split}{n}", prompt="?", hidden={"code": f"hush{n}"}) for n in range(3)]

    async def setup(self):
        self.task = self.task.model_copy(update={"prompt": f"Safe {self.rollout.seed}."})

    async def teardown(self):
        torn_down.append(self.task.id)

    @tool
    async def verify(self, drill: bool = False) -> str:
        """Read the code."""
        if drill:
            raise KeyError(self.task.hidden["code"])
        return f"{self.task.hidden['code']} in {self.task.prompt}"

    async def score(self, episode):
        right = episode.answer == self.task.hidden["code"]
        return Reward(value=right + 0.0, success=right, parts={"calls": len(episode.calls)})


@contextmanager
def serving(*others, **limits):
    app = FastAPI()
    app.add_exception_handler(RequestError, lambda _, e: JSONResponse(str(e), e.status, e.headers))
    with ExitStack() as stack:
        opened = {cls.__name__: stack.enter_context(OpenEnvironment(cls)) for cls in (Safe, Chatty, *others)}
        app.include_router(gym_router(Catalog(opened), Limits(**limits)))
        yield stack.enter_context(httpx.Client(base_url=stack.enter_context(served(app)), timeout=60))


@pytest.fixture(scope="module")
def server():
    with serving() as client:
        yield client


@pytest.fixture
def http(server):
    server.cookies.clear()
    return server


def first_row(http, name="Safe"):
    return http.get(f"/gym/{name}/rows?limit=1").json()


def seeded(http, name="Safe"):
    http.post("/seed_session", json=(row := first_row(http, name))).raise_for_status()
    return row


def verified(http, row, answer, *called):
    messages = []
    for name in called:
        messages += [Message(role="assistant", tool_calls=[call(name)]), Message(role="tool")]
    messages += [] if answer is None else [Message(role="assistant", content=answer)]
    return http.post("/verify", json=row | {"response": response(messages)}).raise_for_status().json()


def test_rows_hold_what_the_session_will_show_and_nothing_hidden(http):
    text = http.get("/gym/Safe/rows?split=dev").text
    rows = [json.loads(line) for line in text.splitlines()]
    assert [row["outrider"]["task_id"] for row in rows] == ["dev0", "dev1", "dev2"] and "hush" not in text
    system, user = rows[1]["responses_create_params"]["input"]
    [listed] = rows[1]["responses_create_params"]["tools"]
    assert (system["content"], listed["name"], listed["strict"]) == ("Open it.", "verify_tool", False)
    http.post("/gym/Safe/seed_session", json=rows[1])
    assert http.post("/verify_tool", json={}).text == f"hush1 in {user['content']}"


def test_our_gym_environment_plays_our_gym_server(http, tmp_path):
    (tmp_path / "rows.jsonl").write_text(http.get("/gym/Safe/rows").text)
    options = {"server": str(http.base_url.join("/gym/Safe")), "dataset": tmp_path / "rows.jsonl"}
    episodes = play(Gym, ScriptedPolicy([call("verify_tool"), "hush1"]), options)
    assert [(e.reward.value, e.reward.parts) for e in episodes] == [(n, {"calls": 1}) for n in (0, 1, 0)]
    failed = play(Gym, ScriptedPolicy([call("verify_tool", drill=True), "hush1"]), options)
    assert [episode.reward for episode in failed] == [None] * 3


def test_both_sides_speak_the_gymnasium_form(tmp_path, http):
    (tmp_path / "rows.jsonl").write_text(json.dumps(first_row(http, "Chatty")))
    app = FastAPI()
    with OpenEnvironment(Chatty) as opened:
        for route in gym_router(Catalog({"Chatty": opened}), Limits()).routes:
            if route.path in ("/reset", "/step"):
                app.post(route.path)(route.endpoint)
        with served(app) as url:
            options = {"server": url, "dataset": tmp_path / "rows.jsonl"}
            [episode] = play(Gym, ScriptedPolicy([call(text="a", times=2), "6", "7"]), options)
    assert [message.content for message in episode.messages] == ["Go.", "", "aa", "6", "Again.", "7"]
    assert episode.reward.value == 1


def test_a_score_is_given_once_and_a_model_cannot_start_afresh(http):
    row = seeded(http)
    assert [verified(http, row, answer)["reward"] for answer in ("guess", "hush0")] == [0, 0]
    http.post("/seed_session", json=row)
    assert verified(http, row, "hush0", "verify", "seed_session?")["mask_sample"]
    http.post("/seed_session", json=row)
    assert verified(http, row, "hush0")["reward"] == 1


def test_the_models_mistakes_and_limits_are_scored(http):
    row = seeded(http)
    assert "no tool 'kick'" in http.post("/kick", json={}).text
    assert "one JSON object" in http.post("/verify_tool", content=b"[" * 9999).text
    assert "bad arguments" in http.post("/verify_tool", json={"drill": "?"}).text
    assert http.post("/verify_tool", json={}).text == "Error: the episode is over"
    assert verified(http, row, "hush0").items() >= {"reward": 0, "mask_sample": False}.items()
    seeded(http)
    http.post("/verify_tool", json={})
    assert verified(http, row, None, "verify_tool").items() >= {"reward": 0, "mask_sample": False}.items()


def test_lost_state_and_failures_are_masked(http, caplog):
    def failure(*arguments):
        verdict = verified(http, *arguments)
        assert verdict["mask_sample"]
        return verdict["failure_kind"]

    assert http.post("/verify_tool", json={}).status_code == 410
    assert failure(row := first_row(http), "hush0") == "session_lost"
    seeded(http)
    assert failure(first_row(http, "Chatty"), "7") == "session_lost"
    assert failure(row, "hush0", "verify_tool") == "session_lost"
    seeded(http)
    crash = http.post("/verify_tool", json={"drill": True})
    assert (crash.status_code, failure(row, "hush0")) == (424, "outrider:environment_error")
    assert "hush" not in crash.text + str([vars(record) for record in caplog.records])
    assert failure(seeded(http, "Chatty"), "7") == "outrider:needs_steps"


def test_sessions_are_bounded_and_cleaned_up_on_closing_expiry_and_shutdown(monkeypatch):
    monkeypatch.setattr(gym, "MAX_SESSIONS", 1)
    with serving() as http:
        row = first_row(http)
        torn_down.clear()
        typed = {"resources_session_id": "a", "task_data": {"outrider": row["outrider"]}}
        assert [http.post("/seed_session", json=typed).json() for _ in "12"] == [
            {"resources_session_id": "a"}
        ] * 2
        full = http.post("/seed_session", json=row)
        assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
        http.cookies.clear()
        assert [http.post("/close_session", json=typed).status_code for _ in "12"] == [200, 200]
        assert len(torn_down) == 1
        with monkeypatch.context() as brief:
            brief.setattr(gym, "IDLE_SECONDS", 0.01)
            http.post("/seed_session", json=row)
            while len(torn_down) < 2:
                time.sleep(0.01)
        assert verified(http, row, "hush0")["failure_kind"] == "session_expired"
        http.post("/seed_session", json=row).raise_for_status()
    assert len(torn_down) == 3


def test_masked_results_stay_out_of_the_mean(http):
    results = [{"reward": 1}, {"reward": 0.5}, {"reward": 0, "mask_sample": True}]
    metrics = http.post("/aggregate_metrics", json={"verify_responses": results}).json()["agent_metrics"]
    assert metrics == {"mean/reward": 0.75, "scored": 2, "masked": 1}


words = st.sampled_from(["function_call", "message", "assistant", "echo", "{}", "\ud800", "\0"])
values = st.recursive(
    words | st.floats() | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=3
)
items = st.dictionaries(st.sampled_from(["type", "role", "content", "name", "arguments", "call_id"]), values)


@settings(max_examples=30)
@given(
    st.sampled_from(["verify", "step", "echo", "seed_session", "aggregate_metrics"]),
    st.lists(items, max_size=3),
)
def test_no_body_causes_a_server_error(server, route, output):
    body = seeded(server, "Chatty") | {"response": {"output": output}, "verify_responses": output}
    assert server.post(f"/{route}", content=json.dumps(body)).status_code in (200, 422)


def test_an_agent_that_keeps_its_own_history_gets_each_result_whole():
    class Forgetful(Chatty):
        def describe_state(self):
            return "The state."

    with serving(Forgetful, context="drop", max_context_tokens=64) as http:
        row = http.get("/gym/Forgetful/rows").json()
        http.post("/seed_session", json=row).raise_for_status()
        for text in "ab" * 200, "cd" * 200, "ef":
            assert http.post("/echo", json={"text": text}).text == text
