"""The search panel: cited passages and evidence, the table of `learn`, Ask, and reviewing questions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Response
from markupsafe import Markup

from outrider.core.errors import OutriderError
from outrider.search.report import read_report
from outrider.viewer.panel import Annotation, Panel, Tab
from outrider.viewer.privacy import without_addresses
from outrider.viewer.runs import REPORT, ShownRun
from outrider.viewer.search.ask import QuestionQueue, ask_routes, can_answer
from outrider.viewer.search.episodes import check_episode, why_the_answer_failed, without_results
from outrider.viewer.search.review_pages import Reviews, review_routes
from outrider.viewer.search.sources import SourceFinder, is_search
from outrider.viewer.state import Viewer
from outrider.viewer.transcript import ShownRollout


class SearchPanel(Panel):
    folder = Path(__file__).parent

    def __init__(self, viewer: Viewer) -> None:
        super().__init__(viewer)
        self._finder, self._queue = SourceFinder(viewer), QuestionQueue()
        self._reviews = Reviews(viewer, self._finder)

    def claims(self, run: ShownRun) -> bool:
        """A run of `learn` names no environment while it prepares, or if its manifest is damaged."""
        return is_search(run) or run.holds("questions") or run.holds(REPORT)

    def annotate(self, run: ShownRun, rollout: ShownRollout, in_report: bool) -> Annotation:
        sources, episode = self._finder.sources(run, wait=in_report), rollout.episode
        if in_report:
            sources = replace(sources, problem=without_addresses(sources.problem))
        notice = self._html("no_sources", sources)
        if sources.value is None:
            return Annotation(why_the_answer_failed(episode, None), notice=notice, pending=sources.pending)
        path = None if in_report else f"/runs/{run.slug}/document"
        check, links = check_episode(run, rollout, sources.value, path)
        return Annotation(
            why_the_answer_failed(episode, check),
            aside=self._html("citations", check, links, rollout.entry.outcome == "success"),
            caption=self._html("caption", check.question),
            mark_up=links.mark_up,
            notice=notice,
        )

    def split_prompt(self, text: str) -> tuple[str, str]:
        return without_results(text)

    def overview(self, run: ShownRun, in_report: bool) -> str:
        try:
            report = run.contents.report and read_report(run.folder)
        except (OutriderError, OSError):
            return self._html("no_ladder")
        return self._html("ladder", run, report, not in_report) if report else ""

    def tabs(self, run: ShownRun) -> list[Tab]:
        tabs = [Tab("Ask", f"/runs/{run.slug}/ask", "q")] if can_answer(run) else []
        for slug, questions in self._reviews.question_sets.items():
            if questions.run is run and questions.path.name == "questions":
                tabs.append(Tab("Questions", f"/questions/{slug}", "r"))
        return tabs

    def home(self) -> str:
        return self._html("question_sets", self._reviews.question_sets)

    def routes(self) -> APIRouter:
        router = APIRouter()
        router.add_api_route("/runs/{slug}/document", self._document)
        router.include_router(review_routes(self._reviews))
        router.include_router(ask_routes(self.viewer, self._finder, self._queue))
        return router

    def close(self) -> None:
        self._queue.close()
        self._finder.close()

    def _html(self, macro: str, *arguments: object) -> Markup:
        return Markup(
            getattr(self.viewer.templates.get_template("search/parts.html").module, macro)(*arguments)
        )

    def _document(
        self, slug: str, id: str, task: str = "", cited: Annotated[Sequence[str], Query()] = ()
    ) -> Response:
        run = self.viewer.run(slug)
        sources, excerpt, question = self._finder.sources(run), None, None
        if sources.value:
            question = sources.value.questions.get(task)
            excerpt = sources.value.document(id, question, cited)
        return self.viewer.page(
            "search/document.html",
            run=run,
            path=f"/runs/{run.slug}",
            has_documents=is_search(run),
            sources=sources,
            excerpt=excerpt,
            question=question,
        )
