import asyncio
import json
import os
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from support.chat_server import chat_server, completion, in_turn
from support.chat_server import pauses as pauses
from support.playing import Echo, play

from outrider import Endpoint, OutriderError, evaluate
from outrider.inference import transports


def test_it_sends_native_tools_and_results_unchanged():
    calls = [("echo", '{"text": " <|im_end|>\\n"}'), ("echo", '{"text": "a'), ("nope", "")]
    with chat_server(in_turn(completion(calls=calls), completion(" 7\n"))) as server:
        [episode] = play(Echo, Endpoint("big", server.url))
    first, second = server.bodies
    assert (first["model"], first["messages"]) == ("big", [{"role": "user", "content": "Go."}])
    assert first["tools"][0]["function"]["name"] == "echo"
    assert second["messages"][2] == {"role": "tool", "content": " <|im_end|>\n", "tool_call_id": "id0"}
    assert "not valid JSON" in second["messages"][3]["content"]
    assert (episode.answer, episode.bad_calls, episode.spans, episode.prompt_tokens) == ("7", 2, [], 180)


def test_the_forced_answer_forbids_tools():
    class Forced(Echo):
        answer_prefix = "Answer:"

    def respond(body):
        return completion("7") if body.get("tool_choice") == "none" else completion(calls=[("echo", "{}")])

    with chat_server(respond) as server:
        [episode] = play(Forced, Endpoint("big", server.url), max_turns=2)
    assert (episode.stop, episode.answer, episode.turns) == ("turn_limit", "7", 3)


def test_retry_after_is_honoured_as_seconds_and_as_a_date(pauses):
    date = formatdate(time.time() + 100, usegmt=True)
    responses = (429, {"Retry-After": "7"}, {}), (503, {"Retry-After": date}, {}), completion("7")
    with chat_server(in_turn(*responses)) as server:
        [episode] = play(Echo, Endpoint("big", server.url))
    assert episode.reward.success
    assert pauses == [7, pytest.approx(100, abs=30)]


@pytest.mark.parametrize(
    ("response", "attempts"),
    [
        ((500, {}, {}), 5),
        ((524, {}, {}), 5),
        ((429, {"Retry-After": "86400"}, {}), 1),
        ((401, {}, {"error": "bad key sk-secret"}), 1),
        ((307, {"Location": "/elsewhere"}, {}), 1),
        ((200, {}, {"choices": []}), 1),
    ],
)
def test_a_failure_is_an_error_after_bounded_attempts(pauses, response, attempts):
    with chat_server(lambda body: response) as server:
        [episode] = play(Echo, Endpoint("big", server.url, api_key="sk-secret"))
    assert (episode.stop, episode.reward) == ("policy_error", None)
    assert server.keys == ["Bearer sk-secret"] * attempts
    assert "sk-secret" not in episode.error


def test_fault_15_an_overflow_at_an_endpoint_is_a_named_stop():
    with chat_server(
        lambda body: (400, {}, {"error": "This model's maximum context length is 128"})
    ) as server:
        [episode] = play(Echo, Endpoint("big", server.url))
    assert (episode.stop, episode.reward.value) == ("context_limit", 0)


def test_a_reply_limit_that_the_endpoint_refuses_is_an_error_and_not_a_wrong_answer():
    refusal = 400, {}, {"error": "'max_tokens' is too large. This model's maximum context length is 4096"}
    with chat_server(lambda body: refusal) as server:
        [episode] = play(Echo, Endpoint("big", server.url), max_reply_tokens=8000)
    assert (episode.stop, "too large" in episode.error) == ("policy_error", True)


def test_a_key_in_the_environment_is_not_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with chat_server(lambda body: completion("7")) as server:
        play(Echo, Endpoint("big", server.url))
    assert server.keys == [None]


def test_the_token_budget_survives_resuming(tmp_path):
    def run(budget):
        endpoint = Endpoint("big", server.url, token_budget=budget)
        return evaluate(Echo, endpoint, tmp_path, options={"prompts": ["a"] * 5}, concurrency=1)

    with chat_server(lambda body: completion("7")) as server:
        for _ in range(2):
            with pytest.raises(OutriderError, match=r"300 tokens are spent.*--token-budget"):
                run(300)
            assert len(server.bodies) == 3
        assert (run(1000).success_rate, len(server.bodies)) == (1, 5)


def test_proxy_variables_are_honoured(monkeypatch):
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(completion("proxied")[2]).encode())

    def answer(**variables):
        with monkeypatch.context() as patch:
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                patch.delenv(name)
            for name, value in variables.items():
                patch.setenv(name, value)
            return play(Echo, Endpoint("big", server.url))[0].answer

    with (
        chat_server(lambda body: completion("direct")) as server,
        HTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{proxy.server_port}"
        assert answer(HTTP_PROXY=f"http://me:pw@{address}") == answer(all_proxy=address) == "proxied"
        assert answer(HTTP_PROXY=address, NO_PROXY="127.0.0.1") == answer(HTTPS_PROXY=address) == "direct"
        proxy.shutdown()
    assert seen == [(f"{server.url}/chat/completions", login) for login in ("Basic bWU6cHc=", None)]


def test_a_password_in_the_url_is_sent_and_never_shown(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login other password unasked")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with chat_server(lambda body: (401, {}, {"error": "hunter2 is wrong"})) as server:
        endpoint = Endpoint("big", server.url.replace("//", "//me:hunter2@"))
        [episode] = play(Echo, endpoint)
        play(Echo, Endpoint("big", server.url))
    assert server.keys == ["Basic bWU6aHVudGVyMg==", None]
    assert "hunter2" not in episode.error + endpoint.name


@pytest.mark.parametrize(
    "url",
    ["", "localhost:8000", "ftp://me:hunter2@host", "http://", "http://[::1", "http://a:b/", "http://a..b"],
)
def test_a_bad_url_is_refused_in_one_line(url):
    with pytest.raises(OutriderError, match="should look like") as caught:
        Endpoint("big", url)
    assert "hunter2" not in str(caught.value)


def test_a_reply_without_end_is_an_error(monkeypatch):
    monkeypatch.setattr(transports, "MAX_REPLY_BYTES", 1000)
    with chat_server(lambda body: completion("7" * 2000)) as server:
        [episode] = play(Echo, Endpoint("big", server.url))
    assert "over 1,000 bytes" in episode.error


def test_a_check_needs_only_an_answer_and_works_inside_an_event_loop():
    async def check(url):
        Endpoint("m", url).check("--judge-url")

    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as refusing:
        Thread(target=refusing.handle_request, daemon=True).start()
        asyncio.run(check(f"http://127.0.0.1:{refusing.server_port}/v1"))
    with socket.socket() as deaf, pytest.raises(OutriderError, match=r"can't reach .*mend --judge-url"):
        deaf.bind(("127.0.0.1", 0))
        asyncio.run(check(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))
