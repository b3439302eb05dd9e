"""A base model in 4 bits, as QLoRA has it: NF4, by bitsandbytes. The embeddings and the head stay whole."""

from typing import Any

import torch
from torch import Tensor, nn

from outrider.core.errors import OutriderError
from outrider.models.architectures import decoder_layers

BYTES_PER_WEIGHT = 0.5 + 4 / 64
"""Each block of 64 weights has a scale in fp32."""


def quantise(network: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Send the linear layers to the device one by one, so that it never holds more than one whole."""
    try:
        from bitsandbytes.nn import Linear4bit, Params4bit
    except ImportError:
        raise OutriderError("4 bits need bitsandbytes: run `pip install '.[4bit]'` in a clone") from None

    for parent, name in quantisable(network):
        whole = getattr(parent, name)
        small: Any = Linear4bit(whole.in_features, whole.out_features, False, dtype, device="meta")
        small.weight = Params4bit(whole.weight.data, compress_statistics=False, quant_type="nf4").to(device)
        small.bias = whole.bias
        # On some processors it would repack the weights for inference, after which they give no gradient.
        small.support_avx512bf16_for_cpu = False
        parent.set_submodule(name, small.eval())


def quantisable(network: Any) -> list[tuple[nn.Module, str]]:
    return [
        (parent, name)
        for layer in decoder_layers(network)
        for parent in layer.modules()
        for name, child in parent.named_children()
        if type(child) is nn.Linear
    ]


def is_quantised(linear: Any) -> bool:
    return hasattr(getattr(linear, "weight", None), "quant_state")


def compute_dtype(linear: Any) -> Any:
    return linear.compute_dtype if is_quantised(linear) else linear.weight.dtype


def weight_of(linear: Any) -> Any:
    if not is_quantised(linear):
        return linear.weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(linear.weight.data, linear.weight.quant_state)


def multiply(x: Tensor, linear: Any, out: Tensor) -> None:
    """Write the product with the layer's weight. For few rows, bitsandbytes reads only the 4 bits."""
    if is_quantised(linear):
        from bitsandbytes import matmul_4bit

        out.copy_(matmul_4bit(x, linear.weight.data, linear.weight.quant_state))
    else:
        torch.mm(x, linear.weight.T, out=out)
