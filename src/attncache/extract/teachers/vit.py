"""The base class of the teachers that run a timm vision transformer over whole images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attncache.extract.teachers.base import Canvas, DenseTeacher
from attncache.models.vit import Vit
from attncache.runtime.compiling import compile_modules, estimate_forward_flops


def compile_vit(model: Vit, batch_size: int, device: torch.device) -> None:
    """Compile the blocks of the frozen `model`.

    On a GPU the batch size varies with the number of images that share a grid, so the graph has
    dynamic shapes. On a CPU it is static, and is used only for batches of `batch_size` inputs.
    """
    if device.type == "cpu":
        model.compile_blocks(batch_size)
    else:
        compile_modules(model.trunk.blocks)


class VitTeacher(DenseTeacher):
    """A teacher whose patch grid is the output grid."""

    model: Vit
    gpu_batch_size = 32
    antialias = False
    """Whether the position table is interpolated with antialiasing."""

    def setup_vit(self) -> None:
        """Move `model` to the device. Call it after deleting any unused blocks."""
        self.model.cache_position_embeddings(antialias=self.antialias)
        self.setup_model(self.model)
        self.patch = self.model.patch
        self.side = self.view.grid * self.patch
        self.flops_per_image = estimate_forward_flops(self.model, self.view.grid**2)

    def compile_model(self, batch_size: int) -> None:
        compile_vit(self.model, batch_size, self.device)

    def preprocess_inputs(self, inputs: Sequence[Canvas]) -> Tensor:
        """Upload `inputs` and normalise them to (B, 3, H, W)."""
        return self.model.normalise(self.upload_canvases(inputs))
