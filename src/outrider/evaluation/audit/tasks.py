"""Checks of the tasks alone: that they repeat, that no two splits share one, and that none leaks."""

import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import to_json

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.evaluation.audit.report import Check, skipped
from outrider.rollouts.loading import SPLITS, EnvironmentSource, OpenEnvironment
from outrider.runs.store import task_digest

Splits = Mapping[str, Sequence[Task]]
Fingerprints = dict[str, list[str]]
_LEAKS = "prompts don't give the answer away"
_MIN_PROMPTS, _MAX_PROMPTS, _MAX_WORDS = 5, 200, 1000
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:[.,/]\d+)*(?!\w)|\w+|[^\w\s]")
_Words = tuple[str, ...]
_MAX_SECONDS = 1800
_RELIST = f"from {__name__} import _relist; _relist()"
_ANSWER_CHARS = 200
ANSWER_KEYS = "answer", "expected", "gold", "label", "reference", "secret", "solution"


def list_splits(environment: OpenEnvironment, limit: int | None = None) -> dict[str, list[Task]]:
    """Leave out a split that the environment itself refuses, as when its file is missing."""
    splits, refusals = {}, []
    for split in SPLITS:
        try:
            splits[split] = environment.tasks(split, limit)
        except OutriderError as error:
            if not _refuses(environment, split):
                raise
            refusals.append(error)
    if not splits:
        raise refusals[0]
    return splits


def list_afresh(source: EnvironmentSource, opened: OpenEnvironment) -> dict[str, Fingerprints]:
    """List the tasks in a new process, where hash() and the order of a set differ.

    Another process can't be given a class, a judge or an option that is not JSON, so those stay here.
    """
    if isinstance(source, str) and not opened.judge:
        with suppress(ValueError, OSError, subprocess.SubprocessError), TemporaryDirectory() as scratch:
            result = Path(scratch, "tasks.json")
            hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
            subprocess.run(
                [sys.executable, "-P", "-c", _RELIST, source, result],
                input=to_json(opened.given),
                env=os.environ | {"PYTHONHASHSEED": hash_seed},
                capture_output=True,
                timeout=_MAX_SECONDS,
                check=True,
            )
            return {"in a new process": json.loads(result.read_bytes())}
    # Something that the first holds, such as a port or a lock, may forbid a second.
    with suppress(OutriderError), OpenEnvironment(source, opened.given, opened.judge) as reopened:
        return {"when opened again": fingerprint_splits(list_splits(reopened))}
    return {}


def fingerprint_splits(splits: Splits) -> Fingerprints:
    return {split: [digest(task.id, task.prompt, task.hidden) for task in splits[split]] for split in splits}


def check_repeatable(splits: Splits, listings: Mapping[str, Fingerprints]) -> Check:
    """`listings` holds the same splits listed again, under words that say how."""
    name, first = "tasks are repeatable", fingerprint_splits(splits)
    for how, again in listings.items():
        for split in first:
            if first[split] != (other := again.get(split, [])):
                change = "in another order" if sorted(first[split]) == sorted(other) else "different"
                mend = "draw them from random.Random(seed), with no hash(), clock or order of a set"
                return Check(name=name, passed=False, detail=f"the {split} tasks are {change} {how}: {mend}")
    return Check(name=name, passed=True, detail=f"the same {' and '.join(listings)}")


def check_splits(splits: Splits) -> Check:
    name, filled = "splits don't overlap", {split: tasks for split, tasks in splits.items() if tasks}
    if len(filled) < 2:
        return skipped(name, "there is only one split")
    for first, second in combinations(filled, 2):
        if shared := _shared(filled[first], filled[second]):
            detail = (
                f"{len(shared)} of {len(filled[second])} {second} tasks are also in {first}, "
                f"such as {shared[0].id!r}: put each in one split"
            )
            return Check(name=name, passed=False, detail=detail, task_id=shared[0].id)
    sizes = ", ".join(f"{len(tasks):,} {split}" for split, tasks in filled.items())
    return Check(name=name, passed=True, detail=sizes)


def check_leaks(answers: Mapping[str, str], *versions: Mapping[str, str]) -> Check:
    """Each version maps task ids to prompts: as the tasks hold them, or as episodes opened.

    An answer that merely occurs in its prompt is no leak: it may be one of the candidates, or in a passage to
    read. It is a leak if one fixed rule, such as "copy what follows `hint:`", finds it.
    """
    counts = [0]
    for prompts in versions:
        ids = [id for id in prompts if id in answers][:_MAX_PROMPTS]
        counts.append(len(ids))
        if leak := _find_leak({id: (_words(prompts[id]), _words(answers[id])) for id in ids}):
            rule, found = leak
            detail = (
                f"in {len(found)} of {len(ids)} prompts the answer is {rule}, as {answers[found[0]]!r} is in "
                f"task {found[0]!r}: take it out, or shuffle it among the other candidates"
            )
            return Check(name=_LEAKS, passed=False, detail=detail, task_id=found[0])
    if max(counts) < _MIN_PROMPTS:
        return skipped(
            _LEAKS, f"fewer than {_MIN_PROMPTS} tasks have a short answer that the audit could find"
        )
    return Check(name=_LEAKS, passed=True, detail=f"no rule copies it from {max(counts)} prompts")


def named_answer(task: Task) -> str | None:
    return next((value for key in ANSWER_KEYS if (value := hidden_text(task, key)) is not None), None)


def hidden_text(task: Task, key: str) -> str | None:
    value = task.hidden.get(key)
    return (
        str(value) if isinstance(value, str | int | float) and 0 < len(str(value)) <= _ANSWER_CHARS else None
    )


def _shared(first: Sequence[Task], second: Sequence[Task]) -> list[Task]:
    """Ids are often counted from 0 in each split, so a task is known by what it asks and expects."""
    contents = [[*map(task_digest, tasks)] for tasks in (first, second)]
    if len({*contents[0], *contents[1]}) == 1:
        # All look alike, so the environment must make its world from the id.
        ids = {task.id for task in first}
        return [task for task in second if task.id in ids]
    known = set(contents[0])
    if copies := [task for task, content in zip(second, contents[1], strict=True) if content in known]:
        return copies
    # Copies may differ in a hidden label, such as the split's name. A few equal prompts may be chance.
    prompts = Counter(digest(task.prompt) for task in first)
    answered = {digest(task.prompt, named_answer(task)) for task in first}
    alike = [
        task
        for task in second
        if named_answer(task) is not None
        and prompts[digest(task.prompt)] == 1
        and digest(task.prompt, named_answer(task)) in answered
    ]
    return alike if 4 * len(alike) >= 3 * len(second) else []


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
    enough = min(max(_MIN_PROMPTS, 0.9 * len(tasks)), max(2 * _MIN_PROMPTS, len(tasks) / 4))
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
    return tuple(words if len(words) <= _MAX_WORDS else words[: _MAX_WORDS // 2] + words[-_MAX_WORDS // 2 :])


def _refuses(environment: OpenEnvironment, split: str) -> bool:
    """Tell a refusal from a crash or a repeated id, which `OpenEnvironment` reports in the same way."""
    try:
        next(iter(environment.prototype.tasks(split)), None)
    except Exception as error:
        return isinstance(error, OutriderError)
    return False


def _relist() -> None:
    """This is what the new process runs."""
    with OpenEnvironment(sys.argv[1], json.load(sys.stdin)) as environment:
        Path(sys.argv[2]).write_text(json.dumps(fingerprint_splits(list_splits(environment))))
