"""The bodies of the service's requests and replies, and the limits on them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from pydantic_core import from_json

from outrider.core.episode import Episode, Reward
from outrider.core.messages import Message, Text
from outrider.core.settings import Settings
from outrider.core.task import Task
from outrider.rollouts.limits import Limits

MAX_SAMPLES = 1024
MAX_JOB_EPISODES = 1_000_000
MAX_VERSION = 2**31 - 1

Split = Literal["train", "dev", "test"]
Status = Literal["queued", "running", "done", "cancelled"]
JobId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@+=-]{0,127}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class RequestError(Exception):
    """A request that the service refuses, with the status to answer."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}


def check_job_size(episodes: int, most: int = MAX_JOB_EPISODES) -> None:
    if episodes > most:
        raise RequestError(422, f"a job may have {most:,} episodes, and this has {episodes:,}: split it")


class Storable(Settings):
    """A request that is kept, so it must be one that JSON can hold."""

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        try:
            from_json(self.model_dump_json())
        except ValueError:
            raise ValueError("it is nested too deeply, or holds half of a surrogate pair") from None
        return self


class SamplingRequest(Settings):
    """There is no top-k or top-p, which would bias training's ratios."""

    temperature: float = Field(default=1.0, ge=0, le=100)
    max_tokens: int | None = Field(default=None, ge=1, le=2**20)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=[], max_length=16)


class LimitsRequest(Settings):
    """A job may lower the service's limits, and choose what happens at a full context."""

    max_turns: int | None = Field(default=None, ge=1, le=10_000)
    max_context_tokens: int | None = Field(default=None, ge=2)
    max_calls_per_turn: int | None = Field(default=None, ge=1)
    max_result_chars: int | None = Field(default=None, ge=1)
    tool_timeout: float | None = Field(default=None, gt=0)
    episode_timeout: float | None = Field(default=None, gt=0)
    context: Literal["stop", "drop", "summary"] | None = None


class JobRequest(Storable):
    """A group of `samples` episodes for each task: those named, those given, or the first of a split."""

    id: JobId | None = None
    environment: str = Field(max_length=256)
    split: Split = "train"
    limit: Count | None = None
    task_ids: list[Annotated[str, Field(coerce_numbers_to_str=True)]] | None = None
    tasks: Annotated[list[Task], Field(fail_fast=True)] | None = None
    samples: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    sampling: SamplingRequest = SamplingRequest()
    limits: LimitsRequest = LimitsRequest()
    seed: int = Field(default=0, gt=-(2**63), lt=2**63)
    step: Count | None = Field(default=None, description="The training step, for seeds and for rewards.")
    stop_after_groups: Annotated[Count, Field(ge=1)] | None = Field(
        default=None, description="Stop once this many groups have differing rewards."
    )
    carry_from: JobId | None = Field(
        default=None, description="Begin with the unfinished groups of a job that stopped early."
    )
    demonstrate: bool = Field(default=False, description="Play the environment's demonstration.")

    @model_validator(mode="before")
    @classmethod
    def _is_small_enough(cls, body: Any) -> Any:
        """Count the tasks before the long work of checking each."""
        if isinstance(body, dict) and body.get("limit") is None:
            tasks, samples = body.get("tasks") or body.get("task_ids"), body.get("samples", 1)
            if isinstance(tasks, list) and isinstance(samples, int) and samples <= MAX_SAMPLES:
                check_job_size(len(tasks) * samples)
        return body

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.task_ids is not None and self.tasks is not None:
            raise ValueError("give task_ids or tasks, not both")
        if self.stop_after_groups and self.samples < 2:
            raise ValueError("stop_after_groups needs samples of 2 or more, since rewards must differ")
        return self

    def limits_within(self, most: Limits) -> Limits:
        asked = self.limits.model_dump(exclude_none=True)
        if self.sampling.max_tokens:
            asked["max_reply_tokens"] = self.sampling.max_tokens
        for name, value in asked.items():
            if name != "context" and value > (getattr(most, name) or value):
                raise RequestError(422, f"this service allows {name} of at most {getattr(most, name):g}")
        return most.model_copy(update=asked | {"stop": tuple(self.sampling.stop) or most.stop})


class JobStatus(BaseModel):
    """`finished` counts the episodes that can be read, `errors` among them."""

    id: str
    environment: str
    status: Status
    total: int
    finished: int = 0
    errors: int = 0
    groups_with_signal: int = 0
    error: str | None = Field(
        default=None, description="Why the job is held. It goes on once that is mended."
    )

    @property
    def has_ended(self) -> bool:
        return self.status in ("done", "cancelled")


class ServedEpisode(Episode):
    """Episodes with the same `group` share a baseline."""

    group: str = ""

    def line(self) -> bytes:
        return json_line(self.model_dump_json())


def json_line(text: str) -> bytes:
    """Make JSON a line that even a reader that splits at Unicode's line breaks leaves whole."""
    if not text.isascii():
        text = text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    return text.encode() + b"\n"


class ListedTask(BaseModel):
    """A task without its hidden part."""

    id: str
    prompt: str | list[Message]
    topic: str | None = None
    cluster: str | None = None


class ListedEnvironment(BaseModel):
    """Options that are text may hold a key, so `options` has only numbers and switches."""

    name: str
    options: dict[str, bool | int | float]
    path_options: list[str]
    fingerprints: dict[str, str]
    interface: dict[str, Any]
    has_demonstration: bool


class PolicyStatus(BaseModel):
    model: str
    version: int
    paused: bool
    has_tokens: bool
    template: dict[str, Any] = Field(default={}, description="The options of the chat template.")


class RecordingRequest(Storable):
    """The sampling temperature is pinned here, whatever the agent asks for."""

    task_id: str = Field(default="recorded", min_length=1, max_length=256)
    group: str | None = Field(default=None, max_length=256, description="By default, the task's id.")
    sample: Count = 0
    temperature: float = Field(default=1.0, ge=0, le=100)
    seed: Count | None = None


class Recording(BaseModel):
    """Give `base_url` to the agent's OpenAI or Anthropic client. It reaches only the model."""

    id: str
    base_url: str


class Outcome(Storable):
    """How a recorded episode ended: with a reward, or with an error, which is never trained on."""

    reward: Reward | float | None = None
    error: Text | None = Field(default=None, min_length=1, max_length=4096)

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if (self.reward is None) == (self.error is None):
            raise ValueError("give a reward or an error")
        if isinstance(self.reward, Reward) and not self.reward.is_finite:
            raise ValueError("the reward is not finite: post an error instead")
        return self
