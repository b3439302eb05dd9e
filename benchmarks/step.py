"""Whole GRPO steps (sampling, tools, update) in outrider and in TRL's GRPOTrainer, taken in turn.

Each side lives in a process of its own, and idles while another steps. All start from the same adapter, and
get the same questions, tools, limits, number format, threads and allocator settings.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import library_defaults  # noqa: F401
from peers.random_models import SHAPES

from outrider.cli.arguments import pairs
from outrider.cli.console import print_table

TRL = "trl==1.20.0"
EVERY_GROUP = "outrider, every group"
_QUIET = {
    "USE_HUB_KERNELS": "NO",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
}
_COLUMNS = {
    "seconds": ".2f",
    "sampling_seconds": ".2f",
    "training_seconds": ".2f",
    "peak_mib": ",.0f",
    "signal": ".0%",
    "episode_tokens": ",.0f",
    "trained_tokens": ",.0f",
    "success": ".0%",
}


class Process:
    def __init__(self, name: str, child: subprocess.Popen[str]) -> None:
        self.name, self._child = name, child
        self.facts, self.steps = self._read(), []

    def order(self, **fields: Any) -> dict[str, Any]:
        print(json.dumps(fields), file=self._child.stdin, flush=True)
        return self._read()

    def _read(self) -> dict[str, Any]:
        if not (line := self._child.stdout.readline()):
            sys.exit(f"{self.name} stopped with status {self._child.wait()}")
        return json.loads(line)


@contextmanager
def started(name: str, python: Path | str, module: str, given: dict[str, Any]) -> Iterator[Process]:
    """Importing outrider has put its allocator settings in this process's variables, for both to inherit."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(given["threads"]))
    variables = os.environ | _QUIET | threads | {"PYTHONPATH": path}
    command, pipe = [python, "-m", f"peers.{module}", json.dumps(given)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as child:
        try:
            yield Process(name, child)
        finally:
            child.kill()


def trl_python(folder: Path) -> Path:
    """Make TRL's environment if need be. It sees this one's packages, so both sides run the same PyTorch."""
    python = folder.absolute() / "bin" / "python"
    if not python.exists():
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "main.pth").write_text(
            f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
        )
    if not any(folder.glob("lib/*/site-packages/trl")):
        subprocess.run([python, "-m", "pip", "install", "--quiet", TRL], check=True, stdout=sys.stderr)
    return python


def processor(device: str) -> str:
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def training_config(given: argparse.Namespace) -> dict[str, Any]:
    config = {"precision": given.precision, "warm_start.demonstrations": 0, "dev.tasks": 0}
    config |= {"rl.tasks_per_step": given.groups, "rl.group_size": given.group_size}
    # Nothing that would change which episodes are played or which gradient they give.
    config |= {"rl.task_sampler": "uniform", "rl.refill": 0, "rl.min_spread": 0, "rl.schedule": "constant"}
    config |= {"rl.credit": "episode", "rl.backtracks": 0}
    steps = given.warm_up + given.steps
    config |= {
        "budget.steps": steps,
        "rl.patience": steps + 1,
        "concurrency": given.groups * given.group_size,
    }
    if given.random:
        config["limits.max_reply_tokens"] = 24
    return config | {"device": given.device} | pairs(given.set, "--set")


def compare(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    python = None if given.no_trl else trl_python(given.trl_environment)
    names = "model", "random", "index", "questions", "device", "threads", "turns", "result_tokens", "card_gib"
    shared = {name: getattr(given, name) for name in names}
    shared |= {"config": training_config(given), "takes_turns": bool(python)}
    if given.random:
        shared["model"] = str((given.models or scratch) / given.random)
        maker = [sys.executable, Path(__file__).parent / "peers/random_models.py", given.random]
        if not Path(shared["model"]).exists():
            subprocess.run([*maker, shared["model"], given.device], check=True, env=os.environ | _QUIET)
    chosen = {name[4:]: value for name, value in vars(given).items() if name.startswith("trl_")}
    del chosen["environment"]
    with ExitStack() as stack:
        sides: list[Process] = []

        def start(name: str, python: Path | str, module: str, **more: Any) -> Process:
            more["folder"] = str(scratch / str(len(sides)))
            sides.append(stack.enter_context(started(name, python, module, shared | more)))
            return sides[-1]

        ours = start("outrider", sys.executable, "step_outrider", every_group=False)
        theirs = python and start("TRL", python, "step_trl", trl=chosen, **ours.facts)
        if not (given.random or given.no_every_group):
            start(EVERY_GROUP, sys.executable, "step_outrider", every_group=True)
        for number in range(1, given.warm_up + given.steps + 1):
            for side in sides:
                # outrider's sampler draws the questions, and the others follow it.
                side.steps.append(step := side.order(tasks=side is not ours and ours.steps[-1]["tasks"]))
                if step["tasks"] != ours.steps[-1]["tasks"]:
                    sys.exit(f"{side.name} played other questions than outrider in step {number}")
                print(f"step {number}, {side.name}: {step['seconds']:.2f} s", file=sys.stderr)
        for side in sides[1:]:
            side.order(rates=False)
        rates = ours.order(rates=given.device == "cpu" and not given.no_rates)["rates"]
    rows = {side.name: summarise(side.steps[given.warm_up :]) for side in sides}

    def ratio(top: str, bottom: str, figure: str) -> float | None:
        return rows[top][figure] / rows[bottom][figure] if {top, bottom} <= rows.keys() else None

    return {
        "speedup": ratio("TRL", "outrider", "seconds"),
        "speedup_on_every_group": ratio("TRL", EVERY_GROUP, "seconds"),
        "trained_tokens_per_second": rows["outrider"]["trained_tokens"]
        / rows["outrider"]["training_seconds"],
        "memory_ratio": ratio("outrider", "TRL", "peak_mib"),
        "bf16": ours.facts["bf16"],
        "processor": processor(given.device),
        "threads": given.threads,
        "model": f"random {given.random}" if given.random else given.model,
        "outrider_settings": shared["config"],
        "trl_settings": theirs and theirs.facts,
        "rates": rates,
        "sides": rows,
    }


def summarise(steps: list[dict[str, Any]]) -> dict[str, Any]:
    means = {name: fmean(step[name] for step in steps) for name in steps[0] if name != "tasks"}
    return means | {"peak_mib": steps[-1]["peak_mib"], "steps": steps}


def show(result: dict[str, Any]) -> None:
    sides = result.pop("sides")
    rows = (
        [name, *(format(row[key], form) for key, form in _COLUMNS.items())] for name, row in sides.items()
    )
    print_table(["mean of a step", *_COLUMNS], rows)
    for name, value in result.items():
        if value is not None:
            print(f"{name}: {value:.2f}" if isinstance(value, float) else f"{name}: {value}")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    model, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    model.add_argument("--model", metavar="RUN", help="a run or adapter, warm-started on search")
    model.add_argument("--random", choices=SHAPES, help="random weights, with synthetic results and rewards")
    add("--models", type=Path, help="a folder that keeps random models for the next run")
    add("--turns", type=int, default=3, help="replies in a random model's episode")
    add("--result-tokens", type=int, default=200, help="the text between two of them")
    add("--index", help="with --questions; otherwise the built-in sample")
    add("--questions", help="a folder of split files")
    add("--steps", type=int, default=3, help="steps timed on each side")
    add("--warm-up", type=int, default=0, help="steps taken first, and not timed")
    add("--groups", type=int, default=6, help="questions in a step")
    add("--group-size", type=int, default=8, help="rollouts of each")
    add(
        "--threads",
        type=int,
        default=int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count()),
        help="each side's",
    )
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    add("--precision", choices=["auto", "fp32", "bf16", "4bit"], default="auto", help="each side's")
    add("--card-gib", type=float, help="hold each side to this much of the card")
    add("--set", action="append", metavar="KEY=VALUE", help="a setting of outrider's; limits reach TRL too")
    add("--no-trl", action="store_true", help="time outrider alone")
    add("--no-every-group", action="store_true", help="leave out the row that skips no group")
    add("--no-rates", action="store_true", help="leave out the prefill, decode and training rates")
    add("--json", action="store_true", help="print one JSON value")
    add, switch = parser.add_argument_group("TRL").add_argument, argparse.BooleanOptionalAction
    add(
        "--trl-environment", type=Path, default=Path(sys.prefix, "peers", "trl"), help="made if it is missing"
    )
    add(
        "--trl-generation",
        choices=["dynamic", "static", "continuous", "vllm"],
        default="continuous",
        help="continuous batching with a cache across turns, `generate` with that kind of cache, or vLLM",
    )
    add("--trl-generation-batch", type=int, default=16, help="replies generated at once")
    add("--trl-cached-tokens", type=int, default=768, help="continuous batching's cache, for each episode")
    add("--trl-vllm-share", type=float, default=0.3, help="of the card, which vLLM keeps throughout")
    add("--trl-merge", action=switch, default=True, help="merge the adapter while generating")
    add("--trl-micro-batch", type=int, default=1, help="episodes in one training pass")
    add("--trl-logits", choices=["completion", "all"], default="completion", help="`all` is stock on a CPU")
    add("--trl-checkpointing", action=switch, default=False, help="recompute activations")
    given = parser.parse_args()
    if min(given.steps, given.trl_micro_batch, given.trl_generation_batch) < 1 or given.warm_up < 0:
        parser.error("steps and batch sizes must be at least 1")
    if given.groups * given.group_size % given.trl_micro_batch:
        parser.error("--trl-micro-batch must divide the episodes of a step")
    if given.precision == "4bit" and not given.no_trl:
        parser.error("TRL's side is not quantised: add --no-trl")
    return given


if __name__ == "__main__":
    given = arguments()
    with TemporaryDirectory(prefix="outrider-step-") as scratch:
        result = compare(given, Path(scratch))
    if given.json:
        print(json.dumps(result, indent=1))
    else:
        show(result)
