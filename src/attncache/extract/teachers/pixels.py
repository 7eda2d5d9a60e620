"""The student's input pixels, stored so that training needs no image files."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attncache.cache.manifest import IMAGE_FIELD, CacheField
from attncache.core import geometry
from attncache.core.settings import Recipe
from attncache.data.image import DecodedImage
from attncache.extract.teachers.base import Teacher, TeacherConfig
from attncache.extract.teachers.resizing import resize_decoded_image
from attncache.models.vit import build_trunk


class PixelsTeacher(Teacher):
    """The oriented image, resized to the student's input size but not padded."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(IMAGE_FIELD, TeacherConfig(), recipe, torch.device("cpu"))
        self.patch: int = build_trunk(recipe.student, "student").patch_embed.patch_size[0]
        self.side = self.view.grid * self.patch
        self.field = CacheField(
            name=IMAGE_FIELD,
            kind="image",
            dtype="uint8",
            shape=(None, None, 3),
            recipe={"view": recipe.view.to_dict()},
            details={"input_side": self.side},
        )

    def prepare(self, decoded: DecodedImage) -> geometry.Pixels:
        size = self.view.get_resized_size(decoded.image.size, self.patch)
        return resize_decoded_image(decoded, size)

    def compute(self, inputs: Sequence[geometry.Pixels]) -> Sequence[Tensor]:
        """Return uint8 (H, W, 3) pixels for each image of `inputs`."""
        return [torch.from_numpy(pixels.copy()) for pixels in inputs]
