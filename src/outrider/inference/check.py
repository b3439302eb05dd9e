"""The check of a fast path against the plain one, on the very model and device, before any work trusts it."""

from collections.abc import Callable

import torch

from outrider.core.errors import OutriderError, explain
from outrider.devices import is_out_of_memory
from outrider.inference.decoding import Stream, make_decoder
from outrider.models.architectures import is_llama_like
from outrider.models.cuda.graphs import graphs_for
from outrider.models.model import LanguageModel

_TEXT = (
    "The ferry leaves the north quay at seven, calls at two islands, and is back before dark. In winter it "
    "sails only when the wind allows, and the harbour office posts the times on its door each morning. "
    "Most of its passengers are farmers, nurses and children on their way to school, but in June the deck "
    "fills with people who have come to count puffins. A ticket costs less than a loaf of bread. Bicycles "
    "travel free, sheep by arrangement, and pianos not at all, since an accident that nobody will describe. "
    "The present boat was built for a lake, far inland, and reached the coast on three lorries. Her engine "
    "has been replaced twice and her name once. The captain, who took over from an aunt, keeps a notebook "
    "of every whale that he has seen, with the date, the tide and a small drawing of its tail. Next spring "
    "the council must decide whether to pay for a bridge instead. Opinion on the islands is divided. "
)
_LENGTH, _CARD_LENGTH = 32, 192
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.25}


def probe_tokens(model: LanguageModel) -> list[int]:
    """Plain prose, on which rounding matters as little as it will in use. On a card it spans many blocks."""
    length = min(_CARD_LENGTH if model.device.type == "cuda" else _LENGTH, model.window or _CARD_LENGTH)
    return (model.format.encode(_TEXT) * length)[:length]


def check_sampling(model: LanguageModel) -> None:
    """On a CPU the fused families are left to the tests and to a training's check, so `ask` starts sooner."""
    if not model.is_checked and not (model.device.type == "cpu" and is_llama_like(model.network)):
        check_fast_path(model, "log-probabilities", lambda: _sampling_gap(model))
    model.is_checked = True


def check_fast_path(model: LanguageModel, what: str, measure_gap: Callable[[], float]) -> None:
    """Leave the fast path if it fails, or is further from the plain one than rounding explains."""
    if not model.is_fast:
        return
    try:
        gap = measure_gap()
    except Exception as error:  # An architecture that plans don't suit may fail in any way.
        if is_out_of_memory(error):
            raise OutriderError(
                f"{model.base} leaves no room to work in on {model.device}: choose a smaller model"
            ) from None
        model.leave_fast_path(f"the fast one failed its check ({explain(error)[:200]})")
    else:
        if gap > _TOLERANCES[model.dtype]:
            model.leave_fast_path(f"the fast one's {what} are {gap:.2g} from Transformers' own")


@torch.no_grad()
def _sampling_gap(model: LanguageModel) -> float:
    """Take two turns of two prompts. The second turn adds so little that a lost history would show."""
    ids, decoder = probe_tokens(model), make_decoder(model, 1 << 40, graphs_for(model.device))
    with model.plainly():
        logits = model.network(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
    gaps = []
    for lengths in (len(ids) - 8, len(ids) // 2), (len(ids) - 4, len(ids) // 2 + 4):
        streams = [Stream(ids[:length], len(ids)) for length in lengths]
        decoder.room(streams, [], 2)
        for step in range(3):
            table, rows = decoder.decode(streams) if step else decoder.prefill(streams, [])
            found = table[list(rows)].float().log_softmax(-1)
            expected = (
                torch.stack([logits[0, len(each.tokens) - 1] for each in streams]).float().log_softmax(-1)
            )
            gaps.append((expected.exp() * (found - expected).abs()).where(expected > -torch.inf, 0).sum(-1))
            for stream in streams:
                stream.tokens = ids[: len(stream.tokens) + 1]
    return torch.cat(gaps).view(2, -1).mean(1).max().nan_to_num(torch.inf).item()
