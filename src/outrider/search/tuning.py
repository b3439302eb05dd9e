"""Tuning the pipeline on a user's questions, into a folder. The same call again goes on where it stopped."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

import torch

from outrider.core.digest import digest
from outrider.core.progress import Progress
from outrider.corpus.answering.candidates import Candidate
from outrider.corpus.answering.pipeline import PIPELINE, RANKER, READER, TOPICS, Pipeline
from outrider.corpus.encoders import Encoder, Ranker, Reader
from outrider.corpus.questions import Question, fingerprint_questions
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.search.calibration import calibrate, scope_rules
from outrider.search.encoder_tuning import tune_ranker, tune_reader
from outrider.search.examples import Example, make_example
from outrider.search.rungs import Tuning
from outrider.search.topic_fitting import fit_topics
from outrider.storage import PARTIAL

_MOST_QUESTIONS = 5000
_MOST_DEV = 300
_TUNED_RULES = {"candidates": 12, "threshold": -2.0, "named_threshold": -9.0, "topic_threshold": -6.0}


def tune_pipeline(
    stock: Pipeline,
    train: Sequence[Question],
    dev: Sequence[Question],
    folder: Path,
    settings: Tuning,
    seed: int,
    progress: Progress,
    any_data: bool = False,
) -> tuple[int, float]:
    """Return the tokens and the seconds that it took. With `any_data`, one that was finished stays."""
    index = stock.index
    record = PIPELINE.read(folder) if PIPELINE.holds(folder) else {}
    models = {RANKER: stock.ranker_name, READER: stock.reader_name}
    questions = fingerprint_questions({"train": train, "dev": dev})
    source = digest(index.fingerprint, index.has_vectors, questions, models, settings.model_dump(), seed)
    terms = digest(models, settings.model_dump(), seed)
    stays = any_data and "fingerprint" in record and record.get("terms", terms) == terms
    if record.get("source") != source and not stays:
        shutil.rmtree(folder, ignore_errors=True)
        record = {**models, "source": source, "terms": terms, "tokens": {}, "seconds": 0.0}
    if "fingerprint" in record:
        return sum(record["tokens"].values()), record["seconds"]
    began, locator = time.monotonic() - record["seconds"], EvidenceLocator(index)

    def save(**fields: object) -> None:
        record.update(fields, seconds=time.monotonic() - began)
        PIPELINE.write(folder, record)

    def keep(part: str, encoder: Encoder, tokens: int) -> None:
        if tokens:
            shutil.rmtree(folder / part, ignore_errors=True)
            encoder.save(partial := folder / f"{part}{PARTIAL}")
            partial.rename(folder / part)
        save(tokens=record["tokens"] | {part: tokens})

    save()
    (folder / TOPICS).unlink(missing_ok=True)
    pipeline = Pipeline(index, folder)
    train = Random(seed).sample(train, min(len(train), _MOST_QUESTIONS))
    pipeline.rules = scope_rules(pipeline, locator, train)
    examples: list[Example] = []
    shared: dict[Candidate, Candidate] = {}
    for done, question in enumerate(sorted(train, key=lambda each: each.documents), start=1):
        examples += filter(None, [make_example(pipeline, locator, question, shared)])
        progress("Gathering passages", done, len(train))
    if topics := fit_topics(index, Random(seed).sample(examples, len(examples))):
        topics.save(folder / TOPICS)
    pipeline.topics = topics
    torch.manual_seed(seed)
    if RANKER not in record["tokens"]:
        ranker = Ranker(stock.ranker_name, tunable=True)
        tokens = tune_ranker(ranker, pipeline, examples, settings.ranker_tokens, Random(seed), progress)
        keep(RANKER, ranker.encoder, tokens)
    if READER not in record["tokens"]:
        # A language with no pretrained reader gets one from its ranker's layers.
        reader = Reader(stock.reader_name or stock.ranker_name, tunable=True)
        tokens = tune_reader(reader, pipeline, examples, settings.reader_tokens, Random(seed), progress)
        keep(READER, reader.encoder, tokens)
    rules, tuned = pipeline.rules, Pipeline(index, folder)
    tuned.rules = rules.model_copy(update=_TUNED_RULES if record["tokens"][RANKER] else {})
    save(rules=calibrate(tuned, locator, dev[:_MOST_DEV], progress).model_dump())
    save(fingerprint=digest({name: value for name, value in record.items() if name != "seconds"}))
    return sum(record["tokens"].values()), record["seconds"]
