"""Mask2Former's pixel decoder, and the query decoder for the foreground and background."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, logsigmoid
from torchvision.ops import MLP
from transformers import Mask2FormerConfig
from transformers.models.mask2former import modeling_mask2former as parts

from attncache.methods.focus.config import ModelConfig
from attncache.methods.focus.model.edges import BLOCK_GROUP_COUNT
from attncache.methods.focus.model.interaction import LEVEL_COUNT, init_deformable_attention
from attncache.runtime.device import autocast

FOREGROUND, BACKGROUND, NO_OBJECT = range(3)


class QueryPrediction(NamedTuple):
    """Outputs of Q queries, in fp32."""

    masks: Tensor
    """(B, Q, H/4, W/4) logits."""
    classes: Tensor
    """(B, Q, 3) logits of foreground, background and no object."""
    boxes: Tensor
    """(B, Q, 4) centre and size, as fractions of the padded image."""


def resize_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == size else interpolate(maps, size, mode="bilinear")


class _ToFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class Decoder(nn.Module):
    """Predicts one mask per query (foreground, background) from a feature pyramid."""

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        hf_config = Mask2FormerConfig(
            feature_size=width,
            mask_feature_size=width,
            hidden_dim=width,
            num_attention_heads=config.heads,
            encoder_layers=config.pixel_layers,
            encoder_feedforward_dim=4 * width,
            dim_feedforward=8 * width,
        )
        self.pixels: Any = parts.Mask2FormerPixelDecoder(hf_config, [channels] * BLOCK_GROUP_COUNT)
        # transformers initialises these only within its whole model.
        nn.init.normal_(self.pixels.level_embed)
        for layer in self.pixels.encoder.layers:
            init_deformable_attention(layer.self_attn, config.heads)
        # Sampling locations inherit the dtype of these outputs, and bf16 is too coarse for them.
        for projection in self.pixels.input_projections:
            projection.append(_ToFloat())

        self.positions = parts.Mask2FormerSinePositionEmbedding(width // 2, normalize=True)
        self.levels = nn.Parameter(torch.randn(LEVEL_COUNT, width))
        self.queries = nn.Parameter(torch.randn(1 + config.background, 1, width))
        self.query_positions = nn.Parameter(torch.randn_like(self.queries))
        layer_type = parts.Mask2FormerMaskedAttentionDecoderLayer
        self.layers = nn.ModuleList(layer_type(hf_config) for _ in range(config.query_layers))
        self.norm = nn.LayerNorm(width)
        self.to_class = nn.Linear(width, 3)
        self.to_mask = MLP(width, [width] * 3)
        self.to_box = MLP(width, [width, width, 4])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # It has no dropout, and in training mode each layer synchronises to check for NaNs.
        self.pixels.encoder.eval()
        return self

    def forward(self, pyramid: list[Tensor], prior: Tensor | None) -> list[QueryPrediction]:
        """Return the prediction before the first layer and after each layer.

        Args:
            pyramid: Feature maps at strides 4, 8, 16 and 32.
            prior: (B, 2, h, w), positive where the foreground and background queries attend in
                the first layer. If None, their initial mask predictions are used.
        """
        decoded = self.pixels([level.float() for level in pyramid])
        features, maps = decoded.mask_features.float(), decoded.multi_scale_features
        memory = [_to_sequence(x) + level for x, level in zip(maps, self.levels, strict=True)]
        positions = [_to_sequence(self.positions(x.shape, x.device, torch.float32)) for x in maps]

        queries = self.queries.expand(-1, len(features), -1)
        predictions = [self._run_heads(queries, features)]
        for index, layer in enumerate(self.layers):
            level = index % LEVEL_COUNT
            guide = predictions[-1].masks if index or prior is None else prior[:, : len(queries)]
            blocked = resize_maps(guide.detach(), maps[level].shape[2:]).flatten(2) < 0
            blocked &= ~blocked.all(2, keepdim=True)
            queries = layer(
                queries,
                level_index=level,
                position_embeddings=positions,
                query_position_embeddings=self.query_positions.expand_as(queries),
                encoder_hidden_states=memory,
                encoder_attention_mask=blocked.repeat_interleave(self.heads, 0),
            )[0]
            predictions.append(self._run_heads(queries, features))
        return predictions

    def _run_heads(self, queries: Tensor, features: Tensor) -> QueryPrediction:
        with autocast(features.device):
            x = self.norm(queries.float()).transpose(0, 1)
            masks = (self.to_mask(x) @ features.flatten(2)).unflatten(2, features.shape[2:])
            return QueryPrediction(masks, self.to_class(x), self.to_box(x).sigmoid())


def _to_sequence(x: Tensor) -> Tensor:
    """(B, C, h, w) → (N, B, C)."""
    return x.flatten(2).permute(2, 0, 1)


def compute_foreground_map(masks: Tensor, classes: Tensor) -> Tensor:
    """Combine (Q, H, W) `masks` and (Q, 3) `classes` logits into an (H, W) map in [0, 1].

    If foreground and background both score over 0.5, it is m_f / (m_f + m_b); otherwise only the
    higher-scoring mask is used. Thresholding at 0.5 gives the paper's binary mask.
    """
    m = masks.sigmoid()
    if len(m) == 1:  # trained without a background query
        return m[0] * (classes[0, FOREGROUND] >= classes[0, NO_OBJECT])
    confidence = m.square().sum((1, 2)) / m.sum((1, 2)).clamp(min=1e-6)
    scores, best = (classes.softmax(1)[:, :NO_OBJECT] * confidence[:, None]).max(0)
    foreground, background = masks[best]
    if scores.min() > 0.5:  # in log space, since both may underflow
        return (logsigmoid(foreground) - logsigmoid(background)).sigmoid()
    return (foreground if scores[FOREGROUND] >= scores[BACKGROUND] else -background).sigmoid()
