"""Reading a diagnosis, and the reward for it and for the repair."""

import re

from outrider import Reward
from outrider.envs.ml_debug.causes import FAULTS, NONE
from outrider.final_answer import marked_answer

_DIAGNOSIS = re.compile(
    rf"(?:(?:cause|diagnosis)\s*:\s*)?({'|'.join([*FAULTS, NONE]).replace('_', '[_ -]')})"
    r"(?:[\s:(,\u2013\u2014-]+(?:in )?(?:(?:column|source)[ :=]+)?(\w+)\)?)?"  # The place.
    r"(?:\s+[(\u2013\u2014-].*)?"  # A remark.
)
_LONGEST_LINE = 200
FIXED, HARMLESS_LOSS, FREE_CHANGES = 0.9, 0.01, 2


def write_diagnosis(cause: str, place: str | None = None) -> str:
    return f"Answer: {cause}{f': {place}' if place else ''}"


def read_diagnosis(answer: str | None) -> tuple[str | None, str | None]:
    """Take the marked answer, or else the last line that is one diagnosis. A list of causes is none."""
    text = re.sub(r"[`*\"']", "", (answer or "").lower()).replace("regularized", "regularised")
    marked = marked_answer(text)
    for line in reversed(text.splitlines()) if marked is None else [marked]:
        if len(line) <= _LONGEST_LINE and (found := _DIAGNOSIS.fullmatch(line.strip().rstrip("."))):
            cause, place = re.sub("[ -]", "_", found[1]), found[2]
            return (None, None) if place in FAULTS else (cause, None if place == NONE else place)
    return None, None


def reward(
    answer: str | None,
    cause: str,
    place: str | None,
    changes: int,
    score: float,
    faulty: float,
    repaired: float,
) -> Reward:
    """The scores are on the hidden rows: of the agent's project, and before and after the true repair."""
    said, where = read_diagnosis(answer)
    diagnosis = 0.0 if said != cause else 1.0 if place in (None, where) else 0.5
    if cause == NONE:
        # Without the answer, doing nothing would be paid.
        recovery = float(said == NONE and score >= repaired - HARMLESS_LOSS)
    else:
        recovery = min(1.0, max(0.0, (score - faulty) / (repaired - faulty)))
    success = recovery >= FIXED and diagnosis == 1
    parts = {
        "diagnosis": 0.3 * diagnosis,
        "repair": 0.4 * recovery * FREE_CHANGES / max(changes, FREE_CHANGES),
        "success": 0.3 * success,
    }
    own = {"false_alarm": said not in (None, NONE)} if cause == NONE else {"fixed": recovery >= FIXED}
    metrics = {"diagnosed": diagnosis == 1, **own, "changes": changes, "hidden_score": score}
    return Reward(value=sum(parts.values()), success=success, parts=parts, metrics=metrics)
