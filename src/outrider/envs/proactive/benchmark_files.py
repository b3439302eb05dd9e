"""VibeSearchBench's task files: reading them, and writing generated tasks in their form."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from outrider import OutriderError
from outrider.envs.proactive.brief import Brief, Language, Triple
from outrider.envs.proactive.catalogue import Catalogue, write_corpus
from outrider.envs.proactive.generator import TASKS, generate
from outrider.envs.proactive.wording import WORDING
from outrider.envs.task_files import read_rows

_ENDINGS = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_Filled = Annotated[str, Field(min_length=1)]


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


def read_splits(path: Path) -> dict[str, list[Brief]]:
    """Read a folder's `train`, `dev` and `test` folders. With none of them, every task is for `test`."""
    if not path.exists():
        raise OutriderError(f"there is no {path}: give -o files= a task file, or a folder of them")
    folders = {split: path / split for split in TASKS if (path / split).is_dir()}
    for file in _task_files(path) if folders else ():
        if not any(map((path / file.relative_to(path).parts[0]).samefile, folders.values())):
            raise OutriderError(f"{file} is in no split: move it into train, dev or test, or out of {path}")
    return {split: _read(folder) for split, folder in (folders or {"test": path}).items()}


def write_sample(folder: Path | str, seed: int = 0) -> tuple[Path, Path]:
    """Write the generated world in the benchmark's form. Return the corpus file and the tasks' folder."""
    corpus, tasks = Path(folder, "corpus.jsonl"), Path(folder, "tasks")
    catalogues = {language: Catalogue(language, False, seed) for language in WORDING}
    for split in TASKS:
        (tasks / split).mkdir(parents=True, exist_ok=True)
        for brief in generate(catalogues, split, seed):
            text = json.dumps(_as_file(brief), ensure_ascii=False, indent=1)
            (tasks / split / f"{brief.id}.json").write_text(text, encoding="utf-8")
    write_corpus(corpus, catalogues)
    return corpus, tasks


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


def _as_file(brief: Brief) -> dict[str, Any]:
    names = dict.fromkeys(name for triple in brief.triples for name in (triple.head, triple.tail))
    ids = {name: f"n{number}" for number, name in enumerate(names)}
    return {
        "task_id": brief.id,
        **brief.model_dump(include={"language", "initial_query", "final_query", "sub_queries"}),
        "user_persona": brief.persona,
        "nodes": [{"node_id": id, "node_name": name} for name, id in ids.items()],
        "triples": [{"head_id": ids[h], "relation": r, "tail_id": ids[t]} for h, r, t in brief.triples],
    }
