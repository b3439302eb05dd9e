"""Rollout workers on Ray. The agent loop and the environment run there; the policy and the judge stay here.

Ray is imported only when workers are opened.
"""

from outrider.rollouts.cluster.driver import Workers, open_workers
from outrider.rollouts.cluster.startup import Cluster

__all__ = ["Cluster", "Workers", "open_workers"]
