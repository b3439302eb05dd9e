"""The kinds of back end. To add a server, write its `TokenServer` in `servers/` and give it a row here.

The flags, the training config and the service's API all follow this table. It imports nothing heavy.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple


class ServerKind(NamedTuple):
    backend: str
    """Its `TokenServer`, as `module:Class`. That needs torch, so it is imported only when one is built."""
    takes_weights: bool
    """Whether it can load new weights while it runs, which a training's sampler must."""


SERVERS = {
    "vllm": ServerKind("outrider.inference.servers.vllm:Vllm", takes_weights=True),
    "sglang": ServerKind("outrider.inference.servers.sglang:Sglang", takes_weights=True),
    "llama.cpp": ServerKind("outrider.inference.servers.llama_cpp:LlamaCpp", takes_weights=False),
}
TRAINING_SERVERS = tuple(name for name, kind in SERVERS.items() if kind.takes_weights)

if TYPE_CHECKING:
    BackendKind = str
    SamplerKind = str
else:
    # Two kinds are not token servers: the engine in this process, and a chat endpoint, which gives no tokens.
    BackendKind = Literal["embedded", *SERVERS, "chat"]
    SamplerKind = Literal["embedded", *TRAINING_SERVERS]
