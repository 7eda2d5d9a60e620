"""Edge enhancer: a ResNet pyramid of the edge image, fused with DINOv2 features."""

from typing import Any, Self

import timm
import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn

from attncache.core.errors import AttncacheError
from attncache.methods.focus.config import EdgeConfig
from attncache.methods.focus.model.interaction import (
    LEVEL_COUNT,
    Extractor,
    Injector,
    MultiScaleTokens,
)
from attncache.models.vit import Normalise
from attncache.models.weights import StateDict, load_weights

BLOCK_GROUP_COUNT = 4
"""Groups of DINOv2 blocks: one for each of the strides 4, 8, 16 and 32."""


class EdgeEnhancer(nn.Module):
    def __init__(self, config: EdgeConfig, width: int, drop_path: float) -> None:
        """Build one extractor per group (three for the last) if `config.inject`, else just one."""
        super().__init__()
        if width % (2 * config.heads):
            raise AttncacheError(f"edges.heads={config.heads} must divide width/2 = {width / 2:g}.")
        self.resnet = _build_resnet(config)
        self.frozen = not config.rate
        self.normalise = Normalise(*(self.resnet.pretrained_cfg[key] for key in ("mean", "std")))
        channels = [level["num_chs"] for level in self.resnet.feature_info[1:]]
        self.projections = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.levels = nn.Parameter(0.02 * torch.randn(LEVEL_COUNT, width, 1, 1))
        self.up = nn.ConvTranspose2d(width, width, 2, 2)
        injector_count = BLOCK_GROUP_COUNT if config.inject else 0
        extractor_count = injector_count + 2 if config.inject else 1
        self.injectors = nn.ModuleList(Injector(width, config.heads) for _ in range(injector_count))
        extractors = (Extractor(width, config.heads, drop_path) for _ in range(extractor_count))
        self.extractors = nn.ModuleList(extractors)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.resnet.train(mode and not self.frozen)
        return self

    def forward_stem(self, images: Tensor) -> tuple[Tensor, MultiScaleTokens]:
        """Encode uint8 (B, H, W, 3) `images` as the stride-4 map, and E at strides 8 to 32."""
        maps = self.resnet.forward_intermediates(
            self.normalise(images), BLOCK_GROUP_COUNT, intermediates_only=True
        )
        finest, *rest = (project(x) for project, x in zip(self.projections, maps, strict=True))
        maps = [x + level for x, level in zip(rest, self.levels, strict=True)]
        return finest, MultiScaleTokens.from_maps(maps)

    def forward_pyramid(
        self, finest: Tensor, edges: MultiScaleTokens, patches: MultiScaleTokens
    ) -> list[Tensor]:
        """Run the extractors that follow the last group, and return the maps at strides 4 to 32."""
        for extractor in self.extractors[len(self.injectors) :]:
            edges = extractor(edges, patches)
        maps = edges.to_maps()
        return [finest + self.up(maps[0]), *maps]


def _build_resnet(config: EdgeConfig) -> Any:
    def remove_head(state: StateDict) -> StateDict:
        return {name: value for name, value in state.items() if not name.startswith("fc.")}

    if config.model not in timm.list_models(module="resnet"):
        raise AttncacheError(f"edges.model={config.model!r} is not a timm ResNet. Try resnet50.")
    if any(len(values) != BLOCK_GROUP_COUNT for values in config.options.values()):
        raise AttncacheError(f"edges.options needs 4 stages per list, got {config.options}.")
    options = {str(name): values for name, values in config.options.items()}
    resnet: ResNet = timm.create_model(config.model, num_classes=0, **options)
    load_weights(resnet, config.weights, "edges", remove_head)
    return resnet.requires_grad_(bool(config.rate))
