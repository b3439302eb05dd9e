"""A guest's tie to outrider: its standard input, a socket that brings it listeners and closes at the end."""

import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


def listeners() -> Iterator[socket.socket]:
    """Yield each socket that outrider sends, until outrider closes or dies."""
    with socket.socket(fileno=os.dup(0)) as host:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        while descriptors := socket.recv_fds(host, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)
            yield socket.socket(fileno=descriptors[0])


def end_with_children() -> None:
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)


def keep_to_loopback() -> None:
    """Some environments open a server on every interface, for a cloud sandbox to call."""
    sys.addaudithook(_check_bind)


def _check_bind(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "socket.bind":
        return
    bound, address = arguments
    if bound.family in (socket.AF_INET, socket.AF_INET6) and bound.type == socket.SOCK_STREAM:
        with suppress(ValueError):
            if address[0] == "localhost" or ipaddress.ip_address(address[0]).is_loopback:
                return
        raise PermissionError(f"outrider lets an environment listen only on loopback, not on {address[0]!r}")
