"""Batches from a cache, with no teacher and no image file."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attncache.cache.codec import Chunk, decode_chunk
from attncache.cache.manifest import IMAGE_FIELD, CacheField
from attncache.cache.reader import Cache
from attncache.cache.storage.staging import LocalShardCache
from attncache.cache.storage.stream import RowRequest, stream_rows
from attncache.core.errors import CacheError
from attncache.core.geometry import Grid, Size
from attncache.core.grouping import group_indices
from attncache.core.io.hashing import hash_json
from attncache.core.recipe import load_recipe
from attncache.core.settings import Recipe
from attncache.data.regions import RegionIndex, RegionSampler
from attncache.data.sampler import ROWS_PER_RUN, BatchRequest
from attncache.runtime.device import allocate_host_buffer
from attncache.runtime.prefetch import prefetch_map
from attncache.runtime.ranks import get_rank_partition
from attncache.train.batch import Batch, GridBatch, Sample
from attncache.train.distil.batch import build_region_boxes, get_feature_fields, pad_rows
from attncache.train.distil.compatibility import check_fields
from attncache.train.distil.decoding import RowDecoder
from attncache.train.distil.field_memory import FieldMemory, get_field_memory
from attncache.train.distil.task import get_max_start_block
from attncache.train.loader import BatchLoader

ACTIVATIONS_FIELD = "activations"


Rows = dict[str, Chunk | Tensor]
"""One image's fields: each an encoded chunk, or a decoded row from `FieldMemory`."""


class _HostBatch(NamedTuple):
    """The images of one grid, before their upload."""

    ids: list[str]
    regions: GridBatch
    """`boxes`, `valid` and `crops`, if the losses use regions."""
    buffers: Batch
    """For each field, the stacked rows that are not on the device."""
    device_rows: dict[str, list[Tensor | None]]
    """For each field and image, the row if it is on the device."""


class CacheLoader(BatchLoader):
    """Loads the batches of one experiment from a cache."""

    def __init__(
        self,
        cache: Cache,
        source: str,
        device: torch.device,
        recipe: Recipe | None = None,
        stage: LocalShardCache | None = None,
        excluded_shards: Sequence[int] | None = None,
        *,
        force_pixels: bool = False,
    ) -> None:
        """Open and check the fields that `source` and `recipe` need.

        Args:
            recipe: By default the one that `cache` records.
            excluded_shards: Shard indices to skip, besides missing ones. None allows no gaps.
            force_pixels: Load images even if cached activations could replace them.
        """
        recipe = recipe or load_recipe(base=cache.recipe)
        required = recipe.list_required_fields(source)
        check_fields(cache, source, required)
        self.cache, self.source, self.device, self.view = cache, source, device, recipe.view
        local_window = math.ceil(recipe.train.window / get_rank_partition().count)
        self.lookahead, self.stage = ROWS_PER_RUN * local_window, stage
        self.patch = cache.get_field(IMAGE_FIELD).details["input_side"] // recipe.view.grid
        self.blocks = _list_region_blocks(cache) if "crops" in required else []
        if self.blocks:
            settings = cache.get_field("crops").recipe["teachers"]["crops"]
            self.region_sampler = RegionSampler(settings["seed"], settings["max_regions"])
            self._region_index = RegionIndex(self.region_sampler)
            self.region_sample_count = self.blocks[-1].details["draws"][1]
        per_token = [name for name in required if name != "crops"]
        names = [IMAGE_FIELD, *per_token, *(block.name for block in self.blocks)]
        self.fields = {name: cache.get_field(name) for name in names}
        missing = {i for field in self.fields.values() for i in cache.list_missing_shards(field)}
        if excluded_shards is None or len(missing) == len(cache.shard_ids):
            cache.check_fields_complete(names)
        missing.update(excluded_shards or ())
        indices = [i for i in range(len(cache.shard_ids)) if i not in missing]
        self.excluded_shards = sorted(missing)
        self.id_groups = [ids for i, ids in enumerate(cache.id_groups) if i not in missing]
        self.activations = None if force_pixels else _find_activations(cache, recipe, indices)
        self._read_fields = dict(self.fields)
        if self.activations:
            del self._read_fields[IMAGE_FIELD]
            self._read_fields[ACTIVATIONS_FIELD] = self.activations
        student_input = ACTIVATIONS_FIELD if self.activations else IMAGE_FIELD
        roles = {**get_feature_fields(recipe), "attention": source}
        self._roles = {key: name for key, name in roles.items() if name in per_token}
        """The field behind each per-token entry of a batch."""
        self._roles[student_input] = student_input
        self._uses_memory = recipe.train.keep_in_memory

        def check_shard(shard_index: int) -> str:
            """Detect a truncated or misplaced shard before training, and return its digest."""
            shards = [
                cache.get_shard(name, shard_index) for name in {**self.fields, **self._read_fields}
            ]
            return shards[0].source_infos_digest

        self.identity = {"images": hash_json(list(cache.map_shards(check_shard, indices)))}
        if cache.removed:  # they change the order of every epoch
            self.identity["removed"] = hash_json(sorted(cache.removed))
        if missing:
            self.identity["shards_left_out"] = self.excluded_shards
        self.image_hashes, self._sizes = _read_source_infos(cache, indices)
        grid_by_size = {size: self.view.get_grid(size) for size in set(self._sizes.values())}
        self.grids = {image_id: grid_by_size[size] for image_id, size in self._sizes.items()}
        seconds = {name: cache.get_extraction_seconds(name) for name in self._read_fields}
        self.extraction_seconds = {name: s for name, s in seconds.items() if s is not None}
        shard_sizes = map(cache.get_shard_sizes, self._read_fields.values())
        total_bytes = sum(sizes[i] for sizes in shard_sizes for i in indices)
        self.bytes_per_image = total_bytes // max(1, sum(map(len, self.id_groups)))

    def load_batch(self, request: BatchRequest) -> list[_HostBatch]:
        with self.prefetch_batches([request], workers=0) as batches:
            return next(batches)

    @contextmanager
    def prefetch_batches(
        self, requests: Iterable[BatchRequest], workers: int
    ) -> Iterator[Iterator[list[_HostBatch]]]:
        """Run two stages ahead of the step: one reads chunks, and one decodes batches."""
        memory = self._get_memory()
        # Not `itertools.tee`, which would keep dozens of consumed batches' rows alive.
        pending: deque[tuple[BatchRequest, dict[str, Tensor]]] = deque()

        def iter_row_requests() -> Iterator[RowRequest]:
            for request in requests:
                if self._uses_memory:
                    memory.poll_free_memory(self.device)
                names = self._list_fields(request.epoch)
                for image_id in request.ids:
                    hits = memory.get_rows(names, image_id)
                    pending.append((request, hits))
                    missing = tuple(name for name in names if name not in hits)
                    yield RowRequest(self.cache.row(image_id), missing)

        def iter_items() -> Iterator[tuple[BatchRequest, list[Rows]]]:
            rows: list[Rows] = []
            for row_chunks in chunks:
                request, hits = pending.popleft()
                rows.append({**hits, **row_chunks})
                if len(rows) == len(request.ids):
                    yield request, rows
                    rows = []

        def decode_request(item: tuple[BatchRequest, list[Rows]]) -> list[_HostBatch]:
            return self._decode_batch(*item, memory)

        chunks = stream_rows(self.cache, iter_row_requests(), self.lookahead, self.stage)
        batches = prefetch_map(
            decode_request, iter_items(), workers=workers, prefetch_count=workers
        )
        with closing(chunks), closing(batches):
            yield batches

    def finalize_batch(self, loaded: list[_HostBatch]) -> Batch | list[Batch]:
        batches: list[Batch] = [self._upload_batch(host_batch) for host_batch in loaded]
        return batches[0] if self.view.padding else batches

    def read_image(self, image_id: str, epoch: int) -> GridBatch:
        """Read a batch of one image on the calling thread."""
        shard_index, slot = divmod(self.cache.row(image_id), self.cache.shard_size)
        shards = {
            name: self.cache.get_shard(name, shard_index) for name in self._list_fields(epoch)
        }
        rows: Rows = {name: shard.read_chunks([slot])[0] for name, shard in shards.items()}
        (host_batch,) = self._decode_batch(BatchRequest([image_id], epoch), [rows], FieldMemory())
        return self._upload_batch(host_batch)

    def _get_memory(self) -> FieldMemory:
        """Return the cache's shared memory, or an empty one that never has space."""
        if not self._uses_memory:
            return FieldMemory()
        memory = get_field_memory(self.cache)
        if get_rank_partition().count > 1:  # one rank alone cannot retry after an OOM
            memory.disable_device()
        return memory

    def _list_fields(self, epoch: int) -> tuple[str, ...]:
        sample_index = epoch % (self.region_sample_count or 1)
        later = {block.name for block in self.blocks if block.details["draws"][0] > sample_index}
        return tuple(name for name in self._read_fields if name not in later)

    def _decode_batch(
        self, request: BatchRequest, rows: list[Rows], memory: FieldMemory
    ) -> list[_HostBatch]:
        host_batches = []
        for grid, indices in group_indices(self.grids[i] for i in request.ids).items():
            images = [(request.ids[index], rows[index]) for index in indices]
            regions: Batch = {}
            if self.region_sample_count:
                sample_index = request.epoch % self.region_sample_count
                samples = [self._select_regions(*image, sample_index, memory) for image in images]
                regions = self.collate_samples(samples)
            buffers, device_rows = {}, {}
            for name in dict.fromkeys(self._roles.values()):
                device_rows[name] = [_get_device_row(fields[name]) for _, fields in images]
                pairs = zip(images, device_rows[name], strict=True)
                if host_rows := [(i, fields[name]) for (i, fields), row in pairs if row is None]:
                    buffers[name] = self._fill_buffer(name, grid, host_rows, memory)
            ids = [image_id for image_id, _ in images]
            host_batches.append(_HostBatch(ids, GridBatch(regions, grid), buffers, device_rows))
        return host_batches

    def _fill_buffer(
        self, name: str, grid: Grid, rows: list[tuple[str, Chunk | Tensor]], memory: FieldMemory
    ) -> Tensor:
        """Decode or copy the (image id, row) pairs of field `name` into one pinned buffer."""
        field = self._read_fields[name]
        decoder = RowDecoder(field, grid, self.view.grid, self.patch)
        buffer = allocate_host_buffer((len(rows), *decoder.row_shape), field.dtype, self.device)
        keep_on_host = memory.host_has_space and not memory.device_has_space
        for (image_id, row), destination in zip(rows, buffer.numpy(), strict=True):
            if isinstance(row, Tensor):
                destination[:] = row.numpy()
                continue
            decoder.decode_into(row, destination)
            if keep_on_host:  # a view would keep the whole pinned buffer alive
                memory.add_row(name, image_id, torch.from_numpy(destination.copy()))
        return buffer

    def _select_regions(
        self, image_id: str, rows: Rows, sample_index: int, memory: FieldMemory
    ) -> Sample:
        """Return the `boxes`, `valid` and `crops` of one region sample."""
        arrays = []
        for block in (block for block in self.blocks if block.name in rows):
            if not isinstance(row := rows[block.name], Tensor):
                row = torch.from_numpy(decode_chunk(row, block.dtype, block.shape))
                if memory.host_has_space:
                    memory.add_row(block.name, image_id, row)
            arrays.append(row.numpy())
        cells, indices = self._region_index.locate_sample(image_id, sample_index)
        size = self.view.get_resized_size(self._sizes[image_id], self.patch)
        count = self.region_sampler.max_regions
        crops = np.concatenate(arrays)[pad_rows(np.array(indices), count)]
        return {"crops": crops, **build_region_boxes(cells, size, self.view, count)}

    def _upload_batch(self, host_batch: _HostBatch) -> GridBatch:
        """Upload the buffers, and merge them with the rows that are already on the device."""
        memory, fields = self._get_memory(), self.to_device(host_batch.buffers)
        for name, device_rows in host_batch.device_rows.items():
            pairs = zip(host_batch.ids, device_rows, strict=True)
            uploaded_ids = [image_id for image_id, row in pairs if row is None]
            if uploaded_ids and memory.device_has_space:
                for image_id, row in zip(uploaded_ids, fields[name], strict=True):
                    memory.add_row(name, image_id, row)
            if len(uploaded_ids) < len(device_rows):
                uploaded = iter(fields.get(name, ()))
                rows = [next(uploaded) if row is None else row for row in device_rows]
                fields[name] = torch.stack(rows)
        tensors = {key: fields[name] for key, name in self._roles.items()}
        return self.to_device(host_batch.regions) | tensors


def _get_device_row(row: Chunk | Tensor) -> Tensor | None:
    return row if isinstance(row, Tensor) and not row.is_cpu else None


def _list_region_blocks(cache: Cache) -> list[CacheField]:
    """List the fields of region samples. Skipping an unreadable one would change the run."""
    unreadable = [name for name in cache.unreadable_fields if name.startswith("crops.")]
    if unreadable:
        raise CacheError(cache.unreadable_fields[unreadable[0]])
    return cache.list_region_fields(cache.get_field("crops").name)


def _find_activations(cache: Cache, recipe: Recipe, indices: Sequence[int]) -> CacheField | None:
    """Return the activations if `indices` all have them and `recipe` can start at their block."""
    field = cache.fields.get(ACTIVATIONS_FIELD)
    if field is None or not set(cache.list_missing_shards(field)).isdisjoint(indices):
        return None
    return field if field.details["block"] <= get_max_start_block(recipe) else None


def _read_source_infos(
    cache: Cache, indices: Sequence[int]
) -> tuple[dict[str, str], dict[str, Size]]:
    hashes, sizes = {}, {}
    for infos in cache.map_shards(cache.get_shard_source_infos, indices):
        for info in infos or ():
            if info.sha256 and not info.skipped:
                hashes[info.id] = info.sha256
                sizes[info.id] = info.width, info.height
    return hashes, sizes
