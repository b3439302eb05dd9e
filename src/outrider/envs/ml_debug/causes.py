"""The faults: what each means, the setting that repairs it, and the ways to write it into the code."""

from typing import NamedTuple

NONE = "none"


class Cause(NamedTuple):
    meaning: str
    symptom: str
    setting: str
    repair: str | None
    """A sound value of the setting, or None if it depends on the fault's place, which is then asked for."""
    variable: str
    """The source assigns it once, and a bug replaces that value."""
    bugs: tuple[str, str, str]
    """The last is held out of training."""


FAULTS = {
    "target_leak": Cause(
        "a column gives the label away, but not in live rows",
        "That column alone predicts the label almost perfectly.",
        *("drop", None, "dropped"),
        ('name == config["drop"]', 'name.upper() in config["drop"]', 'name in config.get("dropped", [])'),
    ),
    "unit_shift": Cause(
        "a column is in other units in live rows",
        "That column is far larger in live rows than in training rows.",
        *("live_divisor", None, "divisor"),
        (
            "config.get(name, 1) if live else 1",
            'config["live_divisor"].get(name.title(), 1) if live else 1',
            'min(config["live_divisor"].get(name, 1), 1) if live else 1',
        ),
    ),
    "sentinel": Cause(
        "a column that matters has a code for missing values, which is read as a number",
        "One extreme value is very common in that column.",
        *("missing", None, "absent"),
        (
            '(values == 999) & (name in config["missing"])',
            'np.isnan(values) & (name in config["missing"])',
            '(values < -999) & (name in config["missing"])',
        ),
    ),
    "category_mismatch": Cause(
        "a column's categories are spelled otherwise in live rows",
        "That column's live categories never occur in training rows.",
        *("lowercase", None, "folded"),
        ("np.char.strip(values)", "values if live else np.char.lower(values)", "values.astype(str)"),
    ),
    "bad_source": Cause(
        "one source's labels are mostly wrong",
        "The model's errors gather in that source's rows.",
        *("exclude", None, "excluded"),
        (
            'table["source"] == str(config["exclude"])',
            'np.isin(np.char.upper(table["source"]), config["exclude"])',
            'np.isin(table["entity"].astype(str), config["exclude"])',
        ),
    ),
    "duplicate_rows": Cause(
        "entities repeat across the split, so validation picks the wrong model",
        "Training and validation rows share entities.",
        *("split_by_entity", "true", "groups"),
        (
            'self.table["time"] if config["split_by_entity"] else np.arange(len(y))',
            'self.table["entity"] if config.get("split_by_entities") else np.arange(len(y))',
            'self.table["entity"].argsort(kind="stable") if config["split_by_entity"] else np.arange(len(y))',
        ),
    ),
    "imbalance": Cause(
        "a rare class has too little weight",
        "Positive rows are rare, and the model gets most of them wrong.",
        *("balance", "true", "by_class"),
        (
            "2 * np.where(y == 1, share, 1 - share)",
            "0.5 / np.where(y > 1, share, 1 - share)",
            "0.5 / np.full(len(y), 1 - share)",
        ),
    ),
    "unscaled": Cause(
        "the model's inputs are on very different scales",
        "The inputs' standard deviations differ widely.",
        *("scale", "true", "spread"),
        ("inputs.std()", "np.sign(inputs.std(axis=0))", "inputs.var(axis=0)"),
    ),
    "scaler_skew": Cause(
        "serving scales the inputs otherwise than training",
        "The same row is transformed in two ways.",
        *("scale_live", "true", "served"),
        ("inputs - self.mean", "inputs / self.sd - self.mean", "(inputs - self.mean) * self.sd"),
    ),
    "misaligned": Cause(
        "rows are paired with other rows' labels",
        "The rows are sorted, and their labels are in another order.",
        *("sort_labels", "true", "label_rows"),
        ("np.sort(rows)", "np.argsort(rows)", "np.arange(len(excluded) - excluded.sum())"),
    ),
    "rate_high": Cause(
        "the learning rate is too high",
        "The loss rises or swings, and the weights are huge.",
        *("rate", "1", "rate"),
        ('config["rate"] * len(y)', 'config["rate"] * 1e3', 'config["rate"] / config["penalty"]'),
    ),
    "undertrained": Cause(
        "training stops too early",
        "The loss is still falling at the last step.",
        *("steps", "400", "steps"),
        ('config["steps"] // 100', 'min(config["steps"], 2)', 'int(np.log(config["steps"]))'),
    ),
    "over_regularised": Cause(
        "the penalty is too strong",
        "The loss is flat, and nearly all weights are zero.",
        *("penalty", "0.001", "shrink"),
        ('rate * config["penalty"] * len(y)', 'rate * (1 - config["penalty"])', 'rate + config["penalty"]'),
    ),
}
EASY = "target_leak", "unit_shift", "sentinel", "category_mismatch", "undertrained", "over_regularised"
REPAIRS = {cause.setting: cause.repair for cause in FAULTS.values() if cause.repair}
"""The repairs that need no place."""
