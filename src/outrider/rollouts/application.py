"""What a product that is built on an environment adds to `eval`, `compare`, `export` and `serve`.

A package names its `Application` in the entry points `outrider.applications`, under its environment's name.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from outrider.core.errors import OutriderError
from outrider.inference.policy import PolicySource
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.loading import EnvironmentSource
from outrider.runs.store import Run

if TYPE_CHECKING:
    from fastapi import APIRouter

Routes = Callable[[PolicySource], "APIRouter"]
"""Makes HTTP routes, which answer with the service's model."""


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

    def routes(self, run: Run, index: Path | None) -> AbstractContextManager[Routes]:
        """Open what `serve RUN` adds to the service. `index` is that of `--index`."""
        raise OutriderError(f"{run.folder} has no routes of its own to serve: give it as --model")


def find_application(environment: EnvironmentSource) -> Application:
    installed = entry_points(group="outrider.applications")
    if not isinstance(environment, str) or environment not in installed.names:
        return Application()
    application: Application = installed[environment].load()()
    return application


def application_of(run: Run) -> Application:
    return find_application(run.manifest["identity"]["environment"])
