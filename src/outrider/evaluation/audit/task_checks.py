"""Checks of the tasks alone: that they repeat, and that no two splits share one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations

from outrider.core.digest import digest
from outrider.core.task import Task
from outrider.evaluation.audit.answers import named_answer
from outrider.evaluation.audit.report import Check, skipped

Splits = Mapping[str, Sequence[Task]]
Fingerprints = dict[str, list[str]]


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


def _shared(first: Sequence[Task], second: Sequence[Task]) -> list[Task]:
    """Ids are often counted from 0 in each split, so a task is known by what it asks and expects."""
    contents = [[digest(task.prompt, task.hidden) for task in tasks] for tasks in (first, second)]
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
