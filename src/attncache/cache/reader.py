"""Read a cache of either format. Reads never write, and are safe in any thread or process."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from attncache.cache.documents import Document
from attncache.cache.formats import LAYOUTS, SourceImageInfo
from attncache.cache.manifest import (
    HEADER_FILE,
    IMAGE_FIELD,
    CacheField,
    CacheHeader,
    list_field_directories,
    read_fields,
    read_removals,
    read_segments,
)
from attncache.cache.pending import read_pending_fields
from attncache.cache.shard import (
    ABSENT_CHUNK,
    REMOVED_REASON,
    Shard,
    ShardFooter,
    ShardRef,
    open_shard,
    parse_source_infos,
    read_index,
)
from attncache.cache.storage.factory import open_store
from attncache.cache.storage.store import Location, Store
from attncache.core.errors import CacheError, CorruptShardError
from attncache.core.io.user_cache import read_cache_entry
from attncache.core.settings import ExtractConfig, LossConfig, TrainConfig
from attncache.runtime.prefetch import prefetch_map

MAX_CACHED_SHARDS = 8192
"""The limit on shard indexes in memory, about 4 kB each: enough for every field of COCO."""


class Cache:
    """The teachers' outputs by image id, as of the time when the cache was opened."""

    def __init__(self, path: Location | Store) -> None:
        self.store = path if isinstance(path, Store) else open_store(path)
        self.path: Any = self.store.location
        """A `Path`, or the `s3://` URL as a string."""
        header = CacheHeader.read_from_store(self.store, HEADER_FILE)
        if header is None:
            raise CacheError(
                f"{self.path} is not a cache: it has no {HEADER_FILE}. "
                "Create one with `attncache extract`."
            )
        self.header, self.shard_size = header, header.shard_size
        self.layout = LAYOUTS[header.format]
        # Fields first: a writer lists its images before it declares a field for them.
        self.fields, self.unreadable_fields = read_fields(self.store)
        self.segments = read_segments(self.store)
        self.removals = read_removals(self.store)
        self.removed = frozenset(image_id for removal in self.removals for image_id in removal.ids)
        """The ids removed by `remove_images`."""
        self.shard_ids = [
            segment.ids[start : start + self.shard_size]
            for segment in self.segments
            for start in range(0, len(segment.ids), self.shard_size)
        ]
        if self.fields and not self.shard_ids:
            raise CacheError(f"{self.path}/ids is missing or empty. Restore it from a backup.")
        self._sizes: dict[str, dict[int, int]] = {}
        self._shards: dict[tuple[str, int], Shard] = {}

    def __len__(self) -> int:
        return sum(map(len, self.shard_ids)) - sum(map(len, self._skip_reasons.values()))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_shards": {}}

    @cached_property
    def ids(self) -> list[str]:
        """The ids of all images that were not skipped or removed, in the order of their rows."""
        return [image_id for ids in self.id_groups for image_id in ids]

    @property
    def id_groups(self) -> list[list[str]]:
        """`ids`, shard by shard."""
        groups = list(self.shard_ids)
        for index, reasons in self._skip_reasons.items():
            groups[index] = [i for slot, i in enumerate(groups[index]) if slot not in reasons]
        return groups

    @cached_property
    def skipped(self) -> dict[str, str]:
        """The reason for each image that was skipped and has not been added again since."""
        return {
            image_id: reason
            for index, reasons in self._skip_reasons.items()
            for slot, reason in reasons.items()
            if (image_id := self.shard_ids[index][slot]) not in self.removed
            and self.row(image_id) == index * self.shard_size + slot
        }

    @property
    def documents(self) -> list[Document]:
        return [self.header, *self.segments, *self.removals, *self.fields.values()]

    @cached_property
    def pending(self) -> dict[str, CacheField]:
        """The requested fields that are not in `fields` yet."""
        names = [name for name in list_field_directories(self.store) if name not in self.fields]
        return {n: marker.field for n in names for marker in read_pending_fields(self.store, n)}

    @property
    def recipe(self) -> dict[str, Any]:
        """The header's recipe, updated with each field's settings."""
        recipe = copy.deepcopy(self.header.recipe)
        # These sections affect no stored value, so keys added by a later version are ignored.
        configs = (("train", TrainConfig), ("loss", LossConfig), ("extract", ExtractConfig))
        for name, cls in configs:
            recipe[name] = {k: v for k, v in recipe.get(name, {}).items() if k in cls.model_fields}
        for field in (*self.pending.values(), *self.fields.values()):
            for section, values in copy.deepcopy(field.recipe).items():
                recipe[section].update(values)
        return recipe

    @property
    def sources(self) -> list[str]:
        """The names of the fields that hold attention."""
        return [name for name, field in self.fields.items() if field.kind == "attention"]

    @property
    def random_weights(self) -> bool:
        return any(field.random_weights for field in self.fields.values())

    def get_extraction_seconds(self, field: str) -> float | None:
        """Estimate the time to extract `field` for all images, if this user has a timing of it."""
        seconds_per_image = read_cache_entry(self.get_field(field).timing_key)
        return None if seconds_per_image is None else float(seconds_per_image) * len(self)

    def read(self, field: str, image_id: str) -> NDArray[Any]:
        """Read the array of `image_id` in `field`, and verify its checksum."""
        index, slot = divmod(self.row(image_id), self.shard_size)
        if image_id in self.removed:
            raise CacheError(f"{image_id} was removed from {self.path}. Use an id in `Cache.ids`.")
        shard = self.get_shard(field, index)
        if slot in shard.skipped:
            raise CacheError(f"{image_id} was skipped at extraction: {shard.skipped[slot]}.")
        return shard.read_array(slot)

    def row(self, image_id: str) -> int:
        """Return the index of `image_id` in every zarr array, which is also its tar key."""
        if image_id not in self._rows:
            raise CacheError(f"{self.path} has no image {image_id!r}. Use an id in `Cache.ids`.")
        return self._rows[image_id]

    def get_source_info(self, image_id: str) -> SourceImageInfo:
        """Return the hash and oriented size of the source file of `image_id`."""
        index, slot = divmod(self.row(image_id), self.shard_size)
        if (source_infos := self.get_shard_source_infos(index)) is None:
            raise CacheError(f"{image_id} is not extracted yet. Rerun `attncache extract`.")
        return source_infos[slot]

    def get_shard_source_infos(self, index: int) -> list[SourceImageInfo] | None:
        """Return the source files of shard `index`, or None if no field has committed it."""
        if (footer := self.get_shard_footer(index)) is None:
            return None
        return [
            row._replace(skipped=REMOVED_REASON) if row.id in self.removed else row
            for row in parse_source_infos(footer)
        ]

    def get_shard_footer(self, index: int) -> ShardFooter | None:
        """Return the footer that new fields must match in shard `index`, if any field has one."""
        name = self._find_reference_field(index)
        return None if name is None else self.open_shard(name, index)[1]

    def get_field(self, name: str) -> CacheField:
        if name in self.unreadable_fields:
            raise CacheError(self.unreadable_fields[name])
        if name not in self.fields:
            raise CacheError(
                f"The cache {self.path} has no field {name!r}; its fields are: "
                f"{', '.join(self.fields) or 'none'}. Add it with `attncache extract`."
            )
        return self.fields[name]

    def list_region_fields(self, teacher: str) -> list[CacheField]:
        """List the blocks of region samples of `teacher` in order: `crops`, `crops.6` and so on."""
        blocks: list[CacheField] = []
        name = teacher
        while name in self.fields and self.fields[name].kind == "regions":
            blocks.append(self.fields[name])
            name = f"{teacher}.{blocks[-1].details['draws'][1]}"
        return blocks

    def get_shard_ref(self, field: CacheField, index: int) -> ShardRef:
        # Footers repeat the recorded fingerprint, which a later version may compute differently.
        field = self.fields.get(field.name, field)
        return ShardRef(self.store, self.header, field, index, self.shard_ids[index], self.removed)

    def get_shard_sizes(self, field: CacheField) -> dict[int, int]:
        """Map the index of each committed shard of `field` to its size in bytes."""
        if field.name not in self._sizes:
            files = self.store.list_directory(field.name).files
            names = (self.layout.get_shard_name(field, n) for n in range(len(self.shard_ids)))
            self._sizes[field.name] = {n: files[k] for n, k in enumerate(names) if k in files}
        return self._sizes[field.name]

    def refresh_shard_list(self, field: CacheField) -> None:
        """Invalidate the cached listing of the shards of `field`."""
        self._sizes.pop(field.name, None)

    def open_shard(self, name: str, index: int) -> tuple[Shard, ShardFooter]:
        """Open shard `index` of the field `name`, validate it, and return it with its footer."""
        field = self.get_field(name)
        if index not in self.get_shard_sizes(field):
            raise self.get_shard_ref(field, index).make_missing_error()
        return open_shard(self.get_shard_ref(field, index), self.get_shard_sizes(field)[index])

    def get_shard(self, field: str, index: int) -> Shard:
        """Return shard `index` of `field`, checking that its source files match other fields'."""
        if (shard := self._shards.get((field, index))) is None:
            shard, _ = self.open_shard(field, index)
            first = self._find_reference_field(index) or field
            reference = shard if first == field else self.get_shard(first, index)
            if shard.source_infos_digest != reference.source_infos_digest:
                reason = f"its source files differ from those of the field {first}"
                raise CorruptShardError(shard.shard_ref.name, reason)
            if len(self._shards) >= MAX_CACHED_SHARDS:
                self._shards.clear()
            self._shards[field, index] = shard
        return shard

    def list_missing_shards(self, field: CacheField) -> list[int]:
        sizes = self.get_shard_sizes(field)
        return [index for index in range(len(self.shard_ids)) if index not in sizes]

    def check_fields_complete(self, fields: Iterable[str]) -> None:
        """Raise `CacheError` unless all shards of `fields` are committed."""
        errors = []
        for field in map(self.get_field, fields):
            if missing := self.list_missing_shards(field):
                names = ", ".join(self.layout.get_shard_name(field, i) for i in missing[:5])
                errors.append(
                    f"  {field.name} lacks {len(missing)} of {len(self.shard_ids)} shards: {names}"
                    f"{', …' if missing[5:] else ''} (from {self.shard_ids[missing[0]][0]} on)"
                )
        if errors:
            raise CacheError(
                "\n".join([f"The cache {self.path} is incomplete:", *errors])
                + "\nRerun the `attncache extract` that added these images. If they were added by "
                "mistake, run `attncache cache repair --drop-unextracted`."
            )

    def map_shards[T](
        self, function: Callable[[int], T], indices: Iterable[int] | None = None
    ) -> Iterator[T]:
        """Map `function` over shard `indices` (default: all), concurrently on remote storage."""
        indices = range(len(self.shard_ids)) if indices is None else indices
        workers = self.store.concurrency
        for field in self.fields.values():
            self.get_shard_sizes(field)  # cache the listing before the threads start
        return prefetch_map(function, indices, workers=workers, prefetch_count=2 * workers)

    @cached_property
    def _rows(self) -> dict[str, int]:
        # An id listed twice was skipped and then added again: the later row counts.
        return {
            image_id: row
            for index, ids in enumerate(self.shard_ids)
            for row, image_id in enumerate(ids, index * self.shard_size)
        }

    @cached_property
    def _skip_reasons(self) -> dict[int, dict[int, str]]:
        """The reason for each skipped or removed row, by shard index and slot."""
        return {i: r for i, r in enumerate(self.map_shards(self._read_skip_reasons)) if r}

    def _read_skip_reasons(self, index: int) -> dict[int, str]:
        ids = self.shard_ids[index]
        removed = {slot: REMOVED_REASON for slot, i in enumerate(ids) if i in self.removed}
        if (name := self._find_reference_field(index)) is None:
            return removed
        # The chunk index shows whether any row is skipped, at a tenth of the footer's cost.
        shard_ref = self.get_shard_ref(self.fields[name], index)
        chunk_index, _, _ = read_index(shard_ref, self.get_shard_sizes(shard_ref.field)[index])
        is_full = chunk_index[: len(ids), 0].max() != ABSENT_CHUNK
        return removed if is_full else self.get_shard(name, index).skipped | removed

    def _find_reference_field(self, index: int) -> str | None:
        names = sorted(self.fields, key=lambda name: name != IMAGE_FIELD)
        return next((n for n in names if index in self.get_shard_sizes(self.fields[n])), None)


def open_cache(path: Location) -> Cache:
    """Open the cache at `path`, a directory or an `s3://` URL, for reading."""
    return Cache(path)
