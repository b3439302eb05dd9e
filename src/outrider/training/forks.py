"""Fork credit: a worse episode answers only for the token at which it left a better one.

What follows a wrong turn is mostly the model floundering. Training against it costs tokens and adds noise.
"""

from collections.abc import Sequence

from outrider.training.packing import Row, shared_length

_MOST_SURPRISE = 3.0
"""In nats. If the better episode needed more luck than this after the fork, the fork did not decide."""


def cut_at_fork(rows: list[Row], better: Sequence[Sequence[Row]]) -> list[Row]:
    """End an episode where it leaves the last of the better ones, or keep it whole if that did not decide.

    An episode whose history was rewritten has several rows, and no one path to compare.
    """
    others = [other[0] for other in better if len(other) == 1]
    if len(rows) != 1 or not others:
        return rows
    [row] = rows
    forks = [shared_length(_tokens(row), _tokens(other)) for other in others]
    fork = max(forks)
    surprise = min(_surprise_after(other, at) for other, at in zip(others, forks, strict=True) if at == fork)
    targets = [target for target in row.targets if target.source < fork]
    # Where a tool's result is the first thing to differ, the model made no choice.
    is_choice = bool(targets) and targets[-1].source + 1 == fork
    return [Row(row.ids[:fork], targets)] if is_choice and surprise <= _MOST_SURPRISE else rows


def weigh_equally(episodes: Sequence[Sequence[Row]]) -> list[list[Row]]:
    """Give every token of a group one weight, so that advantages cancel wherever its episodes agree.

    With a mean over each episode's own tokens they don't, and the model drifts towards ending early.
    """
    weight = len(episodes) / max(1, sum(len(row.targets) for rows in episodes for row in rows))
    return [
        [Row(row.ids, [target._replace(weight=weight) for target in row.targets]) for row in rows]
        for rows in episodes
    ]


def _tokens(row: Row) -> list[int]:
    return [*row.ids, row.targets[-1].token]


def _surprise_after(row: Row, position: int) -> float:
    return -sum(target.sampled_logprob or 0.0 for target in row.targets if target.source >= position)
