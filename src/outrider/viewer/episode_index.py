"""A side index of a run's episodes, for filtering and paging. It lives in a temporary file."""

import json
import re
import sqlite3
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

from outrider.core.episode import Episode, EventKind
from outrider.corpus.language import LETTER
from outrider.viewer.database import RunDatabase, Stamp
from outrider.viewer.panel import Panel

Outcome = Literal["success", "failure", "error"]
STAGES: tuple[str, ...] = get_args(EventKind)
_PREVIEW_CHARACTERS = 160
ORDERS = {
    "latest": "step DESC, task_id, sample",
    "earliest": "step, task_id, sample",
    "lowest reward": "reward NULLS LAST",
    "highest reward": "reward DESC",
    "most turns": "turns DESC",
}
Count = Annotated[int, Field(ge=0, lt=2**31)]
_BATCH = 64
_LONGEST_STRIDE = 1 << 24
_CHOICES = "outcome", "stop", "topic"
_UNSPACED = re.compile(f"({LETTER})")
_COLUMNS = "rowid, phase, step, task_id, sample, episode"
_KEY = "phase = ? AND step = ? AND task_id = ?"


class IndexEntry(NamedTuple):
    """`id` is the episode's row in the run's database. `stages` holds seconds, as JSON."""

    id: int
    phase: str
    step: int
    task_id: str
    sample: int
    topic: str | None
    cluster: str | None
    outcome: Outcome
    stop: str
    reward: float | None
    turns: int
    prompt_tokens: int
    completion_tokens: int
    stages: str
    prompt: str
    answer: str


_SCHEMA = f"""
PRAGMA journal_mode = OFF;
PRAGMA cache_size = -16000;
DROP TABLE IF EXISTS entries;
DROP TABLE IF EXISTS words;
CREATE TABLE entries (id INTEGER PRIMARY KEY, {", ".join(IndexEntry._fields[1:])});
-- One for each order, holding all that a filter asks: a list then needs no sort and no row.
CREATE INDEX latest ON entries (phase, step DESC, task_id, sample, outcome, stop, topic);
CREATE INDEX earliest ON entries (phase, step, task_id, sample, outcome, stop, topic);
CREATE INDEX by_reward ON entries (phase, reward, step, task_id, outcome, stop, topic);
CREATE INDEX by_turns ON entries (phase, turns, step, task_id, outcome, stop, topic);
CREATE INDEX choices ON entries (phase, outcome, stop, topic, step, task_id);
CREATE VIRTUAL TABLE words USING fts5(text, content='', columnsize=0, tokenize='porter unicode61');
"""


class Filter(BaseModel):
    """`text` finds the episodes that have all its words, in any message, call or error."""

    model_config = ConfigDict(frozen=True)

    phase: str | None = None
    outcome: Outcome | None = None
    stop: str | None = None
    topic: str | None = None
    step: Count | None = None
    task: str | None = None
    text: Annotated[str, Field(max_length=200)] = ""
    order: Literal["latest", "earliest", "lowest reward", "highest reward", "most turns"] = "latest"

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A form sends the fields that were left empty too."""
        return {name: value for name, value in fields.items() if value != ""}

    def within(self, default_phase: str) -> Self:
        return self.model_copy(update={"phase": self.phase or default_phase})

    def query(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


@dataclass
class Totals:
    """One phase's sums. They are kept up as episodes arrive, so that no page has to scan them all."""

    outcomes: Counter[str] = field(default_factory=Counter)
    stops: Counter[str] = field(default_factory=Counter)
    topics: Counter[str] = field(default_factory=Counter)
    steps: Counter[int] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def episodes(self) -> int:
        return self.outcomes.total()

    def add(self, entry: IndexEntry, seconds: dict[str, float], sign: int) -> None:
        self.outcomes[entry.outcome] += sign
        self.stops[entry.stop] += sign
        self.steps[entry.step] += sign
        if entry.topic is not None:
            self.topics[entry.topic] += sign
        for stage, spent in seconds.items():
            self.seconds[stage] += sign * spent
        self.prompt_tokens += sign * entry.prompt_tokens
        self.completion_tokens += sign * entry.completion_tokens

    def copy(self) -> "Totals":
        counts = +self.outcomes, +self.stops, +self.topics, +self.steps
        return Totals(*counts, dict(self.seconds), self.prompt_tokens, self.completion_tokens)


class FilterCounts(NamedTuple):
    """How many episodes each choice of a filter would list, with its other choices as they are."""

    phase: Counter[str]
    outcome: Counter[str]
    stop: Counter[str]
    topic: Counter[str]


class EpisodeIndex:
    """Follows the run's table by row number: a row that is written again gets a later one."""

    def __init__(self, source: RunDatabase) -> None:
        self._source, self._lock = source, threading.RLock()
        self._database = sqlite3.connect("", check_same_thread=False)
        self.revision = 0
        self._start_over()

    def _start_over(self) -> None:
        self._database.executescript(_SCHEMA)
        self._totals: dict[str, Totals] = defaultdict(Totals)
        self._found: tuple[tuple[Filter, int], list[int]] | None = None
        self._last_row: tuple[Any, ...] | None = None
        self._read_to: Stamp = None
        self._checked: Stamp = self._source.stamp()
        self._cursor, self._stride, self.has_backlog = 0, 1, False
        self.unreadable, self.damage = 0, ""
        self.revision += 1

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @property
    def is_behind(self) -> bool:
        return self._read_to != self._source.stamp()

    def read_more(self, panel: Panel) -> bool:
        """Take in one batch of episodes, and say whether there may be more."""
        with self._lock:
            if (stamp := self._source.stamp()) == self._read_to:
                return False
            if stamp != self._checked:
                self._checked = stamp
                if not self._last_row_stands():
                    self._start_over()
            query = f"SELECT {_COLUMNS} FROM episodes WHERE rowid > ? ORDER BY rowid LIMIT {_BATCH}"
            rows, damage = self._source.select(query, self._cursor)
            if rows:
                with self._database:
                    for row in rows:
                        self._add(panel, *row)
                self._last_row, self._cursor, self._stride = rows[-1], rows[-1][0], 1
                self.revision += 1
            if damage:
                # Later pages of the file may be whole, so jump further and further.
                self.damage, self._cursor, self._stride = (
                    damage,
                    self._cursor + self._stride,
                    2 * self._stride,
                )
            self.has_backlog = self._stride < _LONGEST_STRIDE if damage else len(rows) == _BATCH
            if self.has_backlog:
                return True
            self._read_to, self._stride = stamp, 1
            self._cursor = self._last_row[0] if self._last_row else 0
            return False

    def totals(self) -> dict[str, Totals]:
        with self._lock:
            return {phase: totals.copy() for phase, totals in self._totals.items()}

    def find(self, filter: Filter) -> Sequence[int]:
        """List the ids that pass a filter, in its order. Paging repeats a filter, so the last is kept."""
        with self._lock:
            if self._found is None or self._found[0] != (filter, self.revision):
                self._found = (filter, self.revision), self._find(filter)
            return self._found[1]

    def tally(self, filter: Filter) -> FilterCounts:
        """Another phase has other steps, so the filter's step holds only in its own."""
        where, values = _conditions(filter, {"task"})
        if filter.step is not None:
            where, values = f"{where} AND (phase != ? OR step = ?)", [*values, filter.phase, filter.step]
        columns = ", ".join(FilterCounts._fields)
        query = f"SELECT {columns}, count(*) FROM entries INDEXED BY choices WHERE {where} GROUP BY {columns}"
        tally = FilterCounts(Counter(), Counter(), Counter(), Counter())
        with self._lock:
            for *cells, count in self._database.execute(query, values).fetchall():
                row = dict(zip(FilterCounts._fields, cells, strict=True))
                unmet = {name for name, cell in row.items() if getattr(filter, name) not in (None, cell)}
                for name, counts in tally._asdict().items():
                    if unmet <= {name} and row[name] is not None:
                        counts[row[name]] += count
        return tally

    def entries(self, ids: Sequence[int]) -> list[IndexEntry]:
        query = "SELECT entries.* FROM json_each(?) AS wanted JOIN entries ON entries.id = wanted.value"
        return self._entries(f"{query} ORDER BY wanted.key", json.dumps(list(ids)))

    def group(self, phase: str, step: int, task: str) -> list[IndexEntry]:
        return self._entries(f"SELECT * FROM entries WHERE {_KEY} ORDER BY sample", phase, step, task)

    def episode(self, entry: IndexEntry) -> Episode | None:
        """Return None if the run has replaced it since."""
        rows = self._source.select("SELECT episode FROM episodes WHERE rowid = ?", entry.id).rows
        return _parsed(rows[0][0]) if rows else None

    def _last_row_stands(self) -> bool:
        """A run that scored nothing starts over, and uses its row numbers again."""
        if self._last_row is None:
            return False
        query = f"SELECT {_COLUMNS} FROM episodes WHERE rowid = ?"
        return self._source.select(query, self._last_row[0]).rows == [self._last_row]

    def _add(
        self, panel: Panel, id: int, phase: object, step: object, task: object, sample: object, stored: Any
    ) -> None:
        episode = _parsed(stored)
        if (
            episode is None
            or not isinstance(step, int)
            or (task, sample) != (episode.task_id, episode.sample)
        ):
            self.unreadable += 1
            return
        key, totals = (str(phase), step, episode.task_id, episode.sample), self._totals[str(phase)]
        for old in self._entries(f"DELETE FROM entries WHERE {_KEY} AND sample = ? RETURNING *", *key):
            totals.add(old, json.loads(old.stages), -1)
        seconds = _seconds_by_stage(episode)
        entry = IndexEntry(
            id,
            *key,
            topic=episode.topic,
            cluster=episode.cluster,
            outcome=_outcome_of(episode),
            stop=episode.stop.value,
            reward=episode.reward.value if episode.reward else None,
            turns=episode.turns,
            prompt_tokens=episode.prompt_tokens,
            completion_tokens=episode.completion_tokens,
            stages=json.dumps(seconds),
            prompt=_preview(prompt_of(episode, panel)),
            answer=_preview(episode.error or episode.answer or ""),
        )
        totals.add(entry, seconds, 1)
        self._database.execute(f"INSERT INTO entries VALUES ({', '.join('?' * len(entry))})", entry)
        self._database.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (id, _words(episode)))

    def _find(self, filter: Filter) -> list[int]:
        where, values = _conditions(filter, {"phase", "step", "task", *_CHOICES})
        ordered = f"SELECT id FROM entries WHERE {where} ORDER BY {ORDERS[filter.order]}"
        # One JSON array crosses into Python several times faster than a row for each id.
        [(ids,)] = self._database.execute(f"SELECT json_group_array(id) FROM ({ordered})", values)
        return list(json.loads(ids))

    def _entries(self, query: str, *values: object) -> list[IndexEntry]:
        with self._lock:
            return [IndexEntry(*row) for row in self._database.execute(query, values).fetchall()]


def prompt_of(episode: Episode, panel: Panel) -> str:
    asked = next((message.content for message in episode.messages if message.role == "user"), "")
    return parts[0] if (parts := panel.split_prompt(asked)) else asked


def _outcome_of(episode: Episode) -> Outcome:
    if episode.reward is None:
        return "error"
    return "success" if episode.reward.success else "failure"


def _preview(text: str) -> str:
    text = " ".join(text[: 4 * _PREVIEW_CHARACTERS].split())
    return text if len(text) <= _PREVIEW_CHARACTERS else text[: _PREVIEW_CHARACTERS - 1] + "…"


def _seconds_by_stage(episode: Episode) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for event in episode.trace:
        seconds[event.kind] += event.seconds
    return seconds


def _conditions(filter: Filter, names: set[str]) -> tuple[str, list[object]]:
    """Spell in SQL these of a filter's fields, and its text."""
    wanted = filter.model_dump(include=names, exclude_none=True)
    conditions = {f"{'task_id' if name == 'task' else name} = ?": value for name, value in wanted.items()}
    if filter.text.strip():
        words = [word for word in filter.text.replace("\0", " ").split() if re.search(r"[^\W_]", word)]
        # Quoted, a word is never query syntax. The plus keeps SQLite to the index that has the order.
        phrases = " ".join('"' + _spaced(word).replace('"', '""') + '"' for word in words or [""])
        conditions["+id IN (SELECT rowid FROM words WHERE words MATCH ?)"] = phrases
    return " AND ".join(conditions) or "1", list(conditions.values())


def _parsed(stored: Any) -> Episode | None:
    try:
        episode = Episode.model_validate_json(stored)
    except ValueError:
        return None
    parents_come_first = all(
        span.parent is None or 0 <= span.parent < at for at, span in enumerate(episode.spans)
    )
    return episode if parents_come_first and (not episode.reward or episode.reward.is_finite) else None


def _words(episode: Episode) -> str:
    """The instructions are left out: every episode has them."""
    parts = [episode.task_id, episode.error or ""]
    for message in episode.messages:
        if message.role != "system":
            parts += message.reasoning, message.content
            for call in message.tool_calls:
                parts += call.name, *map(str, call.arguments.values())
    return _spaced("\n".join(parts))


def _spaced(text: str) -> str:
    return text if text.isascii() else _UNSPACED.sub(r" \1 ", text)
