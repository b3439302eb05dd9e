"""The `repair` environment: mend a bug in a repository, so that its hidden tests pass."""

from outrider.envs.repair.environment import Repair

__all__ = ["Repair"]
