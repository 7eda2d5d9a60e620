import pytest
import torch

from attncache.inference.decode import _ScoreMaps
from attncache.inference.encode import interpolate_rows


@pytest.mark.parametrize("seed", range(4))
def test_pruned_argmax_matches_full_argmax(seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(5, 7, 40, generator=generator) + torch.randn(40, generator=generator)
    row_weights, column_weights = (
        interpolate_rows(torch.eye(5), 900),
        interpolate_rows(torch.eye(7), 700),
    )
    expected = torch.einsum("yh,hwq,xw->yxq", row_weights, values, column_weights)
    actual = torch.full((900, 700), -1)
    for slices, best, index in _ScoreMaps(values, row_weights, column_weights).iter_argmax_tiles():
        torch.testing.assert_close(best, expected[slices].amax(-1))
        actual[slices] = index
    torch.testing.assert_close(expected.gather(2, actual[..., None])[..., 0], expected.amax(-1))
