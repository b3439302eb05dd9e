"""A made-up parts store, for when `mcp` is given no server: its tasks, and its server on standard input."""

import random
from collections.abc import Iterator

from outrider import Script, Task, ToolCall
from outrider.corpus.questions import SPLITS, Question

_FINISHES = ("brass", "steel", "copper", "nylon", "zinc", "oak", "rubber", "glass", "carbon", "bronze")
_SHAPES = ("bolt", "hinge", "washer", "spring", "valve", "bracket", "pulley", "gasket", "rivet", "clamp")
_NAMES = [f"{size} {f} {s}" for size in ("small", "medium", "large") for f in _FINISHES for s in _SHAPES]
_chance = random.Random(0)
BINS = {name: f"B{n}" for name, n in zip(_NAMES, _chance.sample(range(1000, 9999), len(_NAMES)), strict=True)}
STOCK = {bin: _chance.randrange(10, 1000) for bin in BINS.values()}


def sample_tasks(split: str) -> Iterator[Task]:
    for number, (part, bin) in enumerate(BINS.items()):
        if SPLITS[max(0, number % 7 - 4)] == split:
            question = Question(
                str(number), f"How many of the {part} are in stock?", "number", str(STOCK[bin])
            )
            yield Task(id=question.id, prompt=question.question, hidden={"question": question, "part": part})


def look_up(part: str) -> Script:
    bin = yield ToolCall(name="find_bin", arguments={"part": part})
    count = yield ToolCall(name="count_bin", arguments={"bin": bin})
    yield count


def _serve() -> None:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations

    server = MCPServer("parts", log_level="WARNING")
    looking_up = server.tool(structured_output=False, annotations=ToolAnnotations(read_only_hint=True))

    @looking_up
    async def find_bin(part: str) -> str:
        """Give the bin that holds a part, such as "small oak bolt"."""
        if (bin := BINS.get(part.strip().lower())) is None:
            raise ToolError(f"there is no part {part!r}")
        return bin

    @looking_up
    async def count_bin(bin: str) -> int:
        """Count the pieces in a bin."""
        if (count := STOCK.get(bin.strip().upper())) is None:
            raise ToolError(f"there is no bin {bin!r}")
        return count

    server.run("stdio")


if __name__ == "__main__":
    _serve()
