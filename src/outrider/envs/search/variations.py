"""Other ways to put a training question, so that no model comes to depend on one wording."""

import re
from collections.abc import Sequence
from random import Random

_SHORT_NAME = 2


def vary(question: str, names: Sequence[str], dice: Random, share: float = 0.4) -> str:
    """Change some of the case, the order and the length of the names, in that share of the calls."""
    if dice.random() >= share:
        return question
    if names and dice.random() < 0.4:
        name = max(names, key=len)
        question = question.replace(name, _shortened(name), 1)
    if dice.random() < 0.4:
        # "In the lease, who pays?" becomes "who pays in the lease?"
        question = re.sub(
            r"^([^,?]+), ([^,?]+)\?$", lambda m: f"{m[2]} {m[1][0].lower()}{m[1][1:]}?", question
        )
    if dice.random() < 0.5:
        question = question.rstrip("?.")
    return question.lower() if dice.random() < 0.7 else question


def _shortened(name: str) -> str:
    """Keep the first words of each part, as people do in "Acme Tools and Birch Bay" for two firms."""
    parts = re.split(r"( [a-z]+ )", name)
    return "".join(
        " ".join(part.split(" ")[:_SHORT_NAME]) if at % 2 == 0 else part for at, part in enumerate(parts)
    )
