"""The interface between the training loop and its data, cached or live."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from types import MappingProxyType
from typing import Any

import torch

from attncache.cache.manifest import CacheField
from attncache.core.geometry import Grid
from attncache.data.sampler import BatchRequest, IdGroups
from attncache.runtime.device import stack_arrays
from attncache.runtime.prefetch import prefetch_map
from attncache.train.batch import Batch, Sample, map_tensors


class BatchLoader(ABC):
    """Loads batches: `load_batch` runs in worker threads, and `finalize_batch` in the step."""

    id_groups: IdGroups
    region_sample_count: int | None = None
    """Per image, for the tasks that use regions."""
    fields: Mapping[str, CacheField] = MappingProxyType({})
    """The cached fields that hold the targets."""
    activations: CacheField | None = None
    """The cached input of one of the student's blocks, if batches have it in place of images."""
    device: torch.device
    identity: dict[str, Any]
    """Digests that identify the data."""
    image_hashes: Mapping[str, str] = MappingProxyType({})
    """The SHA-256 of each image's file, by its id."""
    grids: Mapping[str, Grid] = MappingProxyType({})
    """The token grid of each image id, for the tasks that have one."""
    extraction_seconds: Mapping[str, float] = MappingProxyType({})
    """The extraction time of each of `fields`, if it was recorded."""
    excluded_shards: Sequence[int] = ()
    bytes_per_image: int | None = None

    @abstractmethod
    def load_batch(self, request: BatchRequest) -> Any: ...

    def finalize_batch(self, loaded: Any) -> Batch | list[Batch]:
        """Move `loaded` to the device, as one batch or as a list with one per shape."""
        if isinstance(loaded, list):
            return [self.to_device(batch) for batch in loaded]
        return self.to_device(loaded)

    def read_batch(self, request: BatchRequest) -> Batch | list[Batch]:
        """Load `request` and move it to the device, without prefetching."""
        return self.finalize_batch(self.load_batch(request))

    def to_device[B: Batch](self, loaded: B) -> B:
        return map_tensors(loaded, lambda tensor: tensor.to(self.device, non_blocking=True))

    def prefetch_batches(
        self, requests: Iterable[BatchRequest], workers: int
    ) -> AbstractContextManager[Iterator[Any]]:
        batches = prefetch_map(self.load_batch, requests, workers=workers, prefetch_count=workers)
        return closing(batches)

    def collate_samples(self, samples: Sequence[Sample]) -> Batch:
        return {name: stack_arrays([s[name] for s in samples], self.device) for name in samples[0]}
