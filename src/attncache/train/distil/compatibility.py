"""Check that a cache has the fields and settings that a recipe needs."""

from collections.abc import Sequence

from attncache.cache.manifest import strip_weight_paths
from attncache.cache.reader import Cache
from attncache.core.config import format_config_diff
from attncache.core.errors import CacheError
from attncache.core.plugins import find_teacher_plugins
from attncache.core.recipe import load_recipe
from attncache.core.settings import BLUR_SOURCE, NO_SOURCE, TEACHER_KINDS, Recipe, get_teacher_kind


def check_fields(cache: Cache, source: str, required: Sequence[str]) -> None:
    """Raise unless `cache` has the attention `source` and the `required` field names."""
    choices, teachers = [NO_SOURCE, BLUR_SOURCE, *cache.sources], cache.recipe["teachers"]
    extract = "attncache extract IMAGES --cache CACHE"
    if source not in choices and source not in cache.unreadable_fields:
        raise CacheError(
            f"The cache {cache.path} has no source {source!r}. Choose from "
            f"{', '.join(choices)}, or add one with `{extract} --teacher NAME`."
        )
    if required[0] in cache.fields and cache.fields[required[0]].kind != "features":
        raise CacheError(
            f"loss.features = {required[0]!r} must name cached features, such as dino."
        )
    missing = [name for name in required if name not in (*cache.fields, *cache.unreadable_fields)]
    if "clip" in missing and "clip" not in teachers:
        extract += " --recipe mpvit"  # which defines that teacher
    if missing and set(missing) <= {*teachers, "clip"}:
        raise CacheError(
            f"The cache {cache.path} has no {' or '.join(map(repr, missing))}, which these losses "
            f"need. Run `{extract} --teacher {' --teacher '.join(missing)}`."
        )


def align_recipe_with_cache(cache: Cache, recipe: Recipe) -> Recipe:
    """Return `recipe` with the teachers of `cache`. Raises if it needs another extraction."""
    cached = load_recipe(base=cache.recipe)
    choices = {*TEACHER_KINDS, *find_teacher_plugins()}
    # A registered teacher that is not cached may differ; an unknown name is a typo.
    teachers = {
        name: section
        for name, section in recipe.teachers.items()
        if name in cache.fields or get_teacher_kind(name) not in choices
    }
    requested = strip_weight_paths({"teachers": teachers})
    recorded = strip_weight_paths({"teachers": cached.teachers})
    # Unset teacher settings come from the cache, except `ensemble`, which must be explicit.
    ensembles = tuple(f"teachers.{name}.ensemble." for name in teachers)
    compared = [*requested, *(key for key in recorded if key.startswith(ensembles))]
    recorded = {key: recorded.get(key) for key in compared}
    recorded |= _get_fixed_settings(cached)
    if changes := format_config_diff(recorded, requested | _get_fixed_settings(recipe)):
        raise CacheError(
            f"The cache {cache.path} was extracted with other settings:\n{changes}\n"
            "Training cannot change these. Remove the option that does, give the recorded "
            "values with --set, or extract a new cache."
        )
    return recipe.model_copy(update={"teachers": cache.recipe["teachers"]})


def _get_fixed_settings(recipe: Recipe) -> dict[str, object]:
    student = recipe.student.get_frozen_settings()
    return strip_weight_paths({"view": dict(recipe.view), "student": student})
