"""The `causal` and `causal-query` environments: experiments on a hidden causal model, after ACED-Bench."""

from outrider.envs.causal.query import CausalQuery
from outrider.envs.causal.repair import Causal

__all__ = ["Causal", "CausalQuery"]
