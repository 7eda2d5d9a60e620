"""Teachers on an image's unpadded grid."""

import pytest
import torch
from torch.nn.functional import normalize

from attncache.core.geometry import Grid
from attncache.extract.teachers import attention
from attncache.extract.teachers.clip import compute_window_slices
from attncache.extract.teachers.sam import load_encoder
from tests.support import build_teacher, compute_teacher_output, make_decoded_image, make_image

WIDE, TALL = (
    make_decoded_image(seed, make_image(seed, size))
    for seed, size in enumerate([(90, 60), (45, 120)])
)
SETTINGS = {"view.grid": 6}


@pytest.mark.parametrize("name", ["dino", "clip", "activations", "sam", "sd", "ijepa"])
def test_mixed_shape_batch_matches_single_images(name):
    model, images = build_teacher(name, SETTINGS, "quick-tiny"), [WIDE, TALL, WIDE]
    for actual, image in zip(model([model.prepare(i) for i in images]), images, strict=True):
        assert actual.shape == model.field.shape
        torch.testing.assert_close(
            actual, compute_teacher_output(model, image), atol=1e-5, rtol=1e-4
        )


def test_sam_matches_library_built_for_unpadded_shape():
    model = build_teacher("sam", SETTINGS | {"teachers.sam.layers": [3]}, "quick-tiny")
    section = model.field.recipe["teachers"]["sam"]
    stock, _ = load_encoder(model.settings(**section), "sam")
    stock.pos_embed.data = stock.pos_embed[:, :4]
    for layer in (1, 3):  # offsets of up to three rows
        stock.blocks[layer].attn.rel_pos_h.data = stock.blocks[layer].attn.rel_pos_h[2:-2]
    maps, softmax = [], torch.Tensor.softmax
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.Tensor, "softmax", lambda x, dim: maps.append(softmax(x, dim)) or maps[-1]
        )
        stock(model.normalise(model.upload_canvases([model.prepare(WIDE)])))
    actual = Grid(4, 6).crop_attention(compute_teacher_output(model, WIDE))
    torch.testing.assert_close(actual, maps[3].mean(0), atol=1e-5, rtol=1e-4)


def test_pooling_between_grids_equals_averaging_blocks():
    maps = torch.rand(24, 24).softmax(1)
    expected = maps.view(2, 2, 2, 3, 2, 2, 2, 3).sum((1, 3, 5, 7)).view(4, 4) / 6
    torch.testing.assert_close(attention.pool_attention(maps, Grid(4, 6), Grid(2, 2)), expected)


def test_dense_target_is_normalised_sum_of_normalised_windows():
    model = build_teacher("clip", SETTINGS | {"teachers.clip.ensemble": False}, "quick-tiny")
    pixels = model.model.normalise(model.upload_canvases([model.prepare(WIDE)]))
    total = torch.zeros(4, 6, 16)
    for y in range(3):
        for x in range(5):
            window = pixels[:, :, 16 * y : 16 * y + 32, 16 * x : 16 * x + 32]
            total[y : y + 2, x : x + 2] += normalize(model.model(window).dense[0]).view(2, 2, 16)
    actual = Grid(4, 6).crop_tokens(compute_teacher_output(model, WIDE))
    torch.testing.assert_close(actual, normalize(total.view(24, 16)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("length", "starts"), [(28, [0, 7, 14]), (21, [0, 7]), (14, [0]), (9, [0])]
)
def test_windows_are_spread_evenly_to_both_ends(length, starts):
    windows = compute_window_slices(length, 14, 8)
    assert ([window.start for window in windows], windows[-1].stop) == (starts, length)
