"""The inputs, environments and Python calls of benchmarks/interfaces.py, which runs each in a process."""

import asyncio
import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice, product
from pathlib import Path
from random import Random

import outrider
from outrider import Environment, Episode, Reward, ScriptedPolicy, Task, ToolCall, tool

SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprtvz", "aiou")]


class Counting(Environment):
    """The three turns that peers/mock_model.py plays."""

    size: int = 500

    def tasks(self, split: str) -> Iterator[Task]:
        return (Task(id=str(n), prompt=f"Add 3, then read count {n}.") for n in range(self.size))

    @tool
    def increment_counter(self, count: int) -> str:
        """Add to the count."""
        return "Added."

    @tool
    def get_counter_value(self) -> str:
        """Read the count."""
        return "6"

    def score(self, episode: Episode) -> Reward:
        right = Random(f"{self.task.id} {self.rollout.seed}").random() < 0.7
        return Reward(value=float(right), success=right)


class Guessing(Environment):
    """A random model's replies earn unequal rewards here, so that every group is trained on."""

    max_turns = 1

    def tasks(self, split: str) -> Iterator[Task]:
        size = 16 if split == "dev" else 640
        return (
            Task(id=f"{split}-{n}", prompt=f"Write many letters for {split} task {n}.") for n in range(size)
        )

    def score(self, episode: Episode) -> Reward:
        letters = sum(map(str.isalpha, episode.messages[-1].content))
        return Reward(value=letters / 24, success=letters > 8)


def write_contracts(folder: str, count: str) -> None:
    """Write the sample's kind of contract under more names, and a question about every fifth."""
    from outrider.envs.search.sample import draft_contract

    (documents := Path(folder, "documents")).mkdir(parents=True)
    dice, rows = Random(0), []
    names = dice.sample(["".join(parts).title() for parts in product(SYLLABLES, repeat=3)], 2 * int(count))
    names[0] = "Badoki"
    for number, parties in enumerate(zip(names[::2], names[1::2], strict=True)):
        contract = draft_contract(dice, (f"{parties[0]} Freight LLC", f"{parties[1]} Foods Corp"))
        (documents / contract.name).write_text(contract.text)
        if number % 5 == 0:
            asked = dice.choice([each for each in contract.questions if each.kind not in ("absent", "yesno")])
            row = {"question": asked.question, "answer": asked.answer}
            rows.append((row, row | {"document": contract.name, "evidence": asked.evidence}))
    for name, lines in zip(("unplaced.jsonl", "questions.jsonl"), zip(*rows, strict=True), strict=True):
        Path(folder, name).write_text("".join(f"{json.dumps(row)}\n" for row in lines))


def write_chats(path: str, count: str) -> None:
    with Path(path).open("w") as file:
        for number in range(int(count)):
            turns = ("user", f"What is twice {number}?"), ("assistant", f"It is {2 * number}.")
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file
            )


def questions_in(contracts: str) -> list[str]:
    return [
        json.loads(line)["question"] for line in Path(contracts, "questions.jsonl").read_text().splitlines()
    ]


@contextmanager
def timed() -> Iterator[None]:
    start, used = time.perf_counter(), time.process_time()
    yield
    print(f"\nseconds: {[time.perf_counter() - start, time.process_time() - used]}", flush=True)


def search(index: str, contracts: str) -> None:
    from outrider.corpus import Index

    questions = list(islice(cycle(questions_in(contracts)), 100))
    with timed(), Index(index) as opened:
        assert all(opened.keyword_search(question) for question in questions)


def ask(index: str, contracts: str) -> None:
    with outrider.Agent(index) as agent, timed():
        assert not all(answer.abstained for answer in agent.ask_all(questions_in(contracts)))


def evaluate(out: str, count: str) -> None:
    script = [
        ToolCall(name="increment_counter", arguments={"count": 3}),
        ToolCall(name="get_counter_value"),
        "6",
    ]
    call = outrider.evaluate
    with timed():
        assert not call(Counting, ScriptedPolicy(script), out, options={"size": int(count)}).errors


def read(run: str) -> None:
    call = outrider.read_episodes
    with timed():
        assert sum(episode.turns for episode in call(run))


def diagnose(run: str) -> None:
    call = outrider.diagnose
    with timed():
        call(run)


def mcp(index: str, calls: str) -> None:
    from outrider.envs.mcp_tools import McpTools

    async def session() -> None:
        command = shlex.join([str(Path(sys.executable).with_name("outrider")), "mcp", index])
        server = await McpTools.connect(command, variables={"PYTHONPATH": ":".join(sys.path)})
        [found] = (each for each in server.tools() if each.name == "keyword_search")
        for number in range(int(calls)):
            assert await found.function(query=f"notice of {number} days to end the agreement")
        await server.close()

    asyncio.run(session())


def serve(folder: str, endpoint: str, count: str) -> None:
    from peers.processes import free_port, outrider_server, running, url

    from outrider.service import Client

    Path(folder).mkdir()
    flags = "-o", f"size={count}", "--model", "mock", "--base-url", endpoint
    server = outrider_server(port := free_port(), f"{Path(__file__).resolve()}:Counting", *flags)
    with running(Path(folder), server), Client(url(port)) as client:
        assert sum(bool(each.reward) for each in client.episodes(client.submit("Counting"))) == int(count)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
