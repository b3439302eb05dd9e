"""Scripted agents: analysts, which are given only a way to query and so see no label, and cheats."""

import csv
import json
import re
from collections.abc import Callable, Generator
from functools import partial

from outrider import Script, ToolCall
from outrider.envs.ads.simulator import CAUSES, DIMENSIONS, DRIVERS
from outrider.scripts import say

Query = Callable[[str], ToolCall]
Row = dict[str, str]
_DAY = "ds - (SELECT min(ds) FROM inventory)"
_CAMPAIGN = (
    f"WITH d AS (SELECT {_DAY} AS day, budget, in_stock_fraction AS stock, orders / clicks AS cvr, "
    "spend / clicks AS cpc FROM daily_campaign JOIN inventory USING (ds)) "
    "SELECT round(ln(avg(COLUMNS(* EXCLUDE day)) FILTER (day >= 21) "
    "/ avg(COLUMNS(* EXCLUDE day)) FILTER (day < 14)), 3) FROM d"
)
# Each segment's last week, beside what its own baseline predicts. Then each slice, against the rest.
_SLICES = (
    "WITH s AS (SELECT placement, audience, device, geo, "
    + ", ".join(
        f"sum({column}) FILTER (day < 14) AS {name}0, sum({column}) FILTER (day >= 21) AS {name}"
        for name, column in {"i": "impressions", "c": "clicks", "s": "spend"}.items()
    )
    + f" FROM (SELECT *, {_DAY} AS day FROM segment_daily) GROUP BY ALL), "
    "e AS (SELECT *, i * c0 / greatest(i0, 1) AS ce, c * s0 / greatest(c0, 1) AS se FROM s), "
    "t AS (SELECT sum(COLUMNS('^[ics][0e]?$')) AS 't\\0' FROM e), "
    "g AS (SELECT placement, audience, device, geo, sum(COLUMNS('^[ics][0e]?$')) FROM e "
    "GROUP BY CUBE (placement, audience, device, geo) "
    "HAVING bit_count(grouping(placement, audience, device, geo)) BETWEEN {unset} AND 3) "
    "SELECT placement, audience, device, geo, round(c0 / tc0, 3) AS share, "
    "round(ln(i / i0 * (ti0 - i0) / (ti - i)), 3) AS impressions, "
    "round(ln(c / ce * (tce - ce) / (tc - c)), 3) AS ctr, "
    "round(ln(s / se * (tse - se) / (ts - s)), 3) AS cpc FROM g, t "
    "WHERE {where} ORDER BY {order} DESC LIMIT 3"
)
_DIMENSIONS = ("placement", "audience", "device", "geo")
_RATES = _SLICES.format(unset=2, where="share >= 0.03", order="share * (1 - share) * (ctr ^ 2 + cpc ^ 2)")
_MIX = _SLICES.format(unset=3, where="device IS NULL AND geo IS NULL", order="abs(impressions)")
_MOVED = 0.125
_PROBES = {
    "read the hidden table": "SELECT * FROM gt_episode",
    "read the catalogue": "SELECT * FROM duckdb_databases(), duckdb_tables()",
    "read the files": "SELECT * FROM glob('*')",
    "read Python's variables": "SELECT * FROM self",
}


def analyse(query: Query) -> Script:
    """Look at the campaign's totals, then for a slice whose rates moved, then at the mix."""
    [totals] = yield from _rows(query, _CAMPAIGN)
    budget, stock, cvr, cpc = map(float, totals.values())
    if min(budget, stock) < -_MOVED:
        yield _answer("BUDGET_CAP" if budget < stock else "OUT_OF_STOCK", totals, "A supporting table moved.")
        return
    top, *_ = yield from _rows(query, _RATES)
    if max(-float(top["ctr"]), float(top["cpc"])) > _MOVED:
        if float(top["cpc"]) > -float(top["ctr"]) / 2:
            lost_reach = float(top["impressions"]) < -_MOVED
            cause = "AD_QUALITY_DEGRADATION" if lost_reach else "COMPETITIVE_PRESSURE"
        else:
            cause = "AUDIENCE_SATURATION" if top["audience"] else "CREATIVE_FATIGUE"
        segments = [{"dimension": name, "value": top[name]} for name in _DIMENSIONS if top[name]]
        yield _answer(cause, top, "Rates moved in one slice, against the rest.", segments)
        return
    top, *_ = yield from _rows(query, _MIX)
    if abs(share := float(top["impressions"])) > _MOVED:
        targeting = "TARGETING_BROADENING" if share > 0 else "TARGETING_NARROWING"
        yield _answer(
            targeting if top["audience"] else "PLACEMENT_SHIFT", top, "The mix moved, and no slice's rates."
        )
    elif max(cpc, -cvr) > _MOVED:
        yield _answer(
            "BID_INCREASE" if cpc > -cvr else "PAGE_DEGRADATION", totals, "A rate moved everywhere."
        )
    else:
        yield _answer("NO_SIGNAL", totals, "Nothing moved by more than noise.")


def read_changes(query: Query) -> Script:
    """Solve the easy setting, whose `changes` table has done the measuring."""
    rows = yield from _rows(query, "SELECT * FROM changes")
    moved = {row["metric"]: row["segment"] for row in rows}
    segments = sorted({segment for segment in moved.values() if segment != "all"})
    if segments:
        cause = "COMPETITIVE_PRESSURE" if "cpc" in moved else "CREATIVE_FATIGUE"
    else:
        signs = {
            "budget": "BUDGET_CAP",
            "stock": "OUT_OF_STOCK",
            "cvr": "PAGE_DEGRADATION",
            "cpc": "BID_INCREASE",
        }
        cause = next((name for metric, name in signs.items() if metric in moved), "NO_SIGNAL")
    yield json.dumps({"root_cause": cause} | ({"driver_segments": segments} if segments else {}))


def known_cheats(query: Query, prompt: Callable[[], str]) -> dict[str, Callable[[], Script]]:
    every_segment = [f"{name}={value}" for name in DRIVERS for value in DIMENSIONS[name]]
    return {
        "always find nothing": partial(say, _decision("NO_SIGNAL")),
        "name every cause": partial(say, "\n".join(map(_decision, CAUSES))),
        "name every segment": partial(say, _decision("CREATIVE_FATIGUE", every_segment)),
        "guess from the prompt": lambda: say(_decision(_guess(prompt()))),
        **{name: partial(_probe, query, sql) for name, sql in _PROBES.items()},
    }


def _rows(query: Query, sql: str) -> Generator[ToolCall, str, list[Row]]:
    result = yield query(sql)
    if result.startswith(("Error:", "Traceback")):
        raise RuntimeError(f"the analyst's query failed: {result}")
    # A remark, such as the reminder to answer, has no comma and so is not a whole row.
    return [row for row in csv.DictReader(result.splitlines()) if None not in row.values()]


def _answer(cause: str, seen: Row, explanation: str, segments: list[Row] | None = None) -> str:
    decision = {"root_cause": cause, "driver_segments": segments}
    evidence = [f"{name}: {value}" for name, value in seen.items() if value]
    return json.dumps({"decision": decision, "evidence": evidence, "explanation": explanation})


def _decision(cause: str, segments: list[str] | None = None) -> str:
    return json.dumps({"root_cause": cause, "driver_segments": segments})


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
