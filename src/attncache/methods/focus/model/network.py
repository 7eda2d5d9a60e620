"""The FOCUS model: DINOv2 (online or cached), the edge enhancer and the decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import interpolate

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.methods.focus.config import FocusRecipe
from attncache.methods.focus.model.decoder import Decoder, QueryPrediction, resize_maps
from attncache.methods.focus.model.edges import BLOCK_GROUP_COUNT, EdgeEnhancer
from attncache.methods.focus.model.interaction import MultiScaleTokens
from attncache.methods.focus.model.pca import PCA_THRESHOLD, compute_principal_component
from attncache.models.vit import Vit, build_trunk

_DINO_SECTION = "teachers.dino"


class FocusModel(nn.Module):
    def __init__(self, recipe: FocusRecipe) -> None:
        super().__init__()
        self.recipe, config = recipe, recipe.model
        self.dino = None if config.cached else _build_dino(recipe)
        trunk = self.dino.trunk if self.dino else build_trunk(recipe.teachers.dino, _DINO_SECTION)
        width = config.dino_width or trunk.embed_dim
        self.narrow = nn.Sequential(nn.Dropout(config.dino_dropout))
        if config.dino_width:
            self.narrow.append(nn.Linear(trunk.embed_dim, width))
        self.edges = EdgeEnhancer(recipe.edges, width, config.drop_path) if recipe.edges else None
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(BLOCK_GROUP_COUNT))
        self.decoder = Decoder(config, width)

    def forward(self, batch: Mapping[str, Tensor]) -> list[QueryPrediction]:
        """Return every decoder layer's prediction; the last is the model's output.

        Args:
            batch: `image` and `edges`, uint8 (B, H, W, 3) with H and W multiples of 32; `extent`,
                (B, 2) unpadded fractions of H and W; and for a cached model `dino`, (B, N, D).
        """
        height, width = batch["image"].shape[1:3]
        finest, edges = self.edges.forward_stem(batch["edges"]) if self.edges else (None, None)
        if self.dino:
            groups, edges = self._run_dino(self.dino, batch["image"], edges)
            last = groups[-1].replace_values(self.dino.trunk.norm(groups[-1].values.detach()))
            groups = [group.replace_values(self.narrow(group.values)) for group in groups]
        else:
            last = MultiScaleTokens(batch["dino"].float(), [(self.recipe.view.grid,) * 2])
            groups = [last.replace_values(self.narrow(last.values))] * BLOCK_GROUP_COUNT

        pyramid = [
            resize_maps(group.to_maps()[0].float(), (height >> level, width >> level))
            for level, group in enumerate(groups, 2)
        ]
        if self.edges and finest is not None and edges:
            enhanced = self.edges.forward_pyramid(finest, edges, groups[-1])
            pyramid = [x + extra for x, extra in zip(pyramid, enhanced, strict=True)]
        pyramid = [norm(x) for norm, x in zip(self.norms, pyramid, strict=True)]
        use_pca = self.recipe.model.pca_mask
        prior = compute_initial_attention(last, batch["extent"]) if use_pca else None
        return self.decoder(pyramid, prior)

    def _run_dino(
        self, dino: Vit, images: Tensor, edges: MultiScaleTokens | None
    ) -> tuple[list[MultiScaleTokens], MultiScaleTokens | None]:
        """Return the patch tokens after each block group, and the final `edges`."""
        scale = self.recipe.view.grid / self.recipe.model.size
        rows, columns = (max(1, round(length * scale)) for length in images.shape[1:3])
        size = (rows * dino.patch, columns * dino.patch)
        x = interpolate(dino.normalise(images), size, mode="bicubic", antialias=True)
        x = dino.forward_tokens(x, 0)
        enhancer = self.edges if self.edges and self.edges.injectors else None
        groups, depth = [], len(dino.trunk.blocks) // BLOCK_GROUP_COUNT
        for index in range(BLOCK_GROUP_COUNT):
            if enhancer:
                patches = MultiScaleTokens(x[:, dino.num_prefix_tokens :], [(rows, columns)])
                patches = enhancer.injectors[index](patches, edges)
                x = torch.cat([x[:, : dino.num_prefix_tokens], patches.values], 1)
            x = dino.run_blocks(x, Grid(rows, columns), index * depth, (index + 1) * depth)
            groups.append(MultiScaleTokens(x[:, dino.num_prefix_tokens :], [(rows, columns)]))
            if enhancer:
                edges = enhancer.extractors[index](edges, groups[-1])
        return groups, edges


def compute_valid_mask(extent: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the (B, h, w) cells with centres inside `extent`; at least one row and column."""
    rows, columns = (
        torch.arange(size, device=extent.device) < (fraction * size).round().clamp(min=1)[:, None]
        for size, fraction in zip(shape, extent.T, strict=True)
    )
    return rows[:, :, None] & columns[:, None]


def compute_initial_attention(patches: MultiScaleTokens, extent: Tensor) -> Tensor:
    """Return (B, 2, h, w): 1 on the PCA mask and on its complement in `extent`, −1 elsewhere."""
    valid = compute_valid_mask(extent, patches.shapes[0])
    features = patches.values.unflatten(1, patches.shapes[0])
    foreground = compute_principal_component(features, valid) > PCA_THRESHOLD
    return 2.0 * torch.stack([foreground, valid & ~foreground], 1) - 1


def _build_dino(recipe: FocusRecipe) -> Vit:
    config = recipe.teachers.dino
    options: dict[str, Any] = config.options | {"drop_path_rate": recipe.model.drop_path}
    dino = Vit(config.model_copy(update={"options": options}), _DINO_SECTION)
    if not isinstance(dino.trunk, VisionTransformer) or len(dino.trunk.blocks) % BLOCK_GROUP_COUNT:
        raise AttncacheError(
            f"teachers.dino.model={config.model!r} must be a standard ViT, such as DINOv2, whose "
            f"depth is a multiple of {BLOCK_GROUP_COUNT}."
        )
    dino.recompute_activations = recipe.train.recompute_activations
    dino.requires_grad_(bool(recipe.model.dino_rate))
    dino.trunk.norm.requires_grad_(False)  # only the PCA mask uses it
    return dino
