"""The tasks that `code` makes up: mostly functions, and some programs that read and print."""

from collections.abc import Iterator

from outrider import Task
from outrider.envs.code.functions import Function, functions
from outrider.envs.code.problems import SOLUTION, Problem


def generated_tasks(split: str) -> Iterator[Task]:
    for number, function in enumerate(functions(split)):
        is_program = number % 4 == 3
        prompt, problem = _program(function) if is_program else _function(function)
        yield problem.task(f"{split}-{number}", prompt, topic="program" if is_program else "function")


def _function(function: Function) -> tuple[str, Problem]:
    calls, results = function.calls(), function.results()
    prompt = (
        f"Write {function.name}({function.parameter}), which returns {function.description}.\n"
        f"Example: {calls[0]} is {results[0]!r}"
    )
    return prompt, Problem(
        tests="".join(f"assert {call} == {result!r}\n" for call, result in zip(calls, results, strict=True)),
        functions=[function.name],
        solution=function.source(),
        example=calls[0],
    )


def _program(function: Function) -> tuple[str, Problem]:
    inputs = [" ".join(map(str, argument)) for argument in function.arguments]
    outputs = [str(result) for result in function.results()]
    reading = "list(map(int, input().split()))" if function.parameter == "numbers" else "input().split()"
    prompt = (
        f"Write a program that reads a line of {function.parameter} and prints {function.description}.\n"
        f"Example: for {inputs[0]} it prints {outputs[0]}"
    )
    return prompt, Problem(
        inputs=[f"{line}\n" for line in inputs],
        outputs=outputs,
        solution=f"{function.parameter} = {reading}\nprint({function.expression})\n",
        example=f"echo {inputs[0]} | python {SOLUTION}",
    )
