"""Time every command, and the Python calls that differ from them, at a usual size and at ten times that.

    python benchmarks/interfaces.py
    python benchmarks/interfaces.py index compare    # the rows whose names hold one of these words

A command is timed as a whole process, start-up included, and a Python call by itself. Memory is the peak of
the largest process. The documents are generated contracts. The agent is a mock endpoint or a tiny random
model, since benchmarks/step.py measures a real one. The embedder, ranker and reader are the stock ones.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from peers.processes import free_port, running, url

HERE = Path(__file__).resolve().parent
WORK = HERE / "interface_work.py"
COUNTER = f"{WORK}:Counting"
QUERY = "which law governs the agreement with Badoki"
REPLY_TOKENS = 24
Command = list[object]


def outrider(*arguments: object) -> Command:
    return [Path(sys.executable).with_name("outrider"), *arguments]


def work(*arguments: object) -> Command:
    """This process imports little, since a child's peak memory starts from its parent's."""
    return [sys.executable, WORK, *arguments]


class Figures(NamedTuple):
    seconds: float
    processor_seconds: float
    mebibytes: float


def measure(command: Command) -> Figures:
    with TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*map(str, command)], stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}\n{text[-2000:]}")
    _, has_own, own = text.rpartition("\nseconds: ")
    times = json.loads(own.partition("\n")[0]) if has_own else (seconds, usage.ru_utime + usage.ru_stime)
    return Figures(*times, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


class Inputs:
    """Makes what a row needs, unless an earlier row has left it. `times` is 1 or 10."""

    def __init__(self, folder: Path, times: int, servers: ExitStack) -> None:
        self.folder, self.times, self._servers = folder / f"times-{times}", times, servers
        self.folder.mkdir(parents=True, exist_ok=True)

    def new(self, name: str) -> Path:
        path = self.folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        return path

    def made(self, name: str, command: Callable[[], Command]) -> Path:
        if not (self.folder / name).exists():
            measure(command())
        return self.folder / name

    def contracts(self, usual: int = 500) -> Path:
        name = f"contracts-{usual}"
        return self.made(name, lambda: work("write_contracts", self.new(name), usual * self.times))

    def indexing(self) -> Command:
        return outrider("index", self.contracts() / "documents", "--out", self.new("index"), "--no-semantic")

    def updating(self, amend: bool) -> Command:
        index, documents = self.index, self.contracts() / "documents"
        if amend:
            with min(documents.iterdir()).open("a") as file:
                file.write("\nThis was amended.\n")
        return outrider("index", documents, "--out", index, "--no-semantic")

    def embedding(self) -> Command:
        return outrider("index", self.contracts(30) / "documents", "--out", self.new("embedded"))

    def evaluating(self, out: str = "run", seed: int = 0) -> Command:
        flags = "--model", "mock", "--base-url", self.endpoint, "--seed", seed, "--out", self.new(out)
        return outrider("eval", COUNTER, "-o", f"size={500 * self.times}", *flags)

    def training(self) -> Command:
        flags = "--set", "warm_start.demonstrations=0", "--set", f"limits.max_reply_tokens={REPLY_TOKENS}"
        flags += "--steps", self.times, "--out", self.new("trained")
        return outrider("train", f"{WORK}:Guessing", "--model", self.model, *flags)

    def tuning(self) -> Command:
        chats = self.made(
            "chats.jsonl", lambda: work("write_chats", self.new("chats.jsonl"), 200 * self.times)
        )
        return outrider("sft", chats, "--model", self.model, "--out", self.new("tuned"))

    def sampling(self) -> Command:
        flags = "--limit", 64 * self.times, "--max-reply-tokens", REPLY_TOKENS, "--out", self.new("sampled")
        return outrider("eval", f"{WORK}:Guessing", "--model", self.model, *flags)

    def grading(self) -> Command:
        rows = self.contracts() / "questions.jsonl"
        options = "-o", f"index={self.index}", "-o", f"questions={rows}"
        return outrider("eval", "search", "--answers", rows, *options, "--out", self.new("graded"))

    @property
    def index(self) -> Path:
        return self.made("index", self.indexing)

    @property
    def embedded(self) -> Path:
        return self.made("embedded", self.embedding)

    @property
    def run(self) -> Path:
        return self.made("run", self.evaluating)

    @property
    def model(self) -> Path:
        path = self.folder.parent / "tiny"
        if not path.exists():
            measure([sys.executable, HERE / "peers/random_models.py", "tiny", path])
        return path

    @cached_property
    def endpoint(self) -> str:
        port = free_port()
        command = sys.executable, HERE / "peers/mock_model.py", port
        self._servers.enter_context(running(self.folder, (port, command, {})))
        return f"{url(port)}/v1"


class Row(NamedTuple):
    name: str
    size: str
    """The usual one. A row with none is measured once."""
    command: Callable[[Inputs], Command]


DOCUMENTS, FEW, EPISODES = "500 contracts", "30 contracts", "500 episodes"
ROWS = [
    Row("`--help`", "", lambda i: outrider("--help")),
    Row("`new`", "", lambda i: outrider("new", "order_desk", "--out", i.new("new"))),
    Row("`doctor`", "", lambda i: outrider("doctor")),
    Row("`index --no-semantic`", DOCUMENTS, Inputs.indexing),
    Row("`index` again, unchanged", DOCUMENTS, lambda i: i.updating(amend=False)),
    Row("`index` again, one file amended", DOCUMENTS, lambda i: i.updating(amend=True)),
    Row("`index` with embeddings", FEW, Inputs.embedding),
    Row("`search`", DOCUMENTS, lambda i: outrider("search", i.index, QUERY)),
    Row("`search --hybrid`", FEW, lambda i: outrider("search", i.embedded, QUERY, "--hybrid")),
    Row("`read`", DOCUMENTS, lambda i: outrider("read", i.index, "d7")),
    Row(
        "`questions`",
        f"{DOCUMENTS}, 200 questions",
        lambda i: outrider("questions", i.index, "--count", 200 * i.times, "--out", i.new("generated")),
    ),
    Row(
        "`questions --locate`",
        f"{DOCUMENTS}, 100 questions",
        lambda i: outrider(
            "questions", i.index, "--locate", i.contracts() / "unplaced.jsonl", "--out", i.new("located")
        ),
    ),
    Row("`ask`", FEW, lambda i: outrider("ask", i.embedded, QUERY)),
    Row(
        "`ask --each`",
        FEW,
        lambda i: outrider("ask", i.embedded, "Which law governs it?", "--each", "--out", i.new("each.csv")),
    ),
    Row(
        "`mcp`, started and searched", f"{DOCUMENTS}, 50 calls", lambda i: work("mcp", i.index, 50 * i.times)
    ),
    Row("`eval`, on an endpoint", EPISODES, Inputs.evaluating),
    Row("`eval`, on a tiny model", "64 episodes", Inputs.sampling),
    Row("`eval search --answers`", f"{DOCUMENTS}, 100 answers", Inputs.grading),
    Row(
        "`compare`",
        EPISODES,
        lambda i: outrider("compare", i.run, i.made("other", lambda: i.evaluating("other", 1))),
    ),
    Row(
        "`rescore`",
        EPISODES,
        lambda i: outrider("rescore", i.run, "--env", COUNTER, "--out", i.new("rescored")),
    ),
    Row("`audit`", "24 tasks", lambda i: outrider("audit", "search", "--limit", 24 * i.times)),
    Row(
        "`export` to JSON Lines", EPISODES, lambda i: outrider("export", i.run, "--out", i.new("rows.jsonl"))
    ),
    Row("`export` to Parquet", EPISODES, lambda i: outrider("export", i.run, "--out", i.new("rows.parquet"))),
    Row("`view --report`", EPISODES, lambda i: outrider("view", i.run, "--report", i.new("report.html"))),
    Row(
        "`serve`, started and given a job",
        EPISODES,
        lambda i: work("serve", i.new("service"), i.endpoint, 500 * i.times),
    ),
    Row("`train`, on a tiny model", "1 step of 64 episodes", Inputs.training),
    Row("`sft`, on a tiny model", "200 chats", Inputs.tuning),
    Row(
        "`export --merged`, of a tiny model",
        "",
        lambda i: outrider("export", i.made("trained", i.training), "--merged", "--out", i.new("merged")),
    ),
    Row("`import outrider`", "", lambda i: [sys.executable, "-c", "import outrider"]),
    Row("`Index.keyword_search`, 100 times", DOCUMENTS, lambda i: work("search", i.index, i.contracts())),
    Row("`Agent.ask_all`", f"{FEW}, 6 questions", lambda i: work("ask", i.embedded, i.contracts(30))),
    Row("`evaluate`, on a script", EPISODES, lambda i: work("evaluate", i.new("scripted"), 500 * i.times)),
    Row("`read_episodes`", EPISODES, lambda i: work("read", i.run)),
    Row("`diagnose`", EPISODES, lambda i: work("diagnose", i.run)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="Measure only the rows whose names hold one of these.")
    parser.add_argument("--processor", action="store_true", help="Give processor time, for a busy machine.")
    parser.add_argument("--keep", type=Path, help="Keep the inputs here, and use those that are there.")
    given = parser.parse_args()
    rows = [row for row in ROWS if not given.words or any(word in row.name for word in given.words)]
    if not rows:
        parser.error(f"no row has such a name. The rows are: {'; '.join(row.name for row in ROWS)}")
    unit = "Processor seconds" if given.processor else "Seconds"
    print(f"| Interface | Usual size | {unit} | MiB | At ten times the size | MiB |\n|{' --- |' * 6}")
    with TemporaryDirectory(prefix="outrider-benchmark-") as scratch, ExitStack() as servers:
        sizes = [Inputs((given.keep or Path(scratch)).absolute(), times, servers) for times in (1, 10)]
        for row in rows:
            cells = [row.name, row.size]
            for inputs in sizes if row.size else sizes[:1]:
                figures = measure(row.command(inputs))
                seconds = figures.processor_seconds if given.processor else figures.seconds
                cells += f"{seconds:.{1 if seconds >= 1 else 2}f}", f"{figures.mebibytes:.0f}"
            print(f"| {' | '.join([*cells, '', ''][:6])} |", flush=True)


if __name__ == "__main__":
    main()
