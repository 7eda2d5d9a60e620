"""A cache as a torch `Dataset`, for custom training loops."""

from functools import lru_cache

import torch
from torch.nn.functional import pad
from torch.utils.data import Dataset

from attncache.cache.reader import Cache
from attncache.cache.storage.store import Location
from attncache.core.recipe import Overrides, RecipeLike, load_recipe
from attncache.core.refine import blur_attention
from attncache.core.settings import BLUR_SOURCE, NO_SOURCE
from attncache.train.batch import Batch
from attncache.train.distil.batch import to_public_batch
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.compatibility import align_recipe_with_cache

_get_blur = lru_cache(maxsize=16)(blur_attention)


class CacheDataset(Dataset[Batch]):
    """Each image's training inputs and targets, as a dictionary of tensors.

    All items have the same shapes, so a stock `DataLoader` can batch them. In a cache without
    padding, the tensors are zero-padded to the square grid, which `by_shape` undoes.
    """

    def __init__(
        self,
        cache: Location,
        source: str = NO_SOURCE,
        *,
        recipe: RecipeLike = None,
        overrides: Overrides = (),
    ) -> None:
        """`recipe` and `overrides` decide which fields are read, as they would for `train`."""
        reader, device = Cache(cache), torch.device("cpu")
        requested = load_recipe(recipe, overrides, base=reader.recipe)
        self.recipe = align_recipe_with_cache(reader, requested)
        self._loader = CacheLoader(reader, source.lower(), device, self.recipe, force_pixels=True)
        self.ids = [image_id for group in self._loader.id_groups for image_id in group]
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Select the region sample of `epoch`. Call it before a DataLoader starts its workers."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Batch:
        batch = self._loader.read_image(self.ids[index], self.epoch)
        sample = {name: rows[0] for name, rows in to_public_batch(batch, batch.grid).items()}
        if self._loader.source == BLUR_SOURCE:  # which the trainer makes on its device
            sample["attention"] = _get_blur(batch.grid, self.recipe.loss.blur_sigma)
        side = self.recipe.view.grid
        tokens, pixels = side**2, side * self._loader.patch
        leading_axes = {
            "grid": (side, side),
            "image": (pixels, pixels),
            "dino": (tokens,),
            "clip": (tokens,),
            "attention": (tokens, tokens),
        }
        item = {}
        for name, values in sample.items():
            widths = [(0, 0)] * values.ndim
            for axis, length in enumerate(leading_axes.get(name, ())):
                widths[axis] = (0, length - values.shape[axis])
            item[name] = pad(values, [width for pair in reversed(widths) for width in pair])
        return item

    def by_shape(self, batch: Batch) -> list[Batch]:
        """Split a collated `batch` into one batch per grid, without the zero padding."""
        shapes = torch.stack([batch["grid"][:, :, 0].sum(1), batch["grid"][:, 0].sum(1)], 1)
        parts = []
        for shape in shapes.unique(dim=0):
            (h, w), mask = shape.tolist(), (shapes == shape).all(1)
            part = {name: values[mask] for name, values in batch.items()}
            part["grid"] = part["grid"][:, :h, :w]
            part["image"] = part["image"][:, : h * self._loader.patch, : w * self._loader.patch]
            for name in part.keys() & {"dino", "clip"}:
                part[name] = part[name][:, : h * w]
            if "attention" in part:
                part["attention"] = part["attention"][:, : h * w, : h * w]
            parts.append(part)
        return parts
