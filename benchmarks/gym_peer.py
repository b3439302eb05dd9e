"""Run against NeMo Gym 0.7.0, which is installed in an environment of its own (see docs/guides/nemo-gym.md).

`interop` plays episodes in both directions. `throughput` compares the two on one task and one mock model.
"""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import aiohttp
import httpx
import psutil
from peers.processes import GymServers, cpu_seconds, free_port, mebibytes, outrider_server, running, url

from outrider import Endpoint, ScriptedPolicy, ToolCall, evaluate
from outrider.service import AsyncClient

PEERS = Path(__file__).resolve().parent / "peers"
Figures = dict[str, Any]


class Setting:
    """The mock, our service, and Gym's agents: one on its own counter, and two on ours."""

    def __init__(self, python: Path, workers: int) -> None:
        mock, self.port = free_port(), free_port()
        self.model_url = f"{url(mock)}/v1"
        self.mock = mock, [sys.executable, PEERS / "mock_model.py", mock], {}
        served = f"{PEERS / 'counter.py'}:Counter"
        self.outrider = outrider_server(self.port, served, "--model", "mock", "--base-url", self.model_url)
        gym = self.gym = GymServers(python)
        endpoint = {"base_url": self.model_url, "api_key": "none", "model": "mock"}
        plain = {"return_token_id_information": False, "uses_reasoning_parser": False}
        # Of the three, only this server can start with several workers.
        model = gym.declare(
            "model", "responses_api_models/vllm_model", **endpoint, **plain, num_workers=workers
        )
        theirs = gym.declare("counter", "resources_servers/example_session_state_mgmt")
        ours = gym.declare("outrider", "resources_servers/outrider", self.port)
        gym.declare("blackjack", "resources_servers/blackjack")
        for name, agent, resources in [
            ("agent", "simple_agent", theirs),
            ("simple_agent", "simple_agent", ours),
            ("gymnasium_agent", "gymnasium_agent", ours),
        ]:
            gym.declare(name, f"responses_api_agents/{agent}", model_server=model, resources_server=resources)

    def rows(self) -> list[dict[str, Any]]:
        lines = httpx.get(f"{url(self.port)}/gym/Counter/rows?limit=10").raise_for_status().text.splitlines()
        return list(map(json.loads, lines))


def interop(setting: Setting, folder: Path) -> Figures:
    gym, figures = setting.gym, {}

    def example(name: str, program: str, policy: Any, limit: int | None = None) -> Figures:
        dataset = gym.root / "resources_servers" / program / "data/example.jsonl"
        options = {"server": url(gym.ports[name]), "dataset": dataset}
        summary = evaluate("gym", policy, options=options, limit=limit, samples=4)
        return summary.model_dump(include={"episodes", "errors", "success_rate", "mean_reward", "mean_turns"})

    servers = map(gym.server, ["model", "counter", "blackjack", "simple_agent", "gymnasium_agent"])
    with running(folder, setting.mock, setting.outrider, *servers):
        # Its first row asks for 3 to be added, which the mock does and the script does not.
        mock = Endpoint("mock", setting.model_url)
        wrong = ScriptedPolicy([ToolCall(name="increment_counter", arguments={"count": 1}), "4"])
        figures["their_counter"] = example("counter", "example_session_state_mgmt", mock, 1)
        figures["their_counter_played_wrong"] = example("counter", "example_session_state_mgmt", wrong, 1)
        figures["their_blackjack"] = example(
            "blackjack", "blackjack", ScriptedPolicy(["<action>stand</action>"])
        )
        for agent in "simple_agent", "gymnasium_agent":
            with httpx.Client(base_url=url(gym.ports[agent]), timeout=120) as http:
                results = []
                for row in setting.rows():
                    http.cookies.clear()
                    results.append(http.post("/run", json=row).raise_for_status().json())
                metrics = http.post(
                    "/aggregate_metrics", json={"verify_responses": results}
                ).raise_for_status()
            figures[f"their_{agent}_on_our_counter"] = metrics.json()["agent_metrics"]
    return figures


def throughput(
    setting: Setting, folder: Path, seconds: float, concurrency: Sequence[int], rounds: int
) -> Figures:
    """Gym gets its best concurrency, and runs without Ray, a head server or a collector.

    The two then take turns, since a machine's speed drifts. Figures are medians over the rounds.
    """
    gym, row = setting.gym, {"initial_count": 3, "expected_count": 6}
    with (
        running(folder, setting.mock) as mock,
        running(folder, setting.outrider) as our_processes,
        running(folder, *map(gym.server, ["model", "counter", "agent"])) as gym_processes,
    ):
        row |= {"responses_create_params": setting.rows()[0]["responses_create_params"]}

        def of_outrider(seconds: float) -> Figures:
            return asyncio.run(_measured(our_processes, mock, lambda: _jobs(setting.port, seconds)))

        def of_gym(at_once: int, seconds: float) -> Figures:
            agent = gym.ports["agent"]
            return asyncio.run(_measured(gym_processes, mock, lambda: _runs(agent, row, at_once, seconds)))

        of_outrider(1)
        of_gym(8, 2)
        tried = {at_once: of_gym(at_once, seconds) for at_once in sorted(concurrency)}
        best = max(tried, key=lambda at_once: tried[at_once]["episodes_per_second"])
        pairs = [(of_outrider(seconds), of_gym(best, seconds)) for _ in range(rounds)]
        ceiling = asyncio.run(_measured(mock, mock, lambda: _bare_calls(setting.mock[0], row, seconds / 3)))
    ours, theirs = ({name: median(pair[side][name] for pair in pairs) for name in ceiling} for side in (0, 1))
    ratios = [first["episodes_per_second"] / second["episodes_per_second"] for first, second in pairs]
    return {
        "outrider": ours,
        "gym": theirs | {"concurrency": best},
        "mock_alone": ceiling,
        "times_gyms_rate": median(ratios),
        "times_gyms_rate_by_round": ratios,
        "share_of_gyms_memory": ours["mebibytes"] / min(each["mebibytes"] for each in tried.values()),
        "cores": os.cpu_count(),
        "load_average": os.getloadavg()[0],
    }


async def _measured(
    processes: Sequence[psutil.Process], mock: Sequence[psutil.Process], play: Callable[[], Awaitable[int]]
) -> Figures:
    before, mock_before, start = cpu_seconds(processes), cpu_seconds(mock), perf_counter()
    playing, peak = asyncio.ensure_future(play()), 0.0
    while not playing.done():
        await asyncio.wait([playing], timeout=1)
        seconds, peak = perf_counter() - start, max(peak, mebibytes(processes))
    episodes = playing.result()
    return {
        "episodes": episodes,
        "episodes_per_second": episodes / seconds,
        "cpu_ms_per_episode": 1000 * (cpu_seconds(processes) - before) / episodes,
        "mebibytes": peak,
        "mock_busy": (cpu_seconds(mock) - mock_before) / seconds,
    }


async def _jobs(port: int, seconds: float) -> int:
    """Count the episodes that a client has read, each saved and parsed."""
    count, end = 0, perf_counter() + seconds
    async with AsyncClient(url(port)) as client:
        while not count or perf_counter() < end:
            async for episode in client.episodes(await client.submit("Counter", samples=2)):
                assert episode.reward and episode.reward.success and episode.turns == 3, episode
                count += 1
    return count


async def _runs(port: int, row: Figures, concurrency: int, seconds: float) -> int:
    end, body = perf_counter() + seconds, json.dumps(row)

    async def work(http: aiohttp.ClientSession) -> int:
        count = 0
        while not count or perf_counter() < end:
            async with http.post("/run", data=body, headers={"Content-Type": "application/json"}) as reply:
                result = await reply.json()
            assert result["reward"] == 1 and len(result["response"]["output"]) == 5, result
            count += 1
        return count

    connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
    async with aiohttp.ClientSession(url(port), connector=connector, cookie_jar=jar) as http:
        return sum(await asyncio.gather(*(work(http) for _ in range(concurrency))))


async def _bare_calls(port: int, row: Figures, seconds: float) -> int:
    """Send the mock an episode's three requests, from a client that does nothing else."""
    end, body = perf_counter() + seconds, json.dumps(row).encode()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)

    async def work() -> int:
        count, (reader, writer) = 0, await asyncio.open_connection("127.0.0.1", port)
        while not count or perf_counter() < end:
            writer.write(request)
            await reader.readuntil(b'"total_tokens": 2}}')
            count += 1
        writer.close()
        return count

    return sum(await asyncio.gather(*(work() for _ in range(64)))) // 3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["interop", "throughput"])
    parser.add_argument("--python", type=Path, required=True, help="the interpreter that has nemo-gym")
    parser.add_argument("--seconds", type=float, default=10, help="for each measurement")
    parser.add_argument(
        "--concurrency", type=int, nargs="+", default=[8, 32, 128], help="those to try for Gym"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=1, help="for Gym's model server")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        common = Setting(given.python, given.workers), Path(scratch)
        found = (
            interop(*common)
            if given.check == "interop"
            else throughput(*common, given.seconds, given.concurrency, given.rounds)
        )
    print(json.dumps(found, indent=1))
