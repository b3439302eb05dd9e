"""Makes a script follow the protocol. Labels only choose among the ids that the last result showed."""

from collections.abc import Sequence
from itertools import count
from typing import cast

from outrider import Message, Script, ToolCall
from outrider.corpus.questions.evidence import Evidence
from outrider.envs.search.answers import parse_answer
from outrider.envs.search.proof.protocol import NO, write_verdict
from outrider.envs.search.results import is_under, parse_lines


def with_verdicts(script: Script, evidence: Sequence[Evidence], turns: int, *, honest: bool = True) -> Script:
    """Open each reply after the first with a verdict. One that is not `honest` always says no.

    The reply after the last of `turns` has a forced start, and so no verdict.
    """
    result: str | None = None
    scope = None
    for turn in count():
        try:
            action = next(script) if result is None else script.send(result)
        except StopIteration:
            return
        if result is None or turn >= turns:
            result = yield action
        else:
            verdict = (
                write_verdict(_helpful([*parse_lines(result)], action, scope, evidence)) if honest else NO
            )
            result = yield _prefaced(verdict, action)
        scope = _scope(action)


def _helpful(
    shown: Sequence[str], action: ToolCall | str, last_scope: str | None, evidence: Sequence[Evidence]
) -> list[str]:
    """Name what the next action uses, or else what holds evidence."""
    if isinstance(action, str):
        used = [id for id in parse_answer(action).citations if id in shown]
    else:
        scope = _scope(action)
        # To search the same place again is to say that this result missed.
        used = [id for id in shown if scope not in (None, last_scope) and is_under(id, scope)][:1]
    holding = (next((id for id in [*used, *shown] if id in each.passages), None) for each in evidence)
    return list(dict.fromkeys(filter(None, holding))) or used


def _scope(action: ToolCall | str) -> str | None:
    return None if isinstance(action, str) else action.arguments.get("within") or action.arguments.get("id")


def _prefaced(verdict: str, action: ToolCall | str) -> ToolCall | str:
    if isinstance(action, str):
        return f"{verdict}\n{action}"
    # The loop also plays a whole message, which is the only way to put words before a call.
    return cast(ToolCall, Message(role="assistant", content=verdict, tool_calls=(action,)))
