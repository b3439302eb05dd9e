"""Settings that need each other, or something of the environment. A layer of config can't see this alone."""

import logging
import os
from collections.abc import Sequence
from operator import attrgetter

from outrider.core.environment import Environment
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.inference.connection import ServerConnection
from outrider.inference.kinds import TRAINING_SERVERS
from outrider.rollouts.loop import require_oracle
from outrider.runs.migrations import BEFORE
from outrider.training.config import TrainConfig
from outrider.training.trackers import check_trackers
from outrider.training.turn_rewards import HOOKS
from outrider.training.vllm import starts_vllm
from outrider.training.warm_start import read_successes

logger = logging.getLogger(__name__)
_OF_ADVANTAGES = [
    "rl.scale_advantages",
    "rl.exploration",
    "rl.credit",
    "rl.min_spread",
    "rl.drop_equal_groups",
]


def check_requirements(config: TrainConfig, environment: Environment | None) -> None:
    """Refuse what can't be trained. With no `environment`, a service plays the episodes."""
    check_trackers(config.trackers)
    _check_sampler(config)
    if config.rl.process_rewards and config.limits_at(1).candidates == 1:
        raise OutriderError("rl.process_rewards compares replies: set limits.candidates to 2 or more")
    if config.limits.candidates > 1 and not config.rl.process_rewards:
        raise OutriderError("limits.candidates is for process rewards: set rl.process_rewards = true")
    _check_method(config)
    if config.mixture and config.warm_start.episodes:
        raise OutriderError(
            "warm_start.episodes is of one environment: train on it first, and then the mixture"
        )
    compares = config.rl.method == "grpo" and not (config.rl.process_rewards or config.rl.teacher)
    if config.rl.group_size == 1 and compares:
        raise OutriderError("rl.group_size = 1 leaves an episode nothing to be compared with: set 2 or more")
    if config.rl.guided and config.rl.process_rewards:
        raise OutriderError("rl.guided is for outcome rewards: leave out it or rl.process_rewards")
    if config.rl.constrained and (config.sampler.kind != "embedded" or not environment):
        raise OutriderError(
            "rl.constrained needs the trainer's own engine: leave out [sampler] and --service"
        )
    if config.precision == "4bit" and (config.full or config.parallel == "fsdp"):
        raise OutriderError('precision = "4bit" is for LoRA on a whole model: leave out it, or full and fsdp')
    if config.full and config.lora.model_fields_set:
        raise OutriderError("full = true trains every weight, with no adapter: leave out it or [lora]")
    if environment:
        require_oracle(type(environment), config.limits_at(1))
        if environment.needs_logprobs and (
            config.sampler.kind != "embedded" or config.rl.max_lag or config.parallel == "fsdp"
        ):
            raise OutriderError(
                f"the score of {type(environment).__name__} needs log-probabilities of given text from the "
                "trainer's own model: leave out [sampler], rl.max_lag and fsdp, or the option that asks"
            )
    elif config.sampler.kind != "embedded" or config.ray:
        raise OutriderError("with a service, give the servers and --ray to `outrider serve`")
    elif config.full or config.yarn.factor > 1:
        raise OutriderError("a service takes neither whole weights nor [yarn]: name its servers in [sampler]")
    elif setting := _first_set(config, "rl.process_rewards", "rl.turn_reward", "warm_start.episodes"):
        raise OutriderError(f"{setting} needs the environment in the trainer: leave out --service")


def _check_method(config: TrainConfig) -> None:
    is_rejection = config.rl.method == "rejection"
    for_grpo = _first_set(config, "rl.turn_reward", "rl.abstention")
    if is_rejection and (other := for_grpo or _first_set(config, "rl.process_rewards")):
        raise OutriderError(f'rl.method = "rejection" only imitates successes: leave out it or {other}')
    if config.rl.process_rewards and (other := for_grpo or _first_set(config, "rl.teacher")):
        raise OutriderError(f"rl.process_rewards has advantages of its own: leave out it or {other}")
    if config.rl.turn_reward and config.limits.context == "summary":
        raise OutriderError('rl.turn_reward can\'t score a summary: set limits.context to "drop" or "stop"')
    if config.rl.abstention and config.rl.group_size < 3:
        raise OutriderError("rl.abstention counts a group's abstentions: set rl.group_size to 3 or more")


def _first_set(config: TrainConfig, *names: str) -> str | None:
    return next((name for name in names if attrgetter(name)(config)), None)


def check_hints(config: TrainConfig, classes: Sequence[type[Environment]]) -> None:
    """In a mixture, one environment with the method is enough."""
    if (kind := config.rl.turn_reward) and all(
        getattr(cls, HOOKS[kind]) is getattr(Environment, HOOKS[kind]) for cls in classes
    ):
        raise OutriderError(
            f'rl.turn_reward = "{kind}" needs the method `{HOOKS[kind]}`: add it to {classes[0].__name__}'
        )


def check_endpoint_teacher(config: TrainConfig, has_service: bool) -> None:
    obstacles = {
        "needs the environment in the trainer: leave out --service": has_service,
        "plays one environment: train on it first, and then the mixture": config.mixture,
        "gives SFT its episodes: leave out warm_start.episodes": config.warm_start.episodes,
        "gives SFT its episodes: set warm_start.demonstrations above 0": not config.warm_start.demonstrations,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise OutriderError(f"a teacher at an endpoint {obstacle}")


def check_guides(config: TrainConfig, has_demonstration: bool) -> None:
    if config.rl.guided and not has_demonstration:
        raise OutriderError("rl.guided needs an environment with a demonstration: leave it out")


def check_recordings(config: TrainConfig, tasks: Sequence[Task]) -> None:
    if config.warm_start.episodes and config.warm_start.demonstrations:
        read_successes(config.warm_start.episodes, tasks)


def warn_of_idle_settings(config: TrainConfig, has_service: bool) -> None:
    """Name each setting that was changed, and that the others leave with nothing to do."""
    rl, is_embedded = config.rl, config.sampler.kind == "embedded"
    samples_itself = is_embedded and not (has_service or rl.max_lag or config.parallel == "fsdp")
    idle = {
        'unless rl.task_sampler = "leeps"': (rl.task_sampler != "leeps", ["rl.rest"]),
        "without rl.constrained": (not rl.constrained, ["rl.min_calls"]),
        "without a local teacher": (not rl.teacher, ["rl.teacher_weight"]),
        "with no RL step: a local teacher corrects RL's rollouts": (config.budget.steps == 0, ["rl.teacher"]),
        "with warm_start.demonstrations = 0": (not config.warm_start.demonstrations, ["warm_start.episodes"]),
        "without rl.turn_reward": (not rl.turn_reward, ["rl.turn_weight"]),
        'with rl.method = "rejection"': (rl.method == "rejection", _OF_ADVANTAGES),
        "without warm_start.probe_tasks": (not config.warm_start.probe_tasks, ["warm_start.probe_share"]),
        "without yarn.factor": (config.yarn.factor == 1, ["yarn.original_window"]),
        "with the embedded sampler": (is_embedded, ["sampler.key_env", "sampler.tolerance"]),
        "with rl.process_rewards": (rl.process_rewards, [*_OF_ADVANTAGES, "rl.backtracks"]),
        "with servers, a service, rl.max_lag or FSDP": (not samples_itself, ["rl.backtracks"]),
        "with a service, whose slots `outrider serve` sets": (has_service, ["concurrency"]),
    }
    defaults = TrainConfig()
    for when, (applies, names) in idle.items():
        for name in names if applies else ():
            if attrgetter(name)(config) not in (attrgetter(name)(defaults), BEFORE.get(name, ...)):
                logger.warning("%s has no effect %s.", name, when)


def _check_sampler(config: TrainConfig) -> None:
    sampler = config.sampler
    if sampler.kind == "embedded" and (sampler.urls or sampler.model):
        kinds = " or ".join(f'"{kind}"' for kind in TRAINING_SERVERS)
        raise OutriderError(f"sampler.urls and sampler.model name servers: set sampler.kind = {kinds}")
    if starts_vllm(config):
        _check_own_vllm(config)
    elif sampler.kind != "embedded" and not sampler.urls:
        raise OutriderError(f'sampler.kind = "{sampler.kind}" needs servers: give their sampler.urls')
    for url in sampler.urls:
        ServerConnection(url)
    if sampler.key_env and not os.environ.get(sampler.key_env, "").strip():
        # The value is not repeated, since it may be the key itself.
        raise OutriderError("sampler.key_env takes the name of a variable that is set, such as VLLM_API_KEY")


def _check_own_vllm(config: TrainConfig) -> None:
    obstacles = {
        "sleeps during updates, so it can't sample ahead: leave out rl.max_lag": config.rl.max_lag,
        "shares the card of a single process: leave out `parallel`": config.parallel,
        'would not have the same weights as precision = "4bit": leave that out': config.precision == "4bit",
        "needs no name or key: leave out sampler.model and sampler.key_env": (
            config.sampler.model or config.sampler.key_env
        ),
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise OutriderError(f"with no sampler.urls, the training starts a vLLM that {obstacle}")
