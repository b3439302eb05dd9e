"""The small pretrained encoders: the embedder, the ranker and the reader. Only this module loads torch."""

import re
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from transformers import AutoModel, AutoModelForQuestionAnswering, AutoModelForSequenceClassification

from outrider.core.errors import OutriderError, explain
from outrider.corpus.language import ENGLISH, models_for
from outrider.corpus.retrieval.terms import terms, word_terms
from outrider.corpus.values import FINDERS
from outrider.devices import best_dtype, named_device
from outrider.process import set_library_defaults

T = TypeVar("T")
_REMEMBERED = 200_000
_MOST_THREADS = 8
"""More would wait for the interpreter."""
_loading = threading.RLock()

_EMBEDDER_TOKENS = 254

_RANKER_TOKENS, _QUERY_TOKENS = 320, 96

_READER_TOKENS, _QUESTION_TOKENS = 380, 64
_LONGEST_SPAN, _LIKELY_SPANS = 24, 40
_SHOUTED = re.compile(r"\b(?:[A-Z]{1,30}[ ,.;()-]{1,3}){4,}")


class Encoder:
    """A model and its tokenizer. Threads may share one, unless it is being tuned."""

    def __init__(self, kind: Any, name: str | Path, *, tunable: bool = False, **settings: Any) -> None:
        set_library_defaults()
        self.device = named_device()
        dtype = torch.float32 if tunable or self.device.type == "cpu" else best_dtype(self.device)
        transformers.logging.disable_progress_bar()
        with _loading:
            _threads()
            verbosity = transformers.logging.get_verbosity()
            transformers.logging.set_verbosity_error()  # A new head is reported at length.
            try:
                self._pretrained = transformers.AutoTokenizer.from_pretrained(name)
                self.model, report = kind.from_pretrained(
                    name, dtype=dtype, use_safetensors=True, output_loading_info=True, **settings
                )
            except (OSError, ValueError) as error:
                raise OutriderError(
                    f"can't load {name} ({explain(error)}): check the name, and that the hub can be reached"
                ) from None
            finally:
                transformers.logging.set_verbosity(verbosity)
        self.has_new_head = bool(report["missing_keys"])
        # A copy with no settings left over from calls, so that threads can share it.
        self.tokenizer = Tokenizer.from_str(self._pretrained.backend_tokenizer.to_str())
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = True  # A document's "[SEP]" stays text.
        self.model.to(self.device).eval()
        if not tunable and self.device.type == "cpu":
            _to_int8(self.model)

    def encode(self, text: str, pair: str | None = None, *, tokens: int, first_tokens: int = 0) -> Encoding:
        """Cut the input to about `tokens`, of which the first text of a pair has at most `first_tokens`."""
        first = self._piece(text, first_tokens or tokens)
        second = None if pair is None else self._piece(pair, tokens - len(first))
        return self.tokenizer.post_process(first, second)

    def forward(self, encodings: Sequence[Encoding]) -> Any:
        width = max(map(len, encodings))

        def padded(field: str, filler: int = 0) -> Tensor:
            rows = [getattr(each, field) + [filler] * (width - len(each)) for each in encodings]
            return torch.tensor(rows, device=self.device)

        inputs = {"input_ids": padded("ids", self._pretrained.pad_token_id or 0)}
        if min(map(len, encodings)) < width:
            inputs["attention_mask"] = padded("attention_mask")
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded("type_ids")
        return self.model(**inputs)

    def run(self, encodings: Sequence[Encoding], output: Callable[[Any], Tensor]) -> list[Tensor]:
        """Return each input's row of an output, which may end in padding.

        On a CPU each core takes one input at a time. That is quickest, and no result depends on its batch.
        """
        size = 1 if self.device.type == "cpu" else 64
        order = sorted(range(len(encodings)), key=lambda at: -len(encodings[at]))

        @torch.inference_mode()
        def one_batch(start: int) -> Tensor:
            return output(self.forward([encodings[at] for at in order[start : start + size]])).float().cpu()

        rows = (row for batch in _threads().map(one_batch, range(0, len(order), size)) for row in batch)
        return [row for _, row in sorted(zip(order, rows, strict=True), key=lambda pair: pair[0])]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self._pretrained.save_pretrained(folder)

    def _piece(self, text: str, tokens: int) -> Encoding:
        # No token is this long, so the cut costs nothing but bounds the work.
        encoding = self.tokenizer.encode(text[: 32 * tokens], add_special_tokens=False)
        encoding.truncate(tokens)
        return encoding


class Embedder:
    """Turns text into unit vectors."""

    def __init__(self, name: str) -> None:
        self.encoder = Encoder(AutoModel, name)
        self.embed_query = lru_cache(maxsize=16_384)(lambda query: self.embed([query])[0])

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        encodings = [self.encoder.encode(text, tokens=_EMBEDDER_TOKENS) for text in texts]
        states = self.encoder.run(encodings, lambda output: output.last_hidden_state)
        # Once normalised, the sum over tokens is their mean.
        sums = np.stack(
            [row[: len(each)].numpy().sum(0) for row, each in zip(states, encodings, strict=True)]
        )
        vectors: NDArray[np.float32] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


_embedder = cache(Embedder)


def shared_embedder(language: str) -> Embedder:
    """Load a language's model once for the process, however many threads ask at once."""
    with _loading:
        return _embedder(models_for(language).embedder)


class Ranker:
    """A cross-encoder, which reads a query and a passage together and scores their fit."""

    def __init__(self, name: str | Path, *, tunable: bool = False) -> None:
        self.encoder = Encoder(AutoModelForSequenceClassification, name, tunable=tunable)
        if self.encoder.has_new_head or self.encoder.model.config.num_labels != 1:
            raise OutriderError(f"{name} is not a ranker: name a cross-encoder that gives one score")
        self.score = _remembering(self._score)

    def encode(self, query: str, text: str) -> Encoding:
        return self.encoder.encode(query, text, tokens=_RANKER_TOKENS, first_tokens=_QUERY_TOKENS)

    def _score(self, query: str, texts: list[str]) -> list[float]:
        """Return logits. Once the ranker is tuned, 0 is even odds that a text holds the evidence."""
        encodings = [self.encode(query, text) for text in texts]
        return [float(row) for row in self.encoder.run(encodings, lambda output: output.logits[:, 0])]


class AnswerSpan(NamedTuple):
    """Characters of a passage."""

    start: int
    end: int
    chance: float
    """That the passage's answer, if it has one, overlaps these characters."""
    margin: float
    """The log-odds against there being no answer."""


class Reader:
    """An extractive model, which points at the words of a passage that answer a question."""

    def __init__(self, name: str | Path, *, tunable: bool = False) -> None:
        self.encoder = Encoder(AutoModelForQuestionAnswering, name, tunable=tunable, num_labels=2)
        if self.encoder.has_new_head and not tunable:
            raise OutriderError(f"{name} is not a reader: name a model for extractive question answering")
        self.read = _remembering(self._read)

    def encode(self, question: str, text: str) -> Encoding:
        return self.encoder.encode(
            question, _SHOUTED.sub(_calmed, text), tokens=_READER_TOKENS, first_tokens=_QUESTION_TOKENS
        )

    def _read(self, question: str, texts: list[str]) -> list[AnswerSpan]:
        encodings = [self.encode(question, text) for text in texts]
        rows = self.encoder.run(encodings, span_logits)
        return [_best_span(question, *each) for each in zip(texts, encodings, rows, strict=True)]


def span_logits(output: Any) -> Tensor:
    """Return each token's logits for starting and ending the answer. The first token stands for none."""
    return torch.stack([output.start_logits, output.end_logits], dim=1)


def passage_tokens(encoding: Encoding) -> range:
    inside = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
    return range(inside[0], inside[-1] + 1) if inside else range(0)


def _remembering(work: Callable[[str, list[str]], list[T]]) -> Callable[[str, Sequence[str]], list[T]]:
    """Keep what a model makes of each query and text. The rollouts of a group repeat their searches."""
    known: dict[int, T] = {}

    def recall(query: str, texts: Sequence[str]) -> list[T]:
        nonlocal known
        kept = known = known if len(known) < _REMEMBERED else {}
        new = [text for text in dict.fromkeys(texts) if hash((query, text)) not in kept]
        kept.update(zip((hash((query, text)) for text in new), work(query, new), strict=True))
        return [kept[hash((query, text))] for text in texts]

    return recall


def _to_int8(model: Any) -> None:
    """Multiply in 8 bits, which x86 does faster. The head keeps its precision.

    Torch has deprecated all its quantized tensors. Where they are gone, the model stays in float32.
    """
    quantization = getattr(torch.ao, "quantization", None)
    if torch.backends.quantized.engine == "x86" and hasattr(quantization, "quantize_dynamic"):
        with warnings.catch_warnings(action="ignore"):  # Its successor needs a compiler at run time.
            rule = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
            torch.ao.quantization.quantize_dynamic(model.base_model, rule, inplace=True)


@cache
def _threads() -> ThreadPoolExecutor:
    cores = torch.get_num_threads()
    count = min(cores, _MOST_THREADS)
    started = threading.Barrier(count)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would undo the setting.
        torch.set_num_threads(cores // count)
        started.wait()

    pool = ThreadPoolExecutor(count, thread_name_prefix="outrider-encoder")
    list(pool.map(take_share, range(count)))
    torch.set_num_threads(cores)  # Later threads start from the last value that was set.
    return pool


def _best_span(question: str, text: str, encoding: Encoding, logits: Tensor) -> AnswerSpan:
    # A heading echoes the question, and never answers it.
    body, offsets = text.find("\n"), encoding.offsets
    if not (inside := [at for at in passage_tokens(encoding) if offsets[at][0] >= body]):
        return AnswerSpan(0, 0, 0.0, -20.0)
    starts, ends = logits[:, inside]
    odds = starts.softmax(0)[:, None] * ends.softmax(0)
    chances, places = odds.triu().tril(_LONGEST_SPAN - 1).flatten().topk(min(_LIKELY_SPANS, len(inside)))
    firsts, lasts = places // len(inside), places % len(inside)
    asked = set(terms(question, ENGLISH))
    spelled = (
        text[offsets[inside[first]][0] : offsets[inside[last]][1]]
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True)
    )
    is_new = torch.tensor([not asked.issuperset(terms(words, ENGLISH)) for words in spelled])
    best, chance = _most_agreed(firsts, lasts, chances * is_new)
    first, last = int(firsts[best]), int(lasts[best])
    start, end = offsets[inside[first]][0], offsets[inside[last]][1]
    # A token may be part of a word, and a span part of a date.
    while start and _splits_word(text, start):
        start -= 1
    while end < len(text) and _splits_word(text, end):
        end += 1
    for _, left, right in [*FINDERS["date"](text), *FINDERS["duration"](text)]:
        if left < end and start < right:
            start, end = min(start, left), max(end, right)
    start += len(text[start:end]) - len(text[start:end].lstrip())
    return AnswerSpan(start, end, chance, float(starts[first] + ends[last] - logits[:, 0].sum()))


def _most_agreed(firsts: Tensor, lasts: Tensor, chances: Tensor) -> tuple[int, float]:
    """Choose the span with the best expected F1. "Ohio" and "the State of Ohio" split one answer's chance."""
    shared = (torch.minimum(lasts[:, None], lasts) - torch.maximum(firsts[:, None], firsts) + 1).clamp(0)
    lengths = (lasts - firsts + 1).clamp(1)
    best = int((shared / (lengths[:, None] + lengths) @ chances * (chances > 0)).argmax())
    return best, float(chances[shared[best] > 0].sum())


def _calmed(capitals: re.Match[str]) -> str:
    """A model that reads letter case is lost in a clause of capitals."""
    return " ".join(
        word.lower() if word_terms(word, ENGLISH) == () else word.title() for word in capitals[0].split(" ")
    )


def _splits_word(text: str, at: int) -> bool:
    return all(letter.lower() != letter.upper() or letter == "_" for letter in text[at - 1 : at + 1])
