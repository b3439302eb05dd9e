"""An episode as spans, by OpenTelemetry's conventions for generative AI.

They are built from its trace once it has ended, so the agent loop knows nothing of them. An event's changes
and an error's message may quote a task's hidden data, and are never sent.
"""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from yarl import URL

from outrider.core.episode import Episode, Event, Stop
from outrider.core.errors import OutriderError
from outrider.core.messages import Message, ToolCall, encodable
from outrider.inference.endpoint import Endpoint
from outrider.inference.policy import Policy
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.application import NoModel

logger = logging.getLogger(__name__)
MAX_WAITING_SPANS = 65536
_CUT_OFF = Stop.REPLY_LIMIT, Stop.CONTEXT_LIMIT, Stop.TURN_LIMIT
_FAILING_PARTS = {
    Stop.POLICY_ERROR: ["model"],
    Stop.TOOL_TIMEOUT: ["setup", "tool", "user"],
    Stop.ENVIRONMENT_ERROR: ["setup", "tool", "user"],
    Stop.SCORE_ERROR: ["score"],
}
_Attributes = dict[str, Any]


class _CountingExporter(OTLPSpanExporter):
    delivered = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        self.delivered += len(spans) * (result is SpanExportResult.SUCCESS)
        return result


class SpanSender:
    """It has a provider of its own, so it is apart from any other instrumentation in the program."""

    def __init__(self, url: str, has_content: bool) -> None:
        address = _traces_address(url)
        self._exporter, self._has_content, self._made = _CountingExporter(str(address)), has_content, 0
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "outrider"})
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter, MAX_WAITING_SPANS))
        self._tracer = self._provider.get_tracer("outrider", version("outrider"))
        self._host = address.origin()

    def close(self) -> None:
        self._provider.shutdown()
        if lost := self._made - self._exporter.delivered:
            logger.warning("%d of %d spans did not reach %s.", lost, self._made, self._host)

    def send(self, episode: Episode, agent: str, policy: Policy, step: int | None) -> None:
        # A demonstration or an audit's cheat is no agent, and knows the hidden answer.
        if isinstance(policy, Demonstrator) and not isinstance(policy, NoModel):
            return
        ended, model = time.time(), _model(policy)
        began = ended - episode.seconds - max((event.queued for event in episode.trace), default=0)
        about = model | _about(episode, agent, step)
        if self._has_content:
            about |= _transcript(episode)
        root = self._start(Context(), f"invoke_agent {agent}", began, about)
        if not root.is_recording():
            return
        parent = set_span_in_context(root)
        for event, name, attributes in self._parts(episode, model, has_model=not policy.is_demonstration):
            start = began + event.queued + event.start
            self._start(parent, name, start, attributes).end(_nanoseconds(start + event.seconds))
        root.end(_nanoseconds(ended))

    def _parts(
        self, episode: Episode, model: _Attributes, has_model: bool
    ) -> Iterator[tuple[Event, str, _Attributes]]:
        calls = iter(episode.calls)
        results = {each.tool_call_id: each.content for each in episode.messages if each.role == "tool"}
        for event in episode.trace:
            # An episode that fails does so in its last part.
            has_failed = event is episode.trace[-1] and event.kind in _FAILING_PARTS.get(episode.stop, ())
            failure = {"error.type": episode.stop.value} if has_failed else {}
            if event.kind == "tool":
                for call in _calls_of(event, calls):
                    attributes = self._tool(call, results.get(call.id))
                    yield event, f"execute_tool {call.name}", attributes | failure
            elif event.kind == "model" and has_model:
                chat = {"gen_ai.operation.name": "chat", **model, **_usage(event)}
                yield event, f"chat {model['gen_ai.request.model']}", chat | failure
            else:
                yield event, "decide" if event.kind == "model" else event.kind, failure

    def _tool(self, call: ToolCall, result: str | None) -> _Attributes:
        content = {"gen_ai.tool.call.arguments": _json(call.arguments), "gen_ai.tool.call.result": result}
        return {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.type": "function",
            "gen_ai.tool.name": call.name,
            "gen_ai.tool.call.id": call.id,
            "error.type": "bad_call" if call.error else None,
            **(content if self._has_content else {}),
        }

    def _start(self, parent: Context, name: str, start: float, attributes: _Attributes) -> Span:
        known = encodable({key: value for key, value in attributes.items() if value is not None})
        kind = SpanKind.CLIENT if known.get("gen_ai.operation.name") == "chat" else SpanKind.INTERNAL
        span = self._tracer.start_span(encodable(name), parent, kind, known, start_time=_nanoseconds(start))
        if "error.type" in known:
            span.set_status(StatusCode.ERROR)
        self._made += span.is_recording()
        return span


def _traces_address(url: str) -> URL:
    with suppress(ValueError):
        if (address := URL(url)).scheme in ("http", "https") and address.host:
            path = address.path.rstrip("/")
            whole = path if path.endswith("/traces") else f"{path}/v1/traces"
            return address.with_path(whole).with_query(address.query)
    raise OutriderError(
        "the address for traces should be an OTLP/HTTP receiver's, like http://localhost:4318"
    )


def _model(policy: Policy) -> _Attributes:
    if isinstance(policy, Endpoint):
        return {"gen_ai.provider.name": "openai", "gen_ai.request.model": policy.model.partition(",")[0]}
    # The engine's name says nothing of its model.
    name = getattr(getattr(policy, "model", None), "base", policy.name)
    return {"gen_ai.provider.name": "outrider", "gen_ai.request.model": str(name)}


def _about(episode: Episode, agent: str, step: int | None) -> _Attributes:
    reward = episode.reward
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": agent,
        **_usage(episode),
        "error.type": episode.stop.value if episode.error else None,
        "outrider.task_id": episode.task_id,
        "outrider.sample": episode.sample,
        "outrider.step": step,
        "outrider.stop": episode.stop.value,
        "outrider.reward": reward.value if reward else None,
        "outrider.success": reward.success if reward else None,
    }


def _usage(spent: Episode | Event) -> _Attributes:
    return {
        "gen_ai.usage.input_tokens": spent.prompt_tokens,
        "gen_ai.usage.output_tokens": spent.completion_tokens,
    }


def _calls_of(event: Event, calls: Iterator[ToolCall]) -> Iterator[ToolCall]:
    """An environment that runs a reply's calls itself has one event for them, with all their names."""
    names = []
    for call in calls:
        yield call
        names.append(call.name)
        if len(", ".join(names)) >= len(event.name):
            return


def _transcript(episode: Episode) -> _Attributes:
    """The output is the agent's last message if nothing followed it, and the input is all the rest."""
    messages = [{"role": message.role, "parts": [*_message_parts(message)]} for message in episode.messages]
    if not (episode.turns and messages and messages[-1]["role"] == "assistant"):
        return {"gen_ai.input.messages": _json(messages)}
    ending = {"finish_reason": "length" if episode.stop in _CUT_OFF else "stop"}
    return {
        "gen_ai.input.messages": _json(messages[:-1]),
        "gen_ai.output.messages": _json([messages[-1] | ending]),
    }


def _message_parts(message: Message) -> Iterator[dict[str, Any]]:
    if message.reasoning:
        yield {"type": "reasoning", "content": message.reasoning}
    if message.role == "tool":
        yield {"type": "tool_call_response", "id": message.tool_call_id, "response": message.content}
    elif message.content:
        yield {"type": "text", "content": message.content}
    for call in message.tool_calls:
        yield {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
