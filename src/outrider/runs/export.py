"""Writing a run's episodes as a table, in JSON Lines or Parquet.

Every column keeps one type from the first row to the last, since a reader of JSON Lines guesses types from
the start of the file. So absent text is empty, and what has no fixed shape is JSON text.
"""

import json
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel
from pydantic_core import to_json

from outrider.core.episode import Episode, Span
from outrider.core.errors import OutriderError
from outrider.core.messages import Message
from outrider.runs.episodes import Selection
from outrider.runs.store import Run
from outrider.storage import replacing

_ROWS_IN_A_GROUP = 1024
Rows = Iterator[dict[str, Any]]


class EpisodeExport(BaseModel):
    file: Path
    phase: str
    episodes: int


def export_episodes(
    run: str | Path,
    out: str | Path,
    *,
    phase: str | None = None,
    step: int | None = None,
    tokens: bool = False,
) -> EpisodeExport:
    """Write a new `.jsonl` or `.parquet` file with a row for each episode. `tokens` adds their spans."""
    file = Path(out)
    if (suffix := file.suffix.lower()) not in (".jsonl", ".parquet"):
        raise OutriderError(f"can't tell the format of {file}: end its name with .jsonl or .parquet")
    if suffix == ".parquet" and find_spec("pyarrow") is None:
        raise OutriderError(
            "Parquet needs pyarrow: run `pip install '.[parquet]'` in a clone, or write .jsonl"
        )
    if file.exists():
        raise OutriderError(f"{file} exists: remove it, or choose another --out")
    selection = Selection(Run(run), phase, step)
    # A run that is still going has more by the time that they are written.
    chosen = islice(selection, selection.count)
    rows = (_row(selection.phase, number, episode, tokens) for number, episode in chosen)
    with replacing(file) as new:
        if suffix == ".parquet":
            _write_parquet(rows, new, tokens)
        else:
            new.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
    return EpisodeExport(file=file, phase=selection.phase, episodes=selection.count)


def _row(phase: str, step: int, episode: Episode, tokens: bool) -> dict[str, Any]:
    reward = episode.reward
    return {
        "phase": phase,
        "step": step,
        "task_id": episode.task_id,
        "sample": episode.sample,
        "topic": episode.topic or "",
        "cluster": episode.cluster or "",
        "messages": [_message(message) for message in episode.messages],
        "answer": episode.answer or "",
        "stop": episode.stop.value,
        "error": episode.error or "",
        "reward": reward.value if reward else None,
        "success": bool(reward and reward.success),
        "reward_parts": _text(reward.parts if reward else {}),
        "reward_metrics": _text(reward.metrics if reward else {}),
        "reward_reasons": _text(reward.reasons if reward else {}),
        "turns": episode.turns,
        "bad_calls": episode.bad_calls,
        "prompt_tokens": episode.prompt_tokens,
        "completion_tokens": episode.completion_tokens,
        "seconds": float(episode.seconds),
        "trace": _text(episode.trace),
    } | ({"spans": [_span(span) for span in episode.spans]} if tokens else {})


def _message(message: Message) -> dict[str, str]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return message.model_dump(exclude={"tool_calls"}) | {"tool_calls": _text(calls)}


def _span(span: Span) -> dict[str, Any]:
    return {
        "parent": -1 if span.parent is None else span.parent,
        "ids": span.ids,
        "sampled": span.sampled,
        "logprobs": span.logprobs or [],
        "version": -1 if span.version is None else span.version,
    }


def _text(value: object) -> str:
    return to_json(value).decode()


def _write_parquet(rows: Rows, file: BinaryIO, tokens: bool) -> None:
    arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    text, whole, real, flag = arrow.string(), arrow.int64(), arrow.float64(), arrow.bool_()
    message = dict.fromkeys(["role", "content", "reasoning", "tool_call_id", "tool_calls"], text)
    span = {"parent": whole, "ids": arrow.list_(whole), "sampled": flag}
    span |= {"logprobs": arrow.list_(real), "version": whole}
    not_text = {
        **dict.fromkeys(
            ["step", "sample", "turns", "bad_calls", "prompt_tokens", "completion_tokens"], whole
        ),
        **dict.fromkeys(["reward", "seconds"], real),
        "success": flag,
        "messages": arrow.list_(arrow.struct(message)),
        "spans": arrow.list_(arrow.struct(span)),
    }
    columns = _row("", 0, Episode(task_id=""), tokens)
    schema = arrow.schema({name: not_text.get(name, text) for name in columns})
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        while group := list(islice(rows, _ROWS_IN_A_GROUP)):
            writer.write_table(arrow.Table.from_pylist(group, schema))
