"""A result as lines and tables, written once. The command line prints them, and a notebook draws them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    """Its first column is names, and its others are figures.

    One that holds sentences has `as_line`, with which a terminal writes each row from its cells.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    as_line: Callable[..., str] | None = None


Block = str | Table


class Shown(ABC):
    """A result that can be shown."""

    @abstractmethod
    def blocks(self) -> Iterable[Block]: ...

    def _repr_html_(self) -> str | None:
        """Jupyter calls this. With None, it shows the `repr`."""
        drawn = "".join(_html(block) for block in self.blocks() if block)
        # Without these classes, whatever lies between two dollar signs would be typeset as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{drawn}</div>' if drawn else None


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"


def percent_range(interval: tuple[float, float] | None) -> str:
    return "-" if interval is None else f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}"


def describe_rate(rate: float | None, interval: tuple[float, float] | None) -> str:
    return (
        "-"
        if rate is None or interval is None
        else f"{percent(rate)} (95% interval {percent_range(interval)})"
    )


def number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _html(block: Block) -> str:
    if isinstance(block, str):
        return _element("p", block.strip("\n"))

    def row(tag: str, cells: Sequence[object]) -> str:
        sides = ("right" if column and not block.as_line else "left" for column in range(len(cells)))
        return f"<tr>{''.join(_element(tag, *each) for each in zip(cells, sides, strict=True))}</tr>"

    body = "".join(row("td", cells) for cells in block.rows)
    return f"<table><thead>{row('th', block.headers)}</thead><tbody>{body}</tbody></table>"


def _element(tag: str, text: object, side: str = "left") -> str:
    return f'<{tag} style="text-align: {side}; white-space: pre-wrap">{escape(str(text))}</{tag}>'
