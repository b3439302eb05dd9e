"""The `ml-debug` environment: find the fault in a small machine-learning project, and repair it."""

from outrider.envs.ml_debug.environment import MlDebug

__all__ = ["MlDebug"]
