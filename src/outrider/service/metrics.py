"""Prometheus metrics for each stage and back end."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outrider.inference.pool.backends import BackendStatus

_BUCKETS = 0.001, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000


class Metrics:
    def __init__(self, backends: Callable[[], Sequence[BackendStatus]]) -> None:
        registry = self.registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"outrider_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"outrider_{name}", meaning, ["stage"], registry=registry, buckets=_BUCKETS)

        self.active = gauge("stage_active", "Episodes that hold a slot of the stage.", "stage")
        self.waiting = gauge("stage_waiting", "Episodes in the stage's queue.", "stage")
        self.work_seconds = seconds("stage_seconds", "How long an episode held its slot.")
        self.wait_seconds = seconds("stage_wait_seconds", "How long an episode waited for its slot.")
        self.queued = gauge("episodes_queued", "Episodes of accepted jobs that have not finished.")
        self.version = gauge("policy_version", "The version being served.")
        self.episodes = Counter(
            "outrider_episodes", "Episodes played.", ["environment", "stop"], registry=registry
        )
        registry.register(_Backends(backends))
        ProcessCollector(registry=registry)


class _Backends(Collector):
    def __init__(self, statuses: Callable[[], Sequence[BackendStatus]]) -> None:
        self._statuses = statuses

    def collect(self) -> Iterator[Metric]:
        statuses = self._statuses()
        up = GaugeMetricFamily("outrider_backend_up", "0 if it is dead.", labels=["backend"])
        for status in statuses:
            up.add_metric([status.id], status.state != "dead")
        yield up
        for kind, field, meaning in (
            (GaugeMetricFamily, "episodes", "Episodes that stick to it."),
            (CounterMetricFamily, "requests", "Calls made."),
            (CounterMetricFamily, "failures", "Calls that failed."),
            (CounterMetricFamily, "seconds", "Time in calls."),
            (CounterMetricFamily, "tokens", "Tokens sampled."),
        ):
            family = kind(f"outrider_backend_{field}", meaning, labels=["backend"])
            for status in statuses:
                family.add_metric([status.id], getattr(status, field))
            yield family
