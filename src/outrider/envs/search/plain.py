"""The plain environment: its options, its three tools, and its score."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, FiniteFloat

from outrider import Environment, Episode, Judge, OutriderError, Reward, Script, Task, Tool, tool
from outrider.corpus import Hit, Index, Passage, UnknownIdError, build_index
from outrider.corpus.questions import Question, write_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.envs.search.answers import ANSWER_PREFIX, parse_answer
from outrider.envs.search.cheats import known_cheats
from outrider.envs.search.demonstration import ScriptedSearcher, with_reference
from outrider.envs.search.grading import judge_prose
from outrider.envs.search.question_set import QuestionSet, question_of
from outrider.envs.search.results import (
    Trail,
    document_of,
    seeks_document,
    show_hits,
    show_section,
    trimmed,
    unknown_id,
)
from outrider.envs.search.reward import Bands, declines, reward_for
from outrider.envs.search.sample import write_sample

Count = Annotated[int, Field(gt=0)]
Credit = Annotated[FiniteFloat, Field(ge=0)]


class PlainSearch(Environment):
    """Search with the paper's three tools, rewarded for the outcome alone."""

    index: Path | None = None
    questions: Path | None = None
    chains: bool = False
    """Add to the built-in sample questions whose first document only names the one with the answer."""
    hits: Count = 3
    trim_hits: bool = True
    """Leave out keyword hits that are far behind the best, within an id or in a search for names alone."""
    snippet_chars: Count = 240
    """For the best hit of a search `within` an id, which is where the answer is usually read."""
    preview_chars: Count = 80
    """For every other hit, which serves to choose a document or a passage to read."""
    read_chars: Count = 1500
    tools_version: Literal[1, 2] = 2
    """Agents stored by 0.1 know version 1, which has an example id and favours dates and durations."""

    success_reward: FiniteFloat = 1.0
    abstain_reward: FiniteFloat = -0.9
    """The paper has 0, where a weak model learns to abstain always: that is far easier than to search."""
    wrong_reward: FiniteFloat = -1.0
    bad_call_reward: FiniteFloat = -2.0
    progress_credit: Credit = 0.2
    success_bonus: Credit = 0.1

    instructions = 'Search, then reply only "Answer: short answer [id]" or "I don\'t know".'
    max_turns = 6
    max_reply_tokens = 64
    answer_prefix: ClassVar[str | None] = ANSWER_PREFIX
    demonstration_rate: ClassVar[float] = 0.5
    """A floor for anyone's documents: the script searches by keywords, and gives up when they miss."""

    def __init__(self) -> None:
        self._trail = Trail()
        self._bands = Bands(
            success=self.success_reward,
            abstained=self.abstain_reward,
            wrong=self.wrong_reward,
            bad_call=self.bad_call_reward,
            progress_credit=self.progress_credit,
            success_bonus=self.success_bonus,
        )
        if self._bands.best_failure >= self.success_reward:
            raise OutriderError(
                f"a failure could earn {self._bands.best_failure:g}: set success_reward higher than that"
            )
        if self.questions and not self.index:
            raise OutriderError("search has questions but no index: add -o index=INDEX")
        if self.chains and self.index:
            raise OutriderError("chains adds questions to the built-in sample: leave it out with an index")

    def open_resources(self) -> None:
        with ExitStack() as resources:
            index, questions = self.index, self.questions
            if index is None:
                folder = Path(resources.enter_context(TemporaryDirectory(prefix="outrider-sample-")))
                documents, questions = write_sample(folder, chains=self.chains)
                build_index([documents], index := folder / "index", semantic=False)
            self.corpus = Index(index, favour_values=self.tools_version == 1)
            resources.callback(self.corpus.close)
            if self.corpus.has_vectors:
                # Load the embedder now, where a failure is the user's to see and no tool's clock is running.
                self.corpus.semantic_search("load", k=1)
            self._locator = EvidenceLocator(self.corpus)
            self._questions = QuestionSet(questions, self.corpus, self._locator) if questions else None
            self._demonstrator = ScriptedSearcher(self.corpus, self._locator)
            self._resources = resources.pop_all()

    def close_resources(self) -> None:
        if hasattr(self, "_resources"):
            self._resources.close()

    def tasks(self, split: str) -> Iterator[Task]:
        questions = self._question_set()
        return map(questions.task, questions.of_split(split))

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        if self.index is None:
            return {}
        write_splits(folder / "questions", self._question_set().for_training())
        return {"questions": folder / "questions"}

    def fingerprints(self) -> Mapping[str, str]:
        questions = {"questions": self._questions.fingerprint()} if self._questions else {}
        return {"index": self.corpus.fingerprint, **questions}

    def list_tools(self) -> Sequence[Tool]:
        tools = [t for t in super().list_tools() if t.name != "semantic_search" or self.corpus.has_vectors]
        if self.tools_version == 1:
            tools[0] = replace(tools[0], description="Search by words, optionally within an id like d7.")
        return tools

    @tool
    def keyword_search(self, query: str, within: str | None = None) -> str:
        """Search by words, optionally within an id."""
        return self._results(query, self._scope(within), by_keyword=True)

    @tool
    def semantic_search(self, query: str, within: str | None = None) -> str:
        """Search by meaning."""
        return self._results(query, self._scope(within), by_keyword=False)

    @tool
    def read(self, id: str) -> str:
        """Read in full."""
        text, shown = show_section(id := _bare_id(id), self._passages(id), self.read_chars)
        self._trail.reads += 1
        self._trail.shown.update(shown)
        self._trail.read.update(shown)
        return text

    @cached_property
    def question(self) -> Question:
        return question_of(self.task)

    def score(self, episode: Episode) -> Reward | Awaitable[Reward]:
        if self.judge and self.question.kind == "judged":
            return self._judged(episode, self.judge)
        return self._reward(episode)

    def demonstrate(self) -> Script | None:
        return self._with_prose(self._demonstrator.solve(self.question))

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return known_cheats(self.question, lambda: self._with_prose(self._demonstrator.solve(self.question)))

    def gold_answer(self) -> str | None:
        return None if self.question.kind in ("absent", "passage") else self.question.answer

    def privileged_context(self) -> str | None:
        if self.question.kind == "absent":
            return "No document answers this question."
        titles = "; ".join(each.document.title for each in self._locator.locate(self.question))
        return " ".join([f"The answer is in: {titles}.", *self.question.evidence]) if titles else None

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        cited = [question for question in map(question_of, tasks) if question.kind != "absent"]
        how = (
            "a judge model graded"
            if self.judge
            else "count only in the reference's own words: a --judge accepts others too"
        )
        mend = "(`outrider questions --locate` proposes evidence)"
        counts = {
            f"have prose answers, which {how}": sum(question.kind == "judged" for question in cited),
            f"name no document, so no citation was graded {mend}": sum(not q.documents for q in cited),
            f"quote no evidence, so any passage of their document counted {mend}": sum(
                bool(question.documents) and not question.evidence for question in cited
            ),
        }
        return [f"{count} of {len(tasks)} questions {what}." for what, count in counts.items() if count]

    async def _judged(self, episode: Episode, judge: Judge) -> Reward:
        answer = parse_answer(episode.answer)
        return self._reward(
            episode,
            not declines(self.question, answer) and await judge_prose(judge, self.question, answer.text),
        )

    def _reward(self, episode: Episode, verdict: bool | None = None) -> Reward:
        evidence = self._locator.locate(self.question)
        passage = ""
        if self.question.kind == "judged" and (cited := parse_answer(episode.answer).citations):
            with suppress(UnknownIdError):
                passage = self.corpus.passages(cited[0])[0].text
        return reward_for(episode, self.question, evidence, self._trail, self._bands, verdict, passage)

    def _with_prose(self, script: Script) -> Script:
        return with_reference(script, self.question) if self.question.kind == "judged" else script

    def _scope(self, within: str | None) -> str | None:
        if within := _bare_id(within or "") or None:
            self._passages(within)
        return within

    def _results(self, query: str, within: str | None, by_keyword: bool) -> str:
        search = self.corpus.keyword_search if by_keyword else self.corpus.semantic_search
        return self._search(search, query, within, by_keyword and self.trim_hits)

    def _search(self, search: Callable[..., list[Hit]], query: str, within: str | None, trim: bool) -> str:
        hits = search(query, within=within, k=self.hits, snippet_chars=self.preview_chars)
        if within:
            hits[:1] = search(query, within=within, k=1, snippet_chars=self.snippet_chars)
        if trim:
            hits = trimmed(self.corpus, hits, query, within)
        self._trail.searches += 1
        self._trail.shown.update(hit.id for hit in hits)
        # A file's name costs many tokens, and serves to tell rivals apart.
        is_settled = trim and len(hits) == 1 and seeks_document(query)
        return show_hits(hits, with_names=not (within or is_settled))

    def _passages(self, id: str) -> list[Passage]:
        try:
            passages = self.corpus.passages(id)
        except UnknownIdError:
            self._trail.unknown_ids += 1
            raise unknown_id(id) from None
        if document_of(id) in map(document_of, self._trail.shown):
            self._trail.followed_ids += 1
        else:
            self._trail.guessed_ids += 1
        return passages

    def _question_set(self) -> QuestionSet:
        if self._questions is None:
            raise OutriderError("search has an index but no questions: add -o questions=FILE or a folder")
        return self._questions


def _bare_id(id: str) -> str:
    return id.strip("[]():'\" \t\n").lower()
