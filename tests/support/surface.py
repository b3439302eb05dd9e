"""What the user docs show, and so what programs may depend on, as text. Run this to record an addition.

A heading is a name, a command or a route. Each indented line under it is one fact, so that an addition
leaves every other line as it was.
"""

import argparse
import dataclasses
import inspect
import re
import sys
from collections import defaultdict
from enum import Enum
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin

import typer.main
from pydantic import BaseModel
from pydantic_core import to_json
from support.leases import write_leases
from support.playing import Echo

import outrider
from outrider.cli.main import app
from outrider.core.options import resolve_options
from outrider.corpus import build_index
from outrider.inference.endpoint import TokenBudget
from outrider.rollouts.application import open_answerer
from outrider.rollouts.loading import OpenEnvironment
from outrider.service.app import Service, ServiceSettings
from outrider.training.config import TrainConfig

ROOT = Path(__file__).parents[2]
SNAPSHOT = ROOT / "tests/compatibility/surface.txt"
_WORD = r"\w+"
REFRESH = "PYTHONPATH=tests .venv/bin/python -m support.surface"
PUBLIC = {
    "outrider": " ".join(outrider.__all__),
    "outrider.corpus": "build_index Index Document Passage Hit IndexReport UnknownIdError",
    "outrider.envs.ads": "diagnosis_metrics",
    "outrider.envs.dataset": "DatasetEnvironment",
    "outrider.envs.mcp_tools": "McpTools",
    "outrider.envs.proactive": "write_sample",
    "outrider.envs.sandboxed": "SandboxedEnvironment",
    "outrider.envs.search": "parse_answer write_sample",
    "outrider.sandbox": "Sandbox SandboxLimits SandboxError Result require_sandbox",
    "outrider.service": "Client AsyncClient ServiceError to_rows Row",
    "outrider.service.trl": "TrlRollouts",
    "outrider.service.verl": "AgentLoop dataset_rows",
    "outrider.viewer": "Annotation Panel Tab",
}
# These classes' other members are for outrider's own use.
ONLY_MEMBERS = {
    "Endpoint": "",
    "ScriptedPolicy": "",
    "Index": "close documents find_documents label copies passages read "
    "keyword_search semantic_search hybrid_search",
}


def describe():
    """Return a set of (heading, fact). Each heading also stands alone, with an empty fact."""
    parts = _api(), _environments(), _commands(), _settings(TrainConfig), _routes()
    shown = _words_in_the_docs()
    facts = {(heading, fact) for part in parts for heading, fact in part if _is_shown(heading, fact, shown)}
    return facts | {(heading, "") for heading, _ in facts}


def _words_in_the_docs():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return set(re.findall(_WORD, " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))))


def _is_shown(heading, fact, shown):
    """The docs name no class of a result or of a request's body, only some of their fields."""
    return not heading.startswith(("result ", "service body ")) or re.findall(_WORD, fact)[0] in shown


def recorded():
    facts, heading = set(), ""
    for line in SNAPSHOT.read_text(encoding="utf-8").splitlines() if SNAPSHOT.exists() else ():
        if line.startswith(" "):
            facts.add((heading, line.strip()))
        elif not line.startswith("#"):
            facts.add((heading := line, ""))
    return facts


def listed(facts):
    return "\n".join(f"{heading}  {fact}" for heading, fact in sorted(facts))


def _api():
    named = {f"{home}.{name}": getattr(import_module(home), name) for home, name in _public_names()}
    seen = {value for value in named.values() if isinstance(value, type)}
    for name, value in named.items():
        if isinstance(value, type):
            yield from _class(f"python {name}", value, seen)
        elif inspect.isfunction(value):
            yield from _function(f"python {name}", value, seen)
        else:
            yield f"python {name}", ""


def _public_names():
    return [(home, name) for home, names in PUBLIC.items() for name in names.split()]


def _function(name, function, seen):
    """The required parameters are in the heading, so a new one counts as a change."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty) for each in parameters if each.default is each.empty]
    heading = f"{name}{inspect.Signature(bare)}" + " async" * inspect.iscoroutinefunction(function)
    yield heading, ""
    for place, each in enumerate(parameters, start=1):
        if each.default is not each.empty:
            position = "" if each.kind is each.KEYWORD_ONLY else f" (argument {place})"
            yield heading, f"{each.name} = {_shown(each.default)}{position}"
    yield from _results(signature.return_annotation, seen)


def _class(heading, cls, seen):
    yield heading, ""
    if issubclass(cls, BaseException):
        yield heading, f"is a kind of {cls.__base__.__name__}"
        return
    if _is_record(cls):
        yield from _fields(heading, cls, seen)
    elif inspect.isfunction(cls.__init__) and cls.__init__.__module__.startswith("outrider"):
        yield from _function(heading, cls.__init__, seen)
    own = {name: value for name, value in vars(cls).items() if not name.startswith(("_", "model_"))}
    for name in ONLY_MEMBERS.get(cls.__name__, " ".join(own)).split():
        if inspect.isroutine(own[name]) and callable(member := getattr(cls, name)):
            yield from _function(f"{heading}.{name}", member, seen)
        else:
            yield heading, f".{name}"
            yield from _results(type(own[name]), seen)
    for name, annotation in inspect.get_annotations(cls).items() if not _is_record(cls) else ():
        if not name.startswith("_") and cls.__name__ not in ONLY_MEMBERS:
            yield heading, f".{name}"
            yield from _results(annotation, seen)


def _results(annotation, seen):
    """Describe the records that a caller is handed, which are also what `--json` prints."""
    for inner in get_args(annotation):
        yield from _results(inner, seen)
    is_ours = isinstance(annotation, type) and annotation.__module__.startswith("outrider")
    if is_ours and annotation not in seen:
        seen.add(annotation)
        if issubclass(annotation, Enum):
            yield from ((f"result {annotation.__name__}", member.value) for member in annotation)
        elif _is_record(annotation):
            yield from _fields(f"result {annotation.__name__}", annotation, seen)


def _is_record(cls):
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


def _fields(heading, cls, seen):
    if issubclass(cls, BaseModel):
        types = {name: field.annotation for name, field in cls.model_fields.items() if not field.exclude}
    else:
        types = {field.name: field.type for field in dataclasses.fields(cls)}
    for name, annotation in types.items():
        yield heading, f".{name}"
        yield from _results(annotation, seen)


def _environments():
    for entry in entry_points(group="outrider.environments"):
        if entry.module.startswith("outrider."):
            heading = f"environment {entry.name} ({entry.value})"
            yield heading, ""
            for name, default in resolve_options(entry.load(), {}).items():
                yield heading, f"-o {name} = {_shown(default)}"


def _commands():
    yield from (("command", flag) for each in typer.main.get_command(app).params for flag in each.opts)
    for name, command in typer.main.get_command(app).commands.items():
        required = [each for each in command.params if each.required or each.param_type_name == "argument"]
        heading = " ".join([f"command {name}", *map(_usage, required)])
        yield heading, ""
        declared = inspect.signature(command.callback).parameters
        for each in command.params:
            annotation, default = declared[each.name].annotation, declared[each.name].default
            kinds = [get_origin(kind) or kind for kind in _unwrapped(annotation)]
            form = " of ".join(kind.__name__ for kind in (list, bool, int, float, str, Path) if kind in kinds)
            for flag in (*each.opts, *each.secondary_opts) if each not in required else ():
                yield heading, f"{flag} = {_shown(default)} ({form or 'a choice'})"
            yield from ((heading, f"{each.opts[0]} may be {choice}") for choice in _choices(annotation))


def _usage(parameter):
    word = parameter.name.upper() if parameter.param_type_name == "argument" else parameter.opts[0]
    word += "..." * (parameter.nargs != 1)
    return word if parameter.required else f"[{word}]"


def _settings(table, prefix=""):
    for name, field in table.model_fields.items():
        kinds = [*_unwrapped(field.annotation)]
        if inner := [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]:
            yield from _settings(inner[0], f"{prefix}{name}.")
            continue
        default = "(required)" if field.is_required() else f"= {_shown(field.default)}"
        yield "settings", f"{prefix}{name} {default}"
        yield from (("settings", f"{prefix}{name} may be {choice}") for choice in _choices(field.annotation))


def _choices(annotation):
    literals = (kind for kind in _unwrapped(annotation) if get_origin(kind) is Literal)
    return [value for kind in literals for value in get_args(kind)]


def _unwrapped(annotation):
    yield annotation
    for inner in get_args(annotation):
        yield from _unwrapped(inner)


def _routes():
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        build_index([write_leases(folder / "leases")], folder / "index", semantic=False)
        with (
            OpenEnvironment(Echo) as echo,
            open_answerer(folder / "index") as answerer,
        ):
            service = Service(
                {"ENV": echo}, "model", folder, ServiceSettings(), TokenBudget(0), agent=("RUN", answerer)
            )
            schema = service.app().openapi()
    yield from _operations("service", schema)
    for name, model in schema["components"]["schemas"].items():
        for field in model.get("properties", ()) if "ValidationError" not in name else ():
            yield f"service body {name}", field + " (required)" * (field in model.get("required", ()))


def _operations(server, schema):
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            queries = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
            needed = "&".join(each["name"] for each in queries if each["required"])
            heading = f"{server} {method.upper()} {path}" + f"?{needed}" * bool(needed)
            yield heading, f"answers {min(operation['responses'])}"
            yield from ((heading, f"?{each['name']}") for each in queries if not each["required"])


def _shown(value):
    return value.__name__ if inspect.isfunction(value) else to_json(value, fallback=repr).decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--breaking", action="store_true", help="record removals and changes too")
    is_breaking, facts = parser.parse_args().breaking, describe()
    if (lost := recorded() - facts) and not is_breaking:
        sys.exit(f"{listed(lost)}\nThese are gone or changed. Put them back, or add --breaking.")
    sections = defaultdict(list)
    for heading, fact in sorted(facts):
        sections[heading].append(f"    {fact}" if fact else heading)
    lines = [f"# Written by `{REFRESH}`.", *(line for section in sections.values() for line in section)]
    SNAPSHOT.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
