"""Reviewing questions against their documents."""

from typing import Annotated, Any

from fastapi import APIRouter, Form, HTTPException, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from outrider.core.errors import OutriderError
from outrider.corpus.questions.rows import KINDS
from outrider.viewer.paging import page_of
from outrider.viewer.review import Item, Review, Verdict
from outrider.viewer.routes.episodes import whole_document
from outrider.viewer.site import Site, TheSite

router = APIRouter(prefix="/questions/{slug}")


class Fields(BaseModel):
    """The form. `document` and `evidence` hold one on each line."""

    verdict: Verdict
    question: str = ""
    answer: str = ""
    kind: str = ""
    topic: str = ""
    document: str = ""
    evidence: str = ""

    def cells(self) -> dict[str, Any]:
        lists = {"document": self.document.split("\n"), "evidence": self.evidence.split("\n")}
        return self.model_dump(exclude={"verdict"}) | lists


@router.get("")
def question_list(site: TheSite, slug: str, verdict: str = "", page: int = 1) -> Response:
    review = site.review(slug)
    numbered = [each for each in enumerate(review.items, start=1) if verdict in ("", review.verdict(each[1]))]
    return site.page("questions.html", verdict=verdict, page=page_of(numbered, page), **_values(site, slug))


@router.get("/{number}")
def question_page(site: TheSite, slug: str, number: int) -> Response:
    return _question_page(site, slug, number)


@router.get("/{number}/document")
def question_document(site: TheSite, slug: str, number: int, id: str) -> Response:
    review = site.review(slug)
    question = review.question(_item(review, number))
    excerpt, path = whole_document(review.sources, id, question, ()), f"/questions/{slug}/{number}"
    return site.page("document.html", path=path, excerpt=excerpt, question=question, **_values(site, slug))


@router.post("/{number}")
def decide(site: TheSite, slug: str, number: int, fields: Annotated[Fields, Form()]) -> Response:
    review = site.review(slug)
    try:
        review.decide(_item(review, number), fields.verdict, fields.cells())
    except (OutriderError, OSError) as error:
        return _question_page(site, slug, number, fields, str(error))
    following = number if fields.verdict == "open" else review.next_open(number)
    return RedirectResponse(f"/questions/{slug}" + (f"/{following}" if following else ""), 303)


def _question_page(
    site: Site, slug: str, number: int, typed: Fields | None = None, problem: str = ""
) -> Response:
    review = site.review(slug)
    question = review.question(item := _item(review, number))
    if typed is None or typed.verdict != "mended":
        typed = Fields(
            verdict="open",
            question=question.question,
            answer=question.answer,
            kind=question.kind,
            topic=question.topic or "",
            document="\n".join(question.documents),
            evidence="\n".join(" ".join(quote.split()) for quote in question.evidence),
        )
    return site.page(
        "question.html",
        number=number,
        item=item,
        question=question,
        grounds=review.sources.grounds(question),
        searched=review.sources.best_matches(question),
        fields=typed,
        kinds=KINDS,
        problem=problem,
        **_values(site, slug),
    )


def _values(site: Site, slug: str) -> dict[str, Any]:
    questions = site.question_sets[slug]
    return {"slug": slug, "name": questions.name, "run": questions.run, "review": site.review(slug)}


def _item(review: Review, number: int) -> Item:
    if not 1 <= number <= len(review.items):
        raise HTTPException(404, "There is no such question.")
    return review.items[number - 1]
