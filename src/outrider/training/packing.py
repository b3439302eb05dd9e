"""From episodes to training passes. A pass is a prefix tree: tokens that rows share appear in it once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from outrider.core.episode import Episode

_PADDED = 1.25


class GrammarPlace(NamedTuple):
    """Where a token stands in a reply that was sampled under a grammar."""

    grammar: str
    reply: tuple[int, ...]
    offset: int


class Target(NamedTuple):
    """A token to train, predicted from the input at index `source`.

    A demonstration's token was never sampled, so it has no `sampled_logprob`.
    """

    source: int
    token: int
    sampled_logprob: float | None
    advantage: float
    weight: float
    place: GrammarPlace | None = None


class Bonus(NamedTuple):
    """An addition to the advantage of one reply's tokens, from its token `start` on."""

    value: float
    start: int = 0


Bonuses = Mapping[int, Bonus]
"""By the index of the reply's span."""


@dataclass(frozen=True)
class Row:
    """The inputs of one branch of an episode, up to its last target."""

    ids: list[int]
    targets: list[Target]


class Chain(NamedTuple):
    """The pack's tokens from `start` to `end`. They attend along `path`, which ends with themselves."""

    start: int
    end: int
    path: list[int]


@dataclass
class Pack:
    """The distinct tokens of some rows, depth first and with no padding."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)


def episode_rows(
    episode: Episode, advantage: float | Mapping[int, float], bonuses: Bonuses | None = None
) -> Iterator[Row]:
    """Yield a row for each branch. A sampled span that branches share carries its loss once.

    The advantage is the episode's, or each span's by its index. Weights sum to 1 over whatever has one.
    """
    indexes = range(len(episode.spans))
    advantages = advantage if isinstance(advantage, Mapping) else dict.fromkeys(indexes, advantage)
    branches = list(episode.trained_branches())
    lengths = Counter(token.span for _, tokens in branches for token in tokens)
    if not isinstance(advantage, Mapping):
        lengths = Counter(dict.fromkeys(lengths, lengths.total()))
    for ids, tokens in branches:
        starts = {token.span: token.position for token in reversed(tokens)}
        places = _grammar_places(episode, starts)
        added = {
            starts[span] + offset: value
            for span, (value, start) in (bonuses or {}).items()
            if span in starts
            for offset in range(start, len(episode.spans[span].ids))
        }
        targets = [
            Target(
                at - 1,
                ids[at],
                logprob if episode.spans[span].logprobs else None,
                advantages[span] + added.get(at, 0.0),
                1 / lengths[span],
                places.get(at),
            )
            for at, logprob, span in tokens
            if span in advantages
        ]
        if targets:
            yield Row(ids[: targets[-1].source + 1], targets)


def _grammar_places(episode: Episode, starts: Mapping[int, int]) -> dict[int, GrammarPlace]:
    places: dict[int, GrammarPlace] = {}
    for index, start in starts.items():
        if grammar := episode.spans[index].grammar:
            reply = tuple(episode.spans[index].ids)
            places |= {start + offset: GrammarPlace(grammar, reply, offset) for offset in range(len(reply))}
    return places


def pack_rows(rows: Iterable[Row], max_tokens: int, share: bool = True) -> list[Pack]:
    """Pack rows into passes of at most `max_tokens`; a longer row gets a pass to itself.

    In sorted order, each row shares its longest prefix with the row before it. Without `share`, a pass
    will be a padded batch, so it takes only rows of like lengths.
    """
    packs: list[Pack] = []
    previous: list[int] = []
    path: list[int] = []
    for row in sorted(rows, key=lambda row: packing_order(row, share)):
        shared = shared_length(previous, row.ids) if share else 0
        added = len(row.ids) - shared
        is_full = bool(packs and added) and len(packs[-1].ids) + added > max_tokens
        if not packs or is_full or (not share and added > _PADDED * packs[-1].chains[0].end):
            packs.append(Pack())
            shared = 0
        pack, start = packs[-1], len(packs[-1].ids)
        pack.ids += row.ids[shared:]
        pack.positions += range(shared, len(row.ids))
        previous, path = row.ids, [*path[:shared], *range(start, len(pack.ids))]
        if len(pack.ids) > start:
            pack.chains.append(Chain(start, len(pack.ids), path))
        pack.targets += [Target(path[target.source], *target[1:]) for target in row.targets]
    return packs


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def packing_order(row: Row, share: bool) -> list[int]:
    return row.ids if share else [len(row.ids), *row.ids]


def count_tokens(packs: Sequence[Pack]) -> int:
    return sum(len(pack.ids) for pack in packs)


def split_packs(packs: Sequence[Pack], longest: int) -> list[Pack]:
    """Halve each pack until it has at most `longest` tokens, or is one unbranched row."""
    parts = []
    for pack in packs:
        halves = _halves(pack) if len(pack.ids) > longest else None
        parts += split_packs(halves, longest) if halves else [pack]
    return parts


def _halves(pack: Pack) -> tuple[Pack, Pack] | None:
    # Tokens are in depth-first order. Where a chain does not continue the one before it, a branch has ended.
    cuts = [chain.start for chain in pack.chains[1:] if _parent(chain) != chain.start - 1]
    if not cuts:
        return None
    cut = min(cuts, key=lambda start: abs(2 * start - len(pack.ids)))
    first = next((n for n, target in enumerate(pack.targets) if target.source >= cut), 0)
    return (_pruned(pack, pack.targets[:first]), _pruned(pack, pack.targets[first:])) if first else None


def _parent(chain: Chain) -> int | None:
    past = len(chain.path) - (chain.end - chain.start)
    return chain.path[past - 1] if past else None


def _pruned(pack: Pack, targets: Sequence[Target]) -> Pack:
    """Keep only the tokens that these targets see."""
    needed, ends = {target.source for target in targets}, {}
    for chain in reversed(pack.chains):
        last = next((row for row in reversed(range(chain.start, chain.end)) if row in needed), None)
        if last is not None:
            ends[chain.start] = last + 1
            if (parent := _parent(chain)) is not None:
                needed.add(parent)
    pruned, places = Pack(), dict[int, int]()
    for start, end, path in pack.chains:
        if stop := ends.get(start):
            begin = len(pruned.ids)
            places.update({row: begin + row - start for row in range(start, stop)})
            pruned.ids += pack.ids[start:stop]
            pruned.positions += pack.positions[start:stop]
            pruned.chains.append(
                Chain(begin, len(pruned.ids), [places[row] for row in path[: len(path) - end + stop]])
            )
    pruned.targets = [target._replace(source=places[target.source]) for target in targets]
    return pruned
