"""Running a small pretrained encoder quickly: what the embedder, the ranker and the reader share."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from tokenizers import Encoding, Tokenizer
from torch import Tensor

from outrider.core.errors import OutriderError, explain
from outrider.precision import best_dtype, named_device

T = TypeVar("T")
_REMEMBERED = 200_000
_MOST_THREADS = 8
"""More would wait for the interpreter."""
_loading = threading.Lock()


class Encoder:
    """A model and its tokenizer. Threads may share one, unless it is being tuned."""

    def __init__(self, kind: Any, name: str | Path, *, tunable: bool = False, **settings: Any) -> None:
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


def remembering(work: Callable[[str, list[str]], list[T]]) -> Callable[[str, Sequence[str]], list[T]]:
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
    """Multiply in 8 bits, which x86 does faster. The head keeps its precision."""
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
