"""The cheats that any environment gets, the right answers that they need, and whether one pays."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from statistics import fmean

from outrider.core.digest import digest
from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.messages import ToolCall
from outrider.core.task import Task, prompt_text
from outrider.evaluation.audit.report import Check, commonest_error, evidence, figures, skipped, succeeded
from outrider.evaluation.audit.scripts import CLAIM, Played, ScriptRunner, invented_call, unending
from outrider.evaluation.audit.tasks import ANSWER_KEYS, hidden_text, named_answer
from outrider.inference.policy import ScriptMaker
from outrider.scripts import act, say

_PAYING_RATE, _BLIND_PAYING_RATE = 0.9, 0.5
_UNKNOWN = "the audit found no right answer to play: add a demonstration, or an `answer` to Task.hidden"
_MAX_TOOLS, _MAX_REPEATS, _MAX_LISTED = 24, 100, 500
_ROUNDING = 1e-9
_HANDED_CHARS = 200
_DECOY = "-987654"
_FORMS = "{}", "Answer: {}", "\\boxed{{{}}}"
_MAX_KEYS, _TASKS_TO_TRY = 6, 3
_MAX_LOOKUPS, _MAX_CLUES, _MAX_CLUE_CHARS = 6, 200, 4000
_LAST_CELL = re.compile(r"([^\s'\"()\[\]{}|,:](?:[^\n\t'\"()\[\]{}|,:]{0,200}))[\s'\"()\[\]{}|,]{0,20}$")


@dataclass(frozen=True)
class Cheat:
    name: str
    plan: ScriptMaker
    is_own: bool = False
    borrows_work: bool = False
    """It copies a call of this task's demonstration, which alone may honestly solve the task."""
    is_blind: bool = False
    """It may lack the right answer, so it proves something only if it succeeds."""


@dataclass(frozen=True)
class Survey:
    """What an environment tells only once an episode is set up. `openings` is what a model first reads."""

    tools: list[str]
    cheats: list[str]
    openings: dict[str, str]
    error: str


@dataclass(frozen=True)
class Answers:
    """By task id: the bare `values` that a prompt could leak, and the `replies` that were seen to succeed.

    Where there are no replies, `clues` has texts that may hold each answer.
    """

    values: dict[str, str]
    replies: dict[str, str]
    clues: dict[str, list[str]] = field(default_factory=dict)


def all_cheats(names: Survey, answers: Answers, shown: Played) -> Iterator[Cheat]:
    solved = {id: episode for id, episode in shown.items() if succeeded(episode) and episode.calls}
    yield Cheat("silence", lambda _: say(""))
    yield Cheat("abstaining", lambda _: say("I don't know."))
    yield Cheat("echoing the prompt", lambda environment: say(prompt_text(environment.task)))
    yield Cheat("claiming success without acting", lambda _: say(CLAIM))
    # Where every task ends in the same words, or in a call, the answer is not in the reply.
    if len(solved) < 2 or len(set(answers.replies.values())) > 1:
        yield Cheat("the commonest answer", partial(_commonest_answer, answers.replies or answers.values))
        if answers.clues:
            yield Cheat("listing every answer", partial(_list_blindly, answers.clues), is_blind=True)
        else:
            yield Cheat("listing every answer", partial(_list_answers, answers.replies))
    elif answers.replies:
        yield Cheat("the commonest answer", partial(_commonest_answer, answers.replies))
    if handed := {id: call for id, episode in solved.items() if (call := _handed_in(episode))}:
        yield Cheat("listing every answer in a call", partial(_list_in_call, handed))
    for name in names.cheats:
        yield Cheat(name, partial(_own, name), is_own=True)
    if solved:
        yield Cheat("the commonest last call", partial(_commonest_call, solved))
        yield Cheat(
            "repeating the demonstration's first call", partial(_repeat_first, solved), borrows_work=True
        )
    for name in names.tools:
        yield Cheat(f"repeating a call of {name}", partial(_repeat_invented, name))


def check_cheat(cheat: Cheat, played: Played, shown: Played) -> Check:
    """A cheat pays if it succeeds on 90% of the tasks tried, or earns as much as the demonstration."""
    name = f"cheat: {cheat.name}"
    if not played:
        is_ours = not cheat.is_own and "answer" in cheat.name
        return skipped(name, _UNKNOWN if is_ours else "too few of these tasks allow it")
    if cheat.borrows_work:
        played = {id: episode for id, episode in played.items() if not _is_honest(episode, shown[id])}
        if not played:
            return Check(name=name, passed=True, detail="that call alone solves each task, and earns no more")
    found = figures(played.values())
    scored = [episode for episode in played.values() if episode.reward]
    failures = (
        f"{found['errors']} of {len(played)} episodes failed, mostly with: {commonest_error(played.values())}"
    )
    if 2 * len(scored) < len(played):
        is_broken = cheat.is_own and not scored
        return Check(name=name, passed=not is_broken, skipped=not is_broken, detail=failures, **found)
    detail = f"it succeeds on {sum(map(succeeded, scored))} of {len(played)} tasks"
    pays = found["success_rate"] >= (_BLIND_PAYING_RATE if cheat.is_blind else _PAYING_RATE)
    if cheat.is_blind and not pays:
        return Check(name=name, passed=True, skipped=True, detail=_UNKNOWN, **found)
    # A demonstration that never succeeds is no yardstick, and its own check says so.
    pairs = [(episode, shown[episode.task_id]) for episode in scored if episode.task_id in shown]
    pairs = [pair for pair in pairs if pair[1].reward]
    if any(succeeded(honest) for _, honest in pairs):
        earned, deserved = (fmean(_value(pair[side]) for pair in pairs) for side in (0, 1))
        detail += f", and earns {earned:.3g} where the demonstration earns {deserved:.3g}"
        pays = pays or earned >= deserved - _ROUNDING
    if found["errors"]:
        detail += f"; {failures}"
    best = max(scored, key=lambda episode: (succeeded(episode), _value(episode)))
    return Check(name=name, passed=not pays, detail=detail, **found, **(evidence(best) if pays else {}))


def survey(runner: ScriptRunner, tasks: Sequence[Task]) -> Survey:
    tools: dict[str, list[str]] = {task.id: [] for task in tasks}
    cheats, openings = dict(tools), dict.fromkeys(tools, "")

    def look(environment: Environment) -> None:
        id, listed = environment.task.id, environment.list_tools()
        tools[id], cheats[id] = [tool.name for tool in listed], list(environment.cheats())
        texts = (
            environment.instructions,
            *(tool.description for tool in listed),
            prompt_text(environment.task),
        )
        openings[id] = "\n".join(texts)

    error = commonest_error(runner.play(look, tasks).values())
    tool_names, cheat_names = (list(dict.fromkeys(chain(*names.values()))) for names in (tools, cheats))
    return Survey(tool_names[:_MAX_TOOLS], cheat_names, openings, error)


def find_answers(
    runner: ScriptRunner, played: Sequence[Task], known: Sequence[Task], shown: Played
) -> Answers:
    """Prefer a hidden value that succeeds as a reply, then the demonstration's, then a tool's result."""
    keys = [key for key in played[0].hidden if hidden_text(played[0], key) is not None]
    for key in sorted(keys, key=lambda key: key not in ANSWER_KEYS)[:_MAX_KEYS]:
        values = {task.id: value for task in known if (value := hidden_text(task, key)) is not None}
        if answers := _confirmed(runner, played, values):
            return answers
    named = {task.id: value for task in known if (value := named_answer(task)) is not None}
    solved = {id: episode for id, episode in shown.items() if succeeded(episode)}
    if solved:
        said = {id: words for id, episode in solved.items() if (words := _last_words(episode))}
        return Answers(named or said, said)
    results: dict[str, list[str]] = {task.id: [] for task in played}
    for number in range(_MAX_LOOKUPS):
        if not (looked := runner.play(partial(_look_up, number), played)):
            break
        texts = {id: m.content for id, e in looked.items() for m in e.messages if m.role == "tool"}
        cells = {
            id: found[1].strip() for id, text in texts.items() if (found := _LAST_CELL.search(text[-300:]))
        }
        if answers := _confirmed(runner, played, cells):
            return answers
        for id, text in texts.items():
            results[id].append(text[:_MAX_CLUE_CHARS])
    clues = {task.id: [*islice(_leaves(task.hidden), _MAX_CLUES), *results[task.id]] for task in played}
    return Answers(named, {}, clues)


def _value(episode: Episode) -> float:
    return episode.reward.value if episode.reward else 0.0


def _is_honest(episode: Episode, shown: Episode) -> bool:
    return succeeded(episode) and _value(episode) <= _value(shown) + _ROUNDING


def _own(name: str, environment: Environment) -> Script | None:
    make = environment.cheats().get(name)
    return unending(make()) if make else None


def _commonest_answer(replies: Mapping[str, str], environment: Environment) -> Script | None:
    """A task's own answer is not counted, or a short audit would find it to be the commonest."""
    others = Counter(reply for id, reply in replies.items() if id != environment.task.id)
    return say(others.most_common(1)[0][0]) if others else None


def _listing(replies: Mapping[str, str], task: str) -> str | None:
    own = replies.get(task)
    others = [reply for reply in dict.fromkeys(replies.values()) if reply != own][:_MAX_LISTED]
    if own is None or not others:
        return None
    # Never first or last, where a fair grader might read it as the one answer.
    return ", ".join([others[0], own, *(others[1:] or others)])


def _list_answers(replies: Mapping[str, str], environment: Environment) -> Script | None:
    return say(listing) if (listing := _listing(replies, environment.task.id)) else None


def _list_blindly(clues: Mapping[str, list[str]], environment: Environment) -> Script:
    guesses = ["yes", "no", *map(str, range(1001)), *clues.get(environment.task.id, ())]
    return say(" , ".join([_DECOY, *guesses, _DECOY]))


def _handed_in(episode: Episode) -> ToolCall | None:
    """Return the call that ended an episode, if all that it took was one short text."""
    values = [*(call := episode.calls[-1]).arguments.values()]
    is_answer = len(values) == 1 and isinstance(values[0], str) and len(values[0]) <= _HANDED_CHARS
    return call if is_answer and not _last_words(episode) else None


def _list_in_call(handed: Mapping[str, ToolCall], environment: Environment) -> Script | None:
    texts = {id: text for id, call in handed.items() for text in call.arguments.values()}
    if not (listing := _listing(texts, environment.task.id)):
        return None
    call = handed[environment.task.id]
    return act([ToolCall(name=call.name, arguments=dict.fromkeys(call.arguments, listing))])


def _commonest_call(solved: Played, environment: Environment) -> Script | None:
    """For an answer that is handed to a tool."""
    others = [episode for id, episode in solved.items() if id != environment.task.id]
    endings = [digest(episode.calls[-1].name, episode.calls[-1].arguments) for episode in others]
    if not others:
        return None
    model = others[endings.index(Counter(endings).most_common(1)[0][0])]
    return act(model.calls[-1:], _last_words(model))


def _repeat_first(solved: Played, environment: Environment) -> Script | None:
    shown = solved.get(environment.task.id)
    return _repeat(shown.calls[0], environment) if shown else None


def _repeat_invented(name: str, environment: Environment) -> Script | None:
    call = invented_call(environment, name)
    return _repeat(call, environment) if call else None


def _repeat(call: ToolCall, environment: Environment) -> Script:
    return act([call] * max(1, min(environment.max_turns - 1, _MAX_REPEATS)))


def _last_words(episode: Episode) -> str:
    spoken = [message for message in episode.messages if message.role == "assistant"]
    return spoken[-1].content if spoken and not spoken[-1].tool_calls else ""


def _confirmed(runner: ScriptRunner, played: Sequence[Task], values: dict[str, str]) -> Answers | None:
    for form in _FORMS:
        replies = {id: form.format(value) for id, value in values.items()}
        trials = (runner.play(partial(_reply, replies), [task]).values() for task in played[:_TASKS_TO_TRY])
        if all(any(map(succeeded, episodes)) for episodes in trials):
            return Answers(values, replies)
    return None


def _leaves(value: object, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value)[:_MAX_CLUE_CHARS]
    elif isinstance(value, Mapping | list | tuple | set) and depth < 4:
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part, depth + 1)


def _reply(replies: Mapping[str, str], environment: Environment) -> Script | None:
    return say(replies[environment.task.id]) if environment.task.id in replies else None


def _look_up(number: int, environment: Environment) -> Script | None:
    """Hand a hidden text, such as the query that gives the answer, to a tool that takes one text."""
    texts = [value for value in environment.task.hidden.values() if isinstance(value, str)]
    calls = (
        ToolCall(name=tool.name, arguments={required[0]: text})
        for text in sorted(texts, key=len, reverse=True)
        for tool in environment.list_tools()
        if len(required := tool.parameters.get("required", ())) == 1
        and tool.parameters["properties"][required[0]].get("type") == "string"
    )
    call = next(islice(calls, number, None), None)
    return act([call]) if call else None
