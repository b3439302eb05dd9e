"""The `gym` environment: play the dataset rows of a NeMo Gym resources server."""

from outrider.envs.gym.environment import Gym

__all__ = ["Gym"]
