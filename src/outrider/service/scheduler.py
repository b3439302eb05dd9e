"""Plays the episodes of accepted jobs, fairly, and hands them to the state as they finish.

Set-up, run and scoring each have a queue and a limit of their own, so that a slow stage holds up no other.
"""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial

from outrider.core.environment import RolloutId
from outrider.core.episode import Episode, Stop
from outrider.core.errors import raised_at
from outrider.core.judge import JudgeError
from outrider.inference.endpoint import TokenBudget
from outrider.inference.policy import Policy
from outrider.inference.pool.pool import Pool
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.clock import ServiceClock, Stage, describe_discreetly
from outrider.rollouts.cluster import Workers
from outrider.rollouts.limits import Limits
from outrider.rollouts.loop import model_failed
from outrider.rollouts.runner import Rollout, play_rollout
from outrider.service.catalog import Catalog
from outrider.service.metrics import Metrics
from outrider.service.schema import JobRequest, JobStatus, RequestError, ServedEpisode
from outrider.service.state import FinishedEpisode, Group, State, StateDatabase

logger = logging.getLogger(__name__)
TRIAL_SECONDS = 5.0
FAILURES_IN_A_ROW = 32
# An episode keeps only its error's words. A 403 or a 404 may also be about one prompt.
_NO_ACCESS = re.compile(r"answered 40[12]\b|\(a short wait would not help\)|\(it asks to wait ")
_PERHAPS_NO_ACCESS = re.compile(r"answered 40[34]\b")
_EPISODES_PER_READ = 1024
Key = tuple[int, int]
"""A group's key and a sample."""


@dataclass(eq=False)
class ActiveJob:
    """A job that has not ended. Its groups are read a page at a time."""

    status: JobStatus
    request: JobRequest
    limits: Limits
    playing: int = 0
    last_turn: int = 0
    upcoming: deque[tuple[Key, Group]] = field(default_factory=deque)
    last_read: int | None = 0
    """The last group read, or None after the last page."""
    is_halted: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class _InFlight:
    job: ActiveJob
    clock: "_QueueingClock"
    task: asyncio.Task[None] = field(init=False)
    again: Group | None = None
    """Its group, if it is to be played again."""


class Scheduler:
    """The next episode always goes to the job that has the fewest being played."""

    def __init__(
        self,
        state: State,
        catalog: Catalog,
        pool: Pool,
        slots: Mapping[Stage, int],
        most_in_flight: int,
        budget: TokenBudget,
        workers: Workers | None = None,
    ) -> None:
        self.jobs: dict[str, ActiveJob] = {}
        self.metrics = Metrics(pool.statuses)
        self.metrics.queued.set_function(lambda: self.queued)
        self.metrics.version.set_function(lambda: pool.version)
        self._queues = {stage: _StageQueue(stage, count, self.metrics) for stage, count in slots.items()}
        self.is_draining = False
        self._state, self._catalog, self._pool, self._budget = state, catalog, pool, budget
        self.workers = workers
        self._flights: dict[Key, _InFlight] = {}
        self._unsaved: set[Key] = set()
        self._setting_up = self._turn = 0
        self._most = most_in_flight
        self._wake = asyncio.Event()
        self._crash: str | None = None
        self._errors_in_a_row = 0
        self.breaker = CircuitBreaker(self._wake.set)
        state.on_saved = self._saved

    @property
    def queued(self) -> int:
        return sum(job.status.total - job.status.finished for job in self.jobs.values())

    @property
    def trouble(self) -> str | None:
        """Why no episode may start. A spent budget would only turn the rest of a job into errors."""
        if self.is_draining:
            return "the service is shutting down"
        return self._lasting_trouble

    @property
    def failure(self) -> str | None:
        """Why jobs are held."""
        return self._lasting_trouble or self.breaker.cause

    @property
    def only_errors(self) -> bool:
        """Whether the latest episodes all failed. This holds no job: one environment may be at fault."""
        return self._errors_in_a_row >= FAILURES_IN_A_ROW

    @property
    def _lasting_trouble(self) -> str | None:
        if self._budget.spent >= self._budget.limit:
            return "the token budget is spent: start the service again with a higher --token-budget"
        return self._crash or self._state.trouble

    def add(self, job: ActiveJob) -> None:
        """Even a job that is done at once takes over the episodes that it carries."""
        if not job.status.has_ended:
            self.jobs[job.status.id] = job
        for flight in self._flights.values():
            if flight.job.status.id == job.request.carry_from:
                flight.job, job.playing = job, job.playing + 1
        self._wake.set()

    def update(self, status: JobStatus) -> None:
        if job := self.jobs.get(status.id):
            is_running = job.status.status == "running" and not status.has_ended
            job.status = status.model_copy(update={"status": "running"}) if is_running else status
            changed, job.changed = job.changed, asyncio.Event()
            changed.set()
            if status.has_ended:
                del self.jobs[status.id]
                logger.info("job ended", extra={"job": status.model_dump()})

    async def halt(self, job_id: str | None = None) -> None:
        """Start nothing more of a job, or of any, and stop what is being played. What finished is kept."""
        for id, job in self.jobs.items():
            if job_id in (None, id):
                job.upcoming.clear()
                job.last_read, job.is_halted = None, True
        flights = [flight for flight in self._flights.values() if job_id in (None, flight.job.status.id)]
        for flight in flights:
            if not flight.clock.is_ending and not flight.task.cancelling():
                flight.task.cancel()
        if flights:
            await asyncio.wait([flight.task for flight in flights])

    async def drain(self) -> None:
        """Start no more episodes, and wait for those that have begun."""
        self.is_draining = True
        if self._flights:
            await asyncio.wait([flight.task for flight in self._flights.values()])

    async def run(self) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._has_room() and (job := self._next_job()):
                    if job.upcoming:
                        self._start(job, *job.upcoming.popleft())
                    else:
                        await self._read_groups(job)
        except Exception as error:
            cause = f"{type(error).__name__}{raised_at(error)}"
            self._crash = f"the scheduler has stopped with {cause}: start the service again"
            logger.error("%s", self._crash)

    def _has_room(self) -> bool:
        is_full = self._setting_up >= self._queues["setup"].slots or len(self._flights) >= self._most
        is_held = self.breaker.cause and (self.breaker.is_resting or self._flights)
        return not (is_full or is_held or len(self._unsaved) >= _EPISODES_PER_READ or self.trouble)

    def _next_job(self) -> ActiveJob | None:
        waiting = (job for job in self.jobs.values() if job.upcoming or job.last_read is not None)
        return min(waiting, key=lambda job: (job.playing, job.last_turn), default=None)

    async def _read_groups(self, job: ActiveJob) -> None:
        assert job.last_read is not None
        samples = job.request.samples
        # Carried episodes that are in flight now may be saved by the time the page is here.
        begun = {*self._flights, *self._unsaved} if job.request.carry_from else set()
        count = max(1, _EPISODES_PER_READ // samples)
        try:
            page = await self._state.call(StateDatabase.open_groups, job.status.id, job.last_read, count)
        except RequestError as error:
            logger.error("%s", error)
            await asyncio.sleep(1)
            return
        if job.last_read is not None:
            job.last_read = page[-1][0] if page else None
            job.upcoming += (
                ((key, sample), group)
                for key, group, kept in page
                for sample in range(samples)
                if sample not in kept and (key, sample) not in begun
            )

    def _start(self, job: ActiveJob, key: Key, group: Group) -> None:
        self._turn += 1
        self._setting_up += 1
        job.playing, job.last_turn, job.status.status = job.playing + 1, self._turn, "running"
        flight = self._flights[key] = _InFlight(job, _QueueingClock(self._queues, self._set_up))
        flight.task = asyncio.create_task(self._play(job, key, group, flight.clock))
        flight.task.add_done_callback(lambda _: self._ended(key))

    async def _play(self, job: ActiveJob, key: Key, group: Group, clock: "_QueueingClock") -> None:
        request, (group_key, sample) = job.request, key
        is_trial = self.breaker.cause is not None
        await clock.enter("setup")
        try:
            task = await self._catalog.task(request.environment, group)
            opened = self._catalog.environment(request.environment)
            rollout = Rollout(task, RolloutId(sample, group.seed, request.step))
            terms = job.limits, request.sampling.temperature, self.workers
            begin = partial(self._begin, request, clock)
            played = await play_rollout(opened, rollout, begin, *terms, clock=clock)
            line = ServedEpisode.model_construct(**vars(played), group=str(group_key)).line()
        except Exception as error:
            cause = describe_discreetly(error.__cause__ or error)
            played = Episode(task_id=group.task_id, sample=sample, stop=Stop.ENVIRONMENT_ERROR, error=cause)
            line = ServedEpisode(**vars(played), group=str(group_key)).line()
        if played.error:
            if self._budget.spent >= self._budget.limit:
                return  # It is played again once the budget is raised.
            if self._is_played_again(played, is_trial):
                self._flights[key].again = group
                return
            details = {"job": job.status.id, "task_id": played.task_id, "error": played.error}
            logger.warning("episode failed", extra=details)
        elif not request.demonstrate:
            self.breaker.succeeded()
        if not request.demonstrate:  # A demonstration may give up on a task.
            self._errors_in_a_row = self._errors_in_a_row + 1 if played.error else 0
        self.metrics.episodes.labels(request.environment, played.stop.value).inc()
        self._unsaved.add(key)
        self._state.keep(
            FinishedEpisode(group_key, sample, played.reward.value if played.reward else None, line)
        )

    def _is_played_again(self, failed: Episode, is_trial: bool) -> bool:
        error = failed.error or ""
        if model_failed(failed):
            is_outage = all(backend.state == "dead" for backend in self._pool.statuses())
            return self.breaker.failed(error, is_outage=is_outage, is_trial=is_trial)
        return error.startswith(JudgeError.__name__) and self.breaker.failed(error, is_trial=is_trial)

    async def _begin(self, request: JobRequest, clock: "_QueueingClock") -> Policy:
        await clock.start_over()
        if request.demonstrate:
            return Demonstrator(self._pool.format, self._pool.window)
        return clock.run_resources.enter_context(self._pool.lease(clock.waiting))

    def _set_up(self) -> None:
        self._setting_up -= 1
        self._wake.set()

    def _ended(self, key: Key) -> None:
        flight = self._flights.pop(key)
        flight.job.playing -= 1
        if flight.again and not flight.job.is_halted:
            flight.job.upcoming.append((key, flight.again))
        flight.clock.leave()
        if not (flight.job.playing or flight.job.upcoming):
            self._state.hurry()  # A trainer is waiting for the job's end.
        self._wake.set()

    def _saved(self, episodes: list[FinishedEpisode], jobs: list[JobStatus]) -> None:
        self._unsaved.difference_update(episode[:2] for episode in episodes)
        for status in jobs:
            self.update(status)
        self._wake.set()


class _StageQueue:
    """A number of slots, given out first come, first served."""

    def __init__(self, stage: Stage, slots: int, metrics: Metrics) -> None:
        self.slots, self.active, self.waiting = slots, 0, 0
        self._free = asyncio.Semaphore(slots)
        self._wait_seconds = metrics.wait_seconds.labels(stage)
        self._work_seconds = metrics.work_seconds.labels(stage)
        metrics.active.labels(stage).set_function(lambda: self.active)
        metrics.waiting.labels(stage).set_function(lambda: self.waiting)

    @property
    def is_full(self) -> bool:
        return self._free.locked()

    async def take(self) -> float:
        """Wait for a slot, and return when it was given."""
        began = time.monotonic()
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self.active += 1
        self._wait_seconds.observe((now := time.monotonic()) - began)
        return now

    def give_back(self, taken: float) -> None:
        self.active -= 1
        self._free.release()
        self._work_seconds.observe(time.monotonic() - taken)


class _QueueingClock(ServiceClock):
    """Takes an episode through the queues. Call `leave` however it ends."""

    def __init__(self, queues: Mapping[Stage, _StageQueue], on_set_up: Callable[[], None]) -> None:
        super().__init__()
        self.run_resources = ExitStack()
        """What is held only until scoring begins: the episode's place on a back end."""
        self._queues, self._on_set_up = queues, on_set_up
        self._held: tuple[_StageQueue, float] | None = None
        self._is_set_up, self._attempts = False, 0

    async def enter(self, stage: Stage) -> None:
        # A set-up slot is kept until there is room to run, so that sandboxes can't pile up unused.
        if stage == "score":
            self.leave()
        with self.waiting() if self._queues[stage].is_full else nullcontext():
            taken = await self._queues[stage].take()
        if stage == "run":
            self._give_back()
        self._held = self._queues[stage], taken

    def describe(self, error: Exception) -> str:
        """A judge's status can quote no hidden data, and tells a refused key from a bad request."""
        status = re.search(r"answered \d{3}\b", str(error)) if isinstance(error, JudgeError) else None
        return f"JudgeError: the judge {status[0]}" if status else super().describe(error)

    def leave(self) -> None:
        self.run_resources.close()
        self._give_back()

    async def start_over(self) -> None:
        """Queue for set-up again, if the episode's worker was lost."""
        if self._attempts:
            self.leave()
            await self.enter("setup")
        self._attempts += 1

    def _give_back(self) -> None:
        if self._held:
            self._held[0].give_back(self._held[1])
            self._held = None
        if not self._is_set_up:
            self._is_set_up = True
            self._on_set_up()


class CircuitBreaker:
    """Holds jobs while the model or the judge fails every call, so that an outage does not use them up.

    While there is a `cause`, one episode at a time is tried. Its success ends the hold.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self.cause: str | None = None
        self._wake, self._failures, self._has_succeeded = wake, 0, False
        self._rest: asyncio.TimerHandle | None = None

    @property
    def is_resting(self) -> bool:
        return self._rest is not None

    def succeeded(self) -> None:
        if self.cause:
            logger.info("playing again")
        self.cause, self._failures, self._has_succeeded = None, 0, True
        self._end_rest()

    def failed(self, error: str, *, is_outage: bool = False, is_trial: bool = False) -> bool:
        """Say whether the episode is to be played again. If not, the error may be its own, and stands."""
        self._failures += 1
        is_refused = _NO_ACCESS.search(error) or (
            not self._has_succeeded and _PERHAPS_NO_ACCESS.search(error)
        )
        is_certain = bool(is_outage or is_refused)
        if not is_certain and self._failures < FAILURES_IN_A_ROW:
            return False
        if not self.cause:
            logger.error("jobs are held: %s", error)
        self.cause = f"jobs are held until calls succeed again: {error}"
        self._rest = self._rest or asyncio.get_running_loop().call_later(TRIAL_SECONDS, self._end_rest)
        return is_certain or not is_trial

    def _end_rest(self) -> None:
        if self._rest:
            self._rest.cancel()
            self._rest = None
            self._wake()
