"""A training's settings. A TOML file has the same tables and keys."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_serializer, field_validator

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.options import split_commas
from outrider.core.settings import Settings, TemplateOptions, explain_setting, merge
from outrider.inference.kinds import SamplerKind
from outrider.rollouts.cluster import Cluster
from outrider.rollouts.limits import ConstrainedLimits, Limits
from outrider.runs.migrations import settings_before
from outrider.runs.store import RUN, Run, has_work
from outrider.training.trackers import TrackerName

if TYPE_CHECKING:
    import torch

    from outrider.models.loading import Yarn

DEFAULT_STEPS = 60
DEFAULT_CANDIDATES = 4
TurnReward = Literal["answer_gain", "privileged"]


class Lora(Settings):
    """The LoRA adapter, which is put on every linear layer."""

    rank: int = Field(default=16, ge=1)
    """The rank of the adapter's matrices."""
    alpha: float = Field(default=32, gt=0)
    """The adapter's output is scaled by `alpha / rank`."""


class LongContext(Settings):
    """YaRN, which stretches the model's context window."""

    factor: float = Field(default=1.0, ge=1, le=1024)
    """The window becomes this many times `original_window`."""
    original_window: int | None = Field(default=None, ge=2, le=1 << 24)
    """The length that the model was pretrained on. By default it is the model's own window."""


class WarmStart(Settings):
    """Supervised fine-tuning (SFT) on demonstrations, which comes before RL."""

    demonstrations: int = Field(default=160, ge=0)
    """How many episodes to imitate, with at most one for each task. 0 skips SFT."""
    epochs: int = Field(default=1, ge=1)
    """Passes over the demonstrations."""
    batch_size: int = Field(default=2, ge=1)
    """Demonstrations in one update."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The peak rate. It rises over the first twentieth of SFT, and falls over the second half."""
    budget_share: float = Field(default=0.6, gt=0, le=1)
    """The largest share of a budget in tokens or minutes that SFT may use."""
    episodes: Path | None = None
    """An evaluation on the train split, whose successes replace the environment's demonstrations."""
    probe_tasks: int = Field(default=0, ge=0)
    """Play a group on this many tasks first, to see whether the model needs SFT at all."""
    probe_share: float = Field(default=0.25, gt=0, le=1)
    """SFT is skipped if the model solves this share of the probed tasks at least once."""


class Rl(Settings):
    """Reinforcement learning, by default with GRPO."""

    method: Literal["grpo", "rejection"] = "grpo"
    """`rejection` is rejection sampling: it imitates the rollouts that succeed, and ignores the rest."""
    teacher: str | None = Field(default=None, min_length=1)
    """A local model with the same tokenizer, which corrects each token of the rollouts that fail."""
    teacher_weight: float = Field(default=1.0, gt=0, le=1000)
    """The advantage that the teacher's tokens are trained with."""
    turn_reward: TurnReward | None = None
    """Also pay each turn for raising the probability of the environment's `gold_answer` (`answer_gain`), or
    each call for being more likely given its `privileged_context` (`privileged`)."""
    turn_weight: float = Field(default=0.2, ge=0, le=1000)
    """What a turn's advantage gains for each standard deviation of its `turn_reward`."""
    abstention: float = Field(default=0.0, ge=0, le=1000)
    """In a group with no success, pay an episode that `abstained` up to this much more than a wrong answer.
    Beside a success it earns no more than one. 0 leaves the rewards as they are."""
    tasks_per_step: int = Field(default=16, ge=1)
    """The tasks that one step samples. Each gives one group."""
    group_size: int = Field(default=4, ge=1)
    """The rollouts of one task, whose rewards are compared with each other."""
    guided: bool | None = None
    """Also train on the demonstration of a task whose group never succeeds. By default this is on if SFT
    imitated the environment's demonstrations and `process_rewards` is off."""
    backtracks: int | None = Field(default=None, ge=0, le=1000)
    """Further rollouts for a group with no success. Each leaves a failure at a doubtful token, and the best
    success is trained on. By default it is 4, unless `guided` is on or the step has no success."""
    process_rewards: bool = False
    """Train each reply on the score that the environment's `score_move` gives it."""
    constrained: bool = False
    """Sample only valid calls and answers, and teach their syntax. It needs no demonstration."""
    min_calls: int = Field(default=1, ge=0)
    """With `constrained`, the replies that must be calls before one may be an answer."""
    task_sampler: Literal["uniform", "leeps"] = "uniform"
    """`leeps` prefers tasks whose groups are likely to have unequal rewards."""
    rest: int = Field(default=2, ge=0)
    """With `leeps`, the steps for which a task sits out after a group with unequal rewards."""
    refill: int = Field(default=0, ge=0)
    """The most extra rounds of sampling that a step takes to replace groups with equal rewards."""
    min_spread: float = Field(default=0.0, ge=0)
    """Rewards in a group that span no more than this count as equal."""
    learning_rate: float = Field(default=3e-4, gt=0)
    """The peak learning rate."""
    schedule: Literal["constant", "linear"] = "linear"
    """`linear` rises over three updates, and falls to zero at the end of the budget."""
    temperature: float = Field(default=1.0, gt=0)
    """The temperature at which rollouts are sampled."""
    scale_advantages: bool = False
    """Divide each advantage by the standard deviation of its group's rewards."""
    exploration: float = Field(default=0.5, ge=0, le=10)
    """A bonus for episodes that the model found less likely than the rest of their group, for each nat a
    token, in standard deviations of the group's advantages. Plain GRPO has 0."""
    credit: Literal["fork", "episode"] = "fork"
    """`fork` trains a worse episode only up to the token where it left a better one, if that choice decided,
    and weighs a group's tokens equally. Plain GRPO has `episode`."""
    clip_low: float = Field(default=0.2, gt=0, le=1)
    """How far below 1 a token's probability ratio is clipped. It acts from the second of `epochs`."""
    clip_high: float = Field(default=0.28, gt=0)
    """How far above 1 a token's probability ratio is clipped. It acts from the second of `epochs`."""
    importance_cap: float = Field(default=2.0, ge=1)
    """The largest importance weight, which corrects for the sampler's differing from the trainer."""
    max_lag: int = Field(default=0, ge=0, le=64)
    """The steps that sampling may run ahead of training. Above 0, training is asynchronous."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of a KL penalty towards the model as it was before RL. It costs a forward pass."""
    drop_equal_groups: bool = True
    """Leave out groups with equal rewards. If false, they count in the mean and carry the KL penalty."""
    epochs: int = Field(default=1, ge=1)
    """Updates on each step's rollouts."""
    patience: int = Field(default=20, ge=1)
    """Stop after this many steps in a row with nothing to learn from."""


class SamplerConfig(Settings):
    """What samples the model's replies during training."""

    kind: SamplerKind = "embedded"
    """`embedded` is outrider's own engine. `vllm` with no `urls` starts vLLM on the trainer's GPU."""
    urls: Annotated[tuple[Annotated[str, Field(max_length=2048)], ...], BeforeValidator(split_commas)] = ()
    """The addresses of running servers."""
    model: str | None = Field(default=None, min_length=1, max_length=1024)
    """The servers' name for the model. By default it is the base model's name."""
    folder: Path | None = None
    """Where servers read each new version of the weights, at the same path. By default `RUN/sampler`."""
    key_env: str | None = None
    """The environment variable that holds the servers' key. If none is named, no key is sent."""
    tolerance: float = Field(default=0.15, gt=0)
    """Training stops if a server's log-probabilities are further than this from the trainer's."""

    @field_serializer("urls", when_used="json")
    def _without_credentials(self, urls: tuple[str, ...]) -> list[str]:
        return [re.sub(r"[^/]*@|\?.*", "", url) for url in urls]


class Budget(Settings):
    """Training ends at whichever comes first. With none set, it takes 60 RL steps."""

    steps: int | None = Field(default=None, ge=0)
    """RL steps."""
    tokens: int | None = Field(default=None, ge=1)
    """Tokens that go through the training pass, in SFT and RL. Shared tokens count once."""
    minutes: float | None = Field(default=None, gt=0)
    """Minutes of training. They are checked between steps, and a last check on dev follows."""

    @property
    def step_limit(self) -> int | None:
        return DEFAULT_STEPS if self == Budget() else self.steps


class Dev(Settings):
    """Greedy evaluations on the dev split, which choose the best checkpoint."""

    every: int = Field(default=20, ge=1)
    """RL steps between checks. There is also one before RL and one at the end."""
    tasks: int = Field(default=128, ge=0)
    """The most dev tasks to play. 0 turns the checks off, and the last checkpoint is then the result."""


class TrainConfig(Settings):
    model: str | None = Field(default=None, min_length=1)
    """The model to train, if no `--model` is given."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The seed of every random choice."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?)$")
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes `OUTRIDER_DEVICE`, or else CUDA, or else the CPU."""
    parallel: Literal["ddp", "fsdp"] | None = None
    """How the processes that `torchrun` starts share the training."""
    precision: Literal["auto", "fp32", "bf16", "4bit"] = "auto"
    """The number format of the model. `auto` is bf16 where the hardware has it, and otherwise fp32."""
    concurrency: int = Field(default=64, ge=1)
    """Episodes in flight. On a GPU the default is 256."""
    pass_tokens: int = Field(default=2048, ge=1)
    """Tokens in one training pass, by default 32,768 on a GPU. Fewer give the same gradient."""
    memory_gib: float | None = Field(default=None, gt=0, le=1e6)
    """The most memory for one pass's activations. A larger pass is split, with the same gradient."""
    checkpoint_every: int = Field(default=1, ge=1)
    """RL steps between checkpoints. SFT takes eight times as many batches between them."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """The gradient is clipped to this norm."""
    full: bool = False
    """Train every weight, with no LoRA adapter."""
    lora: Lora = Lora()
    yarn: LongContext = LongContext()
    template: TemplateOptions = Field(default={})
    """Options of the chat template, such as `enable_thinking`. `--template` also sets them."""
    mixture: dict[str, Annotated[float, Field(gt=0, le=1e6)]] = Field(default={})
    """With several environments, each one's weight by its name. One that is left out has 1."""
    warm_start: WarmStart = WarmStart()
    rl: Rl = Rl()
    budget: Budget = Budget()
    dev: Dev = Dev()
    limits: Limits = Limits()
    sampler: SamplerConfig = SamplerConfig()
    ray: Cluster | None = None
    """Play episodes on Ray: `"local"`, `"HOST:PORT"`, or a table of `address`, `workers` and `slots`."""
    trackers: Annotated[tuple[TrackerName, ...], BeforeValidator(split_commas)] = ()
    """Where else to send the metrics."""

    @field_validator("ray", mode="before")
    @classmethod
    def _from_address(cls, value: Any) -> Any:
        return {"address": value} if isinstance(value, str) else value

    @classmethod
    def load(cls, *layers: "ConfigSource") -> Self:
        """Merge TOML files, mappings and configs; later ones win. Keys may be dotted, as in `rl.kl`."""
        merged: dict[str, Any] = {}
        for layer in layers:
            if isinstance(layer, TrainConfig):
                layer = layer.model_dump(exclude_unset=True)
            where = f"{layer}: " if isinstance(layer, str | Path) else ""
            merge(merged, _read_toml(Path(layer)) if isinstance(layer, str | Path) else layer or {})
            try:
                cls.model_validate(merged)
            except ValidationError as error:
                raise OutriderError(where + explain_setting(cls, error)) from None
        return cls.model_validate(merged)

    def sized_for(self, device: "torch.device") -> Self:
        """Let the device choose the sizes that the user has not set."""
        from outrider.devices import sizes

        chosen = {"concurrency": sizes(device).replies, "pass_tokens": sizes(device).pass_tokens}
        return self.model_copy(update={k: v for k, v in chosen.items() if k not in self.model_fields_set})

    def limits_at(self, step: int | None) -> Limits:
        """Return the limits of an RL step, or with None those of a measurement, which nothing helps."""
        limits = self.limits.unaided()
        if step is None:
            return limits
        if self.rl.process_rewards:
            is_set = "candidates" in self.limits.model_fields_set
            limits = self.limits if is_set else limits.model_copy(update={"candidates": DEFAULT_CANDIDATES})
        return (
            ConstrainedLimits(**dict(limits), min_calls=self.rl.min_calls) if self.rl.constrained else limits
        )

    def yarn_setting(self) -> "Yarn | None":
        from outrider.models.loading import Yarn

        return Yarn(self.yarn.factor, self.yarn.original_window) if self.yarn.factor > 1 else None

    def identity(self) -> dict[str, Any]:
        """Return what a resumed run may not change: all but its budget, timeouts and use of the machine."""
        free = {"budget", "precision", "concurrency", "pass_tokens", "limits", "sampler", "ray", "trackers"}
        free |= {"device", "parallel", "memory_gib", "checkpoint_every"}
        # The model's fingerprint covers its name and its window.
        free |= {"model", "yarn", "lora" if self.full else "full"}
        settings = self.model_dump(mode="json", exclude=free)
        del settings["rl"]["patience"], settings["rl"]["max_lag"]
        if self.warm_start.episodes:
            settings["warm_start"]["episodes"] = digest(Run(self.warm_start.episodes).manifest["identity"])
        return settings | {"limits": self.limits_at(1).identity()}


ConfigSource = TrainConfig | Mapping[str, Any] | Path | str | None


def kept_settings(out: Path | None) -> dict[str, Any]:
    """Return a first layer of config, with which an older run goes on as it began."""
    return settings_before(RUN.read(out)["identity"]) if out and has_work(out) else {}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OutriderError(f"can't read the config file {path}: {error.strerror}") from None
    except ValueError as error:
        raise OutriderError(f"{path} is not TOML in UTF-8: {error}") from None
