"""`attncache cache plan`: estimate the size and extraction time of a cache."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from time import perf_counter

import torch

from attncache.cache.manifest import IMAGE_FIELD
from attncache.cache.reader import Cache
from attncache.cache.storage.factory import open_store
from attncache.cache.storage.store import Location
from attncache.cache.writer import StorageOptions
from attncache.core.errors import AttncacheError
from attncache.core.recipe import Overrides, RecipeLike
from attncache.core.settings import NO_SOURCE, Recipe
from attncache.data.collection import ImageCollection, Images, find_images
from attncache.data.sampler import BatchRequest
from attncache.extract import estimate
from attncache.extract.estimate import FieldEstimate, estimate_remaining_usage
from attncache.extract.extract import run_extraction
from attncache.extract.request import ExtractRequest, RecipeOptions, resolve_request
from attncache.extract.teachers.activations import ActivationsConfig
from attncache.models.vit import build_trunk
from attncache.runtime.device import resolve_device
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.ranks import Partition
from attncache.train.distil.cached import ACTIVATIONS_FIELD, CacheLoader
from attncache.train.distil.task import OBJECTIVE_BUILDERS, get_max_start_block
from attncache.train.schedule import compute_total_steps
from attncache.train.trainer import Trainer

TIMED_STEP_COUNT = 3
"""The minimum is used, since the first step also allocates memory and selects kernels."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachePlan:
    """The result of `plan_cache`."""

    images: int
    format: str
    compact: bool
    measured_images: int
    """The number of images extracted. If 0, sizes are estimated from typical compression ratios."""
    fields: dict[str, FieldEstimate]
    bytes: int
    files: int
    bytes_left: int
    """The bytes still to write: less than `bytes` if the cache is partly built."""
    free_bytes: int | None
    images_per_s: float
    read_bytes_per_s: dict[str, int]
    """The read rate of training at `images_per_s`, per source."""
    hours_left: dict[str, float]
    """The remaining extraction time per teacher on this device, if images were measured."""
    training_hours: dict[str, float]
    """The duration of a full run, per source whose teachers were all measured."""


@dataclass(frozen=True)
class _Measurement:
    images: int = 0
    bytes_per_image: dict[str, int] = field(default_factory=dict)
    seconds_per_image: dict[str, float] = field(default_factory=dict)
    training_hours: dict[str, float] = field(default_factory=dict)


def plan_cache(
    images: Images,
    cache: Location | None = None,
    *,
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    teachers: Sequence[str] = (),
    grid: int | None = None,
    draws: int | None = None,
    format: str | None = None,
    compact: bool = False,
    shard_size: int | None = None,
    image_root: str | Path | None = None,
    limit: int | None = None,
    images_per_s: float = 400,
    measure: int = 0,
    random_weights: bool = False,
    device: str | None = None,
) -> CachePlan:
    """Estimate what `extract_cache` would write with the same arguments, without writing it.

    Args:
        cache: If set, also report its free space and subtract its existing contents.
        images_per_s: The training throughput that the read rates assume.
        measure: Extract this many images and train a few steps on them, for hours and exact sizes.
    """
    if measure < 0:
        raise AttncacheError(f"--measure must be at least 0, got {measure}.")
    if not 0 < images_per_s < 1e9:
        raise AttncacheError(f"--images-per-s must be above 0 and below 1e9, got {images_per_s}.")
    storage = StorageOptions(format, shard_size, compact)
    store = None if cache is None else open_store(cache)
    options = RecipeOptions(recipe, overrides, teachers, grid, draws, random_weights=random_weights)
    collection = find_images(images, image_root, limit)
    request = resolve_request(collection, limit is not None, options, storage, store)

    fields = estimate.estimate_fields(request)
    measured = _measure_sample(request, measure, device) if measure else _Measurement()
    for name, size in measured.bytes_per_image.items():
        # `image` and `crops` vary in size per image, and their estimates use a larger sample.
        if name in fields and fields[name].kind not in ("image", "regions"):
            fields[name] = replace(fields[name], bytes_per_image=size)

    image_count, header = len(collection.sizes), request.header
    full = {name: replace(entry, images_left=image_count) for name, entry in fields.items()}
    size, files = estimate_remaining_usage(full, header)
    sources = [NO_SOURCE, *(name for name in fields if fields[name].kind == "attention")]
    input_field = _get_input_field(request)

    def select_fields(*names: str) -> list[FieldEstimate]:
        return [entry for name, entry in fields.items() if name.partition(".")[0] in names]

    def compute_read_rate(source: str) -> int:
        entries = select_fields(input_field, *request.recipe.list_required_fields(source))
        return round(images_per_s * sum(entry.bytes_per_image for entry in entries))

    def estimate_hours(teacher: str) -> float:
        blocks = select_fields(teacher)  # a region block's time scales with its size
        remaining = fmean([b.images_left for b in blocks], [b.bytes_per_image for b in blocks])
        return remaining * measured.seconds_per_image[teacher] / 3600

    return CachePlan(
        images=image_count,
        format=header.format,
        compact=header.compact,
        measured_images=measured.images,
        fields=fields,
        bytes=size,
        files=files,
        bytes_left=estimate_remaining_usage(fields, header)[0],
        free_bytes=None if store is None else store.get_disk_usage().free_bytes,
        images_per_s=images_per_s,
        read_bytes_per_s={source: compute_read_rate(source) for source in sources},
        hours_left={name: estimate_hours(name) for name in request.teachers if measured.images},
        training_hours=measured.training_hours,
    )


def _get_input_field(request: ExtractRequest) -> str:
    """Return the student's input field: the activations if they suffice, otherwise the image."""
    if ACTIVATIONS_FIELD not in request.teachers:
        return IMAGE_FIELD
    recipe = request.recipe
    config = ActivationsConfig.model_validate(recipe.teachers[ACTIVATIONS_FIELD])
    block = len(build_trunk(recipe.student, "student").blocks) - config.trained_blocks
    return ACTIVATIONS_FIELD if block <= get_max_start_block(recipe) else IMAGE_FIELD


def _measure_sample(request: ExtractRequest, count: int, device_name: str | None) -> _Measurement:
    """Extract `count` images of `request` into a temporary cache, and time training on it."""
    images, device = request.images, resolve_device(device_name)
    sizes = {key: images.sizes[key] for key in estimate.sample_ids(images.ids, count)}
    header = request.header.model_copy(update={"shard_size": len(sizes)})
    trial = replace(request, images=ImageCollection(images.root, sizes), header=header, cache=None)
    with tempfile.TemporaryDirectory() as scratch:
        seconds = run_extraction(trial, open_store(scratch), device, Partition(), skip_broken=True)
        sample = Cache(scratch)
        if not len(sample):
            return _Measurement()
        shard_sizes = {name: sample.get_shard_sizes(f) for name, f in sample.fields.items()}
        per_image = {name: sum(s.values()) // len(sample) for name, s in shard_sizes.items()}
        hours = _estimate_training_hours(sample, request.recipe, len(images.sizes), device)
        return _Measurement(len(sample), per_image, seconds, hours)


def _estimate_training_hours(
    sample: Cache, recipe: Recipe, image_count: int, device: torch.device
) -> dict[str, float]:
    """Estimate the duration of a run on `image_count` images, for each source in `sample`."""
    config = recipe.train
    hours: dict[str, float] = {}
    if not set(recipe.list_required_fields(NO_SOURCE)) <= sample.fields.keys():
        return hours
    try:
        steps = compute_total_steps(config, max(0, image_count - config.holdout))
        for source in [NO_SOURCE, *sample.sources]:
            seconds_per_image = _time_training(sample, recipe, source, device)
            hours[source] = steps * config.batch_size * seconds_per_image / 3600
    except AttncacheError as error:  # the rest of the plan is still valid
        logger.warning("Training was not timed. `attncache train` would fail: %s", error)
    return hours


def _time_training(sample: Cache, recipe: Recipe, source: str, device: torch.device) -> float:
    """Return the eager seconds per image on one batch of `sample`, excluding data loading."""
    loader, ids = CacheLoader(sample, source, device, recipe), sample.ids[: recipe.train.batch_size]
    objective = OBJECTIVE_BUILDERS[recipe.family](recipe, loader, source)
    trainer = Trainer(objective.train(), recipe.train, DistributedContext(device))
    batch, seconds = loader.finalize_batch(loader.load_batch(BatchRequest(ids, 0))), []
    for _ in range(TIMED_STEP_COUNT):
        start = perf_counter()
        trainer.train_step(batch, recipe.train.lr).tolist()  # synchronises with the device
        seconds.append(perf_counter() - start)
    return min(seconds) / len(ids)
