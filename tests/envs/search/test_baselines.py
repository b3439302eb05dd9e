"""Plain RAG, the prompted agent, and another system's answers."""

import json
import re
import shutil

import pytest
from support.chat_server import chat_server, completion
from support.given_answers import evaluate_answers
from support.in_process import invoke

from outrider import Endpoint, OutriderError, ScriptedPolicy, compare, evaluate, read_episodes
from outrider.corpus import Hit, Index, build_index
from outrider.envs.search.baselines import PlainRag, PromptedSearch

LAW = "The law of Ohio governs it."


def reader(body):
    """Search once if there are tools, and cite the line about the law."""
    last = body["messages"][-1]
    if "tools" in body and last["role"] == "user":
        return completion(calls=[("keyword_search", json.dumps({"query": "law", "within": "d1"}))])
    found = re.search(r"^(\[d1:\S+\]).*Ohio", last["content"], re.MULTILINE)
    return completion(f"Ohio {found[1]}" if found else "I don't know")


def test_the_baselines_are_runs_that_pair_with_the_agents(options, tmp_path):
    with chat_server(reader) as server:
        rag, agent = (
            evaluate(cls, Endpoint("big", server.url), tmp_path / cls.__name__, options=options, limit=1)
            for cls in (PlainRag, PromptedSearch)
        )
    assert [(each.success_rate, each.mean_turns) for each in (rag, agent)] == [(1, 1), (1, 2)]
    once, first, _ = server.bodies
    assert "tools" not in once
    assert once["messages"][1]["content"].endswith("Question: Which law governs the Alder Lease?")
    assert once["messages"][1]["content"].count("The keeper sweeps") >= 7
    assert [tool["function"]["name"] for tool in first["tools"]] == ["keyword_search", "read"]
    evaluate("search", ScriptedPolicy(["Texas"]), tmp_path / "ours", options=options, limit=1)
    assert compare(tmp_path / "PlainRag", tmp_path / "ours").difference == -1


def test_plain_rag_takes_turns_between_the_two_searches(options, tmp_path):
    class WithVectors(PlainRag):
        def open_resources(self):
            super().open_resources()
            last = self.corpus.passages("d4")[-1].id
            self.corpus.has_vectors = True
            self.corpus.semantic_search = lambda query, k: [Hit(last, "dogwood.md", "", 1.0)]

    evaluate(WithVectors, ScriptedPolicy(["Ohio"]), tmp_path, options={**options, "passages": 3}, limit=1)
    [episode] = read_episodes(tmp_path)
    documents = re.findall(r"^\[(d\d+)", episode.messages[1].content, re.MULTILINE)
    assert (documents[:2], len(documents)) == (["d1", "d4"], 3)


def grade(options, folder, *rows):
    (folder / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = evaluate_answers(folder / "answers.jsonl", folder / "run", options=options)
    assert summary.errors == 0
    return {episode.task_id for episode in read_episodes(folder / "run") if episode.reward.success}


@pytest.mark.parametrize(
    ("row", "right"),
    [
        ({"id": "law", "answer": "Ohio", "quote": "the law of  OHIO governs it. The keeper"}, {"law"}),
        ({"id": "law", "answer": "Ohio", "quote": "Ohio", "document": "alder.md"}, {"law"}),
        ({"id": "law", "answer": "Ohio", "quote": "Ohio"}, set()),
        ({"id": "law", "answer": "Ohio", "quote": "The law of Ohio", "document": "birch.md"}, set()),
        ({"id": "law", "answer": "Texas", "quote": LAW, "document": "alder.md"}, set()),
        ({"id": "law", "answer": "Ohio", "quote": ["Made up.", LAW], "document": "alder.md"}, set()),
        ({"id": "law", "answer": "Ohio"}, set()),
        ({"id": "both", "answer": "Ohio", "quotes": [f"{LAW} The keeper", "Ohio governs it too"]}, {"both"}),
        ({"id": "law", "Question": "what is the alder  rent?", "Answer": 900}, {"bare"}),
        ({"id": "clause", "quote": "The rent is $900"}, {"clause"}),
        ({"id": "absent", "answer": "I don't know"}, {"absent"}),
        ({"id": "absent", "answer": ""}, set()),
    ],
)
def test_given_answers_are_graded_by_the_same_rules(options, tmp_path, row, right):
    assert grade(options, tmp_path, row) == right


SHARED = "Either party may end this lease on thirty days of written notice."


@pytest.mark.parametrize(
    ("given", "is_right"),
    [
        ({"quote": SHARED}, False),
        ({"quote": SHARED, "document": ["a.md", "z.md"]}, False),
        ({"quote": SHARED, "document": "z.md"}, False),
        ({"quote": SHARED, "document": "a.md"}, True),
        ({"quote": [SHARED, SHARED[:40]], "document": ["a.md", "z.md"]}, True),
        ({"quote": f"{SHARED} Aspen keeps"}, True),
        ({"quote": "this lease on thirty days of written notice", "document": "a.md"}, False),
    ],
)
def test_a_quote_that_also_stands_elsewhere_cites_nothing(tmp_path, given, is_right):
    (docs := tmp_path / "docs").mkdir()
    renewal = "Aspen may, if it has paid all of the rent, renew this lease on thirty days of written notice."
    (docs / "a.md").write_text(f"# Ending\n\n{SHARED} Aspen keeps the keys.\n\n# Renewal\n\n{renewal}")
    shutil.copy(docs / "a.md", docs / "copy.md")
    (docs / "z.md").write_text(f"# Ending\n\n{SHARED} Zelkova hands back the keys.")
    build_index([docs], tmp_path / "index", semantic=False)
    asked = {"id": "q", "question": "Aspen's notice?", "answer": "30 days", "document": "a.md"}
    (tmp_path / "q.jsonl").write_text(json.dumps(asked | {"evidence": SHARED}))
    options = {"index": tmp_path / "index", "questions": tmp_path / "q.jsonl"}
    assert bool(grade(options, tmp_path, {"id": "q", "answer": "30 days", **given})) == is_right


def test_answers_may_come_as_a_table(options, tmp_path):
    (tmp_path / "a.csv").write_text(
        f"Question;Answer;Quote\nWhich law governs the Alder Lease?;Ohio;{LAW} The keeper\n"
    )
    assert evaluate_answers(tmp_path / "a.csv", options=options, limit=1).success_rate == 1


@pytest.mark.parametrize("document", ["/data/c/alder.md", "C:\\data\\alder.md"])
def test_another_systems_headers_paths_and_lists(options, tmp_path, document):
    quotes = json.dumps([LAW, "Made up."])
    (tmp_path / "a.tsv").write_text(
        "Question\tGround truth\tResponse\tQuotes\tFile name\n"
        f"Which law governs the Alder Lease?\tTexas\tOhio\t{quotes}\t{document}\n"
    )
    summary = evaluate_answers(tmp_path / "a.tsv", options=options, limit=1)
    assert summary.success_rate == 1
    assert re.fullmatch(r"1 of the quotes could not be placed.*a\.tsv, row 2\.", summary.notes[-1])


def test_quoting_a_whole_document_does_not_pay(options, tmp_path):
    with Index(options["index"]) as index:
        rows = [
            {"id": "law", "answer": "Ohio", "quote": index.read("d1")},
            {"id": "clause", "quote": index.read("d1")},
            {"id": "far", "answer": "1 year", "quote": index.passages("d2")[-1].text},
        ]
    assert grade(options, tmp_path, *rows) == {"far"}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"answer": "Ohio"}], "row 1: it has no 'id'"),
        ([{"id": "law", "answer": "Ohio"}] * 2, "row 2 answers the same question"),
        ([{"id": "other", "answer": "Ohio"}], "no row of"),
        ([{"id": "law", "said": "Ohio", "quote": LAW}], "no row has an 'answer'"),
        (
            [{"id": "law", "answer": "Ohio", "quote": LAW, "document": "/c/x.md"}],
            "row 1: .* no document '/c/x",
        ),
        ([{"id": "law", "quote": {"text": "Ohio"}}], "row 1: 'quote' must be text"),
    ],
)
def test_a_bad_file_of_answers_is_refused_before_any_run(options, tmp_path, rows, cause):
    with pytest.raises(OutriderError, match=cause):
        grade(options, tmp_path, *rows)
    assert not (tmp_path / "run").exists()


def test_the_commands_write_runs_that_compare(options, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": "bare", "answer": "900"}))
    command = ["eval", "search", *(f"--option={key}={value}" for key, value in options.items())]
    theirs = [*command, "--answers", tmp_path / "a.jsonl", "--out", tmp_path / "theirs"]
    summary = json.loads(invoke(*theirs, "--json"))
    assert (summary["episodes"], summary["success_rate"]) == (10, 0.1)
    assert "9 of 10 questions have no row in the file." in summary["notes"]
    with chat_server(reader) as server:
        invoke(*command, "--as", "rag", "--model", "big", "--base-url", server.url, "--out", tmp_path / "rag")
    assert compare(tmp_path / "theirs", tmp_path / "rag").tasks == 10
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": "bare", "answer": "901"}))
    with pytest.raises(OutriderError, match="different answers"):
        invoke(*theirs)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("search --as pipline", "did you mean 'pipeline'"),
        ("math --as rag", "math has no baseline 'rag'"),
        ("math --answers a.csv", "math can't grade a file of answers"),
        ("search --as pipeline --model m", "--as pipeline runs no language model"),
        ("search --answers a.csv --samples 2", "--answers runs no language model"),
        ("search --answers a.csv --as rag", "leave out --as"),
        ("search --as rag --max-turns 1,2", "--as rag takes no turns"),
    ],
)
def test_a_baseline_is_refused_where_it_means_nothing(tmp_path, command, cause):
    with pytest.raises(OutriderError, match=cause):
        invoke("eval", *command.split(), "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
