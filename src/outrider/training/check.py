"""The check of the training pass against the plain path, before a run's first update."""

import torch
from torch import Tensor

from outrider.inference.check import check_fast_path, probe_tokens
from outrider.models.architectures import decoder_layers
from outrider.models.model import LanguageModel
from outrider.training.packing import Row, Target, pack_rows
from outrider.training.tree_pass import target_logprobs

_COMPARED_WEIGHTS = 8


def check_training(model: LanguageModel) -> None:
    check_fast_path(model, "log-probabilities or gradients", lambda: _gap(model))


def _gap(model: LanguageModel) -> float:
    """Train on two rows that part halfway. The first weights' gradient has come through every layer."""
    ids = probe_tokens(model)
    half = len(ids) // 2
    sequences = sorted([ids, ids[:half] + ids[: len(ids) - half]])  # As they are packed.
    rows = [
        Row(each[:-1], [Target(at, token, None, 0, 0) for at, token in enumerate(each[1:])])
        for each in sequences
    ]
    [pack] = pack_rows(rows, 2 * len(ids), model.shares_prefixes)
    layers = decoder_layers(model.network.get_decoder()) or [model.network]
    inner = [
        weight
        for layer in layers
        for weight in layer.parameters()
        if weight.requires_grad and weight.dim() > 1
    ]

    def with_gradient(logprobs: Tensor) -> tuple[Tensor, list[Tensor]]:
        parts = torch.autograd.grad(logprobs.mean(), inner[:_COMPARED_WEIGHTS], materialize_grads=True)
        return logprobs.detach(), [part.float() for part in parts]

    found, gradients = with_gradient(target_logprobs(model, pack))
    with model.plainly():
        inputs = (torch.tensor([each], device=model.device) for each in sequences)
        plain = [
            model.network(input_ids=each, use_cache=False)
            .logits[0, :-1]
            .float()
            .log_softmax(-1)
            .gather(1, each.T[1:])
            for each in inputs
        ]
        expected, wanted = with_gradient(torch.cat(plain)[:, 0])
    errors = torch.stack([(one - other).norm() for one, other in zip(gradients, wanted, strict=True)])
    sizes = torch.stack([each.norm() for each in wanted])
    # Rounding moves a gradient more than it does a probability, and most of all a small one.
    slip = (errors / sizes.clamp(min=0.01 * sizes.max() + 1e-30)).max() / 3
    return torch.maximum((found - expected).abs().mean(), slip).nan_to_num(torch.inf).item()
