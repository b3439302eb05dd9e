"""The arguments that several commands share."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from outrider.core.errors import OutriderError
from outrider.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from outrider.inference.endpoint import Endpoint
    from outrider.rollouts.cluster import Cluster
    from outrider.training.config import TrainConfig

KEY_VARIABLE = "OUTRIDER_API_KEY"
TOKEN_VARIABLE = "OUTRIDER_SERVICE_TOKEN"

EnvironmentName = Annotated[str, typer.Argument(metavar="ENV", help="An installed name, or file.py:Class.")]
Model = Annotated[str, typer.Option("--model", help="A hub name, a model folder or a trained run.")]
ModelOrConfigs = Annotated[
    str | None,
    typer.Option(
        "--model",
        help=f"A hub name, a model folder or a trained run. Default: the config's, or {DEFAULT_MODEL}.",
    ),
]
Phase = Annotated[
    str | None, typer.Option("--phase", help="A training's episodes: warm_start, rl (default), guide or dev.")
]
Step = Annotated[int | None, typer.Option("--step", min=0, help="Only the episodes of this step.")]
Out = Annotated[Path, typer.Option("--out", help="The run's folder. The same command again resumes it.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option of the environment."),
]
ConfigFile = Annotated[Path | None, typer.Option("--config", help="A TOML file of training settings.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as rl.kl=0.01.")
]
Template = Annotated[
    list[str] | None,
    typer.Option(
        "--template",
        metavar="KEY=VALUE",
        help="An option of the chat template, such as enable_thinking=false.",
    ),
]
Steps = Annotated[int | None, typer.Option("--steps", help="Stop after this many RL steps (default 60).")]
Tokens = Annotated[int | None, typer.Option("--tokens", help="Train on at most this many tokens.")]
Minutes = Annotated[float | None, typer.Option("--minutes", help="Stop training after this long.")]
Seed = Annotated[int | None, typer.Option("--seed", help="The seed of every random choice (default 0).")]
MaxTurns = Annotated[int | None, typer.Option(help="Default: the environment's.")]
MaxReplyTokens = Annotated[int | None, typer.Option(help="Default: the environment's.")]
MaxContextTokens = Annotated[int | None, typer.Option(help="For a local model. Default: 8192.")]
ContextRule = Annotated[
    Literal["stop", "drop", "summary"] | None,
    typer.Option(
        "--context", help="At a full context: stop (default), drop old results, or write a summary."
    ),
]
ToolTimeout = Annotated[float | None, typer.Option(help="Seconds for a tool call. Default: 120.")]
EpisodeTimeout = Annotated[float | None, typer.Option(help="Seconds. Default: 3600.")]
Ray = Annotated[
    str | None,
    typer.Option(
        "--ray", metavar="local|HOST:PORT", help="Play on Ray workers: start Ray, or join a cluster."
    ),
]
RayWorkers = Annotated[int | None, typer.Option("--ray-workers", help="Default: one for each CPU.")]
RaySlots = Annotated[
    int | None, typer.Option("--ray-slots", help="Episodes at once on each worker. Default: an even share.")
]
EndpointUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Its OpenAI-compatible endpoint, up to /v1.")
]
EndpointKeyEnv = Annotated[str | None, typer.Option(metavar="NAME", help="The variable that holds its key.")]
Judge = Annotated[
    str | None,
    typer.Option(
        "--judge",
        metavar="MODEL",
        help="A model at --judge-url, to grade prose. It may carry fields: NAME,reasoning_effort=low.",
    ),
]
JudgeUrl = Annotated[
    str | None, typer.Option("--judge-url", metavar="URL", help="An OpenAI-compatible endpoint, up to /v1.")
]
JudgeKeyEnv = Annotated[
    str | None,
    typer.Option("--judge-key-env", metavar="NAME", help="The variable that holds the judge's key."),
]
TokenBudget = Annotated[
    int | None,
    typer.Option("--token-budget", min=0, help="Tokens to spend at all endpoints together. Default: 20M."),
]


def endpoint(
    role: str, model: str | None, url: str | None, key_variable: str | None, token_budget: int | None
) -> "Endpoint | None":
    """Read the flags `--ROLE`, `--ROLE-url` and `--ROLE-key-env`. A key goes only where it was named for."""
    if model is None and url is None and key_variable is None:
        return None
    if not model or not url:
        raise OutriderError(f"give both --{role} MODEL and --{role}-url URL, or neither")
    from outrider.inference.endpoint import Endpoint

    key = None if key_variable is None else named_key(key_variable, f"--{role}-key-env")
    return Endpoint(model, url, api_key=key, **without_unset(token_budget=token_budget))


def model_endpoint(model: str | None, url: str, key_variable: str, token_budget: int | None) -> "Endpoint":
    """Read `--model`, `--base-url` and `--api-key-env`."""
    if model is None:
        raise OutriderError("--base-url needs --model, with the name that the endpoint knows")
    from outrider.inference.endpoint import Endpoint

    return Endpoint(model, url, api_key=model_key(key_variable), **without_unset(token_budget=token_budget))


def model_key(variable: str) -> str:
    """Read `--api-key-env`, whose default variable may be unset."""
    is_default = variable == KEY_VARIABLE
    return os.environ.get(variable, "").strip() if is_default else named_key(variable, "--api-key-env")


def cluster(address: str | None, workers: int | None, slots: int | None) -> "Cluster | None":
    """Read `--ray`, `--ray-workers` and `--ray-slots`."""
    if address is None:
        if workers is not None or slots is not None:
            raise OutriderError("--ray-workers and --ray-slots need --ray local, or --ray HOST:PORT")
        return None
    from outrider.rollouts.cluster import Cluster

    return Cluster.read(address, workers=workers, slots=slots)


def limits(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Pick, from a command's flags, those that set a limit of the same name."""
    from outrider.rollouts.limits import Limits

    return without_unset(**{name: flags.get(name) for name in Limits.model_fields})


def service_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def named_key(variable: str, flag: str) -> str:
    if key := os.environ.get(variable, "").strip():
        return key
    # The value is not repeated, since it may be the key itself.
    raise OutriderError(f"{flag} takes the name of a variable that is set, such as OPENAI_API_KEY")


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
    file: Path | None,
    overrides: Sequence[str] | None,
    seed: int | None = None,
    kind: "type[TrainConfig] | None" = None,
    template: Sequence[str] | None = None,
    **budget: float | None,
) -> "TrainConfig":
    """Flags win over `--set`, which wins over the file."""
    from outrider.training.config import TrainConfig

    flags = without_unset(
        seed=seed, budget=without_unset(**budget), template=pairs(template, "--template") or None
    )
    return (kind or TrainConfig).load(file, pairs(overrides, "--set"), flags)
