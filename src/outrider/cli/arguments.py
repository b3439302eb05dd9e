"""The arguments that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.core.errors import OutriderError

if TYPE_CHECKING:
    from outrider.training.config import TrainConfig

EnvironmentName = Annotated[str, typer.Argument(metavar="ENV", help="An installed name, or file.py:Class.")]
Model = Annotated[str, typer.Option("--model", help="A hub name, a model folder or a trained run.")]
Out = Annotated[Path, typer.Option("--out", help="The run's folder. The same command again resumes it.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option of the environment."),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A TOML file of training settings.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as rl.kl=0.01.")
]
Steps = Annotated[int | None, typer.Option("--steps", help="Stop after this many RL steps (default 30).")]
Tokens = Annotated[int | None, typer.Option("--tokens", help="Train on at most this many tokens.")]
Minutes = Annotated[float | None, typer.Option("--minutes", help="Stop training after this long.")]
Seed = Annotated[int | None, typer.Option("--seed", help="The seed of every random choice (default 0).")]


def pairs(items: Sequence[str] | None, flag: str = "-o") -> dict[str, str]:
    found = {}
    for item in items or ():
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise OutriderError(f"{flag} takes KEY=VALUE, not {item!r}")
        found[key.strip()] = value
    return found


def without_unset(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def train_config(
    file: Path | None, overrides: Sequence[str] | None, seed: int | None = None, **budget: float | None
) -> "TrainConfig":
    """Flags win over `--set`, which wins over the file."""
    from outrider.training.config import TrainConfig

    flags = without_unset(seed=seed, budget=without_unset(**budget))
    return TrainConfig.load(file, pairs(overrides, "--set"), flags)
