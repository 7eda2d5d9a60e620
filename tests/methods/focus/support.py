import numpy as np
from PIL import Image

from attncache.core.recipe import load_task_recipe
from attncache.data.sampler import BatchRequest
from attncache.methods.focus.config import FocusRecipe
from attncache.methods.focus.loader import FocusLoader
from attncache.methods.focus.masks import find_pairs
from tests.support import CPU, make_image

FP32 = {"train.precision": "fp32", "teachers.dino.precision": "fp32"}
CACHED = FP32 | {
    "model.cached": True,
    "model.dino_rate": 0,
    "model.dino_width": 16,
    "edges.inject": False,
    "augment": False,
    "refiner": False,
}


def load_tiny_recipe(overrides=()):
    return load_task_recipe(FocusRecipe, "focus-full", "focus-tiny", FP32 | dict(overrides))


def write_pairs(directory, seeds):
    """Write dark images of several shapes, each with a white rectangle as its foreground."""
    images, masks = directory / "images", directory / "masks"
    images.mkdir(), masks.mkdir()
    for seed in seeds:
        pixels = np.asarray(make_image(seed)) // 3
        mask = np.zeros(pixels.shape[:2], bool)
        top, left = np.random.default_rng(seed).integers(0, np.array(mask.shape) // 2)
        mask[top:, left:][: mask.shape[0] // 2, : mask.shape[1] // 2] = True
        pixels[mask] = 255
        Image.fromarray(pixels).save(images / f"{seed:02}.png")
        Image.fromarray(mask * np.uint8(255)).save(masks / f"{seed:02}.png")
    return images, masks


def build_loader(pairs, recipe):
    mask_pairs, _ = find_pairs(*pairs, "image", False)
    return FocusLoader({pair.file.name: pair for pair in mask_pairs}, recipe, CPU)


def load_batch(pairs, recipe, count=2, epoch=0):
    loader = build_loader(pairs, recipe)
    return loader.load_batch(BatchRequest(loader.id_groups[0][:count], epoch))
