"""The passages and evidence beside an episode, and why its answer failed."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.playing import call

from outrider import ScriptedPolicy, evaluate, read_episodes
from outrider.corpus import Index, build_index
from outrider.corpus.questions import read_questions, write_rows
from outrider.viewer.background import BackgroundResult
from outrider.viewer.search.episodes import at_passage_ids, why_the_answer_failed
from outrider.viewer.search.sources import SourceFinder, Sources, mark
from outrider.viewer.transcript import why_it_failed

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
        check = sources.check_citations(question, at_passage_ids(episode.answer or "")[1::2])
        assert (
            " ".join(why_it_failed(episode, why_the_answer_failed(episode, check))).partition(
                ": the right reply"
            )[0]
            == words
        )


def test_evidence_beside_the_cited_passage_is_shown_as_missed(sources):
    law, pets = passage_with(sources, "Norway"), passage_with(sources, "parrot")
    check = sources.check_citations(sources.questions["q1"], [pets])
    [cited], [missed] = (
        [[each.passage.id for each in x.passages] for x in side] for side in (check.cited, check.missed)
    )
    assert (pets in cited, law in cited, missed) == (True, False, [law])


def test_every_id_that_the_grader_reads_is_linked():
    text = "See [d30:9, d30:1] [ D2:1;d3 ] d4:1 [2018] [d5:x]\nMore in: d6:1 ... d6:9"
    assert at_passage_ids(text)[1::2] == ["d30:9", "d30:1", "D2:1", "d3", "d6:1", "d6:9"]


@given(st.text("[]d1:, x", max_size=20))
def test_linking_never_changes_a_text(text):
    assert "".join(at_passage_ids(text)) == text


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


def test_a_groups_page_waits_for_documents_that_are_still_opening(made, viewing, monkeypatch):
    monkeypatch.setattr(SourceFinder, "sources", lambda *_, **__: BackgroundResult(pending=True))
    with viewing(made / "runs/strong") as http:
        http.settled("/runs/strong/episodes")
        assert 'data-live="300"' in http.get("/runs/strong/group?phase=eval&at=0&id=q1").text


def test_evidence_is_marked_across_passages_whatever_its_case_and_quotes():
    pieces = list(
        mark(
            ["Pay the “Rent” in", "full. Then go.", "準拠法は日本法とする"], ['THE "rent" in full', "日本法"]
        )
    )
    quoted = [[text for text, is_quoted in passage if is_quoted] for passage in pieces]
    assert quoted == [["the “Rent” in"], ["full"], ["日本法"]]


@given(
    st.lists(st.text("ab .(\n法", max_size=12), max_size=4),
    st.lists(st.text("ab (*法", max_size=4), max_size=2),
)
def test_marking_never_changes_a_passage(texts, quotes):
    assert ["".join(text for text, _ in pieces) for pieces in mark(texts, quotes)] == texts
