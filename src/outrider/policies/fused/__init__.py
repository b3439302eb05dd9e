"""The layers of Llama and Qwen models, fused, with a backward pass written by hand."""

from outrider.policies.fused.decoder import FusedDecoder, can_fuse

__all__ = ["FusedDecoder", "can_fuse"]
