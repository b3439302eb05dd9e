"""How far the demonstration's recipe gets on the contract benchmark's dev questions, with no model.

Run `python benchmarks/recipe.py`. The data is under OUTRIDER_DATA, by default ../shared/data.
"""

import argparse
import json
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider.corpus import Index, build_index
from outrider.corpus.evidence import EvidenceLocator
from outrider.corpus.questions import Question, read_questions
from outrider.envs.search import Search
from outrider.envs.search.demonstration import Demonstrator
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.results import document_of
from outrider.workflows.questions import write_questions
from outrider.workflows.questions.locating import propose_evidence

CUAD = Path(os.environ.get("OUTRIDER_DATA", "../shared/data")) / "cuad"


def retrieves(index: Index, locator: EvidenceLocator, question: Question, k: int) -> bool:
    [evidence] = locator.locate(question)
    return any(hit.id in evidence.passages for hit in index.keyword_search(question.question, k=k))


def recipe_succeeds(index: Index, locator: EvidenceLocator, script: Demonstrator, question: Question) -> bool:
    """Take the first document and its top hit. Labels only grade: is it evidence that shows the answer?"""
    [evidence] = locator.locate(question)
    for first in index.keyword_search(script.opening_query(question), k=1):
        query, within = script.inner_query(question), document_of(first.id)
        for hit in index.keyword_search(query, within=within, k=1, snippet_chars=Search().snippet_chars):
            return hit.id in evidence.passages and copy_answer(question, hit.snippet) is not None
    return False


def locates(index: Index, locator: EvidenceLocator, question: Question, bare: Question) -> bool:
    """Say whether the proposed quote shares a passage with the experts' evidence."""
    found = propose_evidence(index, locator, bare)
    return bool(found and locator.locate(found)[0].passages & locator.locate(question)[0].passages)


def measure(index: Index, scratch: Path) -> None:
    locator = EvidenceLocator(index)
    train, dev = (read_questions(CUAD / "questions" / f"{split}.jsonl") for split in ("train", "dev"))
    # Of the test split, only the documents' names are used.
    test_rows = (CUAD / "questions" / "test.jsonl").read_text(encoding="utf-8").strip().split("\n")
    held_out = {json.loads(row)["document"] for row in test_rows} | {q.documents[0] for q in dev}
    start = time.process_time()
    report = write_questions(index.path, scratch / "questions", exclude=held_out)
    print(f"Generated in {time.process_time() - start:.0f} s of one core: {report}")
    generated = read_questions(scratch / "questions" / "train.jsonl")

    def show(name: str, outcomes: Sequence[bool]) -> None:
        print(f"{sum(outcomes) / len(outcomes):4.0%}  {name}")

    for k in 1, 3:
        show(f"One search, evidence in the top {k}", [retrieves(index, locator, q, k) for q in dev])
    script = Demonstrator(index, locator, lambda: [*train, *generated])
    for name, as_generated in ("labelled", False), ("generated", True):
        asked = [replace(question, generated=as_generated) for question in dev]
        show(
            f"The recipe, from {name} questions", [recipe_succeeds(index, locator, script, q) for q in asked]
        )
    answered = [question for question in dev if question.answer]
    for name, bare in ("and document", {"evidence": ()}), ("alone", {"evidence": (), "documents": ()}):
        right = [locates(index, locator, question, replace(question, **bare)) for question in answered]
        show(f"--locate from the answer {name}, of {len(answered)} questions", right)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", type=Path, help="An index of the contracts, to save building one.")
    given = parser.parse_args().index
    with TemporaryDirectory() as scratch:
        if given is None:
            build_index([CUAD / "full_contract_txt"], given := Path(scratch, "index"), semantic=False)
        with Index(given) as index:
            measure(index, Path(scratch))


if __name__ == "__main__":
    main()
