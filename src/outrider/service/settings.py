"""What a service is started with."""

from ipaddress import ip_address
from typing import Literal, Self

from pydantic import Field, SecretStr, model_validator

from outrider.core.settings import Settings, TemplateOptions
from outrider.inference.pool.pool import BackendSpec
from outrider.rollouts.clock import Stage
from outrider.rollouts.cluster import Cluster
from outrider.rollouts.limits import Limits

MIN_TOKEN_LENGTH = 16


class ServiceSettings(Settings):
    host: str = "127.0.0.1"
    port: int = Field(default=8700, ge=0, le=65535)
    token: SecretStr | None = None
    allowed_hosts: tuple[str, ...] = ()
    backends: tuple[BackendSpec, ...] = ()
    """With none, the embedded engine."""
    allowed_backends: tuple[str, ...] = ()
    balance: bool = True
    precision: Literal["auto", "fp32", "bf16", "4bit"] = "auto"
    template: TemplateOptions = Field(default={})
    setup_slots: int = Field(default=32, ge=1, le=65536)
    run_slots: int = Field(default=256, ge=1, le=65536)
    score_slots: int = Field(default=64, ge=1, le=65536)
    max_in_flight: int | None = Field(default=None, ge=1)
    """Episodes between set-up and clean-up. By default, as many as there are slots."""
    max_queued: int = Field(default=1_000_000, ge=1)
    drain_seconds: float = Field(default=30, ge=0)
    limits: Limits = Limits()
    ray: Cluster | None = None

    @property
    def slots(self) -> dict[Stage, int]:
        return {"setup": self.setup_slots, "run": self.run_slots, "score": self.score_slots}

    @property
    def most_in_flight(self) -> int:
        return self.max_in_flight or sum(self.slots.values())

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        if not _is_loopback(self.host):
            if self.token is None:
                raise ValueError(f"{self.host} is not loopback: put a bearer token in OUTRIDER_SERVICE_TOKEN")
            if len(self.token.get_secret_value()) < MIN_TOKEN_LENGTH:
                raise ValueError(f"beyond loopback the token needs {MIN_TOKEN_LENGTH} characters or more")
        return self


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
