"""Fork credit: a worse episode answers only for the token at which it left a better one.

What follows a wrong turn is mostly the model floundering. Training against it costs tokens and adds noise.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from outrider.training.packing import Row, shared_length

_MOST_SURPRISE = 3.0
"""In nats. If the better episode needed more luck than this after the fork, the fork did not decide."""


def credit_forks(
    episodes: Mapping[int, list[Row]], advantages: Sequence[float | None], whole: Collection[int]
) -> dict[int, list[Row]]:
    """Cut a group's episodes that are below its mean, but for those that must stay `whole`.

    Then give every token one weight, so that advantages cancel wherever the episodes agree. With a mean over
    each episode's own tokens they don't, and the model drifts towards ending early.
    """
    better = [rows for at, rows in episodes.items() if (advantages[at] or 0) > 0]
    cut = {
        at: _cut_at_fork(rows, better) if (advantages[at] or 0) < 0 and at not in whole else rows
        for at, rows in episodes.items()
    }
    weight = len(cut) / max(1, sum(len(row.targets) for rows in cut.values() for row in rows))
    return {
        at: [Row(row.ids, [target._replace(weight=weight) for target in row.targets]) for row in rows]
        for at, rows in cut.items()
    }


def _cut_at_fork(rows: list[Row], better: Sequence[list[Row]]) -> list[Row]:
    """End an episode where it leaves the last of the better ones, or keep it whole if that did not decide.

    An episode whose history was rewritten has several rows, and no one path to compare.
    """
    if not better or any(len(each) != 1 for each in (rows, *better)):
        return rows
    row, others = rows[0], [each[0] for each in better]
    forks = [shared_length(_tokens(row), _tokens(other)) for other in others]
    fork = max(forks)
    surprise = min(_surprise_after(other, at) for other, at in zip(others, forks, strict=True) if at == fork)
    targets = [target for target in row.targets if target.source < fork]
    # Where a tool's result is the first thing to differ, the model made no choice.
    is_choice = bool(targets) and targets[-1].source + 1 == fork
    return [Row(row.ids[:fork], targets)] if is_choice and surprise <= _MOST_SURPRISE else rows


def _tokens(row: Row) -> list[int]:
    return [*row.ids, row.targets[-1].token]


def _surprise_after(row: Row, position: int) -> float:
    later = (target.sampled_logprob for target in row.targets if target.source >= position)
    return sum(math.inf if logprob is None else -logprob for logprob in later)
