"""Templates, and how they spell figures, addresses and pages of a list. No template marks text as safe."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import urlencode

from jinja2 import ChoiceLoader, Environment, FileSystemLoader, PrefixLoader, StrictUndefined

from outrider.viewer import charts
from outrider.viewer.episode_index import IndexEntry
from outrider.viewer.privacy import without_addresses
from outrider.viewer.runs import PHASES, ShownRun

STATIC = Path(__file__).with_name("static")
Item = TypeVar("Item")
_ROWS = 50


@cache
def load_templates(panel_folders: tuple[tuple[str, Path], ...]) -> Environment:
    panels = {name: FileSystemLoader(folder / "templates") for name, folder in panel_folders}
    environment = Environment(
        loader=ChoiceLoader([FileSystemLoader(Path(__file__).with_name("templates")), PrefixLoader(panels)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        percent=lambda rate: "–" if rate is None else f"{rate:.1%}",
        ends=lambda interval: (
            "–" if interval is None else " to ".join(f"{100 * end:.1f}" for end in interval)
        ),
        points=lambda difference: _signed(100 * difference, 1),
        signed=_signed,
        figure=lambda value: "–" if value is None else charts.short(value),
        whole="{:,}".format,
        duration=_duration,
        ago=lambda then: f"{_duration(max(1, round(time.time() - then)))} ago",
        words=lambda name: str(name).replace("_", " "),
        phase=lambda name: PHASES.get(name, name),
        without_addresses=without_addresses,
        value=lambda value: json.dumps(value, ensure_ascii=False),
    )
    environment.globals.update(address=address, episode_address=episode_address, geometry=charts)
    for name in environment.list_templates():
        environment.get_template(name)
    return environment


def address(path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
    return f"{path}?{given}" if given else path


def episode_address(run: ShownRun, entry: IndexEntry, page: str = "episode", **query: object) -> str:
    """`query` is the filter of the list that led here. Its names must not clash with the episode's key."""
    key = {"phase": entry.phase, "at": entry.step, "id": entry.task_id, "sample": entry.sample}
    return address(f"/runs/{run.slug}/{page}", **query | key)


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: Sequence[Item]
    number: int
    pages: int
    first: int
    total: int


def page_of(items: Sequence[Item], number: int, size: int = _ROWS) -> Page[Item]:
    """A number past either end gives the nearest page."""
    pages = max(1, math.ceil(len(items) / size))
    number = min(max(number, 1), pages)
    start = (number - 1) * size
    return Page(items[start : start + size], number, pages, start + 1, len(items))


def page_holding(at: int) -> int | None:
    """Return the number of the page that has a list's item, or None for the first, which needs none."""
    return at // _ROWS + 1 if at >= _ROWS else None


def _signed(value: object, digits: int = 2) -> str:
    if not isinstance(value, int | float):
        return "–"
    text = f"{value:+.{digits}f}"
    return text.replace("-", "−") if float(text) else text[1:]


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{1000 * seconds:.0f} ms"
    for size, unit in (86400, "days"), (3600, "h"), (60, "min"):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.3g} s"
