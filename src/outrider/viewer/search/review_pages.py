"""The pages for reviewing questions against their documents, and the form under Mend."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Json

from outrider.core.errors import OutriderError
from outrider.corpus import Index
from outrider.corpus.questions.rows import KINDS
from outrider.viewer.rendering import address, page_holding, page_of
from outrider.viewer.runs import ShownRun
from outrider.viewer.search.episodes import Links
from outrider.viewer.search.review import Review, ReviewItem, Verdict
from outrider.viewer.search.sources import SourceFinder, Sources, questions_stamp
from outrider.viewer.state import Viewer, free_slug

Texts = dict[str, str]
_SINGLE = "question", "kind", "topic"
_ONE_ON_EACH_LINE = "answer", "document", "evidence"
_FIELDS = *_SINGLE, *_ONE_ON_EACH_LINE


@dataclass(frozen=True)
class _QuestionFiles:
    name: str
    path: Path
    run: ShownRun | None


class Reviews:
    """The questions that can be reviewed, and each review that has been opened."""

    def __init__(self, viewer: Viewer, finder: SourceFinder) -> None:
        self.viewer, self._finder = viewer, finder
        self._reviews: dict[Path, tuple[object, Review]] = {}

    @property
    def question_sets(self) -> dict[str, _QuestionFiles]:
        """Those named with --questions, and those in runs."""
        found = [_QuestionFiles(path.name, path, None) for path in self._finder.questions]
        found += (
            _QuestionFiles(f"{run.name}/{name}", run.folder / name, run)
            for run in self.viewer.runs.values()
            for name in ("questions", "generated")
            if run.holds(name)
        )
        sets: dict[str, _QuestionFiles] = {}
        for each in found:
            sets[free_slug(each.name, sets)] = each
        return sets

    def review(self, slug: str) -> Review:
        if (questions := self.question_sets.get(slug)) is None:
            raise HTTPException(404, "There are no such questions.")
        index = self._index_of(questions)
        revision, known = (index, questions_stamp(questions.path)), self._reviews.get(questions.path)
        if known is None or known[0] != revision:
            known = self._reviews[questions.path] = revision, Review(questions.path, Sources(index))
        else:
            known[1].catch_up()
        return known[1]

    def _index_of(self, questions: _QuestionFiles) -> Index:
        if questions.run:
            # `learn` has its index before its manifest names it.
            is_own = questions.run.holds("index")
            own = self._finder.index(questions.run.folder / "index") if is_own else None
            return own or self._finder.index_of(questions.run)
        if not (indexes := self._finder.indexes):
            raise OutriderError("these questions need their documents: start the viewer with --index INDEX")
        position = self._finder.questions.index(questions.path)
        return self._finder.index(indexes[min(position, len(indexes) - 1)])


class _ReviewPage:
    """The questions that an address names, and the `verdict` that their list is filtered by."""

    def __init__(self, reviews: Reviews, slug: str, verdict: Verdict | None) -> None:
        self.reviews, self.review = reviews, reviews.review(slug)
        self.slug, self.path, self.filter = slug, f"/questions/{slug}", verdict

    def item(self, number: int) -> ReviewItem:
        if not 1 <= number <= len(self.review.items):
            raise HTTPException(404, "There is no such question.")
        return self.review.items[number - 1]

    def link(self, number: int, **query: object) -> str:
        return address(f"{self.path}/{number}", verdict=self.filter, **query)

    def list_link(self, number: int, **query: object) -> str:
        """Lead to the page of the list that has a question, or had it."""
        page = page_holding(bisect_left(self.review.numbers(self.filter), number))
        return f"{address(self.path, verdict=self.filter, page=page, **query)}#row-{number}"

    def neighbours(self, number: int) -> tuple[int | None, int | None]:
        numbers = self.review.numbers(self.filter)
        before, after = (
            (each for each in numbers if each < number),
            (each for each in numbers if each > number),
        )
        return max(before, default=None), min(after, default=None)

    def page(self, template: str, after: int = 0, **values: Any) -> Response:
        """`after` is the number of the question that was just decided."""
        questions = self.reviews.question_sets[self.slug]
        shared: dict[str, Any] = {
            "here": self,
            "review": self.review,
            "name": questions.name,
            "run": questions.run,
        }
        return self.reviews.viewer.page(
            template, after=after * (0 < after <= len(self.review.items)), **shared, **values
        )


class _Posted(BaseModel):
    """The form. `key`, `seen` and `shown` say what its page showed: the question, its state, its fields."""

    verdict: Verdict
    typed: Texts
    key: str | None = None
    seen: str | None = None
    shown: Json[Texts] | None = None


def review_routes(reviews: Reviews) -> APIRouter:
    router = APIRouter(prefix="/questions/{slug}")

    def addressed(slug: str, verdict: Verdict | None = None) -> _ReviewPage:
        return _ReviewPage(reviews, slug, verdict)

    ThePage = Annotated[_ReviewPage, Depends(addressed)]

    @router.get("")
    def question_list(here: ThePage, page: int = 1, after: int = 0) -> Response:
        return here.page("search/questions.html", after, page=page_of(here.review.numbers(here.filter), page))

    @router.get("/{number}")
    def question_page(here: ThePage, number: int, after: int = 0) -> Response:
        return _question_page(here, number, here.review.decision(here.item(number)).draft or {}, after=after)

    @router.get("/{number}/document")
    def question_document(here: ThePage, number: int, id: str) -> Response:
        question = here.review.question(here.item(number))
        excerpt = here.review.sources.document(id, question)
        return here.page(
            "search/document.html", path=f"{here.path}/{number}", excerpt=excerpt, question=question
        )

    @router.post("/{number}")
    def decide(here: ThePage, number: int, posted: Annotated[_Posted, Depends(_posted)]) -> Response:
        review = here.review
        if posted.key is not None:
            # The file may have been edited since the page was shown, and its rows numbered anew.
            number = next((at for at in review.numbers() if here.item(at).key == posted.key), 0)
            if not number:
                problem = (
                    "Nothing was saved: this question was changed in its file after your page was shown."
                )
                typed = changed_cells(posted.typed, posted.shown or {}, {})
                return reviews.viewer.page(
                    "problem.html", 409, message=problem, typed=[posted.typed[n] for n in typed]
                )
        row = review.question(item := here.item(number)).row()
        cells = changed_cells(posted.typed, posted.shown or texts_of(row), row)
        try:
            review.decide(item, posted.verdict, cells, posted.seen)
        except (OutriderError, OSError) as error:
            return _question_page(here, number, cells, problem=str(error))
        if posted.verdict == "open":
            return RedirectResponse(here.link(number, after=number), 303)
        following = review.next_open(number) if here.filter in (None, "open") else here.neighbours(number)[1]
        target = here.link(following, after=number) if following else here.list_link(number, after=number)
        return RedirectResponse(target, 303)

    return router


def texts_of(row: Mapping[str, Any]) -> Texts:
    lists = {name: "\n".join(map(_on_one_line, _listed(row.get(name)))) for name in _ONE_ON_EACH_LINE}
    return {name: str(row.get(name, "")) for name in _SINGLE} | lists


def changed_cells(typed: Texts, shown: Texts, row: Mapping[str, Any]) -> dict[str, Any]:
    """A cell that was left alone is left out, so it stays as the file has it."""
    cells: dict[str, Any] = {}
    for name in _FIELDS:
        if name not in typed or _lines(typed[name]) == _lines(shown.get(name, "")):
            continue
        if name in _SINGLE:
            cells[name] = typed[name].replace("\r\n", "\n")
        else:
            whole = {_on_one_line(text): text for text in _listed(row.get(name))}
            cells[name] = [whole.get(line, line) for line in _lines(typed[name])]
    return cells


async def _posted(request: Request) -> _Posted:
    # FastAPI's own reading of a form can't tell a field that was emptied from one that was not sent.
    form = dict(await request.form())
    return _Posted.model_validate(form | {"typed": {name: form[name] for name in _FIELDS if name in form}})


def _question_page(
    here: _ReviewPage, number: int, typed: dict[str, Any], problem: str = "", after: int = 0
) -> Response:
    sources, question = here.review.sources, here.review.question(item := here.item(number))
    check = sources.check_citations(question)
    return here.page(
        "search/question.html",
        after,
        number=number,
        item=item,
        question=question,
        check=check,
        links=Links(f"{here.path}/{number}/document", evidence=check.evidence),
        searched=sources.best_matches(question),
        shown=texts_of(question.row()),
        fields=texts_of(question.row() | typed),
        kinds=KINDS,
        problem=problem,
    )


def _listed(cell: Any) -> list[str]:
    return cell if isinstance(cell, list) else [cell] if cell else []


def _on_one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))


def _lines(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.splitlines())))
