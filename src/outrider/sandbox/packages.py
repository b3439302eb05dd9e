"""Finds the files of installed Python packages and their dependencies, to show them inside a sandbox."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from outrider.sandbox.types import SandboxError


@dataclass(frozen=True)
class Packages:
    entries: dict[str, Path]
    """What goes in site-packages, by name."""
    scripts: dict[str, str]
    """The source of each command, by name."""


@cache
def find_packages(names: tuple[str, ...]) -> Packages:
    found = Packages({}, {})
    for package in _with_dependencies(names):
        tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}
        tops = {top for top in tops if not top.endswith(".pth") and not top.startswith("__editable__")}
        if all(top.endswith("-info") for top in tops) and '"editable": true' in (
            package.read_text("direct_url.json") or ""
        ):
            raise SandboxError(f"{package.name} is an editable install: give its folder in `mounts` instead")
        paths = {top: Path(str(package.locate_file(top))) for top in sorted(tops)}
        found.entries.update({top: path for top, path in paths.items() if path.exists()})
        for script in package.entry_points.select(group="console_scripts"):
            imports = f"import sys\nfrom {script.module} import {script.attr.split('.')[0]}"
            found.scripts[script.name] = f"#!/usr/bin/env python3\n{imports}\nsys.exit({script.attr}())\n"
    return found


def _with_dependencies(names: tuple[str, ...]) -> Iterator[metadata.Distribution]:
    try:
        pending = [Requirement(name) for name in names]
    except InvalidRequirement:
        raise SandboxError(f"{list(names)} are not all package names: name each as pip does") from None
    seen = set()
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        if name == "outrider":
            raise SandboxError("outrider holds graders and answers, so no sandbox may have it: leave it out")
        if (key := (name, frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise SandboxError(f"the sandbox needs the package {name}: run `pip install {name}`") from None
        yield package
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                pending.append(needed)
