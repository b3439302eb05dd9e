"""The environments that are served, and their tasks. A request can reach nothing else."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice

from outrider.core.digest import derive_seed, digest
from outrider.core.errors import OutriderError, suggest
from outrider.core.task import Task
from outrider.rollouts.clock import describe_discreetly
from outrider.rollouts.loading import OpenEnvironment
from outrider.service.schema import JobRequest, ListedEnvironment, RequestError
from outrider.service.state import Group


class Catalog:
    def __init__(self, environments: Mapping[str, OpenEnvironment]) -> None:
        self.environments = environments
        self.listed = {name: _listing(opened) for name, opened in environments.items()}
        self._tasks: dict[tuple[str, str], dict[str, Task]] = {}
        self._loading: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def environment(self, name: str) -> OpenEnvironment:
        if name not in self.environments:
            raise RequestError(404, f"that environment is not served: {suggest(name, self.environments)}")
        return self.environments[name]

    async def tasks(self, name: str, split: str) -> dict[str, Task]:
        """Return a split's tasks by id. They are listed once, on first use."""
        environment = self.environment(name)
        if (name, split) not in self._tasks:
            async with self._loading[name]:
                if (name, split) not in self._tasks:
                    self._tasks[name, split] = await asyncio.to_thread(_list_tasks, environment, split)
        return self._tasks[name, split]

    async def task(self, name: str, group: Group) -> Task:
        if group.task is not None:
            return Task.model_validate_json(group.task)
        return (await self.tasks(name, group.split))[group.task_id]

    async def chosen(self, request: JobRequest) -> list[Task]:
        """Return the tasks that a request asks for."""
        environment = self.environment(request.environment)
        if request.demonstrate and not environment.has_demonstration:
            raise RequestError(422, f"{request.environment} has no demonstration")
        if environment.prototype.needs_logprobs and not request.demonstrate:
            cause = "needs log-probabilities of given text, which a service's back ends don't give"
            raise RequestError(422, f"the score of {request.environment} {cause}: turn off that option")
        if request.tasks is not None:
            if not environment.cls.accepts_tasks:
                raise RequestError(422, f"{request.environment} plays only its own tasks: give task_ids")
            return request.tasks[: request.limit]
        known = await self.tasks(request.environment, request.split)
        if request.task_ids is None:
            return list(islice(known.values(), request.limit))
        for id in request.task_ids:
            if id not in known:
                raise RequestError(422, f"{request.environment} has no {request.split} task {id[:80]!r}")
        return [known[id] for id in request.task_ids[: request.limit]]


def plan_groups(request: JobRequest, tasks: list[Task]) -> Iterator[Group]:
    """Seeds are those of a local run, but that a task's repeats get their own."""
    seen: Counter[str] = Counter()
    for task in tasks:
        repeat = [seen[task.id]] if task.id in seen else []
        seen[task.id] += 1
        seed = derive_seed(request.seed, request.step, task.id, *repeat)
        yield Group(request.split, task.id, seed, None if request.tasks is None else task.model_dump_json())


def _list_tasks(environment: OpenEnvironment, split: str) -> dict[str, Task]:
    try:
        return {task.id: task for task in environment.tasks(split)}
    except OutriderError as error:
        cause = describe_discreetly(error.__cause__) if error.__cause__ else error
        raise RequestError(422, f"{environment.name} can't list its {split} tasks: {cause}") from None


def _listing(environment: OpenEnvironment) -> ListedEnvironment:
    options = environment.recorded_options()
    return ListedEnvironment(
        name=environment.name,
        options={name: value for name, value in options.items() if isinstance(value, int | float)},
        path_options=list(environment.plain_options(paths=True)),
        fingerprints=environment.fingerprints() | {"options": digest(options)},
        interface=environment.interface(),
        has_demonstration=environment.has_demonstration,
    )
