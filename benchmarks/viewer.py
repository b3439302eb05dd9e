"""Measure how fast the viewer's pages answer on a very long run, and what the viewer costs in memory.

The transcripts are the search environment's demonstrations on its sample, repeated. Outcomes and tokens are
random, at the sizes that a real run stores.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import httpx
import psutil

from outrider import Episode, Reward, Task, evaluate, read_episodes
from outrider.core.episode import Span
from outrider.evaluation.summary import summarise
from outrider.inference.scripted import Demonstrator
from outrider.models import DEFAULT_MODEL
from outrider.runs.store import Run
from outrider.training.config import TrainConfig

GROUP, GROUPS = 8, 6
SERVE = "import typer, outrider.cli.view as view; typer.run(view.command)"
REWARDS = Reward(value=-0.8, parts={"band": -0.8}), Reward(value=1.2, success=True, parts={"band": 1.2})


def with_tokens(episode: Episode, dice: Random) -> Episode:
    spans: list[Span] = []
    for turn in range(episode.turns):
        spans.append(Span(parent=2 * turn - 1 if turn else None, ids=dice.choices(range(40000), k=120)))
        logprobs = [-dice.expovariate(5) for _ in range(20)]
        spans.append(
            Span(parent=2 * turn, ids=dice.choices(range(40000), k=20), sampled=True, logprobs=logprobs)
        )
    return episode.model_copy(update={"spans": spans})


def write_runs(folder: Path, episodes: int, tasks: int) -> str:
    """Write a training and two evaluations. Return the query of one of the training's episodes."""
    dice = Random(0)
    evaluate("search", Demonstrator(), folder / "seed", split="train", limit=120)
    seeds = [with_tokens(each, dice) for each in read_episodes(folder / "seed") if each.reward]
    identity = Run(folder / "seed").manifest["identity"]

    def vary(episode: Episode, **fields: object) -> Episode:
        return episode.model_copy(update={"reward": dice.choice(REWARDS), **fields})

    details = {"model": DEFAULT_MODEL, "config": TrainConfig().model_dump(mode="json")}
    with Run.writing(folder / "runs/long", "train", identity, details) as run:
        for step in range(1, -(-episodes // (GROUP * GROUPS)) + 1):
            batch = [vary(each, sample=n) for each in dice.sample(seeds, GROUPS) for n in range(GROUP)]
            names = "reward", "success", "entropy", "turns", "signal", "gap", "grad_norm", "sampling_seconds"
            run.add("rl", step, batch, {name: dice.random() for name in names})
            if step % 10 == 0:
                run.add("dev", step, [], summarise(batch).model_dump(mode="json") | {"kept": True})
    for name in "first", "second":
        with Run.writing(folder / "runs" / name, "eval", identity, {"config": {"split": "test"}}) as run:
            played = [vary(seeds[n % len(seeds)], task_id=str(n)) for n in range(tasks)]
            run.add_tasks("test", (Task(id=each.task_id, prompt="") for each in played))
            run.add("eval", 0, played, summarise(played).model_dump(mode="json"))
    return f"phase=rl&at={step}&id={batch[0].task_id}"


def timed(http: httpx.Client, viewer: psutil.Process, path: str) -> tuple[float, float]:
    """Return a page's milliseconds by the clock, and those of the viewer's processor time."""
    start, used = time.perf_counter(), sum(viewer.cpu_times()[:2])
    http.get(path).raise_for_status()
    return 1000 * (time.perf_counter() - start), 1000 * (sum(viewer.cpu_times()[:2]) - used)


def wait_for(http: httpx.Client, path: str, notice: str) -> dict[str, float]:
    """Ask for a page every two seconds until it drops a notice."""
    start, times = time.perf_counter(), []
    while True:
        reply = http.get(path).raise_for_status()
        times.append(1000 * reply.elapsed.total_seconds())
        if notice not in reply.text:
            return {
                "seconds": time.perf_counter() - start,
                "median_ms": median(times),
                "worst_ms": max(times),
            }
        time.sleep(2)


def measure(http: httpx.Client, viewer: psutil.Process, episode: str, rounds: int) -> dict[str, object]:
    listed, compared = "/runs/long/episodes", "/compare?first=first&second=second"
    figures: dict[str, object] = {
        "while_reading": wait_for(http, listed, "Still reading"),
        "while_pairing": wait_for(http, compared, "Pairing the tasks"),
    }
    pages = {
        "runs": "/",
        "run": "/runs/long",
        "evaluation": "/runs/first",
        "list": listed,
        "last_page": f"{listed}?page=1000000&order=earliest",
        "by_outcome_and_topic": f"{listed}?outcome=failure&topic=insurance",
        "by_step": f"{listed}?step=7",
        "by_reward": f"{listed}?order=lowest+reward",
        "by_rare_text": f"{listed}?text=Virginia",
        "by_text_in_all": f"{listed}?text=the+agreement+keyword_search",
        "by_all_at_once": f"{listed}?text=agreement&outcome=success&stop=answered&order=most+turns",
        **{page: f"/runs/long/{page}?{episode}" for page in ("episode", "tokens", "group")},
        "document": "/runs/long/document?id=d7:3",
        "two_runs": f"{compared}&page=2",
    }
    # The viewer keeps only the last filter's result, so going round the pages never meets it.
    times = [{name: timed(http, viewer, path) for name, path in pages.items()} for _ in range(rounds)]
    for name in pages:
        clock, cpu = zip(*(each[name] for each in times), strict=True)
        figures[name] = {"median_ms": median(clock), "worst_ms": max(clock), "worst_cpu_ms": max(cpu)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000, help="in the training")
    parser.add_argument("--tasks", type=int, default=5000, help="in each of the two evaluations")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        episode = write_runs(Path(scratch), arguments.episodes, arguments.tasks)
        command = [sys.executable, "-c", SERVE, f"{scratch}/runs", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
            try:
                address = next(word for word in viewer.stdout.readline().split() if word.startswith("http"))
                with httpx.Client(base_url=address, timeout=120, trust_env=False) as http:
                    figures = measure(http, psutil.Process(viewer.pid), episode, arguments.rounds)
                status = Path(f"/proc/{viewer.pid}/status").read_text()
            finally:
                viewer.send_signal(signal.SIGINT)
        figures["peak_mib"] = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        figures["run_mib"] = Path(scratch, "runs/long/episodes.sqlite").stat().st_size / 2**20
    for name, value in figures.items():
        print(name, json.dumps(json.loads(json.dumps(value), parse_float=lambda text: round(float(text)))))


if __name__ == "__main__":
    main()
