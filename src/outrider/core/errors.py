"""Errors, by whose mistake they are: the user's, the model's or a back end's."""

import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import PurePath


class OutriderError(Exception):
    """A problem that the user can mend. The message is one line with the cause and the mend."""


class ToolError(Exception):
    """A mistake of the model's. It reads the message, and the episode goes on."""


class PolicyError(OutriderError):
    """The model's back end failed, so the episode is an error and earns no reward."""


class ContextFullError(Exception):
    """The conversation leaves no room in the model's window for a reply."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Name the closest of the known names, or else all of them."""
    choices = sorted(known)
    if close := get_close_matches(name, choices, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"


def explain(error: BaseException) -> str:
    """Put an exception on one line."""
    from pydantic_core import ValidationError  # Every command imports this module, even for `--help`.

    if isinstance(error, ValidationError):
        problems = (
            (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
            for problem in error.errors()
        )
        return "; ".join(f"{field}: {message}" if field else message for field, message in problems)
    text = " ".join(str(error).split())
    if isinstance(error, OutriderError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def raised_at(error: BaseException) -> str:
    """Point at the deepest line of the user's own code in a traceback, or else at its deepest line."""
    frames = list(traceback.walk_tb(error.__traceback__))
    libraries = (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
        str(PurePath(__file__).parents[1]),
    )
    own = [
        (frame, line) for frame, line in frames if not frame.f_code.co_filename.startswith((*libraries, "<"))
    ]
    if not frames:
        return ""
    frame, line = (own or frames)[-1]
    return f" ({PurePath(frame.f_code.co_filename).name}, line {line})"
