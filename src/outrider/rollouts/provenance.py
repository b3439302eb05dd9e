"""Fingerprints of a user's code and files, which stay the same wherever those are moved."""

import hashlib
import inspect
import sys
from pathlib import Path

from outrider.core.digest import digest, source_code


def code_fingerprint(cls: type) -> str:
    """Cover a class, its bases outside outrider, and the functions of their modules.

    Not whole files: the script that defines a class often sets the budget too, and that may change.
    """
    classes = [base for base in cls.__mro__ if base.__module__.partition(".")[0] != "outrider"]
    modules = dict.fromkeys(base.__module__ for base in classes)
    functions = [
        value
        for module in modules
        for name, value in getattr(sys.modules.get(module), "__dict__", {}).items()
        if inspect.isfunction(value) and value.__module__ == module and name != "main"
    ]
    return digest([source_code(code) for code in (*classes, *functions)])


def path_fingerprint(path: Path) -> str:
    """Know a file by its content. A folder may be vast, or a work space, so it is known by its name."""
    if not path.is_file():
        return digest(path.resolve().name)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
