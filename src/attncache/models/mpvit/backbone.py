"""MPViT, the multi-path vision transformer (Lee et al., 2022, arXiv 2112.11010).

Module names match the official checkpoints, and the methods implement timm's model interface.
Feature maps are channels-last, so that conversion to tokens and back needs no copy.
"""

import re
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from timm.layers import DropPath, Mlp, SelectAdaptivePool2d, trunc_normal_
from timm.models._features import feature_take_indices
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint

from attncache.models.mpvit.depthwise import apply_depthwise_conv
from attncache.models.weights import StateDict, load_weights, strip_prefix

MODEL_CONFIGS: dict[str, dict[str, Any]] = {
    "mpvit_tiny": {"depths": (1, 2, 4, 1), "widths": (64, 96, 176, 216), "mlp_ratio": 2},
    "mpvit_xsmall": {"depths": (1, 2, 4, 1), "widths": (64, 128, 192, 256), "mlp_ratio": 4},
    "mpvit_small": {"depths": (1, 3, 6, 3), "widths": (64, 128, 216, 288), "mlp_ratio": 4},
    "mpvit_base": {"depths": (1, 3, 8, 3), "widths": (128, 224, 368, 480), "mlp_ratio": 4},
}
STAGE_COUNT, HEAD_COUNT = 4, 8
_HEADS_BY_WINDOW = {3: 2, 5: 3, 7: 3}
_ALIAS = re.compile(r"MHCA_layers\.\d+\.(factoratt_crpe\.)?(?=cr?pe\.)")
"""Official files repeat a path's position encodings under each of its layers."""


def _build_sequential(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _build_dwconv(width: int, size: int = 3, stride: int = 1, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(width, width, size, stride, size // 2, groups=width, bias=bias)


def _build_conv_bn(
    in_chans: int, out_chans: int, size: int = 1, stride: int = 1, *, activation: bool = True
) -> nn.Sequential:
    return _build_sequential(
        conv=nn.Conv2d(in_chans, out_chans, size, stride, size // 2, bias=False),
        bn=nn.BatchNorm2d(out_chans),
        act=nn.Hardswish(inplace=True) if activation else nn.Identity(),
    )


class PatchEmbeddings(nn.Module):
    """A chain of 3×3 convolutions, with receptive fields of 3, 5 and 7 cells on one grid."""

    def __init__(self, width: int, path_count: int, stride: int) -> None:
        super().__init__()
        self.patch_embeds = nn.ModuleList(
            _build_sequential(
                patch_conv=_build_sequential(
                    dwconv=_build_dwconv(width, stride=1 if path else stride),
                    pwconv=nn.Conv2d(width, width, 1, bias=False),
                    bn=nn.BatchNorm2d(width),
                    act=nn.Hardswish(inplace=True),
                )
            )
            for path in range(path_count)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := embed(x) for embed in self.patch_embeds]


class ConvRelativePositionEncoding(nn.Module):
    """Depthwise convolutions, with a wider window for later heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_list: Any = nn.ModuleList(
            _build_dwconv(heads * width // HEAD_COUNT, window, bias=True)
            for window, heads in _HEADS_BY_WINDOW.items()
        )

    def forward(self, values: Tensor) -> Tensor:
        """Convolve `values` once with padded kernels, which is faster than once per window."""
        max_size = max(_HEADS_BY_WINDOW)
        kernels = [pad(c.weight, [(max_size - c.kernel_size[0]) // 2] * 4) for c in self.conv_list]
        bias = torch.cat([conv.bias for conv in self.conv_list])
        return apply_depthwise_conv(values, torch.cat(kernels), bias)


class FactorisedAttention(nn.Module):
    """Q·(softmax(K)ᵀV)/√d + Q ⊙ crpe(V). The softmax is over tokens, so the cost is linear."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.scale = (width // HEAD_COUNT) ** -0.5

    def forward(self, x: Tensor, crpe: nn.Module) -> Tensor:
        """Transform the (B, h, w, C) tokens `x`, preserving their shape."""
        q, k, v = self.qkv(x).chunk(3, -1)
        queries, keys, values = (
            part.unflatten(-1, (HEAD_COUNT, -1)).transpose(1, 2)
            for part in (q.flatten(1, 2), k.flatten(1, 2).softmax(1), v.flatten(1, 2))
        )
        attended = (queries @ (keys.mT @ values * self.scale)).transpose(1, 2).reshape(q.shape)
        return self.proj(attended.addcmul(q, _convolve_tokens(crpe, v.contiguous())))


def _convolve_tokens(convolution: nn.Module, x: Tensor) -> Tensor:
    return convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class TransformerBlock(nn.Module):
    def __init__(self, width: int, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.factoratt_crpe = FactorisedAttention(width)
        self.mlp = Mlp(width, int(width * mlp_ratio))
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, cpe: nn.Module, crpe: nn.Module) -> Tensor:
        """Transform the (B, h, w, C) tokens `x`, preserving their shape."""
        x = x + _convolve_tokens(cpe, x)
        x = x + self.drop_path(self.factoratt_crpe(self.norm1(x), crpe))
        return x + self.drop_path(self.mlp(self.norm2(x)))


class TransformerBranch(nn.Module):
    """The transformer of one scale. Its layers share both position encodings."""

    recompute_activations = False

    def __init__(self, width: int, mlp_ratio: float, drop_paths: Sequence[float]) -> None:
        super().__init__()
        self.cpe = _build_sequential(proj=_build_dwconv(width, bias=True))
        self.crpe = ConvRelativePositionEncoding(width)
        self.MHCA_layers = nn.ModuleList(
            TransformerBlock(width, mlp_ratio, rate) for rate in drop_paths
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        for layer in self.MHCA_layers:
            if self.recompute_activations and torch.is_grad_enabled():
                x = checkpoint(layer, x, self.cpe, self.crpe, use_reentrant=False)
            else:
                x = layer(x, self.cpe, self.crpe)
        return x.permute(0, 3, 1, 2)


class MultiPathStage(nn.Module):
    """The parallel convolutional and transformer branches, and their aggregation."""

    def __init__(
        self, width: int, out_chans: int, paths: Sequence[TransformerBranch], local: bool
    ) -> None:
        super().__init__()
        self.mhca_blks, self.InvRes = nn.ModuleList(paths), None
        if local:
            self.InvRes = _build_sequential(
                conv1=_build_conv_bn(width, width),
                dwconv=_build_dwconv(width),
                norm=nn.BatchNorm2d(width),
                act=nn.Hardswish(inplace=True),
                conv2=_build_conv_bn(width, width, activation=False),
            )
        self.aggregate = _build_conv_bn(width * (len(paths) + local), out_chans)

    def forward(self, embeddings: Sequence[Tensor]) -> Tensor:
        local = [] if self.InvRes is None else [embeddings[0] + self.InvRes(embeddings[0])]
        paths = [path(x) for path, x in zip(self.mhca_blks, embeddings, strict=True)]
        return self.aggregate(torch.cat(local + paths, 1))


class Mpvit(nn.Module):
    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int],
        mlp_ratio: float,
        paths: Sequence[int] = (2, 3, 3, 3),
        local: bool = True,
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0,
        drop_path_rate: float = 0,
    ) -> None:
        """`depths`, `widths` and `paths` are per stage. `local` keeps the convolutional branch."""
        super().__init__()
        for name, counts in {"depths": depths, "widths": widths, "paths": paths}.items():
            if not isinstance(counts, Sequence) or len(counts) != STAGE_COUNT or min(counts) < 1:
                raise ValueError(f"{name} must be {STAGE_COUNT} positive integers, got {counts!r}")
        if any(width % HEAD_COUNT for width in widths):
            raise ValueError(f"widths must be multiples of the {HEAD_COUNT} heads, got {widths}")
        if not isinstance(local, bool):
            raise ValueError(f"local must be true or false, got {local!r}")
        if not 0 <= drop_path_rate < 1:
            raise ValueError(f"drop_path_rate must be in [0, 1), got {drop_path_rate}")

        out_widths = [*widths[1:], widths[-1]]
        rates = torch.linspace(0, drop_path_rate, sum(depths), device="cpu").split(list(depths))
        stem_widths = pairwise([in_chans, widths[0] // 2, widths[0]])
        self.stem = nn.Sequential(*(_build_conv_bn(*pair, 3, 2) for pair in stem_widths))
        self.patch_embed_stages, self.mhca_stages = nn.ModuleList(), nn.ModuleList()
        for stage, (width, count) in enumerate(zip(widths, paths, strict=True)):
            self.patch_embed_stages.append(PatchEmbeddings(width, count, 2 if stage else 1))
            drop_paths = rates[stage].tolist()
            branches = [TransformerBranch(width, mlp_ratio, drop_paths) for _ in range(count)]
            self.mhca_stages.append(MultiPathStage(width, out_widths[stage], branches, local))
        self.feature_info: list[dict[str, Any]] = [
            {"num_chs": width, "reduction": 4 << stage, "module": f"mhca_stages.{stage}"}
            for stage, width in enumerate(out_widths)
        ]
        self.num_features = self.head_hidden_size = out_widths[-1]
        self.cls_head: Any = _build_sequential(pool=nn.Identity(), drop=nn.Dropout(drop_rate))
        self.reset_classifier(num_classes, global_pool)
        self.register_load_state_dict_pre_hook(_merge_aliases)
        self.init_weights()

    def init_weights(self) -> None:
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                trunc_normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)
            elif isinstance(module, nn.Conv2d) and module.bias is None:
                fan_out = 1 if name.endswith("InvRes.dwconv") else module.out_channels
                nn.init.normal_(module.weight, std=(2 / fan_out) ** 0.5 / module.kernel_size[0])
            elif isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.LayerNorm):
                module.reset_parameters()

    def forward_pyramid(self, pixels: Tensor, stages: int = STAGE_COUNT) -> list[Tensor]:
        """Encode normalised (B, 3, H, W) `pixels` to (B, C, h, w) at strides 4, 8, 16 and 32."""
        x = self.stem(pixels.contiguous(memory_format=torch.channels_last))
        pairs = list(zip(self.patch_embed_stages, self.mhca_stages, strict=True))
        return [x := stage(embed(x)) for embed, stage in pairs[:stages]]

    def forward_features(self, pixels: Tensor) -> Tensor:
        return self.forward_pyramid(pixels)[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.cls_head.drop(self.cls_head.pool(x))
        return x if pre_logits else self.cls_head.cls(x)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(pixels))

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """Return the stages at `indices`, as in timm. `norm` is unused: there is no final norm."""
        if output_fmt != "NCHW":
            raise ValueError(f"MPViT's output_fmt must be 'NCHW', got {output_fmt!r}")
        take_indices, last = feature_take_indices(STAGE_COUNT, indices)
        maps = self.forward_pyramid(x, last + 1 if stop_early else STAGE_COUNT)
        selected = [maps[index] for index in take_indices]
        return selected if intermediates_only else (maps[-1], selected)

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        take_indices, last = feature_take_indices(STAGE_COUNT, indices)
        del self.patch_embed_stages[last + 1 :], self.mhca_stages[last + 1 :]
        if prune_head:
            self.reset_classifier(0, "")
        return take_indices

    def get_classifier(self) -> nn.Module:
        return self.cls_head.cls

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        head, self.num_classes = self.cls_head, num_classes
        if global_pool is not None:
            head.pool = SelectAdaptivePool2d(pool_type=global_pool, flatten=bool(global_pool))
        in_features = self.num_features * head.pool.feat_mult()
        head.cls = nn.Linear(in_features, num_classes) if num_classes else nn.Identity()

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """Group the parameters for timm's layer-wise learning rate decay."""
        return {"stem": r"^stem", "blocks": r"^(?:patch_embed|mhca)_stages\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Checkpoint only transformer layers: batch norms would update statistics twice."""
        for module in self.modules():
            if isinstance(module, TransformerBranch):
                module.recompute_activations = enable


@torch.no_grad()
def fold(model: nn.Module) -> None:
    """Freeze `model`, which is or contains an MPViT, and fuse its convolutions and batch norms."""
    for module in list(model.eval().modules()):
        children = list(module.named_children()) if isinstance(module, nn.Sequential) else []
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    model.eval().requires_grad_(False)


def convert_official_weights(state: StateDict, model: Mpvit) -> StateDict:
    """Rename the `state` of a classifier, a detector or a run to the keys of `model`.

    The classification head is loaded only if both `state` and `model` have one.
    """
    state = dict(strip_prefix(state, "backbone.bottom_up.", "backbone.", "model.student.backbone."))
    _merge_aliases(model, state)
    state = {k: v for k, v in state.items() if model.num_classes or not k.startswith("cls_head.")}
    optional = r"^cls_head\.|num_batches_tracked$"
    return {k: v for k, v in model.state_dict().items() if re.search(optional, k)} | state


def load_official_weights(model: Mpvit, source: str) -> str:
    """Load every tensor of `model` from `source`, and return the hash of the values."""
    return load_weights(model, source, "mpvit", partial(convert_official_weights, model=model))


def _merge_aliases(model: nn.Module, state: StateDict, *_: Any) -> None:
    """Merge the `_ALIAS` keys of `state` in place. Also a `load_state_dict` pre-hook."""
    for name in [name for name in state if _ALIAS.search(name)]:
        state.setdefault(_ALIAS.sub("", name), state.pop(name))
