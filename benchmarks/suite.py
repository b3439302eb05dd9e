"""The search suite: `learn` with its defaults on each public set, beside the stock pipeline.

Run `python benchmarks/suite.py --out runs/suite`, or name some sets. The data is under OUTRIDER_DATA, by
default ../shared/data. Each set is an ordinary run under --out, so the same command resumes.
"""

import argparse
import os
import sys
from pathlib import Path

import opinions

import outrider
from outrider.cli.arguments import pairs
from outrider.cli.console import print_table, working
from outrider.evaluation.intervals import resample_mean
from outrider.search.report import REPORT, LearnReport, read_report

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
SETS = ("cuad", "hotpotqa", "2wiki", "squad2", "contractnli", "scotus", "xquad_de")
CITATION_ALONE = ("xquad_de",)
"""The rules that grade an answer's words read English."""
MULTI_STEP = {"warm_start": {"demonstrations": 800, "epochs": 2}}
BUDGETS = {"hotpotqa": MULTI_STEP, "2wiki": MULTI_STEP}


def inputs(name: str, out: Path) -> tuple[Path, Path]:
    """Return a set's documents and its folder of questions."""
    if name == "cuad":
        return DATA / "cuad/full_contract_txt", DATA / "cuad/questions"
    if name == "scotus":
        return opinions.write_set(DATA / "scotus", out / "scotus-inputs")
    return DATA / f"qa/{name}/corpus.jsonl", DATA / f"qa/{name}/questions"


def cells(name: str, run: Path, report: LearnReport) -> list[str]:
    shown = []
    for row in report.rows:
        rate, (low, high) = row.success_rate, row.interval
        if name in CITATION_ALONE:
            episodes = [each for each in outrider.read_episodes(run / row.evaluation) if each.reward]
            cited = [each.reward.metrics["evidence_cited"] for each in episodes]
            rate, (low, high) = (
                sum(cited) / len(cited),
                resample_mean(cited, [each.cluster for each in episodes]),
            )
        is_kept = row.evaluation == report.kept_evaluation and "kept" not in "".join(shown)
        shown.append(f"{100 * rate:.1f} ({100 * low:.0f} to {100 * high:.0f}){', kept' * is_kept}")
    return [name, *shown, *["not run"] * (4 - len(shown))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"Of {', '.join(SETS)}. Default: all.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--no-agent", action="store_true", help="Stop at the tuned pipeline.")
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="A setting, as for outrider learn."
    )
    parser.add_argument("--report", action="store_true", help="Only print what has finished.")
    given = parser.parse_args()
    if unknown := set(given.sets) - set(SETS):
        parser.error(f"there is no set {min(unknown)!r}")
    for name in [] if given.report else given.sets or SETS:
        documents, questions = inputs(name, given.out)
        config = BUDGETS.get(name, {}) | pairs(given.set, "--set")
        terms = {"split": given.split, "agent": not given.no_agent, "config": config}
        try:
            with working() as progress:
                report = outrider.learn(
                    documents, questions=questions, out=given.out / name, progress=progress, **terms
                )
        except outrider.OutriderError as error:
            sys.exit(f"Error in {name}: {error}")
        print(name, *report.ladder, sep="\n  ", flush=True)
    finished = [name for name in SETS if (given.out / name / REPORT).exists()]
    rows = [cells(name, given.out / name, read_report(given.out / name)) for name in finished]
    print_table(("Set", "Stock pipeline", "Tuned pipeline", "Agent after SFT", "Agent after RL"), rows)


if __name__ == "__main__":
    main()
