"""Episodes under the real chat templates, with scripted replies and a tokenizer of one token a byte."""

import re
from dataclasses import replace

import pytest
from support.playing import Chatty, Dictated, Echo, call, play, sampled_contexts
from support.templates import NAMES, real_format, real_tokenizer

from outrider import Message, OutriderError, Tool, tool
from outrider.inference.policy import Completion
from outrider.inference.scripted import Demonstrator
from outrider.models.chat.export import export_template
from outrider.models.chat.template import ChatFormat
from outrider.training.packing import episode_rows

NO_TEXT = "leaves out a message that is plain text|fails on a plain question"
REFUSED = dict.fromkeys(["idefics2", "idefics3", "llava_next", "smolvlm"], NO_TEXT)
REFUSED |= {"inkling": "writes an answer that can't be read back"}
# These list no tools, or write no call.
COMPACT = re.compile(
    r"cohere2?|deepseek(_r1|v3).*|gemma3?|lfm2(_v3)?|llama3(_1_v2)?|mistral(_v\d)?|olmo3_think.*|phi.*"
    r"|qwen2(_base|_5_vl)?|smollm2|smolvlm_v2|tinyllama"
)
FAMILIES = "qwen", "llama3", "gemma", "mistral", "smollm3", "glm", "gptoss"
CALLS = [
    call("look-up", code="12345", exact=False, tags=["a b", "c"]),
    call("look-up", code="né 7", limit=None),
]
EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*|<\|channel>thought\s*<channel\|>")


class Archive(Echo):
    instructions = "Keep the RULES."
    prompts: list[str] = ["The QUESTION?"]  # noqa: RUF012
    max_reply_tokens = 400

    def look(self, code: str | None, exact: bool = True, limit: int | None = 3, tags: list[str] = ()) -> str:
        """Look up a code."""
        return f"FOUND {len(code)}"

    @tool
    def rest(self) -> str:
        """Do nothing."""
        return ""

    def list_tools(self):
        return [replace(Tool.from_function(self.look), name="look-up"), *super().list_tools()]

    def demonstrate(self):
        for each in CALLS:
            _ = yield each
        yield "7"


TOOLS = Archive().list_tools()


def made(episode):
    return [call(each.name, **each.arguments) for each in episode.calls if not each.error]


def said(format, episode):
    return [format.decode(span.ids) for span in episode.spans if span.sampled]


def prompts(format, episode):
    """What the template writes before each reply, from whole renderings."""
    replies = (at for at, message in enumerate(episode.messages) if message.role == "assistant")
    return [format.render(episode.messages[:at], TOOLS) for at in replies]


def saying(format, *texts):
    """Each text ends with its own end token."""
    turns = [format.encode(text) for text in texts]
    assert all(ids[-1] in format.end_ids and format.end_ids.isdisjoint(ids[:-1]) for ids in turns)
    return Dictated(format, *(Completion(ids, [-1.0] * len(ids), "end") for ids in turns))


def trained(format, episode):
    return format.decode([target.token for row in episode_rows(episode, 1.0) for target in row.targets])


def test_no_template_of_the_main_families_is_refused():
    assert all(any(name.startswith(family) for name in NAMES) for family in FAMILIES)
    assert not any(name.startswith(FAMILIES) for name in REFUSED)


@pytest.mark.parametrize("name", NAMES)
def test_a_three_turn_episode_has_the_right_calls_answer_and_loss(name):
    if name in REFUSED:
        with pytest.raises(OutriderError, match=REFUSED[name]):
            real_format(name)
        return
    format = real_format(name)
    [shown] = play(Archive, Demonstrator(format), max_context_tokens=10**5)
    assert shown.error is None
    replies = said(format, shown)
    assert len(replies) == 3
    assert ("call look-up(" in replies[0]) == bool(COMPACT.fullmatch(name))
    assert trained(format, shown) == "".join(replies)
    assert not re.search("RULES|QUESTION|FOUND|Look up|think>", "".join(replies))

    # A model that samples the demonstration's tokens, after any marks that skip the reasoning.
    contexts = [format.decode(context) for context, _ in sampled_contexts(shown)]
    skips = [
        context.rpartition(prompt[-20:])[2]
        for context, prompt in zip(contexts, prompts(format, shown), strict=True)
    ]
    policy = saying(format, *map(str.__add__, skips, replies))
    [episode] = play(Archive, policy, max_context_tokens=10**5)
    assert (episode.error, made(episode), episode.answer) == (None, CALLS, "7")
    assert [context for context, _ in sampled_contexts(episode)] == policy.prompts
    for seen, expected in zip(policy.prompts, prompts(format, episode), strict=True):
        is_same = EMPTY_THOUGHT.sub("", format.decode(seen)) == EMPTY_THOUGHT.sub("", expected)
        # That one gives a past reply a header which the reply's own prompt lacked.
        assert is_same or name == "diffusion_gemma"
    assert re.search("(?s)RULES.*QUESTION.*12345.*FOUND 5.*FOUND 4", format.decode(policy.prompts[-1]))
    assert "Look up a code." in format.decode(policy.prompts[-1])


FIRST = '{"code": "12345", "exact": false, "tags": ["a b", "c"]}'
SECOND = '{"code": "né 7", "limit": null}'
HERMES = '<tool_call>\n{{"name": "look-up", "arguments": {}}}\n</tool_call><|im_end|>'.format
FUNCTIONS = [
    "<tool_call>\n<function=look-up>\n<parameter=code>\n12345\n</parameter>\n<parameter=exact>\nFalse\n"
    "</parameter>\n<parameter=tags>\n['a b', 'c']\n</parameter>\n</function>\n</tool_call><|im_end|>",
    "<function=look-up>\n<parameter=code>\nné 7\n</parameter>\n<parameter=limit>\nNone\n</parameter>\n"
    "</function><|im_end|>",
]
GLM = [
    "<tool_call>look-up\n<arg_key>code</arg_key>\n<arg_value>12345</arg_value>\n<arg_key>exact</arg_key>"
    '<arg_value>false</arg_value><arg_key>tags</arg_key><arg_value>["a b", "c"]</arg_value>\n</tool_call>',
    "<tool_call>look-up<arg_key>code</arg_key><arg_value>né 7</arg_value><arg_key>limit</arg_key>"
    "<arg_value>null</arg_value></tool_call>",
]
GEMMA = [
    'call:look-up{code:<|"|>12345<|"|>,exact:false,tags:[<|"|>a b<|"|>,<|"|>c<|"|>]}',
    'call:look-up{code:<|"|>né 7<|"|>,limit:None}',
]
THINK = "<think>\nplan\n</think>\n\n"
# Replies as each family's models write them, which is not always as its template does.
SAMPLED = {
    "qwen2_5": [f"I will look.\n{HERMES(FIRST)}", HERMES(SECOND), "7<|im_end|>"],
    "qwen3": [THINK + HERMES(FIRST), THINK + HERMES(SECOND), THINK + "7<|im_end|>"],
    "qwen3_5_think": [f"plan\n</think>\n\n{text}" for text in (*FUNCTIONS, "7<|im_end|>")],
    "qwen3_coder": [*FUNCTIONS, "7<|im_end|>"],
    "smollm3": [THINK + HERMES(FIRST), HERMES(SECOND), THINK + "7<|im_end|>"],
    "llama3_1": [
        f'I will look. {{"name": "look-up", "parameters": {FIRST}}} Then answer.<|eot_id|>',
        f'<|python_tag|>{{"type": "function", "name": "look-up", "parameters": {SECOND}}}<|eot_id|>',
        "7<|eot_id|>",
    ],
    "gemma3": [
        'call look-up("12345", exact=False, tags=["a b", "c"])<end_of_turn>',
        'call look-up("né 7", limit=None)<end_of_turn>',
        "7<end_of_turn>",
    ],
    "gemma4": [
        f"<|channel>thought\nplan\n<channel|>I will look.<|tool_call>{GEMMA[0]}<tool_call|><|tool_response>",
        f"<|tool_call>{GEMMA[1]}<tool_call|><|tool_response>",
        "<|channel>thought\nplan<channel|>7<turn|>",
    ],
    "mistral_7b_v0_3": [
        f'[TOOL_CALLS] [{{"name": "look-up", "arguments": {FIRST}, "id": "aB3dE6gH9"}}]</s>',
        f'[TOOL_CALLS] [{{"name": "look-up", "arguments": {SECOND}}}]</s>',
        " 7</s>",
    ],
    "mistral_medium_3_5": [
        f"[THINK]plan[/THINK]I will look.[TOOL_CALLS]look-up[ARGS]{FIRST}</s>",
        f"[TOOL_CALLS]look-up[CALL_ID]aB3dE6gH9[ARGS]{SECOND}</s>",
        "[THINK]plan[/THINK]7</s>",
    ],
    "glm4moe": [
        f"\n<think>plan</think>\nI will look.\n{GLM[0]}<|observation|>",
        f"\n<think></think>\n{GLM[1]}<|user|>",
        "\n<think>plan</think>\n7<|user|>",
    ],
    "glm4_7": [
        f"plan</think>{GLM[0]}<|observation|>",
        f"</think>{GLM[1]}<|observation|>",
        "plan</think>7<|user|>",
    ],
    "gptoss": [
        "<|channel|>analysis<|message|>plan<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.look-up <|constrain|>json<|message|>{FIRST}<|call|>",
        f" to=functions.look-up<|channel|>commentary json<|message|>{SECOND}<|call|>",
        "<|channel|>analysis<|message|>plan<|end|><|start|>assistant<|channel|>final<|message|>7<|return|>",
    ],
}


@pytest.mark.parametrize("name", SAMPLED)
def test_each_family_is_read_as_its_models_write(name):
    format, texts = real_format(name), SAMPLED[name]
    policy = saying(format, *texts)
    [episode] = play(Archive, policy)
    assert (episode.error, made(episode), episode.answer) == (None, CALLS, "7")
    replies = [message for message in episode.messages if message.role == "assistant"]
    assert [reply.reasoning for reply in replies] == ["plan" * ("plan" in text) for text in texts]
    assert replies[0].content == "I will look." * ("I will" in texts[0])
    assert trained(format, episode) == "".join(texts)
    assert [context for context, _ in sampled_contexts(episode)] == policy.prompts
    last, expected = format.decode(policy.prompts[-1]), prompts(format, episode)[-1]
    assert re.search("(?s)RULES.*QUESTION.*12345.*FOUND 5.*né 7.*FOUND 4", last)
    assert last.count("I will look.") <= 1
    assert last.partition("FOUND 4")[2] == expected.partition("FOUND 4")[2]
    assert ("plan" in last) == ("plan" in expected)


def test_a_result_names_the_id_that_mistral_wrote():
    format = real_format("mistral_7b_v0_3")
    play(Archive, policy := saying(format, *SAMPLED["mistral_7b_v0_3"]))
    assert '"call_id": "aB3dE6gH9"' in format.decode(policy.prompts[1])
    [shown] = play(Archive, Demonstrator(format))
    ids = re.findall(r'id": "(\w+)"', format.decode(sampled_contexts(shown)[-1][0]))
    assert ids[0] == ids[1] != ids[2] == ids[3]


@pytest.mark.parametrize("name", [*SAMPLED, "mistral_nemo", "mistral_v2", "llama3_2", "gemma", "gemma4_v10"])
def test_no_word_of_an_unusual_conversation_is_lost(name):
    def message(role, content="", **more):
        return Message(role=role, content=content, **more)

    both = tuple(call(text=f"W{n}").model_copy(update={"id": f"call_{n}"}) for n in (5, 6))
    messages = [
        *[message("system", "W0"), message("system", "W1"), message("assistant", "W2")],
        *[message("user", "W3"), message("user", "W4")],
        message("assistant", "Two calls.", reasoning="Both.", tool_calls=both),
        *[message("tool", "W7", tool_call_id="call_5"), message("tool", "W8", tool_call_id="call_6")],
        *[message("user", "W9"), message("assistant"), message("system", "W10"), message("user", "W11")],
    ]
    words = re.findall(r"W(\d+)", real_format(name).render(messages, TOOLS))
    assert words in ([*map(str, range(12))], [*"012345768", "9", "10", "11"])


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_two_calls_in_one_reply_both_run_under_a_template_that_takes_one(name):
    class Twice(Archive):
        def demonstrate(self):
            yield Message(role="assistant", tool_calls=tuple(CALLS))
            yield "7"

    format = real_format(name)
    [episode] = play(Twice, Demonstrator(format))
    assert (made(episode), episode.answer) == (CALLS, "7")
    assert format.decode(sampled_contexts(episode)[-1][0]) == prompts(format, episode)[-1]


@pytest.mark.parametrize(
    ("name", "options", "ending"),
    [
        ("qwen3", {}, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3", {"enable_thinking": False}, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_think", {}, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_instruct_2507_v2", {}, "assistant\n"),
        ("smollm3", {"enable_thinking": False}, "assistant\n<think>\n\n</think>\n"),
        ("glm4_7", {}, "<|assistant|><think></think>"),
    ],
)
def test_a_demonstration_trains_no_empty_thought(name, options, ending):
    format = real_format(name, **options)
    [episode] = play(Archive, Demonstrator(format))
    assert all(format.decode(context).endswith(ending) for context, _ in sampled_contexts(episode))
    assert said(format, episode)[-1] == "7" + format.decode([format.end_id])


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "smollm3", "gptoss", "gemma4", "mistral_medium_3_5"]
)
def test_a_demonstration_with_reasoning_trains_it(name):
    format = real_format(name, **{"enable_thinking": True} if name == "gemma4" else {})
    prompt = format.render([Message(role="user", content="Go.")], TOOLS)
    for more in {"content": "7"}, {"tool_calls": (CALLS[0],)}:
        reply = Message(role="assistant", reasoning="plan", **more)
        skip, ids = format.write(prompt, reply, TOOLS)
        assert (skip, format.parse(prompt, format.decode(ids[:-1]), TOOLS)) == ([], reply)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>Answer:"),
        ("glm4moe", "<|assistant|>\n<think></think>\nAnswer:"),
        ("qwen3_5_think", "<think>\n\n</think>\n\nAnswer:"),
    ],
)
def test_a_forced_answer_begins_where_answers_do(name, start):
    class Forced(Archive):
        answer_prefix = "Answer:"

    format = real_format(name)
    policy = saying(format, SAMPLED[name][0], " 7" + format.decode([format.end_id]))
    [episode] = play(Forced, policy, max_turns=1)
    assert format.decode(policy.prompts[1]).endswith(start)
    assert episode.answer == "Answer: 7"


def test_gpt_oss_sees_its_past_answer_as_its_template_ends_it():
    format = real_format("gptoss")
    policy = saying(format, SAMPLED["gptoss"][2])
    [episode] = play(Chatty, policy)
    assert format.decode(policy.prompts[1]) == format.render(episode.messages[:-1], Chatty().list_tools())


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [("qwen3", {"enable_thinking": False}, HERMES(FIRST)), ("smollm3", {}, THINK + HERMES(FIRST))],
)
def test_dropping_the_last_thought_keeps_prompts_exact_and_the_record_linear(name, options, text):
    format = real_format(name, **options)

    def recorded(turns):
        [episode] = play(Archive, policy := saying(format, text), max_turns=turns, max_context_tokens=10**6)
        assert format.decode(policy.prompts[-1]) == prompts(format, episode)[-1]
        assert [context for context, _ in sampled_contexts(episode)] == policy.prompts
        return sum(len(span.ids) for span in episode.spans)

    assert recorded(45) < 3 * recorded(15)


def test_a_call_in_a_syntax_that_the_prompt_did_not_teach_is_an_error_and_no_answer():
    reply = real_format("deepseekv3").parse("", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function", TOOLS)
    assert "write a call on one line" in reply.tool_calls[0].error


@pytest.mark.parametrize("name", SAMPLED)
def test_an_exported_template_writes_the_prompts_of_training(name):
    options = {"enable_thinking": False} if name in ("qwen3", "smollm3") else {}
    format = ChatFormat(real_tokenizer(name), options=options)
    question = Message(role="user", content="Go.")
    exported = format.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Go."}],
        tools=[each.schema() for each in TOOLS],
        chat_template=export_template(format),
        add_generation_prompt=True,
        tokenize=False,
    )
    assert exported == format.render([question], TOOLS)
