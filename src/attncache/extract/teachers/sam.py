"""SAM's attention: the mean over the heads of its global blocks.

The weights and layers are segment-anything's. `sam_blocks` computes the attention, as the library
builds all heads' scores at once (1 GiB per global block) and offers no way to read them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field, JsonValue
from segment_anything import sam_model_registry
from segment_anything.modeling.image_encoder import ImageEncoderViT
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid, Pixels, Size, needs_reduction
from attncache.core.settings import Recipe
from attncache.data.image import DecodedImage
from attncache.extract.teachers import sam_blocks
from attncache.extract.teachers.attention import pool_attention
from attncache.extract.teachers.base import Canvas, DenseTeacher, TeacherConfig
from attncache.extract.teachers.resizing import get_image_tensor, resize_vectorised
from attncache.models import weights
from attncache.models.vit import Normalise
from attncache.runtime.compiling import compile_graph, estimate_forward_flops

_MIN_VECTORISED_SIDE = 512
"""Below this input size Pillow is fast enough, so its exact values are used."""
_FROM_TRANSFORMERS = [
    (r"^neck\.conv1", "neck.0"),
    (r"^neck\.layer_norm1", "neck.1"),
    (r"^neck\.conv2", "neck.2"),
    (r"^neck\.layer_norm2", "neck.3"),
    (r"^layers", "blocks"),
    (r"layer_norm", "norm"),
    (r"^patch_embed\.projection", "patch_embed.proj"),
]


class SamConfig(TeacherConfig):
    model: Literal["vit_b", "vit_l", "vit_h"]
    weights: str
    layers: list[int] | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)


def load_encoder(config: SamConfig, setting: str) -> tuple[Any, str]:
    """Return segment-anything's image encoder for `config`, and the hash of its weights."""

    def build_encoder() -> nn.Module:
        if not config.options:
            return sam_model_registry[config.model]().image_encoder
        norm = partial(nn.LayerNorm, eps=1e-6)
        return ImageEncoderViT(norm_layer=norm, use_rel_pos=True, **config.options)

    def convert_state(state: weights.StateDict) -> weights.StateDict:
        state = weights.strip_prefix(state, "image_encoder.", "vision_encoder.")
        return weights.rename_keys(state, _FROM_TRANSFORMERS)

    encoder = weights.build_uninitialised_model(build_encoder, setting)
    return encoder, weights.load_weights(encoder, config.weights, setting, convert_state)


class SamTeacher(DenseTeacher):
    settings = SamConfig
    bf16_by_default = True
    gpu_batch_size = 16

    def __init__(self, name: str, config: SamConfig, recipe: Recipe, device: torch.device) -> None:
        super().__init__(name, config, recipe, device)
        self.encoder, weights_sha256 = load_encoder(config, self.section)
        blocks = self.encoder.blocks
        global_layers = [layer for layer, block in enumerate(blocks) if block.window_size == 0]
        layers = global_layers if config.layers is None else config.layers
        self.layers = sorted(self.resolve_layers(layers, len(blocks)))
        if not set(self.layers) <= set(global_layers):
            raise AttncacheError(
                f"{self.section}.layers = {layers} selects a windowed block. "
                f"Choose among the global blocks {global_layers}."
            )
        del blocks[self.layers[-1] + 1 :]
        for block in blocks:
            sam_blocks.register_position_tables(block, self.dtype)
        self.setup_model(self.encoder)
        self.normalise = Normalise(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD).to(device)
        self.side, self.patch = self.encoder.img_size, self.encoder.patch_embed.proj.stride[0]
        self.flops_per_image = estimate_forward_flops(blocks, (self.side // self.patch) ** 2)
        self._compiled_window_blocks: dict[int, Callable[..., Tensor]] = {}
        self._finish_block = sam_blocks.finish_block
        names = [f"blocks.{layer}" for layer in self.layers]
        self.field = self.describe_attention(weights_sha256, names)

    def compile_model(self, batch_size: int) -> None:
        dynamic = self.device.type != "cpu"
        graph = compile_graph(sam_blocks.run_window_block, dynamic=dynamic)
        batch_sizes = range(1, batch_size + 1) if dynamic else [batch_size]
        self._compiled_window_blocks = dict.fromkeys(batch_sizes, graph)
        if dynamic:
            self._finish_block = compile_graph(sam_blocks.finish_block, dynamic=True)

    def resize_input(self, decoded: DecodedImage, size: Size) -> Pixels:
        if self.side < _MIN_VECTORISED_SIDE or needs_reduction(decoded.image.size, size):
            return super().resize_input(decoded, size)
        return resize_vectorised(get_image_tensor(decoded), size).numpy()

    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        """Return (B, N, N) attention. An unpadded image uses each position table's top left."""
        x = self.encoder.patch_embed(self.normalise(self.upload_canvases(inputs)))
        native_grid = Grid(*x.shape[1:3])
        x = (x + self.encoder.pos_embed[:, : native_grid.h, : native_grid.w]).flatten(0, 2)
        total = torch.zeros(len(inputs), native_grid.tokens, native_grid.tokens, device=self.device)
        *earlier, last = self.encoder.blocks
        indices = {
            window: sam_blocks.build_window_indices(len(inputs), native_grid, window, self.device)
            for window in {block.window_size for block in earlier} - {0}
        }
        run_windows = self._compiled_window_blocks.get(len(inputs), sam_blocks.run_window_block)
        for layer, block in enumerate(earlier):
            if block.window_size:
                x = run_windows(block, x, indices[block.window_size])
            else:
                maps = total if layer in self.layers else torch.zeros_like(total)
                attended = sam_blocks.run_global_attention(block, x, native_grid, maps)
                assert attended is not None
                x = self._finish_block(block, x, attended)
        sam_blocks.run_global_attention(last, x, native_grid, total, values=False)
        return pool_attention(total, native_grid, inputs[0].grid)
