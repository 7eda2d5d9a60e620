"""Resolve the arguments of `extract` against a cache. `cache plan` estimates the same request."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from attncache.cache.manifest import CacheHeader, list_field_directories
from attncache.cache.reader import Cache
from attncache.cache.storage.store import Store
from attncache.cache.writer import StorageOptions, open_cache_if_exists
from attncache.core.errors import AttncacheError
from attncache.core.recipe import Overrides, RecipeLike, load_recipe, parse_overrides
from attncache.core.settings import Recipe, get_teacher_kind
from attncache.data.collection import ImageCollection
from attncache.extract.teachers.registry import get_teacher_class


@dataclass(frozen=True)
class RecipeOptions:
    """The arguments that select a recipe and its teachers. Unset ones default to the cache's."""

    recipe: RecipeLike = None
    overrides: Overrides = ()
    teachers: Sequence[str] = ()
    grid: int | None = None
    draws: int | None = None
    batch_size: int | None = None
    random_weights: bool = False


@dataclass(frozen=True)
class ExtractRequest:
    """The teachers to run, their input images, and the storage format of their outputs."""

    images: ImageCollection
    limited: bool
    """Whether `images` is a prefix of the input, under `--limit`."""
    recipe: Recipe
    teachers: list[str]
    header: CacheHeader
    cache: Cache | None
    """The existing cache, if any."""


def resolve_request(
    images: ImageCollection,
    limited: bool,
    options: RecipeOptions,
    storage: StorageOptions,
    store: Store | None,
) -> ExtractRequest:
    """Fill unset `options` and `storage` values from `store`. Writes nothing; loads no weights."""
    cache = None if store is None else open_cache_if_exists(store)
    recorded = None if cache is None else get_installed_recipe(cache)
    overrides = options.overrides
    if not isinstance(overrides, Mapping):
        overrides = list(overrides)
    recipe = load_recipe(
        options.recipe,
        overrides,
        random_weights=options.random_weights,
        base=recorded,
        options={
            "view.grid": options.grid,
            "extract.draws": options.draws,
            "extract.batch_size": options.batch_size,
        },
    )
    keys = [key for key, _ in parse_overrides(overrides)]

    if options.teachers:
        teachers = [name.lower() for name in options.teachers]
    elif cache is not None and recorded and cache.segments and "extract.teachers" not in keys:
        teachers = _list_requested_teachers(cache, recorded["teachers"], recipe, keys)
        # Another recipe need not define the cache's variants.
        variants = {n: recorded["teachers"][n] for n in teachers if n not in recipe.teachers}
        recipe = recipe.model_copy(update={"teachers": recipe.teachers | variants})
    else:
        default = recipe.extract.teachers
        teachers = list(recipe.teachers if default is None else default)
    samples_changed = recorded and options.draws not in (None, recorded["extract"].get("draws"))
    if samples_changed and "crops" not in map(get_teacher_kind, teachers):
        raise AttncacheError("--draws affects only crops. Add --teacher crops, or omit --draws.")
    header = storage.build_header(recipe) if cache is None else storage.check_cache(cache).header
    return ExtractRequest(images, limited, recipe, list(dict.fromkeys(teachers)), header, cache)


def get_installed_recipe(cache: Cache) -> dict[str, Any]:
    """Return the recipe of `cache`, without the teachers whose package is not installed."""
    recipe, installed = cache.recipe, {}
    for name, section in recipe["teachers"].items():
        with suppress(AttncacheError, ImportError):
            get_teacher_class(name)
            installed[name] = section
    for field in cache.pending.values():
        if field.kind == "regions":  # a job requested more samples, but committed no shard
            recipe["extract"]["draws"] = field.details["draws"][1]
    return recipe | {"teachers": installed}


def _list_requested_teachers(
    cache: Cache, recorded: Mapping[str, Any], recipe: Recipe, override_keys: Sequence[str]
) -> list[str]:
    """List the teachers that have a directory in `cache`, and any that `override_keys` define."""
    started = {directory.partition(".")[0] for directory in list_field_directories(cache.store)}
    overridden = {key.split(".")[1] for key in override_keys if key.startswith("teachers.")}
    earlier = [name for name in recorded if name in started]
    defined = [name for name in recipe.teachers if name in overridden and name not in recorded]
    dropped = overridden - recipe.teachers.keys()
    return [name for name in earlier + defined if name not in dropped]
