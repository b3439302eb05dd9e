"""How long work reports its progress. Whole lines go to the `outrider` logger instead."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many are done, and the total."""


def no_progress(label: str, done: int, total: int) -> None:
    """Report nothing."""
