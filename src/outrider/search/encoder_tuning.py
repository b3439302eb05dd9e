"""Tuning the ranker and the reader, each within a budget of tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple

import torch
from tokenizers import Encoding
from torch import Tensor

from outrider.core.progress import Progress
from outrider.corpus.answering.candidates import Candidate
from outrider.corpus.answering.pipeline import Pipeline
from outrider.corpus.encoders import Encoder, Ranker, Reader, passage_tokens, span_logits
from outrider.corpus.questions.evidence import fold
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.wording import vary
from outrider.search.examples import SPAN_KINDS, Example

_PASSES = 2
_RIVALS, _HARD_RIVALS = 3, 8
_NO_ANSWER_SHARE = 0.25
_RATE, _NEW_HEAD_SCALE = 1e-4, 100


class Lesson(NamedTuple):
    """Inputs, and the loss of what the model makes of them."""

    inputs: list[Encoding]
    loss: Callable[[list[Tensor]], Tensor]


def tune_ranker(
    ranker: Ranker,
    pipeline: Pipeline,
    examples: Sequence[Example],
    tokens: int,
    dice: Random,
    progress: Progress,
) -> int:
    """Teach it to put evidence above 0, and the first stage's other picks below. Return the tokens."""

    def lesson(example: Example) -> Lesson | None:
        shortlist = _in_order(pipeline, example)
        right = [c for ids in example.evidence for c in _first(c for c in shortlist if c.passage.id in ids)]
        wrong = [each for each in shortlist if not example.holds(each.passage.id)]
        if not wrong or (example.evidence and not right):
            return None
        hard = wrong[1:_HARD_RIVALS]
        rivals = [wrong[0], *dice.sample(hard, min(len(hard), _RIVALS - 1 - (not right)))]
        query = vary(example.naming.query, (), dice)
        inputs = [ranker.encode(query, each.text()) for each in (*right, *rivals)]
        return Lesson(inputs, lambda scores: _ranking_loss(torch.stack(scores), len(right)))

    lessons = _within_budget(lesson, examples, tokens, dice)
    return _train(ranker.encoder, lessons, lambda out: out.logits[:, 0], 4, progress, "Tuning the ranker")


def tune_reader(
    reader: Reader,
    pipeline: Pipeline,
    examples: Sequence[Example],
    tokens: int,
    dice: Random,
    progress: Progress,
) -> int:
    """Teach it the spans of the user's answers, and to point at nothing where there is none."""

    def lesson(example: Example) -> Lesson | None:
        question = example.question
        shortlist = _in_order(pipeline, example)
        stating = (
            c for c in shortlist if example.holds(c.passage.id) and copy_answer(question, c.passage.text)
        )
        if question.kind == "absent":
            chosen = shortlist[:1]
        elif dice.random() < _NO_ANSWER_SHARE:
            silent = [c for c in shortlist[:_HARD_RIVALS] if not copy_answer(question, c.passage.text)]
            # Of several documents, one only leads to the answer. A lone one states it, in some spelling.
            silent = [c for c in silent if len(example.evidence) > 1 or not example.holds(c.passage.id)]
            chosen = sorted(silent, key=lambda each: not example.holds(each.passage.id))[:1]
        else:
            chosen = _first(stating)
        if not chosen:
            return None
        text = chosen[0].lines()
        encoding = reader.encode(vary(example.naming.query, (), dice, 0.2), text)
        if (target := _answer_tokens(example, text, encoding)) is None:
            return None
        return Lesson([encoding], lambda rows: _span_loss(rows[0][:, : len(encoding)], target))

    # Where no answer is a span, the reader is never asked.
    if not any(each.question.kind in SPAN_KINDS for each in examples):
        return 0
    read = [each for each in examples if each.question.kind in (*SPAN_KINDS, "absent")]
    return _train(
        reader.encoder,
        _within_budget(lesson, read, tokens, dice),
        span_logits,
        8,
        progress,
        "Tuning the reader",
    )


def _in_order(pipeline: Pipeline, example: Example) -> list[Candidate]:
    """Order all of an example's passages as the first stage does."""
    ordered, _ = pipeline.shortlist(example.naming, example.pool, len(example.pool.candidates))
    return [candidate for candidate, _ in ordered]


def _first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return list(islice(candidates, 1))


def _ranking_loss(scores: Tensor, right: int) -> Tensor:
    rivals = torch.cat([scores[right:], scores.new_zeros(1)]).logsumexp(0)
    wins = torch.nn.functional.softplus(rivals - scores[:right]).sum() / max(right, 1)
    return wins + 0.5 * rivals


def _span_loss(logits: Tensor, target: tuple[int, int]) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, torch.tensor(target, device=logits.device))


def _answer_tokens(example: Example, text: str, encoding: Encoding) -> tuple[int, int] | None:
    """Find the answer's first and last tokens, within the quoted evidence if it stands in several places."""
    spelled = example.evidence and copy_answer(example.question, text)
    if not spelled:
        return 0, 0
    places = [at for at in range(len(text)) if text.startswith(spelled, at)]
    places.sort(key=lambda at: at < text.find("\n"))
    quotes = [fold(quote) for quote in example.question.evidence]

    def is_quoted(at: int) -> bool:
        around = text[max(0, at - 12) : at + len(spelled)], text[at : at + len(spelled) + 12]
        return any(fold(part) in quote for part in around for quote in quotes)

    start = next(filter(is_quoted, places), places[0])
    offsets = encoding.offsets
    inside = [
        at
        for at in passage_tokens(encoding)
        if offsets[at][1] > start and offsets[at][0] < start + len(spelled)
    ]
    return (inside[0], inside[-1]) if inside else None


def _within_budget(
    lesson_of: Callable[[Example], Lesson | None], examples: Sequence[Example], tokens: int, dice: Random
) -> list[Lesson]:
    lessons = []
    for example in (each for _ in range(_PASSES) for each in dice.sample(examples, len(examples))):
        if lesson := lesson_of(example):
            tokens -= sum(map(len, lesson.inputs))
            if tokens < 0:
                break
            lessons.append(lesson)
    return lessons


def _train(
    encoder: Encoder,
    lessons: Sequence[Lesson],
    output: Callable[[Any], Tensor],
    batch_size: int,
    progress: Progress,
    label: str,
) -> int:
    """Train the upper half of the layers, with no dropout: so few passes do not overfit."""
    model = encoder.model
    layers = next(each for each in model.base_model.modules() if isinstance(each, torch.nn.ModuleList))
    model.base_model.requires_grad_(False)
    layers[len(layers) // 2 :].requires_grad_(True)
    body = [weights for weights in layers.parameters() if weights.requires_grad]
    head = [
        weights for name, weights in model.named_parameters() if not name.startswith(model.base_model_prefix)
    ]
    groups = [
        {"params": body, "scale": 1},
        {"params": head, "scale": _NEW_HEAD_SCALE if encoder.has_new_head else 1},
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    for start in range(0, len(lessons), batch_size):
        progress(label, start, len(lessons))
        batch, done = lessons[start : start + batch_size], start / len(lessons)
        rows = _outputs(encoder, [each for lesson in batch for each in lesson.inputs], output)
        sum(lesson.loss(list(islice(rows, len(lesson.inputs)))) / batch_size for lesson in batch).backward()  # type: ignore[union-attr]
        torch.nn.utils.clip_grad_norm_([*body, *head], 1.0)
        for group in optimizer.param_groups:
            group["lr"] = group["scale"] * _RATE * min(0.1 + 15 * done, 1, 1.5 * (1 - done))
        optimizer.step()
        optimizer.zero_grad()
    progress(label, len(lessons), len(lessons))
    return sum(len(each) for lesson in lessons for each in lesson.inputs)


def _outputs(
    encoder: Encoder, inputs: Sequence[Encoding], output: Callable[[Any], Tensor]
) -> Iterator[Tensor]:
    """Run inputs of like length together, since a CPU pays for padding."""
    order = sorted(range(len(inputs)), key=lambda at: len(inputs[at]))
    size = 3 if encoder.device.type == "cpu" else len(inputs)
    parts = (order[start : start + size] for start in range(0, len(order), size))
    rows = {
        at: row
        for part in parts
        for at, row in zip(part, output(encoder.forward([inputs[at] for at in part])), strict=True)
    }
    return (rows[at] for at in range(len(inputs)))
