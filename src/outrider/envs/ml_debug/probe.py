"""Runs a project, and measures it for the tools.

A sandbox runs this file too, so it needs only NumPy. Edited code can falsify all that it returns, which is
why the grader takes only predictions from it, and keeps their labels.
"""

import builtins
import json
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

Table = dict[str, np.ndarray]
Row = tuple[str, dict[str, float]]
JOB, RESULT = "job.pickle", "result.json"
_compile = lru_cache(128)(compile)


class Job(NamedTuple):
    sources: Mapping[str, str]
    config: Mapping[str, Any]
    labelled: Table
    live: Table
    is_brief: bool = False


def predict(job: Job) -> list[bool]:
    with np.errstate(all="ignore"):
        return list(np.asarray(_load(job).Pipeline(job.labelled, job.config).predict(job.live)).tolist())


def inspect(job: Job) -> dict[str, str]:
    """Give each tool's result. Columns are measured after the project's cleaning, so that a repair shows."""
    with np.errstate(all="ignore"):
        train = _load(job)
        run = train.Pipeline(job.labelled, job.config)
        columns, out, labels = run.columns, run.held_out, run.table["label"]
        numbers = {name: values for name, values in columns.items() if values.dtype.kind != "U"}
        live, predicted = train.clean(job.live, job.config, live=True), run.model.predict(run.x)
        most = 2 if job.is_brief else 5

        def extremes(rows: Iterable[Row], key: Callable[[dict[str, float]], float]) -> list[Row]:
            return sorted(rows, key=lambda row: -key(row[1]))[:most]

        parts = {"training": ~out, "validation": out}
        scores = {name: train.metric(run.y[rows], predicted[rows]) for name, rows in parts.items()}
        shipped = f"shipped:{type(run.model).__name__.lower()}", scores
        # A nearest neighbour recalls its own rows, so its errors would show nothing.
        weights, is_wrong = run.linear.w, run.linear.predict(run.x) != labels
        reports: dict[str, list[Row]] = {
            "profile": extremes(
                ((name, _profile(values)) for name, values in numbers.items()), lambda row: row["share"]
            ),
            "compare_splits": extremes(
                ((name, _compare(values, live[name])) for name, values in columns.items()), _distance
            ),
            "label_association": extremes(
                ((name, {"auc": auc(values, labels)}) for name, values in numbers.items()),
                lambda row: row["auc"],
            ),
            "trace_pipeline": _trace(run),
            "curves": [
                ("loss", {f"step{step}": loss for step, loss in run.linear.losses.items()}),
                ("weights", {"nonzero": np.count_nonzero(weights), "norm": float(np.linalg.norm(weights))}),
                *[shipped] * (not job.is_brief),
            ],
            "errors": [
                (f"{name}:{value}", {"share": rows.mean(), "error": is_wrong[rows].mean()})
                for name in ("label", "source")
                for value in np.unique(run.table[name])
                for rows in [run.table[name] == value]
            ],
            "run": [shipped, ("live", {"predicted_positive": np.mean(run.predict(job.live))})],
        }
    return {tool: "\n".join(_line(*row, job.is_brief) for row in rows) for tool, rows in reports.items()}


def auc(values: np.ndarray, labels: np.ndarray) -> float:
    """The area under the ROC curve, in the better direction. Missing values are left out."""
    positives, negatives = (np.sort(values[~np.isnan(values) & (labels == label)]) for label in (1, 0))
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    area = float(below.mean() / 2 / len(negatives))
    return max(area, 1 - area)


def _load(job: Job) -> ModuleType:
    """Leave `sys.modules` alone, since many projects run at once in one process."""
    modules: dict[str, ModuleType] = {}

    def find(name: str, *rest: Any, **named: Any) -> ModuleType:
        return modules.get(name) or __import__(name, *rest, **named)

    for name in "features", "train":
        module = ModuleType(name)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": find}
        exec(_compile(job.sources[f"{name}.py"], f"{name}.py", "exec"), vars(module))
        modules[name] = module
    return modules["train"]


def _profile(values: np.ndarray) -> dict[str, float]:
    known = values[~np.isnan(values)]
    distinct, counts = np.unique(known, return_counts=True)
    top = {"commonest": distinct[counts.argmax()], "share": counts.max() / len(values)}
    return top | {"mean": known.mean(), "sd": known.std(), "missing": 1 - len(known) / len(values)}


def _compare(labelled: np.ndarray, live: np.ndarray) -> dict[str, float]:
    if labelled.dtype.kind == "U":
        return {"unseen": 1 - np.isin(live, labelled).mean()}
    spread = np.nanstd(labelled)
    return {"sd_ratio": np.nanstd(live) / spread, "shift": (np.nanmean(live) - np.nanmean(labelled)) / spread}


def _distance(row: dict[str, float]) -> float:
    return 3 * row["unseen"] if "unseen" in row else float(abs(np.log(row["sd_ratio"])) + abs(row["shift"]))


def _trace(run: Any) -> list[Row]:
    out, entities, spreads = run.held_out, run.table["entity"], run.x.std(axis=0)
    shared = np.isin(entities[out], entities[~out]).mean()
    return [
        ("sort", {"rows": len(out), "labels_in_place": np.mean(run.rows == run.label_rows)}),
        ("split", {"training": np.sum(~out), "validation": np.sum(out), "shared_entities": shared}),
        ("inputs", {"count": len(spreads), "least_sd": spreads.min(), "greatest_sd": spreads.max()}),
        ("serving", {"gap_from_training": np.abs(run.encoder.for_serving(run.columns) - run.x).max()}),
    ]


def _line(name: str, figures: Mapping[str, float], is_brief: bool) -> str:
    left_out = ("mean", "sd", "missing", "shift", "norm") if is_brief else ()
    shown = (f"{key}={float(f'{value:.3g}'):g}" for key, value in figures.items() if key not in left_out)
    return " ".join([name, *shown])


if __name__ == "__main__":
    action = {"predict": predict, "inspect": inspect}[sys.argv[1]]
    Path(RESULT).write_text(json.dumps(action(Job(*pickle.loads(Path(JOB).read_bytes())))))
