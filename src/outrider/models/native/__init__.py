"""Kernels in C for the work between matrix multiplies. Without a compiler, PyTorch does the same work."""

from outrider.models.native.attention import Pieces
from outrider.models.native.library import Kernels, kernels_for

__all__ = ["Kernels", "Pieces", "kernels_for"]
