"""Prefill, decoding and training rates, as shares of what the machine's matrix-multiply rate allows.

    python benchmarks/rates.py [--model MODEL] [--length 300] [--json]
    python benchmarks/rates.py --growth

A token costs two operations for each weight of the layers, and twice that to train. Attention, the head, the
adapter and the optimizer take time and earn no credit. Each round times the multiply again, since a shared
machine's speed drifts. `--growth` gives a step's memory at one episode length and at ten times it.
"""

import argparse
import json
import multiprocessing
import random
import re
import time
from pathlib import Path
from statistics import median

import library_defaults  # noqa: F401
import torch

from outrider.inference.decoding import Stream, make_decoder
from outrider.models import DEFAULT_MODEL
from outrider.models.model import LanguageModel
from outrider.models.native import kernels_for
from outrider.training.config import TrainConfig
from outrider.training.loss import imitate
from outrider.training.optimizer import Optimizer
from outrider.training.packing import Row, Target, pack_rows

EPISODES, STREAMS, DECODED = 6, 24, 8
SAMPLED_SHARE = 6


def seconds(model, work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def multiply_rate(model):
    """Operations a second, for a large square product, by the faster of PyTorch's two libraries."""
    size = 2048 if model.device.type == "cpu" else 8192
    x, weight, out = torch.randn(3, size, size, device=model.device).to(model.dtype)
    ways = [lambda: torch.mm(x, weight.T, out=out)]
    has_onednn = x.is_cpu and torch.backends.mkldnn.is_available()
    if has_onednn and (x.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        ways.append(lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return 2 * size**3 / min(median(seconds(model, way) for _ in range(5)) for way in ways)


def episodes(model, count, length, dice):
    """Token lists that share nothing, so that every token is computed."""
    return [[dice.randrange(model.network.config.vocab_size) for _ in range(length)] for _ in range(count)]


def train(model, optimizer, sequences):
    rows = [
        Row(
            ids,
            [Target(at, ids[at - 1], 0, 1, 1 / len(ids)) for at in range(len(ids) - 1, 0, -SAMPLED_SHARE)],
        )
        for ids in sequences
    ]
    imitate(model, pack_rows(rows, TrainConfig().pass_tokens), len(rows))
    optimizer.step(0.0)


def start(decoder, sequences, running):
    streams = [Stream(list(ids), len(ids) + DECODED + 1) for ids in sequences]
    assert decoder.room(streams, running, STREAMS) >= len(streams)
    decoder.prefill(streams, running)
    running += streams


def decode(decoder, running, steps):
    for _ in range(steps):
        for number, stream in enumerate(running):
            stream.tokens.append(number)
        decoder.decode(running)


def measure(model, length=300, rounds=3):
    weights = model.network.named_parameters()
    cost = 2 * sum(
        w.numel() for name, w in weights if w.dim() == 2 and not re.search("lora_|embed|head", name)
    )
    dice, optimizer, found = (
        random.Random(0),
        Optimizer(model, 1.0),
        {"prefill": [], "decode": [], "training": []},
    )
    multiplies = [multiply_rate(model)]

    def record(stage, tokens, taken, work=1):
        multiplies.append(multiply_rate(model))
        found[stage].append((tokens / taken, work * cost * tokens / taken / (sum(multiplies[-2:]) / 2)))

    train(model, optimizer, episodes(model, EPISODES, length, dice))
    for _ in range(rounds):
        sequences = episodes(model, EPISODES, length, dice)
        record("training", EPISODES * length, seconds(model, train, model, optimizer, sequences), work=2)
    with torch.no_grad():
        decoder, running = make_decoder(model, 8 << 30), []
        start(decoder, episodes(model, EPISODES, length, dice), running)
        for _ in range(rounds):
            sequences = episodes(model, (STREAMS - EPISODES) // rounds, length, dice)
            record("prefill", len(sequences) * length, seconds(model, start, decoder, sequences, running))
        decode(decoder, running, 1)
        for _ in range(rounds):
            steps = DECODED // rounds
            record("decode", steps * len(running), seconds(model, decode, decoder, running, steps))
    return {
        "matmul_gflops": median(multiplies) / 1e9,
        "native_kernels": kernels_for(torch.zeros(1, dtype=model.dtype, device=model.device)) is not None,
        **{
            stage: {
                "tokens_per_second": median(rate for rate, _ in each),
                "share": median(share for _, share in each),
                "shares": [share for _, share in each],
            }
            for stage, each in found.items()
        },
    }


def load(name, precision):
    model = LanguageModel(name, precision)
    model.add_adapter(16, 32, 0)
    return model


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def step_memory(name, precision, length):
    """Sample and train a group of two that parts halfway. Return the peak, and that of a trivial step."""
    model, peaks = load(name, precision), []
    for size in 4, length:
        first, second = episodes(model, 2, size, random.Random(0))
        sequences = [first, first[: size // 2] + second[size // 2 :]]
        with torch.no_grad():
            start(decoder := make_decoder(model, 8 << 30), sequences, running := [])
            decode(decoder, running, 2)
        del decoder
        train(model, Optimizer(model, 1.0), sequences)
        peaks.append(resident_mib("VmHWM"))
    return {"length": length, "peak_mib": peaks[1], "above_a_trivial_step_mib": peaks[1] - peaks[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--length", type=int, default=300, help="tokens in an episode")
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if given.growth:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            cases = [(given.model, given.precision, times * given.length) for times in (1, 10)]
            result = pool.starmap(step_memory, cases, chunksize=1)
    else:
        result = measure(load(given.model, given.precision), given.length)
    print(json.dumps(result, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
