"""DINOv2's patch features: the last layer after its norm, not scaled to unit length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attncache.cache.manifest import FieldKind
from attncache.core.settings import Recipe, VitConfig
from attncache.extract.teachers.base import Canvas, TeacherConfig
from attncache.extract.teachers.vit import VitTeacher
from attncache.models.vit import Vit, build_trunk


class DinoConfig(VitConfig, TeacherConfig):
    pass


class DinoTeacher(VitTeacher):
    settings = DinoConfig
    antialias = True  # as DINOv2 with registers does

    def __init__(self, name: str, config: DinoConfig, recipe: Recipe, device: torch.device) -> None:
        super().__init__(name, config, recipe, device)
        self.model = Vit(config, self.section)
        self.setup_vit()
        shape = (self.view.grid**2, self.model.trunk.embed_dim)
        self.field = self.describe_field("features", shape, self.model.weights_sha256)

    @classmethod
    def estimate_field_sizes(
        cls, name: str, config: Any, recipe: Recipe, ids: Sequence[str], samples: Sequence[range]
    ) -> dict[str, tuple[FieldKind, float]]:
        width = build_trunk(config, f"teachers.{name}").embed_dim
        return {name: ("features", recipe.view.grid**2 * width)}

    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        """Return (B, N, C) features."""
        model = self.model
        tokens = model.forward_tokens(self.preprocess_inputs(inputs), len(model.trunk.blocks))
        return model.trunk.norm(tokens[:, model.num_prefix_tokens :])
