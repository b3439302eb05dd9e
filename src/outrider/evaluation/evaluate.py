"""Evaluating a policy into a run."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, ValidationError

from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError, PolicyError, explain
from outrider.core.progress import Progress, no_progress
from outrider.core.settings import Settings, TemplateOptions
from outrider.core.task import Task
from outrider.evaluation.summary import Summary, describe_errors, summarise
from outrider.inference.endpoint import Endpoint
from outrider.inference.policy import Policy
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.application import NoModel, find_application
from outrider.rollouts.cluster import Cluster, Workers, open_workers
from outrider.rollouts.identity import identify, inherited_options, locate, required_tasks, run_around
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import EnvironmentSource, OpenEnvironment
from outrider.rollouts.loop import model_failed
from outrider.rollouts.runner import Runner, plan_rollouts
from outrider.runs.folders import watching
from outrider.runs.spending import charging, open_judge
from outrider.runs.store import RUN, Run, committing, task_digest

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)
CONCURRENCY = 32
MAX_FAILURES_IN_A_ROW = 64
EVAL_DEFAULTS = {"limits": Limits().identity()}


class EvalSettings(Settings):
    split: str = "test"
    limit: int | None = Field(default=None, ge=1)
    samples: int = Field(default=1, ge=1, le=4096)
    temperature: float | None = Field(default=None, ge=0)
    seed: int = 0
    concurrency: int = Field(default=CONCURRENCY, ge=1, le=4096)
    precision: Literal["auto", "fp32", "bf16", "4bit"] = "auto"
    template: TemplateOptions = Field(default={})
    limits: Limits = Limits()

    @classmethod
    def read(
        cls, limits: Mapping[str, Any] | None = None, concurrency: int | None = None, **settings: Any
    ) -> Self:
        settings |= {} if concurrency is None else {"concurrency": concurrency}
        try:
            return cls(limits=Limits(**limits or {}), **settings)
        except ValidationError as error:
            raise OutriderError(explain(error)) from None

    def sized_for(self, model: str | Path | Policy) -> Self:
        """Let the policy, or the device of a model yet to be loaded, choose the concurrency by default."""
        if "concurrency" in self.model_fields_set:
            return self
        if isinstance(model, Policy):
            return self.model_copy(update={"concurrency": episodes_at_once(model)})
        from outrider.devices import named_device

        return self.model_copy(update={"concurrency": episodes_at_once(named_device())})


def episodes_at_once(player: "Policy | torch.device") -> int:
    """Return the default concurrency of a policy, or of a model on a device."""
    if isinstance(player, Policy):
        return (isinstance(player, NoModel) and player.concurrency) or CONCURRENCY
    from outrider.devices import sizes

    return sizes(player).replies if player.type == "cuda" else CONCURRENCY


def evaluate(
    environment: EnvironmentSource,
    model: str | Path | Policy,
    out: str | Path | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    split: str = "test",
    limit: int | None = None,
    samples: int = 1,
    temperature: float | None = None,
    seed: int = 0,
    concurrency: int | None = None,
    precision: str = "auto",
    template: Mapping[str, Any] | None = None,
    limits: Mapping[str, Any] | None = None,
    judge: Endpoint | None = None,
    ray: str | Cluster | None = None,
    progress: Progress = no_progress,
) -> Summary:
    """Play a split and summarise it. The same call again plays only what is missing or failed.

    Failed episodes are counted in `errors`, with a warning. If the model failed in all of them, it raises.
    `temperature` defaults to 0 for one sample a task, and to 1 for more. With no `out`, nothing is kept.
    `concurrency` defaults to 32, or to 256 for a model on a card.
    A `judge` and a model at an endpoint share one token budget, the smaller of theirs.
    With `ray`, which is `local` or a head's HOST:PORT, episodes are played on Ray workers.
    """
    settings = EvalSettings.read(
        split=split,
        limit=limit,
        samples=samples,
        temperature=temperature,
        seed=seed,
        concurrency=concurrency,
        precision=precision,
        template=template or {},
        limits=limits,
    )
    cluster = Cluster.read(ray)
    with ExitStack() as stack:
        folder = Path(out if out is not None else stack.enter_context(TemporaryDirectory()))
        RUN.check_writable(folder)
        kept = None if isinstance(model, Policy) else find_application(environment).in_place_of(Path(model))
        if kept:
            environment, options = kept.environment, {**kept.options, **(options or {})}
        options = inherited_options(environment, options, folder, model)
        opened = stack.enter_context(OpenEnvironment(environment, options, open_judge(judge, folder)))
        tasks = required_tasks(opened, split, limit)
        if kept and kept.policy:
            _warn_of_trained_tasks(Path(str(model)), tasks)
            model = kept.policy
        settings = settings.sized_for(model)
        workers = stack.enter_context(open_workers(cluster, [opened], settings.limits, settings.concurrency))
        policy = load_policy(model, settings, tasks)
        if not isinstance(model, Policy):
            _warn_of_other_options(Path(model), opened)
        return evaluate_into(folder, opened, policy, model_name(model), tasks, settings, progress, workers)


def load_policy(model: str | Path | Policy, settings: EvalSettings, tasks: Sequence[Task]) -> Policy:
    if isinstance(model, Policy):
        if settings.template:
            raise OutriderError("--template is for a model that outrider loads: leave it out")
        _warn_of_idle_settings(model, settings)
        return model
    from outrider.inference.engine import Engine
    from outrider.models.model import LanguageModel

    loaded = LanguageModel(model, settings.precision, template=settings.template)
    engine = Engine(loaded, max_batch=settings.concurrency)
    _warn_of_trained_tasks(Path(model), tasks)
    return engine


def model_name(model: str | Path | Policy) -> str:
    return model.name if isinstance(model, Policy) else str(model)


def evaluation_identity(
    environment: OpenEnvironment, policy: Policy, tasks: Sequence[Task], settings: EvalSettings
) -> dict[str, Any]:
    return identify(environment, {settings.split: tasks}, policy.fingerprint()) | {
        "samples": settings.samples,
        "temperature": float(settings.samples > 1) if settings.temperature is None else settings.temperature,
        "seed": settings.seed,
        "limits": settings.limits.unaided().identity(),
    }


def evaluate_into(
    folder: Path,
    environment: OpenEnvironment,
    policy: Policy,
    name: str,
    tasks: Sequence[Task],
    settings: EvalSettings,
    progress: Progress,
    workers: Workers | None = None,
) -> Summary:
    settings = settings.model_copy(update={"limits": settings.limits.unaided()})
    identity = evaluation_identity(environment, policy, tasks, settings)
    details = {
        "model": name,
        "dtype": policy.number_format,
        "config": settings.model_dump(mode="json"),
        "paths": locate(environment.plain_options(paths=True), folder),
    }
    runner = Runner(
        environment, policy, settings.limits, identity["temperature"], settings.concurrency, workers=workers
    )
    endpoint = policy if isinstance(policy, Endpoint) else None
    if endpoint and not RUN.holds(folder):
        endpoint.check()
    with Run.writing(folder, "eval", identity, details, EVAL_DEFAULTS) as run:
        run.add_tasks(settings.split, tasks)
        with watching(run, environment.data_folders()), charging(run, environment.judge, endpoint):
            _play_missing(run, runner, tasks, settings, progress)
        summary = summarise(run.episodes()).model_copy(update={"notes": environment.grading_notes(tasks)})
        run.add("eval", 0, [], summary.model_dump(mode="json"))
    if summary.success_rate is None and all(map(model_failed, run.episodes())):
        raise PolicyError(describe_errors(summary))
    if summary.errors:
        logger.warning("%s", describe_errors(summary))
    return summary


def _play_missing(
    run: Run, runner: Runner, tasks: Sequence[Task], settings: EvalSettings, progress: Progress
) -> None:
    scored, failed = run.scored("eval"), run.failed("eval")
    rollouts = plan_rollouts(tasks, settings.samples, settings.seed)
    missing = [each for each in rollouts if (each.task.id, each.id.sample) not in scored]
    done, failures_in_a_row, has_scored = len(rollouts) - len(missing), 0, bool(scored)
    if missing and isinstance(runner.policy, Endpoint) and scored:
        runner.policy.check()

    def keep(episode: Episode) -> None:
        nonlocal done, failures_in_a_row, has_scored
        store(episode)
        done += 1
        progress("Evaluating", done, len(rollouts))
        if episode.error and isinstance(runner.policy, Endpoint):
            runner.policy.budget.check()
        has_scored |= not episode.error
        # A few tools that hang end together, after all the rest. So they count only if nothing works.
        always_hangs = episode.stop in (Stop.TOOL_TIMEOUT, Stop.TIME_LIMIT) and not has_scored
        if not (model_failed(episode) or always_hangs):
            failures_in_a_row = 0
        elif (episode.task_id, episode.sample) not in failed:
            # Those that always fail come first on resuming, and must not keep the rest from being played.
            failures_in_a_row += 1
        if failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            stopped = f"keeps failing, so the run has stopped and can resume: {episode.error}"
            if model_failed(episode):
                raise PolicyError(f"the model {stopped}")
            raise OutriderError(f"the environment {stopped}")

    progress("Evaluating", done, len(rollouts))
    with committing(run) as store:
        runner.stream(missing, keep)


def _warn_of_idle_settings(policy: Policy, settings: EvalSettings) -> None:
    given = settings.limits.model_fields_set | settings.model_dump(exclude_defaults=True).keys()
    idle: dict[str, str] = {}
    if isinstance(policy, Demonstrator):
        of_a_model = "precision", "temperature", "max_reply_tokens", "max_context_tokens", "context"
        idle = dict.fromkeys(of_a_model, f"on {policy.name}, which is no language model")
    elif isinstance(policy, Endpoint):
        idle = {"precision": "at an endpoint"}
        if settings.limits.context == "stop":
            idle["max_context_tokens"] = "at an endpoint, unless the context is `drop` or `summary`"
    for name in sorted(given & idle.keys()):
        logger.warning("%s has no effect %s.", name, idle[name])


def _warn_of_trained_tasks(model: Path, tasks: Sequence[Task]) -> None:
    if run := run_around(model):
        trained = set(run.task_digests("train").values())
        if seen := sum(task_digest(task) in trained for task in tasks):
            logger.warning("%d of these %d tasks are in %s's training split.", seen, len(tasks), model)


def _warn_of_other_options(model: Path, environment: OpenEnvironment) -> None:
    """An option that changes the instructions may change the form of the answer, and so its grade."""
    manifest = RUN.read(model) if RUN.holds(model) else {}
    trained = manifest.get("interface", {}).get("instructions")
    is_same = manifest.get("identity", {}).get("environment") == environment.name
    if is_same and trained not in (None, environment.prototype.instructions):
        logger.warning("%s was trained under other instructions: give the options that it had.", model)
