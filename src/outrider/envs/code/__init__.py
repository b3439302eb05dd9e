"""The `code` environment: write a function or a program that passes hidden tests."""

from outrider.envs.code.environment import Code

__all__ = ["Code"]
