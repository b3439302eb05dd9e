"""The pages of the reference that come from the code. Run this to write them again."""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from itertools import pairwise
from typing import Literal, get_args, get_origin

import typer.main
from pydantic import BaseModel
from pydantic_core import to_json
from support.manual import ROOT
from support.surface import ONLY_MEMBERS, PUBLIC

from outrider import Environment
from outrider.cli.main import app
from outrider.core.options import option_types
from outrider.core.settings import Settings, flattened
from outrider.search.config import ASSISTED, ASSISTED_STEPS, LearnConfig
from outrider.training.config import TrainConfig

REFRESH = "PYTHONPATH=tests .venv/bin/python -m support.reference"
GUIDES = {
    "code": "code-and-repair",
    "repair": "code-and-repair",
    "math": "math-and-stem",
    "stem": "math-and-stem",
    "sokoban": "games",
    "sudoku": "games",
    "minesweeper": "games",
    "tau2-retail": "support",
    "gym": "nemo-gym",
    "causal-query": "causal",
}


def commands():
    yield """# Commands

`outrider COMMAND --help` prints the same flags, and `outrider --version` prints the version.

With `--json`, a command prints one JSON value on standard output, and nothing else there. Progress goes to
standard error. A mistake gets one line there and a non-zero exit status. The status is 3 for a result that
lacks [failed episodes](../guides/evaluation.md#failed-episodes).

A model is a name on the Hugging Face hub, a folder with safetensors weights, a PEFT adapter or a trained run.
The default is SmolLM2-135M-Instruct. A model's own code is never run."""
    found = typer.main.get_command(app).commands
    yield table(["Command", "What it does"], ([f"[`{n}`](#{n})", summary(c.help)] for n, c in found.items()))
    for name, command in found.items():
        yield f"## `{name}`\n\n{inspect.cleandoc(command.help)}"
        yield table(["Argument or flag", "Default", "Meaning"], map(flag, command.params))


def flag(parameter):
    names = [*parameter.opts, *parameter.secondary_opts]
    if parameter.param_type_name == "argument":
        names = [parameter.metavar or parameter.name.upper()]
    elif value := parameter.metavar:
        names[-1] += f" {value}"
    default = (
        {None: "", False: "", True: "On"}[parameter.default]
        if isinstance(parameter.default, bool | None)
        else f"`{parameter.default}`"
    )
    return [
        ", ".join(f"`{name}`" for name in names),
        "Required" if parameter.required else default,
        parameter.help or "",
    ]


def settings():
    yield """# Training settings

`train` and `learn` take these from a TOML file, with `--config FILE`, or one at a time, as in
`--set rl.kl=0.01`. In Python, `config=` takes a file or a mapping. [Train with GRPO](../guides/training.md)
explains the method."""
    yield setting_table(TrainConfig)
    for name, field in TrainConfig.model_fields.items():
        if isinstance(field.default, Settings):
            yield f"## `{name}`\n\n{summary(field.default.__doc__)}"
            yield setting_table(type(field.default), f"{name}.")
    yield "## `learn`\n\n`learn` has these other defaults when it trains an agent on top of its pipeline:"
    other = flattened(ASSISTED) | {"budget.steps": ASSISTED_STEPS}
    yield table(["Setting", "Default"], ([f"`{name}`", shown(value)] for name, value in other.items()))

    yield "It also takes `tuning`: the most tokens on which to tune each encoder. 0 leaves it as it is."
    yield setting_table(type(LearnConfig().tuning), "tuning.")
    fixed = flattened(TrainConfig().identity()).keys() | {"model", "full", "template"}
    free = (n for n in flattened(TrainConfig().model_dump()) if n not in fixed and not n.startswith("yarn."))
    yield "## What may change on resuming"
    yield textwrap.fill(f"A run may resume with other values of {', '.join(f'`{n}`' for n in free)}.", 120)


def setting_table(cls, prefix=""):
    meanings, rows = attribute_docs(cls), []
    for name, field in cls.model_fields.items():
        if not isinstance(field.default, Settings):
            rows.append(
                [f"`{prefix}{name}`", shown(field.default), choices(field.annotation), meanings[name]]
            )
    return table(["Setting", "Default", "Choices", "Meaning"], rows)


def environments():
    yield """# Built-in environments

Set an option with `-o KEY=VALUE`, or with `options=` in Python. Write a list with commas or as JSON.
Where a meaning is missing here, the environment's guide gives it."""
    for point in sorted(entry_points(group="outrider.environments"), key=lambda point: point.name):
        cls = point.load()
        meanings, guide = attribute_docs(cls), GUIDES.get(point.name, point.name)
        yield f"## `{point.name}`\n\n{summary(cls.__doc__)}"
        yield f"The class is `{point.module}.{point.attr}`, and it has [a guide](../guides/{guide}.md)."
        rows = []
        for name, adapter in option_types(cls).items():
            [hint] = get_args(adapter._type)
            rows.append([f"`{name}`", shown(getattr(cls, name)), choices(hint), meanings[name]])
        yield table(["Option", "Default", "Choices", "Meaning"], rows)


def python():
    yield """# The Python API

These names and [the environments' classes](environments.md) are public, and programs that use them will keep
working. Anything else may change.

The functions return the objects that `--json` prints, and raise `OutriderError` for a mistake. They log to
the `outrider` logger, and the long ones take a callback, `progress(label, done, total)`.

## `Environment`

Subclass it with `tasks`, `score` and methods marked `@tool`, as [the guide](../guides/environments.md) shows.
Everything else is optional. During an episode, `self.task` is the task. `self.rollout` has its `sample`
number, its group's `seed`, and the training `step`, which is `None` in an evaluation. `self.time_limits` has
the seconds that are allowed for one `call` and for the `episode`."""
    # The comments between the class's methods are the headings.
    parts = re.split(r"^    # (.+)\.\n\n", inspect.getsource(Environment), flags=re.MULTILINE)
    for heading, source in zip(["Tasks and the score", *parts[1::2]], parts[::2], strict=True):
        yield f"### {heading}"
        yield members(Environment, re.findall(r"^    def (\w+)", source, re.MULTILINE))
    rows = (
        [f"`{n}`", f"`{getattr(Environment, n)!r}`", d] for n, d in attribute_docs(Environment).items() if d
    )
    yield "### Attributes"
    yield table(["Attribute", "Default", "Meaning"], rows)
    for module, names in PUBLIC.items():
        yield f"## `{module}`"
        found = {
            name: getattr(import_module(module), name) for name in names.split() if name != "Environment"
        }
        yield table(["Name", "Meaning"], ([f"`{n}`", describe(n, value)] for n, value in found.items()))
        for name, value in found.items():
            own = ONLY_MEMBERS.get(name, " ".join(vars(value))).split() if isinstance(value, type) else ()
            methods = [n for n in own if n[0] != "_" and inspect.isroutine(vars(value)[n])]
            # `Client` has the methods of `AsyncClient`.
            if methods and name != "Client" and not issubclass(value, BaseModel):
                yield f"### `{name}`"
                yield members(value, [name for name in methods if not hasattr(Environment, name)])


def describe(name, value):
    if not inspect.isfunction(value) and not isinstance(value, type):
        return f"The type `{value}`.".replace("collections.abc.", "").replace("outrider.core.messages.", "")
    # A dataclass with no docstring is given its signature as one.
    meaning = summary(value.__doc__) if value.__doc__ and not value.__doc__.startswith(f"{name}(") else ""
    if inspect.isfunction(value):
        return f"{meaning} `{name}{signature(value)}`"
    is_dataclass = dataclasses.is_dataclass(value)
    if fields := value.__dataclass_fields__ if is_dataclass else getattr(value, "model_fields", ()):
        fields = [*fields, *(each for each, member in vars(value).items() if isinstance(member, property))]
        return f"{meaning} It has {', '.join(f'`{each}`' for each in fields if each[0] != '_')}."
    is_ours = inspect.isfunction(value.__init__) and value.__init__.__module__.startswith("outrider")
    arguments = signature(value.__init__) if is_ours else "()"
    return meaning if arguments == "()" else f"{meaning} `{name}{arguments}`"


def members(cls, names):
    found = {name: getattr(cls, name) for name in names}
    rows = ([f"`{name}{signature(f)}`", " ".join((f.__doc__ or "").split())] for name, f in found.items())
    return table(["Method", "Meaning"], rows)


def signature(function):
    """Leave out the annotations, and a default that has no short spelling."""
    words = []
    for each in inspect.signature(function).parameters.values():
        words += ["*"] * (each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words))
        word = str(each.replace(annotation=each.empty))
        word = word.replace("mappingproxy({})", "{}")
        words += [word if len(word) < 60 and "<" not in word else f"{each.name}=..."] * (word != "self")
    return f"({', '.join(words)})"


def attribute_docs(cls):
    """Map each attribute to the string that follows it, in the class or in a base."""
    docs = {}
    for base in reversed(cls.__mro__):
        body = class_bodies(base.__module__)[base.__name__] if base.__module__.startswith("outrider") else []
        for statement, after in pairwise([*body, None]):
            if isinstance(statement, ast.AnnAssign | ast.Assign):
                name = ast.unparse(getattr(statement, "target", None) or statement.targets[0])
                doc = " ".join(after.value.value.split()) if isinstance(after, ast.Expr) else ""
                docs[name] = doc or docs.get(name, "")
    return docs


@cache
def class_bodies(module):
    statements = ast.parse(inspect.getsource(import_module(module))).body
    return {each.name: each.body for each in statements if isinstance(each, ast.ClassDef)}


def choices(hint):
    if get_origin(hint) is Literal:
        return ", ".join(f"`{value}`" for value in get_args(hint))
    return next(filter(None, map(choices, get_args(hint))), "")


def shown(value):
    return "" if value is None else f"`{to_json(value).decode()}`"


def summary(docstring):
    return " ".join(inspect.cleandoc(docstring).split("\n\n")[0].split())


def table(header, rows):
    """Leave out a column that is empty."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    first, *others = zip(*columns, strict=True)
    lines = (
        [cell.strip().replace("|", r"\|") for cell in row] for row in (first, ["---"] * len(first), *others)
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def pages():
    note = f"<!-- Generated from the code. To write it again: {REFRESH} -->"
    return {
        ROOT / f"docs/reference/{page.__name__}.md": "\n\n".join([*page(), note]) + "\n"
        for page in (commands, settings, environments, python)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
