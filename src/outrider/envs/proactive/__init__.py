"""The `proactive` environment: ask what a user needs, search, and hand in a knowledge graph."""

from outrider.envs.proactive.environment import Proactive
from outrider.envs.proactive.generator import write_sample

__all__ = ["Proactive", "write_sample"]
