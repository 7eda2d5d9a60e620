"""Spatial alignment of all models' inputs, on an image whose colours encode its coordinates."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d

from attncache import extract_cache, load_recipe
from attncache.core.geometry import Grid
from attncache.core.roi import build_roi_matrix
from attncache.data.sampler import BatchRequest
from attncache.models.student import VitStudent
from attncache.train.distil.cached import CacheLoader
from tests.support import CPU, build_teacher, compute_teacher_output, make_decoded_image

GRID = 12
SETTINGS = {"view.grid": GRID, "teachers.sd.size": 96, "extract.draws": 6}
FIRST_LAYER = {
    "dino": lambda t: (t.model.trunk.patch_embed, t.model.normalise),
    "ijepa": lambda t: (t.model.trunk.patch_embed, t.model.normalise),
    "crops": lambda t: (t.model.trunk.patch_embed, t.model.normalise),
    "sam": lambda t: (t.encoder.patch_embed, t.normalise),
    "sd": lambda t: (t.vae.encoder.conv_in, t.normalise),
}


def capture_input_colours(layer, normalise, run):
    """Call `run`, and return the inputs of `layer` as colours in [0, 1]."""
    inputs = []
    with layer.register_forward_pre_hook(lambda _, x: inputs.append(x[0])):
        run()
    return (torch.cat(inputs) * normalise.std + normalise.mean) / 255


@pytest.fixture(params=[(360, 240), (180, 360)])
def coordinate_image(request, tmp_path):
    """Red is x, green is y, and blue distinguishes the image from its padding."""
    width, height = request.param
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    image = Image.fromarray(np.rint(255 * np.dstack([x, y, np.ones_like(x)])).astype(np.uint8))
    image.save(tmp_path / "0.png")
    cache = extract_cache(
        [tmp_path / "0.png"],
        tmp_path / "cache",
        recipe="tiny",
        overrides=SETTINGS,
        teachers=["dino", "crops"],
    )
    return make_decoded_image(0, image), CacheLoader(cache, "none", CPU)


def test_teachers_and_student_receive_same_cells(coordinate_image):
    image, loader = coordinate_image
    width, height = image.image.size
    centres = (torch.arange(GRID) + 0.5) / GRID * max(width, height)
    y, x = torch.meshgrid(centres / height, centres / width, indexing="ij")
    expected = torch.stack([x, y, torch.ones_like(x)]) * ((x < 1) & (y < 1))

    student = VitStudent(load_recipe("tiny").student)
    batch = loader.read_batch(BatchRequest([image.id], 0))
    captured = {
        "student": capture_input_colours(
            student.trunk.patch_embed,
            student.normalise,
            lambda: student(student.normalise(batch["image"])),
        )
    }
    for name in ("dino", "ijepa", "sam", "sd"):
        model = build_teacher(name, SETTINGS)
        captured[name] = capture_input_colours(
            *FIRST_LAYER[name](model), lambda model=model: compute_teacher_output(model, image)
        )
    for name, colours in captured.items():
        assert (adaptive_avg_pool2d(colours, GRID)[0] - expected).abs().max() < 0.005, name


def test_each_box_covers_its_crop(coordinate_image):
    image, loader = coordinate_image
    crops = build_teacher("crops", SETTINGS)
    for sample_index in range(6):
        batch = loader.read_batch(BatchRequest([image.id], sample_index))
        valid = batch["valid"][0]
        inputs = [
            crops.render_crops(image, crops.region_sampler.sample_cells(image.id, sample_index))
        ]
        colours = capture_input_colours(
            *FIRST_LAYER["crops"](crops), lambda inputs=inputs: crops(inputs)
        )
        in_crop = colours.sum((2, 3))

        pixels = batch["image"].flatten(1, 2) / 255  # one token per pixel, for precision
        in_box = (build_roi_matrix(batch["boxes"], Grid(16 * GRID, 16 * GRID), 1) @ pixels)[
            0, valid
        ]
        assert (in_box / in_box[:, 2:] - in_crop / in_crop[:, 2:]).abs().max() < 0.005
        stored = batch["crops"][0, valid].float()
        torch.testing.assert_close(stored, crops(inputs)[0], atol=2e-3, rtol=1e-3)
