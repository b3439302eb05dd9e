"""Asynchronous training: while one step is trained, the next `rl.max_lag` are sampled.

A task counts as played only when its step's memory reaches the checkpoint. Steps that were sampled ahead
and never trained leave no mark, so a resumed run draws their tasks again.
"""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from outrider.training.collector import Collector, Harvest
from outrider.training.context import Training

_SECONDS_BETWEEN_INTERRUPTS = 0.2


class Lookahead:
    def __init__(self, training: Training, collector: Collector) -> None:
        self._source, self._state, self._collector = training.source, training.state, collector
        self._max_lag = training.config.rl.max_lag
        self._last_step = training.config.budget.step_limit or math.inf
        self._memory = self._state.task_memory
        self._ahead: deque[Future[Harvest]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outrider-sampling")

    def next_step(self) -> Harvest:
        """Publish the model, and return the groups for the step that follows the state."""
        step = self._state.steps + 1
        self._source.publish()
        if not self._max_lag:
            harvest = self._collect(step)
            self._source.make_room()
            return harvest
        # A step is ordered only once the weights are new enough for it, so none is ever too stale to use.
        while (later := step + len(self._ahead)) <= min(step + self._max_lag, self._last_step):
            self._ahead.append(self._thread.submit(self._collect, later))
        harvest = self._ahead[0].result()
        self._ahead.popleft()
        return harvest

    def close(self) -> None:
        """End the sampling that will not be trained on."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        while running := [future for future in self._ahead if not future.done()]:
            # Again and again, since it may be between two rounds.
            self._source.interrupt()
            wait(running, _SECONDS_BETWEEN_INTERRUPTS)

    def _collect(self, step: int) -> Harvest:
        harvest = self._collector.collect(step, self._memory)
        self._memory = harvest.memory
        return harvest
