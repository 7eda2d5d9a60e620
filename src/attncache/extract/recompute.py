"""Rerun a cache's teachers, to compare a sample of images or to replace corrupt shards."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from attncache.cache.compact import ROUNDING_KEY, quantize_values
from attncache.cache.manifest import IMAGE_FIELD, CacheField
from attncache.cache.reader import Cache
from attncache.cache.shard import ShardFooter
from attncache.cache.verify import CorruptFile
from attncache.cache.writer import check_field_matches
from attncache.core import refine
from attncache.core.errors import CacheError
from attncache.core.geometry import Grid
from attncache.core.recipe import Overrides, load_recipe
from attncache.core.settings import get_teacher_kind
from attncache.data.collection import ImageCollection
from attncache.extract.estimate import sample_ids
from attncache.extract.forward import compute_stored_array
from attncache.extract.inputs import SourceImageReader
from attncache.extract.jobs import build_shard_job
from attncache.extract.request import get_installed_recipe
from attncache.extract.teacher_set import TeacherSet
from attncache.extract.teachers.base import Teacher
from attncache.runtime.device import resolve_device
from attncache.runtime.progress import Progress

TOLERANCES = {"fp32": 0.005, "mixed": 0.05}
"""The relative error allowed in addition to quantization, by the coarser of two precisions."""
CROP_RESIZING_TOLERANCE = 0.01
"""Added for regions: each implementation of the resize rounds a few pixels differently."""
_REFINE_WEIGHT, _BLUR_CELLS = 0.3, 2.0

TargetInputs = tuple[NDArray[Any], NDArray[Any] | None]
"""DINOv2's (N, C) features, and (N, N) attention or None for a blur of two cells."""


@dataclass(frozen=True)
class FieldComparison:
    """A field's maximum errors over the sampled images."""

    images: int
    ok: bool
    error: float
    """‖stored − recomputed‖ ÷ ‖recomputed‖; for offsets, the fraction of pixels that differ."""
    target_error: float | None
    """For attention and DINOv2: the change to the target, as a fraction of refinement's effect."""


def compare_sample(
    cache: Cache,
    images: ImageCollection,
    count: int,
    corrupt_files: Sequence[CorruptFile],
    overrides: Overrides,
    device: str | None,
) -> dict[str, FieldComparison]:
    """Compare `count` images with recomputed outputs, avoiding the shards in `corrupt_files`."""
    corrupt = {item.shard for item in corrupt_files}
    groups = [ids for index, ids in enumerate(cache.id_groups) if index not in corrupt]
    valid_ids = [image_id for ids in groups for image_id in ids]
    if not valid_ids:
        return {}
    ids = sample_ids([image_id for image_id in valid_ids if image_id in images.sizes], count)
    if not ids:
        raise CacheError(
            f"None of the cache's images, such as {valid_ids[0]}, is in {images.root}. "
            "Pass the same --images and --image-root as to `attncache extract`."
        )
    # Another precision is within the tolerance, and may be much faster on this device.
    teacher_set, teachers = _load_teachers(cache, cache.fields, overrides, device, exact=False)
    teacher_set.log_device(teachers.values())
    orientation = teacher_set.recipe.view.orientation
    reader = SourceImageReader(cache, images, orientation, skip_broken=False)

    comparisons: dict[str, list[FieldComparison]] = defaultdict(list)
    with Progress("Recomputing", len(ids), "images") as progress:
        for image_id in ids:
            shard_index, slot = divmod(cache.row(image_id), cache.shard_size)
            job = build_shard_job(cache, shard_index, [], cache.get_shard_footer(shard_index))
            _, decoded = reader.read_image(job, slot)
            assert decoded is not None
            recomputed = {name: compute_stored_array(t, decoded) for name, t in teachers.items()}
            for name, teacher in teachers.items():
                comparisons[name].append(_compare_field(cache, teacher, image_id, recomputed))
            progress.advance()
    return {
        name: FieldComparison(
            len(each),
            all(c.ok for c in each),
            max(c.error for c in each),
            max((c.target_error for c in each if c.target_error is not None), default=None),
        )
        for name, each in comparisons.items()
    }


def recompute_shards(
    cache: Cache,
    images: ImageCollection,
    corrupt_files: Sequence[CorruptFile],
    overrides: Overrides,
    skip_broken: bool,
    device: str | None,
) -> None:
    """Recompute the shards in `corrupt_files`, then raise if any has no installed teacher."""
    names: dict[int, list[str]] = defaultdict(list)
    for item in corrupt_files:
        assert item.shard is not None and item.field
        names[item.shard].append(item.field)
    required = {name for fields in names.values() for name in fields}
    teacher_set, teachers = _load_teachers(cache, required, overrides, device, exact=True)
    jobs = []
    for shard_index, fields in names.items():
        if pending := [teachers[name] for name in fields if name in teachers]:
            footer = _find_valid_footer(cache, shard_index, fields)
            jobs.append(build_shard_job(cache, shard_index, pending, footer, replace=True))
    # With every id listed, a missing file raises instead of being skipped as deleted.
    sizes = {image_id: images.sizes.get(image_id) for job in jobs for image_id in job.ids}
    listed, orientation = ImageCollection(images.root, sizes), teacher_set.recipe.view.orientation
    teacher_set.run_jobs(jobs, SourceImageReader(cache, listed, orientation, skip_broken))
    if unavailable := [item.file for item in corrupt_files if item.field not in teachers]:
        raise CacheError(
            f"No installed teacher computes {', '.join(unavailable)} of {cache.path}. Install its "
            "package; or delete those files, and repeat the `add_field` that created them. "
            "All other files are repaired."
        )


def _find_valid_footer(cache: Cache, index: int, corrupt: Sequence[str]) -> ShardFooter | None:
    """Find a readable footer of shard `index`, preferring the fields not in `corrupt`."""
    for name in sorted(cache.fields, key=lambda name: (name in corrupt, name != IMAGE_FIELD)):
        with suppress(CacheError):
            return cache.open_shard(name, index)[1]
    return None


def _load_teachers(
    cache: Cache, names: Iterable[str], overrides: Overrides, device: str | None, exact: bool
) -> tuple[TeacherSet, dict[str, Teacher]]:
    """Load the installed teachers of the fields `names`, and check that they match `cache`.

    With `exact`, use each field's recorded precision instead of the device's default.
    """
    recipe = load_recipe(None, overrides, base=get_installed_recipe(cache))
    fields = [cache.fields[name] for name in names]
    fields = [field for field in fields if field.teacher in (IMAGE_FIELD, *recipe.teachers)]
    required = sorted({field.teacher for field in fields} - {IMAGE_FIELD})
    compact, existing = cache.header.compact, cache if exact else None
    teacher_set = TeacherSet(recipe, required, resolve_device(device), compact, existing)
    teachers = teacher_set.get_field_teachers(cache, use_recorded_precision=exact)
    for field in fields:
        if field.name not in teachers:
            raise CacheError(
                f"{cache.path} has {field.name} but lacks the preceding region samples. Add them "
                "with `attncache extract`, or move that directory out of the cache."
            )
        check_field_matches(cache, field, teachers[field.name].field)
    return teacher_set, {field.name: teachers[field.name] for field in fields}


def _compare_field(
    cache: Cache, teacher: Teacher, image_id: str, recomputed: dict[str, NDArray[Any]]
) -> FieldComparison:
    field, exact = teacher.field, recomputed[teacher.field.name]
    stored = cache.read(field.name, image_id)
    error = compute_relative_error(stored, exact)
    if field.kind == "offsets" and stored.shape == exact.shape:
        error = float((stored != exact).mean())

    notes = cache.get_shard(field.name, cache.row(image_id) // cache.shard_size).notes
    settings = notes["computed_with"], teacher.computed_with
    is_fp32 = all(setting.endswith("float32") for setting in settings)
    tolerance = TOLERANCES["fp32" if is_fp32 else "mixed"]
    tolerance += compute_rounding_tolerance(field, exact)
    if field.kind == "regions":
        tolerance += CROP_RESIZING_TOLERANCE

    target_error = None
    if field.kind == "attention" and "dino" in recomputed:
        stored_features = cache.read("dino", image_id)
        target_error = compute_target_error((recomputed["dino"], exact), (stored_features, stored))
    elif get_teacher_kind(field.name) == "dino" and field.kind == "features":
        target_error = compute_target_error((exact, None), (stored, None))
    return FieldComparison(1, error <= tolerance, error, target_error)


def compute_target_error(exact: TargetInputs, stored: TargetInputs) -> float:
    """Compute ‖T̂ − T‖ ÷ ‖T − S_D‖ with centred rows, for T from `exact` and T̂ from `stored`."""
    token_mask = torch.tensor(exact[0].any(axis=1))  # excludes zero padding
    side = math.isqrt(len(token_mask))

    def compute_target(inputs: TargetInputs) -> tuple[torch.Tensor, torch.Tensor]:
        features, attention = inputs
        similarity = refine.cosine_matrix(torch.tensor(features)[token_mask])
        if attention is None:
            sigma = _BLUR_CELLS * refine.BLUR_REFERENCE_GRID / side
            source = refine.blur_attention(Grid(side, side), sigma)
        else:
            source = torch.tensor(attention)
        source = source[token_mask][:, token_mask]
        target = refine.refine_similarity(similarity, source, _REFINE_WEIGHT, unit_diagonal=True)
        return similarity, target

    def compute_centred_norm(matrix: torch.Tensor) -> float:
        return float((matrix - matrix.mean(-1, keepdim=True)).double().norm())

    similarity, target = compute_target(exact)
    _, stored_target = compute_target(stored)
    refinement_norm = max(compute_centred_norm(target - similarity), 1e-12)
    error = compute_centred_norm(stored_target - target) / refinement_norm
    return float(f"{error:.3g}") if math.isfinite(error) else 1.0


def compute_rounding_tolerance(field: CacheField, exact: NDArray[Any]) -> float:
    """Return the relative error that a compact `field` may add to the values `exact`."""
    if ROUNDING_KEY not in field.details:
        return 0
    quantized = quantize_values(field.kind, exact, field.details[ROUNDING_KEY])
    return 1.5 * compute_relative_error(quantized, exact)


def compute_relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if actual.shape != expected.shape:
        return 1.0
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-12))
