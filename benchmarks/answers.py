"""Does the maths grader accept every reference answer of GSM8K and MATH-500, and no other problem's?

Run `python benchmarks/answers.py`. The data is under OUTRIDER_DATA, by default ../shared/data.
Every pair of distinct references within a set is graded. It also reads MMLU's science questions.
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import permutations
from pathlib import Path

from outrider.corpus.json_rows import read_rows
from outrider.envs import stem
from outrider.envs.math.grading import Verdict, Verifiers, as_number, as_words, final_answer, grade, tidy
from outrider.envs.math.problems import parse_row
from outrider.envs.stem import LETTERS, chosen

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
SETS = {"GSM8K": ["gsm8k/train.jsonl", "gsm8k/test.jsonl"], "MATH-500": ["math500/test.jsonl"]}


def count(name: str, cases: Sequence, accepts: Callable[..., bool]) -> None:
    refused = [case for case in cases if not accepts(*case)]
    print(f"  {name}: {len(cases) - len(refused):,} of {len(cases):,}")
    for case in refused[:10]:
        print(f"    refused: {case[0]!r} for {case[1][-80:]!r}")


def measure(name: str, verifiers: Verifiers) -> None:
    rows = [row for file in SETS[name] for _, row in read_rows(DATA / file)]
    references = [parse_row("id", row).hidden["answer"] for row in rows]
    distinct = sorted(set(references))

    def accepts(reference: str, reply: str) -> bool:
        return grade(reference, final_answer(reply), verifiers) is Verdict.RIGHT

    print(f"{name}: {len(rows):,} problems, {len(distinct):,} distinct references")
    count("Accepted in a box", [(each, f"So \\boxed{{{each}}}.") for each in references], accepts)
    solutions = [row.get("solution", row["answer"]) for row in rows]
    count("Accepted as the whole published solution", list(zip(references, solutions, strict=True)), accepts)
    # Equal text is accepted unread, so this shows that the algebra can read the references too.
    algebraic = [text for text in map(tidy, distinct) if as_number(text) is None and not as_words(text)]
    count("Equal to themselves by math-verify", [(text, text) for text in algebraic], verifiers.equal)

    verdicts: Counter[Verdict] = Counter()
    respelled = 0
    for reference, answer in permutations(distinct, 2):
        verdicts[verdict := grade(reference, answer, verifiers)] += 1
        if verdict is Verdict.RIGHT and reference.replace(",", "") == answer.replace(",", ""):
            respelled += 1
        elif verdict is not Verdict.WRONG:
            print(f"    {verdict}: {answer}  for  {reference}", flush=True)
    print(f"  Another problem's answer accepted: {verdicts[Verdict.RIGHT]} of {verdicts.total():,} pairs")
    print(f"  Of those, {respelled} differ only by thousands separators. The others are listed above.")


def measure_choices() -> None:
    tasks = [stem.parse_row("id", row).hidden for _, row in read_rows(DATA / "mmlu-stem/test.jsonl")]
    marks = Counter(
        (letter == task["answer"], chosen(letter, task["choices"]) == task["answer"])
        for task in tasks
        for letter in LETTERS[: len(task["choices"])]
    )
    print(f"MMLU-STEM: the right letter accepted for {marks[True, True]:,} of {len(tasks):,} questions")
    print(f"  A wrong letter accepted: {marks[False, True]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SETS, help="One set, without MMLU.")
    only = parser.parse_args().only
    with closing(Verifiers(seconds=5)) as verifiers:
        for name in [only] if only else SETS:
            measure(name, verifiers)
    if not only:
        measure_choices()


if __name__ == "__main__":
    main()
