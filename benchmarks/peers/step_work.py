"""What both sides of `step.py` share: the environment, the line to the driver, and a step's measurements."""

import json
import os
import random
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from outrider import Environment, Episode, Reward, Task


class Synthetic(Environment):
    """The shape of a search episode for a random model: a prompt, replies, and results between them.

    Every group has signal, and rollouts share nothing but their prompt.
    """

    turns: int = 3
    result_tokens: int = 200
    max_turns = 1000

    def tasks(self, split: str) -> Iterator[Task]:
        for number in range(1024):
            yield Task(id=f"{split}{number}", prompt=_letters(160, "shared") + _letters(40, split, number))

    def user_reply(self, message: str) -> str | None:
        self.replies = getattr(self, "replies", 0) + 1
        return _letters(self.result_tokens, self.rollout, self.replies) if self.replies < self.turns else None

    def score(self, episode: Episode) -> Reward:
        return Reward(value=random.Random(repr(self.rollout)).random())


def _letters(count: int, *seed: object) -> str:
    return "".join(random.Random(repr(seed)).choices("abcdefghijklmnopqrstuvwxyz", k=count))


class Side:
    """One side's process. It answers each order on standard input with one line of JSON."""

    def __init__(self) -> None:
        self.given: dict[str, Any] = json.loads(sys.argv[1])
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        if gib := self.given["card_gib"]:
            import torch

            torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.mem_get_info()[1])

    @property
    def environment(self) -> tuple[type[Environment], dict[str, Any]]:
        if self.given["random"]:
            return Synthetic, {name: self.given[name] for name in ("turns", "result_tokens")}
        from outrider.envs.search import Search

        return Search, {name: self.given[name] for name in ("index", "questions") if self.given[name]}

    def answer(self, **fields: Any) -> None:
        if self._on_gpu and self.given["takes_turns"]:
            import torch

            torch.cuda.empty_cache()  # The other side needs the card's memory next.
        print(json.dumps(fields), file=self._answers)

    def next_order(self) -> dict[str, Any]:
        if not (line := sys.stdin.readline()):
            sys.exit(1)
        return json.loads(line)

    def clock(self) -> float:
        if self._on_gpu:
            import torch

            torch.cuda.synchronize()
        return time.perf_counter()

    def report_step(self, episodes: Sequence[Episode], seconds: float, sampling: float, tokens: int) -> None:
        if failed := [episode.error for episode in episodes if episode.error]:
            sys.exit(f"{len(failed)} episodes failed: {failed[0]}")
        groups = defaultdict(list)
        for episode in episodes:
            groups[episode.task_id].append(episode.reward.value)
        self.answer(
            tasks=list(groups),
            seconds=seconds,
            sampling_seconds=sampling,
            training_seconds=seconds - sampling,
            trained_tokens=tokens,
            episode_tokens=sum(len(span.ids) for episode in episodes for span in episode.spans),
            sampled_tokens=sum(episode.completion_tokens for episode in episodes),
            signal=fmean(max(rewards) - min(rewards) > 1e-5 for rewards in groups.values()),
            success=fmean(episode.reward.success for episode in episodes),
            turns=fmean(episode.turns for episode in episodes),
            peak_mib=self._peak_bytes() / 2**20,
        )

    @property
    def _on_gpu(self) -> bool:
        return self.given["device"].startswith("cuda")

    def _peak_bytes(self) -> int:
        if self._on_gpu:
            import torch

            return torch.cuda.max_memory_allocated()
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # There `getrusage` starts from the parent's peak.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
