"""What a page or a report says is so now, says why an episode failed, and reaches nobody else."""

import json
import os
import re
import shutil
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chat_server import chat_server, completion
from support.playing import call

from outrider import Endpoint, OutriderError, ScriptedPolicy, evaluate, read_episodes
from outrider.core.episode import Episode, Reward, Stop
from outrider.corpus import Index, build_index
from outrider.corpus.questions import read_questions, write_rows
from outrider.runs.store import Run
from outrider.viewer.failure import why_it_failed
from outrider.viewer.listing import Filter
from outrider.viewer.privacy import without_addresses
from outrider.viewer.rendering import at_passage_ids
from outrider.viewer.report import write_report
from outrider.viewer.shelf import Shelf
from outrider.viewer.sources import Sources

EPISODE = "/runs/run/episode?phase=eval&at=0&id=q1"


@pytest.fixture(scope="module")
def sources(made):
    with Index(made / "index") as index:
        yield Sources(index, read_questions(made / "asked.jsonl"))


def passage_with(sources, word):
    return next(passage.id for passage in sources.index.passages("d1") if word in passage.text)


def test_each_way_to_fail_a_search_has_its_words(made, sources, tmp_path):
    law, pets = passage_with(sources, "Norway"), passage_with(sources, "parrot")
    seen, lost = "The evidence was among its results.", "No search led it to a document that it needed."
    right_but, read = "Its answer is right, but it cites", call("read", id="d1")
    cases = [
        ([read, f"Norway [{law}]"], ""),
        ([read, f"Peru [{law}]"], "Its answer, “Peru”, does not match the reference, “Norway”."),
        ([read, f"Norway [{pets}]"], f"{right_but} a passage that does not hold the evidence. {seen}"),
        (
            [read, "Norway [d1]"],
            f"{right_but} d1, which is a section or a document and not one passage. {seen}",
        ),
        (["Norway [d77:1]"], f"{right_but} d77:1, which is not in the index. {lost}"),
        (["Norway"], f"{right_but} no passage. {lost}"),
        (
            [call("read", id=pets), "I don't know"],
            "It said that it does not know, but the documents hold the answer. "
            "It found the right document, but no result showed it all the evidence.",
        ),
        ([read, ""], f"It gave no answer. {seen}"),
    ]
    row = sources.questions["q1"].row()
    rows = [row | {"id": str(at), "question": f"Case {at}"} for at in range(len(cases))]
    cases.append((["Norway"], "It gave an answer, but the documents hold none"))
    write_rows(tmp_path / "q.jsonl", [*rows, {"id": "8", "question": "Case 8", "kind": "absent"}])

    def act(messages):
        return cases[int(messages[1].content[-1])][0][sum(each.role == "assistant" for each in messages)]

    options = {"index": made / "index", "questions": tmp_path / "q.jsonl"}
    evaluate("search", ScriptedPolicy(act), tmp_path / "run", options=options)
    played = zip(read_episodes(tmp_path / "run"), read_questions(tmp_path / "q.jsonl"), cases, strict=True)
    for episode, question, (_, words) in played:
        grounds = sources.grounds(question, at_passage_ids(episode.answer or "")[1::2])
        assert " ".join(why_it_failed(episode, grounds)).partition(": the right reply")[0] == words


def test_any_environment_says_why_by_its_stop_and_the_parts_of_its_reward():
    for stop in Stop:
        episode = Episode(task_id="t", stop=stop, reward=Reward(value=0))
        assert len(why_it_failed(episode)) == (1 if stop in ("answered", "finished") else 2), stop
    broken = Episode(task_id="t", stop=Stop.SCORE_ERROR, error="No judge.")
    assert why_it_failed(broken)[0] == "The grader broke down."
    episode = Episode(task_id="t", reward=Reward(value=0, parts={"on_time": 0, "cost": -1, "tone": 1}))
    assert why_it_failed(episode)[1:] == ["It lost reward for “cost”.", "It earned nothing for “on time”."]


def test_evidence_beside_the_cited_passage_is_shown_as_missed(sources):
    law, pets = passage_with(sources, "Norway"), passage_with(sources, "parrot")
    grounds = sources.grounds(sources.questions["q1"], [pets])
    [cited], [missed] = (
        [[each.passage.id for each in x.passages] for x in side] for side in (grounds.cited, grounds.missed)
    )
    assert (pets in cited, law in cited, missed) == (True, False, [law])


def test_every_id_that_the_grader_reads_is_linked():
    text = "See [d30:9, d30:1] [ D2:1;d3 ] d4:1 [2018] [d5:x]\nMore in: d6:1 ... d6:9"
    assert at_passage_ids(text)[1::2] == ["d30:9", "d30:1", "D2:1", "d3", "d6:1", "d6:9"]


@given(st.text("[]d1:, x", max_size=20))
def test_linking_never_changes_a_text(text):
    assert "".join(at_passage_ids(text)) == text


def test_each_count_in_the_filters_is_what_that_choice_lists(made):
    with Shelf([made / "runs/training"]) as shelf:
        shelf.read_all()
        catalogue = shelf.runs["training"].catalogue
        for chosen in (
            {},
            {"outcome": "failure", "topic": "refunds"},
            {"text": "mixed", "step": 4},
            {"text": "%"},
        ):
            filter = Filter(phase="rl", **chosen)
            tally, totals = catalogue.tally(filter), catalogue.totals()["rl"]
            for name, values in (
                ("outcome", totals.outcomes),
                ("stop", totals.stops),
                ("topic", totals.topics),
            ):
                listed = {
                    value: len(catalogue.find(filter.model_copy(update={name: value}))) for value in values
                }
                assert {value: getattr(tally, name)[value] for value in values} == listed, (chosen, name)
        assert catalogue.find(Filter(phase="rl", text="refund " * 12 + "nowhere")) == []


def test_going_up_keeps_the_page_and_no_filter_is_applied_unseen(made, viewing, tmp_path):
    run = Run(shutil.copytree(made / "runs/training", tmp_path / "run"))
    run.add("rl", 9, [Episode(task_id=f"t{n:02}", reward=Reward(value=0)) for n in range(60)])
    with viewing(run.folder) as http:
        page = http.settled("/runs/run/episode?phase=rl&at=9&id=t55&outcome=failure").text
        assert re.search(
            r'data-key="u" href="[^"]*phase=rl&amp;outcome=failure&amp;page=2#row-\d+">56 of', page
        )
        page = http.settled("/runs/run/episodes?phase=eval&step=0&topic=a_b").text
        assert 'name="step" min="0" value="0"' in page and '"a_b" selected>a_b (0)' in page


def test_a_rebuilt_index_and_an_edited_reference_are_not_passed_off_as_the_runs(made, viewing, tmp_path):
    documents, index = shutil.copytree(made / "leases", tmp_path / "leases"), tmp_path / "index"
    asked = shutil.copy(made / "asked.jsonl", tmp_path / "asked.jsonl")

    def rebuild():
        shutil.rmtree(index, ignore_errors=True)
        build_index([documents], index, semantic=False)

    def play():
        def act(messages):
            found = re.search(r"(\[\S+\]).*laws of (\w+)", messages[-1].content)
            return f"{found[2]} {found[1]}" if found else call("read", id="d1")

        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        evaluate(
            "search", ScriptedPolicy(act), tmp_path / "run", options={"index": index, "questions": asked}
        )

    rebuild()
    play()
    with viewing(tmp_path, indexes=[index], questions=[asked]) as http:
        assert "<mark>laws of Norway" in http.settled(EPISODE).text
        (documents / "studio.txt").unlink()
        rebuild()
        assert "· cited" in http.settled(EPISODE).text
        (documents / "harbour.txt").write_text(
            (documents / "harbour.txt").read_text().replace("Norway", "Chile")
        )
        rebuild()
        page = http.settled(EPISODE).text
        assert "no longer open what was read" in page and "Chile" not in page
        for path in "/runs/run/document?id=d1", "/questions/asked-jsonl/1/document?id=d1":
            assert "Chile" in http.settled(path).text
        row = json.loads(asked.read_text().splitlines()[0])
        write_rows(asked, [row | {"answer": "Chile", "evidence": "laws of Chile"}])
        page = http.settled(EPISODE).text
        assert "no longer as it was graded" in page and "Reference answer" not in page
        play()
        page = http.settled(EPISODE).text
        assert "<mark>laws of Chile" in page and "Norway" not in page and "has changed" not in page


def test_a_report_has_no_address_of_an_endpoint_that_failed(made, tmp_path):
    def respond(body):
        return completion("No.") if "Quillon" in str(body) else (400, {}, {"error": f"see {server.url}/help"})

    options = {"index": made / "index", "questions": made / "asked.jsonl"}
    with chat_server(respond) as server:
        evaluate("search", Endpoint("big-1", server.url), tmp_path / "run", options=options)
    report = write_report(tmp_path / "run").read_text()
    assert "answered 400" in report and "· big-1 ·" in report and "2 of 3 episodes ended in errors" in report
    assert "127.0.0.1" not in report and "/v1" not in report


def test_an_error_keeps_its_cause_and_loses_where_things_are():
    for error, sent in [
        ("https://a.corp/t/9f/v1 answered 401: no key.", "[address] answered 401: no key."),
        (
            "http://gpu7:80/v1 failed: no route to GPU7:80 (gpu7)",
            "[address] failed: no route to [address] ([address])",
        ),
        (
            "Cannot connect to host llm:443 [failed ('10.0.0.7', 443)]",
            "Cannot connect to host [address] [failed ('[address])]",
        ),
        ("can't open postgresql://me:pw@db/x.", "can't open [address]."),
        ("KeyError: 'a/b' (/home/ada/envs/shop.py:12)", "KeyError: 'a/b' (…/shop.py:12)"),
    ]:
        assert without_addresses(error) == sent


def test_a_report_replaces_only_a_report(made, tmp_path):
    (tmp_path / "index.html").write_text("<title>My site</title>")
    with pytest.raises(OutriderError, match="exists and is not an outrider report"):
        write_report(made / "runs/weak", tmp_path / "index.html")
    assert (tmp_path / "index.html").read_text() == "<title>My site</title>"
    for name in "weak", "strong":
        assert f"<h1>{name}</h1>" in write_report(made / "runs" / name, tmp_path / "report.html").read_text()


@pytest.mark.skipif(os.geteuid(), reason="only root can open a socket as another account")
def test_another_account_is_refused(made, viewing):
    with viewing(made / "runs/weak") as http:
        os.seteuid(65534)
        try:
            others = socket.socket()
        finally:
            os.seteuid(0)
        with others:
            others.connect(("127.0.0.1", http.base_url.port))
            others.sendall(b"GET /runs/weak HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            reply = others.makefile().read()
        assert reply.startswith("HTTP/1.1 403") and reply.endswith("only the account that started it.")
        assert http.get("/runs/weak").status_code == 200
