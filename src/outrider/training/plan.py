"""What a training checks before it loads any weights. A dry run makes the same checks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError, suggest
from outrider.core.progress import Progress
from outrider.core.task import Task
from outrider.inference.endpoint import Endpoint
from outrider.rollouts.identity import required_tasks
from outrider.rollouts.loading import EnvironmentSource, OpenEnvironment
from outrider.runs.store import Run, has_work
from outrider.service import Client
from outrider.training.config import TrainConfig
from outrider.training.distributed import ProcessGroup
from outrider.training.learner import Learner, load_model
from outrider.training.requirements import check_guides, check_recordings, check_requirements
from outrider.training.service_sampler import ServiceSampler
from outrider.training.state import TrainState
from outrider.training.trainer import describe_training, run_training

Splits = dict[str, list[Task]]


def check_for_service(config: TrainConfig, options: Mapping[str, Any] | None, judge: Endpoint | None) -> None:
    if options or judge:
        raise OutriderError("with a service, give the options and the judge to `outrider serve`")
    check_requirements(config, None)


@contextmanager
def rehearsal(
    source: EnvironmentSource, given: OpenEnvironment, config: TrainConfig, out: Path | None
) -> Iterator[tuple[OpenEnvironment, Splits]]:
    """Prepare in a scratch folder, which finds bad input before anything is written to the run."""
    check_requirements(config, given.prototype)
    with TemporaryDirectory() as scratch, prepared(source, given, Path(scratch)) as rehearsed:
        tasks = training_tasks(rehearsed)
        if not (out and has_work(out)):
            check_recordings(config, tasks["train"])
        yield rehearsed, tasks


def training_tasks(environment: OpenEnvironment) -> Splits:
    return {"train": required_tasks(environment, "train"), "dev": environment.tasks("dev")}


@contextmanager
def prepared(source: EnvironmentSource, given: OpenEnvironment, folder: Path) -> Iterator[OpenEnvironment]:
    """Yield the environment to train on: the given one, unless it replaces some options for training."""
    if replaced := given.prepare_training(folder):
        with OpenEnvironment(source, given.given | replaced, given.judge) as opened:
            yield opened
    else:
        yield given


def train_remotely(
    client: Client,
    environment: EnvironmentSource,
    model: str | Path,
    folder: Path,
    config: TrainConfig,
    team: ProcessGroup,
    progress: Progress,
) -> TrainState:
    name = environment.rpartition(":")[2] if isinstance(environment, str) else environment.__name__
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
    language_model = load_model(model, config, team)
    fingerprints = listed.fingerprints | {f"{split} tasks": digest(found) for split, found in tasks.items()}
    identity = {
        "environment": name,
        "options": listed.options,
        "fingerprints": fingerprints | {"model": language_model.fingerprint()},
        **config.identity(),
    }
    details = describe_training(str(model), language_model, config) | {
        "interface": listed.interface,
        "paths": {option: ["the service's machine"] for option in listed.path_options},
    }
    with Run.writing(folder, "train", identity, details) as run:
        learner = Learner(language_model, config, team)
        return run_training(
            run, ServiceSampler(client, listed, learner, config), learner, tasks, config, progress
        )
