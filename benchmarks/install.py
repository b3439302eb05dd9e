"""Check that outrider works away from its checkout. Each check but `wheel` installs PyTorch afresh.

wheel    builds a wheel, and lists the files in it that are not Python
install  installs that wheel into a new environment, and runs a short demo
git      does the same from this repository's URL, so it sees only what is committed
readme   runs the README's first commands in a new clone; root runs them as `nobody`
"""

import argparse
import json
import os
import pwd
import re
import subprocess
import sys
from collections.abc import Callable
from fnmatch import filter as matching
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
NEEDED = [
    "viewer/templates/*.html",
    "viewer/static/*.css",
    "viewer/static/*.js",
    "viewer/static/*.svg",
    "viewer/search/templates/*.html",
    "viewer/search/static/*.css",
    "viewer/search/static/*.js",
    "models/native/*.c",
    "models/native/*.h",
    "cli/new/*.py.in",
    "py.typed",
]
SHORT_DEMO = [
    "tuning.ranker_tokens=2000",
    "tuning.reader_tokens=500",
    "warm_start.demonstrations=4",
    "rl.tasks_per_step=2",
    "rl.group_size=2",
    "budget.steps=1",
    "dev.tasks=2",
    "limits.max_turns=3",
    "limits.max_reply_tokens=4",
]
_LEADS_TO_THE_CHECKOUT = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "OUTRIDER_")
_IN_THE_CALLERS_HOME = ("XDG_", "HF_HOME", "HF_HUB_CACHE", "PIP_CACHE_DIR", "TMPDIR")
Figures = dict[str, Any]


def wheel(folder: Path, python: str) -> Figures:
    built = _build(folder)
    with ZipFile(built) as archive:
        held = {name.removeprefix("outrider/") for name in archive.namelist()}
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT / "src/outrider", text=True).splitlines()
    counts = {pattern: len(matching(held, pattern)) for pattern in NEEDED}
    if missing := sorted({*tracked} - held) + [pattern for pattern, count in counts.items() if not count]:
        sys.exit(f"{built.name} lacks {', '.join(missing)}")
    return {"wheel": built.name, "kilobytes": built.stat().st_size // 1000, "files": len(held), **counts}


def install(folder: Path, python: str) -> Figures:
    return _demo_from(str(_build(folder)), folder, python)


def git(folder: Path, python: str) -> Figures:
    return _demo_from(f"git+{ROOT.as_uri()}", folder, python)


def readme(folder: Path, python: str) -> Figures:
    _run("git", "clone", "--quiet", "--no-local", ROOT, clone := folder / "outrider", cwd=folder)
    block = re.findall(r"```sh\n(.*?)```", (clone / "README.md").read_text(encoding="utf-8"), re.DOTALL)[0]
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
    own = {"HOME": str(folder), "USER": user.pw_name, "LOGNAME": user.pw_name, "PYTHON": python}
    terms: dict[str, Any] = {"cwd": clone, "env": _variables(*_IN_THE_CALLERS_HOME) | own}
    if os.geteuid() == 0:
        _run("chown", "-R", f"{user.pw_uid}:{user.pw_gid}", folder, cwd=folder)
        terms |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
    if subprocess.run(["sh", "-c", '"$PYTHON" -c "import ensurepip"'], **terms).returncode:
        sys.exit(f"{user.pw_name} can't make an environment with {python}: name another with --python")
    commands = [line.partition("#")[0].strip() for line in block.splitlines()]
    seconds = {command: _run("sh", "-c", command, **terms) for command in commands if command}
    return {"user": user.pw_name, "command_seconds": seconds}


def _build(folder: Path) -> Path:
    _run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("outrider-*.whl"))


def _demo_from(requirement: str, folder: Path, python: str) -> Figures:
    programs = folder / "environment/bin"
    _run(python, "-m", "venv", programs.parent, cwd=folder)
    pins = "--constraint", ROOT / "constraints.txt"
    installing = _run(programs / "pip", "install", "--quiet", *pins, requirement, cwd=folder)
    settings = (word for setting in SHORT_DEMO for word in ("--set", setting))
    demo = _run(programs / "outrider", "demo", *settings, cwd=folder)
    _run(programs / "outrider", "new", "order_desk", cwd=folder)
    # The demo only warns if it can't write this page.
    if not (folder / "runs/demo/report.html").is_file():
        sys.exit("the demo wrote no report.html")
    steps = json.loads((folder / "runs/demo/report.json").read_bytes())["training"]["steps"]
    return {"install_seconds": installing, "demo_seconds": demo, "rl_steps": steps}


def _variables(*also_dropped: str) -> dict[str, str]:
    dropped = (*_LEADS_TO_THE_CHECKOUT, *also_dropped)
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def _run(*command: str | Path, **terms: Any) -> int:
    """Return the seconds that it took. Its output goes to standard error."""
    start = perf_counter()
    if subprocess.run(command, stdout=sys.stderr, **{"env": _variables()} | terms).returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return round(perf_counter() - start)


CHECKS: dict[str, Callable[[Path, str], Figures]] = {
    check.__name__: check for check in (wheel, install, git, readme)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help="default: all four")
    parser.add_argument("--python", default="python3", help="makes the environments (default: python3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - CHECKS.keys():
        parser.error(f"there is no check {min(unknown)!r}: choose from {', '.join(CHECKS)}")
    for name in arguments.checks or CHECKS:
        with TemporaryDirectory(prefix="outrider-install-") as folder:
            print(json.dumps({name: CHECKS[name](Path(folder), arguments.python)}, indent=2), flush=True)


if __name__ == "__main__":
    main()
