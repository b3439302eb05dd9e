"""A trained run in use: `ask`, `serve`, `export` and `mcp`."""

import asyncio
import json
import os
import re
import shutil

import pytest
from mcp import Client, StdioServerParameters
from support.chat_server import chat_server, completion
from support.command import COMMAND
from support.in_process import invoke
from support.leases import LEASES, lease, write_leases
from support.models import PLAIN, assert_close, byte_tokenizer, qwen_style, stock_logprobs
from support.playing import Echo, call, sampled_contexts
from support.serving import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import (
    Agent,
    Environment,
    Message,
    OutriderError,
    ScriptedPolicy,
    evaluate,
    export,
    learn,
    read_episodes,
)
from outrider.corpus import Index, build_index
from outrider.envs.search import Search
from outrider.models.chat.export import export_template
from outrider.models.chat.template import ChatFormat
from outrider.runs.store import Run

QUESTION = "Which law governs the lease of {}?"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """An agent with the plain tools, whose documents have been deleted, away from where it was made."""
    folder = tmp_path_factory.mktemp("made")
    rows = (
        {"question": QUESTION.format(tenant), "answer": country, "document": name, "evidence": country}
        for name, (tenant, country) in LEASES.items()
    )
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"precision": "fp32", "budget.steps": 0, "warm_start.learning_rate": 0.02}
    config |= {"limits.max_reply_tokens": 8, "tuning": {"ranker_tokens": 0, "reader_tokens": 0}}
    documents = write_leases(folder / "leases")
    learn(
        documents,
        questions=folder / "questions.jsonl",
        out=folder / "run",
        model=tiny(),
        semantic=False,
        options={"assist": False},
        config=config,
    )
    Run(folder / "run").update_manifest(kept="agent")
    copy = shutil.copytree(folder / "run", tmp_path_factory.mktemp("copied") / "run")
    shutil.rmtree(folder)
    return copy


def scripted(agent, script):
    """A tiny random model can't search, so a script takes its seat."""
    agent._policy = ScriptedPolicy(script)
    return agent


def searcher(messages):
    if messages[-1].role == "user":
        return call("keyword_search", query=messages[-1].content)
    return "Answer: here " + re.match(r"\[\S+\]", messages[-1].content)[0]


def test_a_copied_run_answers_without_its_documents_and_again_after_more_are_added(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    with Agent(run) as agent:
        assert agent.ask("Who pays?").question == "Who pays?"
        before = scripted(agent, searcher).ask("Norway")
    [citation] = before.citations
    assert (citation.document, "laws of Norway" in citation.quote) == ("harbour.txt", True)
    (tmp_path / "attic.txt").write_text(lease("Wren Maps", "Peru"))
    build_index([tmp_path / "attic.txt"], run / "index", semantic=False, add=True)
    with Agent(run) as agent:
        assert agent.ask("Who pays?").question == "Who pays?"
        old, new = scripted(agent, searcher).ask_all(["Norway", "Peru"])
    assert (old, new.citations[0].document) == (before, "attic.txt")


def ask_service(service, **body):
    return [json.loads(line) for line in service.http.post("/v1/ask", json=body).text.splitlines()]


def test_a_served_run_answers_as_it_does_in_process(run, tmp_path):
    with Agent(run) as agent, serving(tmp_path, str(run), model=None) as service:
        assert ask_service(service, question="Who?")[-1] == {
            "event": "answer",
            **agent.ask("Who?").model_dump(),
        }
        for body in {"question": " "}, {"question": "Who?", "within": "no such file"}:
            assert service.http.post("/v1/ask", json=body).status_code == 422


def test_a_served_run_streams_its_searches_and_then_its_quotes(run, tmp_path):
    def search(body):
        if (last := body["messages"][-1])["role"] == "user":
            return completion(calls=[("keyword_search", '{"query": "Norway"}')])
        return completion("Answer: Norway " + re.match(r"\[\S+\]", last["content"])[0])

    with chat_server(search) as chat, serving(tmp_path, str(run), chat=chat) as service:
        searched, answered = ask_service(service, question="Which law?")
    assert searched == {"event": "call", "name": "keyword_search", "arguments": {"query": "Norway"}}
    assert (answered["answer"], "laws of Norway" in answered["citations"][0]["quote"]) == ("Norway", True)


def test_it_answers_from_another_index(run, tmp_path):
    (tmp_path / "attic.txt").write_text(lease("Wren Maps", "Peru"))
    build_index([tmp_path / "attic.txt"], tmp_path / "index", semantic=False)
    with Agent(run, index=tmp_path / "index") as agent:
        assert scripted(agent, searcher).ask("laws").citations[0].document == "attic.txt"


@pytest.mark.parametrize("reply", ["Answer: I don't know [d1:1]", "Answer: [d9:9] [d1]", ""])
def test_it_quotes_nothing_made_up_and_says_when_it_does_not_know(run, reply):
    with Agent(run) as agent:
        answer = scripted(agent, [reply]).ask("Who?")
    assert (answer.answer, answer.citations, answer.abstained) == ("I don't know.", [], True)


@pytest.mark.parametrize("within", ["orchard.txt", "Orchard", "d2"])
def test_within_holds_whatever_the_model_asks_for(run, within):
    calls = [call("keyword_search", query="laws Norway"), call("keyword_search", query="laws", within="d1")]
    calls += [call("read", id="d1"), call("read", id="d1:1")]
    results = []

    def stray(messages):
        results[:] = [message.content for message in messages if message.role == "tool"]
        return "Answer: Norway [d1:1] [d2:1]" if results else Message(role="assistant", tool_calls=calls)

    with Agent(run) as agent:
        answer = scripted(agent, stray).ask("Which law?", within=within)
        with pytest.raises(OutriderError, match="no file or id 'cellar'"):
            agent.ask("Which law?", within="cellar")
    assert set(re.findall(r"^\[(d\d+)", "\n".join(results), re.MULTILINE)) == {"d2"}
    assert all(result.startswith("Error: unknown id") for result in results[1:])
    assert [citation.document for citation in answer.citations] == ["orchard.txt"]


def test_with_no_question_the_command_reads_one_on_each_line(run):
    output = invoke("ask", run, "--within", "studio.txt", "--json", input="Who pays?\n\nWhen?\n")
    assert [answer["question"] for answer in json.loads(output)] == ["Who pays?", "When?"]
    assert invoke("ask", run, input="Too long. " * 500 + "\nWhen?\n").strip()


def as_json(message):
    calls = [
        {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.arguments}}
        for each in message.tool_calls
    ]
    return {"role": message.role, "content": message.content, **({"tool_calls": calls} if calls else {})}


@pytest.mark.parametrize("merged", [False, True])
def test_plain_transformers_gives_the_trained_prompt_and_the_engines_log_probabilities(run, tmp_path, merged):
    out = tmp_path / "model"
    assert ("adapter_config.json" in export(run, out, merged=merged).files) != merged
    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    agent = json.loads((out / "agent.json").read_text())

    [shown] = read_episodes(run, "warm_start")
    turns = [as_json(message) for message in shown.messages[:-1]]
    prompt = tokenizer.apply_chat_template(turns, tools=agent["tools"], add_generation_prompt=True)
    assert (turns[0]["content"], len(shown.calls)) == (agent["instructions"], 2)
    assert prompt["input_ids"] == sampled_contexts(shown)[-1][0]

    options = {"index": run / "index", "questions": run / "questions"}
    settings = {"temperature": 1, "precision": "fp32", "limits": {"max_reply_tokens": 8}}
    evaluate("search", run, tmp_path / "played", options=options, **settings)
    [(context, span)] = sampled_contexts(next(read_episodes(tmp_path / "played")))
    assert_close(span.logprobs, stock_logprobs(model, context + span.ids, len(context)), relative=1e-4)
    assert re.search(r"Agent after SFT \| 0.0% \(95% interval", (out / "README.md").read_text())


def test_export_overwrites_nothing_but_the_same_export(run, tmp_path):
    first = json.loads(invoke("export", run, "--out", tmp_path / "model", "--json"))
    assert export(run, tmp_path / "model").files == first["files"]
    with pytest.raises(OutriderError, match="holds another export"):
        export(run, tmp_path / "model", merged=True)
    with pytest.raises(OutriderError, match="is not empty"):
        export(run, tmp_path)


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN


@pytest.mark.parametrize("template", [PLAIN, " " + PLAIN, NO_SYSTEM, qwen_style(), None])
@pytest.mark.parametrize("opening", [0, 1])
def test_the_exported_template_renders_as_training_does(template, opening):
    format, tools = ChatFormat(byte_tokenizer(template)), [*Echo().list_tools()]
    tools += Environment.list_tools(Search())
    calls = [call(times=2, text='é "a"\n'), call("keyword_search", query="<b> & 'c'", within=None)]
    messages = [
        Message(role="system", content="Rules."),
        Message(role="user", content="Go."),
        Message(role="assistant", content="Looking.", tool_calls=calls),
        Message(role="tool", content=""),
        Message(role="tool", content="two\nlines"),
        Message(role="assistant", content="7"),
        Message(role="user", content="Again."),
    ][opening:]
    for offered in tools, []:
        rendered = format.tokenizer.apply_chat_template(
            [as_json(message) for message in messages],
            tools=[tool.schema() for tool in offered] or None,
            chat_template=export_template(format),
            add_generation_prompt=True,
            tokenize=False,
        )
        assert rendered == format.render(messages, offered)


def test_the_mcp_client_drives_the_tools(run):
    async def session():
        server = StdioServerParameters(command=COMMAND, args=["mcp", str(run / "index"), "-o", "hits=1"])
        async with Client(server) as client:
            tools = {
                tool.name: [*tool.input_schema["properties"]] for tool in (await client.list_tools()).tools
            }
            assert tools == {"keyword_search": ["query", "within"], "read": ["id"]}
            wrong = await client.call_tool("read", {"id": "d99"})
            assert wrong.is_error
            assert "unknown id" in wrong.content[0].text
            [hit] = (
                (await client.call_tool("keyword_search", {"query": "Iceland"})).content[0].text.splitlines()
            )
            id = hit[1 : hit.index("]")]
            return id, (await client.call_tool("read", {"id": id})).content[0].text

    id, text = asyncio.run(asyncio.wait_for(session(), 120))
    with Index(run / "index") as index:
        assert text == f"[{id}] {' '.join(index.read(id).split())}"


def test_files_with_one_name_are_told_apart_by_their_paths(run, tmp_path):
    (tmp_path / "docs/old").mkdir(parents=True)
    (tmp_path / "docs/NDA.txt").write_text(lease("Wren Maps", "Peru"))
    (tmp_path / "docs/old/NDA.txt").write_text(lease("Tern Books", "Malta"))
    build_index([tmp_path / "docs"], tmp_path / "index", semantic=False)
    with Agent(run, index=tmp_path / "index") as agent:
        with pytest.raises(OutriderError, match=r"such as \./NDA\.txt or d1, old/NDA\.txt or d2$"):
            agent.find("NDA.txt")
        assert [agent.find(name) for name in ("./NDA.txt", "old/NDA.txt")] == ["d1", "d2"]
        answers = scripted(agent, searcher).ask_all(["Peru", "Malta"])
    assert [answer.citations[0].document for answer in answers] == ["./NDA.txt", "old/NDA.txt"]


def test_a_running_agent_service_and_mcp_server_follow_the_index(run, tmp_path):
    documents, index = write_leases(tmp_path / "leases"), tmp_path / "index"
    build_index([documents], index, semantic=False)

    def withdraw():
        (documents / "studio.txt").unlink()
        (documents / "attic.txt").write_text(lease("Tern Books", "Malta"))
        build_index([documents], index, semantic=False)

    async def found_before_and_after():
        server = StdioServerParameters(command=COMMAND, args=["mcp", str(index)], env=dict(os.environ))
        async with Client(server) as client:
            for change in withdraw, list:
                yield (await client.call_tool("keyword_search", {"query": "Iceland Malta"})).content[0].text
                change()

    async def session():
        return [text async for text in found_before_and_after()]

    def status(name):
        return service.http.post("/v1/ask", json={"question": "Law?", "within": name}).status_code

    with (
        Agent(run, index=index) as agent,
        serving(tmp_path / "state", str(run), model=None, index=index) as service,
    ):
        assert (status("studio.txt"), status("attic.txt")) == (200, 422)
        before, after = asyncio.run(asyncio.wait_for(session(), 120))
        assert (before[:5], after[:5], "[d3" in after) == ("[d3:4", "[d4:4", False)
        assert (status("studio.txt"), status("attic.txt")) == (422, 200)
        assert scripted(agent, searcher).ask("Malta").citations[0].document == "attic.txt"


def test_a_run_on_the_samples_chains_answers_from_another_index(run, tmp_path):
    chained = Run(shutil.copytree(run, tmp_path / "run"))
    chained.manifest["identity"]["options"]["chains"] = True
    chained.update_manifest()
    with Agent(chained.folder, index=run / "index") as agent:
        assert scripted(agent, searcher).ask("Iceland").citations[0].document == "studio.txt"
