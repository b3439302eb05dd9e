"""How long work reports its progress. Whole lines go to the `outrider` logger instead."""

import sys
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from html import escape
from typing import Any

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many are done, and the total."""
_SECONDS_BETWEEN_DRAWS = 0.2


def no_progress(label: str, done: int, total: int) -> None:
    """Stand in where the caller gives no callback. A notebook shows a bar, and elsewhere nothing is shown."""
    shell: Any = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    # IPython in a terminal has no kernel, and can't draw HTML.
    if hasattr(shell, "kernel"):
        _bars_of_cell(shell.execution_count).report(label, done, total)


class _NotebookBars:
    """One output of a cell, drawn again in place. It is plain HTML, so it needs no widgets."""

    def __init__(self) -> None:
        self._bars: dict[str, str] = {}
        self._output: Any = sys.modules["IPython.display"].DisplayHandle()
        self._draw, self._drawn_at, self._lock = self._output.display, 0.0, threading.Lock()

    def report(self, label: str, done: int, total: int) -> None:
        with self._lock:
            before = len(self._bars)
            bar = f'<progress value="{done}" max="{total}"></progress>'
            self._bars[label] = f"<div>{bar} {escape(label)}: {done:,}/{total:,}</div>"
            if done >= total:
                del self._bars[label]
            is_due = self._bars and time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_DRAWS
            if is_due or len(self._bars) != before:
                self._draw({"text/html": "".join(self._bars.values()), "text/plain": ""}, raw=True)
                self._draw, self._drawn_at = self._output.update, time.monotonic()


@lru_cache(maxsize=1)
def _bars_of_cell(cell: int) -> _NotebookBars:
    return _NotebookBars()
