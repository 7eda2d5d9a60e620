import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import roi_align

from attncache.core import geometry
from attncache.core.geometry import Grid
from attncache.core.refine import blur_attention, cosine_matrix, refine_similarity
from attncache.core.roi import build_roi_matrix
from attncache.data.regions import Cell, cells_to_boxes


@pytest.mark.parametrize(("grid", "bins"), [(4, 3), (16, 3), (35, 3), (35, 1), (7, 2), (2, 5)])
def test_roi_matrix_equals_torchvision(grid, bins):
    torch.manual_seed(grid)
    features = torch.randn(2, 5, grid, grid)
    boxes = torch.rand(2, 12, 2, 2).sort(2).values.flatten(2)
    boxes[:, 0] = torch.tensor([0, 0, 1, 1])
    boxes[:, 1:7] = torch.from_numpy(cells_to_boxes([Cell(6, 3, row, 2) for row in range(6)]))
    expected = roi_align(features, list(boxes * grid), bins, aligned=True)
    pooled = build_roi_matrix(boxes, Grid(grid, grid), bins) @ features.flatten(2).mT
    torch.testing.assert_close(
        pooled.reshape(24, bins**2, 5), expected.flatten(2).mT, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("unit_diagonal", [True, False])
def test_refinement_follows_its_formula_and_renormalises(unit_diagonal):
    torch.manual_seed(0)
    similarity, attention = cosine_matrix(torch.randn(2, 9, 4)), torch.randn(2, 9, 9).softmax(-1)
    expected = 0.3 * attention @ similarity + 0.7 * similarity
    if unit_diagonal:
        expected[:, range(9), range(9)] = 1
    torch.testing.assert_close(
        refine_similarity(similarity, 1.01 * attention, 0.3, unit_diagonal), expected
    )


@pytest.mark.parametrize("grid", [16, 35])
def test_blur_is_gaussian_and_scales_with_grid(grid):
    cells = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).double()
    expected = (-(torch.cdist(cells, cells) ** 2) / (2 * (2 * grid / 35) ** 2)).softmax(-1)
    torch.testing.assert_close(blur_attention(Grid(grid, grid), 2.0), expected.float())


def test_images_are_padded_at_end_and_crops_on_both_sides():
    white = Image.new("RGB", (100, 50), "white")
    rows = geometry.resize_and_pad(white, 20).any((1, 2))
    assert rows.tolist() == [True] * 10 + [False] * 10
    rows = geometry.crop_to_square(white, np.float32([0, 0, 1, 1]), 20).any((1, 2))
    assert rows.tolist() == [False] * 5 + [True] * 10 + [False] * 5


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_extreme_shapes_keep_at_least_one_pixel(size):
    white = Image.new("RGB", size, "white")
    assert geometry.resize_and_pad(white, 32).any()
    for box in cells_to_boxes([Cell(6, 6, 0, 0), Cell(6, 6, 5, 5)]):
        assert geometry.crop_to_square(white, box, 32).max() == 255
