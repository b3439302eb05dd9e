"""The tasks that `repair` makes up: a tiny package with one planted bug, and a report of its symptom."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from outrider import Task
from outrider.envs.code.functions import Function, functions, random_function
from outrider.envs.repair.instances import Instance
from outrider.envs.repair.mutations import mutations
from outrider.envs.repair.patches import write_diff

_PACKAGES = "sieve", "listkit", "tally", "rows", "batches", "picker"
_MODULES = "core", "filters", "views", "rules", "steps", "lists"
_LEAST_WRONG_CASES = 3
"""The report shows one, so returning that one's answer is no fix."""


def generated_tasks(split: str) -> Iterator[Task]:
    for number, function in enumerate(functions(split)):
        random = Random(f"{split}-{number}")
        if broken := _with_bug(function, random):
            prompt, instance = _instance(function, broken, _neighbours(function, random, split), random)
            yield instance.task(f"{split}-{number}", prompt)


def _with_bug(function: Function, random: Random) -> Function | None:
    source, right = function.source(), function.results()
    candidates = mutations(source)
    for mutation in random.sample(candidates, len(candidates)):
        broken = replace(function, expression=mutation.apply(source).partition(" return ")[2].strip())
        if "list(set(" in broken.expression:  # Its results would differ from one process to the next.
            continue
        wrong = [a != b for a, b in zip(broken.results(), right, strict=True)]
        if wrong[0] and sum(wrong) >= _LEAST_WRONG_CASES:
            return broken
    return None


def _neighbours(function: Function, random: Random, split: str) -> list[Function]:
    found = {function.name: function}
    while len(found) < 3:
        other = random_function(random, split)
        if other.expression != function.expression:
            found.setdefault(other.name, other)
    return list(found.values())[1:]


def _instance(
    right: Function, broken: Function, others: list[Function], random: Random
) -> tuple[str, Instance]:
    package, (module, other_module) = random.choice(_PACKAGES), random.sample(_MODULES, 2)
    path, order = f"{package}/{module}.py", random.choice([1, -1])
    buggy, fixed = (
        "\n\n".join(function.source(documented=True) for function in [version, others[0]][::order])
        for version in (broken, right)
    )
    names = f"{right.name}, {others[0].name}"
    test_file = f"tests/test_{package}.py"
    tests = [f"from {package} import {names}, {others[1].name}\n", *map(_test, [right, *others])]
    imports = f"from .{module} import {names}\nfrom .{other_module} import {others[1].name}\n"
    files = {
        f"{package}/__init__.py": imports,
        path: buggy,
        f"{package}/{other_module}.py": others[1].source(documented=True),
        test_file: "\n\n".join(tests),
    }
    prompt = (
        f"{package}.{right.calls()[0]} gives {broken.results()[0]!r}, but should give {right.results()[0]!r}."
    )
    return prompt, Instance(
        files=files,
        patch=write_diff(path, buggy, fixed),
        failing=[f"{test_file}::test_{right.name}"],
        passing=[f"{test_file}::test_{other.name}" for other in others],
    )


def _test(function: Function) -> str:
    cases = zip(function.calls(), function.results(), strict=True)
    return f"def test_{function.name}():\n" + "".join(
        f"    assert {call} == {value!r}\n" for call, value in cases
    )
