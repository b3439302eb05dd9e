"""Compile the Triton kernels for several cards, with no card, and check that each fits its shared memory.

    python benchmarks/kernel_builds.py [--cards h100 rtx4090]

The tests run the kernels in an interpreter, which accepts some code that the compiler refuses.
"""

import argparse
import sys
import time
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from outrider.models.attention import Attended, Layer
from outrider.models.cuda import attention, elementwise

CARDS = {"h100": (90, 232_448), "a100": (80, 166_912), "rtx4090": (89, 101_376), "b200": (100, 232_448)}
"""Compute capability, and the bytes of shared memory that a block may have."""
HEADS = [
    (torch.bfloat16, 128, Layer(0)),
    (torch.bfloat16, 64, Layer(0, window=4096)),
    (torch.bfloat16, 256, Layer(0, window=512, softcap=50.0)),
    (torch.bfloat16, 512, Layer(0)),
    (torch.float32, 128, Layer(0)),
    (torch.float32, 256, Layer(0)),
]


def call_attention(dtype, width, layer):
    query, key = torch.zeros(2, 200, 4, width, dtype=dtype), torch.zeros(2, 200, width, dtype=dtype)
    tree, given = attention.Tree(torch.full([200], 200), torch.arange(200)), (query, key, key, query)
    tree.attend_backward(layer, Attended(*given, tree.attend(layer, *given)), query)
    for decoding in False, True:
        attention.attend_cache(layer, *given, torch.zeros(3, 4, dtype=torch.long), decoding)


def call_the_rest():
    x, factor = torch.zeros(8, 2560, dtype=torch.bfloat16), torch.zeros(8)
    heads = x.view(8, 5, 4, 128).transpose(0, 1)
    elementwise.normalise(x, 1e-6, x, factor)
    elementwise.normalise_backward(x, x, factor, x)
    elementwise.cross_entropy(x, factor.long(), 1.0)
    for backward in False, True:
        elementwise.gate(x, x, backward)
        for norm, normed in (None, None), ((x, 1e-6), (x, factor)):
            elementwise.turn(heads, heads, (x, x), norm, normed, backward)


def build_for(card):
    """Return whether every kernel fits."""
    (capability, memory), fits = CARDS[card], []
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: card, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )

    def build(kernel, grid, *arguments, **constants):
        began = time.perf_counter()
        shared = kernel.warmup(*arguments, grid=grid, **constants).metadata.shared
        fits.append(shared <= memory)
        shape = f"{arguments[0].dtype} {constants.get('WIDTH', '')}"
        verdict = "fits" if fits[-1] else "TOO LARGE"
        seconds = time.perf_counter() - began
        print(f"{card} {kernel.__name__} {shape}: {shared:,} bytes, {verdict}, {seconds:.1f} s")

    attention.launch = elementwise.launch = build
    call_the_rest()
    for head in HEADS:
        call_attention(*head)
    return all(fits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    sys.exit(not all(list(map(build_for, parser.parse_args().cards))))
