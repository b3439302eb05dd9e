"""A local teacher, which says at each token of the student's own failed rollouts what it would write there.

Its likeliest tokens become targets, as a demonstration's are, each weighted by its probability. That is the
gradient of the KL from the teacher to the student, so the student also learns tokens that it never samples.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from outrider.core.errors import OutriderError
from outrider.devices import sizes, to_device
from outrider.inference.check import check_sampling
from outrider.inference.constraints import restrict
from outrider.models.loading import ModelInfo
from outrider.models.model import LanguageModel
from outrider.training.config import TrainConfig
from outrider.training.constrained import allowed_tokens
from outrider.training.packing import Pack, Row
from outrider.training.passes import read_targets
from outrider.training.tree_pass import pass_inputs

_LIKELIEST, _LEAST_CHANCE = 8, 0.01


class _Advice(NamedTuple):
    """The teacher's log-probability of the sampled token, and the probabilities of its own likeliest."""

    logprob: float
    chances: dict[int, float]


def check_teacher(name: str, student: ModelInfo | LanguageModel, config: TrainConfig) -> None:
    """Refuse a teacher that can't read the student's tokens, without reading its weights."""
    teacher = ModelInfo(name)
    if teacher.format.tokenizer.get_vocab() != student.format.tokenizer.get_vocab():
        raise OutriderError(
            f"the teacher {name} has other tokens than the model: choose one of the same family, or "
            "serve it and add --teacher-url"
        )
    longest = min(config.limits.max_context_tokens, student.window or config.limits.max_context_tokens)
    if teacher.window and teacher.window < longest:
        raise OutriderError(
            f"the teacher {name} reads {teacher.window:,} tokens: lower limits.max_context_tokens to that"
        )


class Teacher:
    """Only the first process has one."""

    def __init__(self, name: str, student: LanguageModel, config: TrainConfig) -> None:
        check_teacher(name, student, config)
        self._config, self._student = config, student
        self.model = model = LanguageModel(name, config.precision, str(student.device))
        # Two heads may be padded to different sizes.
        self._vocabulary = len(model.format.tokenizer)
        check_sampling(model)

    @torch.no_grad()
    def correct(self, rows: Sequence[Row]) -> tuple[list[Row], float]:
        """Return the rows with the teacher's targets added, and the student's KL from it for each token."""
        advice = read_targets(self.model, rows, self._config.pass_tokens, self._advise)
        taught, shortfalls = [], []
        for row, own in zip(rows, advice, strict=True):
            targets = []
            for target, (logprob, chances) in zip(row.targets, own, strict=True):
                shortfalls.append((target.sampled_logprob or 0.0) - logprob)
                shown = target._replace(sampled_logprob=None, advantage=self._config.rl.teacher_weight)
                targets.append(target)
                targets += (shown._replace(token=t, weight=p * target.weight) for t, p in chances.items())
            taught.append(Row(row.ids, targets))
        return taught, fmean(shortfalls)

    def _advise(self, pack: Pack) -> Iterator[_Advice]:
        model, targets = self.model, pack.targets
        allowed = allowed_tokens(self._student, [target.place for target in targets])
        inputs = pass_inputs(model, pack, np.array([target.source for target in targets]))
        rows = model.hidden(*inputs) if model.has_plain_head else model.logits(*inputs)
        head = model.network.get_output_embeddings().weight
        size = max(1, sizes(model.device).logits // len(head))
        for part in (slice(start, start + size) for start in range(0, len(targets), size)):
            logits = (rows[part] @ head.T if model.has_plain_head else rows[part]).float()
            logits = restrict(logits / self._config.rl.temperature, allowed[part])[:, : self._vocabulary]
            logprobs = logits.log_softmax(-1)
            tokens = to_device([min(t.token, self._vocabulary - 1) for t in targets[part]], model.device)
            sampled = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
            best = logprobs.topk(min(_LIKELIEST, logprobs.shape[1]))
            for logprob, ids, chances in zip(
                sampled, best.indices.tolist(), best.values.exp().tolist(), strict=True
            ):
                yield _Advice(
                    logprob, {t: p for t, p in zip(ids, chances, strict=True) if p >= _LEAST_CHANCE}
                )
