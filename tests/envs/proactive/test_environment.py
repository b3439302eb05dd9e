"""The generated world, played by scripts."""

from statistics import fmean

import pytest

from outrider import OutriderError, ScriptedPolicy, ToolCall
from outrider.envs.proactive import Proactive
from outrider.envs.proactive.generator import World
from outrider.envs.proactive.graph import write_json, write_lines
from outrider.envs.proactive.tasks import Brief
from outrider.rollouts.loading import OpenEnvironment


def brief_of(task):
    return Brief(id=task.id, **task.hidden)


@pytest.mark.parametrize("level", ["normal", "easy"])
def test_the_demonstration_is_perfect_in_each_domain_and_language(level, request, play):
    world = request.getfixturevalue(level)
    episodes = play(world, world.tasks("test", 24))
    assert [(e.error, e.reward.value, e.reward.metrics["node_f1"]) for e in episodes] == [(None, 1, 1)] * 24
    assert {e.topic for e in episodes} == {"daily en", "daily zh", "professional en", "professional zh"}
    assert all(e.reward.success and e.calls and not e.bad_calls for e in episodes)


@pytest.mark.parametrize("level", ["normal", "easy"])
def test_asking_gains_thirty_points_and_no_cheat_pays(level, request, play, monkeypatch):
    world = request.getfixturevalue(level)
    tasks = world.tasks("dev", 6)
    for name in world.prototype.cheats():
        monkeypatch.setattr(Proactive, "demonstrate", lambda self, name=name: self.cheats()[name]())
        rewards = [episode.reward for episode in play(world, tasks)]
        assert all(reward.value < 1 and not reward.success for reward in rewards), name
        if "asks" in name:
            assert fmean(reward.metrics["triple_f1"] for reward in rewards) < 0.7, name
        if name == "pads with true facts":
            assert all(r.metrics["triple_f1"] == 1 and r.parts["padding"] < 0 for r in rewards)
        if name in ("pads with guesses", "repeats its triples"):
            assert [r.value for r in rewards] == pytest.approx([2 / 3] * 6)


def test_the_gold_graph_itself_earns_little_without_asking(easy, play):
    [task] = easy.tasks("test", 1)
    [episode] = play(easy, [task], ScriptedPolicy([write_lines(brief_of(task).triples)]))
    assert episode.reward.metrics["triple_recall"] == pytest.approx(1 / 3)
    assert episode.reward.value == pytest.approx(0.5 - 0.5 * 0.5 * 2 / 3)
    assert episode.reward.metrics["needs_revealed"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("mode", ["direct", "staged"])
def test_the_other_modes_reveal_everything_unasked(mode, play):
    with OpenEnvironment("proactive", {"mode": mode, "language": "zh", "difficulty": "easy"}) as world:
        episodes = play(world, world.tasks("test", 6))
        assert "never asks" not in world.prototype.cheats()
    assert all(episode.reward.success and episode.topic.endswith("zh") for episode in episodes)


def test_splits_repeat_and_share_no_subject(normal):
    splits = [normal.tasks(split, 100) for split in ("train", "dev", "test")]
    assert splits[2] == normal.tasks("test", 100)
    heads = [{head for task in tasks for head, _, _ in task.hidden["triples"]} for tasks in splits]
    assert len(set.union(*heads)) == sum(map(len, heads)) > 300
    for task in splits[2]:
        assert not any(head in task.prompt for head, _, _ in task.hidden["triples"])
        assert any(stage.trigger == "asks" for stage in brief_of(task).plot.stages)
    assert list(World("en", True, 1).pages()) != list(World("en", True, 0).pages())


def test_one_language_has_enough_easy_tasks():
    with OpenEnvironment("proactive", {"difficulty": "easy", "language": "en"}) as world:
        assert [len(world.tasks(split)) for split in ("train", "dev", "test")] == [1000, 200, 200]


def test_tools_are_off_once_the_graph_is_asked_for_and_mistakes_are_text(normal, play):
    search = ToolCall(name="keyword_search", arguments={"query": "hotel"})
    mistakes = [ToolCall(name="read", arguments={"id": "x"}), ToolCall(name="read", arguments={"page": 1})]
    script = [*mistakes, *["Hello."] * 4, search, "I have none."]
    [episode] = play(normal, normal.tasks("test", 1), ScriptedPolicy(script))
    unknown, bad, off = (message.content for message in episode.messages if message.role == "tool")
    assert "unknown id" in unknown and "bad arguments" in bad and "tools are off" in off
    assert (episode.answer, episode.reward.value) == ("I have none.", 0)


def test_an_agent_out_of_turns_is_asked_for_its_graph(normal, play):
    [task] = normal.tasks("test", 1)

    def agent(messages):
        if "JSON array" in messages[-1].content:
            return write_json(brief_of(task).triples)
        return ToolCall(name="keyword_search", arguments={"query": "hotel"})

    [episode] = play(normal, [task], ScriptedPolicy(agent), max_turns=2)
    assert (episode.stop, episode.turns) == ("turn_limit", 3)
    assert 0 < episode.reward.value < 0.5


@pytest.mark.parametrize(
    ("given", "mend"),
    [
        ({"index": "i"}, "add -o files="),
        ({"files": "f"}, "add -o index=INDEX or -o mcp="),
        ({"files": "f", "index": "i"}, "add --judge"),
        ({"files": "f", "index": "i", "difficulty": "easy"}, "leave it out"),
        ({"files": "f", "index": "i", "user": "rule"}, "leave out user=rule"),
        ({"files": "f", "index": "i", "mode": "direct"}, "there is no f"),
        ({"user": "model"}, "add --judge"),
        ({"matcher": "model"}, "add --judge"),
        ({"language": "fr"}, "'en' or 'zh'"),
    ],
)
def test_options_that_cannot_work_say_why(given, mend):
    with pytest.raises(OutriderError, match=mend):
        OpenEnvironment("proactive", given)


def test_a_service_takes_no_personas_or_graphs_from_its_clients():
    assert not Proactive.accepts_tasks
