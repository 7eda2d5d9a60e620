"""Teacher that caches SegFix offsets, one byte per source pixel, for use with any student."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from attncache.cache.manifest import CacheField, FieldKind
from attncache.core.settings import RANDOM_WEIGHTS, Recipe
from attncache.data.image import DecodedImage
from attncache.extract.teachers.base import Teacher, TeacherConfig
from attncache.methods.segfix import network
from attncache.models.weights import hash_tensors
from attncache.runtime.device import fork_seeded_rng

ASSUMED_PIXELS = 2**20
"""Pixel count per image, for size estimates that decode no image."""


class SegFixConfig(network.InferenceConfig, TeacherConfig):
    weights: str
    """A run of `segfix train`."""


class SegFixTeacher(Teacher):
    settings = SegFixConfig

    def __init__(
        self, name: str, config: SegFixConfig, recipe: Recipe, device: torch.device
    ) -> None:
        super().__init__(name, config, recipe, device)
        if config.weights == RANDOM_WEIGHTS:
            with fork_seeded_rng(device, "segfix"):
                model = network.SegFixModel(network.NetworkConfig()).eval()
            model.weights_sha256 = hash_tensors(model.state_dict())
            details = {"random_weights": True}
        else:
            model = network.load_segfix(config.weights)
            details = network.build_training_record(model.saved)
        self.model, self.config = model.to(device), config
        self.field = CacheField(
            name=name,
            kind="offsets",
            dtype="uint8",
            shape=(None, None),
            recipe=self._recipe,
            weights_sha256=model.weights_sha256,
            details=details,
        )

    @classmethod
    def estimate_field_sizes(
        cls, name: str, config: Any, recipe: Recipe, ids: Sequence[str], samples: Sequence[range]
    ) -> dict[str, tuple[FieldKind, float]]:
        return {name: ("offsets", ASSUMED_PIXELS)}

    def prepare(self, decoded: DecodedImage) -> Image.Image:
        return decoded.image

    def compute(self, inputs: Sequence[Image.Image]) -> Sequence[Tensor]:
        """Return uint8 (H, W) offsets for each of `inputs`."""
        predictions = (self.model.predict_offsets(image, self.config) for image in inputs)
        return [torch.from_numpy(prediction.offsets) for prediction in predictions]
