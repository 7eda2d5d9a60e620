"""Base loader for the tasks that train on segmentation masks."""

from abc import abstractmethod
from typing import Any

import torch
from numpy.random import Generator, default_rng
from PIL import Image

from attncache.core.errors import AttncacheError
from attncache.core.grouping import group_indices
from attncache.core.io.hashing import generate_random_uint64
from attncache.core.settings import Orientation, TrainConfig
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import Labels
from attncache.data.sampler import BatchRequest
from attncache.methods.sample_cache import SampleCache
from attncache.train.batch import Batch, Sample
from attncache.train.loader import BatchLoader

_DecodedPair = tuple[Image.Image, Labels]


class LabelledLoader(BatchLoader):
    """Decodes a benchmark's images and masks, which subclasses augment into samples."""

    def __init__(
        self,
        data: SegmentationDataset,
        orientation: Orientation,
        train: TrainConfig,
        device: torch.device,
    ) -> None:
        if train.blocks or train.head_rate or train.recompute_activations:
            raise AttncacheError(
                "train.blocks, train.head_rate and train.recompute_activations do not apply to "
                "this task. Remove them; to save memory, lower --micro-batch."
            )
        self.dataset, self.orientation = data, orientation
        self.seed, self.device = train.seed, device
        self._samples = {sample.name: sample for sample in data.samples}
        # Pillow stores RGB in 4 bytes per pixel.
        self._decoded = SampleCache[_DecodedPair](lambda pair: 4 * pair[1].size + pair[1].nbytes)
        self.id_groups = [list(self._samples)]
        self.identity: dict[str, Any] = {"labelled": data.summary.digest}
        hashes = zip(self._samples, data.summary.image_hashes, strict=True)
        self.image_hashes = {name: sha256 for name, sha256 in hashes if sha256}

    @abstractmethod
    def augment_sample(self, image: Image.Image, labels: Labels, rng: Generator) -> Sample:
        """Return one augmented sample, without modifying `image` or `labels`."""

    def load_batch(self, request: BatchRequest) -> Batch | list[Batch]:
        """Load `request` as one batch, or as one batch per image shape."""
        samples = [self._load_sample(name, request.epoch) for name in request.ids]
        groups = group_indices(sample["image"].shape for sample in samples).values()
        batches = [self.collate_samples([samples[i] for i in group]) for group in groups]
        return batches[0] if len(batches) == 1 else batches

    def _load_sample(self, name: str, epoch: int) -> Sample:
        rng = default_rng(generate_random_uint64(2, "view", self.seed, name, epoch))
        return self.augment_sample(*self._decoded.get_sample(name, self._decode_pair), rng)

    def _decode_pair(self, name: str) -> _DecodedPair:
        decoded, labels = self.dataset.load_sample(self._samples[name], self.orientation)
        return decoded.image, labels
