"""`outrider serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from outrider.cli import arguments
from outrider.core.errors import OutriderError, explain
from outrider.inference.kinds import SERVERS

_ASK_TOKEN = "OUTRIDER_ASK_TOKEN"


def command(
    *,
    environments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ENV|RUN]...", help="Installed names or file.py:Class, and one trained run or index."
        ),
    ] = None,
    model: arguments.ModelOrEndpoints = None,
    state: Annotated[Path, typer.Option(help="The folder for jobs, episodes and feedback.")] = Path(
        "runs/service"
    ),
    port: Annotated[int, typer.Option(help="0 takes any free one.")] = 8700,
    host: Annotated[
        str,
        typer.Option(help=f"Beyond loopback, {arguments.TOKEN_VARIABLE} or {_ASK_TOKEN} must hold a token."),
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that clients reach it by.")
    ] = None,
    options: arguments.Options = None,
    index: Annotated[Path | None, typer.Option(help="With a run: search this index instead.")] = None,
    environment: arguments.MovedEnvironment = None,
    backend: Annotated[
        list[str] | None, typer.Option(metavar="KIND=URL", help=f"A token server: {', '.join(SERVERS)}.")
    ] = None,
    base_url: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A chat endpoint. Its episodes have no tokens.")
    ] = None,
    allow_backend: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="Where back ends may be added; * is a wildcard."),
    ] = None,
    api_key_env: Annotated[
        str, typer.Option(help="The variable that holds the key of the back ends named here.")
    ] = arguments.KEY_VARIABLE,
    setup_slots: Annotated[int | None, typer.Option(help="Episodes being set up. Default: 32.")] = None,
    run_slots: Annotated[int | None, typer.Option(help="Episodes being played. Default: 256.")] = None,
    score_slots: Annotated[int | None, typer.Option(help="Episodes being scored. Default: 64.")] = None,
    max_in_flight: Annotated[int | None, typer.Option(help="Begun episodes. Default: all slots.")] = None,
    max_queued: Annotated[int | None, typer.Option(help="Unfinished episodes. Default: 1,000,000.")] = None,
    drain_seconds: Annotated[float | None, typer.Option(help="The wait after SIGTERM. Default: 30.")] = None,
    max_turns: arguments.MaxTurns = None,
    limit_flags: arguments.LimitFlags,
    precision: arguments.Precision = "auto",
    template: arguments.Template = None,
    cluster: arguments.RayFlags,
    judging: arguments.JudgeFlags,
) -> None:
    """Serve a trained agent to people, serve episodes to any trainer, or record any agent."""
    from pydantic import ValidationError

    from outrider.service.app import ServiceSettings
    from outrider.service.serve import serve

    if base_url and not model:
        raise OutriderError("--base-url needs --model, with the name that the endpoint knows")
    backends = [*map(_backend, backend or ()), *({"kind": "chat", "url": url} for url in base_url or ())]
    given = arguments.without_unset(
        host=host,
        port=port,
        token=arguments.service_token(),
        ask_token=os.environ.get(_ASK_TOKEN, "").strip() or None,
        allowed_hosts=allow_host,
        backends=backends,
        allowed_backends=allow_backend,
        precision=precision,
        template=arguments.pairs(template, "--template"),
        setup_slots=setup_slots,
        run_slots=run_slots,
        score_slots=score_slots,
        max_in_flight=max_in_flight,
        max_queued=max_queued,
        drain_seconds=drain_seconds,
        limits=limit_flags.read(max_turns),
        ray=cluster.read(),
    )
    try:
        settings = ServiceSettings(**given)
    except ValidationError as error:
        raise OutriderError(explain(error)) from None
    _log_as_json()
    serve(
        environments or [],
        model,
        state,
        settings,
        options=arguments.pairs(options),
        index=index,
        environment=environment,
        judge=judging.read(),
        api_key=arguments.model_key(api_key_env),
        **arguments.without_unset(token_budget=judging.token_budget),
    )


def _backend(flag: str) -> dict[str, Any]:
    kind, _, url = flag.partition("=")
    if kind.lower() not in SERVERS or not url:
        raise OutriderError(f"--backend takes KIND=URL, where KIND is one of {', '.join(SERVERS)}")
    return {"kind": kind.lower(), "url": url}


def _log_as_json() -> None:
    from pythonjsonlogger.json import JsonFormatter

    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(["levelname", "message"], rename_fields={"levelname": "level"}, timestamp="time")
    )
    logging.getLogger().addHandler(handler)
    logging.getLogger("outrider").setLevel(logging.INFO)
