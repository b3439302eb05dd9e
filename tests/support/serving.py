"""A real service on loopback: on a thread of this process, or as the command in another."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
from support.chat_server import completion
from support.command import COMMAND

from outrider.service import Client
from outrider.service.app import ServiceSettings, StopRequests
from outrider.service.serve import serve


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(0.01)
    return found


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", timeout=120, verify=False)


def echo_then_seven(body):
    """A chat endpoint's side of an `Echo` episode."""
    if body["messages"][-1]["role"] == "tool":
        return completion("7")
    return completion(calls=[("echo", '{"text": "hi"}')])


@contextmanager
def serving(state, *environments, model="model", chat=None, settings=None, **arguments):
    settings = {"port": free_port(), "precision": "fp32", "drain_seconds": 0} | (settings or {})
    if chat:
        settings["backends"] = [{"kind": "chat", "url": chat.url}]
    url, stop, failures = f"http://127.0.0.1:{settings['port']}", StopRequests(), []

    def run():
        try:
            serve(
                environments, model and str(model), state, ServiceSettings(**settings), stop=stop, **arguments
            )
        except Exception as error:
            failures.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    until(lambda: failures or answers(url))
    try:
        if not failures:
            token = settings.get("token")
            with Client(url, token, patience=0) as client, httpx.Client(base_url=url, timeout=120) as http:
                yield SimpleNamespace(url=url, client=client, http=http, stop=stop, thread=thread)
    finally:
        stop.add()
        thread.join(120)
    if failures:
        raise failures[0]


@contextmanager
def service_process(folder, *arguments, port, **options):
    """The log is appended to `folder/log`."""
    with (folder / "log").open("a") as log:
        command = [COMMAND, "serve", *map(str, arguments), "--port", str(port), "--state", "state"]
        process = subprocess.Popen(
            command, cwd=folder, stderr=log, env=os.environ | options.pop("env", {}), **options
        )
    try:
        until(lambda: process.poll() is not None or answers(f"http://127.0.0.1:{port}"))
        assert process.poll() is None, (folder / "log").read_text()
        yield process
    finally:
        process.kill()
        process.wait()


def logged(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]
