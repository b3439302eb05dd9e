"""The number format that this processor multiplies fastest."""

import torch


def best_dtype() -> torch.dtype:
    """Choose bf16 where it is built in. Emulated, it is about three times slower than fp32."""
    # Asking oneDNN is not enough: it also says yes where it would emulate.
    features = torch.cpu.get_capabilities()
    return torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32
