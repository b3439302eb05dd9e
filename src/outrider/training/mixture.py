"""Several environments as one. A task's id there is its environment's name, a slash, and its own id."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError, suggest
from outrider.core.task import Task
from outrider.inference.judge import EndpointJudge
from outrider.rollouts.identity import MIXED, inherited_options, name_of, required_tasks, share_options
from outrider.rollouts.loading import EnvironmentSource, Hint, OpenEnvironment
from outrider.rollouts.runner import Rollout, Runner
from outrider.runs.folders import DataFolders

Environments = EnvironmentSource | Sequence[EnvironmentSource]


@contextmanager
def open_environments(
    given: Environments,
    options: Mapping[str, Any] | None,
    judge: EndpointJudge | None,
    out: Path | None,
    model: str | Path,
) -> Iterator[OpenEnvironment]:
    """Open one environment, or the mixture of several, with the options that it inherits."""
    sources = list_sources(given)
    with ExitStack() as stack:
        if len(sources) == 1:
            inherited = inherited_options(sources[0], options, out, model)
            yield stack.enter_context(OpenEnvironment(sources[0], inherited, judge))
            return
        if len({*map(name_of, sources)}) < len(sources):
            raise OutriderError("two environments of the mixture have one name: give each a class of its own")
        opened = (
            OpenEnvironment(source, inherited_options(source, own, out, model), judge)
            for source, own in zip(sources, share_options(sources, options or {}), strict=True)
        )
        yield Mixture([*map(stack.enter_context, opened)])


def list_sources(given: Environments) -> list[EnvironmentSource]:
    if not (sources := [given] if isinstance(given, str | type) else list(given)):
        raise OutriderError("name at least one environment")
    return sources


class Mixture(OpenEnvironment):
    """Stands for its members in a training's plan and identity. Only a `MixedRunner` can play it."""

    def __init__(self, members: Sequence[OpenEnvironment]) -> None:
        self.members, first = {member.name: member for member in members}, members[0]
        self.name, self.judge = MIXED.join(self.members), first.judge
        # What a `Runner` checks as it is made. Each member's own runner checks again.
        self.cls, self.prototype = first.cls, first.prototype
        self._folders = DataFolders(self._qualified(lambda member: member.data_folders().by_option()))
        self._folders.opened_at = first.data_folders().opened_at
        # The first to open is the last to close.
        first.data_folders().on_close.append(self._folders.close)

    @property
    def has_demonstration(self) -> bool:
        return any(member.has_demonstration for member in self.members.values())

    def tasks(self, split: str, limit: int | None = None) -> list[Task]:
        return [
            task.model_copy(update={"id": f"{name}/{task.id}"})
            for name, member in self.members.items()
            for task in (
                required_tasks(member, split, limit) if split == "train" else member.tasks(split, limit)
            )
        ]

    def hint(self, task: Task, method: str) -> Hint | None:
        member, own = self.member_for(task)
        return member.hint(own, method)

    def member_for(self, task: Task) -> tuple[OpenEnvironment, Task]:
        """Return a task's environment, and the task as that knows it."""
        name, _, id = task.id.partition("/")
        return self.members[name], task.model_copy(update={"id": id})

    @contextmanager
    def prepared(self, folder: Path) -> Iterator[OpenEnvironment]:
        with ExitStack() as stack:
            places = {member: folder / "environments" / name for name, member in self.members.items()}
            for place in places.values():
                place.mkdir(parents=True, exist_ok=True)
            yield Mixture([stack.enter_context(member.prepared(place)) for member, place in places.items()])

    def interface(self) -> dict[str, Any]:
        return {"instructions": "", "tools": None}

    def plain_options(self, paths: bool) -> dict[str, Any]:
        return self._qualified(lambda member: member.plain_options(paths))

    def recorded_options(self) -> dict[str, Any]:
        return self._qualified(OpenEnvironment.recorded_options)

    def fingerprints(self) -> dict[str, str]:
        return self._qualified(OpenEnvironment.fingerprints)

    def _qualified(self, read: Callable[[OpenEnvironment], Mapping[str, Any]]) -> dict[str, Any]:
        members = self.members.items()
        return {f"{name}.{key}": value for name, member in members for key, value in read(member).items()}


def members_of(environment: OpenEnvironment) -> list[OpenEnvironment]:
    return [*environment.members.values()] if isinstance(environment, Mixture) else [environment]


def weigh(environment: OpenEnvironment, given: Mapping[str, float]) -> dict[str, float]:
    """Return each member's weight, which is 1 unless it is given. One environment alone has none."""
    names = [*environment.members] if isinstance(environment, Mixture) else []
    if unknown := sorted(given.keys() - {*names}):
        mend = suggest(unknown[0], names) if names else "name two environments or more"
        raise OutriderError(f"mixture.{unknown[0]} weighs no environment of this training: {mend}")
    return dict.fromkeys(names, 1.0) | dict(given)


class MixedRunner(Runner):
    """Plays a mixture's episodes together, each in its own environment, which sees its own task id."""

    async def episode(self, rollout: Rollout) -> Episode:
        if not isinstance(self.environment, Mixture):
            return await super().episode(rollout)
        member, task = self.environment.member_for(rollout.task)
        episode = await replace(self, environment=member).episode(rollout._replace(task=task))
        # Summaries and the viewer break results down by topic.
        episode.task_id, episode.topic = rollout.task.id, member.name
        episode.cluster = episode.cluster and f"{member.name}/{episode.cluster}"
        return episode
