"""Reading a graph, matching it by rule, and the arithmetic."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.envs.proactive.grading import grade, match
from outrider.envs.proactive.graph import UNREADABLE, is_only_graph, parse_graph, write_json, write_lines
from outrider.envs.proactive.tasks import Brief, Triple
from outrider.envs.proactive.vocabulary import DOMAINS

ONE = '{"head": "A", "relation": "r", "tail": "1"}'
A = Triple("A", "r", "1")
WORDS = st.text("abc甲乙12", min_size=1, max_size=2)
GRAPHS = st.lists(st.builds(Triple, WORDS, WORDS, WORDS), min_size=1, max_size=6, unique=True)


def score(predicted, gold):
    texts = dict.fromkeys(["id", "topic", "initial_query", "final_query", "persona"], "")
    return asyncio.run(grade(predicted, Brief(**texts, language="en", sub_queries=[], triples=gold)))


@pytest.mark.parametrize(
    ("text", "graph"),
    [
        (f"See [1].\n```json\n[{ONE}]\n```\nAnd [2].", [A]),
        (f"Here it is: [{ONE}, {ONE}] Enjoy.", [A, A]),
        (f'{{"triples": [{ONE}]}}', [A]),
        ('[{"tail": 1, "head": "A", "relation": "r"}]', [A]),
        ('[["A", "r", "1"]]', [A]),
        (f'[{ONE}, {{"head": "B", "rel', [A]),
        ("[{“head”: “A”, “relation”: “r”, “tail”: “1”},]", [A]),
        ("[{'head': 'A', 'relation': 'r', 'tail': 1}]", [A]),
        ('[{"head": "the "A" inn", "relation": "r", "tail": "1"}]', [A._replace(head='the "A" inn')]),
        (f'[{ONE}, {{"head": "B"}}, 5]', [A, UNREADABLE, UNREADABLE]),
        ("So:\r\n- A | r | 1\r\nA｜r｜1\nA | r", [A, A, UNREADABLE]),
        ("| head | relation | tail |\n| --- | :-: | --- |\n| A | r | 1 |", [A]),
        ("I found nothing.", []),
        pytest.param("[" * 50_000 + "{" * 50_000 + "]" * 50_000, [], id="deep"),
    ],
)
def test_graphs_are_read_as_models_write_them(text, graph):
    assert parse_graph(text) == graph


def test_a_report_is_not_taken_for_the_graph():
    assert all(map(is_only_graph, [f"[{ONE}]", f"```json\n[{ONE}]\n```", "A | r | 1\nB | r | 2"]))
    assert not any(
        map(is_only_graph, ["| A | r | 1 |", "A | r | 1\nWhich city?", "[d1:1] A fits.", "[]", ""])
    )


@given(GRAPHS)
def test_a_written_graph_reads_back(graph):
    assert parse_graph(write_json(graph)) == parse_graph(write_lines(graph)) == graph


@given(st.lists(st.sampled_from([*"[]{}|:,\"'\n- 1", "```", "head", "tail", "relation", "\ud800", ONE])))
def test_any_reply_is_scored(pieces):
    assert 0 <= score(parse_graph("".join(pieces)), [A]).value <= 1


def test_the_figures_of_a_worked_example():
    gold = [A, Triple("A", "s", "B"), Triple("B", "t", "2"), Triple("B", "u", "3")]
    reward = score([A, Triple("a", "S", " b."), Triple("C", "t", "9")], gold)
    assert reward.metrics == pytest.approx(
        {"triple_precision": 2 / 3, "triple_recall": 1 / 2, "triple_f1": 4 / 7, "triples": 3}
        | {"node_precision": 3 / 5, "node_recall": 3 / 5, "node_f1": 3 / 5}
    )
    assert (reward.value, reward.success) == (pytest.approx(4 / 7), False)


@given(GRAPHS, GRAPHS, st.data())
def test_padding_always_lowers_the_score(gold, others, data):
    right = gold[: data.draw(st.integers(1, len(gold)))]
    padding = data.draw(st.sampled_from([*right, UNREADABLE, *(t for t in others if t not in gold)]))
    assert score(gold, gold).success
    assert 0 < score([*right, padding], gold).value < score(right, gold).value


@pytest.mark.parametrize(
    ("gold", "predicted", "matches"),
    [
        ("X|city|Oslo", "x|located_in|奥斯陆", True),
        ("X|price|140 euros", "X|has cost|１４０", True),
        ("X|价格|140欧元", "X|price|140 euros", True),
        ("杭州（Hangzhou）|r|1", "Hangzhou|r|1", True),
        ("X (north)|r|1", "X|r|1", False),
        ("X|r|价格 (2020)", "X|r|2020", False),
        ("X|price|140 euros", "X|price|140 days", False),
        ("X|price|140 euros", "X|price|14 0", False),
        ("X|price|140 euros", "X|price|140, 150", False),
        ("X|price|140 euros", "X|rating|140", False),
        ("X|r|5", "X|r|.5", False),
        ("X|city|Oslo", "Oslo|city|X", False),
    ],
)
def test_what_counts_as_the_same_triple(gold, predicted, matches):
    assert bool(match(parse_graph(predicted), parse_graph(gold), DOMAINS["hotel"])) == matches
