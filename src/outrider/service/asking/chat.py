"""The agent as a model of OpenAI's API, for chat clients."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Field

from outrider.core.answer import Answer
from outrider.core.messages import Message, Text
from outrider.inference.policy import Reply
from outrider.service import chat_api
from outrider.service.asking.agent import ServedAgent, Work
from outrider.service.asking.markdown import as_markdown
from outrider.service.schema import RequestError
from outrider.service.wire import error_body

KEEP_ALIVE_SECONDS = 10.0
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
_CHAT_PATH = "/v1/chat/completions"
_EVENT_STREAM = "text/event-stream"
_TITLE_CHARS = 60
# Open WebUI and LibreChat send the chat back, inside a prompt of their own, for a title and the like.
_OPEN_WEBUI_CHORE = re.compile(
    r"### Task:.{0,5000}?<chat_history>\s*(?:.{0,5000}?^USER: ([^\n]*))?", re.S | re.M
)
_LIBRECHAT_TITLE = re.compile(r"[^\n]{0,100} title for the conversation\b.{0,500}?\nUser: ([^\n]*)", re.S)


class AgentChatRequest(chat_api.ChatRequest):
    """The agent has its own instructions, tools and sampling settings, so a client's are ignored."""

    within: Text | None = Field(default=None, max_length=1000, description="A file's name, or an id.")


def chat_router(agent: ServedAgent) -> APIRouter:
    router = APIRouter()
    model = {"id": agent.name, "object": "model", "created": int(time.time()), "owned_by": "outrider"}
    model |= {"description": agent.answerer.description, "has_documents": agent.answerer.has_documents}

    def completion(answer: Answer) -> dict[str, Any]:
        # Any other agent's reply is its own, and may be code that a program takes as it is.
        text = as_markdown(answer) if agent.answerer.has_documents else answer.answer
        reply = Reply(
            Message(role="assistant", content=text),
            prompt_tokens=answer.prompt_tokens,
            completion_tokens=answer.completion_tokens,
        )
        return chat_api.completion(reply, agent.name) | {"outrider": answer.model_dump(mode="json")}

    async def stream(work: Work[Answer], body: AgentChatRequest) -> AsyncIterator[str]:
        while not work.task.done():
            yield ": working\n\n"
            await asyncio.wait([work.task], timeout=KEEP_ALIVE_SECONDS)
        try:
            whole = completion(await work.result())
            yield "".join(chat_api.as_stream(whole, body, {"outrider": whole["outrider"]}))
        except RequestError as error:
            yield f"data: {json.dumps(error_body(_CHAT_PATH, error.status, str(error)))}\n\n"

    @router.get("/v1/models")
    async def list_agents() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @router.get("/v1/models/{id}")
    async def read_agent(id: str) -> dict[str, Any]:
        if id != agent.name:
            raise RequestError(404, f"the one model is {agent.name!r}")
        return model

    @router.post(_CHAT_PATH)
    async def chat(body: AgentChatRequest, connection: Request) -> Response:
        """Answer the last message. The reply's `outrider` has the answer and its citations as data."""
        said = [message for message in body.call().messages if message.role != "system"]
        if not said or said[-1].role != "user":
            raise RequestError(422, "the last message must be the user's question")
        if (chore := reply_to_chore(said[-1].content)) is not None:
            whole = chat_api.completion(Reply(Message(role="assistant", content=chore)), agent.name)
            events = "".join(chat_api.as_stream(whole, body))
            return Response(events, media_type=_EVENT_STREAM) if body.stream else JSONResponse(whole)
        work = await agent.ask(connection, said[-1].content, said[:-1], body.within)
        if body.stream:
            return StreamingResponse(stream(work, body), headers=UNBUFFERED, media_type=_EVENT_STREAM)
        return JSONResponse(completion(await work.result()))

    return router


def reply_to_chore(prompt: str) -> str | None:
    """Title a chat by its first question, and offer no tags or suggestions. The agent would abstain."""
    if not (found := _OPEN_WEBUI_CHORE.match(prompt) or _LIBRECHAT_TITLE.match(prompt)):
        return None
    question = " ".join((found[1] or "").split())
    title = question if len(question) <= _TITLE_CHARS else question[:_TITLE_CHARS].rsplit(" ", 1)[0] + "…"
    if found.re is _LIBRECHAT_TITLE:
        return title
    return json.dumps({"title": title, "tags": [], "follow_ups": [], "queries": []}, ensure_ascii=False)
