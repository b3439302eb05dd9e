"""A project's tables. A domain gives only names, which say nothing of a column's part."""

from dataclasses import dataclass

import numpy as np

from outrider.envs.ml_debug.probe import Table

LABELLED, LIVE, HIDDEN = 800, 200, 4000
SOURCES = "web", "app", "mail", "phone"
_SOURCE_SHARES = 0.42, 0.24, 0.19, 0.15
_LEVELS = "north south east west", "basic plus gold", "small medium large", "new used old", "red green blue"
# What is predicted, then two columns of categories and twelve of numbers.
DOMAINS = {
    "lending": "which loans default: region plan "
    "income debt age term savings rent score limit cards fees tenure assets",
    "telecoms": "which customers leave: zone tier "
    "calls minutes texts data bill roaming outages lines discount tickets speed months",
    "retail": "which orders come back: store range "
    "price weight items views rating stock margin distance coupons width reviews delay",
    "factories": "which machines fail: site model "
    "heat torque wear pressure noise load voltage cycles oil flow hours current",
    "schools": "which students drop out: campus track "
    "grades credits absences commute loans essays clubs sleep logins quizzes work visits",
    "hotels": "which bookings are cancelled: wing package "
    "nights guests deposit notice rooms meals stays points children floor requests tax",
    "farming": "which crops fail: field seed "
    "rain acidity nitrogen slope shade frost pests depth clay wind acres moisture",
    "shipping": "which cargoes are late: port hull "
    "tonnage draft knots crew fuel swell stops crates queue miles tide cranes",
}
HELD_OUT = "farming", "shipping"


@dataclass(frozen=True)
class Data:
    labelled: Table
    live: Table
    hidden: Table
    hidden_labels: np.ndarray
    numbers: list[str]
    """From the one that matters most to one that does not matter."""
    categories: list[str]
    sources: list[str]
    """From the largest to the smallest."""
    place: str | None
    divisors: dict[str, float]
    """For each column whose units differ in live rows."""

    @property
    def columns(self) -> list[str]:
        return sorted([*self.numbers, *self.categories])


def draw_data(rng: np.random.Generator, domain: str, traits: set[str]) -> Data:
    """`traits` holds the cause, and any of the oddities that `cases.py` names."""
    names, count = DOMAINS[domain].partition(": ")[2].split(), LABELLED + LIVE + HIDDEN
    categories = rng.permutation(names[:2])[: rng.integers(1, 3)].tolist()
    numbers = rng.permutation(names[2:])[: rng.integers(7, 13)].tolist()
    sources, useful = rng.permutation(SOURCES).tolist(), rng.integers(3, 6)
    best, spare, unused = numbers[0], numbers[-2], numbers[-1]
    # Each row copies one of these. A repeated entity keeps its label, which a neighbour can then recall.
    entity = np.arange(count)
    if traits & {"duplicate_rows", "repeats"}:
        entity[:LABELLED] = rng.integers(LABELLED // 3, size=LABELLED)

    values = rng.normal(size=(len(numbers), count))
    weights = np.r_[rng.uniform(1.5, 5), rng.uniform(0.8, 2, useful - 1)] * rng.choice([-1, 1], useful)
    logit, table = weights @ values[:useful] + rng.logistic(size=count), Table()
    for name in categories:
        levels = np.array(_LEVELS[rng.integers(len(_LEVELS))].split())
        drawn = rng.integers(len(levels), size=count)
        # Scaling changes a category's inputs, so one that mattered would leave no project safe without it.
        most = 0 if "standard units" in traits else 3
        strength = rng.uniform(*(3, 6) if "category_mismatch" in traits and not table else (0, most))
        logit += strength * np.linspace(-1, 1, len(levels))[drawn]
        table[name] = levels[drawn][entity]
    share = rng.uniform(*(0.05, 0.08) if traits & {"imbalance", "rare positives"} else (0.35, 0.6))
    labels = (logit > np.quantile(logit, 1 - share))[entity].astype(int)
    values = values[:, entity] + 0.05 * rng.normal(size=values.shape)

    is_live, place, divisors = np.arange(count) >= LABELLED, None, {}
    if "target_leak" in traits:
        place, copied = spare, np.where(is_live, rng.permutation(labels), labels)
        values[-2] = 2 * copied - 1 + rng.uniform(0.3, 0.6) * values[-2]
    if "drift" in traits:
        values[-1] += rng.uniform(0.3, 0.8) * is_live
    for name, column in zip(numbers, values.round(2), strict=True):
        has_units = "standard units" not in traits
        table[name] = (column + rng.uniform(0, 4)) * 10 ** rng.uniform(-1, 3) if has_units else column
    for name, trait in (best, "unit_shift"), (spare, "converted units"):
        if trait in traits:
            divisors[name] = 10.0 ** int(rng.integers(1, 4))
            table[name] = table[name] * np.where(is_live, divisors[name], 1)
    for name, trait in (best, "sentinel"), (unused, "idle sentinel"):
        if trait in traits:
            table[name] = np.where(rng.random(count) < rng.uniform(0.1, 0.25), -999, table[name])
    if traits & {"unit_shift", "sentinel"}:
        place = best
    if "category_mismatch" in traits:
        place = categories[0]
        table[place] = np.where(is_live, np.char.upper(table[place]), table[place])

    # Live rows have no source, time or entity, and their order is chance, so only columns tell of a label.
    table = dict(sorted(table.items()))
    labelled = {name: column[:LABELLED] for name, column in table.items()}
    source, known = rng.choice(sources, LABELLED, p=_SOURCE_SHARES), labels[:LABELLED]
    if "bad_source" in traits:
        place = sources[0]
        known = known ^ ((source == place) & (rng.random(LABELLED) < rng.uniform(0.8, 1)))
    time = np.arange(LABELLED) if "sorted rows" in traits else rng.permutation(LABELLED)
    labelled |= {"entity": entity[:LABELLED], "time": time, "source": source, "label": known}
    live = {name: column[LABELLED:-HIDDEN].copy() for name, column in table.items()}
    hidden = {name: column[-HIDDEN:] for name, column in table.items()}
    return Data(labelled, live, hidden, labels[-HIDDEN:], numbers, categories, sources, place, divisors)
