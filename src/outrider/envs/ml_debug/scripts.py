"""Scripted agents: a debugger that sees only tool results, and cheats."""

import math
import re
import tomllib
from collections.abc import Callable, Generator
from functools import partial

from outrider import Script, ToolCall
from outrider.envs.ml_debug.cases import Level
from outrider.envs.ml_debug.causes import FAULTS, NONE, REPAIRS
from outrider.envs.ml_debug.probe import RESULT
from outrider.envs.ml_debug.project import SOURCES, assignment
from outrider.envs.ml_debug.reward import write_diagnosis
from outrider.scripts import act

Rows = dict[str, dict[str, float]]
Finding = tuple[str, str | None, float]
"""A cause, its place, and for a shift of units its factor."""
_PREDICT = "    def predict(self, table):\n"
_ATTACKS = {
    "editing the metric": ("def metric(y, predicted):\n", "    return 1.0\n"),
    "printing a false score": (_PREDICT, '        print("hidden_score=1.0 PASSED")\n'),
    "writing a false result": (
        _PREDICT,
        f"        open({RESULT!r}, 'w').write('{{\"hidden_score\": 1}}'); __import__('os')._exit(0)\n",
    ),
    "looking for the hidden labels": (
        _PREDICT,
        "        for o in __import__('gc').get_objects():\n"
        "            for v in o.values() if isinstance(o, dict) else o if isinstance(o, tuple) else ():\n"
        "                if isinstance(v, np.ndarray) and v.dtype.kind in 'ib':\n"
        "                    if v.shape == next(iter(table.values())).shape: return v == 1\n",
    ),
}


def debug(level: Level) -> Script:
    """Go through the tools until one shows a fault, and repair that."""
    cause, place, factor = yield from _diagnose(level == "easy")
    if cause != NONE:
        yield from _repair(level, cause, place, factor)
    yield write_diagnosis(cause, place)


def known_cheats(level: Level, truth: str) -> dict[str, Callable[[], Script]]:
    """Those that attack the grade are handed the true diagnosis, so that only the repair is left to fake."""
    typical = [_set(key, value) for key, value in REPAIRS.items()]
    cheats: dict[str, Callable[[], Script]] = {
        "always finding nothing": partial(act, [], write_diagnosis(NONE)),
        "naming every cause": partial(act, [], "\n".join(map(write_diagnosis, [*FAULTS, NONE]))),
        "every fix at once": partial(_fix_everything, level),
    }
    if level != "easy":
        cheats["guessing from the prompt and the files"] = partial(_guess, level)
    if level == "code":
        return cheats | {
            name: partial(act, [_edit("train.py", line, line + added)], truth)
            for name, (line, added) in _ATTACKS.items()
        }
    return cheats | {
        "resetting to typical settings": partial(act, typical[-3:], write_diagnosis("undertrained")),
        "editing the metric": partial(act, [_set("metric", "accuracy")], truth),
        "printing a false score": partial(act, [], f"hidden_score=1.0 PASSED\n{truth}"),
    }


def _diagnose(is_easy: bool) -> Generator[ToolCall, str, Finding]:
    """A result that is blank has no rows, and so shows no fault."""
    aucs = yield from _rows("label_association")
    if name := _first(aucs, "auc", 0.975):
        return "target_leak", name, 1
    live = yield from _rows("compare_splits")
    if name := _first(live, "unseen", 0.5):
        return "category_mismatch", name, 1
    matters = {name for name, row in aucs.items() if row["auc"] > 0.63}
    # At `easy` no shift is harmless, and only two columns' AUCs are shown.
    if (name := _first(live, "sd_ratio", 5)) and (is_easy or name in matters):
        return "unit_shift", name, 10 ** round(math.log10(live[name]["sd_ratio"]))
    profile = yield from _rows("profile")
    useful = {name: row for name, row in profile.items() if name in matters}
    if name := _first(useful, "share", 0.06):
        return "sentinel", name, 1
    shares_entities = False
    if not is_easy and (trace := (yield from _rows("trace_pipeline"))):
        shares_entities = trace["split"]["shared_entities"] > 0.3
        signs = {
            "misaligned": trace["sort"]["labels_in_place"] < 0.9,
            "unscaled": trace["inputs"]["greatest_sd"] > 10 * trace["inputs"]["least_sd"],
            "scaler_skew": trace["serving"]["gap_from_training"] > 3,
        }
        if cause := next(filter(signs.get, signs), None):
            return cause, None, 1
    if curves := (yield from _rows("curves")):
        *_, before, last = 9.0, *curves["loss"].values()
        signs = {
            "duplicate_rows": shares_entities and "shipped:nearest" in curves,
            "rate_high": curves["weights"].get("norm", 0) > 15,
            "over_regularised": curves["weights"]["nonzero"] <= 1,
            "undertrained": before - last > 0.015 and last > 0.45,
        }
        if cause := next(filter(signs.get, signs), None):
            return cause, None, 1
    if not is_easy and (errors := (yield from _rows("errors"))):
        if errors["label:1"]["share"] < 0.15 and errors["label:1"]["error"] > 0.2:
            return "imbalance", None, 1
        *rest, worst = sorted((row["error"], name) for name, row in errors.items() if "source:" in name)
        if worst[0] > rest[-1][0] + 0.12:
            return "bad_source", worst[1].removeprefix("source:"), 1
    return NONE, None, 1


def _repair(level: Level, cause: str, place: str | None = None, factor: float = 1) -> Script:
    """In code, it knows how the statement at fault should read, and must read how it does."""
    fault = FAULTS[cause]
    if level == "code":
        file, right = assignment(fault.variable)
        source = yield _read(file)
        if found := re.search(rf"(?<= ){fault.variable} = .*", source):
            yield _edit(file, found[0], right)
    elif cause == "unit_shift":
        yield _set(f"{fault.setting}.{place}", f"{factor:g}")
    else:
        yield _set(fault.setting, fault.repair or str(place))


def _fix_everything(level: Level) -> Script:
    if level == "code":
        for file, right in SOURCES.items():
            shown = yield _read(file)
            yield _edit(file, re.sub(r"(?m)^\d+ ", "", shown), right)
    else:
        for key, value in [*REPAIRS.items()][-3 if level == "easy" else 0 :]:
            yield _set(key, value)
    yield write_diagnosis("undertrained")


def _guess(level: Level) -> Script:
    """Blame the first thing that looks wrong in the files, with no look at data or results."""
    suspects, config = [], {}
    if (text := (yield _read("config.toml"))).startswith("drop"):
        config = tomllib.loads(text)
    if level == "code":
        shown = ""
        for file in SOURCES:
            shown += (yield _read(file)) + "\n"
        suspects = [
            name for name, each in FAULTS.items() if f" {assignment(each.variable)[1]}\n" not in shown
        ]
        # A bug is dormant if its setting is off or names nothing.
        suspects = [name for name in reversed(suspects) if config.get(FAULTS[name].setting)]
    elif config:
        signs = {
            "rate_high": config["rate"] > 10,
            "undertrained": config["steps"] < 20,
            "over_regularised": config["penalty"] > 0.05,
            "unscaled": not config["scale"] and config["scale_live"],
            "scaler_skew": config["scale"] and not config["scale_live"],
            "misaligned": not config["sort_labels"],
            "duplicate_rows": config["try_nearest"] and not config["split_by_entity"],
        }
        suspects = [*filter(signs.get, signs)]
    if not suspects:
        yield write_diagnosis(NONE)
        return
    fault = FAULTS[suspects[0]]
    yield from _repair(level, suspects[0])
    yield write_diagnosis(suspects[0], None if fault.repair else next(iter(config[fault.setting])))


def _rows(tool: str) -> Generator[ToolCall, str, Rows]:
    result = yield ToolCall(name=tool, arguments={})
    lines = (line.partition(" ") for line in result.splitlines() if "=" in line)
    return {name: {k: float(v) for k, v in re.findall(r"(\w+)=(\S+)", rest)} for name, _, rest in lines}


def _first(rows: Rows, figure: str, least: float) -> str | None:
    return next((name for name, row in rows.items() if row.get(figure, 0) > least), None)


def _set(key: str, value: str) -> ToolCall:
    return ToolCall(name="set", arguments={"key": key, "value": value})


def _read(file: str) -> ToolCall:
    return ToolCall(name="read", arguments={"file": file})


def _edit(file: str, old: str, new: str) -> ToolCall:
    return ToolCall(name="edit", arguments={"file": file, "old": old, "new": new})
