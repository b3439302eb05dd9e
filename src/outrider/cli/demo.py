"""`outrider demo`."""

import sys
from pathlib import Path

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, show, working
from outrider.cli.results import report_failure, reporting, warn_of_diagnoses
from outrider.cli.view import leave_report
from outrider.models import DEFAULT_MODEL


def command(
    out: arguments.Out = Path("runs/demo"),
    model: arguments.Model = DEFAULT_MODEL,
    overrides: arguments.Overrides = None,
    json: JsonFlag = False,
) -> None:
    """Tune a pipeline and train an agent on fictional contracts, and show them at work."""
    with working() as progress:
        from outrider.search.demo import demo

        report, answers = demo(out, model, arguments.pairs(overrides, "--set"), progress)
        warn_of_diagnoses(out)
    page = leave_report(out)
    with reporting(report_failure(report), json):
        if json:
            print_json({**dict(report), "answers": answers})
            return
        show(report)
        for answer in answers:
            say(f"\n{answer.question}")
            show(answer)
        say(f"\nThe report: {page}" if page else "")
        say(f'Ask your own: {sys.argv[0]} ask {out} "your question"')
        say(f"Read its episodes: {sys.argv[0]} view {out}")
