"""What the pages need of `run.json`. A field that is damaged is named, and takes its default."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from outrider.core.errors import OutriderError, explain
from outrider.runs.store import RUN


class Identity(BaseModel, extra="allow"):
    environment: str = ""
    fingerprints: dict[str, str] = {}
    options: dict[str, Any] = {}
    samples: int = 1


class Manifest(BaseModel):
    kind: str = ""
    model: str = ""
    dtype: str | None = None
    identity: Identity = Identity()
    config: dict[str, Any] = {}
    paths: dict[str, list[str]] = {}
    packages: dict[str, str] = {}
    later_packages: dict[str, str] | None = None

    @property
    def model_name(self) -> str:
        """An endpoint's model, or the end of a path. A checkpoint's name says nothing without its run's."""
        if served := re.fullmatch(r"(.+) at https?://\S+", self.model):
            return served[1]
        parts = self.model.rstrip("/").split("/")
        return "/".join(parts[-3:]) if parts[-2:-1] == ["checkpoints"] else parts[-1]


def read_manifest(folder: Path) -> tuple[Manifest, list[str]]:
    """Also return what is wrong with it."""
    if RUN.manifest_path(folder).is_symlink():
        return Manifest(), ["run.json is a link, which is not followed."]
    try:
        fields = RUN.read(folder)
    except (OutriderError, OSError, RecursionError) as error:
        cause = explain(error).replace(f"{folder}/", "").replace(str(folder), "this")
        return Manifest(), [f"The run's settings are missing ({cause})."]
    try:
        return Manifest.model_validate(fields), []
    except ValidationError as error:
        damaged = sorted({str(problem["loc"][0]) for problem in error.errors()})
    whole = {name: value for name, value in fields.items() if name not in damaged}
    return Manifest.model_validate(whole), [f"run.json has a damaged {name!r}." for name in damaged]
