"""Training a model in any environment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.core.progress import Progress, no_progress
from outrider.core.task import Task
from outrider.evaluation.audit.audit import quick_audit
from outrider.inference.endpoint import Endpoint
from outrider.models.model import LanguageModel
from outrider.precision import named_device
from outrider.rollouts.cluster import open_workers
from outrider.rollouts.identity import identify, inherited_options, locate
from outrider.rollouts.loading import EnvironmentSource, OpenEnvironment
from outrider.runs.spending import charging, open_judge
from outrider.runs.store import RUN, Run, has_work
from outrider.training.config import ConfigSource, TrainConfig
from outrider.training.distributed import ProcessGroup, join_processes
from outrider.training.dry_run import choose_model, require_memory
from outrider.training.learner import Learner, follow, load_model
from outrider.training.plan import check_for_service, prepared, rehearsal
from outrider.training.pool_sampler import PoolSampler
from outrider.training.requirements import check_requirements, warn_of_idle_settings
from outrider.training.sampler import LocalSource, Sampler
from outrider.training.state import TrainState
from outrider.training.trainer import describe_training, run_training
from outrider.training.vllm import check_vllm

if TYPE_CHECKING:
    from outrider.service import Client


def train(
    environment: EnvironmentSource,
    model: str | Path | None = None,
    *,
    out: str | Path,
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    judge: Endpoint | None = None,
    service: "Client | None" = None,
    progress: Progress = no_progress,
) -> TrainState:
    """Warm-start and then reinforce a model. The same call again goes on from the last checkpoint.

    The model is by default the config's, or else a small one. With a `service`, `environment` is the name
    that it serves, and every episode is played there. Of several processes, only the first returns the state.
    """
    asked, folder = TrainConfig.load(config), Path(out)
    model, settings = choose_model(model, asked), asked.sized_for(named_device(asked.device))
    with join_processes(settings.parallel, settings.device) as team:
        if not team.is_leader:
            follow(team)
            return TrainState()
        RUN.check_writable(folder)
        warn_of_idle_settings(asked, has_service=bool(service))
        if not service:
            options = inherited_options(environment, options, folder, model)
            with OpenEnvironment(environment, options, open_judge(judge, folder)) as given:
                return _train_here(environment, given, model, folder, settings, team, progress)
        check_for_service(settings, options, judge)
        require_memory(model, settings, team.size)
        # Only now, since the service's package is slow to import.
        from outrider.training.plan import train_remotely

        return train_remotely(service, environment, model, folder, settings, team, progress)


def _train_here(
    environment: EnvironmentSource,
    given: OpenEnvironment,
    model: str | Path,
    folder: Path,
    settings: TrainConfig,
    team: ProcessGroup,
    progress: Progress,
) -> TrainState:
    with rehearsal(environment, given, settings, folder) as (rehearsed, tasks):
        check_vllm(settings)
        if not has_work(folder):
            quick_audit(rehearsed, settings.limits_at(None))
        require_memory(model, settings, team.size)
        language_model = load_model(model, settings, team)
        identity = identify(rehearsed, tasks, language_model.fingerprint()) | settings.identity()
    details = describe_training(str(model), language_model, settings)
    with (
        Run.writing(folder, "train", identity, details) as run,
        prepared(environment, given, folder) as opened,
    ):
        return train_into(run, opened, language_model, tasks, settings, progress, team)


def train_into(
    run: Run,
    environment: OpenEnvironment,
    model: LanguageModel,
    tasks: Mapping[str, Sequence[Task]],
    config: TrainConfig,
    progress: Progress,
    team: ProcessGroup | None = None,
) -> TrainState:
    check_requirements(config, environment.prototype)
    paths = locate(environment.plain_options(paths=True), run.folder)
    run.update_manifest(paths=paths, interface=environment.interface())
    with (
        charging(run, environment.judge),
        open_workers(config.ray, [environment], config.limits, config.concurrency) as workers,
    ):
        source: Sampler
        learner = Learner(model, config, team or ProcessGroup())
        if config.sampler.kind != "embedded" or config.rl.max_lag or model.is_sharded:
            source = PoolSampler(environment, learner, config, workers, run.folder)
        else:
            source = LocalSource(environment, learner, config, workers)
        return run_training(run, source, learner, tasks, config, progress)
