"""Bad requests and bad starts. Every address here is the test's own, or is refused before any connection."""

import os
import socket
from http.client import HTTPConnection

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from support.chat_server import chat_server, completion
from support.command import refusal
from support.playing import Echo
from support.serving import free_port, serving

from outrider import OutriderError
from outrider.service import Client, ServiceError, guards
from outrider.service.control import _fits
from outrider.service.guards import MAX_BODY_BYTES

NOBODY = 65534
TOKEN = "a-token-that-is-long-enough"


class OwnTasksOnly(Echo):
    accepts_tasks = False


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with (
        chat_server(lambda body: completion("7")) as chat,
        serving(
            tmp_path_factory.mktemp("state"),
            Echo,
            OwnTasksOnly,
            chat=chat,
            settings={"max_queued": 10, "allowed_hosts": ["trainer.test"]},
        ) as service,
    ):
        service.chat = chat
        yield service


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"environment": "Ecko"}, 404, "did you mean 'Echo'"),
        ({"environment": "playing.py:Echo"}, 404, "not served"),
        ({"environment": "search"}, 404, "not served"),
        ({"options": {"prompts": []}}, 422, "options: Extra inputs"),
        ({"samples": 1025}, 422, "less than or equal to 1024"),
        ({"samples": 11}, 422, "a job may have 10 episodes"),
        ({"task_ids": ["9"]}, 422, "no train task '9'"),
        ({"task_ids": [], "tasks": []}, 422, "not both"),
        ({"environment": "OwnTasksOnly", "tasks": [{"id": "a", "prompt": "?"}]}, 422, "only its own tasks"),
        ({"sampling": {"top_p": 0.9}}, 422, "sampling.top_p"),
        ({"limits": {"tool_timeout": 1e6}}, 422, "tool_timeout of at most 120"),
        ({"id": "../up"}, 422, "body.id"),
        ({"demonstrate": True}, 422, "no demonstration"),
        ({"stop_after_groups": 1}, 422, "samples of 2 or more"),
        ({"carry_from": "nothing"}, 404, "no job nothing"),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(service, body, status, cause):
    reply = service.http.post("/v1/jobs", json={"environment": "Echo"} | body)
    assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text


@pytest.mark.parametrize(
    "hidden", ["[" * 250 + "]" * 250, "[" * 100_000 + "]" * 100_000, '"\\ud800"', "{"], ids=range(4)
)
def test_json_that_cannot_be_stored_is_refused(service, hidden):
    body = '{"environment": "Echo", "tasks": [{"id": "a", "prompt": "?", "hidden": {"x": ' + hidden + "}}]}"
    reply = service.http.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code in (400, 422)


def test_a_body_past_the_limit_is_refused_whether_or_not_it_declares_its_size(service):
    with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as connection:
        head = f"POST /v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunks = (b" " * (1 << 20) for _ in range(1 + (MAX_BODY_BYTES >> 20)))
    assert service.http.post("/v1/jobs", content=chunks).status_code == 413


def test_a_full_queue_says_when_to_come_back(service):
    service.client.pause()
    job = service.client.submit("Echo", samples=10)
    reply = service.http.post("/v1/jobs", json={"environment": "Echo"})
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "5")
    assert [backend.state for backend in service.client.backends()] == ["paused"]
    service.client.resume()
    assert len(list(service.client.episodes(job))) == 10


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "Trainer.test"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "other.test@localhost"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(service, headers, status):
    assert service.http.get("/v1/policy", headers=headers).status_code == status


def test_no_back_end_can_be_added_unless_allowed_at_start(service):
    for body in {"kind": "chat", "url": service.chat.url}, {"kind": "embedded"}:
        assert service.http.post("/v1/backends", json=body).status_code == 403


@pytest.mark.parametrize(
    ("pattern", "host", "port", "fits"),
    [
        ("gpu*", "gpu7", 80, True),
        ("gpu*", "gpu.other.test", 80, False),
        ("*.nodes.test:80*", "a.nodes.test", 8000, True),
        ("*.nodes.test:80*", "a.nodes.test", 22, False),
        ("192.0.*.*", "192.0.2.1", 1, True),
        ("192.0.*.*", "192.0.other.test", 1, False),
        ("[::1]:80", "::1", 80, True),
        ("[::1]", "1", 80, False),
    ],
)
def test_host_patterns(pattern, host, port, fits):
    assert _fits(host, port, pattern) is fits


def test_a_token_guards_all_but_health_and_an_agents_own_recording(tmp_path):
    with (
        chat_server(lambda body: completion("7")) as chat,
        serving(tmp_path, Echo, chat=chat, settings={"token": TOKEN}) as service,
    ):
        for path in "/v1/policy", "/metrics", "/openapi.json":
            assert service.http.get(path).status_code == 401
        with Client(service.url, "wrong") as client, pytest.raises(ServiceError, match="token"):
            client.policy()
        recording = service.client.record()
        request = {"messages": [{"role": "user", "content": "?"}]}
        assert service.http.post(f"{recording.base_url}/chat/completions", json=request).status_code == 200
        assert service.http.post(f"{recording.base_url}/reward", json={"reward": 9}).status_code == 401
        assert service.client.finish(recording, 1).answer == "7"


def test_bad_starts_get_one_line(service, tmp_path):
    assert "OUTRIDER_SERVICE_TOKEN" in refusal("serve", "search", "--host", "0.0.0.0", cwd=tmp_path)
    assert "another --port" in refusal("serve", "search", "--port", service.http.base_url.port, cwd=tmp_path)
    with (
        pytest.raises(OutriderError, match="did you mean 'prompts'"),
        serving(tmp_path, Echo, options={"prompt": ""}),
    ):
        pass
    with (
        Client(f"http://127.0.0.1:{free_port()}") as client,
        pytest.raises(ServiceError, match="can't reach"),
    ):
        client.policy()
    assert not list(tmp_path.iterdir())


def test_schemathesis_finds_no_server_error(tmp_path):
    with chat_server(lambda body: completion("7")) as chat, serving(tmp_path, Echo, chat=chat) as service:
        schema = schemathesis.openapi.from_url(f"{service.url}/openapi.json")
        recording, job = service.client.record(), service.client.submit("Echo")
        operations = [result.ok() for result in schema.get_all_operations()]
        assert len(operations) > 20
        for operation in operations:

            @settings(max_examples=5, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
            @given(operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
            def call(case):
                # Made-up names would all end at a 404.
                known = {"id": recording.id if "recordings" in case.path else job, "name": "Echo"}
                case.path_parameters = {
                    key: known.get(key, value) for key, value in case.path_parameters.items()
                }
                if isinstance(case.body, dict) and "environment" in case.body:
                    case.body["environment"] = "Echo"
                assert case.call().status_code < 500

            call()
            service.client.resume()


def anothers_socket(family=socket.AF_INET):
    os.seteuid(NOBODY)
    try:
        return socket.socket(family)
    finally:
        os.seteuid(0)


def status_for_another(service, method, path, **headers):
    connection = HTTPConnection("127.0.0.1", port := service.http.base_url.port)
    with anothers_socket() as connection.sock:
        connection.sock.connect(("127.0.0.1", port))
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_another_account_needs_a_token(tmp_path):
    with chat_server(lambda body: completion("7")) as chat:
        with serving(tmp_path, chat=chat) as service:
            recording = service.client.record()
            for request in ("GET", "/v1/jobs"), ("POST", "/v1/policy/publish"), ("POST", "/v1/policy/pause"):
                assert status_for_another(service, *request) == 403
            for path in "/healthz", f"/v1/recordings/{recording.id}/models":
                assert status_for_another(service, "GET", path) == 200
        with serving(tmp_path, chat=chat, settings={"token": "shared"}) as service:
            assert status_for_another(service, "GET", "/v1/jobs", Authorization="Bearer shared") == 200


def test_an_own_socket_is_known_with_or_without_linux_and_a_closed_one_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        scope = {"client": client.getsockname(), "server": listener.getsockname()}
        assert guards.is_same_account(scope)
        assert guards._is_held_by_own_process(*scope.values())
        client.close()
        assert not guards.is_same_account(scope)
