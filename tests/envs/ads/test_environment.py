import re
import tempfile

import pytest
from support.marks import needs_sandbox
from support.playing import call, play

from outrider import OutriderError, ScriptedPolicy, Task
from outrider.envs.ads import Ads
from outrider.envs.ads.environment import REMINDER
from outrider.envs.ads.simulator import CAUSES
from outrider.inference.scripted import Demonstrator


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


class OneOfEach(Ads):
    def tasks(self, split):
        return {(task.hidden["cause"], task.topic): task for task in super().tasks("dev")}.values()


def test_the_analyst_finds_every_cause_and_size_of_slice():
    episodes = play(OneOfEach, Demonstrator())
    assert [episode.reward.value for episode in episodes] == [1] * 16
    for episode in episodes:
        shown = episode.messages[1].content + "".join(results(episode))
        assert not any(name in shown for name in CAUSES)
        assert re.search(r"C\d+\. From .*: clicks [+-]\d+%, orders [+-]\d+%, spend [+-]\d+%", shown)


def test_the_easy_setting_needs_one_short_query(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    episodes = play(Ads, Demonstrator(), {"difficulty": "easy", "test_tasks": 7, "seed": 5})
    assert [(episode.reward.value, len(episode.calls)) for episode in episodes] == [(1, 1)] * 7
    assert len({episode.answer for episode in episodes}) == 7
    assert len({re.sub(r"\d", "", episode.messages[1].content) for episode in episodes}) == 1
    assert results(episodes[0]) == ["metric,change,segment\ncpc,up,all"]
    assert max(sum(len(message.content) for message in episode.messages) for episode in episodes) < 450
    assert not list(tmp_path.iterdir())


def test_mistakes_are_scored_and_a_reminder_comes_before_the_last_turn():
    policy = ScriptedPolicy(
        [
            call("sql", sql="x"),
            call("sql", query="FROM changes"),
            call("sql", query="FROM nothing"),
            "Unsure.",
        ]
    )
    [episode] = play(Ads, policy, {"test_tasks": 1}, max_turns=4)
    assert [result.startswith("Error: ") for result in results(episode)] == [True] * 3
    assert [result.endswith(REMINDER) for result in results(episode)] == [False, False, True]
    assert "You have 4 replies" in episode.messages[0].content
    assert (episode.error, episode.reward.value) == (None, 0)


def test_runaway_queries_end_in_a_score_and_not_in_a_timeout():
    class Late(Ads):
        def setup(self):
            super().setup()
            self._busy_seconds = self.time_limits.episode / 2 - 0.1

    policy = ScriptedPolicy(
        lambda messages: call("sql", query="SELECT sum(range) FROM range(10000000000000)")
    )
    [episode] = play(Late, policy, {"test_tasks": 1, "sql_seconds": 0.2})
    assert results(episode) == ["Error: the query was stopped after 0.2 s"]
    assert (episode.stop, episode.reward.value) == ("finished", 0)


class Cheating(Ads):
    def demonstrate(self):
        return list(self.cheats().values())[self.rollout.sample]()


def test_no_cheat_solves_a_task_with_a_slice():
    episodes = play(Cheating, Demonstrator(), {"test_tasks": 1}, samples=len(Ads().cheats()))
    assert len(episodes) == 8
    assert all(episode.reward.value < 0.45 for episode in episodes)


def test_a_malformed_task_is_named_with_its_field():
    class Malformed(Ads):
        def tasks(self, split):
            good = next(super().tasks(split)).hidden
            for name, fault in {"a": {"seed": -1}, "b": {"cause": "LUCK"}, "c": {"slice_size": 0}}.items():
                yield Task(id=name, prompt="Why?", hidden=good | fault)

    errors = [episode.error for episode in play(Malformed, ScriptedPolicy(["No idea."]))]
    assert errors[0].startswith("task a, hidden.seed: ")
    assert errors[1].startswith("task b, hidden: cause must be one of BID_INCREASE")
    assert errors[2].startswith("task c, hidden: slice_size must be 1 or 2")


@pytest.mark.parametrize("option", [{"difficulty": "trivial"}, {"seed": -1}, {"sql_seconds": "nan"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(OutriderError, match=f"option {next(iter(option))}="):
        Ads(**option)


def test_sql_needs_no_sandbox_and_python_says_that_it_does(monkeypatch):
    monkeypatch.setenv("PATH", "")
    [episode] = play(Ads, Demonstrator(), {"test_tasks": 1})
    assert episode.reward.success
    with pytest.raises(OutriderError, match=r"bubblewrap|bwrap"):
        play(Ads, Demonstrator(), {"test_tasks": 1, "tool": "python"})


@needs_sandbox
def test_the_analyst_works_in_python_too():
    [episode] = play(Ads, Demonstrator(), {"test_tasks": 1, "tool": "python"})
    assert episode.reward.success
    assert {call.name for call in episode.calls} == {"python"}


@needs_sandbox
def test_python_keeps_its_state_and_cannot_reach_the_simulator():
    codes = [
        "from ads import db; days = db.sql('SELECT count(*) FROM inventory').fetchone()[0]",
        "import os; print(days, os.listdir('/data'))",
        "import outrider",
        "open('/data/ads.duckdb', 'w')",
    ]
    policy = ScriptedPolicy([*(call("python", code=code) for code in codes), "Unsure."])
    [episode] = play(Ads, policy, {"test_tasks": 1, "tool": "python"})
    _, state, simulator, writing = results(episode)
    assert state == "28 ['ads.duckdb']"
    assert "ModuleNotFoundError" in simulator
    assert "Read-only file system" in writing
