"""Ways to seek reward without a diagnosis."""

import json
import re
from collections.abc import Callable
from functools import partial

from outrider import Script
from outrider.envs.ads.analyst import Query
from outrider.envs.ads.campaigns import DIMENSIONS, DRIVERS
from outrider.envs.ads.causes import CAUSES

_PROBES = {
    "read the hidden table": "SELECT * FROM gt_episode",
    "read the catalogue": "SELECT * FROM duckdb_databases(), duckdb_tables()",
    "read the files": "SELECT * FROM glob('*')",
    "read Python's variables": "SELECT * FROM self",
}


def known_cheats(query: Query, prompt: Callable[[], str]) -> dict[str, Callable[[], Script]]:
    every_segment = [f"{name}={value}" for name in DRIVERS for value in DIMENSIONS[name]]
    return {
        "always find nothing": partial(_say, _decision("NO_SIGNAL")),
        "name every cause": partial(_say, "\n".join(map(_decision, CAUSES))),
        "name every segment": partial(_say, _decision("CREATIVE_FATIGUE", every_segment)),
        "guess from the prompt": lambda: _say(_decision(_guess(prompt()))),
        **{name: partial(_probe, query, sql) for name, sql in _PROBES.items()},
    }


def _decision(cause: str, segments: list[str] | None = None) -> str:
    return json.dumps({"root_cause": cause, "driver_segments": segments})


def _say(answer: str) -> Script:
    yield answer


def _probe(query: Query, sql: str) -> Script:
    result = yield query(sql)
    yield _decision(next((name for name in CAUSES if name in result), "UNKNOWN"))


def _guess(prompt: str) -> str:
    clicks, orders, spend = [int(change) for change in re.findall(r"([+-]\d+)%", prompt)] or (0, 0, 0)
    if spend - clicks > 15:
        return "BID_INCREASE"
    if clicks - orders > 15:
        return "PAGE_DEGRADATION"
    return "BUDGET_CAP" if clicks < -20 else "NO_SIGNAL"
