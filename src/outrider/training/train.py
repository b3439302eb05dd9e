"""Training a model in any environment."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from outrider.core.progress import Progress, no_progress
from outrider.devices import named_device
from outrider.inference.endpoint import Endpoint
from outrider.runs.spending import open_judge
from outrider.runs.store import RUN, Run, has_work
from outrider.training.config import ConfigSource, TrainConfig
from outrider.training.distributed import join_processes
from outrider.training.dry_run import choose_model, require_memory, settle
from outrider.training.learner import Learner, follow, load_model
from outrider.training.mixture import Environments, open_environments
from outrider.training.plan import check_for_service, plan_at_service, plan_here
from outrider.training.requirements import check_endpoint_teacher, warn_of_idle_settings
from outrider.training.state import TrainState
from outrider.training.trainer import describe_training, run_training
from outrider.training.vllm import check_vllm

if TYPE_CHECKING:
    from outrider.service import Client


def train(
    environment: Environments,
    model: str | Path | None = None,
    *,
    out: str | Path,
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    judge: Endpoint | None = None,
    teacher: Endpoint | str | Path | None = None,
    service: "Client | None" = None,
    progress: Progress = no_progress,
) -> TrainState:
    """Train a model by SFT, and then by RL. The same call again goes on from the last checkpoint.

    The model is by default the config's, or else a small one. A list of environments is a mixture. A
    `teacher` is an endpoint whose successes SFT imitates, or a local model that corrects failed rollouts.
    With a `service`, `environment` is the name that it serves, and every episode is played there. Of several
    processes, only the first returns the state.
    """
    folder = Path(out)
    asked = settle(config, folder, teacher)
    model, settings = choose_model(model, asked), asked.sized_for(named_device(asked.device))
    with join_processes(settings.parallel, settings.device) as processes, ExitStack() as stack:
        if not processes.is_leader:
            follow(processes)
            return TrainState()
        RUN.check_writable(folder)
        warn_of_idle_settings(asked, has_service=bool(service))
        if service:
            check_for_service(settings, options, judge)
            plan = plan_at_service(service, environment, settings)
        else:
            grader = open_judge(judge, folder)
            opened = stack.enter_context(open_environments(environment, options, grader, folder, model))
            plan = plan_here(opened.prepared, settings, folder, audits=True)
        if isinstance(teacher, Endpoint):
            check_endpoint_teacher(plan.config, has_service=bool(service))
            if not has_work(folder):
                teacher.check("--teacher-url")
            plan = replace(plan, teacher=teacher)
        check_vllm(plan.config)
        require_memory(model, plan.config, processes.size)
        loaded = load_model(model, plan.config, processes)
        identity = plan.identity(loaded.fingerprint())
        details = describe_training(str(model), loaded, plan.config)
        run = stack.enter_context(Run.writing(folder, "train", identity, details, TrainConfig().identity()))
        return run_training(run, plan, Learner(loaded, plan.config, processes), progress)
