"""A task: what the user says and the graph that would satisfy them, and reading VibeSearchBench's files."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from outrider import OutriderError
from outrider.corpus.json_rows import read_rows

Language = Literal["en", "zh"]
Mode = Literal["direct", "staged", "simulated"]
Needs = dict[str, str | None]
"""By an aspect's key: the value that a match must have, or None if the user wants to be told it."""
_ENDINGS = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_Filled = Annotated[str, Field(min_length=1)]


class Triple(NamedTuple):
    head: str
    relation: str
    tail: str


class Disclosure(BaseModel):
    """The user says `line`, and so reveals `needs`, once the agent does what `trigger` names."""

    trigger: Literal["asks", "reports", "completes"]
    needs: Needs
    line: str


class Plot(BaseModel):
    """What a user played by rule follows. Only generated tasks have one."""

    domain: str
    opening: Needs
    stages: list[Disclosure]

    @property
    def needs(self) -> Needs:
        return self.opening | {key: value for stage in self.stages for key, value in stage.needs.items()}


class Brief(BaseModel):
    id: str
    language: Language
    topic: str
    cluster: str | None = None
    initial_query: str
    final_query: str
    sub_queries: list[str]
    persona: str
    triples: list[Triple]
    plot: Plot | None = None


def read_splits(path: Path) -> dict[str, list[Brief]]:
    """Read a folder's `train`, `dev` and `test` folders. With none of them, every task is for `test`."""
    if not path.exists():
        raise OutriderError(f"there is no {path}: give -o files= a task file, or a folder of them")
    folders = {split: path / split for split in ("train", "dev", "test") if (path / split).is_dir()}
    for file in _task_files(path) if folders else ():
        if not any(map((path / file.relative_to(path).parts[0]).samefile, folders.values())):
            raise OutriderError(f"{file} is in no split: move it into train, dev or test, or out of {path}")
    return {split: _read(folder) for split, folder in (folders or {"test": path}).items()}


class _Fields(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, row: Any) -> Any:
        return {name: v for name, v in row.items() if v is not None} if isinstance(row, dict) else row


class _Node(_Fields):
    node_id: _Filled
    node_name: str


class _Edge(_Fields):
    head_id: _Filled
    relation: _Filled
    tail_id: _Filled


class _TaskFile(_Fields):
    task_id: _Filled
    final_query: _Filled
    nodes: list[_Node]
    triples: list[_Edge] = Field(min_length=1)
    initial_query: str = ""
    user_persona: str = ""
    sub_queries: list[str] = []
    language: Language = "en"

    @field_validator("language", mode="before")
    @classmethod
    def _without_region(cls, tag: Any) -> Any:
        return (tag.strip().lower().replace("_", "-").split("-")[0] or "en") if isinstance(tag, str) else tag


def _read(path: Path) -> list[Brief]:
    files = _task_files(path) if path.is_dir() else [path]
    if not files:
        raise OutriderError(f"{path} holds no .json task file: give the folder that holds them")
    briefs, places = [], dict[str, str]()
    for file in files:
        group = file.parent.relative_to(path).parts if path.is_dir() else ()
        for place, row in read_rows(file):
            brief = _brief(_checked(row, place), group)
            if brief.id in places:
                raise OutriderError(f"{place}: task_id: {places[brief.id]} has {brief.id!r} too: change one")
            places[brief.id] = place
            briefs.append(brief)
    return briefs


def _task_files(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.name.lower().endswith(_ENDINGS)
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not file.is_dir()
    )


def _checked(row: dict[str, Any], place: str) -> _TaskFile:
    try:
        return _TaskFile.model_validate(row)
    except ValidationError as error:
        problem = error.errors()[0]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
        cause = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
        mend = "add it" if problem["type"] == "missing" else "mend it"
        raise OutriderError(f"{place}: {field[1:]}: {cause}: {mend}") from None


def _brief(task: _TaskFile, group: tuple[str, ...]) -> Brief:
    """A task in a subfolder takes its name, since the Pro and Daily sets are numbered apart."""
    names = {node.node_id: node.node_name for node in task.nodes}
    triples = (
        Triple(
            names.get(edge.head_id) or edge.head_id, edge.relation, names.get(edge.tail_id) or edge.tail_id
        )
        for edge in task.triples
    )
    return Brief(
        id="/".join([*group, task.task_id]),
        language=task.language,
        topic=" ".join([*group[:1], task.language]),
        initial_query=task.initial_query or task.final_query,
        final_query=task.final_query,
        sub_queries=list(filter(None, task.sub_queries)),
        persona=task.user_persona or f"Your whole need, to reveal a part at a time: {task.final_query}",
        triples=list(dict.fromkeys(triples)),
    )
