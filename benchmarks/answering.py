"""What the suite leaves out: other wordings, follow-ups, lists, abstaining, a manual, and an answer's time.

    python benchmarks/answering.py wordings runs/suite/cuad
    python benchmarks/answering.py abstaining runs/suite/cuad
    python benchmarks/answering.py follow-ups runs/suite/cuad
    python benchmarks/answering.py lists runs/suite/cuad
    python benchmarks/answering.py spreadsheet runs/suite/cuad
    python benchmarks/answering.py new-topics runs/suite/cuad --out runs/new-topics
    python benchmarks/answering.py speed runs/suite/cuad
    python benchmarks/answering.py manual INDEX_OF_THE_POSTGRESQL_MANUAL

The question sets in benchmarks/questions are model-written and model-labelled. Tune with `--split dev`.
"""

import argparse
import csv
import json
import re
import shutil
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import library_defaults  # noqa: F401
import numpy as np
from suite import DATA

import outrider
from outrider.cli.console import working
from outrider.corpus import Index, build_index
from outrider.corpus.encoders import shared_embedder
from outrider.corpus.questions import Question, read_splits, write_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.corpus.store import DIMENSIONS, with_headings
from outrider.envs.search.answers import write_answer
from outrider.envs.search.reward import succeeds
from outrider.evaluation.intervals import difference_interval, wilson
from outrider.runs.store import RUN

QUESTIONS = Path(__file__).parent / "questions"
NEW_TOPICS = ("Insurance", "Audit Rights", "Cap on Liability")
_NAMED = "the {title} of {first} and {second}"
_COMPANY_FORM = re.compile(
    r"(?i)(?:,? (?:inc|llc|l\.l\.c|ltd|limited|corp|corporation|co|company|l\.?p|plc|s\.a)\b\.?)+$"
)


def read(given: argparse.Namespace, name: str):
    text = (QUESTIONS / given.split / name).read_text()
    return list(map(json.loads, text.splitlines())) if name.endswith(".jsonl") else json.loads(text)


def rate(what: str, outcomes: list[bool]) -> None:
    low, high = wilson(share := sum(outcomes) / len(outcomes), len(outcomes))
    print(f"{what}: {share:.1%} ({100 * low:.0f} to {100 * high:.0f}) of {len(outcomes)}", flush=True)


def summarise(what: str, summary) -> None:
    low, high = summary.interval
    print(f"{what}: {summary.success_rate:.1%} ({100 * low:.0f} to {100 * high:.0f}) of {summary.episodes}")


def fill(wording: str, names: dict[str, str]) -> str:
    """A wording that begins with ~ is typed in lower case."""
    question = wording.removeprefix("~").format(**names)
    return question.lower() if wording.startswith("~") else question


def contract_names(questions: list[Question]) -> dict[str, dict[str, str]]:
    """Take each contract's title and two parties from a question that begins "In the TITLE of A and B, "."""
    pattern = re.compile(
        r"the ([A-Z][^,]*? (?:Agreement|Contract)) of (.+?) and (.+?)(?:, (?:which|how) .*|\?|\.)$"
    )
    names = {}
    for question in questions:
        if (match := pattern.search(question.question)) and not match[3].rstrip(".").split()[-1].islower():
            title, first, second = match.groups()
            short = {
                "short_first": _COMPANY_FORM.sub("", first),
                "short_second": _COMPANY_FORM.sub("", second),
            }
            names[question.documents[0]] = {"title": title, "first": first, "second": second, **short}
    return names


def wordings(run: Path, given: argparse.Namespace) -> None:
    dev = read_splits(run / "questions")["dev"]
    names = contract_names(dev)
    turns = {topic: cycle(each) for topic, each in read(given, "contract_wordings.json").items()}
    used = [(q, next(turns[q.topic])) for q in dev if q.documents[0] in names]
    reworded = [replace(q, question=fill(wording, names[q.documents[0]])) for q, wording in used]
    with TemporaryDirectory() as folder, working() as progress:
        write_splits(Path(folder), {"test": reworded})
        options = {"index": run / "index", "questions": folder}
        summary = outrider.evaluate("search", run, options=options, progress=progress)
    summarise(f"Dev in {len({wording for _, wording in used})} other wordings", summary)


def about_missing_contracts(given: argparse.Namespace) -> list[str]:
    asked = [
        wording
        for each in zip(*read(given, "contract_wordings.json").values(), strict=True)
        for wording in each
    ]
    return [
        fill(wording, names)
        for wording, names in zip(asked, read(given, "missing_contracts.json") * 2, strict=False)
    ]


def abstaining(run: Path, given: argparse.Namespace) -> None:
    missing = about_missing_contracts(given)
    dev = read_splits(run / "questions")["dev"]
    with outrider.Agent(run) as agent:
        rate("Abstains on a missing contract", [answer.abstained for answer in agent.ask_all(missing)])
        rate(
            "Abstains off the subject",
            [answer.abstained for answer in agent.ask_all(read(given, "off_subject.json"))],
        )
        answers = timed(agent, [question.question for question in dev])
    rate("Abstains on answerable dev questions", [answer.abstained for answer in answers])
    pairs = [(answer, question) for answer, question in zip(answers, dev, strict=True) if answer.citations]
    rate("Cites another contract", [any(c.document != q.documents[0] for c in a.citations) for a, q in pairs])


def conversations(run: Path, given: argparse.Namespace) -> list[tuple[dict, Question]]:
    """Give each follow-up a contract that has its topic. Those of dev are about training's contracts."""
    questions = read_splits(run / "questions")["dev" if given.split == "test" else "train"]
    names, dice = contract_names(questions), Random(0)
    questions = [each for each in questions if each.documents[0] in names]
    dice.shuffle(questions)
    turns = {
        topic: cycle([q for q in questions if q.topic == topic]) for topic in {q.topic for q in questions}
    }
    made = []
    for row in read(given, "follow_ups.jsonl"):
        target = next(turns[row["topic"]])
        others = [each for each in questions if each.topic != target.topic]
        same = dice.choice([each for each in others if each.documents == target.documents] or [target])
        other = dice.choice([each for each in others if each.documents != target.documents])
        own, theirs = names[target.documents[0]], names[other.documents[0]]
        words = {**own, **{f"other_{key}": name for key, name in theirs.items()}}
        words |= {"named": _NAMED.format(**own), "other": _NAMED.format(**theirs)}
        real = {"$same": same.question, "$other": other.question}
        before = [real.get(each) or fill(each, words) for each in row["before"]]
        texts = {key: fill(row[key], words) for key in ("follow_up", "whole")}
        made.append((row | texts | {"before": before}, target))
    return made


def follow_ups(run: Path, given: argparse.Namespace) -> None:
    """Every earlier turn is really answered. A success has the right answer and cites the evidence."""
    made, outcomes = conversations(run, given), []
    with outrider.Agent(run) as agent, Index(run / "index") as index:
        locator = EvidenceLocator(index)
        for row, target in made:
            history = []
            for question in row["before"]:
                history.append(agent.ask(question, history=history))
            answers = agent.ask(row["follow_up"], history=history), agent.ask(row["whole"])
            outcomes.append([is_success(answer, target, locator) for answer in answers])
        for kind in [*dict.fromkeys(row["kind"] for row, _ in made), "All"]:
            own = [at for at, (row, _) in enumerate(made) if kind in (row["kind"], "All")]
            followed, whole = np.array(outcomes, float)[own].T
            low, high = difference_interval(list(followed - whole), [made[at][1].documents for at in own])
            print(
                f"{kind}: {followed.mean():.1%} against {whole.mean():.1%} whole, of {len(own)}. "
                f"Difference {100 * (followed - whole).mean():+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
            )
        history = [agent.ask(made[0][1].question)]
        asides = [agent.ask(question, history=history) for question in read(given, "off_subject.json")]
        rate("Abstains off the subject, after a question", [answer.abstained for answer in asides])
        missing = (f"What about {_NAMED.format(**names)}?" for names in read(given, "missing_contracts.json"))
        rate(
            "Abstains on a missing contract", [agent.ask(each, history=history).abstained for each in missing]
        )


def labelled_contracts(run: Path, given: argparse.Namespace) -> dict[str, dict[str, str]]:
    """Give CUAD's row of labels for each contract of test, or with `--split dev` of training."""
    questions = read_splits(run / "questions")["test" if given.split == "test" else "train"]
    with (DATA / "cuad/master_clauses.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {_letters(row["Filename"]): row for row in csv.DictReader(file)}
    return {name: rows[_letters(name)] for name in sorted({each.documents[0] for each in questions})}


def _letters(file: str) -> str:
    """The labels name PDF files, and spell some of their punctuation otherwise."""
    return re.sub(r"\.(?:pdf|txt)|[^a-z0-9]", "", file.lower())


def lists(run: Path, given: argparse.Namespace) -> None:
    """Beside each list stand the documents that a keyword search for its value, or its topic, would give."""
    labels, totals = labelled_contracts(run, given), np.zeros((2, 3), int)
    with outrider.Agent(run / "index" if given.stock else run) as agent, Index(run / "index") as index:
        texts = {name: " ".join(index.terms(index.read(agent.find(name)))) for name in labels}
        for row in read(given, "lists.jsonl"):
            began, answer = time.perf_counter(), agent.ask(row["question"])
            seconds, terms = time.perf_counter() - began, index.terms(row["value"] or row["topic"])
            right = {name for name, label in labels.items() if _meets(label, row["topic"], row["value"])}
            listed = {each.document for each in answer.citations if answer.is_list} & labels.keys()
            matched = {name for name, text in texts.items() if {*terms} <= {*text.split()}}
            counts = [[len(each & right), len(each), len(right)] for each in (listed, matched)]
            totals += counts
            print(f"{row['question']} {seconds:.0f} s. Right, listed, labelled:", *counts, "by keywords")
    for what, (right, listed, labelled) in zip(("Lists", "Keywords"), totals, strict=True):
        rate(f"{what}, precision", [True] * right + [False] * (listed - right))
        rate(f"{what}, recall", [True] * right + [False] * (labelled - right))


def _meets(label: dict[str, str], topic: str, value: str | None) -> bool:
    answer = label[f"{topic}-Answer"]
    if value is None:
        return label[topic] not in ("", "[]")
    # A date's label may have two figures for its year.
    return value in answer or (value.isdigit() and answer.endswith(f"/{value[-2:]}"))


def spreadsheet(run: Path, given: argparse.Namespace) -> None:
    """Time the whole sheet. A row succeeds with the right answer and a citation of the evidence."""
    labels = labelled_contracts(run, given)
    with outrider.Agent(run / "index" if given.stock else run) as agent, TemporaryDirectory() as folder:
        began = time.perf_counter()
        answers = agent.ask_each("Which law governs this agreement?", out=Path(folder, "law.xlsx"))
        print(f"{len(answers)} rows in {time.perf_counter() - began:.0f} s")
    rows = {each.document: each for each in answers}
    asked = [
        q for split in read_splits(run / "questions").values() for q in split if q.documents[0] in labels
    ]
    with Index(run / "index") as index:
        locator, asked = EvidenceLocator(index), [q for q in asked if q.topic == "Governing Law"]
        rate("Right, with its evidence", [is_success(rows[q.documents[0]], q, locator) for q in asked])
    silent = [name for name, label in labels.items() if not _meets(label, "Governing Law", None)]
    rate("Empty, where the labels have no such clause", [rows[name].abstained for name in silent])


def is_success(answer: outrider.Answer, question: Question, locator: EvidenceLocator) -> bool:
    reply = write_answer(answer.answer, [citation.id for citation in answer.citations])
    return not answer.abstained and succeeds(reply, question, locator.locate(question))


def new_topics(run: Path, given: argparse.Namespace) -> None:
    """Dev's other topics set the thresholds, and its new ones are held out."""
    splits, out = read_splits(run / "questions"), given.out
    old = {split: [q for q in splits[split] if q.topic not in NEW_TOPICS] for split in ("train", "dev")}
    write_splits(out / "questions", old | {"test": [q for q in splits["dev"] if q.topic in NEW_TOPICS]})
    if not (out / "run").exists():
        shutil.copytree(run / "index", out / "run/index")
        RUN.write(out / "run", {"kind": "learn", "identity": {}})
    with working() as progress:
        documents, questions = DATA / "cuad/full_contract_txt", out / "questions"
        report = outrider.learn(
            documents, questions=questions, out=out / "run", agent=False, progress=progress
        )
    for row in report.rows:
        low, high = row.interval
        print(f"{row.name}: {row.success_rate:.1%} ({100 * low:.0f} to {100 * high:.0f}) of {row.questions}")


def manual(index: Path, given: argparse.Namespace) -> None:
    """An answer is useful if its own words hold the command, setting or value that the label names."""
    rows = read(given, "postgresql.jsonl")
    with outrider.Agent(index) as agent:
        answers = timed(agent, [row["question"] for row in rows])
    pages = [
        bool(a.citations) and a.citations[0].document in r["pages"]
        for a, r in zip(answers, rows, strict=True)
    ]
    useful = [
        any(word.lower() in a.answer.lower() for word in r["any_of"])
        for a, r in zip(answers, rows, strict=True)
    ]
    rate("The right page", pages)
    rate("A useful answer", useful)
    rate("Both", [page and words for page, words in zip(pages, useful, strict=True)])


def speed(run: Path, _: argparse.Namespace) -> None:
    """Time the stock pipeline on the contracts, and on ten times as many. Only a sample is embedded."""
    questions = [each.question for each in read_splits(run / "questions")["dev"][::6]]
    with TemporaryDirectory() as scratch:
        for index in run / "index", tenfold(run / "index", Path(scratch)):
            with Index(index) as opened:
                places = range(0, opened.passage_count, opened.passage_count // 512)
                texts = [with_headings(opened.store.passage_at(place)) for place in places]
                embedder, began = shared_embedder(opened.language), time.perf_counter()
                embedder.embed(texts)
                each = (time.perf_counter() - began) / len(texts)
                print(f"{opened.passage_count:,} passages, embedded in {1000 * each:.1f} ms each")
            with outrider.Agent(index) as agent:
                # The ranker remembers its scores, so each size gets other questions.
                timed(agent, questions[index.is_relative_to(scratch) :: 2])


def tenfold(index: Path, scratch: Path) -> Path:
    """Add nine copies of each contract under other names. Their vectors are repeats, which cost the same."""
    (copies := scratch / "documents").mkdir()
    for number, file in enumerate((DATA / "cuad/full_contract_txt").iterdir()):
        text = file.read_text()
        for letter in "bcdfghjkl":
            opening = re.sub(r"\b[A-Z]\w+", rf"\g<0>{letter}x", text[:8000])
            (copies / f"{number}{letter}.txt").write_text(opening + text[8000:])
    larger, began = shutil.copytree(index, scratch / "index"), time.perf_counter()
    report = build_index([copies], larger, semantic=False)
    print(f"Keywords for {report.documents:,} documents: {time.perf_counter() - began:.0f} s")
    [vectors] = larger.glob("edition-*/vectors.f32")
    np.resize(np.fromfile(vectors, np.float32), report.passages * DIMENSIONS).tofile(vectors)
    return larger


def timed(agent: outrider.Agent, questions: list[str]) -> list:
    answers, seconds = [], []
    for question in questions:
        began = time.perf_counter()
        answers.append(agent.ask(question))
        seconds.append(time.perf_counter() - began)
    print(f"Seconds for an answer: median {median(seconds):.2f}, slowest {max(seconds):.2f}")
    return answers


def main() -> None:
    functions = wordings, abstaining, follow_ups, lists, spreadsheet, new_topics, manual, speed
    checks = {each.__name__.replace("_", "-"): each for each in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("run", type=Path, help="The suite's run on cuad, or for the manual an index.")
    parser.add_argument("--stock", action="store_true", help="For lists and spreadsheet: the run's index.")
    parser.add_argument("--out", type=Path, default=Path("runs/new-topics"))
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="Of benchmarks/questions.")
    given = parser.parse_args()
    checks[given.check](given.run, given)


if __name__ == "__main__":
    main()
