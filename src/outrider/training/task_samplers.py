"""Which tasks a step plays. A sampler keeps nothing itself: all that it learns is in a `TaskMemory`."""

import math
import random
import re
import zlib
from bisect import bisect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from outrider.core.digest import derive_seed
from outrider.core.task import Task, prompt_text
from outrider.training.config import TrainConfig
from outrider.training.state import TaskMemory, Visit

Item = TypeVar("Item")


def shuffled(items: Sequence[Item], *seed: object) -> list[Item]:
    return random.Random(derive_seed(*seed)).sample(items, len(items))


def batch_at(items: Sequence[Item], size: int, number: int, *seed: object) -> list[Item]:
    """Return one of an endless run of batches. Each epoch covers every item, and no batch repeats one."""
    size = min(size, len(items))
    epoch, batch = divmod(number, math.ceil(len(items) / size))
    order = _order(len(items), *seed, epoch)
    return [items[order[(batch * size + offset) % len(order)]] for offset in range(size)]


@lru_cache(maxsize=1)
def _order(count: int, *seed: object) -> list[int]:
    return shuffled(range(count), *seed)


_DIMENSIONS = 1024
_PROMPTS_COUNTED = 8192
# Chinese and Japanese put no spaces between words, so there each character is one.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")


class PromptVectors:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = {task.id: task for task in tasks}
        counted = tasks[:: math.ceil(len(tasks) / _PROMPTS_COUNTED)]
        self._prompts = len(counted)
        self._prompts_with = Counter(word for task in counted for word in _words(task))
        self._vector = lru_cache(maxsize=_PROMPTS_COUNTED)(self._make_vector)

    def cosines(self, row_ids: Sequence[str], column_ids: Sequence[str]) -> NDArray[np.float32]:
        rows, columns = (np.stack([self._vector(id) for id in ids]) for ids in (row_ids, column_ids))
        products: NDArray[np.float32] = rows @ columns.T
        return products

    def _make_vector(self, task_id: str) -> NDArray[np.float32]:
        vector = np.zeros(_DIMENSIONS, np.float32)
        for word, count in _words(self._tasks[task_id]).items():
            # A random sign lets words that share a place cancel out on average.
            place, is_negative = divmod(zlib.crc32(word.encode()) % (2 * _DIMENSIONS), 2)
            rarity = math.log((1 + self._prompts) / (1 + self._prompts_with[word]))
            vector[place] += (-1) ** is_negative * (1 + math.log(count)) * rarity
        vector /= np.linalg.norm(vector) or 1
        return vector


def _words(task: Task) -> Counter[str]:
    return Counter(_WORD.findall(prompt_text(task).casefold()))


_NEIGHBOURS = 8
_MOST_COMPARED = 2048
_PRIORITY_FLOOR = 0.05
_LEAST_EXPLORED = 0.25
_RATIO_DECAY = 0.95


class UniformSampler:
    """Goes through every task in each epoch, in an order that the seed decides."""

    def __init__(self, tasks: Sequence[Task], config: TrainConfig) -> None:
        self._tasks, self._config = tasks, config
        self._order = lru_cache(maxsize=2)(lambda epoch: shuffled(tasks, config.seed, "rl", epoch))

    def draw(self, memory: TaskMemory, count: int, step: int, taken: Collection[str]) -> list[Task]:
        """Return `count` distinct tasks that this step has not `taken`, or all that are left."""
        drawn: dict[str, Task] = {}
        while len(drawn) < min(count, len(self._tasks) - len(taken)):
            epoch, position = divmod(memory.drawn, len(self._tasks))
            memory.drawn += 1
            if (task := self._order(epoch)[position]).id not in taken:
                drawn[task.id] = task
        return list(drawn.values())

    def observe(self, memory: TaskMemory, task_id: str, visit: Visit) -> None:
        """Take note of how a task's group went."""

    def describe(self, memory: TaskMemory) -> dict[str, float]:
        return {}


class LeepsSampler(UniformSampler):
    """After LEEPS: exploit tasks whose last group had signal, and explore those that look like them."""

    def __init__(self, tasks: Sequence[Task], config: TrainConfig) -> None:
        super().__init__(tasks, config)
        self._by_id, self._vectors = {task.id: task for task in tasks}, PromptVectors(tasks)

    def draw(self, memory: TaskMemory, count: int, step: int, taken: Collection[str]) -> list[Task]:
        # A resumed run may have lost tasks, as when their documents were deleted.
        memory.visits = {id: visit for id, visit in memory.visits.items() if id in self._by_id}
        dice = random.Random(derive_seed(self._config.seed, "leeps", memory.drawn))
        # Visits are in the order of time, so the task that has waited longest comes first.
        exploit = [id for id, visit in memory.visits.items() if visit.signal and id not in taken]
        rested = sum(step - memory.visits[id].step > self._config.rl.rest for id in exploit)
        share = memory.exploit_ratio / ((memory.exploit_ratio + memory.explore_ratio) or 1)
        wanted = math.floor(count * min(share, 1 - _LEAST_EXPLORED) + dice.random())
        others = {*exploit, *taken}
        explore = [id for id in self._by_id if id not in others]
        explored = self._explore(memory, explore, count - min(wanted, rested), dice)
        # Only when there is too little to explore is a task's rest cut short.
        drawn = exploit[: count - len(explored)] + explored
        memory.drawn += len(drawn)
        return [self._by_id[id] for id in drawn]

    def observe(self, memory: TaskMemory, task_id: str, visit: Visit) -> None:
        last = memory.visits.pop(task_id, None)
        memory.visits[task_id] = visit
        if last and last.signal:
            memory.exploit_ratio += (1 - _RATIO_DECAY) * (visit.signal - memory.exploit_ratio)
        else:
            memory.explore_ratio += (1 - _RATIO_DECAY) * (visit.signal - memory.explore_ratio)

    def describe(self, memory: TaskMemory) -> dict[str, float]:
        return {
            "exploit_ratio": memory.exploit_ratio,
            "explore_ratio": memory.explore_ratio,
            "exploit_pool": sum(visit.signal for visit in memory.visits.values()),
            "tried": len(memory.visits) / len(self._tasks),
        }

    def _explore(self, memory: TaskMemory, pool: list[str], count: int, dice: random.Random) -> list[str]:
        candidates = dice.sample(pool, min(len(pool), max(count, _MOST_COMPARED)))
        # A task whose own last group was equal says more of itself than its neighbours do.
        untried = [id for id in candidates if id not in memory.visits]
        promise = dict(zip(untried, self._chances_of_signal(memory, untried), strict=True))
        # The first to arrive in a race of exponential times are a weighted sample without replacement.
        candidates.sort(key=lambda id: dice.expovariate(_PRIORITY_FLOOR + promise.get(id, 0.0)))
        return candidates[:count]

    def _chances_of_signal(self, memory: TaskMemory, ids: Sequence[str]) -> list[float]:
        tried = list(islice(reversed(memory.visits), _MOST_COMPARED))
        if not ids or not tried:
            return [memory.explore_ratio] * len(ids)
        # Rounded, so that the order of a sum's terms can't choose between equally near neighbours.
        cosines = self._vectors.cosines(ids, tried).astype(float).round(4)
        nearest = np.argsort(-cosines, axis=1, kind="stable")[:, :_NEIGHBOURS]
        weights = np.take_along_axis(cosines, nearest, axis=1).clip(min=0)
        total = weights.sum(axis=1)
        outcomes = np.array([(memory.visits[id].success, memory.visits[id].signal) for id in tried])
        success, signal = (weights[..., None] * outcomes[nearest]).sum(axis=1).T / total.clip(min=1e-9)
        size = self._config.rl.group_size
        mixed = (1 - success**size - (1 - success) ** size).clip(min=0)
        # Neighbours that always pass and always fail look mixed together, so their own signal counts too.
        chances: list[float] = np.where(total > 0, (mixed + signal) / 2, memory.explore_ratio).tolist()
        return chances


SAMPLERS = {"uniform": UniformSampler, "leeps": LeepsSampler}
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def environment_of(task_id: str) -> str:
    """Name a task's environment in a mixture."""
    return task_id.partition("/")[0]


def mixed(tasks: Sequence[Task], weights: Mapping[str, float], *seed: object) -> list[Task]:
    """Shuffle tasks. In a mixture, each start of the order follows the weights while the tasks last."""
    order, counts = shuffled(tasks, *seed), Counter[str]()

    def turn(task: Task) -> float:
        counts[name := environment_of(task.id)] += 1
        return (counts[name] - 0.5) / weights[name]

    return sorted(order, key=turn) if weights else order


class MixedSampler(UniformSampler):
    """Shares a step's tasks among environments by their weights. Each draws with a sampler of its own."""

    def __init__(self, tasks: Sequence[Task], config: TrainConfig) -> None:
        sampler, self._weights = SAMPLERS[config.rl.task_sampler], config.mixture
        self._samplers = {
            name: sampler([task for task in tasks if environment_of(task.id) == name], config)
            for name in self._weights
        }

    def draw(self, memory: TaskMemory, count: int, step: int, taken: Collection[str]) -> list[Task]:
        names, bounds = [*self._weights], [*accumulate(self._weights.values())]
        # These multiples spread evenly, so every stretch of draws is close to the weights.
        places = (number * _GOLDEN_RATIO % 1 for number in range(memory.drawn, memory.drawn + count))
        counts = Counter(names[bisect(bounds, place * bounds[-1])] for place in places)
        memory.drawn += count
        drawn = []
        for name, share in counts.items():
            own = memory.environments.setdefault(name, TaskMemory())
            drawn += self._samplers[name].draw(
                own, share, step, {id for id in taken if environment_of(id) == name}
            )
        return drawn

    def observe(self, memory: TaskMemory, task_id: str, visit: Visit) -> None:
        name = environment_of(task_id)
        self._samplers[name].observe(memory.environments[name], task_id, visit)

    def describe(self, memory: TaskMemory) -> dict[str, float]:
        return {
            f"{key}/{name}": value
            for name, own in memory.environments.items()
            for key, value in self._samplers[name].describe(own).items()
        }
