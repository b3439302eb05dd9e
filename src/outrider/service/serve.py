"""Serving environments, or a trained agent, until a signal stops it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from outrider.core.errors import OutriderError
from outrider.inference.endpoint import DEFAULT_TOKEN_BUDGET, Endpoint, TokenBudget
from outrider.inference.judge import EndpointJudge
from outrider.models import DEFAULT_MODEL
from outrider.process import collect_garbage_less_often
from outrider.rollouts.application import can_answer, open_answerer
from outrider.rollouts.cluster import open_workers
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.identity import migrated_options, share_options
from outrider.rollouts.loading import ENTRY_POINTS, EnvironmentSource, OpenEnvironment
from outrider.runs.store import RUN, has_work
from outrider.service.app import (
    Service,
    ServiceSettings,
    StopRequests,
    allow_many_sockets,
    listen,
    run_service,
)
from outrider.service.state import SERVICE


def serve(
    sources: Sequence[EnvironmentSource],
    model: str | None,
    state: Path,
    settings: ServiceSettings,
    *,
    options: Mapping[str, Any] | None = None,
    index: Path | None = None,
    environment: EnvironmentSource | None = None,
    judge: Endpoint | None = None,
    api_key: str | None = None,
    token_budget: int = DEFAULT_TOKEN_BUDGET,
    stop: StopRequests | None = None,
) -> None:
    """One of the sources may be a trained run, which is then the model, or an index. People can ask it."""
    runs = [source for source in sources if isinstance(source, str) and _is_run_or_index(source)]
    others = [source for source in sources if source not in runs]
    if len(runs) > 1:
        raise OutriderError("a service has one model: give one run")
    if index and not runs:
        raise OutriderError("--index is for `serve RUN`: for an environment, use -o index=INDEX")
    if environment and not runs:
        raise OutriderError("--env is for `serve RUN`: give an environment as an argument")
    if settings.ask_token and not (runs or settings.token):
        raise OutriderError("OUTRIDER_ASK_TOKEN opens only a run or an index: serve one, or unset it")
    if settings.ray and not others:
        raise OutriderError("--ray plays the jobs of environments: name one, or leave it out")
    SERVICE.check_writable(state)
    # A service stores no options, only whether it began before there were any `added_options`.
    is_older = SERVICE.holds(state) and not SERVICE.read(state).get("has_added_options")
    budget, stop = TokenBudget(token_budget), stop or StopRequests()
    if judge:
        judge.check("--judge-url")
        judge.budget = budget
    allow_many_sockets()
    collect_garbage_less_often()
    with ExitStack() as resources:
        listener = resources.enter_context(closing(listen(settings.host, settings.port)))
        environments: dict[str, OpenEnvironment] = {}
        shares = share_options(others, options or {}) if others or not runs else []
        for source, own in zip(others, shares, strict=True):
            grader = EndpointJudge(judge) if judge else None
            own = migrated_options(source, own) if is_older else own
            opened = resources.enter_context(OpenEnvironment(source, own, grader))
            if environments.setdefault(opened.name, opened) is not opened:
                raise OutriderError(f"two environments are named {opened.name}: rename or leave out one")
        agent = None
        for folder in map(Path, runs):
            answerer = open_answerer(folder, index, None if others else options, environment)
            agent = folder.resolve().name, resources.enter_context(answerer)
        resources.enter_context(SERVICE.lock(state))
        SERVICE.write(state, {"has_added_options": not is_older})
        served = [*environments.values()]
        workers = resources.enter_context(
            open_workers(settings.ray, served, settings.limits, settings.most_in_flight, waits_forever=True)
        )
        if agent and agent[1].needs_model:
            model = model or runs[0]
        elif others or settings.backends or settings.allowed_backends or not agent:
            model = model or (runs[0] if runs and has_work(Path(runs[0])) else DEFAULT_MODEL)
        service = Service(environments, model, state, settings, budget, api_key, workers, agent)
        resources.enter_context(stop.from_signals())
        if judge:
            resources.callback(lambda: run_to_end(judge.disconnect()))
        run_to_end(run_service(service, listener, stop), settings.limits.tool_timeout)


def _is_run_or_index(source: str) -> bool:
    """In `serve search -o index=search`, the first is the environment."""
    is_installed = source in entry_points(group=ENTRY_POINTS).names
    return RUN.holds(Path(source)) or (not is_installed and can_answer(Path(source)))
