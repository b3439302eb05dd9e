"""What commands print: results on standard output, and everything else on standard error."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TaskID, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.table import Table

from outrider.core import display
from outrider.core.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value instead of text.")]
SECONDS_BETWEEN_LINES = 20
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Keep text from documents and models from driving the terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def say(text: str = "") -> None:
    print(printable(text))


def print_json(value: Any) -> None:
    from pydantic_core import to_jsonable_python

    print(json.dumps(to_jsonable_python(value), indent=2))


def show(result: display.Shown, json: bool = False) -> None:
    if json:
        print_json(result)
        return
    for block in result.blocks():
        if isinstance(block, str):
            say(block)
        elif block.as_line:
            say("\n".join(block.as_line(*row) for row in block.rows))
        else:
            print_table(block.headers, block.rows)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table whose first column is names and whose others are figures."""
    table = Table(box=None, pad_edge=False)
    for column, header in enumerate(headers):
        table.add_column(header, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    _plain_console(stderr=False).print(table)


@contextmanager
def working() -> Iterator[Progress]:
    """Show log lines and progress. Stray prints, as from a user's tool, go to standard error."""
    console = _plain_console(stderr=True)
    logger, handler = logging.getLogger("outrider"), _LogLines(console)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _output_to_stderr():
            if console.is_terminal:
                columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
                with Bars(*columns, TimeRemainingColumn(), console=console, transient=True) as bars:
                    yield _progress_bars(bars)
            else:
                yield _progress_lines(logger.info)
    finally:
        logger.removeHandler(handler)


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Move the descriptor too, which a tool's subprocess inherits."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _plain_console(stderr: bool) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


class _LogLines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        self.console.print(prefix + printable(record.getMessage()), soft_wrap=True)


def _progress_bars(bars: Bars) -> Progress:
    tasks: dict[str, TaskID] = {}

    def report(label: str, done: int, total: int) -> None:
        if label not in tasks:
            tasks[label] = bars.add_task(label, total=total, completed=done)
        bars.update(tasks[label], completed=done, total=total)
        if done >= total:
            bars.remove_task(tasks.pop(label))

    return report


def _progress_lines(write: Callable[[str], None]) -> Progress:
    """For a log file: a line now and then."""
    began: dict[str, tuple[float, int]] = {}
    last_line = time.monotonic()

    def report(label: str, done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        start, done_at_start = began.setdefault(label, (now, done))
        if done >= total:
            del began[label]
        elif done > done_at_start and now - max(last_line, start) >= SECONDS_BETWEEN_LINES:
            last_line = now
            left = (now - start) * (total - done) / (done - done_at_start)
            # Episodes end in waves, so the first few say nothing about the pace.
            is_known = done - done_at_start >= min(32, total / 10)
            write(
                f"{label}: {done}/{total}" + (f", {timedelta(seconds=round(left))} left" if is_known else "")
            )

    return report
