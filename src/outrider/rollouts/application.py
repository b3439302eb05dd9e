"""What a product that is built on an environment adds to `ask`, `serve`, `eval`, `compare` and `export`.

A package names its `Application` in the entry points `outrider.applications`, under its environment's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar

from outrider.core.errors import OutriderError
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.answering import Answerer, EnvironmentAnswerer
from outrider.rollouts.loading import EnvironmentSource
from outrider.runs.store import RUN, Run

_ENTRY_POINTS = "outrider.applications"


class NoModel(Demonstrator):
    """A system with no language model: the environment's demonstration says what it answers."""

    def __init__(self, name: str, concurrency: int | None = None) -> None:
        super().__init__()
        self._name, self.concurrency = name, concurrency

    @property
    def name(self) -> str:
        return self._name


@dataclass(frozen=True)
class Baseline:
    """Another way to do an environment's tasks. With no `policy`, the user's model plays it."""

    environment: EnvironmentSource
    options: Mapping[str, Any] = field(default_factory=dict)
    policy: NoModel | None = None
    has_turns: bool = False
    """Whether a turn limit means anything to it."""


@dataclass(frozen=True)
class ExportExtras:
    """What an export holds beside the model."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """The values of the environment's `added_options` that the model was trained with."""
    folders: Mapping[str, Path] = field(default_factory=dict)
    """Each is copied in under its name, and is then the value of the option of that name."""
    fingerprints: Mapping[str, str | None] = field(default_factory=dict)
    """Those of the folders, so that an export is never overwritten by another."""
    result: str = ""
    """The model card's held-out result, in place of the training's check on dev."""
    usage: str = ""
    """More for the model card's part on using the model."""


class Application:
    """This one adds nothing, and serves every environment that has no application of its own."""

    baselines: ClassVar[Mapping[str, Baseline]] = {}
    """What `eval --as NAME` offers."""
    zero_turns: ClassVar[Baseline | None] = None
    """What 0 stands for in a list of turn limits."""

    def given_answers(self, file: Path) -> Baseline | None:
        """Return what replays another system's answers, for `eval --answers FILE`."""
        return None

    def in_place_of(self, model: Path) -> Baseline | None:
        """Return what plays for a trained folder that keeps something other than its language model."""
        return None

    def evaluation_of(self, run: Run) -> Path | None:
        """Return the evaluation that stands for a training in `compare`."""
        return None

    def export_extras(self, run: Run) -> ExportExtras:
        return ExportExtras()

    def answers_from(self, folder: Path) -> bool:
        """Say whether a folder that is no run is one that `answerer` takes."""
        return False

    def answerer(
        self,
        folder: Path,
        index: Path | None,
        options: Mapping[str, Any] | None,
        environment: EnvironmentSource | None,
    ) -> Answerer:
        """Open what answers users, for `ask` and `serve`."""
        if index:
            raise OutriderError(f"{folder} searches no index: leave out --index")
        return EnvironmentAnswerer(Run(folder), environment, options)


def find_application(environment: EnvironmentSource) -> Application:
    installed = entry_points(group=_ENTRY_POINTS)
    if not isinstance(environment, str) or environment not in installed.names:
        return Application()
    application: Application = installed[environment].load()()
    return application


def application_of(run: Run) -> Application:
    return find_application(run.manifest["identity"]["environment"])


def can_answer(folder: Path) -> bool:
    """Say whether a folder is a run, or something else that an application answers from, such as an index."""
    return RUN.holds(folder) or _application_for(folder) is not None


def open_answerer(
    folder: Path,
    index: Path | None = None,
    options: Mapping[str, Any] | None = None,
    environment: EnvironmentSource | None = None,
) -> Answerer:
    """Open a trained run, or a folder that an application answers from. The rest replace the run's own."""
    if RUN.holds(folder) or not (application := _application_for(folder)):
        if (run := Run(folder)).manifest["kind"] == "eval":
            raise OutriderError(
                f"{folder} is an evaluation: give a run of `outrider learn` or `outrider train`"
            )
        application = application_of(run)
    return application.answerer(folder, index, options, environment)


def _application_for(folder: Path) -> Application | None:
    names = sorted(entry_points(group=_ENTRY_POINTS).names) if folder.is_dir() else []
    return next((each for each in map(find_application, names) if each.answers_from(folder)), None)
