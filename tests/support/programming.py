"""Playing one task of `code` or `repair` with a script."""

import json
import shutil

import pytest

from outrider import ToolCall
from outrider.policies.scripted import Demonstrator
from outrider.rollouts.batch import Player, plan_jobs
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bwrap is not on PATH")


def play_script(environment, script=None, index=0, **options):
    """`script` is a list of actions, the name of a cheat, or None for the demonstration."""

    class Scripted(environment):
        def demonstrate(self):
            if isinstance(script, list):
                return (action for action in [*script, "Done."])
            return self.cheats()[script]() if script else super().demonstrate()

    with OpenEnvironment(Scripted, options) as opened:
        task = opened.tasks("test", index + 1)[index]
        [episode] = Player(opened, Demonstrator(), Limits(), 0.0).play(plan_jobs([task], 1, seed=0))
    return episode


def reward(episode):
    assert episode.error is None, episode.error
    return episode.reward.value


def results(episode):
    return [message.content for message in episode.messages if message.role == "tool"]


def create(path, text):
    return ToolCall(name="create", arguments={"path": path, "text": text})


def shell(command):
    return ToolCall(name="shell", arguments={"command": command})


def write_rows(folder, *rows):
    path = folder / "tasks.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path
