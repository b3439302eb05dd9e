"""Science questions, answered by a choice or by a number with its unit."""

from outrider.envs.stem.environment import Stem

__all__ = ["Stem"]
