"""The command in a process of its own: killed, drained, out of disk, and short of a back end."""

import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from support import playing
from support.chat_server import chat_server, completion
from support.serving import free_port, logged, service_process, serving, until

from outrider.service import Client

ENVIRONMENT = """
from outrider import Environment, Reward, Task

class Many(Environment):
    def tasks(self, split):
        return [Task(id=str(number), prompt="Go.") for number in range(100)]

    def score(self, episode):
        return Reward(value=1)
"""


def start(folder, chat, port, *flags, **options):
    (folder / "many.py").write_text(ENVIRONMENT)
    return service_process(
        folder, "many.py:Many", "--model", "m", "--base-url", chat.url, *flags, port=port, **options
    )


def each_once(episodes, tasks, samples):
    assert not [episode.error for episode in episodes if episode.error]
    assert sorted((int(e.task_id), e.sample) for e in episodes) == [
        (task, sample) for task in range(tasks) for sample in range(samples)
    ]


def test_each_episode_is_delivered_once_through_kills(tmp_path):
    port, dice, allowed = free_port(), random.Random(0), threading.Semaphore(0)

    def respond(body):
        allowed.acquire()
        return completion(f"reply {time.monotonic_ns()}")

    with (
        chat_server(respond) as chat,
        Client(f"http://127.0.0.1:{port}") as client,
        ThreadPoolExecutor() as threads,
    ):
        for life in range(3):
            with start(tmp_path, chat, port, "--run-slots", 8):
                job = client.submit("Many", id="job", samples=2)
                if not life:
                    reader = threads.submit(list, client.episodes(job))
                before = client.status(job).finished
                allowed.release(50)
                until(lambda before=before, job=job: client.status(job).finished > before)
                time.sleep(dice.uniform(0, 0.05))
        allowed.release(1000)
        with start(tmp_path, chat, port):
            each_once(episodes := reader.result(120), 100, 2)
            assert list(client.episodes(job)) == episodes


def test_sigterm_lets_begun_episodes_finish_and_a_full_disk_loses_none(tmp_path):
    port, go = free_port(), threading.Event()
    url = f"http://127.0.0.1:{port}"

    def health():
        return httpx.get(f"{url}/healthz").text

    with chat_server(lambda body: go.wait() and completion("7")) as chat, Client(url) as client:
        with start(
            tmp_path, chat, port, "--run-slots", 2, "--setup-slots", 1, env={"OUTRIDER_API_KEY": "sk-key"}
        ) as process:
            job = client.submit("Many", limit=30)
            until(lambda: len(chat.bodies) == 2)
            process.send_signal(signal.SIGTERM)
            until(lambda: "shutting down" in health())
            assert httpx.post(f"{url}/v1/jobs", json={"environment": "Many"}).status_code == 503
            go.set()
            assert process.wait(120) == 0
        assert [entry["message"] for entry in logged(tmp_path)] == [
            "serving",
            "job accepted",
            "draining",
            "stopped",
        ]
        assert (set(chat.keys), len(chat.bodies)) == ({"Bearer sk-key"}, 3)

        go.clear()
        with start(tmp_path, chat, port) as process:
            assert client.status(job).finished == 3
            # As on a full disk, no file of the process's can grow.
            unlimited = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, unlimited[1]))
            go.set()
            until(lambda: "can't use its state" in health())
            assert len(httpx.get(f"{url}/v1/jobs/{job}/episodes").text.splitlines()) == 3
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, unlimited)
            each_once(list(client.episodes(job)), 30, 1)
        assert len(chat.bodies) == 30
        assert (
            b"sk-key" not in (tmp_path / "log").read_bytes() + (tmp_path / "state/state.sqlite").read_bytes()
        )


def test_a_dead_back_ends_episodes_move_to_one_added_while_running(tmp_path):
    is_dead = threading.Event()

    def mortal(body):
        if len(first.bodies) > 4:
            is_dead.set()
            raise ConnectionResetError
        return completion("7")

    settings = {"allowed_backends": ["127.0.0.1"]}
    with (
        chat_server(mortal) as first,
        chat_server(lambda body: completion("7")) as second,
        serving(tmp_path, playing.Echo, chat=first, settings=settings, api_key="sk-key") as service,
    ):
        job = service.client.submit("Echo", samples=12)
        is_dead.wait(120)
        added = service.client.add_backend("chat", second.url)
        each_once(list(service.client.episodes(job)), 1, 12)
        assert set(second.keys) == {None}
    # Both have gone by now, which must not keep the service from starting again.
    with serving(tmp_path, playing.Echo, chat=first, settings=settings) as service:
        assert added.id in [backend.id for backend in service.client.backends()]
        service.client.remove_backend(added.id)
        assert len(service.client.backends()) == 1
        assert "no back end is alive" in service.http.get("/healthz").text
