"""The order of tasks and demonstrations: a function of the seed, so resuming skips and repeats nothing."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

from outrider.core.digest import derive_seed

Item = TypeVar("Item")


def shuffled(items: Sequence[Item], *seed: object) -> list[Item]:
    return random.Random(derive_seed(*seed)).sample(items, len(items))


def batch_at(items: Sequence[Item], size: int, number: int, *seed: object) -> list[Item]:
    """Return one of an endless run of batches. Each epoch covers every item, and no batch repeats one."""
    size = min(size, len(items))
    epoch, batch = divmod(number, math.ceil(len(items) / size))
    order = shuffled(items, *seed, epoch)
    return [order[(batch * size + offset) % len(order)] for offset in range(size)]
