"""A Transformers model on its device: the weights that sampler and trainer share, and the passes over them.

There are three paths. The fused one is for Llama and Qwen models with LoRA. The generic one runs the stock
modules with our attention and LoRA. Both are fast: they take a flat row of tokens, or if a layer is
recurrent, a batch of rows. The plain one is all stock.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from outrider.devices import Precision, can_hold_twice, choose_dtype, open_device, to_device
from outrider.models import architectures, attention
from outrider.models.attention import AttentionPlan, Layout, StatesOnly
from outrider.models.fused.layers import FusedNetwork, can_fuse
from outrider.models.fused.projections import FusedAdapters
from outrider.models.loading import ModelSource, Yarn, loading
from outrider.models.quantised import quantise
from outrider.models.weights import TunableModel

logger = logging.getLogger(__name__)

RECOMPUTE_ABOVE = 4096
Numbers = Sequence[int] | np.ndarray | Tensor


class LanguageModel(TunableModel):
    """Loads a hub name, a model folder, a PEFT adapter's folder, or a run.

    One that is to be `sharded` waits on the CPU, since it may not fit its device whole. `template` holds
    options of its chat template.
    """

    def __init__(
        self,
        source: str | Path,
        precision: Precision = "auto",
        device: str = "auto",
        yarn: Yarn | None = None,
        sharded: bool = False,
        template: Mapping[str, Any] | None = None,
    ) -> None:
        self.device, self.is_sharded, self.is_quantised = open_device(device), sharded, precision == "4bit"
        self.recompute_above = RECOMPUTE_ABOVE
        """A longer training pass keeps only each layer's input, and computes the rest twice."""
        self.longest_pass: int | None = None
        """A longer training pass is split, as far as its episodes allow."""
        self.run_pass: Callable[[Callable[[], Tensor]], Tensor] = lambda work: work()
        """Whatever reads the weights runs inside this. Sharding replaces it with one that gathers them."""
        self.is_fast = self.is_checked = False
        self._fused: FusedNetwork | None = None
        self._adapters: FusedAdapters | None = None
        self._layout: Layout | None = None
        found = ModelSource(source, yarn, template)
        with loading(source):
            super().__init__(found, choose_dtype(precision, self.device))
            if self.is_quantised:
                quantise(self.network, self.dtype, self.device)
            if not sharded:
                self.network.to(self.device)
            self._stock_attention: str = self.network.config.get_text_config()._attn_implementation
            self._choose_path()
            if found.adapter:
                self._attach(LoraConfig.from_pretrained(str(found.adapter)))
                self.load_adapter(found.adapter)

    @property
    def number_format(self) -> str:
        return f"{self.dtype}{' over 4 bits' if self.is_quantised else ''}"

    @property
    def shares_prefixes(self) -> bool:
        """Whether a pass can be a prefix tree in one flat row."""
        return self.is_fast and not self.is_recurrent

    def hidden(self, ids: Numbers, positions: Numbers, keep: Numbers, plan: AttentionPlan) -> Tensor:
        """Return what a plain head reads, at the indexes in `keep` of all the tokens laid end to end.

        The tokens are a flat row or, unless the model `shares_prefixes`, a batch of rows.
        """
        tokens, places, rows = (to_device(part, self.device) for part in (ids, positions, keep))
        if self._fused and self.is_fast:
            return self._fused.hidden(tokens, places, rows, plan, len(tokens) > self.recompute_above)
        output = self._run_stock(self.network.model, tokens, places, plan)
        return take_rows(output.last_hidden_state.flatten(0, 1), rows)

    def logits(self, ids: Numbers, positions: Numbers, keep: Numbers, plan: AttentionPlan) -> Tensor:
        """Take what `hidden` takes, and return the logits."""
        if self._fused and self.is_fast:
            return self._fused.logits(self.hidden(ids, positions, keep, plan))
        tokens, places, rows = (to_device(part, self.device) for part in (ids, positions, keep))
        if tokens.dim() == 1 and self._can_keep_logits:
            output = self._run_stock(self.network, tokens, places, plan, logits_to_keep=rows)
            logits: Tensor = output.logits[0]
            return logits
        return take_rows(self._run_stock(self.network, tokens, places, plan).logits.flatten(0, 1), rows)

    def last_logits(self, ids: Tensor, positions: Tensor, plan: AttentionPlan, states: StatesOnly) -> Tensor:
        """Go on from recurrent states with a batch of rows, and return the logits after each."""
        output = self._run_stock(self.network, ids, positions, plan, cache=states, logits_to_keep=1)
        logits: Tensor = output.logits[:, -1]
        return logits

    @torch.no_grad()
    def layout(self) -> Layout:
        if self._layout is None:
            layout = Layout(StatesOnly(config=self.network.config) if self.is_recurrent else None)
            if layout.states is None:
                self.logits([0], [0], [0], layout)
            else:
                first = to_device([[0]], self.device)
                self.last_logits(first, first, layout, layout.states)
            self._layout = layout
        return self._layout

    def _run_stock(
        self, module: Any, ids: Tensor, positions: Tensor, plan: AttentionPlan, **more: Any
    ) -> Any:
        if self.is_fast:
            more |= {"position_ids": torch.atleast_2d(positions), "plan": plan, "windows": self._windows}
            if self._adapters:
                self._adapters.projections.prepare(sampling=not torch.is_grad_enabled())
        with self._recomputing(ids.numel()):
            return module(input_ids=torch.atleast_2d(ids), use_cache="cache" in more, **more)

    @contextmanager
    def _recomputing(self, tokens: int) -> Iterator[None]:
        """Checkpoint the stock layers in a long pass, by the attributes that Transformers documents for it.

        Its switch for the whole model needs training mode, which would turn dropout on too.
        """
        is_long = tokens > self.recompute_above and torch.is_grad_enabled()
        layers = architectures.decoder_layers(self.network) if is_long else []
        for layer in layers:
            layer.gradient_checkpointing = layer.training = True
            layer._gradient_checkpointing_func = partial(_checkpointed, layer)
        try:
            yield
        finally:
            for layer in layers:
                layer.gradient_checkpointing = layer.training = False
                del layer._gradient_checkpointing_func

    def weights_changed(self) -> None:
        super().weights_changed()
        if fused := self._fused or self._adapters:
            fused.projections.is_current = False

    @contextmanager
    def plainly(self) -> Iterator[None]:
        """Take the plain path for a while. No other thread may use the model meanwhile."""
        was_fast = self.is_fast
        self._set_fast(False)
        try:
            yield
        finally:
            self._set_fast(was_fast)

    def leave_fast_path(self, reason: str) -> None:
        logger.warning("%s takes the slower, plain path, because %s.", self.base, reason)
        self._set_fast(False)
        self._layout_changed()

    def _set_fast(self, is_fast: bool) -> None:
        if is_fast != self.is_fast and architectures.attending_layers(self.network):
            self.network.set_attn_implementation(attention.NAME if is_fast else self._stock_attention)
        if self._adapters:
            self._adapters.switch(is_fast)
        self.is_fast = is_fast

    def _choose_path(self) -> None:
        network = self.network
        self.is_recurrent = architectures.recurrent_layers(network) > 0
        self.has_plain_head = architectures.has_plain_head(network)
        self._can_keep_logits = network._supports_logits_to_keep()
        if reason := architectures.plain_path_reason(network, self.device, self.is_sharded):
            self.leave_fast_path(reason)
        else:
            self._windows = architectures.windows(network)
            self._set_fast(True)
            self._fuse()

    def _layout_changed(self) -> None:
        super()._layout_changed()
        self._fuse()

    def _fuse(self) -> None:
        if self._adapters:
            self._adapters.switch(False)
        self._fused = self._adapters = None  # Their copy of the weights goes first.
        if not self.is_fast or self.is_sharded:
            return
        size = sum(weight.nbytes for name, weight in self.network.named_parameters() if "lora_" not in name)
        merged = not self.is_quantised and can_hold_twice(size, self.device)
        if can_fuse(self.network):
            self._fused = FusedNetwork(self.network, merged)
        else:
            self._adapters = FusedAdapters(self.network, merged)
            self._adapters.switch(True)


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Rows may repeat. Each device has its own operator whose backward pass adds them up in a fixed order."""
    return tensor[rows] if tensor.is_cuda else tensor.index_select(0, rows)


def _checkpointed(layer: torch.nn.Module, forward: Callable[..., Any], *inputs: Any) -> Any:
    layer.training = False  # The flag has brought the layer here, and some read it for their dropout.
    return checkpoint(forward, *inputs, use_reentrant=False)
