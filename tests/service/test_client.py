"""The client works from any thread or loop, and installs beside a trainer that pins PyTorch."""

import asyncio
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from support.chat_server import chat_server, completion
from support.playing import Echo
from support.serving import serving

from outrider.service import AsyncClient

ROOT = Path(__file__).parents[2]
# Only the standard library and the named distributions, with their own requirements, can be imported.
PROGRAM = """
import importlib.metadata as metadata, re, sys

names, allowed = sys.argv[1:], {"outrider"}
for name in names:
    try:
        files, needs = metadata.files(name), metadata.requires(name) or ()
    except metadata.PackageNotFoundError:  # It is for another Python.
        continue
    allowed |= {file.parts[0].partition(".")[0] for file in files}
    names += {re.match(r"[\\w.-]+", need)[0] for need in needs if "extra" not in need} - {*names}

class Only:
    def find_spec(self, name, path, target=None):
        if not path and name not in allowed | sys.stdlib_module_names and not name.startswith("_"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Only())
from outrider.service import AsyncClient, Client, to_rows
from outrider.service.trl import TrlRollouts
from outrider.service.verl import AgentLoop, dataset_rows
"""


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def test_the_client_and_the_adapters_need_only_what_the_small_distribution_declares():
    small, whole = project(ROOT / "client"), project(ROOT)
    assert small["version"] == whole["version"]
    assert set(small["dependencies"]) <= set(whole["dependencies"])
    names = [Requirement(each).name for each in small["dependencies"]]
    subprocess.run([sys.executable, "-c", PROGRAM, *names], check=True)


def test_long_episodes_arrive_whole_in_any_event_loop(tmp_path):
    answer = "é\u2028" * 200_000 + "7"

    async def read(client):
        # The blocking client works inside a running loop, too.
        job = service.client.submit("Echo", samples=2)
        return [episode.answer async for episode in client.episodes(job)]

    with chat_server(lambda body: completion(answer)) as chat, serving(tmp_path, Echo, chat=chat) as service:
        shared = AsyncClient(f"{service.url}/v1/")
        assert [asyncio.run(read(shared)) for _ in range(2)] == [[answer] * 2] * 2
