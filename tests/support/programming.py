"""Playing one task of `code` or `repair` with a script."""

import json
from functools import cache

from outrider import ToolCall
from outrider.core.digest import digest
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


@cache
def _opened(environment, options):
    """Tests share one, so that `repair` runs a task's true fix once."""

    class Scripted(environment):
        def demonstrate(self):
            script = self.task.hidden["script"]
            if isinstance(script, list):
                return (action for action in [*script, "Done."])
            return self.cheats()[script]() if script else super().demonstrate()

    return OpenEnvironment(Scripted, dict(options))


def play_script(environment, script=None, index=0, tool_timeout=120, **options):
    """`script` is a list of actions, the name of a cheat, or None for the demonstration."""
    opened = _opened(environment, tuple(options.items()))
    task = opened.tasks("test", index + 1)[index]
    task = task.model_copy(update={"hidden": task.hidden | {"script": script}})
    limits = Limits(tool_timeout=tool_timeout)
    [episode] = Runner(opened, Demonstrator(), limits, 0.0).play(plan_rollouts([task], 1, seed=0))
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
    """The same rows get the same file, whichever test asks."""
    text = "".join(f"{json.dumps(row)}\n" for row in rows)
    path = folder.parent / f"{digest(text)}-tasks.jsonl"
    path.write_text(text)
    return path
