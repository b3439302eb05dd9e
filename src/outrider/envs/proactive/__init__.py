"""The `proactive` environment: ask what a user needs, search, and hand in a knowledge graph."""

from outrider.envs.proactive.benchmark_files import write_sample
from outrider.envs.proactive.environment import Proactive

__all__ = ["Proactive", "write_sample"]
