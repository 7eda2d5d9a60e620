"""The loaded teachers of one command, matched to a cache's fields."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from attncache.cache.compact import to_compact_field
from attncache.cache.manifest import IMAGE_FIELD, CacheField
from attncache.cache.pending import PendingField, read_pending_fields
from attncache.cache.reader import Cache
from attncache.cache.shard import open_shard
from attncache.core.errors import CacheError
from attncache.core.settings import Recipe
from attncache.extract.inputs import SourceImageReader
from attncache.extract.jobs import ShardJob, list_region_sample_blocks
from attncache.extract.runner import ShardRunner
from attncache.extract.teachers.base import Teacher
from attncache.extract.teachers.crops import CropsTeacher
from attncache.extract.teachers.pixels import PixelsTeacher
from attncache.extract.teachers.registry import load_teachers, resolve_teacher_configs
from attncache.runtime.compiling import should_compile
from attncache.runtime.device import log_device
from attncache.runtime.prefetch import resolve_worker_count

_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


class TeacherSet:
    """Loads a recipe's teachers, and maps each of a cache's fields to its teacher.

    `precision = "auto"` is resolved once per field, by its first writer. Later writers use that
    precision, whatever their device's default.
    """

    def __init__(
        self,
        recipe: Recipe,
        names: Iterable[str],
        device: torch.device,
        compact: bool,
        cache: Cache | None = None,
    ) -> None:
        """Pass any existing `cache`, so that teachers load once, in its recorded precisions."""
        self.recipe, self.device, self.compact = recipe, device, compact
        self.batch_size = recipe.extract.batch_size
        self._configs = resolve_teacher_configs(recipe, names)
        self._pixels = PixelsTeacher(recipe)
        self._teachers: dict[str, Teacher] = {}
        for name in self._configs:
            if cache is not None and name in cache.fields:
                self._load_teacher(name, _read_precision(cache, cache.fields[name]))
            else:
                self._load_teacher(name, None)

    def get_field_teachers(
        self, cache: Cache, draws: int = 0, use_recorded_precision: bool = True
    ) -> dict[str, Teacher]:
        """Return one teacher per field, including new ranges of region samples up to `draws`.

        Without `use_recorded_precision`, teachers keep the precision that they were loaded in.
        """
        teachers: dict[str, Teacher] = {IMAGE_FIELD: self._pixels}
        for name in self._configs:
            has_blocks = isinstance(self._teachers[name], CropsTeacher)
            for block in list_region_sample_blocks(cache, name, draws) if has_blocks else [None]:
                field = self._bind_field(name, block).field
                if use_recorded_precision:
                    self._load_teacher(name, _read_precision(cache, field))
                teachers[field.name] = self._bind_field(name, block)
        return teachers

    def register_pending_fields(self, cache: Cache, draws: int) -> None:
        """Record each field that has no shard yet, with this process's precision for it."""
        for name, teacher in self.get_field_teachers(cache, draws).items():
            if name != IMAGE_FIELD and not cache.get_shard_sizes(teacher.field):
                pending = PendingField(field=teacher.field, computed_with=teacher.computed_with)
                pending.write_to_store(cache.store)

    def compile_teachers(self, jobs: Sequence[ShardJob]) -> None:
        """Compile the teachers whose work in `jobs` amortises the compilation."""
        image_counts: Counter[Teacher] = Counter()
        for job in jobs:
            image_counts.update(dict.fromkeys(job.teachers, len(job.ids)))
        for teacher, count in image_counts.items():
            flops = count * teacher.flops_per_image
            if flops and should_compile(self.recipe.extract.compile, flops, self.device):
                teacher.compile_model(self.batch_size or teacher.get_default_batch_size())

    def log_device(self, teachers: Iterable[Teacher]) -> None:
        if dtypes := {teacher.dtype for teacher in teachers if teacher is not self._pixels}:
            log_device(self.device, *sorted(dtypes, key=str))

    def run_jobs(self, jobs: Sequence[ShardJob], reader: SourceImageReader) -> dict[str, float]:
        """Commit the shards of `jobs`, and return each computed field's seconds per image."""
        self.log_device(teacher for job in jobs for teacher in job.teachers)
        workers = resolve_worker_count(self.recipe.extract.workers)
        runner = ShardRunner(reader.cache, reader.read_image, self.batch_size, workers)
        runner.run_jobs(jobs)
        return runner.seconds_per_image

    def _load_teacher(self, name: str, precision: str | None) -> None:
        """Load teacher `name` unless it is loaded. `precision` replaces a setting of `auto`."""
        if self._configs[name].precision != "auto":
            precision = None
        if name in self._teachers:
            if precision in (None, _parse_precision(self._teachers[name].computed_with)):
                return
            del self._teachers[name]  # first, so that two copies need not fit in memory
        recipe = self.recipe
        if precision:
            section = recipe.teachers[name] | {"precision": precision}
            recipe = recipe.model_copy(update={"teachers": recipe.teachers | {name: section}})
        self._teachers[name] = load_teachers(recipe, [name], self.device)[name]

    def _bind_field(self, name: str, block: range | None) -> Teacher:
        """Return teacher `name` for the samples in `block`, with `field` as the cache stores it."""
        teacher = self._teachers[name]
        if isinstance(teacher, CropsTeacher) and block:
            teacher = teacher.select_sample_range(block.start, block.stop)
        recipe = copy.deepcopy(teacher.field.recipe)
        recipe["teachers"][name]["precision"] = self._configs[name].precision
        field = teacher.field.copy_with_updates(recipe=recipe)
        teacher.field = to_compact_field(field) if self.compact else field
        return teacher


def _read_precision(cache: Cache, field: CacheField) -> str | None:
    """Read the precision of the first valid shard of `field`, or else of its pending record."""
    # Read before listing the shards: a pending record is deleted only after a commit.
    pending_fields = read_pending_fields(cache.store, field.name)
    cache.refresh_shard_list(field)
    for shard_index, size in cache.get_shard_sizes(field).items():
        with suppress(CacheError):
            shard, _ = open_shard(cache.get_shard_ref(field, shard_index), size)
            if "computed_with" in shard.notes:  # a dropped shard was never computed
                return _parse_precision(shard.notes["computed_with"])
    for pending in pending_fields:
        if pending.field.fingerprint == field.fingerprint:
            return _parse_precision(pending.computed_with)
    return None


def _parse_precision(computed_with: str) -> str | None:
    """Map a string such as `cpu bfloat16` to `bf16`."""
    return _PRECISIONS.get(computed_with.rpartition(" ")[2])
