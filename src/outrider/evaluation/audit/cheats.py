"""The cheats that any environment gets, the environment's own, and whether one pays."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean

from outrider.core.digest import digest
from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.messages import ToolCall
from outrider.core.task import Task
from outrider.evaluation.audit.answers import Answers, last_words
from outrider.evaluation.audit.report import Check, commonest_error, evidence, figures, skipped, succeeded
from outrider.evaluation.audit.scripts import CLAIM, act, invented_call, say, unending
from outrider.evaluation.audit.stage import Played, Stage
from outrider.inference.policy import ScriptMaker

PAYING_RATE, BLIND_PAYING_RATE = 0.9, 0.5
_UNKNOWN = "the audit found no right answer to play: add a demonstration, or an `answer` to Task.hidden"
MAX_TOOLS, MAX_REPEATS, MAX_LISTED = 24, 100, 500
_ROUNDING = 1e-9
_HANDED_CHARS = 200
_DECOY = "-987654"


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


def survey(stage: Stage, tasks: Sequence[Task]) -> Survey:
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

    error = commonest_error(stage.play(look, tasks).values())
    tool_names, cheat_names = (list(dict.fromkeys(chain(*names.values()))) for names in (tools, cheats))
    return Survey(tool_names[:MAX_TOOLS], cheat_names, openings, error)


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
    pays = found["success_rate"] >= (BLIND_PAYING_RATE if cheat.is_blind else PAYING_RATE)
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


def prompt_text(task: Task) -> str:
    return task.prompt if isinstance(task.prompt, str) else "\n".join(m.content for m in task.prompt)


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
    others = [reply for reply in dict.fromkeys(replies.values()) if reply != own][:MAX_LISTED]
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
    return call if is_answer and not last_words(episode) else None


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
    return act(model.calls[-1:], last_words(model))


def _repeat_first(solved: Played, environment: Environment) -> Script | None:
    shown = solved.get(environment.task.id)
    return _repeat(shown.calls[0], environment) if shown else None


def _repeat_invented(name: str, environment: Environment) -> Script | None:
    call = invented_call(environment, name)
    return _repeat(call, environment) if call else None


def _repeat(call: ToolCall, environment: Environment) -> Script:
    return act([call] * max(1, min(environment.max_turns - 1, MAX_REPEATS)))
