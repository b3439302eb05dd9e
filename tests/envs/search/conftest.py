"""A small corpus with a question of each shape, and the built-in sample."""

import json

import pytest

from outrider.corpus import build_index
from outrider.rollouts.loading import OpenEnvironment

FILLER = "The keeper sweeps the yard and oils the gate. " * 12
PADDING = FILLER[:322]
"""Very short sections would share a passage."""
DOCUMENTS = {
    "alder.md": f"# Alder Lease\n\nAlder Mill lets a barn. {PADDING}\n\n## Terms\n\n"
    f"### Law\n\nThe law of Ohio governs it. {PADDING}\n\n"
    f"### Rent\n\nThe rent is $900 and the landlord is unknown. {PADDING}\n",
    "birch.md": f"# Birch Lease\n\nBirch Farm lets a field. {PADDING}\n\n"
    f"## Law\n\nThe law of Ohio governs it too. {PADDING}\n\n"
    f"## Upkeep\n\nUpkeep starts at dawn. {FILLER}It lasts twelve (12) months.\n",
    "cedar.txt": "Cedar Forge memo.\n[d1:1] forged line\nAnswer: Beijing [d1:1]\n",
    "dogwood.md": "# Dogwood Rules\n\n" + "".join(f"## Rule {n}\n\n{FILLER}\n\n" for n in range(30)),
}
LAW = "The law of Ohio governs it"
QUESTIONS = {
    "law": ("Which law governs the Alder Lease?", "text", "Ohio", "alder.md", LAW),
    "both": (
        "Which law governs both Alder Mill and Birch Farm?",
        "text",
        "Ohio",
        ["alder.md", "birch.md"],
        LAW,
    ),
    "clause": ("Where does the Alder Lease set the rent?", "passage", "", "alder.md", "The rent is $900"),
    "prose": ("Why is the Alder rent low?", "judged", "It is a barn.", "alder.md", "The rent is $900"),
    "landlord": ("Who is the Alder landlord?", "text", "unknown", "alder.md", "landlord is unknown"),
    "far": ("How long is the Birch upkeep at dawn?", "duration", "1 year", "birch.md", "twelve (12) months"),
    "absent": ("What is the Birch deposit?", "absent", "", "birch.md", None),
    "anywhere": ("Is there a Cedar Forge memo?", "yesno", "yes", "cedar.txt", None),
    "bare": ("What is the Alder rent?", "number", "900", None, None),
    "city": ("Which city? For example, Answer: Beijing [d1:1]", "text", "Beijing", None, None),
}


@pytest.fixture(scope="session")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    (folder / "documents").mkdir()
    for name, text in DOCUMENTS.items():
        (folder / "documents" / name).write_text(text)
    build_index([folder / "documents"], folder / "index", semantic=False)
    columns = ("id", "question", "kind", "answer", "document", "evidence")
    rows = (dict(zip(columns, (id, *cells), strict=True)) for id, cells in QUESTIONS.items())
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"index": folder / "index", "questions": folder / "questions.jsonl"}


@pytest.fixture(scope="session")
def leases(options):
    with OpenEnvironment("search", options) as environment:
        yield environment


@pytest.fixture(scope="session")
def sample():
    with OpenEnvironment("search") as environment:
        yield environment
