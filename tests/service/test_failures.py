"""What goes wrong shows in the job and on /healthz, and a refusal reaches its client."""

import json
import urllib.error
import urllib.request

import pytest
from support.chat_server import chat_server, completion
from support.playing import Echo
from support.serving import serving, until

from outrider import Endpoint, Reward
from outrider.service import ServiceError, client, scheduler
from outrider.service.guards import MAX_BODY_BYTES

JSON = {"Content-Type": "application/json"}
FEW = {"max_in_flight": 4}


class Judged(Echo):
    async def score(self, episode):
        return Reward(value=await self.judge.holds("It is seven.", answer=episode.answer))


class Broken(Echo):
    def setup(self):
        raise ConnectionError("the database is down")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(scheduler, "TRIAL_SECONDS", 0.05)
    monkeypatch.setattr(client, "_WAIT_SECONDS", 0.1)


@pytest.mark.parametrize("restart", [False, True])
def test_a_refused_key_holds_the_job_and_costs_it_no_episode(tmp_path, restart):
    replies = [(401, {}, {"error": {"message": "Incorrect API key"}})]
    with chat_server(lambda body: replies[-1]) as chat:
        with serving(tmp_path, Echo, chat=chat, settings=FEW) as service:
            job = service.client.submit("Echo", samples=40)
            with pytest.raises(ServiceError, match="401"):
                list(service.client.episodes(job))
            status, health = service.client.status(job), service.http.get("/healthz")
            assert (status.status, status.finished, "401" in status.error) == ("running", 0, True)
            assert (health.status_code, "401" in health.text) == (503, True)
            if not restart:
                replies.append(completion("7"))
                until(lambda: service.client.status(job).has_ended)
                assert service.http.get("/healthz").status_code == 200
        replies.append(completion("7"))
        with serving(tmp_path, Echo, chat=chat) as service:
            assert sorted((e.sample, e.error) for e in service.client.episodes(job)) == [
                (n, None) for n in range(40)
            ]


def test_a_judge_that_refuses_its_key_holds_the_job(tmp_path):
    replies = [completion("yes")]
    with (
        chat_server(lambda body: completion("7")) as chat,
        chat_server(lambda body: replies[-1]) as judge,
        serving(tmp_path, Judged, chat=chat, judge=Endpoint("judge", judge.url)) as service,
    ):
        replies.append((401, {}, {}))
        job = service.client.submit("Judged")
        assert "the judge answered 401" in until(lambda: service.client.status(job).error)
        replies.append(completion("yes"))
        until(lambda: service.client.status(job).has_ended)
        assert [episode.reward.value for episode in service.client.episodes(job)] == [1]


def test_errors_that_may_be_a_tasks_own_stand_and_many_in_a_row_show(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "FAILURES_IN_A_ROW", 4)
    with chat_server(lambda body: (400, {}, {})) as chat, serving(tmp_path, Echo, chat=chat) as service:
        for samples, health in (2, 200), (5, 503):
            job = service.client.submit("Echo", samples=samples)
            until(lambda: service.client.status(job).has_ended)  # noqa: B023
            assert (service.client.status(job).errors, service.http.get("/healthz").status_code) == (
                samples,
                health,
            )


def test_an_environment_that_always_fails_shows_and_holds_no_other(tmp_path):
    with (
        chat_server(lambda body: completion("7")) as chat,
        serving(tmp_path, Broken, Echo, chat=chat) as service,
    ):
        for name, samples, errors, health in ("Broken", 32, 32, 503), ("Echo", 1, 0, 200):
            episodes = list(service.client.episodes(service.client.submit(name, samples=samples)))
            assert sum(bool(episode.error) for episode in episodes) == errors
            assert service.http.get("/healthz").status_code == health


def test_a_dead_scheduler_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "_start", lambda *_: 1 / 0)
    with chat_server(lambda body: completion("7")) as chat, serving(tmp_path, Echo, chat=chat) as service:
        job = service.client.submit("Echo")
        assert "ZeroDivisionError" in until(lambda: service.client.status(job).error)
        assert "the scheduler has stopped" in service.http.get("/healthz").json()["detail"]


def test_refusals_name_their_cause(tmp_path):
    with chat_server(lambda body: completion("7")) as chat, serving(tmp_path, Echo, chat=chat) as service:
        for method, path in ("POST", "/jobs"), ("GET", "/jobs"), ("POST", "/v1/job"):
            reply = service.http.request(method, path)
            assert (reply.status_code, reply.json()["detail"]) == (
                404,
                "there is no such route: did you mean /v1/jobs?",
            )
        assert service.http.put("/v1/jobs").status_code == 405
        # This client sends it all before it reads, and asks for the connection to be closed.
        request = urllib.request.Request(f"{service.url}/v1/jobs", b" " * (MAX_BODY_BYTES + (1 << 20)), JSON)
        with pytest.raises(urllib.error.HTTPError, match="413") as refused:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        assert json.load(refused.value) == {"detail": "the body may hold 32 MiB"}
        # Neither would pass a check of its tasks, so they are counted first.
        many = b'{"environment": "Echo", "tasks": [' + b'{"prompt": 1},' * 1_000_001
        repeated = json.dumps({"environment": "Echo", "tasks": [1] * 1001, "samples": 1000})
        for body, count in (many, "1,000,001"), (repeated, "1,001,000"):
            reply = service.http.post("/v1/jobs", content=body, headers=JSON)
            assert (reply.status_code, f"this has {count}" in reply.text) == (422, True)
