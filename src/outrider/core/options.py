"""An environment's options: its annotated class attributes that have a default."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import PurePath
from typing import Any, ClassVar, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from outrider.core.errors import OutriderError, explain, suggest

_AS_JSON = 'as JSON, as in ["a", "b"]'
_WANTS_A_LIST = "list_type", "tuple_type", "set_type", "frozen_set_type", "sequence_str"


@cache
def option_types(cls: type) -> dict[str, TypeAdapter[Any]]:
    """Map each option of a class to its validator."""
    config = ConfigDict(arbitrary_types_allowed=True)
    hints = {name: hint for base in cls.__mro__[::-1] for name, hint in _own_hints(base, cls).items()}
    return {
        # Wrapped in a tuple, since Pydantic refuses a config for a bare model or dataclass.
        name: TypeAdapter(tuple[hint], config=config)  # type: ignore[valid-type]
        for name, hint in hints.items()
        if ClassVar not in (hint, get_origin(hint))
    }


def _own_hints(base: type, cls: type) -> dict[str, Any]:
    """Resolve only the annotations of options: those of episode state may name types that aren't imported."""
    annotations = {
        name: annotation
        for name, annotation in inspect.get_annotations(base).items()
        if not name.startswith("_")
        and hasattr(cls, name)
        and not inspect.isdatadescriptor(getattr(cls, name))
    }
    holder = type("Options", (), {"__annotations__": annotations, "__module__": base.__module__})
    try:
        return get_type_hints(holder, include_extras=True)
    except NameError as error:
        raise OutriderError(f"an option of {cls.__name__} has an unknown type: {error}") from None


def resolve_options(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a private copy of every option's value. A string may be JSON, or a list with commas."""
    types = option_types(cls)
    values = {name: getattr(cls, name) for name in types}
    for name, value in given.items():
        if name not in types:
            raise OutriderError(f"{cls.__name__} has no option {name!r}: {suggest(name, types)}")
        try:
            values[name] = _convert(types[name], value)
        except ValueError as error:
            cause = re.sub(r"^0(\.\d+)?: ", "", explain(error))
            raise OutriderError(f"option {name}={value!r} of {cls.__name__}: {cause}") from None
    return deepcopy(values)


def is_on_hub(path: PurePath) -> bool:
    """An option that is a path may name a data set as `hf://datasets/OWNER/NAME`."""
    return path.parts[:1] == ("hf:",)


def split_commas(value: Any) -> Any:
    """Take a list as `-o` or `--set` gives it."""
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


def _convert(adapter: TypeAdapter[Any], value: Any) -> Any:
    try:
        return adapter.validate_python((value,))[0]
    except ValidationError as error:
        if not isinstance(value, str):
            raise
        with suppress(ValidationError):
            return adapter.validate_json(f"[{value}]")[0]
        if not any(each["type"] in _WANTS_A_LIST for each in error.errors()):
            raise
    if value.lstrip().startswith("["):
        return adapter.validate_json(f"[{value}]")[0]
    if value.lstrip().startswith(tuple("({'\"")):
        raise ValueError(f"write a list as a,b or {_AS_JSON}")
    items = split_commas(value)
    if len(items) > 1 and any(" " in item for item in items):
        raise ValueError(f"it may be one item or several: write a list {_AS_JSON}")
    return adapter.validate_python((items,))[0]
