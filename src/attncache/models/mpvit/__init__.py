"""MPViT (Lee et al., 2022), a compact student."""

from attncache.models.mpvit.backbone import fold

__all__ = ["fold"]
