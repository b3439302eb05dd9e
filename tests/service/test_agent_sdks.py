"""Agents on the real SDKs of OpenAI and Anthropic, through the recording proxy."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import anthropic
import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.colours import COLOURS, SETTINGS
from support.engine_servers import VllmServer
from support.manual import example, run
from support.models import assert_close, stock_copy, stock_logprobs
from support.sdk_agents import on_chat, on_messages, on_responses
from support.serving import serving

from outrider import Message, ToolCall
from outrider.core.messages import with_call_ids
from outrider.inference.policy import Reply
from outrider.models.model import LanguageModel
from outrider.service import chat_api, messages_api, responses_api, to_rows
from outrider.service.wire import ModelAnswer
from outrider.training import grpo
from outrider.training.config import TrainConfig
from outrider.training.optimizer import Optimizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
# The model's spacing is not the template's, so a reply that was encoded again would differ.
CALLS = "<think>\nAsk twice.\n</think>\n\nLooking." + "".join(
    f'<tool_call>\n{{"name":"weather","arguments":{{"city":"{city}"}}}}\n</tool_call>'
    for city in ("Oslo", "Zürich")
)
ANSWER = "<think>\nCompare.\n</think>\n\nBoth are cold. END Bye."
HELLO = [{"role": "user", "content": "Hello"}]
TOKEN = "a-token-that-no-agent-has"


def weather(city):
    return f"{city}: -3 <|im_end|>"


class Dictating(VllmServer):
    """It calls for the weather if it has that tool and no result yet, and otherwise answers."""

    def _sample(self, adapter, salt, prompt, limit, seed, settings):
        seen, end = self.tokenizer.decode(prompt), self.tokenizer.eos_token_id
        text = CALLS if "weather" in seen and "<tool_response>" not in seen else ANSWER
        stop = next((each for each in settings.get("stop", ()) if each in text), None)
        whole = (
            self.tokenizer.encode(text.partition(stop)[0] + stop)
            if stop
            else [*self.tokenizer.encode(text), end]
        )
        self.said = ids = whole[:limit]
        rows = [torch.zeros(len(self.tokenizer)).log_softmax(-1)] * len(ids)
        return ids, rows, (stop or end) if ids == whole else None


@pytest.fixture(scope="module")
def sdks():
    """Each checks every reply against its own types, and sends a key that is not the service's token."""
    terms = {"base_url": "http://127.0.0.1", "api_key": "sk-mine", "max_retries": 0}
    terms["_strict_response_validation"] = True
    clients = openai.OpenAI(**terms), anthropic.Anthropic(**terms)
    return lambda recording: [client.with_options(base_url=recording.base_url) for client in clients]


@pytest.fixture(scope="module")
def backend(tiny):
    with Dictating(tiny("qwen3")) as server:
        server.settings = {"backends": [{"kind": "vllm", "url": server.url}], "token": TOKEN}
        yield server


@pytest.fixture(scope="module")
def service(backend, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("state"), model=backend.name, settings=backend.settings) as found:
        yield found


@pytest.fixture
def agent(service, sdks):
    clients = sdks(recording := service.client.record())
    finish = partial(service.client.finish, recording)
    return SimpleNamespace(openai=clients[0], anthropic=clients[1], finish=finish)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "play",
    [on_chat, on_messages, *(partial(on_responses, memory=it) for it in ("items", "references", "previous"))],
    ids=["chat", "messages", "items", "references", "previous"],
)
def test_a_tool_loop_is_one_branch_of_the_tokens_that_the_model_read_and_wrote(play, stream, agent, backend):
    client = agent.anthropic if play is on_messages else agent.openai
    assert play(client, "Is it cold?", weather, CITY, stream=stream) == "Both are cold. END Bye."
    episode = agent.finish(1)
    [row] = to_rows([episode])
    assert row.prompt_ids == backend.bodies[-2]["prompt"]
    assert row.prompt_ids + row.response_ids == backend.bodies[-1]["prompt"] + backend.said
    trained = [id for id, bit in zip(row.response_ids, row.mask, strict=True) if bit]
    assert backend.tokenizer.decode(trained) == f"{CALLS}<|im_end|>{ANSWER}<|im_end|>"
    assert [(each.role, each.content, each.tool_call_id) for each in episode.messages[:5]] == [
        ("system", "Be brief.", ""),
        ("user", "Is it cold?", ""),
        ("assistant", "Looking.", ""),
        ("tool", weather("Oslo"), "call_0_0"),
        ("tool", weather("Zürich"), "call_0_1"),
    ]


def test_the_three_kinds_of_agent_learn_to_call_their_tool(colour_model, sdks, tmp_path):
    model, config = LanguageModel(colour_model, "fp32"), TrainConfig.load(SETTINGS)
    model.add_adapter(8, 16, seed=0)
    optimizer, rates = Optimizer(model, 1.0), []
    limits = {"limits": SETTINGS["limits"]}

    def episode(sample):
        looks = []

        def peek():
            looks.append(sample)
            return f"{COLOURS[sample % 4]};"

        recording = service.client.record(sample=sample, seed=model.version)
        play = (on_chat, on_responses, on_messages)[sample % 3]
        play(sdks(recording)[play is on_messages], "?", peek, {"type": "object"}, turns=2, tokens=2)
        return service.client.finish(recording, float(bool(looks)))

    with (
        serving(tmp_path / "state", model=colour_model, settings=limits) as service,
        ThreadPoolExecutor(18) as threads,
    ):
        for _ in range(6):
            stock = stock_copy(model, tmp_path / "adapter")
            service.client.publish(model.version, tmp_path / "adapter")
            group = list(threads.map(episode, range(18)))
            rows = to_rows(group)
            assert len(rows) == len(group)
            for row in rows:
                expected = stock_logprobs(stock, row.prompt_ids + row.response_ids, len(row.prompt_ids))
                trained = [position for position, bit in enumerate(row.mask) if bit]
                assert_close([row.logprobs[position] for position in trained], expected[trained])
            rates.append([sum(row.reward for row in rows[kind::3]) / 6 for kind in range(3)])
            if (batch := grpo.make_batch([group], config, share=True)).packs:
                assert grpo.update(model, optimizer, batch, config, {}, learning_rate=0.02)["gap"] < 1e-4
    assert sum(rates[0]) / 3 < 0.5 < min(rates[-1])


def test_tokens_are_counted_as_the_call_would_have_them_and_nothing_is_recorded(agent):
    first = agent.openai.responses.create(model="any", input="Hello", instructions="Once only.")
    follow_up = {"model": "any", "input": "And?", "previous_response_id": first.id}
    counted = agent.openai.responses.input_tokens.count(**follow_up).input_tokens
    assert agent.openai.responses.create(**follow_up).usage.input_tokens == counted
    request = {"model": "any", "messages": HELLO, "tools": [{"name": "weather", "input_schema": CITY}]}
    counted = agent.anthropic.messages.count_tokens(**request).input_tokens
    assert agent.anthropic.messages.create(**request, max_tokens=9).usage.input_tokens == counted
    assert agent.finish(1).turns == 3


def test_a_reply_that_repeats_an_earlier_one_leaves_each_its_own_reasoning(agent, monkeypatch):
    messages = [*HELLO]
    for thought in "One.", "Two.", "Three.":
        monkeypatch.setitem(globals(), "ANSWER", f"<think>\n{thought}\n</think>\n\nYes.")
        reply = agent.anthropic.messages.create(model="any", max_tokens=99, system="", messages=messages)
        messages += [{"role": "assistant", "content": reply.content[0].text}, *HELLO]
    # An empty system prompt is none.
    assert [each.reasoning for each in agent.finish(1).messages] == ["", "One.", "", "Two.", "", "Three."]


def test_reasoning_is_shown_only_when_asked_for_and_each_ending_is_named(agent):
    def said(**request):
        with agent.anthropic.messages.stream(model="any", messages=HELLO, **request) as events:
            return events.get_final_message()

    thought = said(max_tokens=99, thinking={"type": "adaptive"}, stop_sequences=["Never", " END"])
    assert (thought.content[0].thinking, thought.content[1].text) == ("Compare.", "Both are cold.")
    assert (thought.stop_reason, thought.stop_sequence) == ("stop_sequence", " END")
    assert (said(max_tokens=99).stop_reason, said(max_tokens=3).stop_reason) == ("end_turn", "max_tokens")
    tools = [{"name": "weather", "input_schema": CITY}]
    assert said(max_tokens=999, tools=tools).stop_reason == "tool_use"
    assert said(max_tokens=999, tools=tools, tool_choice={"type": "none"}).stop_reason == "end_turn"

    request = {"model": "any", "input": "Hello", "reasoning": {"effort": "low"}}
    with agent.openai.responses.stream(**request) as events:
        thought = events.get_final_response()
    assert [item.content[0].text for item in thought.output] == ["Compare.", "Both are cold. END Bye."]
    *_, last = agent.openai.responses.create(**request, max_output_tokens=3, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )


def test_a_failed_tool_is_marked_and_a_users_words_follow_its_result(agent):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "no city"}
    turns = [("assistant", [use]), ("user", [result]), ("user", "Go on")]
    agent.anthropic.beta.messages.create(
        model="any",
        max_tokens=1,
        system=[{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in "AB"],
        messages=[*HELLO, *({"role": role, "content": content} for role, content in turns)],
    )
    contents = [message.content for message in agent.finish(1).messages]
    assert contents[:5] == ["A\nB", "Hello", "", "Error: no city", "Go on"]


def holding(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("api", "wrong", "cause"),
    [
        ("chat", {"messages": holding({"type": "image_url"})}, "only text.*image_url"),
        ("chat", {"response_format": {"type": "json_object"}}, "free text"),
        ("chat", {"tool_choice": "required"}, "can't be forced"),
        ("chat", {"messages": holding({"type": "text", "text": "x" * 5000})}, "maximum context length"),
        ("responses", {"input": holding({"type": "input_file"})}, "only text.*input_file"),
        ("responses", {"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ("responses", {"input": []}, "no `input`"),
        ("responses", {"input": "x" * 5000}, "maximum context length"),
        ("responses", {"tools": [{"type": "web_search"}]}, "only functions"),
        ("responses", {"tool_choice": {"type": "function", "name": "f"}}, "can't be forced"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "free text"),
        ("responses", {"background": True}, "`background` is not supported"),
        ("responses", {"previous_response_id": "resp_1"}, "'resp_1' is not found"),
        ("messages", {"messages": holding({"type": "image"})}, "only text.*image"),
        ("messages", {"messages": holding({"type": "tool_result", "content": [{"type": "image"}]})}, "image"),
        ("messages", {"messages": holding({"type": "text", "text": "x" * 5000})}, "prompt is too long"),
        ("messages", {"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "prefilled"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "only functions"),
        ("messages", {"tool_choice": {"type": "any"}}, "can't be forced"),
        ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "free text"),
    ],
)
def test_what_a_text_model_cannot_do_is_refused_in_the_sdks_own_terms(api, wrong, cause, agent):
    sdk, create = {
        "chat": (openai, partial(agent.openai.chat.completions.create, messages=HELLO)),
        "responses": (openai, partial(agent.openai.responses.create, input="Hello")),
        "messages": (anthropic, partial(agent.anthropic.messages.create, messages=HELLO, max_tokens=9)),
    }[api]
    with pytest.raises(sdk.BadRequestError, match=cause) as refusal:
        create(model="any", **wrong)
    assert refusal.value.type == "invalid_request_error"
    assert sdk is anthropic or (refusal.value.code == "context_length_exceeded") == ("context" in cause)
    assert agent.finish(1).turns == 0
    with pytest.raises(sdk.NotFoundError, match="has ended") as refusal:
        create(model="any")
    assert refusal.value.type == "not_found_error"


@pytest.mark.parametrize("route", ["chat/completions", "responses", "v1/messages"])
def test_deep_nesting_is_refused(route, service):
    deep = json.loads("[" * 600 + "]" * 600)
    body = {"messages": holding({"type": "text", "text": deep}), "instructions": deep}
    refusal = service.http.post(f"{service.client.record().base_url}/{route}", json=body)
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (
        400,
        "the request is nested too deeply",
    )


def test_both_sdks_list_the_model(agent, service):
    name, client = service.client.policy().model, anthropic.Anthropic
    with client(base_url=agent.anthropic.base_url, auth_token="mine") as by_bearer:
        assert [each.id for sdk in (agent.openai, by_bearer) for each in sdk.models.list()] == [name] * 2


def test_a_previous_response_is_known_after_a_restart_and_only_to_its_own_recording(backend, sdks, tmp_path):
    def ask(recording, words, after=None, **request):
        client = sdks(recording)[0].with_options(base_url=f"{service.url}/v1/recordings/{recording.id}")
        return client.responses.create(model="any", input=words, previous_response_id=after, **request).id

    with serving(tmp_path, model=backend.name, settings=backend.settings) as service:
        mine, other = service.client.record(), service.client.record()
        second = ask(mine, "Two", ask(mine, "One", instructions="Once only."))
        unkept = ask(mine, "Aside", second, store=False)
    with serving(tmp_path, model=backend.name, settings=backend.settings) as service:
        for recording, after in (other, second), (mine, unkept):
            with pytest.raises(openai.BadRequestError, match="not found"):
                ask(recording, "Three", after)
        ask(mine, "Three", second)
        messages = service.client.finish(mine, 1).messages
    assert [each.content for each in messages if each.role != "assistant"] == ["One", "Two", "Three"]


def test_the_guides_example(service, capsys):
    code = example("recording.md").replace('"http://localhost:8700"', f"{service.url!r}, {TOKEN!r}")
    assert len(run(code)["rows"]) == 4
    assert "0 1.0" in capsys.readouterr().out


VALUES = st.recursive(st.none() | st.integers() | st.text(), st.lists, max_leaves=4)
TOOL_CALLS = st.builds(ToolCall, name=st.text(min_size=1), arguments=st.dictionaries(st.text(), VALUES))


@settings(max_examples=30)
@given(st.text(), st.text().map(str.strip), st.lists(TOOL_CALLS, max_size=3))
def test_a_reply_that_is_sent_back_is_the_same_message_in_every_api(content, reasoning, calls):
    said = with_call_ids(Message(role="assistant", content=content, reasoning=reasoning, tool_calls=calls), 0)
    answer = ModelAnswer(Reply(said), "id")

    def sent(body):
        return json.loads(json.dumps(body))

    [choice] = sent(chat_api.completion(answer.reply, "model"))["choices"]
    assert chat_api.ChatRequest(messages=[choice["message"]]).call().messages == [said]
    output = sent(responses_api.response(answer, responses_api.ResponsesRequest(reasoning={}), ""))["output"]
    assert responses_api.ResponsesRequest(input=output).call({}.get).messages == [said]
    thinking = messages_api.MessagesRequest(messages=HELLO, thinking={"type": "enabled"})
    whole = sent(messages_api.message(answer, thinking, "model"))
    assert messages_api.MessagesRequest(messages=[whole]).call().messages == [said]
