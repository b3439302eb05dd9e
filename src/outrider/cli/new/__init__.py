"""`outrider new`: a starter environment and its test, from the templates beside this file."""

import keyword
import re
import shlex
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say
from outrider.core.errors import OutriderError

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_ ][A-Za-z0-9]+)*")
_MAX_NAME = 40
_IMPORTED = ("Iterator", "Environment", "Episode", "Reward", "Script", "Task", "ToolCall", "ToolError")


def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as order_desk.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the two files.")] = Path(),
    json: JsonFlag = False,
) -> None:
    """Write a small working environment and its test, to change into your own."""
    made = scaffold(name, out)
    if json:
        print_json(made)
        return
    environment = shlex.quote(made.environment)
    say(f"Wrote {made.file} and {made.test}. Next:\n")
    say(f"  pytest {shlex.quote(str(made.test))}")
    say(f"  outrider audit {environment}")
    say(f"  outrider train {environment} --out runs/{made.file.stem}")


@dataclass(frozen=True)
class Scaffold:
    """`environment` is what commands take as ENV."""

    environment: str
    file: Path
    test: Path


def scaffold(name: str, folder: str | Path = ".") -> Scaffold:
    """Write `NAME.py` and `test_NAME.py`. If either exists, write neither."""
    module, cls = _names(name.removesuffix(".py"))
    file, test = Path(folder, f"{module}.py"), Path(folder, f"test_{module}.py")
    for path in file, test:
        if path.exists() or path.is_symlink():
            raise OutriderError(f"{path} exists, and is left as it is: choose another name or --out")
    if file.parent.exists() and not file.parent.is_dir():
        raise OutriderError(f"{folder} is a file: give a folder as --out")
    if keyword.iskeyword(module) or _is_installed(module, file.parent):
        raise OutriderError(f"Python has a use for the name {module}: choose another, such as {module}_tasks")
    file.parent.mkdir(parents=True, exist_ok=True)
    for path, template in (file, "environment.py.in"), (test, "test.py.in"):
        text = Template(files(__name__).joinpath(template).read_text(encoding="utf-8"))
        with path.open("x", encoding="utf-8") as new:
            new.write(text.substitute(module=module, cls=cls))
    return Scaffold(environment=f"{file}:{cls}", file=file, test=test)


def _names(name: str) -> tuple[str, str]:
    """Return the module's name and the class's."""
    if len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        raise OutriderError(
            f"{name[:80]!r} can't name an environment: use up to {_MAX_NAME} letters, digits and "
            "underscores, a letter first, and give any folder as --out"
        )
    words = re.split(r"[-_ ]|(?<=[a-z0-9])(?=[A-Z])", name)
    cls = "".join(word[0].upper() + word[1:] for word in words)
    is_taken = keyword.iskeyword(cls) or cls in _IMPORTED
    return "_".join(words).lower(), f"My{cls}" if is_taken else cls


def _is_installed(module: str, folder: Path) -> bool:
    """pytest puts the folder first on the path, where a `random.py` would hide Python's own."""
    elsewhere = [place for place in sys.path if Path(place).resolve() != folder.resolve()]
    found = PathFinder.find_spec(module, elsewhere)
    return module in sys.stdlib_module_names or bool(found and found.origin)
