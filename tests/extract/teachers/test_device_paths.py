"""The GPU code paths, run on a CPU and compared with reference implementations."""

import numpy as np
import pytest
import torch
from PIL import Image

from attncache.core import geometry
from attncache.data.image import DecodedImage
from attncache.data.regions import Cell, RegionSampler, cells_to_boxes
from attncache.extract.teachers import attention, crop_resizing, resizing, sam, sam_blocks
from attncache.extract.teachers.crop_resizing import (
    prepare_crops,
    resize_crops,
    resize_crops_batched,
)
from tests.support import build_teacher, compute_teacher_output

CPU = torch.device("cpu")


def make_noise_image(width, height):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return DecodedImage(f"{width}x{height}", Image.fromarray(pixels), "")


def assert_close_to_pillow(actual, expected, max_fraction):
    difference = np.abs(np.asarray(actual, int) - expected)
    assert difference.max() <= 2
    assert (difference > 0).mean() < max_fraction


@pytest.mark.parametrize(
    ("resize", "max_fraction"), [(resize_crops, 0.02), (resize_crops_batched, 0.002)]
)
def test_crops_match_pillow(monkeypatch, resize, max_fraction):
    monkeypatch.setattr(crop_resizing, "_PIXELS_PER_PRODUCT", 3 * 128**2)
    monkeypatch.setattr(crop_resizing, "MAX_SOURCE_PIXELS", 300**2)
    crops, expected = [], []
    for size in [(171, 93), (40, 333), (150, 190), (3, 2), (1, 1), (48, 48), (310, 300)]:
        decoded = make_noise_image(*size)
        boxes = cells_to_boxes(
            [Cell(1, 1, 0, 0), *RegionSampler(0, 4).list_unique_cells(decoded.id, 4)]
        )
        crops += prepare_crops(decoded, boxes, 48)
        expected += [geometry.crop_to_square(decoded.image, box, 48) for box in boxes]
    assert_close_to_pillow(resize(crops, 48, CPU), np.stack(expected), max_fraction)


def test_sam_input_matches_pillow(monkeypatch):
    monkeypatch.setattr(sam, "_MIN_VECTORISED_SIDE", 0)
    model = build_teacher("sam")
    for decoded in (
        make_noise_image(70, 50),
        make_noise_image(150, 200),
        make_noise_image(500, 90),
    ):
        assert_close_to_pillow(
            model.prepare(decoded).pixels, geometry.resize_and_pad(decoded.image, 96), 0.02
        )


def test_resized_pixels_are_cached_until_image_is_freed():
    decoded = make_noise_image(30, 20)
    key = id(decoded)
    resized = resizing.resize_decoded_image(decoded, (9, 6))
    assert resizing.resize_decoded_image(decoded, (9, 6)) is resized
    del decoded
    assert key not in resizing._pixels_by_image


@pytest.mark.parametrize("tile_scores", [3 * 10 * 4, 3 * 10 * 10 * 2])
def test_batched_attention_matches_reference_softmax(monkeypatch, tile_scores):
    monkeypatch.setitem(attention.MAX_SCORES_PER_TILE, "cpu", tile_scores)
    q, k, v = torch.randn(3, 5, 3, 10, 4, generator=torch.Generator().manual_seed(0))
    expected = (q @ k.mT / 2).softmax(-1)
    total = torch.ones(5, 10, 10)
    torch.testing.assert_close(attention.accumulate_attention_batched(total, q, k, v), expected @ v)
    torch.testing.assert_close(total, 1 + expected.sum(1))


def test_folded_global_attention_matches_explicit_bias(monkeypatch):
    model, decoded = build_teacher("sam", ["view.padding=false"]), make_noise_image(90, 60)
    generator = torch.Generator().manual_seed(0)
    for name, table in model.encoder.named_buffers():
        if name.endswith("_table"):
            table.normal_(generator=generator)
    expected = compute_teacher_output(model, decoded)
    monkeypatch.setattr(sam_blocks, "_add_maps_by_head", sam_blocks._add_maps_folded)
    torch.testing.assert_close(compute_teacher_output(model, decoded), expected)
