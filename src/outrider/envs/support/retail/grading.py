"""tau2-bench's checks: the final database, and what the agent had to tell the user."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from outrider import ToolError
from outrider.envs.support.retail.files import Action
from outrider.envs.support.retail.records import Database
from outrider.envs.support.retail.tools import RetailTools


class Replay(NamedTuple):
    changes: dict[str, Any]
    refused: list[tuple[Action, str]]


def replay(database: Database, actions: Iterable[Action]) -> Replay:
    """Run actions on a fresh copy. Some reference actions are mistakes that the scenario leads up to."""
    tools, refused = RetailTools(database), []
    for action in actions:
        try:
            tools.run(action.name, action.arguments)
        except ToolError as error:
            refused.append((action, str(error)))
    return Replay(tools.store.changes(), refused)


def mentions(message: str, wanted: str) -> bool:
    """Match whole words and numbers, unlike the benchmark, where an order's id can pass for "10"."""
    message, wanted = (text.lower().replace(",", "") for text in (message, wanted))
    if re.fullmatch(r"\d+(\.\d+)?", wanted):
        whole, _, fraction = wanted.partition(".")
        fraction = fraction.rstrip("0")
        pattern = whole + (rf"\.{fraction}0*" if fraction else r"(?:\.0+)?")
        return bool(re.search(rf"(?<!\w)(?<!\d\.){pattern}(?!\w|\.\d)", message))
    return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", message))
