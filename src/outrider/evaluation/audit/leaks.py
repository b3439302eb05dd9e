"""Whether prompts give their answers away.

An answer that merely occurs in its prompt is no leak: it may be one of the candidates, or in a passage to
read. It is a leak if one fixed rule, such as "copy what follows `hint:`", finds it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from outrider.evaluation.audit.report import Check, skipped

NAME = "prompts don't give the answer away"
MIN_PROMPTS, MAX_PROMPTS, MAX_WORDS = 5, 200, 1000
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,/]\d+)*(?!\w)|\w+|[^\w\s]")
_Words = tuple[str, ...]


def check_leaks(answers: Mapping[str, str], *versions: Mapping[str, str]) -> Check:
    """Each version maps task ids to prompts: as the tasks hold them, or as episodes opened."""
    counts = [0]
    for prompts in versions:
        ids = [id for id in prompts if id in answers][:MAX_PROMPTS]
        counts.append(len(ids))
        if leak := _find_leak({id: (_words(prompts[id]), _words(answers[id])) for id in ids}):
            rule, found = leak
            detail = (
                f"in {len(found)} of {len(ids)} prompts the answer is {rule}, as {answers[found[0]]!r} is in "
                f"task {found[0]!r}: take it out, or shuffle it among the other candidates"
            )
            return Check(name=NAME, passed=False, detail=detail, task_id=found[0])
    if max(counts) < MIN_PROMPTS:
        return skipped(NAME, f"fewer than {MIN_PROMPTS} tasks have a short answer that the audit could find")
    return Check(name=NAME, passed=True, detail=f"no rule copies it from {max(counts)} prompts")


def _find_leak(tasks: Mapping[str, tuple[_Words, _Words]]) -> tuple[str, list[str]] | None:
    tried: Counter[str] = Counter()
    hits: dict[str, list[str]] = defaultdict(list)
    recurring = [answer for answer, count in Counter(a for _, a in tasks.values()).items() if count > 1]
    for id, (prompt, answer) in tasks.items():
        outcomes: dict[str, bool] = {}
        for rule, at in _landmarks(prompt):
            spans = prompt[at : at + len(answer)], prompt[max(0, at + 1 - len(answer)) : at + 1]
            outcomes.setdefault(rule, answer in spans)
        text = f" {' '.join(prompt)} "
        if len(named := [other for other in recurring if f" {' '.join(other)} " in text]) == 1:
            outcomes["the only candidate named"] = named[0] == answer
        tried.update(outcomes.keys())
        for rule in filter(outcomes.__getitem__, outcomes):
            hits[rule].append(id)
    # A rule that fits only some prompts has more ways to be right by chance, so it needs more hits.
    enough = min(max(MIN_PROMPTS, 0.9 * len(tasks)), max(2 * MIN_PROMPTS, len(tasks) / 4))
    for rule, ids in sorted(hits.items(), key=lambda item: -len(item[1])):
        # One answer for all is the commonest answer's business, and any word of a template may equal it.
        varies = Counter(tasks[id][1] for id in ids).most_common(1)[0][1] < 0.9 * len(ids)
        if len(ids) >= max(enough, 0.9 * tried[rule]) and varies:
            return rule, ids
    return None


def _landmarks(words: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield each way to point at a word. Where one points at several, the first is meant."""
    numbers = [at for at, word in enumerate(words) if word[-1].isdigit()]
    shapes = ["#" if word[-1].isdigit() else word for word in words]
    for at in range(len(words)):
        for width in 2, 1:
            yield f"what follows {' '.join(shapes[max(0, at - width) : at])!r}", at
        yield f"what comes before {' '.join(shapes[at + 1 : at + 3])!r}", at
    for kind, places in ("number", numbers), ("word", range(len(words))):
        for rank, at in enumerate(places):
            yield f"{kind} {rank + 1}", at
            yield f"{kind} {len(places) - rank} from the end", at


def _words(text: str) -> _Words:
    words = _WORD.findall(text.casefold())
    return tuple(words if len(words) <= MAX_WORDS else words[: MAX_WORDS // 2] + words[-MAX_WORDS // 2 :])
