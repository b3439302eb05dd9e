"""Measure reading, indexing and search. OUTRIDER_DATA leads to the data (see docs/benchmarks.md)."""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from math import log2
from pathlib import Path
from statistics import mean, median, quantiles, stdev
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from outrider.corpus import Hit, Index, build_index
from outrider.corpus.retrieval.index import VECTOR_SHARE

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
PASSAGES_SEARCHED = 40
Figures = dict[str, Any]


def formats() -> Figures:
    """Index the legal files, and compare the memorandum's three formats."""
    with _scratch() as out:
        start = perf_counter()
        report = build_index([DATA / "legal-formats"], out, semantic=False)
        seconds = perf_counter() - start
        with Index(out) as index:
            versions = [index.passages(d.id) for d in index.documents() if "memorandum" in d.name]
    labels = [[label for p in passages for label in p.section.split(" > ")] for passages in versions]
    numbered = [list(dict.fromkeys(label for label in found if label[:1].isdigit())) for found in labels]
    words = [Counter(word for p in passages for word in re.findall(r"\w+", p.text)) for passages in versions]
    return {
        "documents": report.documents,
        "skipped": len(report.skipped),
        "seconds": seconds,
        "numbered_sections": list(map(len, numbered)),
        "same_numbered_sections": all(found == numbered[0] for found in numbered),
        "least_share_of_words_in_common": min(
            (a & b).total() / (a | b).total() for a, b in combinations(words, 2)
        ),
    }


def scifact(split: str, index: Path | None, keyword_only: bool, vector_share: list[float]) -> Figures:
    """nDCG@10 on SciFact. A document ranks where its best passage does."""
    queries = {row["_id"]: row["text"] for row in _rows(DATA / "scifact/queries.jsonl")}
    relevant = defaultdict(set)
    with (DATA / f"scifact/qrels/{split}.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            relevant[row["query-id"]].add(row["corpus-id"])
    with _scratch() as scratch:
        build_index([DATA / "scifact/corpus.jsonl"], index or scratch, semantic=not keyword_only)
        with Index(index or scratch) as corpus:
            searches: dict[str, Callable[..., list[Hit]]] = {"keyword": corpus.keyword_search}
            if not keyword_only:
                searches["semantic"] = corpus.semantic_search
                searches |= {
                    f"hybrid_{s}": partial(corpus.hybrid_search, vector_share=s) for s in vector_share
                }
            scores = {
                name: [
                    _ndcg(search(queries[id], k=PASSAGES_SEARCHED, snippet_chars=1200), wanted)
                    for id, wanted in relevant.items()
                ]
                for name, search in searches.items()
            }
    figures: Figures = {"queries": len(relevant)} | {name: mean(found) for name, found in scores.items()}
    for name in (name for name in scores if name.startswith("hybrid")):
        gains = [fused - keyword for fused, keyword in zip(scores[name], scores["keyword"], strict=True)]
        margin = 1.96 * stdev(gains) / len(gains) ** 0.5
        figures[f"{name}_gain_interval"] = [round(mean(gains) + side * margin, 4) for side in (-1, 1)]
    return figures


def contracts(limit: int | None, times: int) -> Figures:
    """Time keyword indexing and search on the contracts, and with --times on a multiple of them."""
    files = sorted((DATA / "cuad/full_contract_txt").glob("*.txt"))[:limit]
    figures = _time_corpus(files, 1)
    if times > 1:
        larger = _time_corpus(files, times)
        growth = larger["index_seconds"] / figures["index_seconds"]
        figures |= {f"larger_{name}": value for name, value in larger.items()} | {"time_growth": growth}
    return figures


def _time_corpus(files: list[Path], times: int) -> Figures:
    questions = [row["question"] for row in _rows(DATA / "cuad/questions/dev.jsonl")]
    with _scratch() as folder:
        for copy in range(times):
            (target := folder / f"documents/{copy}").mkdir(parents=True)
            for file in files:
                # A last line of its own keeps each from being an exact copy.
                (target / file.name).write_bytes(
                    file.read_bytes() + f"\n\nCopy {copy}\n".encode() * (copy > 0)
                )
        seconds, mebibytes = _time_indexing(folder / "documents", folder / "index")
        seconds_again, _ = _time_indexing(folder / "documents", folder / "index")
        with Index(folder / "index") as index:
            over_corpus, inside = [], []
            for question in questions:
                start = perf_counter()
                hits = index.keyword_search(question)
                middle = perf_counter()
                index.keyword_search(question, within=hits[0].id.partition(":")[0] if hits else "d1")
                over_corpus.append(1000 * (middle - start))
                inside.append(1000 * (perf_counter() - middle))
            return {
                "documents": len(index.documents()),
                "passages": index.passage_count,
                "index_seconds": seconds,
                "index_peak_mib": mebibytes,
                "index_again_seconds": seconds_again,
                "disk_mb": sum(file.stat().st_size for file in (folder / "index").rglob("*")) / 1e6,
                "query_median_ms": median(over_corpus),
                "query_p95_ms": quantiles(over_corpus, n=20)[-1],
                "query_within_median_ms": median(inside),
            }


def _time_indexing(documents: Path, out: Path) -> tuple[float, float]:
    """Return the command's seconds, start-up included, and its peak memory in MiB."""
    command = [Path(sys.executable).with_name("outrider"), "index", documents, "--out", out, "--no-semantic"]
    start = perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("Indexing failed.")
    return perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _ndcg(hits: list[Hit], relevant: set[str]) -> float:
    ranked = list(dict.fromkeys(hit.document for hit in hits))[:10]
    gain = sum(1 / log2(rank + 2) for rank, name in enumerate(ranked) if name in relevant)
    return gain / sum(1 / log2(rank + 2) for rank in range(min(10, len(relevant))))


def _rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="outrider-benchmark-") as folder:
        yield Path(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)

    def add(measure: Callable[..., Figures]) -> argparse.ArgumentParser:
        options = measures.add_parser(measure.__name__, help=measure.__doc__)
        options.add_argument("--json", action="store_true")
        options.set_defaults(measure=measure)
        return options

    add(formats)
    options = add(scifact)
    options.add_argument("--split", choices=["train", "test"], default="test")
    options.add_argument("--index", type=Path, help="keep the index here, to embed only once")
    options.add_argument("--keyword-only", action="store_true")
    options.add_argument("--vector-share", type=float, nargs="+", default=[VECTOR_SHARE])
    options = add(contracts)
    options.add_argument("--limit", type=int, help="take only the first contracts")
    options.add_argument("--times", type=int, default=1)
    arguments = vars(parser.parse_args())
    if not DATA.is_dir():
        parser.error(f"{DATA} does not exist: set OUTRIDER_DATA to the folder of data")
    measure, as_json = arguments.pop("measure"), arguments.pop("json")
    figures = {name: round(v, 4) if isinstance(v, float) else v for name, v in measure(**arguments).items()}
    print(json.dumps(figures, indent=2) if as_json else "\n".join(f"{n}: {v}" for n, v in figures.items()))


if __name__ == "__main__":
    main()
