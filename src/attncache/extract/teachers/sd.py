"""Stable Diffusion's self-attention at one noise level, fused over heads as in CLIPer."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, JsonValue, NonNegativeInt
from torch import Tensor

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.io.hashing import generate_random_uint64
from attncache.core.refine import normalise_rows
from attncache.core.settings import Recipe
from attncache.extract.teachers.attention import compute_attention, pool_attention, pool_keys
from attncache.extract.teachers.base import Canvas, DenseTeacher, TeacherConfig
from attncache.models.vit import Normalise
from attncache.runtime.compiling import compile_modules
from attncache.runtime.device import autocast, upload_arrays
from attncache.runtime.kernels import freeze_for_inference, use_tiled_attention

EPSILON = 1e-5
_VAE_FLOPS_PER_PIXEL = 4e6


class SdConfig(TeacherConfig):
    weights: str
    size: int = Field(ge=64, le=2048, multiple_of=8)
    timestep: NonNegativeInt
    seed: NonNegativeInt
    layers: list[int]
    indexing: Literal["interleaved", "self"]
    threshold: float = Field(ge=0, lt=1)
    fusion: Literal["chain", "mean"]
    options: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)


class _AllCapturedError(Exception):
    """Exits the UNet's forward pass after the last required layer."""


class StableDiffusionTeacher(DenseTeacher):
    settings = SdConfig

    def __init__(self, name: str, config: SdConfig, recipe: Recipe, device: torch.device) -> None:
        # diffusers and transformers take seconds to import, so import them only for this teacher.
        from attncache.extract.teachers.sd_models import load_diffusion

        super().__init__(name, config, recipe, device)
        self.config, self.side = config, config.size
        models = load_diffusion(config.weights, config.options, self.section)
        if config.timestep >= (limit := len(models.alphas_cumprod)):
            raise AttncacheError(f"{self.section}.timestep = {config.timestep} must be < {limit}.")
        self.alpha = float(models.alphas_cumprod[config.timestep])
        self.timestep = torch.tensor([config.timestep], device=device)
        self.prompt = models.empty_prompt.to(device)
        self.unet, self.vae = models.unet, models.vae
        self.patch = 2 ** (len(self.vae.config.block_out_channels) - 1)
        # The autoencoder's activations can exceed fp16's range, so it never runs in fp16.
        self.vae_dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        self.setup_model(self.unet)
        freeze_for_inference(self.vae, device, self.vae_dtype)
        self.normalise = Normalise([0.5] * 3, [0.5] * 3).to(device)
        self.layers = self._resolve_layer_names()
        self.field = self.describe_attention(models.sha256, self.layers)
        if device.type != "cpu":
            self.flops_per_image = _VAE_FLOPS_PER_PIXEL * self.side**2

    def compile_model(self, batch_size: int) -> None:
        """Fuse the autoencoder's group norms, which read full-resolution fp32 maps."""
        stages = self.vae.encoder.down_blocks
        compile_modules(resnet for stage in stages for resnet in stage.resnets)

    def compute(self, inputs: Sequence[Canvas]) -> Tensor:
        """Return (B, N, N) attention."""
        with autocast(self.device, self.vae_dtype), use_tiled_attention(self.device):
            posterior = self.vae.encode(self.normalise(self.upload_canvases(inputs))).latent_dist
        noise = [self.sample_noise(each.image_id, posterior.mean.shape[1:]) for each in inputs]
        latents = posterior.mean.float() * self.vae.config.scaling_factor
        scaled_noise = (1 - self.alpha) ** 0.5 * upload_arrays(noise, self.device)
        queries, keys = self._capture_projections(self.alpha**0.5 * latents + scaled_noise)

        fuse = fuse_by_product if self.config.fusion == "chain" else fuse_by_mean
        native_grid = Grid(*latents.shape[2:])
        while native_grid.tokens > queries.shape[2]:  # each stage of the UNet halves the latents
            native_grid = Grid(math.ceil(native_grid.h / 2), math.ceil(native_grid.w / 2))
        fused = []
        with autocast(self.device):
            for image_queries, image_keys in zip(queries, keys, strict=True):
                maps = map(compute_attention, image_queries, image_keys)  # lazily, head by head
                heads = (sharpen_attention(head, self.config.threshold) for head in maps)
                fused.append(fuse(heads, native_grid, inputs[0].grid))
        return torch.stack(fused)

    def sample_noise(self, image_id: str, shape: Sequence[int]) -> NDArray[np.float32]:
        """Sample Gaussian noise of `shape` that depends only on the seed and `image_id`."""
        words = generate_random_uint64(2 * math.prod(shape), "noise", self.config.seed, image_id)
        u, v = ((words >> 12) + 0.5).reshape(2, *shape) / 2**52
        noise = np.sqrt(-2 * np.log(u)) * np.cos(2 * np.pi * v)  # Box and Muller's transform
        return noise.astype(np.float32)

    def _capture_projections(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, heads, T, d) queries and keys, with the layers' heads in recipe order."""
        captured: dict[str, list[Tensor]] = {}

        def capture_layer(name: str, attn: Any, arguments: tuple[Tensor, ...]) -> None:
            projected = (attn.to_q(arguments[0]), attn.to_k(arguments[0]))
            captured[name] = [x.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for x in projected]
            if len(captured) == len(self.layers):
                raise _AllCapturedError

        with ExitStack() as hooks, use_tiled_attention(self.device), suppress(_AllCapturedError):
            for name in self.layers:
                module, hook = self.unet.get_submodule(name), partial(capture_layer, name)
                hooks.enter_context(module.register_forward_pre_hook(hook))
            self.unet(latents, self.timestep, self.prompt.expand(len(latents), -1, -1))

        if len({q.shape[2:] for q, _ in captured.values()}) > 1:
            raise AttncacheError(
                f"{self.section}.layers = {self.config.layers} selects different resolutions, "
                f"which cannot be fused: {', '.join(self.layers)}. Choose layers of one block."
            )
        queries, keys = zip(*(captured[name] for name in self.layers), strict=True)
        return torch.cat(queries, 1), torch.cat(keys, 1)

    def _resolve_layer_names(self) -> list[str]:
        suffixes = (".attn1", ".attn2") if self.config.indexing == "interleaved" else (".attn1",)
        all_names = [
            name
            for stage in ("down_blocks", "mid_block", "up_blocks")  # the order in which they run
            for name, _ in getattr(self.unet, stage).named_modules(prefix=stage)
            if name.endswith(suffixes)
        ]
        names = [all_names[i] for i in self.resolve_layers(self.config.layers, len(all_names))]
        if not all(name.endswith(".attn1") for name in names):
            raise AttncacheError(
                f"{self.section}.layers = {self.config.layers} selects cross-attention. With "
                "indexing = interleaved, self-attention has the even indices."
            )
        return names


def sharpen_attention(head: Tensor, threshold: float) -> Tensor:
    """Sharpen the (T, T) map `head` in place, as CLIPer does.

    Scale each column by its maximum, zero the values below `threshold`, and renormalise rows. An
    all-zero row attends to itself.
    """
    head /= head.amax(0) + EPSILON
    head.masked_fill_(head < threshold, 0)
    sums = head.sum(1, keepdim=True)
    head /= sums + EPSILON
    head.diagonal().add_(sums[:, 0] == 0)
    return head


def fuse_by_product(heads: Iterable[Tensor], source: Grid, target: Grid) -> Tensor:
    """Row-normalise(P·M₁·M₂⋯·Pᵀ). From the left, so that each product has only N rows."""
    heads = iter(heads)
    product = pool_keys(next(heads).mT, source, target).mT
    for head in heads:
        product = product @ head
    return normalise_rows(pool_keys(product, source, target))


def fuse_by_mean(heads: Iterable[Tensor], source: Grid, target: Grid) -> Tensor:
    """Row-normalise(P·(M₁ + M₂ + ⋯)·Pᵀ)."""
    heads = iter(heads)
    total = next(heads)
    for head in heads:
        total += head
    return pool_attention(total, source, target)
