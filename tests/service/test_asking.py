"""What `serve RUN` offers people: chat completions, tokens, feedback and MCP. The page has its own file."""

import asyncio
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mcp import Client, StdioServerParameters
from support.chat_server import chat_server, completion
from support.command import COMMAND
from support.leases import LEASES, write_leases
from support.manual import QUICK
from support.playing import Echo
from support.serving import serving, until

from outrider import Agent, OutriderError, tool, train
from outrider.core.answer import Answer, Citation
from outrider.corpus import build_index
from outrider.corpus.questions import read_questions
from outrider.service.app import ServiceSettings
from outrider.service.asking import agent, feedback
from outrider.service.asking.markdown import as_markdown
from outrider.service.guards import MAX_ASKING_BYTES

ASK_TOKEN, OWN_TOKEN = "a-token-for-colleagues", "a-token-for-the-owner"
LAW = "Which country's laws govern the lease of Quillon Ferries?"
SECRET = "the hidden label"


def user(content):
    return {"role": "user", "content": content}


def sdk(service, key="unused"):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key=key, max_retries=0)


def chat(service, *messages, **fields):
    return sdk(service).chat.completions.create(model="any", messages=messages, **fields)


def ask(service, question, **fields):
    reply = service.http.post("/v1/ask", json={"question": question, **fields})
    return json.loads(reply.text.splitlines()[-1])


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asked")
    build_index([write_leases(folder / "documents")], folder / "leases", semantic=False)
    return folder / "leases"


@pytest.fixture(scope="module")
def service(index):
    with serving(index.parent / "state", str(index), model=None) as service:
        service.feedback = index.parent / "state/feedback/leases"
        yield service


class Desk(Echo):
    @tool
    def fail(self) -> str:
        """Raise."""
        raise ValueError(SECRET)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A run of an environment with no documents. A stand-in endpoint takes its random model's seat."""
    run = tmp_path_factory.mktemp("trained") / "desk"
    train(Desk, out=run, model=tiny(), config=QUICK)
    return run


def test_a_bare_index_is_a_model_and_loads_no_language_model(service, index):
    [model] = sdk(service).models.list()
    assert model.id == sdk(service).models.retrieve("leases").id == "leases"
    assert [service.http.get(path).status_code for path in ("/v1/backends", "/healthz")] == [404, 200]
    reply = chat(service, user(LAW))
    with Agent(index) as local:
        assert reply.outrider == local.ask(LAW).model_dump(mode="json")
    said, source, quote = filter(None, reply.choices[0].message.content.splitlines())
    assert (said, source.startswith("[d1:4] **harbour.txt**"), quote[:2]) == ("Norway", True, "> ")


def test_a_request_as_chat_clients_send_it_streams_the_same_answer(service):
    parts = [{"type": "text", "text": LAW, "cache_control": {"type": "ephemeral"}}]
    tools = [{"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}]
    messages = {"role": "system", "content": "Speak of Iceland."}, user(parts) | {"name": "A"}
    fields = {
        "temperature": 1,
        "top_p": 1,
        "user": "7",
        "tools": tools,
        "tool_choice": "auto",
        "max_tokens": 1,
    }
    *chunks, last = chat(service, *messages, stream=True, stream_options={"include_usage": True}, **fields)
    whole = chat(service, user(LAW))
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].outrider) == ("stop", whole.outrider)
    assert last.usage == whole.usage
    held = chat(service, user("Which country's laws govern it?"), extra_body={"within": "studio.txt"})
    assert held.outrider["answer"] == "Iceland"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user(" ")], "the question is empty"),
        ([user("x" * 10_001)], "too long"),
        ([{"role": "system", "content": "Hello."}], "must be the user's question"),
        ([user(LAW), {"role": "assistant", "content": "It is"}], "must be the user's question"),
        ([user([{"type": "image_url", "image_url": {"url": "data:,"}}])], "text"),
    ],
)
def test_a_bad_chat_is_refused_before_any_stream_in_the_shape_that_the_sdk_shows(service, messages, cause):
    with pytest.raises(openai.APIStatusError) as refused:
        chat(service, *messages, stream=True)
    assert (refused.value.status_code // 100, cause in refused.value.body["message"]) == (4, True)


def test_a_clients_request_for_a_title_gets_the_first_question(service):
    history = f"<chat_history>\nUSER: {LAW}\nASSISTANT: Norway\n</chat_history>"
    reply = chat(service, user(f'### Task:\nName this chat.\n### Output:\n{{ "title": "" }}\n{history}'))
    assert json.loads(reply.choices[0].message.content).items() >= {"title": LAW, "follow_ups": []}.items()
    prompt = (
        f"Give a short title for the conversation, in few words.\n\nConversation:\nUser: {LAW} {LAW}\nAI: "
    )
    first, _ = chat(service, user(prompt), stream=True)
    assert first.choices[0].delta.content == f"{LAW}…"
    assert chat(service, user("What is the title of the lease of Quillon Ferries?")).outrider


def test_sums_on_two_lines_of_a_quote_make_no_formula():
    cited = Citation(id="d1:1", document="a", section="", quote="Rent: $5\nDeposit: $9")
    text = as_markdown(Answer(question="?", answer="$5", citations=[cited], abstained=False))
    assert text == "$5\n\n[d1:1] **a**\n> Rent: \\$5  \n> Deposit: \\$9"


MARKS = [*"\\`*_[]()<>!#|~$&;:=+-.1a \n\t", "<b>", "![x](y)", "&amp;", "---", "1. ", "    ", "```", "[x]: y"]
texts = st.lists(st.sampled_from(MARKS), min_size=1, max_size=14).map("".join).filter(str.strip)


@given(texts, texts, texts)
def test_a_documents_words_stay_words_in_markdown(said, name, quote):
    cited = Citation(id="d1:1", document=f"a{name}z", section=name, page=2, quote=quote)
    text = as_markdown(Answer(question="?", answer=said, citations=[cited], abstained=False))
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    assert [block.tag for block in blocks if block.nesting == 1] == ["p", "p", "blockquote", "p"]
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} <= {"text", "hardbreak", "strong_open", "strong_close"}
    shown = "".join(span.content for span in spans)
    assert "".join(shown.split()) == "".join(f"{said}[d1:1]a{name}z,{name},page 2{quote}".split())


def test_a_list_and_a_table_cover_the_documents_and_tell_their_progress_only_if_asked(service):
    def events(path, question, **fields):
        return [
            *map(json.loads, service.http.post(path, json={"question": question, **fields}).text.splitlines())
        ]

    listed = chat(service, user(which := "Which leases are governed by the laws of Iceland?"))
    count, line = listed.choices[0].message.content.split("\n\n")
    assert (count, line.startswith("[d3:4] studio.txt: ")) == ("Found in 1 of 3 documents.", True)
    assert [event["event"] for event in events("/v1/ask", which)] == ["answer"]
    *steps, table = events("/v1/ask-each", "Which country's laws govern it?", progress=True)
    assert [(step["done"], step["total"]) for step in steps] == [(1, 3), (2, 3), (3, 3)]
    expected = [(name, country) for name, (_, country) in LEASES.items()]
    assert [(row["document"], row["answer"]) for row in table["rows"]] == expected
    assert [tuple(line.split(",")[:2]) for line in table["csv"].splitlines()[1:]] == expected


def test_a_follow_up_is_answered_from_the_requests_own_history_and_saved_whole(service, mark):
    first, second = ask(service, LAW), "And how much is the deposit?"
    shown = {"role": "assistant", "content": chat(service, user(LAW)).choices[0].message.content}
    answer = ask(service, second, history=[first])
    assert answer == {"event": "answer", **chat(service, user(LAW), shown, user(second)).outrider}
    mark(answer, "right")
    [row] = read_questions(service.feedback)
    assert ("two thousand" in row.answer, row.documents) == (True, ("harbour.txt",))
    assert ask(service, row.question)["citations"] == answer["citations"]


def test_thirty_two_people_at_once_each_get_their_own_answer(service):
    tenants = [("Quillon Ferries", "Norway"), ("Brambleworth Cider", "Portugal")] * 16
    questions = [LAW.replace("Quillon Ferries", tenant) for tenant, _ in tenants]
    with ThreadPoolExecutor(32) as people:
        answers = people.map(lambda question: ask(service, question)["answer"], questions)
    assert list(answers) == [country for _, country in tenants]


def test_any_run_answers_with_its_own_tools_and_hears_the_earlier_turns(trained, tmp_path):
    def respond(body):
        last = body["messages"][-1]
        if last["role"] == "tool":
            return completion(f"*{last['content']}*")
        return completion(
            calls=[("fail", "{}") if last["content"] == "Fail." else ("echo", '{"text": "<b>"}')]
        )

    with (
        chat_server(respond) as model,
        serving(tmp_path, str(trained), chat=model, environment=Desk) as service,
    ):
        reply = chat(service, user("One."), {"role": "assistant", "content": "1"}, user("Two."))
        assert (reply.choices[0].message.content, reply.usage.total_tokens) == ("*<b>*", 200)
        first = ask(service, "One.")
        ask(service, "Two.", history=[first])
        heard = [[message["content"] for message in model.bodies[at]["messages"]] for at in (0, 4)]
        assert heard == [["One.", "1", "Two."], ["One.", "*<b>*", "Two."]]

        assert service.http.post("/v1/feedback", json={"answer": first, "verdict": "right"}).json() == {
            "is_row": False
        }
        assert [file.name for file in (tmp_path / "feedback/desk").iterdir()] == ["marks.jsonl"]

        with pytest.raises(openai.APIStatusError) as failed:
            chat(service, user("Fail."))
        with pytest.raises(openai.APIError) as streamed:
            list(chat(service, user("Fail."), stream=True))
        causes = failed.value.message, streamed.value.message, ask(service, "Fail.")["detail"]
    assert failed.value.status_code == 424
    assert all("ValueError" in cause and SECRET not in cause for cause in causes)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/ask", {"question": "Wait."}),
        ("/v1/chat/completions", {"messages": [user("Wait.")]}),
        ("/v1/chat/completions", {"messages": [user("Wait.")], "stream": True}),
    ],
)
def test_hanging_up_frees_the_askers_place(trained, tmp_path, monkeypatch, path, body):
    monkeypatch.setattr(agent, "MAX_QUESTIONS_AT_ONCE", 1)
    over = threading.Event()

    def respond(body):
        assert body["messages"][-1]["content"] != "Wait." or over.wait(120)
        return completion("7")

    def status():
        return service.http.post("/v1/ask", json={"question": "Go."}).status_code

    with (
        chat_server(respond) as model,
        serving(tmp_path, str(trained), chat=model, environment=Desk) as service,
    ):
        with socket.create_connection(("127.0.0.1", service.http.base_url.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            connection.sendall(
                f"{head}Content-Length: {len(sent := json.dumps(body))}\r\n\r\n{sent}".encode()
            )
            until(lambda: model.bodies)
            assert status() == 429
        until(lambda: status() == 200)
        over.set()


def test_a_question_in_hand_is_answered_before_the_service_stops(trained, tmp_path):
    over = threading.Event()
    with (
        chat_server(lambda body: over.wait(120) and completion("7")) as model,
        serving(
            tmp_path, str(trained), chat=model, environment=Desk, settings={"drain_seconds": 120}
        ) as service,
        ThreadPoolExecutor(1) as person,
    ):
        answer = person.submit(ask, service, "Wait.")
        until(lambda: model.bodies)
        service.stop.add()
        until(lambda: service.http.get("/healthz").status_code == 503)
        assert service.http.post("/v1/ask", json={"question": "Go."}).status_code == 503
        over.set()
        assert answer.result()["answer"] == "7"


def test_a_version_that_a_trainer_published_does_not_answer_in_a_runs_place(trained, tiny, tmp_path):
    with serving(tmp_path, Echo, model=tiny()) as service:
        service.client.publish(1, trained / "adapter")
    with (
        pytest.raises(OutriderError, match="would answer in place of desk"),
        serving(tmp_path, str(trained), model=None, environment=Desk),
    ):
        pass


@pytest.mark.parametrize("own", [None, OWN_TOKEN])
def test_a_colleagues_token_opens_only_the_routes_for_asking(index, tmp_path, own):
    tokens = {"token": own, "ask_token": ASK_TOKEN}
    with (
        chat_server(lambda body: completion("7")) as model,
        serving(tmp_path / "open", str(index), Echo, chat=model) as service,
        serving(tmp_path / "guarded", str(index), Echo, chat=model, settings=tokens) as guarded,
    ):
        paths = service.http.get("/openapi.json").json()["paths"]

        def opened(token):
            routes = [(method, path) for path, methods in paths.items() for method in methods]
            routes += [("get", path) for path in ("/", "/page/page.js", "/openapi.json")]
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            statuses = {
                path: guarded.http.request(
                    method, path.replace("{id}", "leases"), headers=headers
                ).status_code
                for method, path in routes
            }
            # A recording's address is a secret of its own.
            return {
                p
                for p, status in statuses.items()
                if status not in (401, 403) and "/recordings/{id}/" not in p
            }

        public = {"/", "/page/page.js", "/healthz"}
        asking = "ask", "ask-each", "chat/completions", "documents", "feedback", "models", "models/{id}"
        assert opened(None) == opened("a-wrong-token") == public
        assert opened(ASK_TOKEN) == public | {f"/v1/{name}" for name in asking}
        assert not own or opened(own) >= {"/v1/ask", "/v1/jobs", "/openapi.json"}
        reply = sdk(guarded, ASK_TOKEN).chat.completions.create(model="leases", messages=[user(LAW)])
        assert reply.outrider["answer"] == "Norway"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host": "0.0.0.0"}, "OUTRIDER_ASK_TOKEN for people"),
        ({"ask_token": "short"}, "16 characters"),
        ({"ask_token": "é" * 16}, "ASCII"),
        ({"ask_token": ASK_TOKEN, "token": "short"}, "16 characters"),
        ({"ask_token": ASK_TOKEN, "token": ASK_TOKEN}, "make it differ"),
    ],
)
def test_tokens_that_would_guard_nothing_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        ServiceSettings(**settings)


def test_a_large_body_is_refused(service):
    assert service.http.post("/v1/ask", content=b" " * (MAX_ASKING_BYTES + 1)).status_code == 413


@pytest.fixture
def mark(service):
    for file in service.feedback.glob("*"):
        file.unlink()

    def mark(answer, verdict="wrong", /, **correction):
        body = {"answer": answer, "verdict": verdict, "correction": correction or None}
        return service.http.post("/v1/feedback", json=body)

    return mark


def test_marks_and_corrections_make_a_question_file(service, mark):
    def rows():
        found = read_questions(service.feedback)
        return [(each.question, each.kind, each.answer, each.documents) for each in found]

    law, rent = ask(service, LAW), ask(service, "How much is the rent?", within="studio.txt")
    assert mark(law).json() == {"is_row": False}
    assert mark(law, "right").json() == mark(rent, absent=True).json() == {"is_row": True}
    assert rows() == [
        (LAW, "text", "Norway", ("harbour.txt",)),
        ("How much is the rent? (studio.txt)", "absent", "", ("studio.txt",)),
    ]
    assert read_questions(service.feedback)[0].evidence == (law["citations"][0]["quote"],)
    mark(law)
    assert len(rows()) == 1
    mark(law, answer="03/04/2019", document="Harbour", quote="LAWS  of norway")
    mark(law)
    assert rows()[1:] == [(LAW, "text", "03/04/2019", ("Harbour",))]
    marks = list(map(json.loads, (service.feedback / "marks.jsonl").read_text().splitlines()))
    assert [each["verdict"] for each in marks] == ["wrong", "right", *["wrong"] * 4]


@pytest.mark.parametrize(
    ("correction", "cause"),
    [
        ({"answer": "Peru", "document": "attic.txt"}, "no document 'attic.txt'"),
        (
            {"answer": "Peru", "document": "harbour.txt", "quote": "laws of Peru"},
            "quote the document exactly",
        ),
        ({"answer": "Peru", "quote": "laws of Norway"}, "document"),
        ({"answer": " "}, "either the right `answer`, or `absent`"),
        ({"answer": "Peru", "absent": True}, "either the right `answer`, or `absent`"),
    ],
)
def test_a_correction_that_learn_would_refuse_is_refused_at_once(service, mark, correction, cause):
    reply = mark({"question": LAW, "answer": "Norway", "citations": [], "abstained": False}, **correction)
    assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text
    assert not list(service.feedback.glob("*"))


def test_feedback_outlasts_half_a_line_an_owners_edits_many_writers_and_a_full_log(
    service, mark, monkeypatch
):
    answer = ask(service, LAW)
    mark(answer, "right")
    with (log := service.feedback / "marks.jsonl").open("a") as killed:
        killed.write('{"time": "20')
    with (service.feedback / "questions.jsonl").open("a") as edited:
        edited.write('\r\n{"question": "Is it mine?", "answer": "yes"}')
    with ThreadPoolExecutor(8) as people:
        replies = people.map(
            lambda n: mark(answer | {"answer": "No"}, question=f"{n}\u2028?", answer="Norway"), range(8)
        )
    assert {reply.status_code for reply in replies} == {200}
    assert len(read_questions(service.feedback)) == 10
    assert [line[-1] for line in log.read_text().splitlines()] == ["}", "0", *"}" * 8]
    monkeypatch.setattr(feedback, "MAX_LOG_BYTES", log.stat().st_size)
    assert mark(answer, "right").status_code == 507


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_mark_keeps_a_question_file_that_its_owner_saved_on_windows(service, mark, encoding):
    answer = ask(service, LAW)
    mark(answer, "right")
    file, own = service.feedback / "questions.jsonl", "Is the café open?"
    file.write_text(f'{{"question": "{own}", "answer": "yes"}}\r\n', encoding)
    assert mark(answer | {"answer": "No"}, question="Où?", answer="Norway").status_code == 200
    assert [row.question for row in read_questions(file)] == [own, "Où?"]
    file.write_bytes(b"\0")
    assert (mark(answer, "right").status_code, file.read_bytes()) == (507, b"\0")


def test_an_index_over_mcp_suits_a_large_model_unless_told_otherwise(index):
    async def search(*flags):
        server = StdioServerParameters(
            command=COMMAND, args=["mcp", str(index), *flags], env=dict(os.environ)
        )
        async with Client(server) as client:
            found = await client.call_tool("keyword_search", {"query": "crowns premises"})
            return found.content[0].text.splitlines()

    large, small = (asyncio.run(asyncio.wait_for(search(*flags), 120)) for flags in ([], ["--small"]))
    assert (len(large), len(small)) == (8, 3)
    assert len("".join(large[:3])) > len("".join(small))
