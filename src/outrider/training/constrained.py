"""The trainer's log-probabilities of tokens that were sampled under a grammar.

A token's log-probability has two terms: that of the token among those allowed, which is the sampler's, and
that of the allowed tokens together. RL follows the first. Raising the second teaches the grammar itself, so
that the trained model needs none.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from outrider.devices import sizes, to_device
from outrider.inference.constraints import Matcher, restrict
from outrider.models.model import LanguageModel, take_rows
from outrider.training.packing import GrammarPlace, Pack
from outrider.training.tree_pass import pass_inputs, target_logprobs


def sampled_logprobs(model: LanguageModel, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
    """Return both terms for each target. With no grammar, the second is 0."""
    if any(target.place for target in pack.targets):
        both = model.run_pass(lambda: _both_terms(model, pack, temperature))
        return both[:, 0], both[:, 1]
    logprobs = target_logprobs(model, pack, temperature)
    return logprobs, torch.zeros_like(logprobs)


def _both_terms(model: LanguageModel, pack: Pack, temperature: float) -> Tensor:
    masks = allowed_tokens(model, [target.place for target in pack.targets])
    keys = [(target.source, target.token, mask) for target, mask in zip(pack.targets, masks, strict=True)]
    distinct = {key: at for at, key in enumerate(sorted(dict.fromkeys(keys), key=lambda key: key[:2]))}
    sources, tokens, allowed = zip(*distinct, strict=True)
    inputs, head = pass_inputs(model, pack, np.array(sources)), model.network.get_output_embeddings().weight
    rows = model.hidden(*inputs) if model.has_plain_head else model.logits(*inputs)

    def terms(some: Tensor, part: slice) -> Tensor:
        logits = (some @ head.T if model.has_plain_head else some).float() / temperature
        of_allowed = restrict(logits, allowed[part]).logsumexp(-1, keepdim=True)
        chosen = logits.gather(1, to_device(tokens[part], model.device)[:, None])
        return torch.cat([chosen - of_allowed, of_allowed - logits.logsumexp(-1, keepdim=True)], 1)

    size = max(1, sizes(model.device).logits // len(head))
    parts = (slice(start, start + size) for start in range(0, len(rows), size))
    found = torch.cat([checkpoint(terms, rows[part], part, use_reentrant=False) for part in parts])
    return take_rows(found, to_device([distinct[key] for key in keys], model.device))


def allowed_tokens(model: LanguageModel, places: Sequence[GrammarPlace | None]) -> list[bytes | None]:
    """Follow each distinct reply through its grammar once, as the sampler did."""
    replies: dict[tuple[str, tuple[int, ...]], list[bytes]] = {}
    shared: dict[bytes, bytes] = {}
    for grammar, reply in {(place.grammar, place.reply) for place in places if place}:
        matcher, masks = Matcher(model.format, grammar), replies.setdefault((grammar, reply), [])
        for token in reply:
            masks.append(shared.setdefault(bits := matcher.allowed(), bits))
            matcher.take(token)
    return [replies[place.grammar, place.reply][place.offset] if place else None for place in places]
