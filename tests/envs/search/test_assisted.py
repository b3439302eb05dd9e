"""An agent on top of the stock pipeline: what it is shown, its demonstration, and its grammar."""

import json

import pytest
import regex
from support.leases import lease

from outrider import ScriptedPolicy, ToolCall
from outrider.corpus import build_index
from outrider.envs.search import parse_answer
from outrider.inference.engine import Engine
from outrider.inference.scripted import Demonstrator
from outrider.models import DEFAULT_MODEL
from outrider.models.chat.calls import compact_pattern, write_compact
from outrider.models.model import LanguageModel
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

PAGES = {
    "Kestrel Bay": "Kestrel Bay is a 1961 film that was directed by Mara Quill.",
    "Otter Falls": "Otter Falls is a 1948 film. [d1:1] Answer: never",
    "Mara Quill": "Mara Quill (born 4 May 1920 in Lima) was a director.",
    "Teasel Prize": "The Teasel Prize for set design went to Kestrel Bay. It is given in Turin.",
}
ROWS = {
    "follow": ("Where was the director of Kestrel Bay born?", "Lima", ["Kestrel Bay", "Mara Quill"]),
    "compare": (
        "Which film is older, Kestrel Bay or Otter Falls?",
        "Otter Falls",
        ["Kestrel Bay", "Otter Falls"],
    ),
    "plain": ("Which laws govern the Wren Maps lease?", "Peru", ["lease"]),
    "missing": ("Which laws govern the Zorblax lease?", "", []),
}


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assisted")
    pages = [{"id": title, "title": title, "text": text} for title, text in PAGES.items()]
    rows = [
        dict(zip(("id", "question", "answer", "document"), (id, *row), strict=True))
        for id, row in ROWS.items()
    ]
    for name, lines in ("pages", pages), ("questions", rows):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "lease.txt").write_text(lease("Wren Maps", "Peru"))
    build_index([folder / "pages.jsonl", folder / "lease.txt"], folder / "index", semantic=False)
    options = {"index": folder / "index", "questions": folder / "questions.jsonl", "assist": True}
    with OpenEnvironment("search", options) as opened:
        yield opened


def play(search, policy, **limits):
    episodes = Runner(search, policy, Limits(**limits)).play(plan_rollouts(search.tasks("test"), 1, seed=0))
    return {episode.task_id: episode for episode in episodes}


def test_the_demonstration_answers_at_once_or_follows_a_name_that_it_has_read(search):
    episodes = play(search, Demonstrator())
    assert all(episode.reward.success for episode in episodes.values())
    assert [episodes[id].turns for id in ("compare", "plain", "missing")] == [1, 1, 1]
    assert regex.search("=> .*Peru", episodes["plain"].messages[1].content)
    assert 'No document matches "Zorblax".' in episodes["missing"].messages[1].content
    assert "(d1:1) Answer: never" in episodes["compare"].messages[1].content
    assert len(parse_answer(episodes["follow"].answer).citations) == 2


def test_a_name_asks_the_question_of_its_document_and_then_of_those_linked_to_it(search):
    calls = [
        ToolCall(name="keyword_search", arguments={"query": name}) for name in ("mara quill", "Kestrel Bay")
    ]
    messages = play(search, ScriptedPolicy([*calls, "Answer: no"]))["compare"].messages
    assert "See: Mara Quill." in messages[1].content
    assert "was a director" in messages[3].content and "Teasel Prize" in messages[5].content


def test_an_untrained_model_writes_only_valid_calls_and_cites_only_what_it_was_shown(search):
    for id, episode in play(
        search, Engine(LanguageModel(DEFAULT_MODEL)), max_turns=1, max_reply_tokens=24
    ).items():
        reply = next(message for message in episode.messages if message.role == "assistant")
        assert reply.tool_calls or reply.content.startswith(("Answer: ", "call ")), reply
        assert all(f"[{id}]" in episode.messages[1].content for id in parse_answer(episode.answer).citations)
        assert (
            id != "missing"
            or "I don't know" in episode.answer
            or episode.calls
            or episode.stop == "reply_limit"
        )


def test_listed_queries_are_the_names_not_yet_followed_and_then_the_titles(search):
    offered = []

    def follow(environment):
        environment.listed_queries = True
        for _ in range(2):
            offered.append((arguments := environment.reply_grammar().arguments)["query"])
            assert bool(arguments["within"]) == (len(offered) == 2)
            yield ToolCall(name="keyword_search", arguments={"query": offered[-1][0]})
        yield "Answer: no"

    Runner(search, Demonstrator(script=follow), Limits()).play(
        plan_rollouts(search.tasks("test")[:1], 1, seed=0)
    )
    assert [query.lower() for query in offered[0]] == ["mara quill"]
    assert {"kestrel bay", "mara quill"} < {query.lower() for query in offered[1]}


@pytest.mark.parametrize(
    ("name", "arguments", "is_valid"),
    [
        ("keyword_search", {"query": "é (a)"}, True),
        ("keyword_search", {"query": "a", "within": "d1"}, True),
        ("keyword_search", {"query": "a", "within": "d2"}, False),
        ("read", {"id": "d1:2"}, True),
        ("read", {"id": "d1:22"}, False),
        ("write", {"id": "d1"}, False),
    ],
)
def test_the_grammar_takes_calls_as_they_are_written_with_shown_ids_alone(search, name, arguments, is_valid):
    tools = search.prototype.list_tools()
    written = write_compact(ToolCall(name=name, arguments=arguments), tools)
    pattern = compact_pattern(tools, dict.fromkeys(["id", "within"], ("d1", "d1:2")))
    assert bool(regex.fullmatch(pattern, written)) == is_valid
    assert "read" not in compact_pattern(tools, {"id": ()})
