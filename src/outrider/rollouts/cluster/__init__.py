"""Rollout workers on Ray. The agent loop and the environment run there; the policy and the judge stay here.

Ray is imported only when workers are opened.
"""

from outrider.rollouts.cluster.joining import Cluster
from outrider.rollouts.cluster.workers import Workers, open_workers

__all__ = ["Cluster", "Workers", "open_workers"]
