"""The baseline: the libraries' forward passes in eager mode, with their fused attention.

For a fair comparison it shares our data loading, losses, fused optimiser and half-precision
weights, and every teacher stops at its last needed layer. SAM's maps are taken from the softmax
that the library computes anyway, not recomputed in a hook.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from typing import Any
from unittest.mock import patch

import torch
from timm.layers import resample_abs_pos_embed
from timm.models import vision_transformer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attncache.core import geometry
from attncache.core.geometry import Grid
from attncache.core.refine import normalise_rows
from attncache.extract.teachers.attention import pool_attention
from attncache.extract.teachers.base import Canvas, Teacher
from attncache.extract.teachers.dino import DinoTeacher
from attncache.extract.teachers.ijepa import IjepaTeacher
from attncache.extract.teachers.registry import get_teacher_class
from attncache.extract.teachers.sam import SamTeacher
from attncache.extract.teachers.sd import StableDiffusionTeacher
from attncache.models.vit import Vit, project_qkv
from attncache.runtime.device import autocast


@contextmanager
def use_stock_models() -> Iterator[None]:
    """Make `extract` and `train --live` run the stock models."""
    teachers = {"dino": StockDino, "sam": StockSam, "ijepa": StockIjepa, "sd": StockDiffusion}

    def get_stock_class(name: str) -> type[Teacher]:
        return teachers.get(name) or get_teacher_class(name)

    with (
        patch("attncache.extract.teachers.registry.get_teacher_class", get_stock_class),
        patch.object(Vit, "encode_image", lambda model, pixels: model.trunk(pixels)),
        patch("attncache.runtime.kernels._should_tile_attention", lambda device: False),
    ):
        yield


class StockDino(DinoTeacher):
    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        pixels = self.model.normalise(self.upload_canvases(inputs))
        return self.model.trunk.forward_features(pixels)[:, self.model.num_prefix_tokens :]


class StockSam(SamTeacher):
    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        with _SoftmaxRecorder(self.layers, len(inputs)) as recorder, suppress(_StopForwardError):
            images = self.upload_images([geometry.pad_to_square(item.pixels) for item in inputs])
            self.encoder(self.normalise(images))
        # The library requires a square input, so the maps are cropped to the unpadded grid.
        native_grid = Grid(*(length // self.patch for length in inputs[0].pixels.shape[:2]))
        maps = torch.stack(
            [native_grid.crop_attention(x) for x in sum(recorder.maps[1:], recorder.maps[0])]
        )
        return pool_attention(maps, native_grid, inputs[0].grid)


class StockIjepa(IjepaTeacher):
    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        model, maps = self.model, []

        def record_attention(block: Any, arguments: tuple[Tensor, ...]) -> None:
            q, k, _ = project_qkv(block, arguments[0])
            maps.append((q * block.attn.scale @ k.mT).softmax(-1).mean(1).float())
            if len(maps) == len(self.layers):
                raise _StopForwardError

        # Match the position interpolation of I-JEPA's official code.
        resample = partial(resample_abs_pos_embed, antialias=False)
        with ExitStack() as hooks, suppress(_StopForwardError):
            hooks.enter_context(
                patch.object(vision_transformer, "resample_abs_pos_embed", resample)
            )
            for layer in self.layers:
                hooks.enter_context(
                    model.trunk.blocks[layer].register_forward_pre_hook(record_attention)
                )
            model.trunk.forward_features(model.normalise(self.upload_canvases(inputs)))
        return normalise_rows(
            sum(maps[1:], maps[0])[:, model.num_prefix_tokens :, model.num_prefix_tokens :]
        )


class StockDiffusion(StableDiffusionTeacher):
    """Our teacher already runs diffusers' models with hooks. This multiplies the full maps."""

    def compute(self, inputs: Any) -> Tensor:
        with patch(
            "attncache.extract.teachers.sd.fuse_by_product", partial(_multiply_full_maps, self)
        ):
            return super().compute(inputs)


def _multiply_full_maps(
    teacher: StableDiffusionTeacher, heads: Iterable[Tensor], *grids: Grid
) -> Tensor:
    with autocast(teacher.device, teacher.dtype):
        return pool_attention(reduce(Tensor.matmul, heads).float(), *grids)


class _StopForwardError(Exception):
    pass


class _SoftmaxRecorder(TorchFunctionMode):
    """Record the head mean of the softmax in `layers`. Each block calls softmax exactly once."""

    def __init__(self, layers: Sequence[int], batch: int) -> None:
        super().__init__()
        self.layers, self.batch = layers, batch
        self.block = 0
        self.maps: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.softmax:
            if self.block in self.layers:
                self.maps.append(result.unflatten(0, (self.batch, -1)).mean(1).float())
            if self.block == self.layers[-1]:
                raise _StopForwardError
            self.block += 1
        return result
