"""The papers' two baselines, for an untrained model. Tasks and grading are those of `search`."""

from collections.abc import Sequence
from itertools import zip_longest

from outrider import Tool
from outrider.envs.search import proof_of_use
from outrider.envs.search.environment import Search, blank
from outrider.envs.search.plain import Count
from outrider.envs.search.results import NO_HITS, show_passage

_HOW_TO_ANSWER = (
    'Reply "Answer: " and the answer alone, as briefly as the question allows, then the id of the passage '
    'that holds the evidence, in square brackets: "Answer: New York [d12:9:2]". Only the first id counts, or '
    "the first from each document if the question is about several. Copy a passage's whole id, since that of "
    'a section or a document does not count. If the documents do not hold the answer, reply "I don\'t know".'
)


class PromptedSearch(Search):
    """The same tools, with the rules spelled out that a trained agent has learned from its rewards."""

    trim_hits: bool = False

    def setup(self) -> None:
        super().setup()
        self.instructions = (
            "Answer the question from a collection of documents, which you search with the tools. A result "
            "begins with its passage's id, such as d12:9:2, which is in section d12:9 of document d12. It "
            "often helps to find the document first, and then search within it. Results are excerpts: read a "
            f"passage to see all of it. You have {self.max_turns} turns. {_HOW_TO_ANSWER}"
        )
        if self.proof_of_use:
            self.instructions += f" {proof_of_use.INSTRUCTIONS}"


class PlainRag(Search):
    """One search with the unchanged question, and one answer from the passages that it finds."""

    passages: Count = 10

    instructions = (
        f"Answer the question from the passages, each of which begins with its id. {_HOW_TO_ANSWER}"
    )
    max_turns = 1
    answer_prefix = None

    def list_tools(self) -> Sequence[Tool]:
        return []

    def setup(self) -> None:
        question, corpus = self.question.question, self.corpus
        searches = [corpus.keyword_search, *([corpus.semantic_search] if corpus.has_vectors else [])]
        rankings = [search(question, k=self.passages) for search in searches]
        names = {hit.id: hit.document for rank in zip_longest(*rankings) for hit in rank if hit}
        ids = list(names)[: self.passages]
        self._trail.searches += len(searches)
        self._trail.shown.update(ids)
        self._trail.read.update(ids)
        shown = "\n".join(show_passage(corpus.passages(id)[0], names[id]) for id in ids) or NO_HITS
        shown = blank(shown) if self.blank_evidence else shown
        self.task = self.task.model_copy(update={"prompt": f"Passages:\n{shown}\n\nQuestion: {question}"})
