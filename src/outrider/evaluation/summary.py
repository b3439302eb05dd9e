"""What a set of episodes comes to. Failed episodes are counted, and left out of every rate and mean."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean

from pydantic import BaseModel

from outrider.core.display import Block, Shown, Table, describe_rate, number, percent, percent_range
from outrider.core.episode import Episode
from outrider.evaluation.intervals import Interval, pass_at, rate_interval


class Slice(BaseModel):
    """The episodes of one topic or stop reason. The rate is None if none was scored."""

    episodes: int
    errors: int
    success_rate: float | None
    interval: Interval | None
    mean_reward: float | None


class Summary(Slice, Shown):
    """`overall_success_rate` counts errors as misses. Costs are means over scored episodes."""

    tasks: int
    overall_success_rate: float | None
    pass_at_k: dict[int, float]
    """The chance that at least one of k samples of a task succeeds."""
    pass_all_k: dict[int, float] = {}
    """pass^k: the chance that all k do."""
    mean_turns: float | None
    mean_tool_calls: float | None
    mean_bad_calls: float | None
    mean_prompt_tokens: float | None
    mean_completion_tokens: float | None
    mean_seconds: float | None
    parts: dict[str, float]
    metrics: dict[str, float]
    by_topic: dict[str, Slice]
    by_stop: dict[str, Slice]
    error_causes: dict[str, int]
    notes: list[str] = []
    """What the environment says about how these tasks were graded."""

    def blocks(self) -> Iterator[Block]:
        if not (scored := self.episodes - self.errors):
            return
        label = f"Success of the {scored} scored" if self.errors else "Success"
        yield f"{label}: {describe_rate(self.success_rate, self.interval)}"
        yield f"Episodes: {scored} scored, on {self.tasks} tasks. Mean reward: {number(self.mean_reward, 3)}"
        if self.errors:
            overall = percent(self.overall_success_rate)
            yield f"Errors: {self.errors}. With those as misses, success is {overall}"
        yield from self.notes
        for sign, rates in ("@", self.pass_at_k), ("^", self.pass_all_k):
            if len(rates) > 1:
                yield "  ".join(f"pass{sign}{k}: {percent(rate)}" for k, rate in rates.items())
        yield (
            f"Each episode: {number(self.mean_turns)} turns, {number(self.mean_tool_calls)} tool calls "
            f"({number(self.mean_bad_calls)} bad), {number(self.mean_prompt_tokens, 0)} prompt and "
            f"{number(self.mean_completion_tokens, 0)} completion tokens, {number(self.mean_seconds)} s"
        )
        for title, slices in ("Topic", self.by_topic), ("Stop reason", self.by_stop):
            if rows := [
                (name, each.episodes, percent(each.success_rate), percent_range(each.interval))
                for name, each in slices.items()
            ]:
                yield from ("", Table((title, "Episodes", "Success", "95% interval"), rows))
        for title, means in ("Reward part", self.parts), ("Metric", self.metrics):
            if means:
                yield from ("", Table((title, "Mean"), [(name, number(means[name], 3)) for name in means]))


def describe_errors(summary: Summary) -> str:
    """Say how many episodes failed, and why. Some must have."""
    share = (
        "every episode"
        if summary.errors == summary.episodes
        else f"{summary.errors} of {summary.episodes} episodes"
    )
    return f"{share} failed, mostly with: {next(iter(summary.error_causes))}"


def summarise(episodes: Iterable[Episode]) -> Summary:
    # Transcripts are dropped as they stream by, so memory doesn't grow with their length.
    outcomes, calls, bad_calls = [], [], []
    for episode in episodes:
        outcomes.append(episode.model_copy(update={"messages": [], "spans": [], "calls": []}))
        if episode.reward:
            calls.append(len(episode.calls))
            bad_calls.append(episode.bad_calls)
    scored = [episode for episode in outcomes if episode.reward]
    rewards = [episode.reward for episode in outcomes if episode.reward]
    topics, stops = defaultdict(list), defaultdict(list)
    for episode in outcomes:
        stops[episode.stop.value].append(episode)
        if episode.topic is not None:
            topics[episode.topic].append(episode)
    return Summary(
        **dict(_slice(outcomes)),
        tasks=len({episode.task_id for episode in outcomes}),
        overall_success_rate=sum(reward.success for reward in rewards) / len(outcomes) if outcomes else None,
        pass_at_k=_by_k(scored, pass_at),
        pass_all_k=_by_k(scored, _pass_all),
        mean_turns=mean([episode.turns for episode in scored]),
        mean_tool_calls=mean(calls),
        mean_bad_calls=mean(bad_calls),
        mean_prompt_tokens=mean([episode.prompt_tokens for episode in scored]),
        mean_completion_tokens=mean([episode.completion_tokens for episode in scored]),
        mean_seconds=mean([episode.seconds for episode in scored]),
        parts=_named_means(reward.parts for reward in rewards),
        metrics=_named_means(reward.metrics for reward in rewards),
        by_topic={topic: _slice(topics[topic]) for topic in sorted(topics)},
        by_stop={stop: _slice(stops[stop]) for stop in sorted(stops)},
        error_causes=dict(Counter(episode.error for episode in outcomes if episode.error).most_common(5)),
    )


def cluster_key(cluster: str | None, task_id: str) -> tuple[str, str]:
    """A task with no cluster stands alone."""
    return ("task", task_id) if cluster is None else ("cluster", cluster)


def _slice(episodes: Sequence[Episode]) -> Slice:
    scored = [(episode, episode.reward) for episode in episodes if episode.reward]
    successes = [float(reward.success) for _, reward in scored]
    clusters = [cluster_key(episode.cluster, episode.task_id) for episode, _ in scored]
    tasks = len({episode.task_id for episode, _ in scored})
    return Slice(
        episodes=len(episodes),
        errors=len(episodes) - len(scored),
        success_rate=mean(successes),
        interval=rate_interval(successes, clusters, tasks) if scored else None,
        mean_reward=mean([reward.value for _, reward in scored]),
    )


def _pass_all(k: int, samples: int, successes: int) -> float:
    return math.comb(successes, k) / math.comb(samples, k)


def _by_k(scored: Sequence[Episode], chance: Callable[[int, int, int], float]) -> dict[int, float]:
    """Report powers of two and the largest k, each over the tasks with that many scored samples."""
    samples = Counter(episode.task_id for episode in scored)
    successes = Counter(episode.task_id for episode in scored if episode.reward and episode.reward.success)
    most = max(samples.values(), default=0)
    return {
        k: fmean(chance(k, count, successes[task]) for task, count in samples.items() if count >= k)
        for k in range(1, most + 1)
        if k == most or k.bit_count() == 1
    }


def mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := list(values)) else None


def _named_means(records: Iterable[dict[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}
