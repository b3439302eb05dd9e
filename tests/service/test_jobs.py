"""Jobs, stages and fairness, against a chat endpoint."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.chat_server import chat_server, completion
from support.playing import Echo
from support.serving import echo_then_seven, serving, until

from outrider import Environment, OutriderError, Reward, Task
from outrider.service import AsyncClient, ServiceError, to_rows
from outrider.service.schema import JobRequest
from outrider.service.state import FinishedEpisode, Group, StateDatabase

SECRET = "the-hidden-answer"


def gated():
    """An environment that stops at any (stage, task) or (stage, task, sample) in `closed`."""

    class Gated(Environment):
        closed, inside, begun, torn_down = set(), Counter(), [], []

        def tasks(self, split):
            return [Task(id=f"{kind}{n}", prompt="Go.") for kind in ("mixed", "same") for n in range(20)]

        async def gate(self, stage):
            keys = {(stage,), (stage, self.task.id), (stage, self.task.id, self.rollout.sample)}
            self.inside[stage] += 1
            try:
                while keys & self.closed:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
            finally:
                self.inside[stage] -= 1

        async def setup(self):
            self.begun.append((self.task.id, self.rollout.sample))
            await self.gate("setup")

        async def user_reply(self, message):
            await self.gate("run")

        async def score(self, episode):
            await self.gate("score")
            return Reward(value=self.task.id.startswith("mixed") * self.rollout.sample)

        async def teardown(self):
            self.torn_down.append(self.task.id)

    return Gated


@contextmanager
def served(tmp_path, environment, respond=lambda body: completion("7"), **settings):
    with (
        chat_server(respond) as chat,
        serving(tmp_path, environment, chat=chat, settings=settings) as service,
    ):
        yield service


def metric(service, name, **labels):
    families = text_string_to_metric_families(service.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value for s in samples if s.name == f"outrider_{name}" and labels.items() <= s.labels.items()
    )


def test_a_job_by_the_contracts_routes(tmp_path):
    with served(tmp_path, Echo, echo_then_seven) as service:
        body = {"id": "first", "environment": "Echo", "samples": 3}
        assert (reply := service.http.post("/v1/jobs", json=body)).status_code == 202
        assert reply.json()["id"] == "first"
        lines = service.http.get("/v1/jobs/first/episodes?wait=60").text.splitlines()
        episodes = list(map(json.loads, lines))
        assert sorted((e["task_id"], e["sample"], e["reward"]["value"], e["stop"]) for e in episodes) == [
            ("0", sample, 1.0, "answered") for sample in range(3)
        ]
        assert [message["content"] for message in episodes[0]["messages"]] == ["Go.", "", "hi", "7"]
        assert [event["kind"] for event in episodes[0]["trace"]] == ["model", "tool", "model", "score"]
        assert service.http.get("/v1/jobs/first/episodes?cursor=2").text.splitlines() == lines[2:]

        assert service.http.post("/v1/jobs", json=body).status_code == 202
        assert service.http.post("/v1/jobs", json=body | {"samples": 4}).status_code == 409
        status = service.http.get("/v1/jobs/first").json()
        assert status.items() >= {"status": "done", "total": 3, "finished": 3, "errors": 0}.items()
        assert metric(service, "backend_requests_total") == 6
        assert metric(service, "episodes_total", environment="Echo", stop="answered") == 3
        with pytest.raises(OutriderError, match="no tokens"):
            to_rows(service.client.episodes("first"))


def test_tasks_can_be_named_repeated_or_given(tmp_path):
    class Seeded(Echo):
        def score(self, episode):
            return Reward(value=self.task.hidden.get("worth", self.rollout.seed))

    with served(tmp_path, Seeded, lambda body: completion("a\u2028b\x85c")) as service:
        client = service.client
        first, second = client.episodes(client.submit("Seeded", task_ids=["0", "0"]))
        assert first.group != second.group
        assert first.reward != second.reward
        assert first.answer == "a\u2028b\x85c"
        [given] = client.episodes(
            client.submit("Seeded", tasks=[Task(id="x", prompt="?", hidden={"worth": 5})])
        )
        assert (given.task_id, given.reward.value) == ("x", 5)
        assert client.status(client.submit("Seeded", limit=0)).status == "done"
        assert [dict(task) for task in client.tasks("Seeded")] == [
            {"id": "0", "prompt": "Go.", "topic": None, "cluster": None}
        ]

        async def read():
            async with AsyncClient(service.url) as other:
                return [each async for each in other.episodes(await other.submit("Seeded", samples=2))]

        assert len(asyncio.run(read())) == 2


def test_each_stage_has_its_limit_and_queues_are_off_the_clock(tmp_path):
    Gated = gated()
    Gated.closed |= {("setup",), ("run",), ("score",)}
    with served(tmp_path, Gated, setup_slots=2, run_slots=3, score_slots=1) as service:
        job = service.client.submit("Gated", limit=10)
        until(lambda: Gated.inside["setup"] == 2)
        assert len(Gated.begun) == 2
        Gated.closed.remove(("setup",))
        until(lambda: Gated.inside["run"] == 3 and metric(service, "stage_waiting", stage="run") == 2)
        assert len(Gated.begun) == 5
        Gated.closed.remove(("run",))
        until(lambda: metric(service, "stage_waiting", stage="score") == 5)
        assert (Gated.inside["score"], len(Gated.begun)) == (1, 6)
        Gated.closed.clear()
        assert len(list(service.client.episodes(job))) == 10

        Gated.closed.add(("score", "same0"))
        blocker = service.client.submit("Gated", task_ids=["same0"])
        until(lambda: Gated.inside["score"])
        hasty = service.client.submit("Gated", task_ids=["same1"], limits={"episode_timeout": 1.5})
        until(lambda: metric(service, "stage_waiting", stage="score"))
        threading.Event().wait(1.6)
        service.client.cancel(blocker)
        [episode] = service.client.episodes(hasty)
        assert (episode.error, episode.seconds < 1.5) == (None, True)


def test_a_small_job_does_not_wait_behind_a_large_one(tmp_path):
    Gated = gated()
    Gated.closed.add(("setup",))
    with served(tmp_path, Gated, setup_slots=1, run_slots=2, score_slots=1) as service:
        large = service.client.submit("Gated", task_ids=["mixed0"], samples=200)
        small = service.client.submit("Gated", task_ids=["same0"], samples=4)
        Gated.closed.clear()
        assert len(list(service.client.episodes(small))) == 4
        assert Gated.begun.index(("same0", 3)) < 20
        service.client.cancel(large)


def test_cancelling_keeps_what_finished_and_purging_does_not(tmp_path):
    Gated = gated()
    Gated.closed.add(("run", "same1"))
    with served(tmp_path, Gated) as service:
        client = service.client
        job = client.submit("Gated", task_ids=["same0", "same1"], samples=2)
        until(lambda: client.status(job).finished == 2 and Gated.inside["run"] == 2)
        assert client.status(job).status == "running"
        assert client.purge(older_than=0) == 0
        assert (client.cancel(job).status, client.cancel(job).finished) == ("cancelled", 2)
        assert Gated.torn_down.count("same1") == 2
        assert [episode.task_id for episode in client.episodes(job)] == ["same0"] * 2
        assert metric(service, "stage_active") == metric(service, "backend_episodes") == 0
        assert (client.purge(older_than=3600), client.purge(older_than=0)) == (0, 1)
        assert service.http.get(f"/v1/jobs/{job}").status_code == 404


def test_a_job_stops_at_enough_signal_and_the_next_takes_over_its_unfinished_groups(tmp_path):
    Gated = gated()
    Gated.closed |= {("run", "mixed0", 1), ("run", "mixed2")}
    with served(tmp_path, Gated) as service:
        client = service.client
        ids = ["mixed0", "same0", "mixed2"]
        first = client.submit("Gated", task_ids=ids, samples=2, stop_after_groups=1)
        until(lambda: client.status(first).finished == 2)
        with pytest.raises(ServiceError, match="is running"):
            client.submit("Gated", limit=0, samples=2, carry_from=first)
        Gated.closed.remove(("run", "mixed2"))
        assert [episode.task_id for episode in client.episodes(first)] == ["same0"] * 2 + ["mixed2"] * 2

        with pytest.raises(ServiceError, match="another `samples`"):
            client.submit("Gated", limit=0, samples=3, carry_from=first)
        second = client.submit("Gated", task_ids=["same1"], samples=2, carry_from=first)
        until(lambda: client.status(second).finished == 3)
        Gated.closed.clear()
        carried = [episode for episode in client.episodes(second) if episode.task_id == "mixed0"]
        assert [episode.sample for episode in carried] == [0, 1]
        assert client.status(second).total == 4
        assert set(Counter(Gated.begun).values()) == {1}
        assert len(list(client.episodes(first))) == 4


def test_purging_a_job_spares_the_episodes_that_later_ones_carry(tmp_path):
    Gated = gated()
    Gated.closed |= {("run", "mixed1"), ("run", "mixed2")}
    with served(tmp_path, Gated) as service:
        client, early = service.client, {"samples": 2, "stop_after_groups": 1}
        first = client.submit("Gated", task_ids=["mixed1", "mixed2", "mixed0"], **early)
        assert len(list(client.episodes(first))) == 2
        Gated.closed.remove(("run", "mixed1"))
        until(lambda: Gated.torn_down.count("mixed1") == 2)
        second = client.submit("Gated", limit=0, carry_from=first, **early)
        assert len(list(client.episodes(second))) == 2
        third = client.submit("Gated", limit=0, carry_from=second, **early)
        client.cancel(first, purge=True)
        Gated.closed.clear()
        until(lambda: client.status(third).finished == 2)


def test_a_failure_is_an_error_that_shows_nothing_hidden(tmp_path, caplog):
    class Leaky(Echo):
        def tasks(self, split):
            return [Task(id="0", prompt="Go.", hidden={"answer": SECRET})]

        def score(self, episode):
            return Reward(value=int(self.task.hidden["answer"]))

    with served(tmp_path, Leaky) as service:
        job = service.client.submit("Leaky")
        [episode] = service.client.episodes(job)
        assert (episode.reward, episode.stop, service.client.status(job).errors) == (None, "score_error", 1)
        assert episode.error.startswith("ValueError (test_jobs.py, line")
        bad = {"environment": "Leaky", "tasks": [{"id": "", "prompt": "?", "hidden": {"a": SECRET}}]}
        replies = [service.http.post("/v1/jobs", json=bad)]
        paths = f"jobs/{job}", f"jobs/{job}/episodes", "environments", "environments/Leaky/tasks"
        replies += [service.http.get(f"/v1/{path}") for path in paths]
        assert replies[0].status_code == 422
        assert SECRET not in "".join(reply.text for reply in replies) + str([vars(r) for r in caplog.records])


def test_a_spent_budget_holds_the_job_and_survives_a_restart(tmp_path):
    one_at_a_time = {"run_slots": 1}
    with chat_server(lambda body: completion("7")) as chat:
        with serving(tmp_path, Echo, chat=chat, settings=one_at_a_time, token_budget=300) as service:
            job = service.client.submit("Echo", samples=5)
            until(lambda: service.client.status(job).finished == 3)
            assert "--token-budget" in service.http.get("/healthz").text
        with serving(tmp_path, Echo, chat=chat, token_budget=300) as service:
            assert service.http.get("/healthz").status_code == 503
        with serving(tmp_path, Echo, chat=chat, token_budget=1000) as service:
            assert [episode.error for episode in service.client.episodes(job)] == [None] * 5
        assert len(chat.bodies) == 5


def test_unfinished_work_is_not_resumed_by_a_different_service(tmp_path):
    Gated = gated()
    Gated.closed.add(("run",))
    with served(tmp_path, Gated) as service:
        service.client.submit("Gated", limit=1, limits={"tool_timeout": 100})
        with pytest.raises(OutriderError, match="another process is writing"), served(tmp_path, Gated):
            pass
    with pytest.raises(OutriderError, match="Gated is not served"), served(tmp_path, Echo):
        pass
    with (
        pytest.raises(OutriderError, match="at most 50"),
        served(tmp_path, Gated, limits={"tool_timeout": 50}),
    ):
        pass


def test_fault_19_a_late_result_is_dropped_and_logged(tmp_path, caplog):
    database = StateDatabase(tmp_path / "database")
    database.add_job("job", JobRequest(environment="Echo", samples=2), "", [Group("train", "0", 0)])
    database.add_episodes(
        [FinishedEpisode(1, 0, 1.0, b"second attempt"), FinishedEpisode(1, 0, 0.0, b"first attempt")], {}
    )
    database.add_episodes([FinishedEpisode(1, 1, 1.0, b"sibling")], {})
    database.add_episodes([FinishedEpisode(1, 1, 0.0, b"after the end")], {})
    assert database.lines("job", 0) == [b"second attempt", b"sibling"]
    assert (database.status("job").status, database.status("job").finished) == ("done", 2)
    database.purge("job")
    assert database.add_episodes([FinishedEpisode(1, 0, 0.0, b"after the purge")], {}) == []
    assert caplog.messages == ["dropped a late result"] * 3
