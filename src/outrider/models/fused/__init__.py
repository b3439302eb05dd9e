"""Llama's and Qwen's layers, and any model's adapters, fused, with a backward pass written by hand."""

from outrider.models.fused.adapters import FusedAdapters
from outrider.models.fused.decoder import FusedDecoder, can_fuse

__all__ = ["FusedAdapters", "FusedDecoder", "can_fuse"]
