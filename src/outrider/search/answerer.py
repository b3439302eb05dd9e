"""Answering from documents, with the system that a run keeps or with the stock pipeline."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

from outrider.core.answer import Answer, DocumentAnswer, QuestionError
from outrider.core.digest import digest
from outrider.core.environment import RolloutId
from outrider.core.errors import OutriderError
from outrider.core.messages import encodable
from outrider.core.options import option_types
from outrider.core.task import Task
from outrider.corpus.answering.follow_ups import WholeQuestion
from outrider.corpus.answering.lists import Listed
from outrider.corpus.retrieval.following import Following
from outrider.envs.search.serving import ServedSearch
from outrider.inference.policy import PolicySource
from outrider.rollouts.answering import TOO_LONG, Answerer, Request, with_record
from outrider.rollouts.event_loop import side_by_side
from outrider.rollouts.identity import run_options
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.store import Run
from outrider.search.feedback import question_row
from outrider.search.report import PIPELINE_POLICY, pipeline_options

logger = logging.getLogger(__name__)
_DOCUMENTS_AT_ONCE, _PIPELINES_AT_ONCE = 32, 3
"""For a question to every document. Some places stay free for other questions."""
_MOST_LISTED = 1000


class SearchAnswerer(Answerer):
    """`options` are those of `ServedSearch`. Each question sees the index as it then is."""

    has_documents = True
    description = "Answers a question from a collection of documents and cites the passage, or abstains."

    def __init__(self, options: Mapping[str, Any], limits: Limits) -> None:
        self._following = _follow_search(options)
        with self._following.current() as search:
            self.needs_model = not search.options["no_agent"]
        super().__init__(limits, None if self.needs_model else PIPELINE_POLICY.concurrency)

    def close(self) -> None:
        self._following.close()

    def find(self, name: str) -> str:
        with self._following.current() as search:
            return _find(search, name)

    def file_names(self, like: str = "", limit: int | None = None) -> list[str]:
        with self._following.current() as search:
            corpus = _served(search).corpus
            names = (corpus.label(document) or document.id for document in corpus.documents())
            return list(islice((name for name in names if like.casefold() in name.casefold()), limit))

    def question_row(self, right: Answer) -> dict[str, Any] | None:
        with self._following.current() as search:
            return None if right.is_list else question_row(_served(search).corpus, right)

    def fingerprint(self) -> str:
        with self._following.current() as search:
            return digest(search.fingerprints(), search.recorded_options())

    async def answer_each(
        self,
        question: str,
        policy: PolicySource | None,
        *,
        progress: Callable[[int, int], object] | None = None,
        discreet: bool = False,
        done: Sequence[DocumentAnswer] = (),
        on_answer: Callable[[DocumentAnswer], object] | None = None,
    ) -> list[DocumentAnswer]:
        await asyncio.to_thread(self.check, question)
        request = Request(encodable(question.strip()), policy, discreet=discreet)
        answers = {each.within: each for each in done}
        async with self._current() as search:
            corpus = _served(search).corpus
            documents = await asyncio.to_thread(corpus.documents)
            waiting = (document for document in documents if document.id not in answers)

            async def take_turns() -> None:
                for document in waiting:
                    answer = await self._episode(search, request, request.question, document.id)
                    name = corpus.label(document) or document.name
                    answers[document.id] = DocumentAnswer(document=name, **dict(answer))
                    if on_answer:
                        on_answer(answers[document.id])
                    if progress:
                        progress(len(answers), len(documents))

            async with side_by_side() as group:
                for _ in range(_DOCUMENTS_AT_ONCE if self.needs_model else _PIPELINES_AT_ONCE):
                    group.create_task(take_turns())
        return [answers[document.id] for document in documents]

    async def _answer(self, request: Request) -> Answer:
        async with self._current() as search:
            whole = await asyncio.to_thread(self._understand, search, request)
            if whole.is_list:
                answer = await self._list(search, request, whole.text)
            else:
                answer = await self._episode(search, request, whole.text, request.within or whole.within)
        return answer.model_copy(update={"question": request.question, "understood": whole.text})

    def _understand(self, search: OpenEnvironment, request: Request) -> WholeQuestion:
        if request.within is not None and request.as_list:
            raise QuestionError("a list goes through every document: leave out `within`")
        if request.within is not None or request.as_list:
            return WholeQuestion(request.question, is_list=bool(request.as_list))
        whole = _served(search).shared.follow_ups.make_whole(request.question, request.earlier)
        return whole if request.as_list is None else replace(whole, is_list=False)

    async def _episode(
        self, search: OpenEnvironment, request: Request, question: str, within: str | None
    ) -> Answer:
        environment = await asyncio.to_thread(_environment_for, search, question, within)
        episode = await self._play(
            environment, request.policy if self.needs_model else PIPELINE_POLICY, request
        )
        if not episode.turns:
            raise QuestionError(TOO_LONG)
        answer = await asyncio.to_thread(environment.answer, episode)
        return with_record(answer, episode).model_copy(update={"within": environment.task.hidden["within"]})

    async def _list(self, search: OpenEnvironment, request: Request, question: str) -> Answer:
        served = _served(search)
        listed: list[Listed] = []
        lists = await asyncio.to_thread(lambda: served.shared.lists)
        condition = await asyncio.to_thread(lists.condition, question)
        candidates = await asyncio.to_thread(lists.candidates, condition)
        read = candidates[:_MOST_LISTED]
        for number, record in enumerate(read, start=1):
            # Other questions get their turns in between.
            async with self._places:
                listed += filter(None, [await asyncio.to_thread(lists.check, condition, record)])
            if request.progress:
                request.progress(number, len(read))
        listed.sort(key=lambda each: each.record.number)
        citations = await asyncio.to_thread(lambda: [served.quote(each.passage) for each in listed])
        lines = [f"Found in {len(listed):,} of {served.corpus.store.count_documents():,} documents."]
        if len(read) < len(candidates):
            lines[0] += f" Only the likeliest {len(read):,} of {len(candidates):,} were read."
        lines += (f"[{c.id}] {c.document}: {each.words}" for c, each in zip(citations, listed, strict=True))
        words = "\n".join(lines)
        return Answer(
            question=question, answer=words, citations=citations, abstained=not listed, is_list=True
        )

    @asynccontextmanager
    async def _current(self) -> AsyncIterator[OpenEnvironment]:
        """Opening a changed index takes long, and closing the old one may start work of its own."""
        held = ExitStack()
        opening = asyncio.ensure_future(asyncio.to_thread(held.enter_context, self._following.current()))
        try:
            yield await asyncio.shield(opening)
        finally:
            opening.add_done_callback(lambda done: done.get_loop().run_in_executor(None, held.close))


def trained_options(run: Run, index: str | Path | None) -> dict[str, Any]:
    """Return the options of `ServedSearch` for the system that a run keeps, with the tools that it knows."""
    options: dict[str, Any] = {"index": index or _find_index(run)}
    options |= run_options(run, ServedSearch, option_types(ServedSearch).keys() - {"index", "questions"})
    if index:
        options["chains"] = False  # It only adds to the built-in sample.
    if kept := pipeline_options(run.folder):
        return options | kept
    # A run that stopped before its training began has recorded no tools.
    if tools := run.manifest.get("interface", {}).get("tools"):
        options["known_tools"] = [tool["function"]["name"] for tool in tools]
    return options


def _follow_search(options: Mapping[str, Any]) -> Following[OpenEnvironment]:
    """Open `ServedSearch`, and again whenever its index has changed."""
    index = options["index"] and Path(options["index"]).absolute()

    def open_search() -> OpenEnvironment:
        search = OpenEnvironment(ServedSearch, {**options, "index": index})
        offered = {tool.name for tool in search.prototype.list_tools()}
        if missing := set(options.get("known_tools", ())) - offered:
            logger.warning("The agent was trained with %s, which needs an index with vectors.", min(missing))
        return search

    return Following(index, open_search)


def _environment_for(search: OpenEnvironment, question: str, within: str | None) -> ServedSearch:
    task = Task(
        id="asked", prompt=question, hidden={"within": None if within is None else _find(search, within)}
    )
    return cast(ServedSearch, search.instance(task, RolloutId()))


def _served(search: OpenEnvironment) -> ServedSearch:
    return cast(ServedSearch, search.prototype)


def _find(search: OpenEnvironment, name: str) -> str:
    try:
        return _served(search).find(name)
    except OutriderError as error:
        raise QuestionError(str(error)) from None


def _find_index(run: Run) -> Path | None:
    """Return None for a run that was trained on the built-in sample."""
    places = [run.folder / place for place in run.manifest.get("paths", {}).get("index", ())]
    found = next((place for place in places if place.is_dir()), None)
    if places and found is None:
        raise OutriderError(f"the run's index is no longer at {places[-1]}: say where it is with --index")
    return found
