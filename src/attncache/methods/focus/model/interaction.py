"""Cross-attention between the edge pyramid E and DINOv2's patch tokens F."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers.models.mask2former.modeling_mask2former import multi_scale_deformable_attention

POINT_COUNT = 4
LEVEL_COUNT = 3


class MultiScaleTokens(NamedTuple):
    """Feature maps of one image, flattened row-major and concatenated."""

    values: Tensor
    """(B, T, C)."""
    shapes: list[tuple[int, int]]

    @classmethod
    def from_maps(cls, maps: Sequence[Tensor]) -> Self:
        values = torch.cat([x.flatten(2).transpose(1, 2) for x in maps], 1)
        return cls(values, [(x.shape[2], x.shape[3]) for x in maps])

    def to_maps(self) -> list[Tensor]:
        """Split into (B, C, h, w) maps."""
        parts = self.values.split([height * width for height, width in self.shapes], 1)
        return [
            part.unflatten(1, shape).permute(0, 3, 1, 2)
            for part, shape in zip(parts, self.shapes, strict=True)
        ]

    def replace_values(self, values: Tensor) -> "MultiScaleTokens":
        return MultiScaleTokens(values, self.shapes)

    def get_reference_points(self) -> Tensor:
        """Return each cell's centre (x, y) as fractions of the padded image, (T, 2)."""

        def get_centres(cells: int) -> Tensor:
            return (torch.arange(cells, device=self.values.device) + 0.5) / cells

        grids = [torch.cartesian_prod(*map(get_centres, shape)) for shape in self.shapes]
        return torch.cat(grids).flip(1)


@torch.no_grad()
def init_deformable_attention(attention: Any, heads: int) -> None:
    """Initialise as Deformable DETR: a direction per head, offsets of 1–4 cells, equal weights."""
    angles = torch.arange(heads) * (2 * math.pi / heads)
    directions = torch.stack([angles.cos(), angles.sin()], 1)
    directions /= directions.abs().amax(1, keepdim=True)
    offsets = directions[:, None, None] * torch.arange(1, POINT_COUNT + 1)[:, None]
    for parameter in attention.parameters():
        parameter.zero_()
    attention.sampling_offsets.bias.view(heads, -1, POINT_COUNT, 2).copy_(offsets)
    nn.init.xavier_uniform_(attention.value_proj.weight)
    nn.init.xavier_uniform_(attention.output_proj.weight)


class DeformableAttention(nn.Module):
    """MSDA(query, value), with values of half the width."""

    def __init__(self, width: int, heads: int, levels: int) -> None:
        super().__init__()
        self.heads = heads
        self.sampling_offsets = nn.Linear(width, heads * levels * POINT_COUNT * 2)
        self.attention_weights = nn.Linear(width, heads * levels * POINT_COUNT)
        self.value_proj = nn.Linear(width, width // 2)
        self.output_proj = nn.Linear(width // 2, width)
        init_deformable_attention(self, heads)

    def forward(self, query: MultiScaleTokens, value: MultiScaleTokens) -> Tensor:
        shape = (self.heads, len(value.shapes), POINT_COUNT)
        offsets = self.sampling_offsets(query.values).float().unflatten(2, (*shape, 2))
        cells = torch.tensor(value.shapes).flip(1).to(offsets.device, non_blocking=True)
        locations = query.get_reference_points()[:, None, None, None] + offsets / cells[:, None]
        weights = self.attention_weights(query.values).float().unflatten(2, (self.heads, -1))
        values = self.value_proj(value.values).float().unflatten(2, (self.heads, -1))
        weights = weights.softmax(-1).unflatten(3, shape[1:])
        output = multi_scale_deformable_attention(values, value.shapes, locations, weights)
        return self.output_proj(output)


class _CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int, levels: int) -> None:
        super().__init__()
        self.query_norm = nn.LayerNorm(width, 1e-6)
        self.feat_norm = nn.LayerNorm(width, 1e-6)
        self.attn = DeformableAttention(width, heads, levels)

    def apply_attention(self, query: MultiScaleTokens, value: MultiScaleTokens) -> Tensor:
        query = query.replace_values(self.query_norm(query.values))
        return self.attn(query, value.replace_values(self.feat_norm(value.values)))


class Injector(_CrossAttention):
    """F += γ·MSDA(LN F, LN E). γ starts at zero, so DINOv2 starts unchanged."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads, LEVEL_COUNT)
        self.gamma = nn.Parameter(torch.zeros(width))

    def forward(self, patches: MultiScaleTokens, edges: MultiScaleTokens) -> MultiScaleTokens:
        update = self.gamma * self.apply_attention(patches, edges)
        return patches.replace_values(patches.values + update)


class ConvFfn(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width // 4
        self.fc1 = nn.Linear(width, hidden)
        self.dwconv = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: MultiScaleTokens) -> Tensor:
        levels = x.replace_values(self.fc1(x.values)).to_maps()
        x = MultiScaleTokens.from_maps([self.dwconv(level) for level in levels])
        return self.fc2(gelu(x.values))


class Extractor(_CrossAttention):
    """E += MSDA(LN E, LN F), then E += ConvFFN(LN E)."""

    def __init__(self, width: int, heads: int, drop_path: float = 0) -> None:
        super().__init__(width, heads, 1)
        self.ffn_norm = nn.LayerNorm(width, 1e-6)
        self.ffn = ConvFfn(width)
        self.drop_path = DropPath(drop_path)

    def forward(self, edges: MultiScaleTokens, patches: MultiScaleTokens) -> MultiScaleTokens:
        x = edges.values + self.apply_attention(edges, patches)
        residual = self.ffn(edges.replace_values(self.ffn_norm(x)))
        return edges.replace_values(x + self.drop_path(residual))
