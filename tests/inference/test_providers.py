import asyncio
import json
import pickle
import socket
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, TypeAdapter
from support import providers
from support.chat_server import chat_server, completion, in_turn
from support.chat_server import pauses as pauses
from support.playing import Echo, play
from support.providers import PROVIDERS, error, google_error, schemas_in

from outrider import Endpoint, JudgeError, Message, OutriderError, Tool, ToolCall, evaluate, read_episodes
from outrider.inference import endpoint as endpoints
from outrider.inference.connection import read_error
from outrider.inference.judge import EndpointJudge
from outrider.inference.providers import read_model
from outrider.inference.schemas import plain_parameters
from outrider.rollouts.event_loop import run_to_end


class Forced(Echo):
    answer_prefix = "Answer:"


def once(respond, environment=Echo, model="big", **limits):
    with chat_server(respond) as server:
        [episode] = play(environment, Endpoint(model, server.url), **limits)
    return episode, server.bodies


def judging(url, ask=lambda judge: judge.holds("It is right.", answer="7")):
    async def run():
        judge = EndpointJudge(Endpoint("big", url))
        try:
            return await ask(judge)
        finally:
            await judge.disconnect()

    return run_to_end(run())


def as_user(judge):
    return judge.chat(
        [Message(role="system", content="Be a customer."), Message(role="user", content="Hello?")]
    )


def with_message(finish="stop", usage=None, choice=None, **message):
    reply = completion(finish=finish)
    reply[2]["choices"][0] |= {"message": message, **(choice or {})}
    reply[2]["usage"] |= usage or {}
    return reply


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_provider_plays_a_tool_episode_and_is_refused_nothing_the_second_time(provider):
    with provider("7\nand more").serving() as server:
        endpoint = Endpoint("big", server.url)
        for _ in range(2):
            server.bodies.clear()
            [episode] = play(Echo, endpoint, temperature=0.0, max_reply_tokens=50, stop=["\n"])
            assert (episode.error, episode.answer, episode.turns, episode.bad_calls) == (None, "7", 3, 0)
    assert len(server.bodies) == 3
    limits = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    assert [server.bodies[-1][name] for name in limits if name in server.bodies[-1]] == [50]
    assert "skip_thought" not in json.dumps(server.bodies)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_provider_answers_when_its_turns_are_over(provider):
    with provider().serving() as server:
        [episode] = play(Forced, Endpoint("big", server.url), max_turns=1)
    assert (episode.error, episode.stop, episode.answer) == (None, "turn_limit", "7")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_provider_judges_and_plays_a_user(provider):
    with provider("**No** — it is not.").serving() as server:
        assert judging(server.url) is False
        assert judging(server.url, as_user) == "**No** — it is not."


@pytest.mark.parametrize("provider", [providers.Gemini, providers.DeepSeek])
def test_calls_that_the_provider_did_not_make_are_accepted(provider):
    class Opened(Echo):
        def rewrite_history(self, messages):
            return [Message.model_validate_json(message.model_dump_json()) for message in messages]

    with provider().serving() as server:
        [episode] = play(Opened, Endpoint("big", server.url))
    assert (episode.error, episode.answer) == (None, "7")


def test_reasoning_goes_back_unchanged_and_only_where_it_is_taken():
    first = completion(calls=[("echo", '{"text": "a"}')])
    first[2]["choices"][0]["message"]["reasoning_content"] = " Hm.\n"
    refusal = error(400, "'messages.1': property 'reasoning_content' is unsupported")
    episode, bodies = once(in_turn(first, refusal, completion("7")))
    assert [body["messages"][1].get("reasoning_content") for body in bodies[1:]] == [" Hm.\n", None]
    assert episode.answer == "7"


def test_signatures_reach_ray_workers_and_stay_out_of_the_record():
    call = ToolCall(name="echo", hand_back='{"extra_content": 1}')
    message = Message(role="assistant", tool_calls=(call,), hand_back='{"reasoning": "a"}')
    assert pickle.loads(pickle.dumps(message)) == message
    assert "hand_back" not in message.model_dump_json() + json.dumps(Message.model_json_schema())


def test_a_responses_request_fits_openais_own_types_and_is_not_kept_by_them():
    from openai.types.responses import FunctionToolParam, ResponseInputItemParam
    from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming as Parameters

    with providers.NewerOpenAi().serving() as server:
        play(Echo, Endpoint("big,reasoning_effort=high", server.url), max_reply_tokens=99)
    body = server.bodies[-1]
    assert body.keys() <= Parameters.__annotations__.keys()
    assert (body["store"], body["reasoning"]) == (False, {"effort": "high"})
    TypeAdapter(list[ResponseInputItemParam]).validate_python(body["input"])
    TypeAdapter(list[FunctionToolParam]).validate_python(body["tools"])


def test_without_a_responses_route_reasoning_is_turned_off_aloud(caplog):
    episode, bodies = once(providers.NewerOpenAi().respond)
    assert (episode.answer, bodies[-1]["reasoning_effort"]) == ("7", "none")
    assert caplog.text.count("its reasoning is off") == 1
    episode, _ = once(providers.NewerOpenAi().respond, model="big,reasoning_effort=high")
    assert "use /v1/responses" in episode.error


def test_a_model_without_a_system_role_still_gets_its_instructions():
    def respond(body):
        if body["messages"][0]["role"] == "system":
            return google_error(400, "Developer instruction is not enabled for models/gemma-3-27b-it")
        return completion(body["messages"][0]["content"])

    with chat_server(respond) as server:
        assert judging(server.url, as_user) == "Be a customer.\n\nHello?"


def test_a_temperature_that_is_too_high_or_the_users_own_field_is_not_dropped():
    too_high = error(400, "Invalid 'temperature': decimal above maximum value. Expected a value <= 2")
    episode, bodies = once(lambda body: too_high, temperature=3.0)
    assert ("above maximum" in episode.error, len(bodies)) == (True, 1)
    episode, _ = once(providers.Anthropic().respond, model="big,temperature=0.5")
    assert "`temperature` is deprecated" in episode.error


def test_fields_follow_the_models_name():
    model = (
        'a/b:free,reasoning.effort=low, provider={"order": ["x", "y"]},temperature=null,seed=3,think=False'
    )
    _, [body] = once(lambda body: completion("7"), model=model)
    del body["messages"], body["tools"]
    wanted = {"reasoning": {"effort": "low"}, "provider": {"order": ["x", "y"]}, "seed": 3, "think": False}
    assert body == {"model": "a/b:free", **wanted}


@pytest.mark.parametrize("model", ["a,stream=true", "a,b=", "a,provider={order:[x]}", "a,b=1,b.c=2"])
def test_a_bad_field_is_refused_at_once(model):
    with pytest.raises(OutriderError):
        Endpoint(model, "http://127.0.0.1/v1")


def test_thinking_that_gemini_leaves_out_of_its_count_is_charged():
    with providers.Gemini().serving() as server:
        endpoint = Endpoint("big", server.url)
        play(Echo, endpoint)
    assert endpoint.budget.spent == 450


class Clause(BaseModel):
    kind: Literal["rent", "term"]
    days: Annotated[int, Field(gt=0)] | None = None
    parts: list["Clause"] = []


@pytest.mark.parametrize("provider", PROVIDERS)
def test_tools_that_a_provider_refuses_are_offered_in_plainer_form(provider):
    def file(clause: Clause, span: tuple[int, int] = (0, 1), temperature: float = 0) -> str:
        return clause.kind

    class Filing(Echo):
        def list_tools(self):
            tool = Tool.from_function(file)
            either = {
                "anyOf": [{"properties": {"id": {"const": 1}}}, {"properties": {"tags": {"type": "array"}}}]
            }
            named = Tool("files.add", "Add.", tool.parameters, file, tool.validator)
            return [named, Tool("find", "Find.", either, str), Tool("all", "List.", {"type": "object"}, str)]

    with provider(arguments={"clause": {"kind": "rent"}}).serving() as server:
        [episode] = play(Filing, Endpoint("big", server.url))
    assert (episode.error, episode.answer, episode.bad_calls) == (None, "7", 0)
    assert (episode.calls[0].name, episode.messages[2].content) == ("files.add", "rent")


def test_a_plain_schema_keeps_its_meaning():
    whole = {
        "properties": {"clause": {"$ref": "#/$defs/Clause"}},
        "$defs": Clause.model_json_schema()["$defs"],
    }
    assert plain_parameters(whole)["properties"]["clause"] == {
        "type": "object",
        "properties": {
            "kind": {"type": "string", "enum": ["rent", "term"]},
            "days": {"type": "integer", "description": '{"exclusiveMinimum": 0, "default": null}'},
            "parts": {
                "type": "array",
                "description": '{"default": []}',
                "items": {"type": "object"},
            },
        },
        "required": ["kind"],
    }


SCHEMAS = st.recursive(
    st.sampled_from(
        [
            True,
            {},
            {"$ref": "#"},
            {"$ref": "#/$defs/a"},
            {"type": ["string", "null"]},
            {"enum": [1, "a", None]},
        ]
    ),
    lambda inner: (
        st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, max_size=3))
        | st.fixed_dictionaries({"type": st.just("array")}, optional={"items": inner})
        | st.fixed_dictionaries(
            {"properties": st.dictionaries(st.sampled_from(["a", "type", "$ref"]), inner)}
        )
    ),
    max_leaves=8,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SCHEMAS, SCHEMAS)
def test_any_schema_becomes_plain(argument, shared):
    for schema in schemas_in(plain_parameters({"properties": {"x": argument}, "$defs": {"a": shared}})):
        assert schema.keys() <= providers.Gemini.KEYWORDS
        assert schema.keys() == {"anyOf"} or isinstance(schema["type"], str)
        assert ("items" in schema) == (schema.get("type") == "array")


KEYS = st.sampled_from(["error", "message", "code", "metadata", "raw", "choices", "object"])
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "429", "a b", "é\n"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(JSON)
def test_any_body_gives_a_complaint_and_any_value_is_a_field(value):
    assert 400 <= read_error(200, json.dumps(value)).status < 600
    assert read_model(f"big,a.b={json.dumps(value)},c=d") == ("big", {"a": {"b": value}, "c": "d"})


UNFINISHED = [
    *(completion("8", finish=reason) for reason in ("error", "abort", "insufficient_system_resource", "new")),
    (200, {}, {"error": {"code": 502, "message": "Provider returned error"}}),
    (200, {}, {"error": "upstream timed out"}),
    (200, {}, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
    with_message(content="8", choice={"error": {"code": 502, "message": "Provider disconnected"}}),
    with_message(content="", finish=None),
    with_message(content="", usage={"completion_tokens": 0}),
    (200, {}, b"\n\n\n"),
]


@pytest.mark.parametrize("failure", UNFINISHED)
def test_a_failure_under_status_200_is_tried_again_and_never_scored(pauses, failure):
    assert once(in_turn(failure, completion("7")))[0].reward.success
    episode, bodies = once(lambda body: failure)
    assert (episode.stop, episode.reward, len(bodies)) == ("policy_error", None, 5)


@pytest.mark.parametrize(
    "failure",
    [
        completion("8", finish="content_filter"),
        completion("8", finish="refusal"),
        (200, {}, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT", "index": 0}]}),
        with_message(content="", choice={"native_finish_reason": "SAFETY"}),
        (200, {}, {"error": {"code": 402, "message": "Insufficient credits"}}),
        error(402, "Insufficient Balance"),
        error(429, "You exceeded your current quota.", code="insufficient_quota"),
        error(429, "Request too large for big on tokens per min (TPM): Limit 30000, Requested 41000."),
        error(429, "Rate limit exceeded: free-models-per-day", code=429),
        google_error(
            429, "Quota exceeded.", details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]
        ),
        google_error(400, "API key not valid. Please pass a valid API key."),
    ],
)
def test_a_filter_a_spent_quota_and_a_bad_key_fail_at_once(failure):
    episode, bodies = once(lambda body: failure)
    assert (episode.stop, episode.reward, len(bodies)) == ("policy_error", None, 1)


def test_a_filtered_episode_is_played_again_on_resuming(tmp_path):
    replies = in_turn(completion("7"), completion(finish="content_filter"), completion("7"))
    with chat_server(replies) as server:
        found = [
            evaluate(
                Echo, Endpoint("big", server.url), tmp_path, options={"prompts": ["a", "b"]}, concurrency=1
            )
            for _ in range(2)
        ]
    assert ([summary.errors for summary in found], len(server.bodies)) == ([1, 0], 3)
    assert [episode.answer for episode in read_episodes(tmp_path)] == ["7", "7"]


@pytest.mark.parametrize(
    "busy",
    [
        google_error(429, "You exceeded your current quota, please check your plan and billing details."),
        (200, {}, {"error": {"code": 429, "message": "big is temporarily rate-limited upstream"}}),
        error(529, "Overloaded"),
    ],
)
def test_a_rate_limit_is_waited_out_for_over_a_minute(pauses, busy):
    episode, _ = once(lambda body: busy if sum(pauses) < 62 else completion("7"))
    assert episode.reward.success
    assert sum(pauses) < 80


def test_a_call_keeps_its_place_while_others_get_through(monkeypatch):
    refusals, sleep = [error(429, "Slow down.")] * 8, asyncio.sleep
    other = [Message(role="user", content="Another.")]

    async def let_another_through(seconds):
        await (endpoint.write(other) if seconds else sleep(0))

    def respond(body):
        return refusals.pop() if refusals and body.get("tools") else completion("7")

    monkeypatch.setattr(asyncio, "sleep", let_another_through)
    with chat_server(respond) as server:
        endpoint = Endpoint("big", server.url)
        assert play(Echo, endpoint)[0].reward.success


@pytest.mark.parametrize(
    "full",
    [
        error(400, "Input tokens exceed the configured limit of 272000 tokens."),
        error(400, "Your input is too large.", code="context_length_exceeded"),
        error(400, "prompt is too long: 200001 tokens > 200000 maximum"),
        error(400, "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"),
        google_error(
            400, "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."
        ),
        error(
            400, "This model's maximum context length is 131072 tokens. However, you requested 140000 tokens"
        ),
        (
            200,
            {},
            {"error": {"code": 400, "message": "This endpoint's maximum context length is 8192 tokens."}},
        ),
        error(
            400,
            "Provider returned error",
            metadata={"raw": '{"message": "Input is too long for the model."}'},
        ),
        error(400, "the input length exceeds the context length"),
    ],
)
def test_a_full_context_is_known_in_each_wording(full):
    episode, bodies = once(lambda body: full)
    assert (episode.stop, len(bodies)) == ("context_limit", 1)


@pytest.mark.parametrize(
    "garbled",
    [
        with_message(finish="function_call_filter: MALFORMED_FUNCTION_CALL", usage={"completion_tokens": 0}),
        error(500, "error parsing tool call: raw='{', err=unexpected end of JSON input"),
    ],
)
def test_a_call_that_the_provider_could_not_read_is_the_models_mistake(garbled):
    episode, _ = once(in_turn(garbled, completion("7")))
    assert (episode.answer, episode.bad_calls) == ("7", 1)


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "thinking", "thinking": [{"type": "text", "text": "8?"}]}, {"type": "text", "text": "7"}],
        [{"type": "reasoning", "text": "8?"}, "7"],
        "<thought>8?</thought>7",
        "8?\n</think>\n\n7",
        "\n<think>\n8?\n</think>\n\n7",
    ],
)
def test_reasoning_in_the_content_is_no_part_of_the_answer(content):
    episode, _ = once(lambda body: completion(content))
    assert (episode.answer, episode.last_reply.reasoning) == ("7", "8?")


@pytest.mark.parametrize(
    "refusal",
    [with_message(refusal="No, I can't."), completion([{"type": "refusal", "refusal": "No, I can't."}])],
)
def test_a_refusal_is_a_policys_answer_but_no_verdict_and_no_users_words(refusal):
    assert once(lambda body: refusal)[0].answer == "No, I can't."
    with chat_server(lambda body: refusal) as server:
        with pytest.raises(JudgeError, match="refused"):
            judging(server.url)
        with pytest.raises(JudgeError, match="refused"):
            judging(server.url, as_user)


def test_a_default_limit_that_reasoning_eats_is_raised_and_the_users_own_is_kept(caplog):
    def respond(body):
        enough = body.get("max_tokens", 512) > 2000
        return completion("yes") if enough else with_message(finish="length", reasoning_content="Hm")

    with chat_server(respond) as server:
        assert judging(server.url) is True
    episode, bodies = once(respond, max_reply_tokens=64)
    assert (episode.stop, len(bodies), "--max-reply-tokens" in caplog.text) == ("reply_limit", 1, True)
    with (
        chat_server(lambda body: completion("I would li", finish="length")) as server,
        pytest.raises(JudgeError, match="ran out of tokens"),
    ):
        judging(server.url, as_user)


@pytest.mark.parametrize("lists_models", [True, False])
@pytest.mark.parametrize(
    ("prompt_words", "result_words", "fits"),
    [(4000, 1, True), (5000, 1, False), (30, 2010, True), (30, 2030, False)],
)
def test_a_prompt_that_ollama_cuts_is_an_error(prompt_words, result_words, fits, lists_models):
    ollama = providers.Ollama(arguments={"text": "a ", "times": result_words}, lists_models=lists_models)
    with ollama.serving() as server:
        [episode] = play(Echo, Endpoint("big", server.url), {"prompts": ["go " * prompt_words]})
    assert episode.answer == "7" if fits else "OLLAMA_CONTEXT_LENGTH" in episode.error


def test_a_long_context_that_the_model_fills_at_ollama_is_its_own_limit():
    with providers.Ollama(arguments={"text": "a ", "times": 5000}, context=8192).serving() as server:
        [episode] = play(Echo, Endpoint("big", server.url))
    assert (episode.stop, episode.turns) == ("context_limit", 2)


def test_openrouter_is_told_not_to_cut_prompts(monkeypatch):
    monkeypatch.setitem(endpoints._FIELDS_BY_HOST, "127.0.0.1", endpoints._FIELDS_BY_HOST["openrouter.ai"])
    assert once(lambda body: completion("7"))[1][0]["plugins"] == [
        {"id": "context-compression", "enabled": False}
    ]


def test_errors_hold_no_key_account_or_address(pauses):
    key = "sk-a/b+secret1234"
    with chat_server(lambda body: reply) as server:
        text = f"Bad key {key} (sk-a/b****1234) in org-AbCdEfGh12345678AbCd at {server.url}/chat/completions"
        body = json.dumps({"error": {"message": text}, "user_id": "someone"}).replace("/", "\\/")
        reply = 401, {}, body.encode()
        [refused] = play(Echo, Endpoint("big", server.url, api_key=key))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        [unheard] = play(Echo, Endpoint("big", f"http://127.0.0.1:{port}/tenant/v1?key=secret1234"))
    assert "the endpoint of big answered 401: Bad key [key]" in refused.error
    for private in ("secret", "1234", "AbCd", "someone", "127.0.0.1", "tenant", str(port)):
        assert private not in refused.error + unheard.error


def test_a_missing_key_and_a_wrong_path_are_named():
    assert "No key was sent" in once(lambda body: error(401, "Missing bearer authentication"))[0].error
    with chat_server(lambda body: completion("7")) as server:
        [episode] = play(Echo, Endpoint("big", server.url.removesuffix("/v1")))
    assert "https://host/v1" in episode.error
