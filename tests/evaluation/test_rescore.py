import json
from random import Random

import pytest
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.marks import needs_sandbox
from support.playing import Chatty, Dictated, Echo, call

from outrider import (
    Endpoint,
    Environment,
    Message,
    OutriderError,
    Reward,
    ScriptedPolicy,
    Task,
    compare,
    evaluate,
    read_episodes,
    tool,
)
from outrider.evaluation.rescore import rescore
from outrider.runs.store import Run


class Purse(Environment):
    """Its score reads state that only its tool makes, from a start that the group's seed sets."""

    goal: int = 2
    wording: str = "You hold"

    def tasks(self, split):
        for number in range(4):
            shots = [Message(role="user", content="Hello"), Message(role="assistant", content="Hi")]
            yield Task(id=str(number), prompt=[*shots, Message(role="user", content=str(number))])

    def setup(self):
        self.start = self.coins = Random(self.rollout.seed).randrange(10**6)

    @tool
    def take(self) -> str:
        self.coins += 1
        return f"{self.wording if self.coins == self.start + 3 else ''} {self.coins}"

    def score(self, episode):
        taken = self.coins - self.start
        return Reward(value=float(taken == self.goal), success=taken == self.goal)


def taker(messages):
    taken = sum(message.role == "tool" for message in messages)
    return call("take") if taken < int(messages[2].content) else "Done."


@pytest.fixture
def purse(tmp_path):
    evaluate(Purse, ScriptedPolicy(taker), tmp_path / "old", samples=2, seed=5)
    return tmp_path / "old"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*")}


def test_a_new_grader_sees_the_state_that_the_episode_made_and_the_original_is_untouched(purse, tmp_path):
    before = contents(purse)
    result = rescore(purse, tmp_path / "new", environment=Purse, options={"goal": 3})
    assert (result.changed, result.gained, result.lost, result.diverged) == (4, 2, 2, 0)
    assert [it.task_id for it in read_episodes(tmp_path / "new") if it.reward.success] == ["3", "3"]
    assert (compare(purse, tmp_path / "new").gained, contents(purse)) == (1, before)
    assert rescore(purse, tmp_path / "new", environment=Purse, options={"goal": 3}) == result
    assert rescore(tmp_path / "new", tmp_path / "third", environment=Purse).changed == 0


def test_it_says_where_a_replay_diverges_and_scores_it_only_if_asked(purse, tmp_path):
    change = {"environment": Purse, "options": {"wording": "You own"}}
    result = rescore(purse, tmp_path / "strict", **change)
    assert (result.diverged, result.errors, result.changed) == (2, 2, 0)
    assert result.divergences[0].startswith("task 3, sample 0: message 9 (tool) was 'You hold ")
    assert "and is now 'You own " in result.divergences[0]
    kept = rescore(purse, tmp_path / "kept", keep_diverged=True, **change)
    assert (kept.diverged, kept.errors) == (2, 0)


@pytest.mark.parametrize(("old", "new", "words"), [(Echo, Chatty, "goes on"), (Chatty, Echo, "now ends")])
def test_an_episode_that_now_ends_elsewhere_diverges(old, new, words, tmp_path):
    evaluate(old, ScriptedPolicy(["7", "7"]), tmp_path / "old")
    result = rescore(tmp_path / "old", tmp_path / "new", environment=new)
    assert result.errors == 1
    assert words in result.divergences[0]


class Thrifty(Echo):
    async def score(self, episode):
        return Reward(value=-episode.completion_tokens, metrics={episode.stop: len(episode.spans)})


@pytest.mark.parametrize(
    ("reply", "limits", "stop"),
    [
        ("a long answer", {"max_reply_tokens": 3}, "reply_limit"),
        ("x" * 400, {"max_context_tokens": 300}, "context_limit"),
        ('call echo("ab", 400)', {"max_context_tokens": 300}, "context_limit"),
        ("call echo(", {"max_turns": 2}, "turn_limit"),
    ],
)
def test_limits_bad_calls_and_tokens_replay_as_they_were(reply, limits, stop, tmp_path):
    from support.models import chat_format

    evaluate(Thrifty, Dictated(chat_format(), reply), tmp_path / "old", limits=limits)
    rescore(tmp_path / "old", tmp_path / "new", environment=Thrifty)
    [old], [new] = read_episodes(tmp_path / "old"), read_episodes(tmp_path / "new")
    assert (old.stop, old.turns > 0) == (stop, True)
    assert new.model_dump(exclude={"trace"}) == old.model_dump(exclude={"trace"})


def test_an_episode_that_was_summarised_replays_whole(tmp_path):
    def agent(messages):
        return "Notes: none" if "Space is short" in messages[-1].content else call(text="ab ", times=150)

    limits = {"context": "summary", "max_context_tokens": 1000, "max_turns": 12}
    evaluate(Echo, ScriptedPolicy(agent), tmp_path / "old", limits=limits)
    assert any(event.name == "summary" for event in next(read_episodes(tmp_path / "old")).trace)
    result = rescore(tmp_path / "old", tmp_path / "new", environment=Echo)
    assert (result.diverged, result.errors, result.mean_turns) == (0, 0, 12)


def test_a_mended_grader_scores_what_the_broken_one_could_not(tmp_path):
    class Broken(Echo):
        def score(self, episode):
            raise KeyError("label")

    assert evaluate(Broken, ScriptedPolicy(["7"]), tmp_path / "old").errors == 1
    with pytest.raises(OutriderError, match="never changed"):
        rescore(tmp_path / "old", tmp_path / "old", environment=Echo)
    assert rescore(tmp_path / "old", tmp_path / "new", environment=Echo).success_rate == 1


def test_verdicts_of_the_same_judge_are_not_paid_for_twice(tmp_path):
    class Judged(Echo):
        bonus: float = 0

        async def score(self, episode):
            return Reward(value=self.bonus + await self.judge.holds("It is right.", answer=episode.answer))

    with chat_server(lambda _: completion("yes")) as server:
        judge = Endpoint("judge", server.url)
        evaluate(Judged, ScriptedPolicy(["7"]), tmp_path / "old", judge=judge)
        change = {"environment": Judged, "options": {"bonus": 2}, "judge": judge}
        assert rescore(tmp_path / "old", tmp_path / "new", **change).mean_reward == 3
    assert len(server.bodies) == 1


def test_a_trainings_steps_replay_with_their_own_seeds(tiny, tmp_path):
    from outrider import train

    class Seeded(Echo):
        def score(self, episode):
            return Reward(value=self.rollout.seed % 1000 + self.rollout.sample + (self.rollout.step or 0))

    config = {"rl.group_size": 2, "budget.steps": 2, "limits.max_reply_tokens": 2, "precision": "fp32"}
    train(Seeded, tiny(), out=tmp_path / "old", config=config)
    for phase, step, count in ("rl", None, 4), ("rl", 2, 2), ("dev", None, 2):
        result = rescore(
            tmp_path / "old", tmp_path / f"{phase}{step}", environment=Seeded, phase=phase, step=step
        )
        assert (result.episodes, result.errors, result.changed, result.reward_change) == (count, 0, 0, 0)


@needs_sandbox
def test_the_command_finds_an_installed_environment_and_its_files(tmp_path):
    rows = [{"problem": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(3)]
    (file := tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    evaluate("math", ScriptedPolicy(["Answer: 2"]), tmp_path / "old", options={"data": file})
    assert "Success: 33.3%" in invoke("rescore", tmp_path / "old", "--out", tmp_path / "new")
    assert Run(tmp_path / "new").manifest["model"] == "ScriptedPolicy"
    file.unlink()
    with pytest.raises(OutriderError, match="-o data=PATH"):
        rescore(tmp_path / "old", tmp_path / "third")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, r"--env FILE\.py:Purse"),
        ({"environment": Purse, "phase": "rl"}, "choose a --phase from eval"),
        ({"environment": Purse, "phase": "evl"}, "did you mean 'eval'"),
        ({"environment": Purse, "step": 3}, "its last is 0"),
        ({"environment": Echo, "options": {"prompts": []}}, "none of the run's test tasks"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(purse, given, words, tmp_path):
    with pytest.raises(OutriderError, match=words):
        rescore(purse, tmp_path / "new", **given)
    assert not (tmp_path / "new").exists()
