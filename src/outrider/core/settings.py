"""Tables of settings: their base class, laying one over another, and naming a mistake in one."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, JsonValue, ValidationError

from outrider.core.errors import suggest


class Settings(BaseModel):
    """Settings that refuse an unknown key and a number that is not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _as_typed(value: Any) -> Any:
    """Read a value as a flag gives it. To a template, the text `false` would be true."""
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    try:
        return json.loads(word if word in ("true", "false") else value)
    except (ValueError, RecursionError):
        return value


TemplateOptions = dict[str, Annotated[JsonValue, BeforeValidator(_as_typed)]]
"""Variables of a chat template, such as `enable_thinking`."""


def merge(target: dict[str, Any], source: Mapping[str, Any]) -> None:
    """Lay `source` over `target`. A dotted key, such as `rl.kl`, reaches into a table."""
    for dotted, value in source.items():
        key, _, rest = dotted.partition(".")
        value = {rest: value} if rest else value
        if isinstance(value, Mapping):
            if not isinstance(target.get(key), dict):
                target[key] = {}
            merge(target[key], value)
        else:
            target[key] = value


def _keys(settings: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in settings.model_fields.items():
        is_table = isinstance(field.default, BaseModel)
        keys += [prefix + name, *(_keys(type(field.default), f"{name}.") if is_table else ())]
    return keys


def explain_setting(settings: type[BaseModel], error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return f"the setting {key} = {problem['input']!r} is wrong: {problem['msg']}"
    known = _keys(settings)
    if misplaced := [other for other in known if other.endswith(f".{problem['loc'][-1]}")]:
        return f"there is no setting {key!r}: did you mean {' or '.join(map(repr, misplaced))}?"
    return f"there is no setting {key!r}: {suggest(key, known)}"


def flattened(table: Mapping[str, Any], prefix: str = "", separator: str = ".") -> dict[str, Any]:
    """Join nested keys, by default as `--set` spells them."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, name + separator, separator) if isinstance(value, dict) else {name: value}
    return flat
