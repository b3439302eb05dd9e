"""The `search` environment: answer a question from documents, and cite the passage."""

from outrider.envs.search.answers import Answer, parse_answer
from outrider.envs.search.environment import Search
from outrider.envs.search.sample import write_sample

__all__ = ["Answer", "Search", "parse_answer", "write_sample"]
