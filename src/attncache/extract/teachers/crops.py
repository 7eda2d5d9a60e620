"""The pretrained student's image embeddings of the cells in an image's region samples."""

import copy
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from attncache.cache.manifest import FieldKind
from attncache.core.settings import Recipe
from attncache.data.image import DecodedImage
from attncache.data.regions import Cell, RegionSampler, cells_to_boxes
from attncache.extract.teachers.base import Teacher, TeacherConfig
from attncache.extract.teachers.crop_resizing import CropSpec, prepare_crops, resize_crops
from attncache.extract.teachers.vit import compile_vit
from attncache.models.student import get_dense_width
from attncache.models.vit import Vit
from attncache.runtime.compiling import estimate_forward_flops

CROP_BATCH_SIZE = {"cpu": 8, "cuda": 256}
_BATCHES_PER_RESIZE = {"cpu": 1, "cuda": 12}
"""Resizing on a GPU has a fixed number of kernel launches, which more crops amortise."""
_CELLS_PER_SAMPLE = 12


class CropsConfig(TeacherConfig):
    seed: NonNegativeInt
    max_regions: int = Field(ge=1, le=36)


class CropsTeacher(Teacher):
    """Covers a range of region samples, and stores only the cells that no earlier sample has."""

    settings = CropsConfig
    bf16_by_default = True
    gpu_batch_size = 32

    def __init__(
        self, name: str, config: CropsConfig, recipe: Recipe, device: torch.device
    ) -> None:
        super().__init__(name, config, recipe, device)
        self._recipe["student"] = recipe.student.get_frozen_settings()
        self.region_sampler = RegionSampler(config.seed, config.max_regions)
        self.model = Vit(recipe.student, "student", recipe.student.projection)
        self.setup_model(self.model)
        self.side = self.model.trunk.patch_embed.img_size[0]
        self.width: int = recipe.student.projection or self.model.trunk.embed_dim
        self._set_sample_range(0, recipe.draws)

    @classmethod
    def estimate_field_sizes(
        cls, name: str, config: Any, recipe: Recipe, ids: Sequence[str], samples: Sequence[range]
    ) -> dict[str, tuple[FieldKind, float]]:
        width = get_dense_width(recipe.student)
        regions = RegionSampler(config.seed, config.max_regions)

        def count_values(count: int) -> float:
            return width * fmean(len(regions.list_unique_cells(each, count)) for each in ids)

        counts = {
            each.start: count_values(each.stop) - count_values(each.start) for each in samples
        }
        return {_get_field_name(name, start): ("regions", count) for start, count in counts.items()}

    def select_sample_range(self, start: int, stop: int) -> "CropsTeacher":
        """Return a teacher with the same model for the region samples `start` to `stop` − 1."""
        other = copy.copy(self)
        other._set_sample_range(start, stop)
        return other

    def prepare(self, decoded: DecodedImage) -> list[CropSpec]:
        start, stop = self.sample_range
        earlier = self.region_sampler.list_unique_cells(decoded.id, start)
        cells = self.region_sampler.list_unique_cells(decoded.id, stop)
        return self.render_crops(decoded, cells[len(earlier) :])

    def render_crops(self, decoded: DecodedImage, cells: Sequence[Cell]) -> list[CropSpec]:
        """Build the input of `compute` for `cells` of one image."""
        return prepare_crops(decoded, cells_to_boxes(cells), self.side)

    def compile_model(self, batch_size: int) -> None:
        compile_vit(self.model, CROP_BATCH_SIZE[self.device.type], self.device)

    def compute(self, inputs: Sequence[list[CropSpec]]) -> Sequence[Tensor]:
        """Return unnormalised (cells, C) embeddings for each image of `inputs`."""
        crops = [crop for image in inputs for crop in image]
        embeddings = torch.empty(len(crops), self.width, device=self.device)
        step = CROP_BATCH_SIZE[self.device.type]
        resize_step = _BATCHES_PER_RESIZE[self.device.type] * step
        for start in range(0, len(crops), resize_step):
            squares = resize_crops(crops[start : start + resize_step], self.side, self.device)
            outputs = embeddings[start : start + resize_step]
            for pixels, output in zip(squares.split(step), outputs.split(step), strict=True):
                output.copy_(self.model.encode_image(self.model.normalise(pixels)))
        return embeddings.split([len(image) for image in inputs])

    def _set_sample_range(self, start: int, stop: int) -> None:
        self.sample_range = [start, stop]
        tokens = (stop - start) * _CELLS_PER_SAMPLE * (self.side // self.model.patch) ** 2
        self.flops_per_image = estimate_forward_flops(self.model, tokens)
        name, sha256 = _get_field_name(self.name, start), self.model.weights_sha256
        shape = None, self.width
        self.field = self.describe_field("regions", shape, sha256, name, draws=self.sample_range)


def _get_field_name(teacher: str, first_sample: int) -> str:
    return f"{teacher}.{first_sample}" if first_sample else teacher
