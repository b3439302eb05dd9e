"""A training's plan: its tasks, its identity and its sampler, checked before any weights are read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError, suggest
from outrider.core.task import Task
from outrider.evaluation.audit import quick_audit
from outrider.inference.endpoint import Endpoint
from outrider.rollouts.cluster import open_workers
from outrider.rollouts.identity import identify, locate, name_of, required_tasks, source_of
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.folders import check_folders, watching
from outrider.runs.spending import charging
from outrider.runs.store import Run, has_work
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.mixture import Environments, list_sources, members_of, weigh
from outrider.training.pool_sampler import PoolSampler
from outrider.training.requirements import check_guides, check_hints, check_recordings, check_requirements
from outrider.training.sampler import LocalSampler, Sampler

if TYPE_CHECKING:
    from outrider.service import Client

Splits = dict[str, list[Task]]
Prepare = Callable[[Path], AbstractContextManager[OpenEnvironment]]
"""Opens the environment to train on, which may save what it needs in the folder."""


@dataclass(frozen=True)
class Plan:
    config: TrainConfig
    tasks: Splits
    open_sampler: Callable[[Run, Learner], AbstractContextManager[Sampler]]
    environment: Mapping[str, Any]
    """The environment's part of the run's identity."""
    teacher: Endpoint | None = None

    def identity(self, model: str) -> dict[str, Any]:
        """Take the model's fingerprint."""
        fingerprints = self.environment["fingerprints"] | {"model": model}
        teacher = {"teacher": self.teacher.name} if self.teacher else {}
        return {**self.environment, "fingerprints": fingerprints, **teacher, **self.config.identity()}


def plan_here(prepare: Prepare, config: TrainConfig, out: Path | None, *, audits: bool = False) -> Plan:
    """Prepare the environment in a scratch folder, which finds bad input before the run is written to."""
    with TemporaryDirectory() as scratch, prepare(Path(scratch)) as environment:
        config = config.model_copy(update={"mixture": weigh(environment, config.mixture)})
        for member in members_of(environment):
            check_requirements(config, member.prototype)
        check_guides(config, environment.has_demonstration)
        check_hints(config, [member.cls for member in members_of(environment)])
        if out:
            check_folders(out, environment.data_folders())
        tasks = training_tasks(environment)
        if not (out and has_work(out)):
            check_recordings(config, tasks["train"])
            for member in members_of(environment) if audits else ():
                quick_audit(member, config.limits_at(None))
        return Plan(config, tasks, partial(_sample_here, prepare, config), identify(environment, tasks, ""))


def training_tasks(environment: OpenEnvironment) -> Splits:
    return {"train": required_tasks(environment, "train"), "dev": environment.tasks("dev")}


@contextmanager
def _sample_here(prepare: Prepare, config: TrainConfig, run: Run, learner: Learner) -> Iterator[Sampler]:
    with (
        prepare(run.folder) as environment,
        watching(run, environment.data_folders()),
        charging(run, environment.judge),
        open_workers(config.ray, members_of(environment), config.limits, config.concurrency) as workers,
    ):
        paths = locate(environment.plain_options(paths=True), run.folder)
        source = None if config.mixture else source_of(environment.cls)
        run.update_manifest(paths=paths, interface=environment.interface(), source=source)
        if config.sampler.kind != "embedded" or config.rl.max_lag or learner.model.is_sharded:
            yield PoolSampler(environment, learner, config, workers, run.folder)
        else:
            yield LocalSampler(environment, learner, config, workers)


def check_for_service(config: TrainConfig, options: Mapping[str, Any] | None, judge: Endpoint | None) -> None:
    if options or judge:
        raise OutriderError("with a service, give the options and the judge to `outrider serve`")
    check_requirements(config, None)


def plan_at_service(client: "Client", environment: Environments, config: TrainConfig) -> Plan:
    """The service plays every episode, and the trainer never opens the environment."""
    # Only now, since the service's package is slow to import.
    from outrider.training.service_sampler import ServiceSampler

    name, *others = map(name_of, list_sources(environment))
    if others or config.mixture:
        raise OutriderError("a mixture needs its environments in the trainer: leave out --service")
    served = {each.name: each for each in client.environments()}
    if name not in served:
        raise OutriderError(f"the service has no environment {name!r}: {suggest(name, served)}")
    if not (policy := client.policy()).has_tokens:
        raise OutriderError("the service's chat endpoint gives no tokens to train on: serve a token back end")
    if config.template and config.template != policy.template:
        raise OutriderError("the service writes the prompts: give --template to `outrider serve`")
    config = config.model_copy(update={"template": policy.template})
    listed = served[name]
    check_guides(config, listed.has_demonstration)
    tasks = {split: [Task(**dict(task)) for task in client.tasks(name, split)] for split in ("train", "dev")}
    if not tasks["train"]:
        raise OutriderError(f"{name} has no train tasks: add some")
    if config.dev.tasks and set(map(digest, tasks["dev"])) & set(map(digest, tasks["train"])):
        raise OutriderError(
            f"the service's {name} has the same tasks in train and dev, as when it is given one file: "
            "serve a folder of splits, or set dev.tasks = 0"
        )

    def open_sampler(run: Run, learner: Learner) -> AbstractContextManager[Sampler]:
        paths = {option: ["the service's machine"] for option in listed.path_options}
        run.update_manifest(paths=paths, interface=listed.interface)
        return nullcontext(ServiceSampler(client, listed, learner, config))

    fingerprints = listed.fingerprints | {f"{split} tasks": digest(found) for split, found in tasks.items()}
    identity = {"environment": name, "options": listed.options, "fingerprints": fingerprints}
    return Plan(config, tasks, open_sampler, identity)
