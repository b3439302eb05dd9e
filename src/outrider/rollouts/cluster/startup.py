"""Where the workers run: Ray started on this machine, or a cluster that is joined."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, field_validator

from outrider.core.errors import OutriderError, explain
from outrider.core.settings import Settings

LOCAL = "local"
REACH_SECONDS = 5.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
# Episodes cross in small batches. Ray's default would claim 30% of the memory.
_LOCAL_STORE_BYTES = 512 << 20


class Cluster(Settings):
    """Where episodes are played: `local`, or the HOST:PORT of a Ray cluster's head."""

    address: str
    workers: int | None = Field(default=None, ge=1, le=4096)
    """Processes, of one CPU each. By default one for each CPU, and no more than episodes in flight."""
    slots: int | None = Field(default=None, ge=1, le=65536)
    """Episodes at once on each worker. By default they share those in flight."""

    @field_validator("address")
    @classmethod
    def _is_a_head(cls, address: str) -> str:
        if address != LOCAL:
            _host_and_port(address)
        return address

    @classmethod
    def read(cls, given: "str | Cluster | None", **sizes: int | None) -> "Cluster | None":
        try:
            return cls(address=given, **sizes) if isinstance(given, str) else given
        except ValidationError as error:
            raise OutriderError(f"Ray's {explain(error)}") from None


@contextmanager
def connect_to_ray(cluster: Cluster) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that this process already has is used and left open."""
    if find_spec("ray") is None:
        raise OutriderError("--ray needs Ray: run `pip install '.[ray]'` in a clone of outrider")
    if cluster.address != LOCAL:
        _reach(cluster.address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise a stray call after the end would start a cluster with Ray's own defaults.
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as undo:
        undo.callback(ray.shutdown)
        try:
            if cluster.address == LOCAL:
                _start_privately(ray, undo, num_cpus=cluster.workers, **quiet)
            else:
                ray.init(cluster.address, **quiet)
        except Exception as error:
            doing = "start Ray" if cluster.address == LOCAL else f"join Ray at {cluster.address}"
            raise OutriderError(f"can't {doing}: {explain(error)}") from None
        yield ray


def _start_privately(ray: Any, undo: ExitStack, **settings: Any) -> None:
    """Keep Ray to this machine. `ray.init` has no argument for that, so two names change for a while."""
    from unittest.mock import patch

    # Despite its name, this is the switch that keeps each of Ray's servers on loopback, on any system.
    # Ray read it on import, so this process needs the constant too.
    undo.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
    undo.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Even with the dashboard and the statistics off, that process would ask clouds' metadata addresses.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(LOCAL, include_dashboard=False, object_store_memory=_LOCAL_STORE_BYTES, **settings)


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"give `local` or the head's HOST:PORT, such as head:6379, not {address!r}")


def _reach(address: str) -> None:
    """Fail in seconds, where Ray would try for minutes. A head greets as any gRPC server does."""
    mend = "start it with `ray start --head`, or mend --ray"
    try:
        connection = socket.create_connection(_host_and_port(address), REACH_SECONDS)
    except (OSError, UnicodeError) as error:
        raise OutriderError(f"can't reach Ray at {address} ({explain(error)}): {mend}") from None
    with connection, connection.makefile("rb") as replies:
        if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
            return
        try:
            connection.sendall(_HTTP2_GREETING)
            frame = replies.read(4)
        except OSError:
            frame = b""
    if frame[3:] != b"\x04":
        raise OutriderError(f"what listens at {address} does not answer as Ray's head does: {mend}")
