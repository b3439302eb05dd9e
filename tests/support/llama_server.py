"""A real `llama-server` on loopback, by default with SmolLM2."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import torch
from filelock import FileLock
from huggingface_hub import cached_assets_path, hf_hub_download
from support.models import REAL_MODEL

from outrider.core.digest import digest
from outrider.models import gguf
from outrider.models.loading import ModelInfo


def converted_model():
    """Convert once for each revision and writer, into the hub client's folder for derived files."""
    revision = Path(hf_hub_download(REAL_MODEL, "config.json")).parent.name
    name = f"smollm2-{digest(revision, Path(gguf.__file__).read_text())}.gguf"
    path = cached_assets_path("outrider", "tests") / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            source = ModelInfo(REAL_MODEL)
            gguf.write_gguf(source.load(torch.float32), source.format, "chatml", path)
    return path


@contextmanager
def llama_server(window, model=None, *flags):
    """Yield the server's URL."""
    model = model or converted_model()
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port, "--no-warmup"]
    command += ["--ctx-size", 2 * window, "--parallel", 2, "--threads", 1, "--log-disable", *flags]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 300
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(url):
                assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False
