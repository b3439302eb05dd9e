"""The flags with which a command sends its episodes to OpenTelemetry."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from outrider.core.errors import OutriderError
from outrider.rollouts.tracing import send_traces

_TRACED = "eval", "train", "learn", "ask", "serve"


def with_trace_flags(name: str, command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command that plays an agent's episodes."""
    if name not in _TRACED:
        return command

    def run(
        *,
        otlp: Annotated[
            str | None, typer.Option(metavar="URL", help="Send traces to this OpenTelemetry receiver.")
        ] = None,
        otlp_content: Annotated[
            bool, typer.Option("--otlp-content", help="Put the messages and tool results in those traces.")
        ] = False,
        **others: Any,
    ) -> None:
        if otlp_content and otlp is None:
            raise OutriderError("--otlp-content needs --otlp URL")
        with nullcontext() if otlp is None else send_traces(otlp, content=otlp_content):
            command(**others)

    *own, _ = inspect.signature(run).parameters.values()
    flags = [*inspect.signature(command).parameters.values(), *own]
    vars(run)["__signature__"], run.__doc__ = inspect.Signature(flags), command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in flags}
    return run
