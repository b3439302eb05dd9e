"""The `Search` environment: the plain one, with the pipeline's help and the ablations as options."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from random import Random
from typing import Any, ClassVar

from outrider import Environment, Grammar, OutriderError, Script, Task, Tool
from outrider.corpus.answering.pipeline import PIPELINE, Pipeline
from outrider.corpus.questions import Question
from outrider.envs.search.answers import ABSTENTION
from outrider.envs.search.assistant import Assistant, relay, teach
from outrider.envs.search.plain import PlainSearch
from outrider.envs.search.proof_of_use import ProofOfUse
from outrider.envs.search.results import document_of, is_under
from outrider.envs.search.wording import vary

_SHOWN_TEXT = re.compile(r"^(\[\S+\]) .*", re.MULTILINE)
_INSTRUCTIONS = 'Reply "Answer: short answer [id]", search again, or reply "Answer: I don\'t know".'
_UNANSWERABLE_SHARE = 0.06


class Ablations(Environment):
    """The options of `search` that change its tools and leave its grading as it is."""

    blank_evidence: bool = False
    """Tools show each passage's id, with one meaningless word for its text and its document's name."""
    without_tool: str | None = None

    def open_resources(self) -> None:
        super().open_resources()
        names = [tool.name for tool in super().list_tools()]
        if self.without_tool not in (None, *names):
            self.close_resources()
            raise OutriderError(
                f"without_tool={self.without_tool} is no tool of this index: choose from {', '.join(names)}"
            )

    def list_tools(self) -> Sequence[Tool]:
        tools = [tool for tool in super().list_tools() if tool.name != self.without_tool]
        return [replace(t, function=_blanked(t.function)) for t in tools] if self.blank_evidence else tools


class AssistedSearch(PlainSearch):
    """With the option off, it changes nothing."""

    assist: bool = False
    no_agent: bool = False
    """The demonstration says what the pipeline answers, so that it is measured with no language model."""
    pipeline: Path | None = None
    """A tuned pipeline, such as RUN/pipeline. By default the pretrained models serve as they are."""
    ranker: str | None = None
    reader: str | None = None
    listed_queries: bool = False
    """With `assist`, the grammar keeps searches to the names in the hits, and then to their titles."""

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
        arguments = {"id": sections, "within": sections}
        if self.listed_queries:
            # Given the choice, a small model looks for a name within the page that only mentions it.
            if names := self._assistant.unfollowed():
                arguments = {"query": names, "id": [], "within": []}
            else:
                arguments["query"] = self._assistant.other_queries()
        return Grammar(f"{cited} {re.escape(ABSTENTION)}", arguments)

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


class Search(ProofOfUse, Ablations, AssistedSearch):
    """Answer a question from an index of documents, and cite the passage that holds the evidence."""

    added_options: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(["pipeline", "ranker", "reader"]),
        "assist": False,
        "no_agent": False,
        "listed_queries": False,
        "tools_version": 1,
    }

    def __init__(self) -> None:
        super().__init__()
        if self.assist and self.proof_of_use:
            raise OutriderError("proof_of_use rewards the agent's own searches: add -o assist=false")


def blank(shown: str) -> str:
    return _SHOWN_TEXT.sub(r"\1 blank", shown)


def _blanked(function: Callable[..., str]) -> Callable[..., str]:
    @wraps(function)
    def call(**arguments: object) -> str:
        return blank(function(**arguments))

    return call
