"""Resolve a recipe from a built-in name or a TOML file, its parents, and overrides."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from attncache.core.activation import resolve_activation
from attncache.core.config import Config, flatten_dict, validate_config
from attncache.core.errors import AttncacheError
from attncache.core.io.files import read_text
from attncache.core.io.local_paths import LOCAL_PREFIX, restore_paths
from attncache.core.io.weight_files import HUB_PREFIX, TIMM_PREFIX
from attncache.core.settings import RANDOM_WEIGHTS, Recipe, get_teacher_kind


def _find_builtin_recipes(task: str = "") -> dict[str, Path]:
    directory = Path(__file__).resolve().parents[1] / "recipes" / task
    return {path.stem: path for path in directory.glob("*.toml")}


DEFAULT_RECIPE = "b16-35"
BUILTIN_RECIPES = _find_builtin_recipes()

RecipeLike = str | Path | Recipe | None
Overrides = Mapping[str, Any] | Iterable[str]
RecipeTable = dict[str, Any]


def load_recipe(
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    *,
    random_weights: bool = False,
    base: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Recipe:
    """Resolve a recipe.

    Args:
        recipe: A built-in name, a TOML file or a resolved recipe. None means `base`.
        overrides: `{"train.lr": 1e-4}`, or `["train.lr=1e-4"]` as typed after `--set`.
        random_weights: Use seeded random weights for every model.
        base: The parent of a file without `extends`; by default `b16-35`.
        options: Further overrides from command options; None values are ignored.
    """
    defaults = dict(base or _read_recipe(BUILTIN_RECIPES[DEFAULT_RECIPE], {}, BUILTIN_RECIPES))
    train = defaults["train"]
    if "max_warmup_steps" not in train and train.get("warmup_steps") == 1000:
        defaults["train"] = train | {"warmup_steps": None}  # 0.1.0 recorded its default
    resolved = _resolve_recipe(Recipe, BUILTIN_RECIPES, defaults, recipe, overrides, options)
    teachers = resolved["teachers"]
    for name, section in teachers.items():
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9_]+)*", name):
            raise AttncacheError(f"Invalid teacher {name!r}: expected a-z and 0-9, as in sd-mean.")
        teachers[name] = _merge_tables(teachers.get(get_teacher_kind(name), {}), section)
        if teachers[name].get("ensemble") is False:  # there was none to remove
            del teachers[name]["ensemble"]
    if random_weights:
        resolved = _set_random_weights(resolved)
    fixed = recipe.to_dict() if isinstance(recipe, Config) else {}
    return validate_config(Recipe, _set_activations(resolved, fixed, base or {}))


def load_task_recipe[C: Config](
    kind: type[C],
    default: str,
    recipe: str | Path | C | None = None,
    overrides: Overrides = (),
    *,
    random_weights: bool = False,
    options: Mapping[str, Any] | None = None,
) -> C:
    """Resolve another task's recipe, as `load_recipe` does.

    Args:
        default: Such as `focus-full`. The task's built-in recipes are those in `recipes/focus/`.
    """
    builtin = _find_builtin_recipes(default.partition("-")[0])
    defaults = _read_recipe(builtin[default], {}, builtin)
    values = _resolve_recipe(kind, builtin, defaults, recipe, overrides, options)
    values = _set_random_weights(values) if random_weights else values
    fixed = recipe.to_dict() if isinstance(recipe, Config) else {}
    return validate_config(kind, _set_activations(values, fixed, {}))


def _resolve_recipe[C: Config](
    kind: type[C],
    builtin: Mapping[str, Path],
    values: RecipeTable,
    recipe: str | Path | C | None,
    overrides: Overrides,
    options: Mapping[str, Any] | None,
) -> RecipeTable:
    if isinstance(recipe, Config):
        values = recipe.to_dict()
    elif recipe is not None:
        values = _read_recipe(_find_recipe_file(str(recipe), Path.cwd(), builtin), values, builtin)

    option_pairs = [(key, value) for key, value in (options or {}).items() if value is not None]
    for key, value in _check_conflicts([*parse_overrides(overrides), *option_pairs]):
        nested = reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        values = _merge_tables(values, _resolve_weight_paths(nested, Path.cwd()))
    return validate_config(kind, restore_paths(values)).to_dict()


def _set_random_weights(values: RecipeTable) -> RecipeTable:
    result = {k: _set_random_weights(v) if isinstance(v, dict) else v for k, v in values.items()}
    return result | {"weights": RANDOM_WEIGHTS} if "weights" in values else result


def _set_activations(values: RecipeTable, fixed: Any, cached: Any, *keys: str) -> RecipeTable:
    """Set each ViT's activation, unless the resolved recipe `fixed` or `cached` determines it."""
    if not all(isinstance(values.get(key), str) for key in ("model", "weights")):
        return {
            key: _set_activations(value, fixed.get(key) or {}, cached.get(key) or {}, *keys, key)
            if isinstance(value, dict)
            else value
            for key, value in values.items()
        }
    if all(values.get(key) == fixed.get(key) for key in ("model", "weights", "options")):
        return values
    same_model = cached.get("model") == values["model"]
    return resolve_activation(values, ".".join(keys), cached if same_model else None)


def parse_overrides(overrides: Overrides) -> list[tuple[str, Any]]:
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    return _check_conflicts(list(pairs))


def _check_conflicts(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return `pairs`, or raise if two of them assign different values to one setting."""
    seen: RecipeTable = {}
    for override_key, override_value in pairs:
        values = flatten_dict({override_key: override_value})
        for key, value in values.items():
            for old_key, old_value in seen.items():
                if old_key.startswith(f"{key}.") or (key == old_key and value != old_value):
                    raise AttncacheError(
                        f"{key} is set twice: {old_key}={old_value}, {key}={value}. Remove one."
                    )
        if len(values) == 1:  # a whole table may be a base, which later values refine
            seen |= values
    return pairs


def _find_recipe_file(name: str, directory: Path, builtin: Mapping[str, Path]) -> Path:
    path = builtin.get(name.lower(), directory / Path(name).expanduser())
    if not path.is_file():
        names = ", ".join(sorted(builtin))
        raise AttncacheError(f"There is no recipe {name!r}. Pass a TOML file or one of: {names}.")
    return path.resolve()


def _read_recipe(
    path: Path, base: RecipeTable, builtin: Mapping[str, Path], children: tuple[Path, ...] = ()
) -> RecipeTable:
    if path in children:
        raise AttncacheError(f"The recipe {path} extends itself. Remove that `extends`.")
    try:
        values = _resolve_weight_paths(tomllib.loads(read_text(path)), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise AttncacheError(f"The recipe {path} is not valid TOML: {error}.") from None
    if "extends" in values:
        parent = _find_recipe_file(str(values.pop("extends")), path.parent, builtin)
        base = _read_recipe(parent, base, builtin, (*children, path))
    elif path == BUILTIN_RECIPES[DEFAULT_RECIPE].resolve():
        return values
    return _merge_tables(base, values)


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise AttncacheError(f"Invalid --set {override!r}: expected section.key=value.")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key, text  # shells strip the quotes that TOML requires around strings


def _merge_tables(base: RecipeTable, update: RecipeTable) -> RecipeTable:
    """Merge `update` into `base` recursively. The value `false` removes a table."""
    merged = dict(base)
    for key, value in update.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            merged[key] = _merge_tables(base[key], value)
        elif isinstance(base.get(key), dict) and value is False:
            del merged[key]
        else:
            merged[key] = value
    return merged


def _resolve_weight_paths(values: RecipeTable, directory: Path) -> RecipeTable:
    """Resolve local `weights` paths against `directory`, for use from any working directory."""
    resolved = {}
    for key, value in values.items():
        if isinstance(value, dict):
            value = _resolve_weight_paths(value, directory)
        elif key == "weights" and isinstance(value, str | Path):
            value = str(value)
            has_prefix = value.startswith((HUB_PREFIX, TIMM_PREFIX, LOCAL_PREFIX))
            if value != RANDOM_WEIGHTS and not has_prefix:
                value = str(directory / Path(value).expanduser())
        resolved[key] = value
    return resolved
