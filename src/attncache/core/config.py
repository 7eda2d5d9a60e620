"""The base class of all settings, with validation and comparison."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from attncache.core.errors import AttncacheError

Precision = Literal["auto", "fp32", "fp16", "bf16"]
Compile = Literal["auto"] | bool


class Config(BaseModel):
    """Frozen settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def validate_config[M: BaseModel](kind: type[M], values: Mapping[str, Any], *section: str) -> M:
    """Build the model `kind` from `values`. `section` is their key path in the recipe."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            key = ".".join([*section, *map(str, detail["loc"])])
            if detail["type"] == "extra_forbidden":
                messages.append(f"{key} is not a setting (docs/recipes.md lists them)")
            elif detail["type"] == "missing":
                messages.append(f"{key} must be set")
            else:
                messages.append(f"{key} = {detail['input']!r}: {detail['msg']}")
        raise AttncacheError("Invalid recipe: " + "; ".join(messages) + ".") from None


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten the nested mapping `values` to dotted keys that start with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_dict(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def format_config_diff(recorded: Mapping[str, Any], requested: Mapping[str, Any]) -> str:
    """Format one indented line for each key that differs; empty if the mappings are equal."""
    old, new = flatten_dict(recorded), flatten_dict(requested)

    def format_value(table: Mapping[str, Any], key: str) -> str:
        return repr(table[key]) if key in table else "unset"

    return "\n".join(
        f"  {key}: recorded {format_value(old, key)}, now {format_value(new, key)}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    )
