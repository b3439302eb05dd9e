"""Both transports against a server that sends given bytes. aiohttp is the direct one's reference."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from yarl import URL

from outrider.inference import transports
from outrider.inference.transports import NO_ANSWER, AiohttpTransport, DirectTransport, open_transport
from outrider.rollouts.event_loop import run_to_end

HANG_UP = None
OK = b"HTTP/1.1 200 OK\r\n"
both = pytest.mark.parametrize("kind", [DirectTransport, AiohttpTransport])
either_loop = pytest.mark.parametrize("run", [run_to_end, asyncio.run], ids=["uvloop", "asyncio"])


def whole(body, head=OK):
    return head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


@asynccontextmanager
async def talking(kind, answer, host="127.0.0.1"):
    """`answer` turns a request's body into the pieces to send. With no pieces, the server stays silent."""
    peer = SimpleNamespace(heads=[], writers=[], asked=asyncio.Event(), left=asyncio.Event())

    async def serve(reader, writer):
        peer.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while not writer.is_closing():
                peer.heads.append(head := await reader.readuntil(b"\r\n\r\n"))
                length = re.search(rb"Content-Length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                peer.asked.set()
                for piece in answer(body):
                    if piece is HANG_UP:
                        writer.close()
                    elif not writer.is_closing():
                        writer.write(piece)
                    await asyncio.sleep(0)
        writer.close()
        peer.left.set()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=256)
    url = URL(f"http://{host}:{server.sockets[0].getsockname()[1]}/v1/a%20b?key=c%26d")
    peer.url, peer.transport = url, kind(url.origin(), {"Authorization": "Bearer k"}, None)
    peer.send = lambda data, seconds=60: peer.transport.send(url, data, seconds)
    try:
        async with asyncio.timeout(120):
            yield peer
    finally:
        await peer.transport.close()
        server.close()


@st.composite
def replies(draw):
    """A reply in any of HTTP's three framings, cut anywhere, with what a client should make of it."""
    chunks = draw(st.lists(st.binary(min_size=1) | st.sampled_from([b"\r\n\r\n", b"0\r\n", OK]), max_size=4))
    body, status = b"".join(chunks), draw(st.sampled_from([200, 302, 400, 429, 503]))
    wait, spell = draw(st.sampled_from(["", "7"])), draw(st.sampled_from([bytes, bytes.lower, bytes.upper]))
    head = draw(st.sampled_from([b"", b"HTTP/1.1 100 Continue\r\n\r\n"])) + b"HTTP/1.1 %d Any\r\n" % status
    head += b"Location: /elsewhere\r\n" + (spell(b"Retry-After: 7\r\n") if wait else b"")
    framing, end = draw(st.sampled_from(["length", "chunks", "close"])), []
    if framing == "length":
        sent = head + spell(b"Content-Length: %d\r\n\r\n" % len(body)) + body
    elif framing == "chunks":
        sent = head + spell(b"Transfer-Encoding: chunked\r\n\r\n")
        sent += b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    else:
        sent, end = head + b"Connection: close\r\n\r\n" + body, [HANG_UP]
    cuts = sorted({0, len(sent), *draw(st.lists(st.integers(0, len(sent)), max_size=6))})
    return [*(sent[start:stop] for start, stop in pairwise(cuts)), *end], (status, body, wait)


@both
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(replies(), min_size=1, max_size=3))
def test_replies_are_read_however_they_are_framed_and_cut(kind, script):
    async def ask():
        async with talking(kind, lambda body: script[int(body)][0]) as peer:
            return [await peer.send(b"%d" % place) for place in range(len(script))]

    assert run_to_end(ask()) == [meant for _, meant in script]


@both
@either_loop
def test_each_request_gets_its_own_reply_on_kept_connections(kind, run):
    async def ask():
        async with talking(kind, lambda body: [whole(body)], host="localhost") as peer:
            for size in 1, 100_000:
                bodies = [b"%d," % number * (size if number < 3 else 1) for number in range(40)]
                assert [each.content for each in await asyncio.gather(*map(peer.send, bodies))] == bodies
            assert len(peer.writers) == 40
            await peer.send(None)
            return peer

    peer = run(ask())
    assert peer.heads[0].startswith(b"POST /v1/a%20b?key=c%26d HTTP/1.1\r\n")
    assert peer.heads[-1].startswith(b"GET /v1/a%20b?key=c%26d HTTP/1.1\r\n")
    assert {b"Host: localhost:%d" % peer.url.port, b"Authorization: Bearer k"} < {*peer.heads[0].splitlines()}


@both
@either_loop
@pytest.mark.parametrize(
    "sent",
    [
        b"",
        OK + b"Content-Le",
        whole(b"cut short")[:-1],
        OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n",
        OK + b"Content-Length: many\r\n\r\n",
        b"SSH-2.0-OpenSSH\r\n\r\n",
    ],
)
def test_a_broken_reply_is_no_answer_and_the_next_request_works(kind, run, sent):
    async def ask():
        async with talking(kind, lambda body: [sent, HANG_UP] if body == b"1" else [whole(body)]) as peer:
            await peer.send(b"0")
            with pytest.raises(NO_ANSWER):
                await peer.send(b"1")
            return await peer.send(b"2")

    assert run(ask()).content == b"2"


@both
@pytest.mark.parametrize("ending", ["timeout", "cancel", "close"])
def test_a_request_that_is_given_up_hangs_up_so_that_the_server_stops(kind, ending):
    async def ask():
        async with talking(kind, lambda body: [OK + b"\r\nthe start"]) as peer:
            asking = asyncio.create_task(peer.send(b"?", 0.2 if ending == "timeout" else 60))
            if ending != "timeout":
                await peer.asked.wait()
                asking.cancel() if ending == "cancel" else await peer.transport.close()
            with pytest.raises(asyncio.CancelledError if ending == "cancel" else NO_ANSWER):
                await asking
            await peer.left.wait()

    run_to_end(ask())


@either_loop
@pytest.mark.parametrize("extra", [whole(b"stray"), OK, HANG_UP], ids=["reply", "part", "hang-up"])
@pytest.mark.parametrize("is_later", [False, True])
def test_what_follows_a_reply_ends_the_connection_and_is_never_the_next_reply(run, extra, is_later):
    async def ask():
        now = b"" if is_later else extra
        first = [whole(b"1"), HANG_UP] if now is HANG_UP else [whole(b"1") + now]
        async with talking(DirectTransport, lambda body: first if body == b"1" else [whole(body)]) as peer:
            assert (await peer.send(b"1")).content == b"1"
            if is_later:
                peer.writers[0].write_eof() if extra is HANG_UP else peer.writers[0].write(extra)
            await peer.left.wait()
            await asyncio.sleep(0.01)
            return await peer.send(b"2")

    assert run(ask()).content == b"2"


def test_an_idle_connection_is_dropped_before_the_server_would(monkeypatch):
    monkeypatch.setattr(transports, "_KEEP_ALIVE", -1)

    async def ask():
        async with talking(DirectTransport, lambda body: [whole(body)]) as peer:
            assert [(await peer.send(body)).content for body in (b"1", b"2")] == [b"1", b"2"]
            await peer.left.wait()
            return len(peer.writers)

    assert run_to_end(ask()) == 2


@both
@pytest.mark.parametrize("framing", [b"Content-Length: 9000\r\n", b""])
def test_a_reply_past_the_limit_is_refused_before_its_end(kind, framing, monkeypatch):
    monkeypatch.setattr(transports, "MAX_REPLY_BYTES", 1000)

    async def ask():
        async with talking(kind, lambda body: [OK + framing + b"\r\n", b"7" * 2000]) as peer:
            await peer.send(b"?")

    with pytest.raises(transports.ReplyTooLargeError):
        run_to_end(ask())


def test_tls_and_proxies_are_left_to_aiohttp(monkeypatch):
    async def chosen(url):
        await (transport := open_transport(URL(url), {}, None)).close()
        return type(transport)

    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "near.example")
    urls = "http://near.example", "https://near.example", "http://far.example"
    assert [run_to_end(chosen(url)) for url in urls] == [DirectTransport, AiohttpTransport, AiohttpTransport]
