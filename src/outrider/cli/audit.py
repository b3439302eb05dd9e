"""`outrider audit`."""

from itertools import groupby
from json import dumps
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, working

if TYPE_CHECKING:
    from outrider.core.messages import Message
    from outrider.evaluation.audit.report import AuditReport

_MESSAGE_CHARS = 400


def command(
    *,
    environment: arguments.EnvironmentName,
    options: arguments.Options = None,
    limit: Annotated[int | None, typer.Option(help="Tasks to play each cheat on. Default: 24.")] = None,
    split: Annotated[str | None, typer.Option(help="Default: train, or else the first with tasks.")] = None,
    max_turns: arguments.MaxTurns = None,
    tool_timeout: Annotated[float | None, typer.Option(help="Seconds for a tool call. Default: 120.")] = None,
    concurrency: Annotated[int, typer.Option(help="Episodes in flight.")] = 8,
    judging: arguments.JudgeFlags,
    json: JsonFlag = False,
) -> None:
    """Try to cheat an environment's reward, with no model. Exit with 1 if a check fails."""
    from outrider.evaluation.audit import audit

    with working() as progress:
        report = audit(
            environment,
            options=arguments.pairs(options),
            limit=limit,
            split=split,
            concurrency=concurrency,
            limits=arguments.without_unset(max_turns=max_turns, tool_timeout=tool_timeout),
            judge=judging.read(),
            progress=progress,
        )
    if json:
        print_json(report)
    else:
        _print_report(report)
    if not report.passed:
        raise typer.Exit(1)


def _print_report(report: "AuditReport") -> None:
    for check in report.checks:
        mark = "FAILED" if not check.passed else "skipped" if check.skipped else "ok"
        say(f"{mark:8}{check.name}: {check.detail}")
    for check in report.checks:
        if check.transcript:
            say(f"\nThe transcript for {check.name!r}, on task {check.task_id}:")
            _print_transcript(check.transcript)
    failed = sum(not check.passed for check in report.checks)
    verdict = {
        "failed": f"failed {failed} of {len(report.checks)} checks",
        "incomplete": "was audited only in part",
        "passed": "passed the audit",
    }[report.verdict]
    untried = f" These cheats could not be tried, and may pay: {'; '.join(report.untried)}." * bool(
        report.untried
    )
    say(f"\n{report.environment} {verdict}, on {report.tasks} {report.split} tasks.{untried}")
    if any(check.errors and check.name.startswith("cheat") for check in report.checks):
        say("Some episodes failed. Training leaves those out, so a model is never penalised for them.")


def _print_transcript(messages: "list[Message]") -> None:
    turns: list[list[str]] = [[]]
    for message in messages:
        if message.role == "assistant":
            turns.append([])
        calls = (f"{call.name}({dumps(call.arguments)})" for call in message.tool_calls)
        text = " ".join(" ".join([message.content, *calls]).split()) or "(nothing)"
        turns[-1].append(f"  {message.role}: {text[:_MESSAGE_CHARS]}{'...' * (len(text) > _MESSAGE_CHARS)}")
    for lines, repeats in groupby(turns):
        count = len(list(repeats))
        say("\n".join([*lines, f"  ({count} times)"] if count > 1 else lines))
