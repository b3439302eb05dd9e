"""How a back end is described, built and reported on."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from outrider.core.digest import digest
from outrider.inference.backend import Backend
from outrider.inference.connection import ServerConnection
from outrider.inference.kinds import SERVERS, BackendKind

if TYPE_CHECKING:
    from outrider.models.loading import ModelInfo


class BackendSpec(BaseModel):
    """Something that serves the policy."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    kind: BackendKind
    url: str | None = Field(default=None, max_length=2048, repr=False)
    model: str | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="The name that the server knows the model by.",
    )
    capacity: int = Field(default=256, ge=1, le=1_000_000, description="Episodes at once. More wait.")

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.kind == "embedded" and (self.url or self.model):
            raise ValueError("the embedded engine takes no url and no model: it runs the service's model")
        if self.kind != "embedded" and not self.url:
            raise ValueError(f"a {self.kind} back end needs a url")
        return self


class BackendStatus(BaseModel):
    """A back end's state, and its totals since it was added."""

    id: str
    kind: BackendKind
    url: str | None = Field(description="Without credentials.")
    state: Literal["ready", "paused", "dead"]
    episodes: int = Field(description="Those placed on it now.")
    requests: int
    failures: int
    seconds: float = Field(description="Time in calls, summed over them.")
    tokens: int = Field(description="Tokens sampled.")


def identify(spec: BackendSpec, model: str) -> str:
    """Give a back end the same id however its URL is spelled, and in every process."""
    if spec.url is None:
        return spec.kind
    address = ServerConnection(spec.url, suffix="/chat/completions" if spec.kind == "chat" else "/v1").address
    return f"{spec.kind}-{digest(address, spec.model or model)[:8]}"


def build_token_backend(
    spec: BackendSpec,
    source: str,
    precision: Any,
    api_key: str | None,
    model: "ModelInfo | None",
    template: Mapping[str, Any] | None = None,
) -> tuple[Backend, "ModelInfo"]:
    """Return the back end and the model's description. This imports torch and reads files, so it blocks."""
    from outrider.inference.engine import EmbeddedBackend
    from outrider.models.loading import ModelInfo
    from outrider.models.model import LanguageModel

    model = model or ModelInfo(source, template=template)
    if spec.url is None:
        return EmbeddedBackend(LanguageModel(source, precision), spec.capacity), model
    return resolve_name(SERVERS[spec.kind].backend)(spec.url, spec.model, api_key, model), model
