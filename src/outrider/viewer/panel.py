"""What an environment may add to the viewer.

Wherever a panel gives HTML, a `markupsafe.Markup` is shown as it is, and any other string is escaped.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fastapi import APIRouter

from outrider.core.errors import explain

if TYPE_CHECKING:
    from outrider.viewer.runs import ShownRun
    from outrider.viewer.state import Viewer
    from outrider.viewer.transcript import ShownRollout

ENTRY_POINTS = "outrider.panels"
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Annotation:
    """What a panel adds to one episode."""

    why: Sequence[str] | None = None
    """Sentences on why it failed, in place of those that the names in its reward would give."""
    aside: str = ""
    """HTML to stand beside the transcript."""
    caption: str = ""
    """HTML to stand under the task, on its group's page."""
    mark_up: Callable[[str], str] | None = None
    """Turns the text of a reply, or of a tool's result, into HTML."""
    notice: str = ""
    """HTML that holds for the whole run, so a page with several episodes shows it once."""
    pending: bool = False
    """There is more to come, so the page refreshes itself."""


class Tab(NamedTuple):
    """A link at the top of a run's pages, and the key that follows it."""

    name: str
    address: str
    key: str = ""


class Panel:
    """Override what you need, and register the subclass in `outrider.panels` under the environment's name."""

    folder: Path | None = None
    """It may hold `templates/`, each known as `NAME/FILE`, and `static/`, which is served at `/static/NAME/`.
    `static/panel.css` goes into every page and the report."""

    def __init__(self, viewer: "Viewer") -> None:
        self.viewer = viewer

    def claims(self, run: "ShownRun") -> bool:
        """Say whether to take on a run whose environment has no panel under its own name."""
        return False

    def annotate(self, run: "ShownRun", rollout: "ShownRollout", in_report: bool) -> Annotation:
        """A report is read away from the viewer, so nothing in it may link there or be pending."""
        return Annotation()

    def split_prompt(self, text: str) -> tuple[str, str] | None:
        """If a user's message may hold tools' results too, return the task and those results."""
        return None

    def overview(self, run: "ShownRun", in_report: bool) -> str:
        """Return HTML to stand under a run's held-out result."""
        return ""

    def tabs(self, run: "ShownRun") -> Sequence[Tab]:
        return ()

    def home(self) -> str:
        """Return HTML to stand under the list of runs."""
        return ""

    def routes(self) -> APIRouter:
        """Return the panel's own pages. `viewer.run` finds a run for one, and `viewer.page` renders it."""
        return APIRouter()

    def close(self) -> None:
        """The viewer is ending."""


def installed_panels() -> Iterator[tuple[str, type[Panel]]]:
    """One that is broken is left out, since the runs can be read without it."""
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        try:
            if not issubclass(loaded := entry.load(), Panel):
                raise TypeError("it is not a subclass of outrider.viewer.Panel")
        except Exception as error:
            logger.warning("The viewer's panel %r is left out: %s", entry.name, explain(error))
        else:
            yield entry.name, loaded
