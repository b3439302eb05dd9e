"""The settings of `learn`, and their presets for a kind of machine. Whatever the user sets wins over them."""

from typing import Any, NamedTuple

from pydantic import Field

from outrider.core.errors import OutriderError, suggest
from outrider.core.settings import Settings
from outrider.training.config import TrainConfig

ASSISTED = {
    "warm_start": {"demonstrations": 400, "batch_size": 4},
    "rl": {"tasks_per_step": 8, "learning_rate": 1e-4},
    "dev": {"tasks": 200},
}
"""For an agent on top of the pipeline, whose episodes are short and mostly right from the start."""
ASSISTED_STEPS = 10


class Tuning(Settings):
    """The most tokens on which to tune each encoder. With 0 it stays as it is."""

    ranker_tokens: int = Field(default=500_000, ge=0)
    reader_tokens: int = Field(default=120_000, ge=0)


class LearnConfig(TrainConfig):
    tuning: Tuning = Tuning()

    def for_training(self) -> TrainConfig:
        return TrainConfig.load(self.model_dump(exclude_unset=True, exclude={"tuning"}))


LEARN_DEFAULTS = TrainConfig().identity() | {"tuning": Tuning().model_dump()}


class Preset(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]


_PRESETS = {
    "small": Preset({}, {}),
    # Apache-2.0, trained to call tools, with no long reasoning, and all its layers take the fast path.
    "gpu": Preset(
        {
            "model": "Qwen/Qwen3-4B-Instruct-2507",
            "device": "cuda",
            "warm_start": {"probe_tasks": 16, "learning_rate": 2e-4},
            "rl": {"tasks_per_step": 8, "group_size": 8, "learning_rate": 2e-5},
            "limits": {"max_reply_tokens": 512},
        },
        # For `assist = false`.
        {"hits": 5, "preview_chars": 240},
    ),
}


def find_preset(name: str) -> Preset:
    if name not in _PRESETS:
        raise OutriderError(f"there is no preset {name!r}: {suggest(name, _PRESETS)}")
    return _PRESETS[name]
