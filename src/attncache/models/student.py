"""The `Student` protocol, and its implementation for CLIP's vision transformers."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.refine import cosine_matrix
from attncache.core.settings import StudentConfig, ViewConfig
from attncache.models import calibration, vit
from attncache.models.weights import StateDict
from attncache.runtime.kernels import apply_attention


class Features(NamedTuple):
    dense: Tensor
    """(B, N, C), unnormalised, in the space of the image embedding."""
    context: tuple[Tensor, ...]
    """The (B, N, width) projections whose cosines are trained to match DINOv2's correlations."""


class Student(Protocol):
    """The interface that training and evaluation require of a dense feature extractor."""

    patch: int
    """The side length of a patch, in pixels."""
    normalise: vit.Normalise

    def __call__(self, pixels: Tensor) -> Features:
        """Encode normalised (B, 3, H, W) `pixels`, with H and W multiples of `patch`."""

    def unfreeze(self, blocks: int | None = None, /) -> None:
        """Train the last `blocks` blocks, or all, except parameters that the output ignores."""

    def get_hook_points(self) -> dict[str, tuple[nn.Module, int, int]]:
        """List (module, channel count, axis) for channel-scaling hooks, in execution order."""

    def get_weights(self) -> StateDict:
        """Return the tensors that a finished run saves."""


def get_dense_width(config: StudentConfig) -> int:
    """Return the channel count of the dense features and image embeddings under `config`."""
    return config.projection or vit.build_trunk(config, "student").embed_dim


def supports_calibration(config: StudentConfig) -> bool:
    """Return whether the model of `config` supports `attention = "calibrated"`."""
    trunk = vit.build_trunk(config, "student")
    return trunk.cls_token is not None and len(trunk.blocks) >= calibration.MIN_BLOCKS


def get_max_input_block(config: StudentConfig, trained_blocks: int | None) -> int:
    """Return the last block whose input suffices to train the last `trained_blocks` (None: all)."""
    depth = len(vit.build_trunk(config, "student").blocks)
    first_trained = depth - (trained_blocks or depth)
    if config.attention == "calibrated":
        return min(first_trained, calibration.CalibrationLayers.from_depth(depth).early)
    return first_trained


class VitStudent(vit.Vit):
    """A vision transformer whose last block is replaced by a dense head.

    The head has no rotary embedding, residual or MLP. `qq` attends by softmax(s·qqᵀ), `csa` adds
    softmax(s·kkᵀ), `calibrated` is SC-CLIP's head, and `plain` (for SigLIP) keeps the last block.
    """

    def __init__(
        self, config: StudentConfig, *, pretrained: bool = True, setting: str = "student"
    ) -> None:
        if config.attention == "calibrated" and not supports_calibration(config):
            raise AttncacheError(
                f"{setting}.attention = 'calibrated' requires a class token and at least "
                f"{calibration.MIN_BLOCKS} blocks, which {config.model} lacks. Use qq or csa."
            )
        super().__init__(config, setting, config.projection, pretrained=pretrained)
        self.config = config

    def forward(self, pixels: Tensor) -> Features:
        return self.forward_from_block(self.forward_tokens(pixels, 0), self.get_grid(pixels), 0)

    def forward_from_block(self, x: Tensor, grid: Grid, block: int) -> Features:
        """Run from `x`, the (B, prefix + N, C) input of `block` ≤ `get_max_input_block`."""
        return self.apply_dense_head(self.compute_hidden_states(x, grid, block), grid)

    def compute_hidden_states(self, x: Tensor, grid: Grid, block: int) -> list[Tensor]:
        """Run from `x`, the input of `block`; return the (B, T, C) states that the head reads."""
        depth = len(self.trunk.blocks)
        if self.config.attention != "calibrated":
            stop = depth if self.config.attention == "plain" else depth - 1
            return [self.run_blocks(x, grid, block, stop)]
        layers = calibration.CalibrationLayers.from_depth(depth)
        states = [self.run_blocks(x, grid, block, layers.early)]
        for layer in range(layers.early, layers.last):
            states.append(self.run_blocks(states[-1], grid, layer, layer + 1))
        return states

    def apply_dense_head(self, states: list[Tensor], grid: Grid) -> Features:
        """Convert the `states` of `compute_hidden_states` to features."""
        if self.config.attention == "calibrated":
            return self._apply_calibrated_head(states, grid)
        if self.config.attention == "plain":
            x = states[0][:, self.num_prefix_tokens :]
            return Features(self._embed_tokens(x), (x,))
        q, k, v = vit.project_qkv(self.trunk.blocks[-1], states[0])
        context = (q, k) if self.config.attention == "csa" else (q,)
        scale, prefix_count = self.config.attention_scale, self.num_prefix_tokens
        first, *rest = (apply_attention(x[:, :, prefix_count:], x, v, scale) for x in context)
        dense = self._embed_tokens(self._project_attention(vit.merge_heads(sum(rest, first))))
        return Features(dense, tuple(vit.merge_heads(x)[:, prefix_count:] for x in context))

    def get_hook_points(self) -> dict[str, tuple[nn.Module, int, int]]:
        # The last block is not called as a module, so its hooks would not run.
        blocks, width = self.trunk.blocks[:-1], self.trunk.embed_dim
        return {f"blocks.{index}": (block, width, -1) for index, block in enumerate(blocks)}

    def unfreeze(self, blocks: int | None = None) -> None:
        depth = len(self.trunk.blocks)
        if blocks is not None and blocks > depth:
            raise AttncacheError(
                f"train.blocks = {blocks}, but the student has only {depth} blocks."
            )
        self.trunk.blocks[-(blocks or depth) :].requires_grad_(True)
        if self.config.attention == "plain":
            return
        unused: tuple[str, ...] = ("norm2.", "mlp.", "ls2.", "gamma_2")
        if self.config.attention == "qq":
            unused += ("attn.k_proj.", "attn.k_norm.")
        if self.config.attention == "calibrated":
            unused += ("attn.q_proj.", "attn.q_norm.")
        for name, parameter in self.trunk.blocks[-1].named_parameters():
            if name.startswith(unused):
                parameter.requires_grad_(False)

    def get_weights(self) -> StateDict:
        return self.trunk.state_dict()

    def get_settings(self, view: ViewConfig) -> dict[str, Any]:
        """Return the metadata required to rebuild the model and run it with `view`."""
        return {
            "student": self.config.to_dict(),
            "view": view.to_dict(),
            "mean": self.trunk.pretrained_cfg["mean"],
            "std": self.trunk.pretrained_cfg["std"],
            "initial_weights_sha256": self.weights_sha256,
        }

    def _apply_calibrated_head(self, states: list[Tensor], grid: Grid) -> Features:
        layers = calibration.CalibrationLayers.from_depth(len(self.trunk.blocks))
        early, late, last = states[0], states[layers.late - layers.early], states[-1]
        middle, prefix = sum(states[1:-1], early), self.num_prefix_tokens

        outliers = calibration.find_outliers(last[:, prefix:])
        repaired = calibration.replace_outliers(last[:, prefix:], outliers, grid)
        similarity = cosine_matrix(calibration.replace_outliers(late[:, prefix:], outliers, grid))
        affinity = calibration.compute_affinity_attention(similarity)

        def attend_tokens(tokens: Tensor) -> tuple[Tensor, Tensor]:
            _, k, v = vit.project_qkv(self.trunk.blocks[-1], tokens)
            attended = vit.merge_heads(apply_attention(k, k, v, self.config.attention_scale))
            mean = (affinity @ vit.merge_heads(v) + attended) / 2
            return self._project_attention(mean), vit.merge_heads(k)

        from_last, keys = attend_tokens(calibration.pool_similar_tokens(repaired, similarity))
        from_middle, _ = attend_tokens(middle[:, prefix:])
        class_tokens = calibration.CLASS_TOKEN_WEIGHT * (last[:, :1] + middle[:, :1])
        fused = from_last + from_middle + class_tokens
        pooled = calibration.pool_similar_tokens(fused, cosine_matrix(early[:, prefix:]))
        return Features(self._embed_tokens(pooled.float()), (keys,))

    def _project_attention(self, attended: Tensor) -> Tensor:
        last = self.trunk.blocks[-1]
        return vit.apply_layer_scale(last, 1, last.attn.proj(last.attn.norm(attended)))

    def _embed_tokens(self, x: Tensor) -> Tensor:
        """Apply the pooled token's norm and projection to every token of `x`."""
        x, pool = self.trunk.norm(x), self.trunk.attn_pool
        if pool is not None:  # SigLIP's attention pooling, over one token at a time
            x = pool.proj(pool.kv(x).chunk(2, -1)[1])
            x = x + pool.mlp(pool.norm(x))
        return self.trunk.head(self.trunk.fc_norm(x))
