"""Every attention source of a cache, including the blur control."""

from functools import lru_cache

import torch
from torch import Tensor

from attncache.cache.reader import Cache
from attncache.core.geometry import Grid
from attncache.core.recipe import load_recipe
from attncache.core.refine import blur_attention, cosine_matrix, normalise_rows
from attncache.core.settings import BLUR_SOURCE


class TargetSources:
    """The matrices from which a cache's targets are computed, each on its image's native grid."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.recipe = cache, load_recipe(base=cache.recipe)
        self.view, self.loss = self.recipe.view, self.recipe.loss
        self.names = [*cache.sources, BLUR_SOURCE]
        self._fields = [cache.get_field(name) for name in (self.loss.features, *cache.sources)]
        self._blur = lru_cache(maxsize=16)(blur_attention)

    def list_image_ids(self, *extra_fields: str) -> list[str]:
        """List the images extracted for DINOv2, every source and the `extra_fields`."""
        fields = [*self._fields, *map(self.cache.get_field, extra_fields)]
        missing = {index for field in fields for index in self.cache.list_missing_shards(field)}
        return [i for n, ids in enumerate(self.cache.id_groups) if n not in missing for i in ids]

    def get_grid(self, image_id: str) -> Grid:
        info = self.cache.get_source_info(image_id)
        return self.view.get_grid((info.width, info.height))

    def read_features(self, name: str, image_id: str, grid: Grid) -> Tensor:
        """Return (N, C) fp16 features."""
        return torch.from_numpy(grid.crop_tokens(self.cache.read(name, image_id)))

    def compute_similarity(self, image_id: str, grid: Grid) -> Tensor:
        """Return the (N, N) cosine matrix S_D."""
        return cosine_matrix(self.read_features(self.loss.features, image_id, grid))

    def read_attention(self, name: str, image_id: str, grid: Grid) -> Tensor:
        """Return the (N, N) fp32 attention A."""
        if name == BLUR_SOURCE:
            return self._blur(grid, self.loss.blur_sigma)
        stored = self.cache.read(name, image_id)
        return normalise_rows(torch.from_numpy(grid.crop_attention(stored)))
