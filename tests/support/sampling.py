"""Asking the engine for many replies at once, and holding them against Transformers."""

import asyncio
import random

import torch
from support.models import stock_logprobs

from outrider.inference.policy import Sampling


def generate(engine, prompts, lengths=None, temperature=1.0):
    async def together():
        samplings = [
            Sampling(temperature, n, seed=seed) for seed, n in enumerate(lengths or [6] * len(prompts))
        ]
        return await asyncio.gather(*map(engine.generate, prompts, samplings))

    return asyncio.run(together())


def branching_prompts(seed, count=12):
    """Prompts that share prefixes of every length, with repeats and prefixes of one another."""
    dice, prompts = random.Random(seed), [[5]]
    while len(prompts) < count:
        stem = dice.choice(prompts)
        stem = stem[: dice.choice([len(stem), dice.randint(1, len(stem))])]
        prompts.append(stem + [dice.randrange(250) for _ in range(dice.choice([0, 1, 9, 150]))])
    return prompts


def assert_exact(stock, prompts, completions, temperature=1.0):
    for prompt, completion in zip(prompts, completions, strict=True):
        with torch.no_grad():
            expected = stock_logprobs(stock, prompt + completion.ids, len(prompt), temperature)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, rtol=1e-3, atol=1e-4)
