"""Customer support: a generated shop whose truth is known, and tau2-bench's retail tasks."""

from outrider.envs.support.environment import Support
from outrider.envs.support.retail import Retail

__all__ = ["Retail", "Support"]
