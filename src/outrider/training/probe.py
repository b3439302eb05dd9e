"""Confirming that a version reached a sampler: it samples a few tokens, and the trainer scores the same."""

from collections.abc import Sequence

from outrider.core.messages import Message
from outrider.policies.policy import Completion, Sampling
from outrider.training.learner import Learner
from outrider.training.packing import Row, Target, pack_rows

_REPLIES, _TOKENS = 8, 4
# A reply's own first tokens are often certain, and certain tokens look the same under every version.
_REQUEST, _OPENING = "Go on.", "Some unrelated words, picked at random:"


class Probe:
    def __init__(self, learner: Learner, temperature: float) -> None:
        self._learner, self._temperature, model = learner, temperature, learner.model
        asked = model.format.render([Message(role="user", content=_REQUEST)], ())
        self.prompt = model.format.encode(asked + _OPENING)
        self.samplings = [Sampling(temperature, _TOKENS, seed=seed) for seed in range(_REPLIES)]

    def gap(self, replies: Sequence[Completion]) -> float | None:
        """Return the mean distance from the trainer's log-probabilities, or None if there are none."""
        rows = []
        for reply in replies:
            targets = [
                Target(len(self.prompt) + offset - 1, token, logprob, 0.0, 0.0)
                for offset, (token, logprob) in enumerate(zip(reply.ids, reply.logprobs or (), strict=False))
                if logprob is not None
            ]
            rows += [Row(self.prompt + reply.ids[:-1], targets)] if targets else []
        distances = [
            abs(own - target.sampled_logprob)
            for pack in pack_rows(
                rows, len(self.prompt) + _REPLIES * _TOKENS, self._learner.model.shares_prefixes
            )
            for own, target in zip(self._learner.logprobs(pack, self._temperature), pack.targets, strict=True)
            if target.sampled_logprob is not None
        ]
        return sum(distances) / len(distances) if distances else None
