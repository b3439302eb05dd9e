"""Sending episodes' traces to OpenTelemetry, for as long as the user asks for it and never otherwise."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from outrider.core.errors import OutriderError

if TYPE_CHECKING:
    from outrider.core.episode import Episode
    from outrider.inference.policy import Policy
    from outrider.rollouts.otel import SpanSender

_senders: "list[SpanSender]" = []


@contextmanager
def send_traces(url: str, *, content: bool = False) -> Iterator[None]:
    """Send each episode that ends within the block to an OTLP/HTTP receiver, as OpenTelemetry spans.

    With `content`, the spans also hold the messages, and the tools' arguments and results.
    """
    try:
        from outrider.rollouts.otel import SpanSender
    except ModuleNotFoundError:
        raise OutriderError("traces need OpenTelemetry: run `pip install '.[otel]'` in a clone") from None
    with closing(SpanSender(url, content)) as sender:
        _senders.append(sender)
        try:
            yield
        finally:
            _senders.remove(sender)


def trace(episode: "Episode", agent: str, policy: "Policy", step: int | None = None) -> None:
    """Call this as an episode ends, since its times are counted back from now."""
    for sender in _senders:
        sender.send(episode, agent, policy, step)
