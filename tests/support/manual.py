"""Read the manual's examples, so that tests can run them as printed."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# Settings under which a training takes one very short step.
QUICK = {
    "precision": "fp32",
    "limits.max_reply_tokens": 2,
    "rl.tasks_per_step": 1,
    "rl.group_size": 2,
    "budget.steps": 1,
}
UNTUNED = {"tuning.ranker_tokens": 0, "tuning.reader_tokens": 0}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def example(page, holding="", language="python"):
    """The first block that holds some text. `page` is "training.md" for a guide, or a path under docs/."""
    path = ROOT / "docs" / (page if "/" in page else f"guides/{page}")
    return next(block for block in blocks(path, language) if holding in block)


def commands(block, program="outrider"):
    """The arguments of each line that starts the program."""
    lines = (line.removeprefix("$ ") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def set_flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def run(code, **names):
    exec(code, names)
    return names
