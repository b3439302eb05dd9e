"""`outrider doctor`."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say
from outrider.core.errors import OutriderError, explain
from outrider.models import DEFAULT_MODEL

_GIGABYTE = 10**9
_LEAST_DISK_GB, _LEAST_MEMORY_GB = 5, 8


def command(
    image: Annotated[
        str | None, typer.Option("--image", metavar="IMAGE", help="Also try a sandbox on this image.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Say what this machine can do, and how to get the rest."""
    findings = doctor(image)
    if json:
        print_json({"checks": findings})
        return
    width = max(len(finding.name) for finding in findings)
    for finding in findings:
        say(f"{finding.name:<{width}}  {'yes' if finding.ok else 'no':<3}  {finding.detail}")
        if finding.mend:
            say(f"{'':<{width + 7}}{finding.mend}")


@dataclass(frozen=True)
class Finding:
    """`mend` says how to get what is missing, and is empty when `ok`."""

    name: str
    ok: bool
    detail: str
    mend: str = ""


def doctor(image: str | Path | None = None) -> list[Finding]:
    """Examine the machine. With an `image`, also open a sandbox on it, fetching it if it is an address."""
    return [
        _try_sandbox("sandbox", None, "bubblewrap opened one and ran a command"),
        _find_apptainer() if image is None else _try_sandbox("images", image, f"Apptainer ran {image}"),
        _find_program("git", "the repair environment can run", "the repair environment needs it", "git"),
        _find_program("tesseract", "scans can be read", "scanned PDFs need it", "tesseract-ocr"),
        _guarded("bf16", _number_format),
        _guarded("gpu", _gpu),
        *_models(),
        _memory(),
        *_disks(),
    ]


def _judged(name: str, ok: bool, detail: str, mend: str) -> Finding:
    return Finding(name, ok, detail, "" if ok else mend)


def _guarded(name: str, examine: Callable[[], Finding]) -> Finding:
    try:
        return examine()
    except (ImportError, OSError, RuntimeError) as error:
        return Finding(name, False, f"PyTorch failed ({explain(error)})", "install it again")


def _try_sandbox(name: str, image: str | Path | None, success: str) -> Finding:
    from outrider.sandbox import require_sandbox

    try:
        require_sandbox(image)
    except OutriderError as error:
        cause, _, mend = explain(error).rpartition(": ")
        return Finding(name, False, cause, mend)
    return Finding(name, True, success)


def _find_apptainer() -> Finding:
    from outrider.sandbox import apptainer

    if version := _ask("apptainer", "--version"):
        return Finding("images", True, f"{version} is installed; --image tries it on an image")
    return Finding(
        "images", False, "no working apptainer; only tasks with an image need it", apptainer.INSTALL
    )


def _find_program(name: str, with_it: str, without_it: str, package: str) -> Finding:
    if shutil.which(name):
        return Finding(name, True, with_it)
    return Finding(name, False, f"not on PATH; {without_it}", f"install it, as with `apt install {package}`")


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else ", ".join(done.stdout.strip().splitlines())


def _number_format() -> Finding:
    import torch

    from outrider.devices import best_dtype

    if best_dtype() == torch.bfloat16:
        return Finding("bf16", True, "the processor has bf16 instructions")
    mend = "fp32 works; for more speed, use a processor with AVX-512 BF16 or AMX"
    return Finding("bf16", False, "the processor has no bf16 instructions", mend)


def _gpu() -> Finding:
    import torch

    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return Finding(
            "gpu", True, ", ".join(f"{c.name} ({c.total_memory / _GIGABYTE:.0f} GB)" for c in cards)
        )
    if cards_seen := _ask("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"):
        detail = f"PyTorch {torch.__version__} can't use {cards_seen}"
        return Finding("gpu", False, detail, "install a build of PyTorch for this driver's CUDA version")
    return Finding("gpu", False, "none found", "none is needed; --base-url reaches a model served elsewhere")


def _models() -> Iterator[Finding]:
    from huggingface_hub import constants, scan_cache_dir

    from outrider.corpus.language import ENGLISH, models_for

    cache = Path(constants.HF_HUB_CACHE)
    sizes = {
        repo.repo_id: repo.size_on_disk
        for repo in (scan_cache_dir(cache).repos if cache.is_dir() else ())
        if repo.repo_type == "model"
        and any(f.file_name.endswith((".safetensors", ".gguf")) for r in repo.revisions for f in r.files)
    }
    for name, model in {"default model": DEFAULT_MODEL, **models_for(ENGLISH)._asdict()}.items():
        size = sizes.pop(model, None)
        detail = f"{model} is " + ("not on disk" if size is None else f"on disk ({size / 1e6:,.0f} MB)")
        mend = f"the first use fetches it; to work offline, run `hf download {model}` beforehand"
        yield _judged(name, size is not None, detail, mend)
    if sizes:
        yield Finding("other models", True, ", ".join(sorted(sizes)))


def _memory() -> Finding:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _GIGABYTE
    mend = f"training may run out of memory below {_LEAST_MEMORY_GB} GB: use a larger machine"
    return _judged("memory", total >= _LEAST_MEMORY_GB, f"{total:.0f} GB in the machine", mend)


def _disks() -> Iterator[Finding]:
    from huggingface_hub import constants

    for name, folder, elsewhere in (
        ("space here", Path.cwd(), "give --out a folder on another disk"),
        ("space for models", Path(constants.HF_HUB_CACHE).absolute(), "set HF_HOME to another disk"),
    ):
        free = shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.parents)))).free / _GIGABYTE
        mend = f"free {_LEAST_DISK_GB} GB, or {elsewhere}"
        yield _judged(name, free >= _LEAST_DISK_GB, f"{free:,.1f} GB free in {folder}", mend)
