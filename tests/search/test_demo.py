"""The demo with all its real models, on fewer contracts."""

import asyncio
import os
import re
from pathlib import Path

import openai
import pytest
from mcp import Client, StdioServerParameters
from support.browser import ask_on, needs_chromium, open_tab
from support.command import COMMAND
from support.in_process import invoke
from support.serving import serving

from outrider import Agent
from outrider.corpus.questions import read_splits
from outrider.envs.search import sample
from outrider.search.demo import showcase

SETTINGS = "tuning.ranker_tokens=8000", "tuning.reader_tokens=4000", "budget.steps=0"
CONVERSATION = "which law governs {} and {}?", "And when are invoices due?", "What is the cap on liability?"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "demo"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample, "_SIZES", {"train": (28, 1), "dev": (4, 1), "test": (3, 1)})
        return run, invoke("demo", "--out", run, *(f"--set={setting}" for setting in SETTINGS))


@pytest.fixture(scope="module")
def service(demo, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("state"), str(demo[0]), model=None) as service:
        yield service


@pytest.fixture(scope="module")
def conversation(demo):
    """Three questions, of which only the first names the contract, and that contract's file."""
    [file, *_] = read_splits(demo[0] / "questions")["test"][0].documents
    return [wording.format(*Path(file).stem.split("-")) for wording in CONVERSATION], file


def test_it_answers_casual_and_two_step_questions_and_abstains(demo):
    run, printed = demo
    assert (
        "The run keeps the agent after SFT" in printed and 'No document has the word "thornwick"' in printed
    )
    with Agent(run) as agent:
        *casual, two_steps, missing, off_subject = agent.ask_all(showcase(run / "questions"))
    cited = [
        (each, words)
        for each, words in zip(casual, ("laws", "invoice", "liability"), strict=True)
        if each.citations
    ]
    assert len(cited) >= 2, "so brief a training may leave it one doubt"
    for answer, words in cited:
        [citation] = answer.citations
        assert all(word in citation.quote for word in (words, *answer.answer.split()))
        assert any(party in answer.question for party in re.split(r"\W", citation.document)[:2])
    [asked] = [each for each in read_splits(run / "questions")["test"] if each.question == two_steps.question]
    assert two_steps.answer == asked.answer
    assert [citation.document for citation in two_steps.citations] == list(asked.documents)
    assert missing.abstained and off_subject.abstained


def assert_answered(file, turns):
    """Each turn is an answer, its document and its quote."""
    for answer, document, quote in turns:
        assert document == file and all(word in quote for word in answer.split())
    found = [word in turn[2] for turn, word in zip(turns, ("laws", "invoice", "liability"), strict=True)]
    assert sum(found) >= 2, "so brief a training may leave it one mistake"


def test_the_openai_sdk_holds_a_conversation_with_it(service, conversation):
    client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused")
    (questions, file), messages, turns = conversation, [], []
    for question in questions:
        messages.append({"role": "user", "content": question})
        with client.chat.completions.stream(model="demo", messages=messages) as stream:
            *_, last = (event.chunk for event in stream if event.type == "chunk")
            said = stream.get_final_completion().choices[0].message.content
        messages.append({"role": "assistant", "content": said})
        [citation] = last.outrider["citations"]
        assert f"[{citation['id']}] **{file}**" in said
        turns.append((last.outrider["answer"], citation["document"], citation["quote"]))
    assert_answered(file, turns)


@needs_chromium
def test_a_colleague_holds_a_conversation_with_it_on_the_page(service, conversation):
    questions, file = conversation
    with open_tab() as page:
        page.goto(service.url)
        page.locator("textarea:focus").wait_for()
        exchanges = [ask_on(page, question) for question in questions]
        parts = ".answer", "figcaption b", "blockquote"
        assert_answered(
            file, [["".join(each.locator(part).all_inner_texts()) for part in parts] for each in exchanges]
        )


def test_the_mcp_client_gets_its_answer(demo, conversation):
    [question, *_], file = conversation

    async def session():
        server = StdioServerParameters(command=COMMAND, args=["mcp", str(demo[0])], env=dict(os.environ))
        async with Client(server) as client:
            [tool] = (await client.list_tools()).tools
            assert (tool.name, tool.annotations.read_only_hint) == ("ask", True)
            return [
                await client.call_tool("ask", {"question": question, "within": name})
                for name in (None, "attic")
            ]

    answered, refused = asyncio.run(asyncio.wait_for(session(), 300))
    [citation] = answered.structured_content["citations"]
    assert (citation["document"], "laws" in citation["quote"]) == (file, True)
    assert answered.content[0].text.endswith(citation["quote"])
    assert refused.is_error and "no file or id 'attic'" in refused.content[0].text
