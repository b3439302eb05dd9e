"""The routes for questions and feedback, and the page that uses them."""

from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import Field
from pydantic_core import to_json

from outrider.core.answer import Answer
from outrider.core.messages import Message
from outrider.rollouts.answering import MAX_QUESTION_CHARS
from outrider.rollouts.sheets import as_csv
from outrider.service.asking.agent import Event, Result, ServedAgent, Work, in_thread
from outrider.service.asking.chat import UNBUFFERED, chat_router
from outrider.service.asking.feedback import FeedbackRequest
from outrider.service.guards import PAGE_HEADERS
from outrider.service.routes import JSON_LINES
from outrider.service.schema import RequestError, Storable, json_line

_PAGE = Path(__file__).with_name("page")
# Python's own table follows the machine's settings, and a browser refuses a script of the wrong type.
_MEDIA_TYPES = {"page.js": "text/javascript", "page.css": "text/css", "icon.svg": "image/svg+xml"}
_MOST_NAMES = 50
_AS_LINES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {JSON_LINES: {}}}}}


class EachRequest(Storable):
    question: str = Field(max_length=MAX_QUESTION_CHARS)
    progress: bool = Field(default=False, description="Send `progress` events while documents are read.")


class AskRequest(EachRequest):
    within: str | None = Field(default=None, max_length=1000, description="A file's name, or an id.")
    history: list[Answer | Message] = Field(
        default=[], max_length=1000, description="The earlier answers, or the earlier messages of a chat."
    )


def asking_router(agent: ServedAgent) -> APIRouter:
    router = APIRouter(tags=["ask"])

    @router.post("/v1/ask", **_AS_LINES)
    async def ask(body: AskRequest, connection: Request) -> Response:
        """JSON Lines: a `call` event for each tool call, then the `answer` with its quotes, or an `error`."""
        work = await agent.ask(connection, body.question, body.history, body.within)
        return _as_lines(work, body, lambda answer: {"event": "answer", **answer.model_dump()})

    @router.post("/v1/ask-each", **_AS_LINES)
    async def ask_each(body: EachRequest, connection: Request) -> Response:
        """JSON Lines: a `table` event with every document's answer, as `rows` and as `csv`, or an `error`."""
        work = await agent.ask_each(connection, body.question)
        return _as_lines(
            work, body, lambda rows: {"event": "table", "rows": rows, "csv": as_csv(rows).decode()}
        )

    @router.get("/v1/documents")
    async def list_documents(like: Annotated[str, Query(max_length=1000)] = "") -> list[str]:
        """The first names that hold `like`, as `within` takes them."""
        return await in_thread(agent.answerer.file_names, like, _MOST_NAMES)

    @router.post("/v1/feedback")
    async def add_feedback(body: FeedbackRequest) -> dict[str, bool]:
        """Mark an answer, or correct it. `is_row` says whether the question file has gained a row."""
        return {"is_row": await in_thread(agent.feedback.add, body)}

    @router.get("/", include_in_schema=False)
    async def show_page() -> Response:
        return _page_file("index.html", "text/html")

    @router.get("/page/{name}", include_in_schema=False)
    async def send_part(name: str) -> Response:
        if name not in _MEDIA_TYPES:
            raise RequestError(404, "the page has no such part")
        return _page_file(name, _MEDIA_TYPES[name])

    router.include_router(chat_router(agent))
    return router


def _as_lines(work: Work[Result], body: EachRequest, ending: Callable[[Result], Event]) -> Response:
    async def lines() -> AsyncIterator[bytes]:
        async for event in work.events():
            if body.progress or event["event"] != "progress":
                yield json_line(to_json(event).decode())
        try:
            event = ending(await work.result())
        except RequestError as error:
            event = {"event": "error", "detail": str(error)}
        yield json_line(to_json(event).decode())

    return StreamingResponse(lines(), headers=UNBUFFERED, media_type=JSON_LINES)


def _page_file(name: str, media_type: str) -> Response:
    return FileResponse(
        _PAGE / name, media_type=media_type, headers=PAGE_HEADERS | {"Cache-Control": "no-cache"}
    )
