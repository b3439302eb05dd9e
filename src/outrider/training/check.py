"""The check of the training pass against the plain path, before a run's first update."""

import torch
from torch import Tensor

from outrider.policies.architectures import decoder_layers
from outrider.policies.check import check_fast_path, probe_tokens
from outrider.policies.model import LanguageModel
from outrider.training.packing import Row, Target, pack_rows
from outrider.training.tree_pass import target_logprobs

_COMPARED_WEIGHTS = 8


def check_training(model: LanguageModel) -> None:
    check_fast_path(model, "log-probabilities or gradients", lambda: _gap(model))


def _gap(model: LanguageModel) -> float:
    """Train on two rows that part halfway. The first weights' gradient has come through every layer."""
    ids = probe_tokens(model)
    # Both begin alike, and the shorter is packed first whether or not they share that.
    first, second = sorted([ids[: len(ids) // 4], ids[-len(ids) // 4 :]])
    sequences = [ids[: len(ids) // 2] + first, ids[: len(ids) // 2] + second + first]
    rows = [
        Row(each[:-1], [Target(at, token, None, 0, 0) for at, token in enumerate(each[1:])])
        for each in sequences
    ]
    [pack] = pack_rows(rows, 2 * len(ids), model.shares_prefixes)
    layers = decoder_layers(model.network.get_decoder()) or [model.network]
    inner = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]

    def with_gradient(logprobs: Tensor) -> tuple[Tensor, Tensor]:
        parts = torch.autograd.grad(logprobs.mean(), inner[:_COMPARED_WEIGHTS], materialize_grads=True)
        return logprobs.detach(), torch.cat([part.flatten().float() for part in parts])

    found, gradient = with_gradient(target_logprobs(model, pack))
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
        expected, expected_gradient = with_gradient(torch.cat(plain)[:, 0])
    slip = (gradient - expected_gradient).norm() / expected_gradient.norm().clamp(min=1e-30)
    # Rounding moves a gradient more than it does a probability.
    return torch.maximum((found - expected).abs().mean(), slip / 2).nan_to_num(torch.inf).item()
