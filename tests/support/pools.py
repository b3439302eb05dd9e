"""A pool that a blocking test can drive, on the loop that plays episodes."""

import asyncio
from contextlib import contextmanager

from outrider.inference.policy import Sampling
from outrider.inference.pool.backends import BackendSpec
from outrider.inference.pool.pool import Pool
from outrider.rollouts.event_loop import run_to_end


@contextmanager
def open_pool(model, *specs):
    pool = Pool(str(model), precision="fp32")
    try:
        for spec in specs:
            run_to_end(pool.add(BackendSpec(**spec)))
        yield pool
    finally:
        run_to_end(pool.close())


def generate(pool, prompt, temperature=1.0, max_tokens=6, **sampling):
    with pool.lease() as policy:
        return run_to_end(policy.generate(prompt, Sampling(temperature, max_tokens, **sampling)))


def publish(pool, version, adapter):
    run_to_end(pool.publish(version, adapter))


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
