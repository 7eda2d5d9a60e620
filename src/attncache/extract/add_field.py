"""`attncache.add_field`: cache any function of the stored pixels, as a teacher's field."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from attncache.cache.compact import to_compact_field
from attncache.cache.formats import SourceImageInfo
from attncache.cache.manifest import IMAGE_FIELD, SEGMENT_DIRECTORY, CacheField
from attncache.cache.reader import Cache
from attncache.cache.storage.space import check_free_space
from attncache.cache.storage.store import Location
from attncache.cache.writer import remove_stale_files, reopen_and_check_fields
from attncache.core.errors import AttncacheError, CacheError
from attncache.core.geometry import Grid, Pixels
from attncache.core.recipe import load_recipe
from attncache.core.settings import BLUR_SOURCE, NO_SOURCE
from attncache.data.image import DecodedImage
from attncache.extract.estimate import BYTES_PER_VALUE, COMPACT_BYTES_PER_VALUE
from attncache.extract.forward import compute_stored_array
from attncache.extract.jobs import ShardJob, list_remaining_jobs
from attncache.extract.recompute import compute_relative_error, compute_rounding_tolerance
from attncache.extract.runner import ShardRunner
from attncache.extract.teachers.base import Teacher, TeacherConfig, pad_tokens
from attncache.runtime.prefetch import resolve_worker_count
from attncache.runtime.ranks import get_local_partition

TOLERANCE = 0.02
"""The maximum error of an attention row's sum, and of recomputed against stored values."""
_NAME_PATTERN = "[a-z0-9][a-z0-9_-]{0,63}"

FieldKind = Literal["attention", "features"]
Compute = Callable[[Pixels], NDArray[Any] | Tensor]


def add_field(
    cache: Location | Cache,
    name: str,
    kind: FieldKind,
    compute: Compute,
    *,
    part: str | None = None,
    ignore_space: bool = False,
) -> Cache:
    """Cache `compute(image)` for every image. Repeating the call computes only what is missing.

    Each call first computes one image, and raises if the result differs from the stored field.

    Args:
        name: The new field's name, which `train --source` takes if it holds attention.
        kind: `attention` is (N, N), query first, with rows that sum to one. `features` are (N, C).
        compute: From an image's stored uint8 (H, W, 3) pixels to an array or a tensor. Its N tokens
            are row-major. They cover the padded square that has the image at its top left, or the
            image alone if the cache has `view.padding = false`.
        part: `I/N` computes every N-th shard. Under torchrun, the ranks split those again.
        ignore_space: Skip the free-space check.

    Returns:
        The cache, open for reading.
    """
    reader = Cache(cache.store if isinstance(cache, Cache) else cache)
    partition = get_local_partition(part)
    _check_request(reader, name, kind)
    reader.check_fields_complete([IMAGE_FIELD])
    if not reader.ids:
        raise CacheError(f"{reader.path} has no active images. Add some with `attncache extract`.")

    def read_image(job: ShardJob, slot: int) -> tuple[SourceImageInfo, DecodedImage]:
        assert job.source_infos
        return job.source_infos[slot], _read_stored_image(reader, job.ids[slot])

    sizes = reader.get_shard_sizes(reader.fields[name]) if name in reader.fields else {}
    stored_ids = [i for index, ids in enumerate(reader.id_groups) if index in sizes for i in ids]
    probe = _read_stored_image(reader, (stored_ids or reader.ids)[0])
    teacher = _FunctionTeacher(reader, name, kind, compute, probe)
    field = teacher.field
    reader = reopen_and_check_fields(reader, [field])
    if stored_ids:
        _check_same_function(reader, field, probe.id, teacher.first_values)

    shard_indices = [index for index in range(len(reader.shard_ids)) if index in partition]
    jobs = list_remaining_jobs(reader, [teacher], shard_indices)
    if not ignore_space:
        rates = COMPACT_BYTES_PER_VALUE if reader.header.compact else BYTES_PER_VALUE
        values = np.count_nonzero(teacher.first_values) * sum(len(job.ids) for job in jobs)
        check_free_space(reader.store, round(rates[kind] * values), len(jobs))
    runner = ShardRunner(reader, read_image, batch_size=1, workers=resolve_worker_count(None))
    runner.run_jobs(jobs)
    remove_stale_files(reader, [field])
    return Cache(reader.store)


class _FunctionTeacher(Teacher):
    """Adapts the user's function to the teacher interface, and validates its outputs."""

    def __init__(
        self, cache: Cache, name: str, kind: FieldKind, function: Compute, probe: DecodedImage
    ) -> None:
        recipe, image = load_recipe(base=cache.recipe), cache.get_field(IMAGE_FIELD)
        super().__init__(name, TeacherConfig(precision="fp32"), recipe, torch.device("cpu"))
        self._kind, self._function, self._grid = kind, function, recipe.view.grid
        self._patch = image.details["input_side"] // self._grid
        self._unpadded = image.unpadded
        self._channels: int | None = None
        self.first_values = compute_stored_array(self, probe)
        field = CacheField(
            name=name,
            kind=kind,
            dtype="float16",
            shape=self.first_values.shape,
            recipe={"view": image.recipe["view"]},
            details={"input_side": image.details["input_side"]},
        )
        self.field = to_compact_field(field) if cache.header.compact else field

    @property
    def computed_with(self) -> str:
        return "add_field"

    def prepare(self, decoded: DecodedImage) -> DecodedImage:
        return decoded

    def compute(self, inputs: Sequence[DecodedImage]) -> Sequence[Tensor]:
        return [self._compute_padded(decoded) for decoded in inputs]

    def __call__(self, inputs: Sequence[DecodedImage]) -> Sequence[Tensor]:
        with torch.no_grad():  # the caller's autocast state applies to the function
            return self.compute(inputs)

    def _compute_padded(self, decoded: DecodedImage) -> Tensor:
        h = w = self._grid
        if self._unpadded:
            w, h = (length // self._patch for length in decoded.image.size)
        values = self._validate_output(self._function(np.array(decoded.image)), decoded.id, h, w)
        return pad_tokens(values[None], self._kind, Grid(h, w), self._grid)[0]

    def _validate_output(self, output: Any, image_id: str, h: int, w: int) -> Tensor:
        """Convert `output` to fp32 (h·w, h·w) renormalised attention or (h·w, C) features."""

        def make_error(problem: str) -> AttncacheError:
            return AttncacheError(
                f"`compute` of {self.name} returned {problem}, for {image_id}. Correct it, and "
                "repeat the call; committed shards are retained."
            )

        if isinstance(output, Tensor):
            values = output.detach().to("cpu", torch.float32)
        elif isinstance(output, np.ndarray) and output.dtype.kind in "biuf":
            values = torch.from_numpy(np.array(output, np.float32, order="C"))
        else:
            raise make_error(f"a {type(output).__name__}; expected a numeric array or tensor")

        if self._channels is None and values.ndim == 2 and values.numel():
            self._channels = values.shape[1]
        width = h * w if self._kind == "attention" else self._channels or "C"
        if values.shape != (h * w, width):
            expected = f"({h * w}, {width}) for {h}×{w} tokens"
            raise make_error(f"shape {tuple(values.shape)}; expected {expected}")
        if not values.half().isfinite().all():
            raise make_error("NaN or values outside the fp16 range")
        if self._kind == "features":
            return values
        if values.min() < 0:
            raise make_error(f"attention with minimum {values.min():g}; expected at least 0")
        sums = values.sum(dim=1, keepdim=True)
        if (error := (sums - 1).abs().max()) > TOLERANCE:
            raise make_error(f"a row whose sum differs from 1 by {error:g}; expected a softmax")
        return values / sums


def _check_request(cache: Cache, name: str, kind: str) -> None:
    if kind not in ("attention", "features"):
        raise AttncacheError(f"kind must be 'attention' or 'features', got {kind!r}.")
    if not re.fullmatch(_NAME_PATTERN, name):
        raise AttncacheError(f"name={name!r} must match {_NAME_PATTERN}.")
    if name in (IMAGE_FIELD, SEGMENT_DIRECTORY, NO_SOURCE, BLUR_SOURCE, *cache.recipe["teachers"]):
        raise AttncacheError(f"name={name!r} is reserved. Choose another name.")


def _read_stored_image(cache: Cache, image_id: str) -> DecodedImage:
    return DecodedImage(image_id, Image.fromarray(cache.read(IMAGE_FIELD, image_id)), sha256="")


def _check_same_function(
    cache: Cache, field: CacheField, image_id: str, computed: NDArray[Any]
) -> None:
    error = compute_relative_error(cache.read(field.name, image_id), computed)
    if error > TOLERANCE + compute_rounding_tolerance(field, computed):
        raise CacheError(
            f"`compute` differs by {error:.0%} from {field.name} of {cache.path}, for {image_id}. "
            "Pass the deterministic function that created the field, choose another name, or "
            f"delete {cache.store.get_path(field.name)}."
        )
