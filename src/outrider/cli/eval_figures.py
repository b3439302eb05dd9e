"""What `outrider eval` prints."""

from typing import TYPE_CHECKING

from outrider.cli.console import print_table, say
from outrider.cli.figures import number, percent, percent_range, points, print_pass_rates

if TYPE_CHECKING:
    from outrider.evaluation.summary import Summary
    from outrider.evaluation.turn_study import TurnStudy


def print_summary(summary: "Summary") -> None:
    if not (scored := summary.episodes - summary.errors):
        return
    label = f"Success of the {scored} scored" if summary.errors else "Success"
    say(f"{label}: {percent(summary.success_rate)} (95% interval {percent_range(summary.interval)})")
    say(f"Episodes: {scored} scored, on {summary.tasks} tasks. Mean reward: {number(summary.mean_reward, 3)}")
    if summary.errors:
        overall = percent(summary.overall_success_rate)
        say(f"Errors: {summary.errors}. With those as misses, success is {overall}")
    for note in summary.notes:
        say(note)
    print_pass_rates(summary)
    say(
        f"Each episode: {number(summary.mean_turns)} turns, {number(summary.mean_tool_calls)} tool calls "
        f"({number(summary.mean_bad_calls)} bad), {number(summary.mean_prompt_tokens, 0)} prompt and "
        f"{number(summary.mean_completion_tokens, 0)} completion tokens, {number(summary.mean_seconds)} s"
    )
    for title, slices in ("Topic", summary.by_topic), ("Stop reason", summary.by_stop):
        if slices:
            say()
            print_table(
                (title, "Episodes", "Success", "95% interval"),
                (
                    (name, s.episodes, percent(s.success_rate), percent_range(s.interval))
                    for name, s in slices.items()
                ),
            )
    for title, means in ("Reward part", summary.parts), ("Metric", summary.metrics):
        if means:
            say()
            print_table((title, "Mean"), ((name, number(mean, 3)) for name, mean in means.items()))


def print_study(study: "TurnStudy") -> None:
    print_table(
        ("Turn limit", "Success", "95% interval", "Gain on the row above", "Turns used", "Errors"),
        (
            (
                point.max_turns or "0 (naive RAG)",
                percent(point.success_rate),
                percent_range(point.interval),
                points(point.gain),
                number(point.mean_turns),
                point.errors,
            )
            for point in study.points
        ),
    )
    say(f"\nEach row is a run that `outrider compare` takes, such as {study.points[-1].run}.")
    for note in dict.fromkeys(note for point in study.points for note in point.notes):
        say(note)
