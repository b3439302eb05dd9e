"""The suite's `scotus` set: given a Supreme Court holding, cite a paragraph in the range that it sums up."""

import gzip
import json
import re
from collections import defaultdict
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider.corpus import Index, build_index
from outrider.corpus.questions import SPLITS, Question, write_splits
from outrider.corpus.questions.evidence import fold
from outrider.storage import write_atomically

SHORTEST = 80
"""A shorter paragraph, such as "It is so ordered", may recur outside the range, so it is not evidence."""
NUMBERING = re.compile(r"^(?:Held:|\(\w+\)|\d+\.|\s)+")


def write_set(data: Path, folder: Path) -> tuple[Path, Path]:
    """Write the documents and the questions once, and return their folders."""
    documents, questions = folder / "documents", folder / "questions"
    if not all((questions / f"{split}.jsonl").exists() for split in SPLITS):
        cases = {case["id"]: case for case in read_rows(data / "judgments.jsonl.gz")}
        holdings = {
            f"{row['case_id']}-{row['syllabus_index']}": row for row in read_rows(data / "holdings.jsonl.gz")
        }
        write_documents(cases, documents)
        with TemporaryDirectory() as scratch:
            build_index([documents], scratch, semantic=False)
            with Index(scratch) as index:
                write_questions(cases, holdings, index, questions)
    return documents, questions


def read_rows(path: Path) -> list[dict]:
    with gzip.open(path) as file:
        return [json.loads(line) for line in file]


def write_documents(cases: dict, folder: Path) -> None:
    """A file for each case, with all its opinions and without the syllabus, which holds the questions."""
    for id, case in cases.items():
        blocks = [case["case_name"]]
        for opinion in case["opinions"]:
            blocks += [opinion["caption"] or opinion["kind"], *(p["text"] for p in opinion["paragraphs"])]
        write_atomically(folder / f"{id}.txt", "\n\n".join(blocks))


def write_questions(cases: dict, holdings: dict, index: Index, folder: Path) -> None:
    """Split by case, about 70%, 10% and 20%, in an order that makes any first few a fair sample."""
    splits, texts = defaultdict(list), {}
    for id in sorted(holdings, key=hashed):
        holding = holdings[id]
        case, name = cases[holding["case_id"]], f"{holding['case_id']}.txt"
        if name not in texts:
            texts[name] = fold(index.read(index.find_documents(name)[0].id))
        quotes = [p["text"] for p in case["opinions"][0]["paragraphs"] if p["n"] in holding["paragraphs"]]
        evidence = tuple(quote for quote in quotes if len(quote) > SHORTEST and fold(quote) in texts[name])
        if evidence and (held := NUMBERING.sub("", holding["text"])):
            question = f"Where does {case['case_name']} hold this? {held}"
            tenth = hashed(case["id"]) % 10
            split = "train" if tenth < 7 else "dev" if tenth == 7 else "test"
            splits[split].append(Question(id, question, "passage", "", (name,), evidence))
    write_splits(folder, splits)


def hashed(text: str) -> int:
    return int(sha256(text.encode()).hexdigest(), 16)
