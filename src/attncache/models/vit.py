"""Load timm's EVA, CLIP and standard vision transformers, and run them block by block."""

from collections.abc import Callable, Sequence
from typing import Any

import timm
import torch
from timm.layers import AttentionPoolLatent, resample_abs_pos_embed
from timm.models.eva import EvaBlock
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.settings import VitConfig
from attncache.models.checkpoint_conversion import convert_to_timm
from attncache.models.weights import StateDict, build_uninitialised_model, load_weights
from attncache.runtime.compiling import compile_graph, mark_token_axes
from attncache.runtime.kernels import use_tiled_attention


class Normalise(nn.Module):
    """Convert uint8 (B, H, W, 3) images to a model's normalised fp32 (B, 3, H, W) input."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.permute(0, 3, 1, 2) - self.mean) / self.std


def build_trunk(config: VitConfig, setting: str, projection: int = 0) -> Any:
    """Build the uninitialised timm model of `config`, with a head of width `projection`."""
    if not timm.is_model(config.model):
        raise AttncacheError(f"{setting}.model = {config.model!r} is not in timm.list_models().")
    # Options can come from a model file, and these would make timm read other files.
    if keys := [key for key in config.options if key.startswith(("pretrained", "checkpoint"))]:
        raise AttncacheError(f"{setting}.options.{keys[0]} is not allowed. Use {setting}.weights.")
    options = {**config.options, "num_classes": projection, "dynamic_img_size": True}
    trunk = build_uninitialised_model(lambda: timm.create_model(config.model, **options), setting)
    if (
        not hasattr(trunk, "attn_pool")
        or not isinstance(trunk.attn_pool, AttentionPoolLatent | None)
        or any(type(block) not in (Block, EvaBlock) for block in trunk.blocks)
    ):
        raise AttncacheError(
            f"{setting}.model = {config.model!r} is not supported. Choose a pre-norm timm ViT, "
            "such as those of CLIP, SigLIP, EVA02 or DINO."
        )
    return trunk


class Vit(nn.Module):
    """A frozen timm trunk that runs at any input size and can stop at any block."""

    recompute_activations = False
    """Gradient checkpointing: keep only each block's input for the backward pass."""

    def __init__(
        self, config: VitConfig, setting: str, projection: int = 0, *, pretrained: bool = True
    ) -> None:
        """Load `config.weights` if `pretrained`. `projection` is the head width; 0 drops it."""
        super().__init__()

        def convert_state(state: StateDict) -> StateDict:
            state = convert_to_timm(state)
            return {k: v for k, v in state.items() if projection or not k.startswith("head.")}

        self.trunk: Any = build_trunk(config, setting, projection)
        self.weights_sha256 = (
            load_weights(self.trunk, config.weights, setting, convert_state) if pretrained else ""
        )
        self.normalise = Normalise(*(self.trunk.pretrained_cfg[key] for key in ("mean", "std")))
        self.patch: int = self.trunk.patch_embed.patch_size[0]
        self.num_prefix_tokens: int = self.trunk.num_prefix_tokens
        """The number of class and register tokens that precede the patches."""
        self._compiled: dict[int, Callable[..., Tensor]] = {}
        self._antialias = False  # as in EVA-CLIP. timm's default changes dense features by 2.5%
        self._grid_tables: dict[tuple[str, Grid], Tensor] | None = None

    def compile_blocks(self, batch_size: int, *, dynamic: bool = False) -> None:
        """Compile one graph for all blocks, for `batch_size` images and, if `dynamic`, any grid."""
        graph = compile_graph(_call_block, dynamic=dynamic)

        def call_dynamic(block: nn.Module, x: Tensor, rotary: dict[str, Tensor]) -> Tensor:
            mark_token_axes(x, 1)
            for table in rotary.values():
                mark_token_axes(table, 0)
            return graph(block, x, rotary)

        self._compiled[batch_size] = call_dynamic if dynamic else graph

    def cache_position_embeddings(self, *, antialias: bool) -> None:
        """Compute the position tables once per grid. They must stay frozen, on one device."""
        self._antialias, self._grid_tables = antialias, {}

    def get_grid(self, pixels: Tensor) -> Grid:
        return Grid(pixels.shape[2] // self.patch, pixels.shape[3] // self.patch)

    def forward_tokens(self, pixels: Tensor, blocks: int) -> Tensor:
        """Return the (B, prefix + N, C) tokens of normalised `pixels` after `blocks` blocks."""
        return self.run_blocks(self._embed_patches(pixels), self.get_grid(pixels), 0, blocks)

    def run_blocks(self, x: Tensor, grid: Grid, start: int, stop: int) -> Tensor:
        """Run the blocks from `start` to `stop` − 1 on the (B, prefix + N, C) tokens `x`."""
        # Calling len(x) would make the batch size static in an export.
        call = self._compiled.get(len(x), _call_block) if self._compiled else _call_block
        rotary = self._get_rope_kwargs(grid)

        def run_block(block: nn.Module, x: Tensor) -> Tensor:
            with use_tiled_attention(x.device):
                return call(block, x, rotary)

        for block in self.trunk.blocks[start:stop]:
            if self.recompute_activations and torch.is_grad_enabled():
                x = checkpoint(run_block, block, x, use_reentrant=False)
            else:
                x = run_block(block, x)
        return x

    def encode_image(self, pixels: Tensor) -> Tensor:
        """Return the unmodified model's (B, C) embedding of normalised (B, 3, H, W) `pixels`."""
        trunk, last = self.trunk, self.trunk.blocks[-1]
        x = self.forward_tokens(pixels, len(trunk.blocks) - 1)
        rotary = self._get_rope_kwargs(self.get_grid(pixels))
        stop = 1 if trunk.global_pool == "token" else None  # only pooled tokens need the MLP
        with use_tiled_attention(x.device):
            attended = last.attn(last.norm1(x), **rotary)[:, :stop]
        x = x[:, :stop] + apply_layer_scale(last, 1, attended)
        x = x + apply_layer_scale(last, 2, last.mlp(last.norm2(x)))
        return trunk.forward_head(trunk.norm(x))

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        trunk, grid = self.trunk, self.get_grid(pixels)
        patches = trunk.patch_embed(pixels).flatten(1, 2)
        positions: Tensor | int = 0  # DINOv3 has only rotary positions
        if trunk.pos_embed is not None:
            positions = self._get_table("positions", grid, self._resample_positions)
        prefix = [token for token in (trunk.cls_token, trunk.reg_token) if token is not None]
        prefix = [token.expand(pixels.shape[0], -1, -1) for token in prefix]
        if trunk.no_embed_class:
            x = torch.cat([*prefix, patches + positions], 1)
        else:
            x = torch.cat([*prefix, patches], 1) + positions
        return trunk.norm_pre(x)

    def _get_rope_kwargs(self, grid: Grid) -> dict[str, Tensor]:
        rope = getattr(self.trunk, "rope", None)
        return {} if rope is None else {"rope": self._get_table("rope", grid, rope.get_embed)}

    def _resample_positions(self, size: tuple[int, ...]) -> Tensor:
        return resample_abs_pos_embed(
            self.trunk.pos_embed,
            new_size=size,
            old_size=self.trunk.patch_embed.grid_size,
            num_prefix_tokens=0 if self.trunk.no_embed_class else self.num_prefix_tokens,
            antialias=self._antialias,
        )

    def _get_table(
        self, name: str, grid: Grid, compute: Callable[[tuple[int, ...]], Tensor]
    ) -> Tensor:
        """Return `compute(grid)`, cached under `name` after `cache_position_embeddings`."""
        if self._grid_tables is None:
            return compute(tuple(grid))
        if (name, grid) not in self._grid_tables:
            with torch.inference_mode(False):  # validation may fill a table that training reads
                self._grid_tables[name, grid] = compute(tuple(grid))
        return self._grid_tables[name, grid]


def _call_block(block: nn.Module, x: Tensor, rotary: dict[str, Tensor]) -> Tensor:
    return block(x, **rotary)


def project_qkv(block: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, heads, T, d) queries, keys and values of `block` for `x`, before RoPE."""
    attn, x = block.attn, block.norm1(x)
    if attn.qkv is None:
        parts = [attn.q_proj(x), attn.k_proj(x), attn.v_proj(x)]
    else:
        fused = attn.qkv(x)
        if getattr(attn, "q_bias", None) is not None:
            fused = fused + torch.cat([attn.q_bias, attn.k_bias, attn.v_bias]).to(fused.dtype)
        parts = fused.chunk(3, -1)
    q, k, v = (part.unflatten(-1, (attn.num_heads, -1)).transpose(1, 2) for part in parts)
    return attn.q_norm(q), attn.k_norm(k), v


def apply_layer_scale(block: Any, branch: int, x: Tensor) -> Tensor:
    """Apply the layer scale of `block` to `x`, the output of `branch` 1 (attention) or 2 (MLP)."""
    if hasattr(block, f"ls{branch}"):
        return getattr(block, f"ls{branch}")(x)
    gamma = getattr(block, f"gamma_{branch}")
    return x if gamma is None else gamma * x


def merge_heads(x: Tensor) -> Tensor:
    """Reshape `x` from (B, heads, T, d) to (B, T, heads·d)."""
    return x.transpose(1, 2).flatten(2)
