import json
import random
import re
from dataclasses import replace

import pytest
import torch
from support.chat_server import chat_server, completion
from support.models import PLAIN, chat_format, qwen_style, with_random_adapter
from support.playing import Dictated, Echo, call, play, sampled_contexts

from outrider import Endpoint, Message, ScriptedPolicy, tool
from outrider.inference.engine import Engine
from outrider.inference.scripted import Demonstrator
from outrider.rollouts import context as summaries
from outrider.rollouts.context import DROPPED, cut_results, drop_oldest
from outrider.training.packing import episode_rows, pack_rows
from outrider.training.tree_pass import target_logprobs

METHODS = ["drop", "summary"]


class Pages(Echo):
    instructions = "Read on."
    max_turns, max_reply_tokens = 50, 16
    page_chars: int = 60
    page = 0

    @tool
    def turn(self) -> str:
        """Turn the page."""
        self.page += 1
        return f"page {self.page} ".ljust(self.page_chars, "~")

    def list_tools(self):
        return [each for each in super().list_tools() if each.name == "turn"]

    def demonstrate(self):
        while not (yield call("turn")).startswith("page 49 "):
            pass
        yield "7"


class Patient(Pages):
    """A random model calls no tool, so this user turns the page for it."""

    def user_reply(self, message):
        return self.turn()


class Calling(Engine):
    """Each reply is read as a call, so that a random model's own tokens get tool results."""

    def __init__(self, model):
        super().__init__(model)
        parse = model.format.parse

        def parse_with_call(prompt, text, tools):
            return parse(prompt, text, ()).model_copy(update={"tool_calls": (call("turn"),) * bool(tools)})

        model.format.parse = parse_with_call

    async def generate(self, prompt, sampling):
        sampled = await super().generate(prompt, replace(sampling, max_tokens=min(sampling.max_tokens, 12)))
        return sampled if sampled.finish == "end" else replace(sampled, finish="stop")


def roots(episode):
    return sum(span.parent is None for span in episode.spans)


def summaries_of(episode):
    return [event.changes[0]["summary"] for event in episode.trace if event.name == "summary"]


@pytest.mark.parametrize(("method", "environment"), [("drop", Pages), ("summary", Pages), ("drop", Patient)])
def test_fifty_turns_in_1024_tokens_are_trained_as_they_were_sampled(tiny, method, environment):
    model = with_random_adapter(tiny("llama"))
    engine = (Calling if environment is Pages else Engine)(model)
    [episode] = play(environment, engine, max_context_tokens=1024, max_reply_tokens=4, context=method)
    assert (episode.stop, episode.turns) == ("turn_limit", 50)
    contexts = sampled_contexts(episode)
    assert max(len(ids) + len(span.ids) for ids, span in contexts) <= 1024
    assert len(contexts) == 50 + len(summaries_of(episode))
    assert bool(summaries_of(episode)) == (method == "summary")
    assert 4 <= roots(episode) <= 16
    packs = pack_rows(episode_rows(episode, 1.0), 2048)
    sampled = torch.tensor([target.sampled_logprob for pack in packs for target in pack.targets])
    with torch.no_grad():
        trained = torch.cat([target_logprobs(model, pack) for pack in packs])
    assert len(sampled) == episode.completion_tokens
    assert (trained - sampled).abs().max() < 1e-3


def test_by_default_a_full_context_stops_the_episode():
    [episode] = play(Pages, Demonstrator(chat_format()), max_context_tokens=1024)
    assert (episode.stop, roots(episode)) == ("context_limit", 1)


@pytest.mark.parametrize("method", METHODS)
def test_an_episode_that_fits_is_unchanged(method):
    [plain], [managed] = (
        play(Pages, Demonstrator(chat_format()), max_turns=5, context=m) for m in ("stop", method)
    )
    assert managed.spans == plain.spans


@pytest.mark.parametrize("template", [PLAIN, qwen_style()], ids=["compact", "native"])
@pytest.mark.parametrize("method", METHODS)
def test_a_demonstration_keeps_the_task_and_the_latest_result_in_view(method, template):
    format = chat_format(template)
    [episode] = play(Pages, Demonstrator(format), max_context_tokens=1400, context=method)
    assert (episode.answer, episode.turns, len(episode.messages)) == ("7", 50, 101)
    assert all(DROPPED not in message.content for message in episode.messages)
    assert all(len(ids) + len(span.ids) <= 1400 for ids, span in sampled_contexts(episode))
    prompts = [format.decode(ids) for ids, _ in sampled_contexts(episode)]
    turns = [prompt for prompt in prompts if not prompt.endswith(summaries.START)]
    assert all("Go." in prompt and f"page {page} ~" in prompt for page, prompt in enumerate(turns[1:], 1))
    if method == "summary":
        notes = summaries_of(episode)
        assert len(prompts) == 50 + len(notes)
        assert notes[-1] in turns[-1]
        assert turns[-1].count(summaries.START) == 1
        assert re.search(r"> page 4\d ~", notes[-1])


def test_asking_for_a_summary_continues_the_branch_that_it_summarises():
    [episode] = play(Pages, Demonstrator(chat_format()), max_context_tokens=1024, context="summary")
    assert roots(episode) == 1 + len(summaries_of(episode)) > 3


@pytest.mark.parametrize("method", METHODS)
def test_a_result_larger_than_the_context_is_cut_to_fit(method):
    policy = Dictated(chat_format(), "call turn()")
    [episode] = play(Pages, policy, {"page_chars": 5000}, max_context_tokens=600, max_turns=4, context=method)
    assert (episode.stop, len(episode.messages[-1].content)) == ("turn_limit", 5000)
    assert re.search(r"page 3 ~{100,}\n\(cut to fit\)", policy.format.decode(policy.prompts[-1]))


@pytest.mark.parametrize("method", METHODS)
def test_a_task_larger_than_the_context_still_stops(method):
    policy = Dictated(chat_format(), "7")
    [episode] = play(Pages, policy, {"prompts": ["x" * 700]}, max_context_tokens=600, context=method)
    assert (episode.stop, episode.turns) == ("context_limit", 0)


@pytest.mark.parametrize("method", METHODS)
def test_it_follows_a_history_that_the_environment_rewrites(method):
    class Forgetful(Pages):
        def rewrite_history(self, messages):
            return [*messages[:2], *messages[2:][-24:]]

    format = chat_format()
    [episode] = play(Forgetful, Demonstrator(format), max_turns=16, max_context_tokens=1024, context=method)
    assert episode.stop == "turn_limit"
    assert "page 15 ~" in format.decode(sampled_contexts(episode)[-1][0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("limit", [800, 8192], ids=["told its window", "refused at its window"])
def test_a_chat_endpoint_plays_on(method, limit):
    refused = []

    def respond(body):
        if (tokens := len(json.dumps(body["messages"])) // 4) > 800:
            refused.append(body)
            return 400, {}, {"error": {"message": "This model's maximum context length is 800 tokens."}}
        is_summary = body.get("tool_choice") == "none"
        status, headers, reply = (
            completion("so far so good") if is_summary else completion(calls=[("turn", "{}")])
        )
        return status, headers, reply | {"usage": {"prompt_tokens": tokens, "completion_tokens": 5}}

    with chat_server(respond) as server:
        policy = Endpoint("model", server.url)
        [episode] = play(Pages, policy, max_turns=30, max_context_tokens=limit, context=method)
    assert (episode.stop, episode.turns) == ("turn_limit", 30)
    assert len(refused) <= 2
    last = server.bodies[-1]["messages"]
    assert last[-1]["content"].startswith("page 29 ")
    assert [message["role"] for message in last[2:]] == ["assistant", "tool"] * (len(last) // 2 - 1)
    assert last[1]["content"] == ("Go.\n\nNotes: so far so good" if method == "summary" else "Go.")


def test_a_list_of_actions_keeps_its_place():
    policy = ScriptedPolicy([call("turn")] * 30 + ["7"])
    [episode] = play(Pages, policy, max_context_tokens=200, context="summary")
    assert (episode.answer, episode.turns) == ("7", 31)


def test_shortening_drops_results_before_turns_and_never_the_opening_or_the_latest_turn():
    dice = random.Random(0)

    def size(messages):
        return sum(5 + len(message.content) for message in messages)

    for _ in range(200):
        messages = [Message(role="user", content="task")]
        for turn in range(dice.randint(1, 6)):
            messages.append(Message(role="assistant", content=str(turn)))
            last = len(messages) - 1
            messages += [Message(role="tool", content="r" * dice.randint(0, 60))] * dice.randint(1, 2)
        limit = dice.randint(0, size(messages))
        kept = drop_oldest(messages, 1, lambda shown, limit=limit: size(shown) <= limit)
        least = [messages[0], *messages[last:]]
        assert (kept[0], kept[1].role, kept[last - len(messages) :]) == (messages[0], "assistant", least[1:])
        assert size(kept) <= limit or kept == least
        if len(kept) < len(messages):
            assert all(len(message.content) <= len(DROPPED) for message in kept[: last - len(messages)])
        cut = cut_results(kept, 1, lambda shown, limit=limit: size(shown) <= limit)
        assert size(cut) <= limit or cut == kept
