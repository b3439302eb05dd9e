"""The libraries' defaults are set at the entry points, before PyTorch loads, and never by an import."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from outrider.process import _DEFAULTS

# Stops the program at the first import of a library that reads the defaults, and prints one of them.
STOP_AT_TORCH = """
import os, sys
def stop(event, arguments):
    if event == "import" and arguments[0] in ("torch", "huggingface_hub"):
        report()
def report():
    print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
    os._exit(0)
sys.addaudithook(stop)
"""


def last_line(program, folder, **variables):
    ours = {*_DEFAULTS, "DISABLE_TELEMETRY", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}
    clean = {name: value for name, value in os.environ.items() if name not in ours}
    hub = {"HF_HOME": str(folder / "hub"), "HF_HUB_CACHE": str(folder / "hub"), "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=clean | hub | ({"HF_HUB_OFFLINE": "1"} if "HF_ENDPOINT" not in variables else {}) | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def test_importing_sets_no_variable(tmp_path):
    program = """
import os
before = dict(os.environ)
import outrider, outrider.cli.main, outrider.corpus
from outrider import Endpoint, Environment, Task, read_episodes, tool
print(dict(os.environ.items() ^ before.items()))
"""
    assert last_line(program, tmp_path) == "{}"


@pytest.mark.parametrize(
    "use",
    [
        "import outrider; outrider.train",
        "from outrider import evaluate; report()",
        "from outrider.cli.main import main; sys.argv[1:] = ['doctor']; main()",
        "open('a.txt', 'w').write('The rent is due.')\n"
        "from outrider.corpus import build_index; build_index(['a.txt'], 'index')",
    ],
    ids=["train", "evaluate", "command", "corpus"],
)
def test_an_entry_point_sets_them_before_torch_loads(tmp_path, use):
    assert last_line(STOP_AT_TORCH + use, tmp_path) == _DEFAULTS["GOMP_SPINCOUNT"]


def test_the_users_own_values_stay(tmp_path):
    program = """
import os
from huggingface_hub import constants
from outrider.process import set_library_defaults
set_library_defaults()
print(os.environ["GOMP_SPINCOUNT"], constants.HF_HUB_DISABLE_TELEMETRY)
"""
    assert last_line(program, tmp_path, GOMP_SPINCOUNT="7", HF_HUB_DISABLE_TELEMETRY="0") == "7 False"


def test_the_hub_gets_no_telemetry_though_its_client_came_first_and_is_asked_for_no_code(tmp_path):
    agents, paths = {}, []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            agents.setdefault("/".join(self.path.split("/")[1:3]), []).append(self.headers["User-Agent"])
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    program = """
import os
from contextlib import suppress
from huggingface_hub import constants
from transformers import AutoModel
from outrider import OutriderError
from outrider.corpus.encoders import Encoder
from outrider.models.loading import ModelSource
for fetch in lambda: Encoder(AutoModel, "our/encoder"), lambda: ModelSource("our/model"):
    assert not constants.HF_HUB_DISABLE_TELEMETRY
    with suppress(OutriderError):
        fetch()
    del os.environ["HF_HUB_DISABLE_TELEMETRY"]
    constants.HF_HUB_DISABLE_TELEMETRY = False
with suppress(Exception):  # As bitsandbytes does on import, if the processor has bf16.
    __import__("kernels").get_kernel("kernels-community/quantization-bitsandbytes", version=1, backend="cpu")
print("done")
"""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        try:
            last_line(program, tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}")
        finally:
            hub.shutdown()
    for name in "our/encoder", "our/model":
        assert all("telemetry/off" in agent for agent in agents[name])
    assert not [path for path in paths if "kernels" in path]
