"""I-JEPA's attention, or DINOv2's: the mean over the heads of chosen blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attncache.core.errors import AttncacheError
from attncache.core.refine import normalise_rows
from attncache.core.settings import Recipe, VitConfig
from attncache.extract.teachers.attention import accumulate_attention, accumulate_attention_batched
from attncache.extract.teachers.base import Canvas, TeacherConfig
from attncache.extract.teachers.vit import VitTeacher
from attncache.models.vit import Vit, project_qkv
from attncache.runtime.kernels import use_tiled_attention


class IjepaConfig(VitConfig, TeacherConfig):
    layers: list[int]


class IjepaTeacher(VitTeacher):
    settings = IjepaConfig

    def __init__(
        self, name: str, config: IjepaConfig, recipe: Recipe, device: torch.device
    ) -> None:
        super().__init__(name, config, recipe, device)
        self.model = Vit(config, self.section)
        trunk = self.model.trunk
        if getattr(trunk, "rope", None) is not None:
            raise AttncacheError(f"{self.section}.model must be a ViT without rotary positions.")
        self.layers = sorted(self.resolve_layers(config.layers, len(trunk.blocks)))
        del trunk.blocks[self.layers[-1] + 1 :]
        self.setup_vit()
        names = [f"blocks.{layer}" for layer in self.layers]
        self.field = self.describe_attention(self.model.weights_sha256, names)

    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        """Return (B, N, N) attention."""
        model, first, last = self.model, self.layers[0], self.layers[-1]
        x = model.forward_tokens(self.preprocess_inputs(inputs), first)
        total = torch.zeros(len(x), x.shape[1], x.shape[1], device=self.device)
        on_cpu = self.device.type == "cpu"
        add_maps = accumulate_attention if on_cpu else accumulate_attention_batched
        for layer, block in enumerate(model.trunk.blocks[first:], first):
            if layer in self.layers:
                add_maps(total, *project_qkv(block, x)[:2])
            if layer != last:
                with use_tiled_attention(self.device):
                    x = block(x)
        return normalise_rows(total[:, model.num_prefix_tokens :, model.num_prefix_tokens :])


class DinoAttentionTeacher(IjepaTeacher):
    antialias = True  # as for its features
