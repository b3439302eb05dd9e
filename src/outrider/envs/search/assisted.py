"""The `assist` option of `search`: the agent starts from the pipeline's results."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random

from outrider import Grammar, OutriderError, Script, Task, Tool
from outrider.corpus.answering.pipeline import PIPELINE, Pipeline
from outrider.corpus.questions import Question
from outrider.envs.search.ablations import blank
from outrider.envs.search.answers import ABSTENTION
from outrider.envs.search.assistant import Assistant
from outrider.envs.search.plain import PlainSearch
from outrider.envs.search.results import document_of, is_under
from outrider.envs.search.teacher import relay, teach
from outrider.envs.search.variations import vary

_INSTRUCTIONS = 'Reply "Answer: short answer [id]", search again, or reply "Answer: I don\'t know".'
_UNANSWERABLE_SHARE = 0.06


class AssistedSearch(PlainSearch):
    """With the option off, it changes nothing."""

    assist: bool = False
    no_agent: bool = False
    """The demonstration says what the pipeline answers, so that it is measured with no language model."""
    pipeline: Path | None = None
    """A tuned pipeline, such as RUN/pipeline. By default the pretrained models serve as they are."""
    ranker: str | None = None
    reader: str | None = None

    def __init__(self) -> None:
        super().__init__()
        self.assist |= self.no_agent
        if self.assist:
            self.instructions = "" if self.no_agent else _INSTRUCTIONS

    def open_resources(self) -> None:
        super().open_resources()
        if self.assist:
            try:
                self.helper = Pipeline(self.corpus, self.pipeline, ranker=self.ranker, reader=self.reader)
            except OutriderError:
                self.close_resources()
                raise

    def fingerprints(self) -> Mapping[str, str]:
        tuned = (
            {"pipeline": PIPELINE.read(self.pipeline)["fingerprint"]} if self.assist and self.pipeline else {}
        )
        vectors = {"vectors": str(self.corpus.has_vectors)} if self.no_agent else {}
        return {**super().fingerprints(), **tuned, **vectors}

    def tasks(self, split: str) -> Iterator[Task]:
        if not self.assist or self.no_agent or split != "train":
            return super().tasks(split)
        return (task for question in self._question_set().of_split(split) for task in self._varied(question))

    def list_tools(self) -> Sequence[Tool]:
        return [] if self.no_agent else super().list_tools()

    def setup(self) -> None:
        if self.assist:
            question, hidden = self.question.question, self.task.hidden
            self._assistant = Assistant(
                self.helper,
                question,
                self._trail,
                self.snippet_chars,
                hidden.get("within"),
                hidden.get("without", ()),
            )
            shown = self._assistant.opening(is_brief=not self.no_agent)
            shown = blank(shown) if getattr(self, "blank_evidence", False) else shown
            self.task = self.task.model_copy(update={"prompt": f"{question}\n\n{shown}"})

    def reply_grammar(self) -> Grammar | None:
        if not self.assist:
            return None
        ids = sorted(self._trail.shown)
        sections = sorted({id.rsplit(":", cut)[0] for id in ids for cut in range(id.count(":") + 1)})
        cited = rf"(?: [^\s\[][^\n\[]*)?(?: \[(?:{'|'.join(ids)})\]){{1,8}}|" if ids else ""
        return Grammar(f"{cited} {re.escape(ABSTENTION)}", {"id": sections, "within": sections})

    def demonstrate(self) -> Script | None:
        if not self.assist:
            return super().demonstrate()
        if self.no_agent:
            return relay(self._assistant)
        return self._with_prose(teach(self._assistant, self.question, self._locator.locate(self.question)))

    def _results(self, query: str, within: str | None, by_keyword: bool) -> str:
        if not self.assist:
            return super()._results(query, within, by_keyword)
        scope = self.task.hidden.get("within")
        return self._assistant.search(
            query, within if within and is_under(within, scope) else None, by_keyword
        )

    def _varied(self, question: Question) -> Iterator[Task]:
        """Put a training question in other words, and now and then also with its documents taken away."""
        questions, dice = self._question_set(), Random(question.id)
        names = self.helper.names.find(question.question).names
        yield questions.task(replace(question, question=vary(question.question, names, dice)))
        if len(question.documents) == 1 and question.kind != "absent" and dice.random() < _UNANSWERABLE_SHARE:
            task = questions.task(
                replace(question, id=f"{question.id}-without", kind="absent", answer="", evidence=())
            )
            task.hidden["without"] = sorted(
                {document_of(id) for e in self._locator.locate(question) for id in e.passages}
            )
            yield task
