"""`outrider compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, print_table, say, working
from outrider.cli.results import number, percent, reporting

if TYPE_CHECKING:
    from outrider.evaluation.compare import Comparison
    from outrider.evaluation.support import Shift, SupportMetrics


def command(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="The baseline's run.")],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="A run on the same tasks.")],
    k: Annotated[
        int | None,
        typer.Option(
            "-k",
            min=1,
            metavar="N",
            help="Samples of each task in the support metrics. Default: the most that 90% of tasks have.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Give the second run's success rate less the first's, paired by task, and the problems kept and lost."""
    from outrider.evaluation.compare import compare, describe_gaps

    with working():
        result = compare(first, second, k=k)
    gaps = describe_gaps(result)
    with reporting(gaps and f"{gaps}. Repeat that run's command to play them.", json):
        if json:
            print_json(result)
        else:
            _print_comparison(first, second, result)


def _print_comparison(first: Path, second: Path, result: "Comparison") -> None:
    low, high = (100 * end for end in result.interval)
    say(f"{first}: {percent(result.first)}\n{second}: {percent(result.second)}")
    say(f"Difference: {100 * result.difference:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})")
    say(f"Of {result.tasks} tasks, the second is better on {result.gained} and worse on {result.lost}.")
    if result.other_differences:
        say(f"The runs differ in: {'; '.join(result.other_differences)}.")
    if result.support:
        _print_support(result.support)


def _print_support(support: "SupportMetrics") -> None:
    rows: list[tuple[str, Shift]] = [("First to second", support)]
    if floor := support.noise_floor:
        rows += [
            ("First to second, by halves", floor.between),
            ("Noise: first to itself", floor.first),
            ("Noise: second to itself", floor.second),
        ]
    say()
    print_table(
        (
            "Solved in k samples",
            "k",
            "Epsilon",
            "Kept",
            "Gained",
            "Lost",
            "Neither",
            "SRR",
            "NDR",
            "SDS",
            "NSCR",
        ),
        ((name, *_figures(shift)) for name, shift in rows),
    )
    say("SRR is retention, NDR discovery, SDS their harmonic mean and NSCR the net change.")
    if floor:
        say("Read the row by halves against the noise, which has the same k.")
    else:
        say("One sample gives no noise floor: evaluate both with --samples 2 or more.")
    if support.left_out:
        say(
            f"{support.left_out} tasks have fewer than {support.k} scored samples, and are left out of these."
        )
    for name, entropy in ("Answer", support.answer_entropy), ("Estimated token", support.token_entropy):
        if (entropy.first, entropy.second) != (None, None):
            say(f"{name} entropy in nats: {number(entropy.first, 3)}, then {number(entropy.second, 3)}")


def _figures(shift: "Shift") -> list[object]:
    counts = shift.kept, shift.gained, shift.lost, shift.unsolved
    rates = shift.retention_rate, shift.discovery_rate, shift.dynamic_score, shift.net_change_rate
    return [shift.k, f"{shift.epsilon:.3g}", *counts, *(number(rate, 3) for rate in rates)]
