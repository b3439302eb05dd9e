"""A chat endpoint that costs almost nothing: it adds 3, reads the counter, and answers. Give it a port."""

import asyncio
import json
import re
import sys

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def _reply(content: str | None, name: str = "", arguments: str = "{}") -> bytes:
    message: dict[str, object] = {"role": "assistant", "content": content}
    if name:
        function = {"name": name, "arguments": arguments}
        message["tool_calls"] = [{"id": f"call_{name}", "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if name else "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    about = {"id": "mock", "object": "chat.completion", "created": 0, "model": "mock"}
    body = json.dumps(about | {"choices": [choice], "usage": usage}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )


_TURNS = _reply(None, "increment_counter", '{"count": 3}'), _reply(None, "get_counter_value"), _reply("6")


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport, self._received = transport, b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        if blank and len(body) >= (int(length[1]) if (length := _LENGTH.search(head)) else 0):
            self._received = b""
            self._transport.write(_TURNS[min(2, body.count(b'"tool_call_id"'))])


async def _serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
