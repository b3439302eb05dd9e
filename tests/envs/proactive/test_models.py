"""Task files in the three modes, with a stand-in endpoint as user and judge, and a real MCP server."""

import json
import shlex
import sys

import pytest
from support.chat_server import chat_server, completion

from outrider import Endpoint, OutriderError, ScriptedPolicy, ToolCall, evaluate, read_episodes
from outrider.rollouts.loading import OpenEnvironment

SEARCH = ToolCall(name="keyword_search", arguments={"query": "Gannet"})
EXACT = "Gannet Light | stands on | Skerry\nGannet Light | height | 31 m"
PARAPHRASED = "Gannet | is on | Skerry\nGannet | is on | Skerry\nGannet | colour | </s>"
SERVER = """
import os
from mcp.server import MCPServer

server = MCPServer("search")
asked = []

@server.tool()
def web(query: str) -> str:
    asked.append(query)
    return f"{' '.join(asked)} is {os.environ['HEIGHT']} tall."

server.run()
"""
REFUSAL = 400, {}, {"error": "down"}


def verdicts(body, verdict):
    """Answer a request for coverage with `verdict(gold number)` for each gold triple."""
    numbers = map(int, json.loads(body["messages"][1]["content"])["gold"])
    results = [
        {"index": n, "covered": verdict(n)[0], "supporting_pred_indices": verdict(n)[1]} for n in numbers
    ]
    return completion(f"```json\n{json.dumps({'results': results})}\n```")


@pytest.fixture
def run(options, tmp_path):
    def run(script, respond=None, **more):
        with chat_server(respond) as server:
            judge = Endpoint("grader", server.url) if respond else None
            summary = evaluate(
                "proactive", ScriptedPolicy(script), tmp_path / "run", options=options | more, judge=judge
            )
        [episode] = read_episodes(tmp_path / "run")
        return episode, server.bodies, summary

    return run


def said(episode):
    return [message.content for message in episode.messages if message.role == "user"]


def test_direct_sends_the_whole_need_and_a_rule_can_match(run, row):
    episode, _, summary = run([SEARCH, "Found it.", EXACT], mode="direct")
    assert said(episode)[0] == row["final_query"] and "later ruled out" in said(episode)[1]
    assert "31 m tall" in episode.messages[3].content
    assert episode.reward.success and "by their spelling" in summary.notes[0]


def test_staged_sends_each_follow_up(run, row):
    episode, _, _ = run(["One.", EXACT, "Three.", EXACT], mode="staged")
    assert said(episode)[:-1] == [row["initial_query"], *row["sub_queries"]]
    assert episode.reward.success


@pytest.mark.parametrize(
    ("language", "name", "asked"), [("en", "English", "Now give"), ("zh", "Chinese", "现在")]
)
def test_a_model_plays_the_user_and_sees_only_messages(run, options, row, language, name, asked):
    options["files"].write_text(json.dumps(row | {"language": language}))

    def respond(body):
        if body["model"] == "grader":
            return verdicts(body, lambda n: (True, [n]))
        return completion("Skerry." if len(body["messages"]) == 2 else "Thanks. [DONE]")

    episode, bodies, _ = run([SEARCH, "Where? [DONE]", "Found it.", EXACT], respond, user_model="actor")
    assert said(episode)[1] == "Skerry." and said(episode)[2].startswith(asked)
    role, *turns = (message["content"] for message in bodies[1]["messages"])
    assert row["user_persona"] in role and name in role and "31 m" not in role
    assert turns == ["Where? [ DONE]", "Skerry.", "Found it."]
    assert [body["model"] for body in bodies] == ["actor", "actor", "grader", "grader"]
    assert episode.reward.success


def test_a_user_who_is_never_done_is_cut_off(run):
    script = ["One.", "Two.", "Three.", EXACT]
    episode, bodies, _ = run(script, lambda body: completion("More."), max_user_turns=2, matcher="rule")
    assert len(bodies) == 2 and episode.reward.success


def test_a_model_can_play_a_generated_task():
    more = {"difficulty": "easy", "language": "en", "user": "model"}
    with chat_server(lambda body: completion("[DONE]")) as server:
        policy, judge = ScriptedPolicy(["Which city?", "[]"]), Endpoint("grader", server.url)
        summary = evaluate("proactive", policy, options=more, judge=judge, limit=1)
    assert "1. When the assistant asks you about the" in server.bodies[0]["messages"][0]["content"]
    assert (summary.errors, summary.mean_turns) == (0, 2)


@pytest.mark.parametrize("line", ["quoted", "paraphrased", "withheld"])
def test_a_guess_earns_nothing_when_a_model_plays_the_user(line):
    more = {"difficulty": "easy", "language": "en", "user": "model"}
    with OpenEnvironment("proactive", more | {"user": "rule"}) as opened:
        hidden = opened.tasks("test", 1)[0].hidden
    says = {"quoted": hidden["sub_queries"][0], "paraphrased": "In other words.", "withheld": "Go on."}[line]

    def respond(body):
        if body["model"] == "actor":
            return completion(says)
        return completion("yes" if "In other words." in json.dumps(body) else "no")

    policy = ScriptedPolicy(["Which city?", "\n".join(map(" | ".join, hidden["triples"]))])
    with chat_server(respond) as server:
        options, judge = more | {"user_model": "actor"}, Endpoint("grader", server.url)
        summary = evaluate("proactive", policy, options=options, judge=judge, limit=1)
    assert summary.metrics["triple_recall"] == pytest.approx(1 / 3 if line == "withheld" else 1)
    assert summary.success_rate == (line != "withheld")


@pytest.mark.parametrize("reply", [REFUSAL, completion("")])
def test_a_simulators_outage_is_an_error(run, reply):
    episode, _, _ = run(["Where?", EXACT], lambda body: reply)
    assert (episode.stop, episode.reward) == ("environment_error", None)


def test_support_counts_once_and_only_where_covered(run):
    def respond(body):
        return verdicts(body, lambda n: (True, [0, 0]) if n == 0 else (False, [2]))

    episode, bodies, _ = run(["Found it.", PARAPHRASED], respond, mode="direct")
    metrics = episode.reward.metrics
    assert (metrics["triple_precision"], metrics["triple_recall"]) == pytest.approx((1 / 3, 1 / 2))
    data = bodies[0]["messages"][1]["content"]
    assert list(json.loads(data)["predictions"]) == ["0", "2"] and "</s>" not in data


@pytest.mark.parametrize(
    "respond",
    [
        lambda body: REFUSAL,
        lambda body: completion("All are covered."),
        lambda body: completion('{"results": []}'),
        *(
            lambda body, verdict=verdict: verdicts(body, lambda n: verdict)
            for verdict in [(True, [9]), (True, [-1]), (True, [1]), (True, ["0"]), (True, []), ("no", [0])]
        ),
    ],
)
def test_a_judges_outage_or_nonsense_is_an_error(run, respond):
    episode, _, _ = run(["Found it.", PARAPHRASED], respond, mode="direct")
    assert (episode.stop, episode.reward) == ("score_error", None)


def test_gold_goes_in_five_batches_and_what_is_missing_is_asked_again(run, options, row):
    triples = [{"head_id": "a", "relation": "r", "tail_id": str(n)} for n in range(12)]
    options["files"].write_text(json.dumps(row | {"triples": triples}))

    def respond(body):
        again = "try 2" in body["messages"][0]["content"]
        return verdicts(body, lambda n: (True, [0]) if n != 3 or again else (None, []))

    episode, bodies, _ = run(["Found it.", EXACT], respond, mode="direct")
    batches = sorted([*map(int, json.loads(body["messages"][1]["content"])["gold"])] for body in bodies)
    assert batches == [[0, 1], [2, 3], [3], [4, 5, 6], [7, 8], [9, 10, 11]]
    assert episode.reward.metrics["triple_recall"] == 1


def test_an_uncovered_triple_may_have_null_for_its_support(run):
    episode, _, _ = run(
        ["Found it.", EXACT],
        lambda body: verdicts(body, lambda n: (not n, None if n else [0])),
        mode="direct",
    )
    assert episode.reward.metrics["triple_f1"] == 0.5


def test_no_graph_is_a_zero_that_costs_no_call(run):
    episode, bodies, _ = run(["Found it.", "Sorry."], lambda body: REFUSAL, mode="direct")
    assert (episode.reward.value, bodies) == (0, [])


def test_the_search_tools_can_be_an_mcp_servers(run, options, tmp_path, monkeypatch):
    server = {
        "mcp": shlex.join([sys.executable, "-c", SERVER]),
        "mcp_variables": ["HEIGHT"],
        "mcp_tools": ["web"],
    }
    with pytest.raises(OutriderError, match="unset variable"):
        run([], mode="direct", index=None, **server)
    monkeypatch.setenv("HEIGHT", "31 m")
    script = [ToolCall(name="web", arguments={"query": "Gannet"}), "Found it.", EXACT]
    given = options | server | {"mode": "direct", "index": None}
    evaluate("proactive", ScriptedPolicy(script), tmp_path / "twice", options=given, samples=2)
    found = [(it.messages[3].content, it.reward.success) for it in read_episodes(tmp_path / "twice")]
    assert found == [("Gannet is 31 m tall.", True)] * 2
