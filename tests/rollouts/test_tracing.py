"""Spans as a real OTLP receiver gets them, from an evaluation, a training and a service."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from support.chat_server import chat_server
from support.in_process import invoke
from support.manual import QUICK, commands, example, run
from support.playing import Echo, call, play
from support.serving import echo_then_seven, serving

from outrider import (
    Endpoint,
    OutriderError,
    Reward,
    ScriptedPolicy,
    Task,
    audit,
    evaluate,
    send_traces,
    tool,
    train,
)

SECRET = "the-hidden-answer"


@contextmanager
def receiver(status=200):
    got = SimpleNamespace(spans=[], raw=b"", headers={})

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            got.raw, got.headers = got.raw + body, self.headers
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                got.spans += (read(span) for scope in resource.scope_spans for span in scope.spans)
            self.send_response(status if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        got.url = f"http://127.0.0.1:{server.server_port}"
        got.named = lambda start: [span for span in got.spans if span.name.startswith(start)]
        try:
            yield got
        finally:
            server.shutdown()


def read(span):
    values = {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
    times = {"start": span.start_time_unix_nano / 1e9, "end": span.end_time_unix_nano / 1e9}
    return SimpleNamespace(name=span.name, proto=span, values=values, **times)


class Secretive(Echo):
    """Its hidden data is in its changes, its demonstration, and its second task's error."""

    def tasks(self, split):
        return [
            Task(id=name, prompt=f"Go, {split}.", hidden={"answer": SECRET}) for name in ("fine", "broken")
        ]

    @tool
    def echo(self, text: str) -> str:
        self.note_change(**self.task.hidden)
        if self.task.id == "broken":
            raise ValueError(self.task.hidden)
        return text.upper()

    def demonstrate(self):
        yield self.task.hidden["answer"]

    def score(self, episode):
        return Reward(value=(right := episode.answer in ("7", SECRET)), success=right)


def test_an_episode_is_a_tree_of_conventional_spans_with_no_text(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=mine")
    with receiver() as got, chat_server(echo_then_seven) as chat:
        with send_traces(got.url):
            evaluate(Secretive, Endpoint("small,top_p=1", chat.url))
        evaluate(Secretive, Endpoint("small", chat.url))
    fine, broken = sorted(got.named("invoke_agent Secretive"), key=lambda span: "error.type" in span.values)
    assert fine.values == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "Secretive",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 180,
        "gen_ai.usage.output_tokens": 20,
        "outrider.task_id": "fine",
        "outrider.sample": 0,
        "outrider.stop": "answered",
        "outrider.reward": 1.0,
        "outrider.success": True,
    }

    def children(root):
        found = (span for span in got.spans if span.proto.parent_span_id == root.proto.span_id)
        return sorted(found, key=lambda span: span.start)

    asked, used, _, _ = parts = children(fine)
    assert [span.name for span in parts] == ["chat small", "execute_tool echo", "chat small", "score"]
    assert {span.proto.trace_id for span in parts} == {fine.proto.trace_id} != {broken.proto.trace_id}
    assert (asked.proto.kind, asked.values["gen_ai.usage.input_tokens"]) == (Span.SPAN_KIND_CLIENT, 90)
    assert (used.values["gen_ai.tool.name"], used.values["gen_ai.tool.call.id"]) == ("echo", "id0")
    failed = [span.proto.status.code == Status.STATUS_CODE_ERROR for span in (broken, *children(broken))]
    assert (failed, broken.values["error.type"]) == ([True, False, True], "environment_error")
    assert got.headers["x-key"] == "mine"
    assert not [text for text in (SECRET, "Go, test", '"hi"') if text.encode() in got.raw]


def test_content_is_what_the_model_saw_and_never_what_is_hidden():
    with receiver() as got, send_traces(f"{got.url}/v1/traces", content=True):
        evaluate(Secretive, ScriptedPolicy([call(text="hi"), call("absent"), "7"]))
        audit(Secretive, limit=1)
    assert SECRET.encode() not in got.raw
    [root] = [span.values for span in got.named("invoke_agent") if "outrider.reward" in span.values]
    kinds = [part["type"] for each in json.loads(root["gen_ai.input.messages"]) for part in each["parts"]]
    assert kinds == ["text", *["tool_call", "tool_call_response"] * 2]
    assert json.loads(root["gen_ai.output.messages"]) == [
        {"role": "assistant", "parts": [{"type": "text", "content": "7"}], "finish_reason": "stop"}
    ]
    calls = [span.values for span in got.named("execute_tool")]
    assert ('{"text": "hi"}', "HI") in [
        (each["gen_ai.tool.call.arguments"], each.get("gen_ai.tool.call.result")) for each in calls
    ]
    assert [each["gen_ai.tool.name"] for each in calls if each.get("error.type") == "bad_call"] == ["absent"]


def test_a_services_spans_have_true_times_though_its_clocks_stop_in_queues(tmp_path):
    moments = {}

    class Slow(Echo):
        def score(self, episode):
            time.sleep(0.3)
            moments[episode.sample] = time.time()
            time.sleep(0.3)
            return super().score(episode)

    with (
        receiver() as got,
        chat_server(echo_then_seven) as chat,
        send_traces(got.url),
        serving(tmp_path, Slow, chat=chat, settings={"score_slots": 1}) as service,
    ):
        began = time.time()
        assert len(list(service.client.episodes(service.client.submit("Slow", samples=3)))) == 3
        recording = service.client.record("mine")
        request = {"messages": [{"role": "user", "content": "?"}]}
        service.http.post(f"{recording.base_url}/chat/completions", json=request)
        service.client.finish(recording, 0.5)
    for root in got.named("invoke_agent Slow"):
        *played, scored = (span for span in got.spans if span.proto.parent_span_id == root.proto.span_id)
        assert began < root.start < scored.start < moments[root.values["outrider.sample"]] < scored.end
        assert all(span.end < scored.start + 0.001 for span in played)
    # Each had played before the last was scored, however long it then waited.
    assert max(span.end for span in got.named("execute_tool")) < max(moments.values()) - 0.3
    [recorded] = got.named("invoke_agent recorded")
    assert (recorded.values["outrider.reward"], len(got.named("chat "))) == (0.5, 7)


def test_a_training_names_its_model_and_its_steps(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)
    config = QUICK | {"warm_start.demonstrations": 1, "dev.tasks": 0, "limits.max_reply_tokens": 20}
    with receiver() as got, send_traces(got.url, content=True):
        train(Secretive, tiny(), out=tmp_path / "run", config=config | {"limits.max_turns": 1})
    steps = [span.values.get("outrider.step") for span in got.named("invoke_agent")]
    assert steps.count(1) == 2 and len(got.named(f"chat {tiny()}")) >= len(steps)
    assert SECRET.encode() not in got.raw


def test_only_the_flag_sends_anything(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with receiver() as got, chat_server(echo_then_seven) as chat:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", got.url)
        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
        [words] = commands(example("tracing.md", language="sh").replace("http://localhost:4318", got.url))
        words += ["--model", "small", "--base-url", chat.url, "--limit", 1, "--max-turns", 1]
        invoke(*(word for word in words if word not in ("--otlp", got.url)), "--out", "other")
        assert not got.raw
        invoke(*words)
        assert len(got.named("invoke_agent")) == 1
        code = example("tracing.md").replace("http://localhost:4318", got.url)
        run(code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', "model"), model=ScriptedPolicy(["No."]))
        assert len(got.named("invoke_agent")) == 3


def test_a_receiver_that_refuses_costs_no_episode_and_is_reported(caplog):
    with receiver(status=401) as got, send_traces(got.url):
        [episode] = play(Echo, ScriptedPolicy(["7"]))
    assert episode.reward.success
    assert f"3 of 3 spans did not reach {got.url}" in caplog.text


def test_a_bad_address_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(OutriderError, match="like http://localhost:4318"), send_traces("localhost:4318"):
        pass
    monkeypatch.setitem(sys.modules, "outrider.rollouts.otel", None)
    with pytest.raises(OutriderError, match=r"\[otel\]"), send_traces("localhost"):
        pass
