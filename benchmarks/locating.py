"""How often `questions --locate` quotes the right passage, on the contract benchmark's dev questions.

Run `python benchmarks/locating.py`. The data is under OUTRIDER_DATA, by default ../shared/data.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question, read_questions
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.search.questions.locating import propose_evidence

CUAD = Path(os.environ.get("OUTRIDER_DATA", "../shared/data")) / "cuad"


def locates(index: Index, locator: EvidenceLocator, question: Question, bare: Question) -> bool:
    """Say whether the proposed quote shares a passage with the experts' evidence."""
    found = propose_evidence(index, locator, bare)
    return bool(found and locator.locate(found)[0].passages & locator.locate(question)[0].passages)


def measure(index: Index) -> None:
    locator = EvidenceLocator(index)
    dev = read_questions(CUAD / "questions/dev.jsonl")

    def show(name: str, outcomes: Sequence[bool]) -> None:
        print(f"{sum(outcomes) / len(outcomes):4.0%}  {name}")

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
            measure(index)


if __name__ == "__main__":
    main()
