"""Sandboxes in real episodes: whose failure each one is, and that none is left open."""

import pytest
from support.marks import needs_sandbox
from support.playing import call, play

from outrider import OutriderError, Reward, ScriptedPolicy, Task, Tool
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.sandbox import SandboxError, SandboxLimits

pytestmark = needs_sandbox
opened = []


class Workshop(SandboxedEnvironment):
    """Each prompt is a command to run. Printing 42 is right."""

    prompts: list[str] = ["echo 42"]  # noqa: RUF012
    fails_in_setup: bool = False

    def tasks(self, split):
        return [Task(id=str(number), prompt=prompt) for number, prompt in enumerate(self.prompts)]

    def list_tools(self):
        return [Tool.from_function(f) for f in (self.python, self.shell, self.view, self.create, self.edit)]

    def make_sandbox(self):
        opened.append(box := super().make_sandbox())
        return box

    def setup(self):
        if self.fails_in_setup:
            self.sandbox.shell("sleep 100 &")
            raise RuntimeError("set-up failed")

    def score(self, episode):
        return Reward(value=float(episode.answer == "42"), success=episode.answer == "42")


def run_the_prompt(messages):
    last = messages[-1]
    return last.content if last.role == "tool" else call("shell", command=last.content)


@pytest.fixture(autouse=True)
def all_are_closed_afterwards():
    opened.clear()
    yield
    for box in opened:
        with pytest.raises(SandboxError, match="closed"):
            box.shell("true")


def test_the_tools_answer_tersely():
    steps = {
        "6": call("python", code="2 * 3"),
        "ok": call("create", path="a.py", text="x = 1\n"),
        "1 x = 1": call("view", path="a.py"),
        "(no output)": call("shell", command="true"),
        "bad\n[exit 3]": call("shell", command="echo bad; (exit 3)"),
    }
    mistake = call("edit", path="a.py", old="y", new="z")
    [episode] = play(Workshop, ScriptedPolicy([*steps.values(), mistake, "42"]))
    *results, complaint = [message.content for message in episode.messages if message.role == "tool"]
    assert results == list(steps)
    assert complaint.endswith("that text is not in a.py")
    assert (episode.reward.value, len(opened)) == (1, 1)


def test_an_episode_that_calls_no_tool_opens_no_sandbox():
    [episode] = play(Workshop, ScriptedPolicy(["42"]))
    assert (episode.reward.value, opened) == (1, [])


def test_a_runaway_is_the_models_own_failure_and_its_siblings_finish():
    runaways = {
        "sleep 100": "[timed out after 3 s]",
        "for n in {1..300}; do sleep 100 & done 2>&1 | cat": "[timed out after 3 s]",
        "python -S -c 'bytearray(200 << 20)'": "[exit 1]",
        "head -c 200M /dev/zero": "[exit 130]",
        "head -c 20M /dev/zero > full": "No space left on device\n[exit 1]",
        "kill -9 $$": "[exit 137]",
    }
    limits = {"seconds": 3, "memory_mb": 64, "processes": 32, "disk_mb": 2}
    options = {
        "prompts": [*runaways, "echo 42"],
        **{f"sandbox_{name}": value for name, value in limits.items()},
    }
    episodes = sorted(play(Workshop, ScriptedPolicy(run_the_prompt), options), key=lambda e: e.task_id)
    assert [episode.reward.value for episode in episodes] == [0] * len(runaways) + [1]
    for episode, ending in zip(episodes, runaways.values(), strict=False):
        assert episode.answer.endswith((ending, "[timed out after 3 s]"))


def test_a_failed_setup_leaves_no_sandbox():
    [episode] = play(Workshop, ScriptedPolicy(["42"]), {"fails_in_setup": True})
    assert "set-up failed" in episode.error
    assert (episode.reward, len(opened)) == (None, 1)


def test_an_episode_that_is_cancelled_in_an_action_leaves_no_sandbox():
    class Patient(Workshop):
        limits = SandboxLimits(seconds=100)

    [episode] = play(Patient, ScriptedPolicy(run_the_prompt), {"prompts": ["sleep 100"]}, tool_timeout=5)
    assert "did not return" in episode.error
    assert len(opened) == 1


def test_with_no_runtime_the_environment_refuses_to_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OutriderError, match="install bubblewrap"):
        play(Workshop, ScriptedPolicy(run_the_prompt))


def test_endless_loops_are_scored_even_under_short_timeouts():
    looping = ScriptedPolicy(lambda messages: call("shell", command="sleep 1000"))
    [episode] = play(Workshop, looping, tool_timeout=4, episode_timeout=6)
    assert (episode.stop, episode.reward.value) == ("finished", 0)
    assert episode.messages[-1].content == "[timed out after 1 s]"
