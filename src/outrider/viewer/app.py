"""The web application, and serving it on loopback."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from outrider.core.errors import OutriderError, explain
from outrider.service.app import listen
from outrider.viewer.guard import Guard
from outrider.viewer.rendering import STATIC, templates
from outrider.viewer.routes import asking, episodes, questions, runs
from outrider.viewer.shelf import Shelf
from outrider.viewer.site import Site

HOST = "127.0.0.1"


def make_app(site: Site) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.site = site
    for part in runs, episodes, questions, asking:
        app.include_router(part.router)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.add_middleware(Guard, background=site.background)

    def refuse(request: Request, error: Exception) -> Response:
        status, message = 409, explain(error)
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, RequestValidationError | ValidationError):
            problem = error.errors()[0]
            status, message = 422, f"{problem['loc'][-1]}: {problem['msg']}"
        return site.page("problem.html", status, message=message)

    for kind in HTTPException, RequestValidationError, ValidationError, OutriderError:
        app.add_exception_handler(kind, refuse)
    return app


@contextmanager
def viewer(
    folders: Sequence[Path], indexes: Sequence[Path], question_files: Sequence[Path], port: int
) -> Iterator[tuple[uvicorn.Server, socket.socket]]:
    """Yield a server that is ready to run, and its socket."""
    with (
        Shelf(folders, indexes, question_files) as shelf,
        closing(Site(shelf)) as site,
        listen(HOST, port) as listener,
    ):
        templates()
        config = uvicorn.Config(
            make_app(site),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=2,
        )
        # Imports crawl once a busy thread shares the interpreter.
        config.load()
        shelf.follow()
        yield uvicorn.Server(config), listener


def view(
    folders: Sequence[Path],
    indexes: Sequence[Path],
    question_files: Sequence[Path],
    port: int,
    on_start: Callable[[str], object],
) -> None:
    """Serve until Ctrl-C. `on_start` is given the address."""
    with viewer(folders, indexes, question_files, port) as (server, listener):
        on_start(f"http://{HOST}:{listener.getsockname()[1]}")
        server.run([listener])
