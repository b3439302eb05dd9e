"""The rollout service under kills, at scale, and with its parts turned off, against mock model servers.

Run `python benchmarks/service.py kills`, `memory`, `ablation` or `calls`. Some read /proc, and need Linux.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import socket
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from aiohttp import web
from yarl import URL

from outrider import Environment, Episode, Reward, Task, tool
from outrider.inference.transports import AiohttpTransport, DirectTransport
from outrider.rollouts.event_loop import run_to_end
from outrider.service import Client
from outrider.service.app import ServiceSettings
from outrider.service.serve import serve

SPAWN = multiprocessing.get_context("spawn")


class Counting(Environment):
    """Three model calls and two tool calls. In every other task a group's rewards differ."""

    setup_seconds: float = 0
    score_seconds: float = 0
    count = 0

    def tasks(self, split: str) -> list[Task]:
        return [Task(id=str(number), prompt="Add twice, then say the count.") for number in range(12_500)]

    async def setup(self) -> None:
        await asyncio.sleep(self.setup_seconds)

    @tool
    def add(self, amount: int) -> int:
        """Add to the count."""
        self.count += amount
        return self.count

    async def score(self, episode: Episode) -> Reward:
        await asyncio.sleep(self.score_seconds)
        right = episode.answer == str(self.count)
        return Reward(value=right * (1 + int(self.task.id) % 2 * episode.sample), success=right)


def run_mock(port: int, latency: float, batch: int) -> None:
    """A model server that works on `batch` requests at once, each for `latency` seconds."""
    busy = asyncio.Semaphore(batch)

    async def complete(request: web.Request) -> web.Response:
        messages = (await request.json())["messages"]
        async with busy:
            await asyncio.sleep(latency)
        call = {"id": f"c{len(messages)}", "function": {"name": "add", "arguments": '{"amount": 1}'}}
        message = {"content": messages[-1]["content"]} if len(messages) > 3 else {"tool_calls": [call]}
        # The time makes each play of an episode differ, so a replay can't pass for the first.
        message["reasoning_content"] = str(time.time_ns())
        return web.json_response({"choices": [{"message": message}], "usage": {"prompt_tokens": 1}})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=2048, handler_cancellation=True)


def run_service(state: str, settings: dict[str, Any], options: dict[str, Any]) -> None:
    serve([Counting], "mock", Path(state), ServiceSettings(**settings), options=options)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(port: int, target: Any, *arguments: Any) -> Iterator[Any]:
    process = SPAWN.Process(target=target, args=arguments)
    process.start()
    try:
        while True:
            assert process.is_alive()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        httpx.get(f"http://127.0.0.1:{port}/healthz", timeout=120)
        yield process
    finally:
        process.kill()
        process.join()


class Bench(ExitStack):
    """Mock model servers, a state folder and a client. `service()` starts the service on them."""

    def __init__(self, *latencies: float, batch: int = 10_000) -> None:
        super().__init__()
        self.port, self.state = free_port(), self.enter_context(TemporaryDirectory())
        self.mocks, self.backends = [], []
        for latency in latencies:
            port = free_port()
            self.mocks.append(self.enter_context(started(port, run_mock, port, latency, batch)))
            self.backends.append({"kind": "chat", "url": f"http://127.0.0.1:{port}/v1", "capacity": 10_000})
        self.client = self.enter_context(Client(f"http://127.0.0.1:{self.port}"))

    def service(self, options: dict[str, Any] | None = None, **settings: Any) -> Any:
        settings |= {"port": self.port, "backends": self.backends}
        return started(self.port, run_service, self.state, settings, options or {})


def mebibytes(process: Any, field: str = "VmRSS") -> int:
    lines = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(lines[field].split()[0]) >> 10


def kills() -> dict[str, Any]:
    """SIGKILL the service 20 times, and one of two back ends once, under a client that keeps reading."""
    dice, progress = random.Random(0), []
    with Bench(0.05, 0.05) as bench, ThreadPoolExecutor() as threads:
        client = bench.client
        for life in range(20):
            with bench.service(run_slots=32):
                job = client.submit("Counting", id="job", limit=250, samples=8)
                if not life:
                    reader = threads.submit(list, client.episodes(job))
                if life == 10:
                    bench.mocks[0].kill()
                time.sleep(dice.uniform(0, 0.6))
                progress.append(client.status(job).finished)
        with bench.service():
            read = reader.result()
            again = list(client.episodes(job))
    counts = Counter((episode.task_id, episode.sample) for episode in read)
    return {
        "finished_at_each_kill": progress,
        "delivered": len(read),
        "distinct": len(counts),
        "errors": sum(episode.error is not None for episode in read),
        "a_second_read_is_the_same": read == again,
    }


def memory(episodes: int) -> dict[str, Any]:
    """Hold 1,000 episodes in flight, each with its tool's thread. Then watch one long job."""
    with Bench(5.0) as bench, bench.service(run_slots=1000) as service:
        job, idle, most = bench.client.submit("Counting", limit=1000), mebibytes(service), 0
        while not bench.client.status(job).has_ended:
            most = max(most, bench.client.backends()[0].episodes)
            time.sleep(0.5)
        report = {"idle_mib": idle, "in_flight": most, "in_flight_peak_mib": mebibytes(service, "VmHWM")}
    with Bench(0.0) as bench, bench.service() as service:
        began, readings, successes = time.monotonic(), {}, 0
        job = bench.client.submit("Counting", limit=episodes // 8, samples=8)
        for count, episode in enumerate(bench.client.episodes(job), 1):
            successes += bool(episode.reward and episode.reward.success)
            if count % (episodes // 10) == 0:
                readings[count] = mebibytes(service)
        rate = round(count / (time.monotonic() - began))
    return report | {"successes": successes, "episodes_a_second": rate, "mib_after_episodes": readings}


def ablation(steps: int) -> dict[str, Any]:
    """A trainer wants 8 groups with signal for each step, and asks for 24 groups of 4 to be sure of them."""
    slots = {"setup_slots": 32, "run_slots": 16, "score_slots": 16}
    arms: dict[str, dict[str, Any]] = {
        "everything on": {},
        # As with one pool of workers, each of which keeps its episode from set-up to score.
        "no stages": {"max_in_flight": slots["run_slots"]},
        "no balancing": {"balance": False},
        "no early stopping": {},
    }
    report = {}
    with Bench(0.03, 0.06, 0.24, batch=4) as bench:
        for arm, changes in arms.items():
            with bench.service({"setup_seconds": 0.5, "score_seconds": 0.2}, **slots | changes):
                seconds = [*_steps(bench.client, steps, stops_early=arm != "no early stopping")]
            report[arm] = {
                "seconds_a_step": round(statistics.fmean(seconds), 2),
                "range": [round(min(seconds), 2), round(max(seconds), 2)],
            }
    return report


def _steps(client: Client, steps: int, stops_early: bool) -> Iterator[float]:
    job, carried, first = None, 0, 0
    for _ in range(steps):
        began, ids = time.monotonic(), [str(number) for number in range(first, first + 24 - carried)]
        early = {"stop_after_groups": 8, "carry_from": job} if stops_early else {}
        job = client.submit("Counting", task_ids=ids, samples=4, **early)
        delivered = sum(episode.error is None for episode in client.episodes(job))
        assert client.status(job).groups_with_signal >= 8
        first, carried = first + len(ids), 24 - delivered // 4
        yield time.monotonic() - began


def calls() -> dict[str, Any]:
    """Give the microseconds of processor time that each transport spends on a call, with 64 at once."""
    body = json.dumps({"messages": [{"role": "user", "content": "Add twice."}]}).encode()

    async def cost(kind: Any, url: URL) -> float:
        transport, began = kind(url, {"Content-Type": "application/json"}, None), time.process_time()

        async def call_in_turn() -> None:
            for _ in range(100):
                assert (await transport.send(url, body, 60)).status == 200

        await asyncio.gather(*(call_in_turn() for _ in range(64)))
        await transport.close()
        return (time.process_time() - began) / 6400 * 1e6

    with Bench(0.0) as bench:
        url, kinds = URL(bench.backends[0]["url"]) / "chat/completions", (DirectTransport, AiohttpTransport)
        rounds = [[run_to_end(cost(kind, url)) for kind in kinds] for _ in range(5)]
    return {kind.__name__: sorted(round(each[at], 1) for each in rounds) for at, kind in enumerate(kinds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["kills", "memory", "ablation", "calls"])
    parser.add_argument("--episodes", type=int, default=100_000, help="for memory")
    parser.add_argument("--steps", type=int, default=6, help="for ablation")
    given = parser.parse_args()
    measures = {
        "kills": kills,
        "memory": lambda: memory(given.episodes),
        "ablation": lambda: ablation(given.steps),
        "calls": calls,
    }
    print(json.dumps(measures[given.measure](), indent=2))
