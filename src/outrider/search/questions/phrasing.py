"""Choosing a wording for a question, and filling it."""

import re
from collections.abc import Mapping
from random import Random

from outrider.search.questions.wordings import SETTINGS, WORDINGS


def word_question(form: str, slots: Mapping[str, str], random: Random, *, has_clauses: bool) -> str:
    """Choose a wording of a form, and fill it. `slots["s"]` names the document."""
    wording = random.choice(WORDINGS[form])
    if not has_clauses:
        wording = re.sub(r"clause\||\|provision", "", wording)
    if "{s}" not in wording:
        wording = _choose(wording, random)
        wording = random.choice(SETTINGS).replace("{q}", wording).replace("{Q}", _capitalised(wording))
    return re.sub(r"\.\.(?= |$)", ".", _capitalised(_choose(wording, random).format_map(slots)))


def _choose(wording: str, random: Random) -> str:
    return re.sub(r"\(([^()]*)\)", lambda choice: random.choice(choice[1].split("|")), wording)


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]
