"""The embedded engine as one back end of a pool."""

import asyncio
from collections.abc import Sequence

from outrider.core.errors import OutriderError
from outrider.inference.backend import TokenBackend, Weights
from outrider.inference.engine import Engine
from outrider.inference.policy import Completion, Sampling
from outrider.models.adapter import Adapter
from outrider.models.model import LanguageModel


class Embedded(TokenBackend):
    """It holds one set of weights, so `load` ends the old ones' service. No call may be running then."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.model, self.window = model, model.window
        # A cache slot for each episode, as memory allows, and no waiting for those that are in tools.
        self.engine = Engine(model, max_batch=capacity, patience=0)
        self._layout: object = None

    def vet(self, weights: Weights) -> None:
        if weights.replaced:
            raise OutriderError("no trainer can replace the embedded engine's weights: upload an adapter")
        if weights.adapter and weights.adapter.base_fingerprint not in (None, self.model.base_fingerprint):
            raise OutriderError(f"the adapter was trained on other weights than {self.model.base} has")

    async def load(self, weights: Weights) -> None:
        # A cancelled call's last step may still be on the engine's thread.
        await self.engine.disconnect()
        if weights.adapter:
            await asyncio.to_thread(self._swap, weights.adapter)
        self.model.version = weights.version

    def reserve(self, episodes: int) -> None:
        self.engine.reserve(episodes)

    async def disconnect(self) -> None:
        await self.engine.disconnect()

    async def generate(self, prompt: Sequence[int], sampling: Sampling, weights: Weights) -> Completion:
        return await self.engine.generate(prompt, self._within_window(prompt, sampling))

    def _swap(self, adapter: Adapter) -> None:
        state = self.model.read_adapter(adapter.folder)
        layout = adapter.rank, adapter.alpha, adapter.rank_stabilised, adapter.layers, adapter.experts
        if layout == self._layout:
            self.model.set_adapter_state(state)
        else:
            self._layout = None
            self.model.replace_adapter(adapter.peft_config(), state)
            self._layout = layout
