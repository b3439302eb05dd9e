"""How long people wait when they all ask `outrider serve` at once.

    python benchmarks/askers.py runs/demo

Each asks another of the run's test questions, through the chat route. One asks alone first, for comparison.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from openai import AsyncOpenAI

from outrider.corpus.questions import read_questions


async def measure(url: str, questions: list[str], people: int, server: psutil.Process) -> None:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:

        async def ask(question: str) -> tuple[float, bool]:
            began, messages = time.monotonic(), [{"role": "user", "content": question}]
            reply = await client.chat.completions.create(model="agent", messages=messages)
            return time.monotonic() - began, bool(reply.outrider["citations"])

        first, alone, *together = islice(cycle(questions), people + 2)
        print(f"The first question: {(await ask(first))[0]:.2f} s")
        print(f"One more, alone: {(await ask(alone))[0]:.2f} s")
        used = sum(server.cpu_times()[:2])
        replies = await asyncio.gather(*map(ask, together), return_exceptions=True)
        used = sum(server.cpu_times()[:2]) - used
    if failures := [reply for reply in replies if isinstance(reply, BaseException)]:
        sys.exit(f"{len(failures)} of {people} got no answer. The first: {failures[0]!r}")
    waits, cited = zip(*replies, strict=True)
    print(f"{people} at once: all answered, {sum(cited)} with a citation")
    print(
        f"Median {median(waits):.2f} s, slowest {max(waits):.2f} s, the server's processor time {used:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="A run of `learn` or `demo`, or an index.")
    parser.add_argument("--questions", type=Path, help="Default: RUN/questions/test.jsonl.")
    parser.add_argument("--people", type=int, default=32)
    given = parser.parse_args()
    questions = [
        each.question for each in read_questions(given.questions or given.run / "questions/test.jsonl")
    ]
    with TemporaryDirectory() as state:
        command = [
            Path(sys.executable).with_name("outrider"),
            "serve",
            given.run,
            "--port",
            "0",
            "--state",
            state,
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                log = ""
                while '"url"' not in (line := server.stderr.readline()):
                    log += line or sys.exit(f"The service did not start:\n{log}")
                asyncio.run(
                    measure(json.loads(line)["url"], questions, given.people, psutil.Process(server.pid))
                )
            finally:
                server.terminate()
                server.communicate()


if __name__ == "__main__":
    main()
