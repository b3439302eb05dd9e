"""Buffers that a pass writes into, kept for the next one. Fresh pages cost a fifth of a pass's time."""

import math

from torch import Tensor

from outrider.models.pages import mapped_zeros


class Workspace:
    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def get(self, name: str, *shape: int, layer: int = -1) -> Tensor:
        """Return a buffer of this shape, with whatever was last written under its name and layer."""
        if not self._like.is_cpu:  # A card's allocator does the same, and shares what is idle.
            return self._like.new_empty(shape)
        size, buffer = math.prod(shape), self._buffers.get((name, layer))
        if buffer is None or len(buffer) < size:
            # Spare pages save growing again, and cost nothing until they are written.
            buffer = self._buffers[name, layer] = mapped_zeros((2 * size,), self._like, huge=True)
        return buffer[:size].view(shape)
