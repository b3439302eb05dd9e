"""The web application, what every request must pass, and serving it on loopback."""

import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from pydantic import ValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.core.errors import OutriderError, explain
from outrider.service.app import listen
from outrider.service.guards import PAGE_HEADERS, is_same_account
from outrider.viewer.background import Background
from outrider.viewer.pages import router
from outrider.viewer.rendering import STATIC
from outrider.viewer.state import Viewer

HOST = "127.0.0.1"
_MAX_BODY_BYTES = 1 << 20
# Any port, since a tunnel may change it.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def view(
    folders: Sequence[Path], paths: Mapping[str, Sequence[Path]], port: int, on_start: Callable[[str], object]
) -> None:
    """Serve until Ctrl-C. `on_start` is given the address."""
    with open_server(folders, paths, port) as (server, listener):
        on_start(f"http://{HOST}:{listener.getsockname()[1]}")
        server.run([listener])


@contextmanager
def open_server(
    folders: Sequence[Path], paths: Mapping[str, Sequence[Path]], port: int
) -> Iterator[tuple[uvicorn.Server, socket.socket]]:
    """Yield a server that is ready to run, and its socket."""
    with Viewer(folders, paths) as viewer, listen(HOST, port) as listener:
        viewer.templates  # noqa: B018  Compile them now, so that no page has to.
        config = uvicorn.Config(
            make_app(viewer),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            http="h11",  # Unlike httptools, it limits the size of headers.
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=2,
        )
        # Imports crawl once a busy thread shares the interpreter.
        config.load()
        viewer.follow()
        yield uvicorn.Server(config), listener


def make_app(viewer: Viewer) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.viewer = viewer
    app.include_router(router)
    for panel in viewer.panels.values():
        app.include_router(panel.routes())
    for name, folder in viewer.panel_folders.items():
        if (folder / "static").is_dir():
            app.mount(f"/static/{name}", StaticFiles(directory=folder / "static"))
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(_RequestGuard, background=viewer.background)

    def refuse(request: Request, error: Exception) -> Response:
        status, message = 409, explain(error)
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, RequestValidationError | ValidationError):
            problem = error.errors()[0]
            status, message = 422, f"{problem['loc'][-1]}: {problem['msg']}"
        return viewer.page("problem.html", status, message=message)

    for kind in HTTPException, RequestValidationError, ValidationError, OutriderError:
        app.add_exception_handler(kind, refuse)
    return app


class _RequestGuard:
    """Checking `Host` and `Origin` keeps another site's page from reading or driving the viewer."""

    def __init__(self, app: ASGIApp, background: Background) -> None:
        self._app, self._background = app, background

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Going back would show a stored page, with verdicts and counts that are no longer so.
        caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(PAGE_HEADERS | {"Cache-Control": caching})
            await send(message)

        answer = _refusal(scope) or self._app
        with self._background.serving_a_page():
            await answer(scope, receive, with_headers)


def _refusal(scope: Scope) -> ASGIApp | None:
    if not is_same_account(scope):
        return PlainTextResponse("This viewer answers only the account that started it.", 403)
    headers = Headers(scope=scope)
    host = headers.get("host", "").lower()
    if not _LOOPBACK.fullmatch(host):
        return PlainTextResponse("The Host header is foreign: open the viewer at 127.0.0.1.", 403)
    if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
        return PlainTextResponse("The Origin header is foreign.", 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return PlainTextResponse(
            f"A body must state its length, of at most {_MAX_BODY_BYTES >> 20} MiB.", 413
        )
    return None
