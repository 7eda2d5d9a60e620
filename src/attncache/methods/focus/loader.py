"""FOCUS batch loader: images, masks and, for a cached recipe, DINOv2 features."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from attncache.cache.reader import Cache
from attncache.core import geometry
from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.io.hashing import hash_json
from attncache.data.image import DecodedImage, hash_file, open_image
from attncache.data.sampler import BatchRequest
from attncache.methods.focus import masks
from attncache.methods.focus.config import FocusRecipe
from attncache.methods.focus.inputs import augment_pair, build_model_inputs, build_target_masks
from attncache.methods.focus.masks import BinaryMask, MaskPair
from attncache.methods.sample_cache import SampleCache
from attncache.runtime.prefetch import map_with_progress
from attncache.train.batch import Batch, Sample
from attncache.train.loader import BatchLoader

logger = logging.getLogger(__name__)


class _PairInfo(NamedTuple):
    pair: MaskPair
    image_sha256: str
    mask_sha256: str | None
    empty: bool
    resized: bool


class FocusLoader(BatchLoader):
    def __init__(
        self, pairs: Mapping[str, MaskPair], recipe: FocusRecipe, device: torch.device
    ) -> None:
        """Validate all `pairs` first, so that an invalid one fails before extraction."""
        self.pairs, self.recipe, self.device = pairs, recipe, device
        self.id_groups = [list(pairs)]
        infos = self._validate_pairs()
        hashes = [[info.image_sha256, info.mask_sha256] for info in infos]
        self.identity = {"pairs": hash_json([list(pairs), hashes])}
        self.image_hashes = dict(zip(pairs, (info.image_sha256 for info in infos), strict=True))
        self.cache: Cache | None = None
        self._samples = SampleCache[Sample](lambda sample: sum(x.nbytes for x in sample.values()))

    def attach_cache(self, cache: Cache) -> None:
        """Add features from `cache`, which must hold these images under the same ids."""
        self.cache, self.fields = cache, {"dino": cache.get_field("dino")}
        if (seconds := cache.get_extraction_seconds("dino")) is not None:
            self.extraction_seconds = {"dino": seconds * len(self.pairs) / len(cache)}

    def load_batch(self, request: BatchRequest) -> Batch:
        load = partial(self._load_sample, epoch=request.epoch)
        if not self.recipe.augment:  # samples are the same in every epoch
            load = partial(self._samples.get_sample, load=load)
        return self.collate_samples([load(image_id) for image_id in request.ids])

    def _load_sample(self, image_id: str, epoch: int) -> Sample:
        recipe, size, pair = self.recipe, self.recipe.model.size, self.pairs[image_id]
        decoded, target = self._read_pair(pair)
        target = masks.resize_ground_truth(pair, target, decoded.image.size)
        mask = Image.fromarray(target * np.uint8(255))
        if recipe.augment:
            key = ("augment", recipe.train.seed, image_id, epoch)
            image, mask = augment_pair(decoded.image, mask, size, *key, **recipe.augment.to_dict())
            pixels = np.asarray(image)
        else:
            pixels = geometry.resize_longest_side(decoded.image, size)
            mask = mask.resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
        sample = build_model_inputs(pixels, (size, size), recipe.canny)
        sample["masks"] = build_target_masks(mask, (size, size))
        if self.cache is not None:
            sample["dino"] = self.cache.read("dino", image_id)
        return sample

    def _read_pair(self, pair: MaskPair) -> tuple[DecodedImage, BinaryMask]:
        orientation = self.recipe.view.orientation
        return open_image(pair.file, orientation), masks.read_ground_truth(pair.mask, orientation)

    def _validate_pairs(self) -> list[_PairInfo]:
        def validate_pair(pair: MaskPair) -> _PairInfo:
            decoded, target = self._read_pair(pair)
            shape = masks.resize_ground_truth(pair, target, decoded.image.size).shape
            resized = shape != target.shape
            return _PairInfo(pair, decoded.sha256, hash_file(pair.mask), not target.any(), resized)

        pairs, workers = list(self.pairs.values()), self.recipe.train.workers
        infos = list(map_with_progress(validate_pair, pairs, "Checking", "pairs", workers=workers))
        empty = [info.pair.mask for info in infos if info.empty]
        if len(empty) == len(infos):
            raise AttncacheError(
                f"All masks are empty (first: {empty[0]}). Save the foreground as white."
            )
        if empty:
            count = format_count(len(empty), "empty mask")
            logger.warning("Training on %s (first: %s) as background only.", count, empty[0])
        if resized := [info.pair.mask for info in infos if info.resized]:
            count = format_count(len(resized), "mask")
            logger.warning("Resized %s to the image size (first: %s).", count, resized[0])
        return infos
