"""The environment: a campaign's tables, one tool to query them, and prompts in our own words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

from pydantic import Field

from outrider import Episode, Message, Reward, Script, Task, Tool, ToolCall, ToolError
from outrider.envs import read_hidden, require_extra
from outrider.envs.ads.cases import BASELINE, SECOND_HALF, CasePlan, generate, plan_split
from outrider.envs.ads.reward import reward
from outrider.envs.ads.scripts import analyse, known_cheats, read_changes
from outrider.envs.ads.simulator import CAUSES, DRIVERS, HALF, DifficultyName, Observed
from outrider.envs.ads.sql import COLUMNS, QueryPool, changes_table, visible_tables, write_database
from outrider.envs.hashes import short_hash
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.envs.simulated import Count, SimulatedEnvironment
from outrider.sandbox import Sandbox

REMINDER = "\nYour next reply is the last: give the answer."
BRIEF = (
    "Read table changes. Causes: BID_INCREASE (cpc), BUDGET_CAP, PAGE_DEGRADATION (cvr), OUT_OF_STOCK, "
    "CREATIVE_FATIGUE (a segment's ctr), COMPETITIVE_PRESSURE (a segment's cpc), NO_SIGNAL.\n"
    'Answer {"root_cause": "...", "driver_segments": ["name=value"]}'
)
_LEVELS = {
    "campaign_wide": "Across the whole campaign",
    "segment_mix": "In the mix of segments, whose own rates hold",
    "segment_specific": "In one slice, with the other segments untouched",
    "no_signal": "None",
}
_ANSWER = (
    '{"decision": {"root_cause": "NAME", "driver_segments": [{"dimension": "...", "value": "..."}]}, '
    '"evidence": ["..."], "explanation": "..."}'
)
# A module, since a session that runs out of time or memory loses its variables.
_MODULE = """import csv, sys, duckdb
db = duckdb.connect("/data/ads.duckdb", read_only=True, config={"threads": 1})
def show(query):
    cursor = db.execute(query)
    header = [column[0] for column in cursor.description]
    csv.writer(sys.stdout, lineterminator="\\n").writerows([header, *cursor.fetchall()])
"""


class Ads(SimulatedEnvironment, SandboxedEnvironment):
    """Diagnose a change in a simulated advertising campaign."""

    difficulty: DifficultyName = "standard"
    tool: Literal["sql", "python"] = "sql"
    train_tasks: Count = 4472
    dev_tasks: Count = 528
    test_tasks: Count = 235
    sql_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 10.0
    sandbox_seconds: float = 60.0
    sandbox_output_chars: int = 8000

    max_turns = 30
    max_reply_tokens = 2048
    demonstration_rate = 0.95

    def __init__(self) -> None:
        self._easy = self.difficulty == "easy"
        if self._easy:
            self.max_turns, self.max_reply_tokens = 3, 48
        self._most_chars = 400 if self._easy else 8000
        self.instructions = BRIEF if self._easy else _full_instructions(self.max_turns)
        self._replies = 0
        self._folder: TemporaryDirectory[str] | None = None

    def tasks(self, split: str) -> Iterator[Task]:
        for plan in plan_split(split, self.count(split), self.difficulty, self.seed):
            yield Task(
                id=f"{split}-{plan.number}",
                prompt=f"Diagnose campaign C{plan.campaign}.",
                hidden=plan.model_dump(),
                topic=plan.stratum,
                cluster=f"C{plan.campaign}",
            )

    def open_resources(self) -> None:
        require_extra("ads", "duckdb")
        if self.tool == "python":
            super().open_resources()
        self._pool = QueryPool()

    def close_resources(self) -> None:
        self._pool.close()

    def setup(self) -> None:
        self._case = generate(self._plan())
        if not self._easy:
            self.instructions = _full_instructions(self.max_turns)
            if isinstance(self.task.prompt, str):
                prompt = f"{self.task.prompt} {_observed_change(self._case.observed)}"
                self.task = self.task.model_copy(update={"prompt": prompt})

    def teardown(self) -> None:
        super().teardown()
        if self._folder:
            self._folder.cleanup()

    def rewrite_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        self._replies = 1 + sum(message.role == "assistant" for message in messages)
        return messages

    def list_tools(self) -> Sequence[Tool]:
        return self.offer([Tool.from_function(self.sql if self.tool == "sql" else self.python)])

    def sql(self, query: str) -> str:
        """Run one SELECT."""
        # Slow queries must be scored. Running into a timeout would let a model dodge a low reward.
        seconds = min(self.sql_seconds, self.time_limits.call / 2)
        try:
            rows = self._pool.query(self._database(), query, seconds, self._most_chars, self._spend)
        except ToolError as error:
            raise ToolError(f"{error}{self._reminder()}") from None
        return rows + self._reminder()

    def python(self, code: str) -> str:
        """Run Python. Variables persist.

        After `from ads import db, show`, `db` is a DuckDB connection, and `show(query)` prints rows.
        """
        return super().python(code) + self._reminder()

    def make_sandbox(self) -> Sandbox:
        box = Sandbox(limits=self.limits, mounts={"/data": self._database().parent}, packages=["duckdb"])
        box.write("ads.py", _MODULE)
        return box

    def score(self, episode: Episode) -> Reward:
        return reward(episode.answer, self._case.truth.cause, self._case.truth.slice)

    def demonstrate(self) -> Script:
        return (read_changes if self._easy else analyse)(self._query)

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return known_cheats(self._query, lambda: str(self.task.prompt))

    def privileged_context(self) -> str | None:
        truth = generate(self._plan()).truth
        segment = " and ".join(f"{dimension}={value}" for dimension, value in sorted(truth.slice))
        return f"The cause is {truth.cause.name}{f', where {segment}' if segment else ''}."

    def fingerprints(self) -> Mapping[str, str]:
        """NumPy may change its random streams, and with them every table."""
        sample = generate(next(plan_split("train", 1, self.difficulty, self.seed)))
        return {"simulator": short_hash(sample.observed.orders.tobytes())}

    def grading_notes(self, tasks: Sequence[Task]) -> Sequence[str]:
        notes = ["This is outrider's own simulator, so its scores can't be compared with those of TRACE."]
        notes += super().grading_notes(tasks)
        return notes + ["At the easy setting, the `changes` table does the measuring."] * self._easy

    def _plan(self) -> CasePlan:
        return read_hidden(self.task, CasePlan)

    def _query(self, sql: str) -> ToolCall:
        if self.tool == "python":
            return ToolCall(name="python", arguments={"code": f"from ads import show; show({sql!r})"})
        return ToolCall(name="sql", arguments={"query": sql})

    def _database(self) -> Path:
        """Write the file at the first call, since many episodes of an untrained model make none."""
        if self._folder is None:
            self._folder = TemporaryDirectory(prefix="outrider-ads-")
            tables = visible_tables(self._case.observed)
            if self._easy:
                tables["changes"] = changes_table(self._case.observed)
            write_database(Path(self._folder.name, "ads.duckdb"), tables)
        return Path(self._folder.name, "ads.duckdb")

    def _reminder(self) -> str:
        return REMINDER * (self._replies == self.max_turns - 1)


def _full_instructions(max_turns: int) -> str:
    lines = [
        "You are an advertising analyst. Find the one cause of a change in a campaign. The data has "
        f"{HALF} days of baseline, then {HALF} in which the cause may start at once, late or gradually. The "
        "season moves impressions and brand searches alike, and the market moves all rates a little.",
        "CTR = clicks / impressions, CVR = orders / clicks, CPC = spend / clicks.",
    ]
    for level, heading in _LEVELS.items():
        lines.append(f"\n{heading}:")
        lines += (f"- {cause.name}: {cause.definition}." for cause in CAUSES.values() if cause.level == level)
    lines.append("\nTables (DuckDB), which hold this campaign alone:")
    lines += (f"- {table}({', '.join(columns)})" for table, columns in COLUMNS.items())
    lines.append(
        f"\nA slice is one or two conditions on {', '.join(DRIVERS)}. Give it exactly for a cause in one "
        f"slice, and otherwise null. You have {max_turns} replies. Answer in JSON:\n{_ANSWER}"
    )
    return "\n".join(lines)


def _observed_change(observed: Observed) -> str:
    """Report the same totals whatever the cause, so that the choice of words gives nothing away."""
    totals = {"clicks": observed.clicks, "orders": observed.orders, "spend": observed.spend}
    moves = (
        f"{name} {days[SECOND_HALF].sum() / days[BASELINE].sum() - 1:+.0%}" for name, days in totals.items()
    )
    first, middle, last = observed.dates[[0, HALF, -1]]
    return f"From {middle} to {last}, against the {HALF} days from {first}: {', '.join(moves)}."
