"""A run as one HTML file, which has no script and loads nothing."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from markupsafe import Markup

from outrider.core.errors import OutriderError
from outrider.storage import write_atomically
from outrider.viewer.background import Background
from outrider.viewer.episode_index import Filter
from outrider.viewer.overview import Overview, overview
from outrider.viewer.panel import Panel
from outrider.viewer.privacy import without_addresses, without_secrets
from outrider.viewer.runs import HeldOut, ShownRun
from outrider.viewer.state import Viewer
from outrider.viewer.transcript import ShownEpisode, rollouts, show_episode

REPORT_PAGE = "report.html"
_TITLE_END = " · outrider report</title>"
_EXAMPLES = {"success": 4, "failure": 4, "error": 2}


def write_report(
    run: Path, out: Path | None = None, paths: Mapping[str, Sequence[Path]] | None = None
) -> Path:
    """Write a run's report, by default into the run, and return its path."""
    out = out or run / REPORT_PAGE
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise OutriderError(f"{out} is no name for a report: give a file that ends in .html")
    if out.exists() and not _is_report(out):
        raise OutriderError(f"{out} exists and is not an outrider report: choose another name, or remove it")
    with Viewer([run], paths) as viewer:
        shown = next(iter(viewer.runs.values()))
        if shown.folder != run.resolve():
            raise OutriderError(f"a report is of one run: name one, such as {shown.folder}")
        write_atomically(out, report(viewer, shown))
    return out


def report(viewer: Viewer, run: ShownRun) -> str:
    # A file that is sent on can't fill in its counts later.
    for part in run, *run.evaluations.values():
        while viewer.read_more(part):
            pass
    style = "".join(path.read_text(encoding="utf-8") for path in viewer.stylesheets.values())
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    held_out = run.held_out
    return viewer.render(
        "report.html",
        run=run,
        overview=_to_send(overview(run, Background(patience=None))),
        added=viewer.panel_of(run).overview(run, in_report=True),
        examples=list(_examples(held_out, viewer.panel_of(held_out.run))) if held_out else [],
        style=Markup(style),
        policy=f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; base-uri 'none'",
    )


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _TITLE_END.encode() in file.read(8192)


def _to_send(figures: Overview) -> Overview:
    diagnoses = [
        each.model_copy(update={"evidence": without_addresses(each.evidence)})
        for each in figures.diagnoses.value or ()
    ]
    return replace(
        figures,
        diagnoses=replace(
            figures.diagnoses,
            value=figures.diagnoses.value and diagnoses,
            problem=without_addresses(figures.diagnoses.problem),
        ),
        error_causes=[(without_addresses(cause), count) for cause, count in figures.error_causes],
        settings=without_secrets(figures.settings),
    )


def _examples(held_out: HeldOut, panel: Panel) -> Iterator[ShownEpisode]:
    """Draw them at random within each outcome, so that they flatter nobody."""
    run = held_out.run
    for outcome, count in _EXAMPLES.items():
        wanted = Filter.model_validate({"phase": held_out.phase, "step": held_out.step, "outcome": outcome})
        ids = run.episodes.find(wanted)
        drawn = run.episodes.entries(Random(0).sample(ids, min(count, len(ids))))
        for rollout in rollouts(run, drawn):
            error = rollout.episode.error and without_addresses(rollout.episode.error)
            episode = rollout.episode.model_copy(update={"error": error})
            yield show_episode(panel, run, replace(rollout, episode=episode), in_report=True)
