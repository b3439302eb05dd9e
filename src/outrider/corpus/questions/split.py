"""Split questions so that no document is asked about in two splits."""

from collections import Counter
from collections.abc import Callable, Sequence

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus.questions.rows import Question

SPLITS = ("train", "dev", "test")
_HELD_OUT = {"test": 0.2, "dev": 0.1}


def split_by_document(
    questions: Sequence[Question],
    documents_of: Callable[[Question], Sequence[str]] = lambda question: question.documents,
) -> dict[str, list[Question]]:
    """Give about 70%, 10% and 20% of the questions to train, dev and test, and at least one to each.

    The result does not depend on the order of rows. `documents_of` gives each document one name, where
    the rows may spell it in several ways.
    """
    groups = link_groups([documents_of(q) or [f"question: {q.question}"] for q in questions])
    sizes = Counter(groups)
    if len(sizes) < len(SPLITS):
        raise OutriderError(
            f"train, dev and test need questions about at least 3 separate documents, and these cover "
            f"{len(sizes)}: add some, or give a folder with train.jsonl, dev.jsonl and test.jsonl"
        )
    free = sorted(sizes, key=digest)
    split_of = {}
    for split, share in _HELD_OUT.items():
        room = share * len(questions)
        chosen = []
        for group in free:
            if sizes[group] < 2 * room:  # Taking it leaves the split nearer to its share.
                chosen.append(group)
                room -= sizes[group]
        # Each split that is still to come keeps a group.
        chosen = chosen[: len(free) - SPLITS.index(split)] or [min(free, key=sizes.__getitem__)]
        split_of.update(dict.fromkeys(chosen, split))
        free = [group for group in free if group not in split_of]
    splits: dict[str, list[Question]] = {split: [] for split in SPLITS}
    for question, group in zip(questions, groups, strict=True):
        splits[split_of.get(group, "train")].append(question)
    return splits


def link_groups(names: Sequence[Sequence[str]]) -> list[str]:
    """Name each row's group by the least of the documents that questions link it to."""
    parent = {name: name for row in names for name in row}

    def root(name: str) -> str:
        while parent[name] != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for row in names:
        roots = [root(name) for name in row]
        parent.update(dict.fromkeys(roots, min(roots)))
    return [root(row[0]) for row in names]
