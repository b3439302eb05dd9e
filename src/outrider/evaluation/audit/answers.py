"""Finding out what the right answers are, since an environment does not declare where it keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.evaluation.audit.report import succeeded
from outrider.evaluation.audit.scripts import say
from outrider.evaluation.audit.stage import Played, Stage

_LIKELY_KEYS = "answer", "expected", "gold", "label", "reference", "secret", "solution"
_FORMS = "{}", "Answer: {}", "\\boxed{{{}}}"
_MAX_KEYS, _MAX_CHARS, _TASKS_TO_CONFIRM = 6, 200, 3


@dataclass(frozen=True)
class Answers:
    """By task id: the bare `values` that a prompt could leak, and the `replies` that give them."""

    values: dict[str, str]
    replies: dict[str, str]


def find_answers(stage: Stage, played: Sequence[Task], known: Sequence[Task], shown: Played) -> Answers:
    """Prefer a hidden value that succeeds as a reply. Else take the demonstration's, or go by its name."""
    keys = [key for key in played[0].hidden if _value(played[0], key) is not None]
    for key in sorted(keys, key=lambda key: key not in _LIKELY_KEYS)[:_MAX_KEYS]:
        for form in _FORMS:
            plan = partial(_reply_with, key, form)
            trials = (stage.play(plan, [task]).values() for task in played[:_TASKS_TO_CONFIRM])
            if all(any(map(succeeded, episodes)) for episodes in trials):
                values = {task.id: value for task in known if (value := _value(task, key)) is not None}
                return Answers(values, {id: form.format(value) for id, value in values.items()})
    named = {task.id: value for task in known if (value := named_answer(task)) is not None}
    said = {
        id: words for id, episode in shown.items() if succeeded(episode) and (words := last_words(episode))
    }
    return Answers(named or said, said or named)


def named_answer(task: Task) -> str | None:
    return next((value for key in _LIKELY_KEYS if (value := _value(task, key)) is not None), None)


def last_words(episode: Episode) -> str:
    spoken = [message for message in episode.messages if message.role == "assistant"]
    return spoken[-1].content if spoken and not spoken[-1].tool_calls else ""


def _value(task: Task, key: str) -> str | None:
    value = task.hidden.get(key)
    return str(value) if isinstance(value, str | int | float) and 0 < len(str(value)) <= _MAX_CHARS else None


def _reply_with(key: str, form: str, environment: Environment) -> Script | None:
    value = _value(environment.task, key)
    return None if value is None else say(form.format(value))
