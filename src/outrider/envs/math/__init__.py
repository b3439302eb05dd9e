"""Maths problems, with Python as a tool and the final answer as the reward."""

from outrider.envs.math.environment import Math

__all__ = ["Math"]
