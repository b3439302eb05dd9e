"""Support metrics: the problems that a model keeps, gains and loses when each gets k samples."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import BaseModel

from outrider.core.digest import digest
from outrider.core.display import Block, Table, number
from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError
from outrider.evaluation.summary import mean

ZETA = 0.05
"""The chance that an answer more likely than epsilon goes unseen."""
COVERAGE = 0.9
"""By default k is the most samples that this share of the tasks have, so a few errors cost a few tasks."""
_HEADERS = "k", "Epsilon", "Kept", "Gained", "Lost", "Neither", "SRR", "NDR", "SDS", "NSCR"


class Shift(BaseModel):
    """How the solved problems change. A rate is None where its denominator is empty."""

    k: int
    epsilon: float
    kept: int
    gained: int
    lost: int
    unsolved: int
    retention_rate: float | None
    discovery_rate: float | None
    dynamic_score: float | None
    net_change_rate: float | None

    @classmethod
    def from_counts(cls, k: int, kept: int, gained: int, lost: int, unsolved: int) -> Self:
        return cls(
            k=k,
            epsilon=min(1.0, -math.log(ZETA) / k),
            kept=kept,
            gained=gained,
            lost=lost,
            unsolved=unsolved,
            retention_rate=_ratio(kept, kept + lost),
            discovery_rate=_ratio(gained, kept + gained),
            dynamic_score=_ratio(2 * kept * gained, kept**2 + 2 * kept * gained + gained * lost),
            net_change_rate=_ratio(gained - lost, kept + gained + lost),
        )

    def cells(self) -> list[object]:
        counts = self.kept, self.gained, self.lost, self.unsolved
        rates = self.retention_rate, self.discovery_rate, self.dynamic_score, self.net_change_rate
        return [self.k, f"{self.epsilon:.3g}", *counts, *(number(rate, 3) for rate in rates)]


class NoiseFloor(BaseModel):
    """Each run against itself, and the first against the second, at one k and on the same problems."""

    first: Shift
    second: Shift
    between: Shift


class Entropies(BaseModel):
    """In nats. None for a run that gives no estimate."""

    first: float | None
    second: float | None


class SupportMetrics(Shift):
    """`left_out` counts the tasks that both runs scored, but one of them fewer than k times."""

    left_out: int
    noise_floor: NoiseFloor | None
    answer_entropy: Entropies
    token_entropy: Entropies

    def blocks(self) -> Iterator[Block]:
        rows: list[tuple[str, Shift]] = [("First to second", self)]
        if floor := self.noise_floor:
            rows += [
                ("First to second, by halves", floor.between),
                ("Noise: first to itself", floor.first),
                ("Noise: second to itself", floor.second),
            ]
        yield Table(("Solved in k samples", *_HEADERS), [(name, *shift.cells()) for name, shift in rows])
        yield "SRR is retention, NDR discovery, SDS their harmonic mean and NSCR the net change."
        if floor:
            yield "Read the row by halves against the noise, which has the same k."
        else:
            yield "One sample gives no noise floor: evaluate both with --samples 2 or more."
        if self.left_out:
            yield f"{self.left_out} tasks have fewer than {self.k} scored samples, and are left out of these."
        for name, entropy in ("Answer", self.answer_entropy), ("Estimated token", self.token_entropy):
            if (entropy.first, entropy.second) != (None, None):
                yield f"{name} entropy in nats: {number(entropy.first, 3)}, then {number(entropy.second, 3)}"


class Sample(NamedTuple):
    success: bool
    answer: str | None
    surprise: float | None
    """The mean of -log p over its sampled tokens, which estimates the entropy that they were drawn with."""


Samples = Mapping[str, Sequence[Sample]]


def collect(
    episodes: Iterable[Episode], read_answer: Callable[[str], str | None], is_greedy: bool = False
) -> Samples:
    """Keep what the metrics need of each scored episode. `read_answer` finds the answer in a longer reply."""
    samples = defaultdict(list)
    for episode in episodes:
        if episode.reward:
            surprise = None if is_greedy else _surprise(episode)
            answer = _answer(episode, read_answer)
            samples[episode.task_id].append(Sample(episode.reward.success, answer, surprise))
    return samples


def measure_support(first: Samples, second: Samples, k: int | None = None) -> SupportMetrics:
    """Use each task's first k scored samples. The runs must share a task."""
    counts = {task: min(len(first[task]), len(second[task])) for task in first if task in second}
    k, most = _usual(counts.values()) if k is None else k, max(counts.values())
    if not 1 <= k <= most:
        raise OutriderError(
            f"k={k} is not from 1 to {most}, the most samples that a task has in both runs: "
            "choose a k in that range, or evaluate both with more --samples"
        )
    tasks = [task for task, count in counts.items() if count >= k]
    before, after = ([run[task][:k] for task in tasks] for run in (first, second))
    half = min(k, _usual(counts[task] for task in tasks) // 2)
    halved = [task for task in tasks if counts[task] >= 2 * half]
    return SupportMetrics(
        **dict(_shift(before, after)),
        left_out=len(counts) - len(tasks),
        noise_floor=_noise_floor(first, second, halved, half) if half else None,
        answer_entropy=Entropies(first=_answer_entropy(before), second=_answer_entropy(after)),
        token_entropy=Entropies(first=_token_entropy(before), second=_token_entropy(after)),
    )


def _usual(counts: Iterable[int]) -> int:
    ranked = sorted(counts, reverse=True)
    return ranked[math.ceil(COVERAGE * len(ranked)) - 1]


def _shift(before: Sequence[Sequence[Sample]], after: Sequence[Sequence[Sample]]) -> Shift:
    solved = ([any(sample.success for sample in samples) for samples in side] for side in (before, after))
    table = Counter(zip(*solved, strict=True))
    return Shift.from_counts(
        len(before[0]), table[True, True], table[False, True], table[True, False], table[False, False]
    )


def _noise_floor(first: Samples, second: Samples, tasks: Sequence[str], k: int) -> NoiseFloor:
    def between(old: Samples, new: Samples) -> Shift:
        # Always an early half against a late one: runs with one seed share their luck, sample by sample.
        return _shift([old[task][:k] for task in tasks], [new[task][k : 2 * k] for task in tasks])

    return NoiseFloor(
        first=between(first, first), second=between(second, second), between=between(first, second)
    )


def _answer(episode: Episode, read_answer: Callable[[str], str | None]) -> str | None:
    if episode.stop is Stop.FINISHED and episode.calls:
        return digest(episode.calls[-1].name, episode.calls[-1].arguments)
    if episode.answer is None or episode.stop in (Stop.REPLY_LIMIT, Stop.CONTEXT_LIMIT):
        return None
    return digest((read_answer(episode.answer) or episode.answer).casefold().rstrip(".").split())


def _surprise(episode: Episode) -> float | None:
    sampled = (span.logprobs or () for span in episode.spans if span.sampled)
    return mean(-logprob for logprobs in sampled for logprob in logprobs if logprob is not None)


def _answer_entropy(problems: Sequence[Sequence[Sample]]) -> float | None:
    k = len(problems[0])
    if k == 1 or all(sample.answer is None for samples in problems for sample in samples):
        return None
    tallies = (Counter(sample.answer for sample in samples).values() for samples in problems)
    return fmean(math.fsum(count / k * math.log(k / count) for count in tally) for tally in tallies)


def _token_entropy(problems: Sequence[Sequence[Sample]]) -> float | None:
    return mean(sample.surprise for samples in problems for sample in samples if sample.surprise is not None)


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
