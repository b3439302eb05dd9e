"""The arguments that several commands share, alone or in groups."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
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
ModelOrEndpoints = Annotated[
    str | None, typer.Option(help="A hub name, a folder, a trained run, or a model at --base-url.")
]
BaseUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint, up to /v1.")]
ApiKeyEnv = Annotated[str, typer.Option(help="The variable that holds the endpoint's key.")]
Precision = Annotated[str, typer.Option(help="auto, fp32, bf16 or 4bit.")]
MovedEnvironment = Annotated[
    str | None, typer.Option("--env", metavar="ENV", help="file.py:Class, if the run's file has moved.")
]
IndexFolder = Annotated[Path, typer.Argument(metavar="INDEX", help="A folder made by `outrider index`.")]
Phase = Annotated[
    str | None, typer.Option("--phase", help="A training's episodes: warm_start, rl (default), guide or dev.")
]
Step = Annotated[int | None, typer.Option("--step", min=0, help="Only the episodes of this step.")]
Out = Annotated[Path, typer.Option("--out", help="The run's folder. The same command again resumes it.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option of the environment."),
]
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
Seed = Annotated[int | None, typer.Option("--seed", help="The seed of every random choice (default 0).")]
MaxTurns = Annotated[
    int | None, typer.Option(help="The replies that the agent gets. Default: the environment's.")
]
ToolTimeout = Annotated[float | None, typer.Option(help="Seconds for a tool call. Default: 120.")]
EndpointUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Its OpenAI-compatible endpoint, up to /v1.")
]
EndpointKeyEnv = Annotated[str | None, typer.Option(metavar="NAME", help="The variable that holds its key.")]
TokenBudget = Annotated[
    int | None,
    typer.Option("--token-budget", min=0, help="Tokens to spend at all endpoints together. Default: 20M."),
]


@dataclass(frozen=True)
class FittingFlags:
    config: Annotated[Path | None, typer.Option(help="A TOML file of training settings.")] = None
    overrides: Overrides = None
    template: Template = None
    tokens: Annotated[int | None, typer.Option(help="Train on at most this many tokens.")] = None
    minutes: Annotated[float | None, typer.Option(help="Stop training after this long.")] = None
    seed: Seed = None

    def read(self, kind: "type[TrainConfig]") -> "TrainConfig":
        """Flags win over `--set`, which wins over the file."""
        budget = without_unset(tokens=self.tokens, minutes=self.minutes)
        flags = without_unset(
            seed=self.seed, budget=budget, template=pairs(self.template, "--template") or None
        )
        return kind.load(self.config, pairs(self.overrides, "--set"), flags)


@dataclass(frozen=True)
class TrainingFlags(FittingFlags):
    steps: Annotated[
        int | None, typer.Option(help="Stop after this many RL steps. Default: 60, or 10 for learn.")
    ] = None

    def read(self, kind: "type[TrainConfig]") -> "TrainConfig":
        return kind.load(super().read(kind), {"budget": without_unset(steps=self.steps)})


@dataclass(frozen=True)
class LimitFlags:
    max_reply_tokens: Annotated[
        int | None, typer.Option(help="The length of one reply. Default: the environment's.")
    ] = None
    max_context_tokens: Annotated[
        int | None, typer.Option(help="The length of a local model's context. Default: 8192.")
    ] = None
    context: Annotated[
        Literal["stop", "drop", "summary"] | None,
        typer.Option(help="At a full context: stop (default), drop old results, or write a summary."),
    ] = None
    tool_timeout: ToolTimeout = None
    episode_timeout: Annotated[float | None, typer.Option(help="Seconds for an episode. Default: 3600.")] = (
        None
    )

    def read(self, max_turns: int | None) -> dict[str, Any]:
        return without_unset(max_turns=max_turns, **asdict(self))


@dataclass(frozen=True)
class RayFlags:
    ray: Annotated[
        str | None,
        typer.Option(metavar="local|HOST:PORT", help="Play on Ray workers: start Ray, or join a cluster."),
    ] = None
    ray_workers: Annotated[int | None, typer.Option(help="Worker processes. Default: one for each CPU.")] = (
        None
    )
    ray_slots: Annotated[
        int | None, typer.Option(help="Episodes at once on each worker. Default: an even share.")
    ] = None

    def read(self, configured: "Cluster | None" = None) -> "Cluster | None":
        """Lay the flags over the cluster that a config file names."""
        if not (given := without_unset(address=self.ray, workers=self.ray_workers, slots=self.ray_slots)):
            return configured
        fields = (configured.model_dump() if configured else {}) | given
        if "address" not in fields:
            raise OutriderError("--ray-workers and --ray-slots need --ray local, or --ray HOST:PORT")
        from outrider.rollouts.cluster import Cluster

        return Cluster.read(fields.pop("address"), **fields)


@dataclass(frozen=True)
class JudgeFlags:
    judge: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="A model at --judge-url, to grade prose. It may carry fields: NAME,reasoning_effort=low.",
        ),
    ] = None
    judge_url: EndpointUrl = None
    judge_key_env: EndpointKeyEnv = None
    token_budget: TokenBudget = None

    def read(self) -> "Endpoint | None":
        return endpoint("judge", self.judge, self.judge_url, self.judge_key_env, self.token_budget)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a parameter that is a dataclass, as if it were a parameter itself."""
    declared = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(each.annotation).parameters
        for name, each in declared.items()
        if isinstance(each.annotation, type) and is_dataclass(each.annotation)
    }
    flat = [each for name in declared for each in groups.get(name, {name: declared[name]}).values()]

    def run(**flags: Any) -> None:
        given = {name: {field: flags.pop(field) for field in fields} for name, fields in groups.items()}
        command(**flags, **{name: declared[name].annotation(**values) for name, values in given.items()})

    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in flat])
    vars(run)["__signature__"], run.__doc__ = signature, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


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
