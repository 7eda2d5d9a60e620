"""The paper's "CLIP refiner", a loss used only in training."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from torch.utils.checkpoint import checkpoint

from attncache.core.errors import AttncacheError
from attncache.core.settings import StudentConfig
from attncache.methods.focus.config import ClipLossConfig
from attncache.methods.focus.model.decoder import resize_maps
from attncache.models.text import encode_prompts
from attncache.models.vit import Vit
from attncache.runtime.device import autocast

MASK_LOGIT_SCALE = 10


class ClipLoss(nn.Module):
    """Contrastive loss between masked images and their prompts, under a frozen CLIP."""

    texts: Tensor

    def __init__(self, config: ClipLossConfig, prompts: Sequence[str], recompute: bool) -> None:
        """`prompts` describe the foreground and the background."""
        super().__init__()
        self.clip = Vit(config, "refiner", config.projection)
        self.temperature, self.recompute = config.temperature, recompute
        self.register_buffer("texts", normalize(_encode_prompts(config, prompts)))

    def forward(self, images: Tensor, masks: Tensor) -> Tensor:
        """Return (B,) losses of uint8 (B, H, W, 3) `images` under (B, 2, h, w) `masks` logits."""
        size = tuple(self.clip.trunk.patch_embed.img_size)
        pixels = images.permute(0, 3, 1, 2).float()
        pixels = interpolate(pixels, size, mode="bilinear", antialias=True)
        alpha = (MASK_LOGIT_SCALE * resize_maps(masks, size)).sigmoid()
        masked = pixels[:, None] * alpha[:, :, None]
        inputs = self.clip.normalise(masked.flatten(0, 1).permute(0, 2, 3, 1))
        embed = self.clip.encode_image
        output = checkpoint(embed, inputs, use_reentrant=False) if self.recompute else embed(inputs)
        with autocast(images.device):
            logits = normalize(output.float()).unflatten(0, (-1, 2)) @ self.texts.T
            return compute_contrastive_loss(logits / self.temperature)


def compute_contrastive_loss(logits: Tensor) -> Tensor:
    """½(image→text + text→image) cross-entropy of (B, 2, 2) `logits`, with diagonal targets."""
    log_probs = logits.log_softmax(2) + logits.log_softmax(1)
    return -log_probs.diagonal(dim1=1, dim2=2).mean(1) / 2


def _encode_prompts(config: ClipLossConfig, prompts: Sequence[str]) -> Tensor:
    tower = config.model_dump(include={"model", "weights", "options", "projection"})
    student = StudentConfig(**tower, attention="qq", attention_scale=1)
    try:
        return encode_prompts(student, prompts, torch.device("cpu"))
    except AttncacheError:
        raise AttncacheError(
            f"refiner.weights={config.weights} has no usable CLIP text tower. Pass an open_clip "
            "checkpoint with both towers, or --set refiner=false."
        ) from None
