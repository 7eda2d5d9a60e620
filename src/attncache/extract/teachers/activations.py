"""The output of the student's frozen blocks, which is the input of its first trained block."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from attncache.cache.manifest import FieldKind
from attncache.core.errors import AttncacheError
from attncache.core.settings import Recipe
from attncache.extract.teachers.base import Canvas, TeacherConfig
from attncache.extract.teachers.vit import VitTeacher
from attncache.models.vit import Vit, build_trunk


class ActivationsConfig(TeacherConfig):
    trained_blocks: PositiveInt
    """The field serves runs whose `train.blocks` is at most this."""


class ActivationsTeacher(VitTeacher):
    settings = ActivationsConfig
    bf16_by_default = True  # as training would compute these blocks

    def __init__(
        self, name: str, config: ActivationsConfig, recipe: Recipe, device: torch.device
    ) -> None:
        super().__init__(name, config, recipe, device)
        self._recipe["student"] = recipe.student.get_frozen_settings()
        self.model = Vit(recipe.student, "student", recipe.student.projection)
        trunk = self.model.trunk
        self.block = len(trunk.blocks) - config.trained_blocks
        if self.block < 1:
            raise AttncacheError(
                f"{self.section}.trained_blocks = {config.trained_blocks} leaves none of the "
                f"student's {len(trunk.blocks)} blocks frozen. Lower it, or omit this teacher."
            )
        del trunk.blocks[self.block :]
        self.setup_vit()
        shape = (self.model.num_prefix_tokens + self.view.grid**2, trunk.embed_dim)
        sha256 = self.model.weights_sha256
        self.field = self.describe_field("activations", shape, sha256, block=self.block)

    @classmethod
    def estimate_field_sizes(
        cls, name: str, config: Any, recipe: Recipe, ids: Sequence[str], samples: Sequence[range]
    ) -> dict[str, tuple[FieldKind, float]]:
        trunk = build_trunk(recipe.student, "student")
        tokens = trunk.num_prefix_tokens + recipe.view.grid**2
        return {name: ("activations", tokens * trunk.embed_dim)}

    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        """Return (B, prefix + N, C) tokens, with the class and register tokens first."""
        return self.model.forward_tokens(self.preprocess_inputs(inputs), self.block)
