"""A project: two source files and their settings. Each change makes a new one."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outrider import ToolError
from outrider.sandbox.files import number_lines, replace_once

SOURCES = {name: Path(__file__).with_name(f"{name}.in").read_text() for name in ("features.py", "train.py")}
MAX_SOURCE_CHARS = 6000
_CHARS_IN_A_CHANGE = 160


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    drop: list[str] = Field([], description="Columns to leave out")
    missing: list[str] = Field([], description="Columns in which -999 means missing")
    lowercase: list[str] = Field([], description="Columns to put in lower case")
    live_divisor: dict[str, Annotated[float, Field(gt=0)]] = Field({}, description="Set live_divisor.COLUMN")
    exclude: list[str] = Field([], description="Sources to leave out")
    sort_labels: bool = True
    split_by_entity: bool = True
    scale: bool = True
    scale_live: bool = True
    balance: bool = Field(True, description="Weight the classes")
    try_nearest: bool = Field(False, description="Also try the nearest neighbour")
    rate: float = Field(1, gt=0, le=10_000)
    steps: int = Field(200, ge=1, le=5000)
    penalty: float = Field(0.001, ge=0, le=10_000)

    def as_toml(self) -> str:
        return "\n".join(
            f"{key} = {json.dumps(value).replace(':', ' =')}{f'  # {note}' if note else ''}"
            for key, value in self
            for note in [Config.model_fields[key].description]
        )

    def entries(self) -> dict[tuple[str, str], Any]:
        """Each name in a list is a setting of its own, or listing every column would be one change."""
        found: dict[tuple[str, str], Any] = {}
        for key, value in self:
            parts = dict.fromkeys(value, True) if isinstance(value, list) else value
            found |= {(key, k): v for k, v in (parts if isinstance(parts, dict) else {"": value}).items()}
        return found


@dataclass(frozen=True)
class Project:
    config: Config
    sources: Mapping[str, str] = field(default_factory=SOURCES.copy)

    def read(self, file: str) -> str:
        if file == "config.toml":
            return self.config.as_toml()
        return number_lines(file, self.sources[file].encode(), 1, None, 2 * MAX_SOURCE_CHARS)

    def configured(self, settings: Mapping[str, Any]) -> Self:
        return replace(self, config=Config(**dict(self.config) | dict(settings)))

    def set(self, key: str, text: str, columns: Collection[str], sources: Collection[str]) -> Self:
        """Change a setting as the agent asks, or raise `ToolError`."""
        setting, dot, column = key.strip().partition(".")
        if setting not in Config.model_fields or bool(dot) != (setting == "live_divisor"):
            keys = ", ".join(Config.model_fields).replace("live_divisor", "live_divisor.COLUMN")
            raise ToolError(f"there is no setting {key[:40]!r}: choose from {keys}")
        value: Any = text.strip()
        names, known = [], sources if setting == "exclude" else columns
        if dot:
            names, value = [column], self.config.live_divisor | {column: value}
        elif isinstance(getattr(self.config, setting), list):
            names = value = [*dict.fromkeys(re.findall(r"[^\s,'\"\[\]]+", text))]
        if unknown := [name for name in names if name not in known]:
            raise ToolError(f"there is no {unknown[0][:40]!r}: choose from {', '.join(known)}")
        if len(names) == len(known) and setting in ("drop", "exclude"):
            raise ToolError("that would leave nothing to train on")
        try:
            return self.configured({setting: value})
        except ValidationError as error:
            raise ToolError(f"{setting}: {error.errors()[0]['msg']}") from None

    def edit(self, file: str, old: str, new: str) -> Self:
        source = replace_once(file, self.sources[file].encode(), old, new).decode()
        if len(source) > MAX_SOURCE_CHARS:
            raise ToolError(f"a file may have {MAX_SOURCE_CHARS:,} characters")
        return replace(self, sources={**self.sources, file: source})

    def assigning(self, variable: str, value: str) -> Self:
        file, line = assignment(variable, self.sources)
        return self.edit(file, f" {line}\n", f" {variable} = {value}\n")

    def changes_from(self, first: Self) -> int:
        """Count settings and runs of changed lines. A long run counts as several, so a rewrite is not one."""
        old, new = first.config.entries(), self.config.entries()
        count = sum(old.get(key) != new.get(key) for key in old | new)
        for file, source in self.sources.items():
            before, after = first.sources[file].split("\n"), source.split("\n")
            for tag, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
                size = max(len("\n".join(lines)) for lines in (before[start:end], after[new_start:new_end]))
                count += math.ceil(max(size, 1) / _CHARS_IN_A_CHANGE) * (tag != "equal")
        return count


def assignment(variable: str, sources: Mapping[str, str] = SOURCES) -> tuple[str, str]:
    """Find the file and the statement that set a variable."""
    found = ((file, re.search(rf"(?<= ){variable} = .*", text)) for file, text in sources.items())
    return next((file, match[0]) for file, match in found if match)
