"""What every request must pass, and what every answer carries."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.service.guards import is_same_account
from outrider.viewer.background import Background

MAX_BODY_BYTES = 1 << 20
# Any port, since a tunnel may change it.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Checking `Host` and `Origin` keeps another site's page from reading or driving the viewer."""

    def __init__(self, app: ASGIApp, background: Background) -> None:
        self._app, self._background = app, background

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Going back would show a stored page, with verdicts and counts that are no longer so.
        caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": caching})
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
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return PlainTextResponse(f"A body must state its length, of at most {MAX_BODY_BYTES >> 20} MiB.", 413)
    return None
