"""The `search` environment: answer a question from documents, and cite the passage."""

from outrider.envs.search.answers import ParsedAnswer, parse_answer
from outrider.envs.search.environment import Search
from outrider.envs.search.sample import write_sample

__all__ = ["ParsedAnswer", "Search", "parse_answer", "write_sample"]
