"""Tools: typed functions that the agent may call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeVar, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from outrider.core.errors import OutriderError, ToolError, explain

Method = TypeVar("Method", bound=Callable[..., Any])
TOOL_MARK = "__outrider_tool__"


def tool(method: Method) -> Method:
    """Offer an environment's method to the agent. Its signature and docstring are what the model sees."""
    setattr(method, TOOL_MARK, True)
    return method


@dataclass(frozen=True)
class Tool:
    """A function with the JSON Schema of its arguments. With no `validator` they pass unchecked."""

    name: str
    description: str
    parameters: dict[str, Any]
    function: Callable[..., Any]
    validator: type[BaseModel] | None = None

    @classmethod
    def from_function(cls, function: Callable[..., Any]) -> Self:
        """Describe a function or a bound method by its signature and docstring."""
        plain = getattr(function, "__func__", function)
        description, parameters, validator = _describe(plain, is_method=plain is not function)
        return cls(function.__name__, description, parameters, function, validator)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments in their declared types, or raise `ToolError`."""
        if self.validator is None:
            return arguments
        try:
            checked = self.validator.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(f"bad arguments for {self.name}: {explain(error)}") from None
        fields = self.validator.__pydantic_fields__
        return {str(fields[key].alias): value for key, value in vars(checked).items()}

    def schema(self) -> dict[str, Any]:
        """Return the form that chat APIs and chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class _UntitledSchema(GenerateJsonSchema):
    """Titles repeat the names, and every prompt would pay for them."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


@lru_cache(maxsize=1024)
def _describe(function: Callable[..., Any], is_method: bool) -> tuple[str, dict[str, Any], type[BaseModel]]:
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    hints = get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(function).parameters.items())[is_method:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise OutriderError(f"tool {function.__name__} takes {parameter}: give each argument a name")
        default = ... if parameter.default is parameter.empty else parameter.default
        note: dict[str, Any] = {"description": notes[name]} if name in notes else {}
        # The alias lets an argument be called `schema` or `json`, which Pydantic reserves.
        fields[f"argument_{name}"] = (hints.get(name, Any), Field(default, alias=name, **note))
    validator = create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)
    parameters = validator.model_json_schema(schema_generator=_UntitledSchema)
    del parameters["title"]
    return (docstring.description or "").strip(), parameters, validator
