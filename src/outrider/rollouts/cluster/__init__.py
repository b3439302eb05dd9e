"""Rollout workers on Ray. The agent loop and the environment run there; the policy and the judge stay here.

Ray is imported only when workers are opened.
"""

from outrider.rollouts.cluster.joining import Cluster
from outrider.rollouts.cluster.workers import Workers, open_workers
from outrider.rollouts.runner import ClusterPlayer

__all__ = ["Cluster", "ClusterPlayer", "Workers", "open_workers"]
