"""The untrained student's dense features, which lie in the space of its text embeddings."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from attncache.cache.manifest import FieldKind
from attncache.core.geometry import Grid
from attncache.core.settings import AttentionMode, Recipe, make_optional_field
from attncache.extract.teachers.base import Canvas, TeacherConfig
from attncache.extract.teachers.ensemble import Ensemble, EnsembleConfig
from attncache.extract.teachers.vit import VitTeacher, compile_vit
from attncache.models.student import VitStudent, get_dense_width


class ClipConfig(TeacherConfig):
    """Configures the last block separately, so that the student's can vary on one cache."""

    attention: AttentionMode
    attention_scale: PositiveFloat
    window_stride: PositiveInt | None = make_optional_field(None)
    """Use sliding windows of the model's native size, at most this many tokens apart."""
    ensemble: EnsembleConfig | None = make_optional_field(None)


class DenseClipTeacher(VitTeacher):
    settings = ClipConfig
    model: VitStudent

    def __init__(self, name: str, config: ClipConfig, recipe: Recipe, device: torch.device) -> None:
        super().__init__(name, config, recipe, device)
        self._recipe["student"] = recipe.student.get_frozen_settings()
        last_block = config.model_dump(include={"attention", "attention_scale"})
        self.model = VitStudent(recipe.student.model_copy(update=last_block))
        self.setup_vit()
        self.stride = config.window_stride
        self.ensemble: Ensemble | None = None
        details: dict[str, Any] = {}
        if config.ensemble:
            setting = f"{self.section}.ensemble"
            self.ensemble = Ensemble(config.ensemble, recipe.student, setting, device, self.dtype)
            self.setup_model(self.ensemble)
            details["ensemble"] = self.ensemble.details
        shape = (self.view.grid**2, get_dense_width(recipe.student))
        self.field = self.describe_field("features", shape, self.model.weights_sha256, **details)

    @classmethod
    def estimate_field_sizes(
        cls, name: str, config: Any, recipe: Recipe, ids: Sequence[str], samples: Sequence[range]
    ) -> dict[str, tuple[FieldKind, float]]:
        return {name: ("features", recipe.view.grid**2 * get_dense_width(recipe.student))}

    def compile_model(self, batch_size: int) -> None:
        super().compile_model(batch_size)
        if self.ensemble and self.device.type != "cpu":
            compile_vit(self.ensemble.model, batch_size, self.device)

    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        """Return (B, N, C) features, of unit length with windows or an ensemble, else raw."""
        images, grid = self.upload_canvases(inputs), inputs[0].grid
        pixels = self.model.normalise(images)
        if self.stride is None:
            dense = self.model(pixels).dense
        else:
            dense = self._compute_windowed(pixels, grid, self.stride)
        if self.ensemble is None:
            return dense
        return self.ensemble(normalize(dense.float(), dim=-1), images, grid)

    def _compute_windowed(self, pixels: Tensor, grid: Grid, stride: int) -> Tensor:
        native = Grid(*self.model.trunk.patch_embed.grid_size)
        total = torch.zeros(len(pixels), *grid, self.field.shape[1] or 0, device=self.device)
        slices = [
            (rows, columns)
            for rows in compute_window_slices(grid.h, native.h, stride)
            for columns in compute_window_slices(grid.w, native.w, stride)
        ]
        patches = pixels.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        windows = torch.cat([patches[:, :, rows, :, columns] for rows, columns in slices])
        dense = normalize(self.model(windows.flatten(4).flatten(2, 3)).dense.float(), dim=-1)
        for (rows, columns), features in zip(slices, dense.split(len(pixels)), strict=True):
            total[:, rows, columns] += features.unflatten(1, (rows.stop - rows.start, -1))
        return normalize(total.flatten(1, 2), dim=-1)


def compute_window_slices(length: int, window: int, stride: int) -> list[slice]:
    """Cover `length` with the fewest evenly spaced windows that start at most `stride` apart."""
    window = min(window, length)
    gap_count = math.ceil((length - window) / min(stride, window))
    starts = (round(i * (length - window) / max(gap_count, 1)) for i in range(gap_count + 1))
    return [slice(start, start + window) for start in starts]
