import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from attncache import AttncacheError, load_recipe
from attncache.core.geometry import Grid
from attncache.models import calibration
from attncache.models.student import VitStudent

CLIP = {"model": "vit_base_patch16_clip_quickgelu_224", "attention": "calibrated"}


def compute_reference_outlier_factors(tokens):
    points = tokens.double().numpy()
    distances = ((points[:, None] - points) ** 2).sum(-1)
    neighbours = [np.argsort(row)[1:31] for row in distances]
    radius = np.array([row[n[-1]] for row, n in zip(distances, neighbours, strict=True)])
    density = np.array(
        [1 / np.maximum(distances[i, n], radius[n]).mean() for i, n in enumerate(neighbours)]
    )
    return np.array([density[n].mean() / density[i] for i, n in enumerate(neighbours)])


def compute_reference_features(student, pixels, grid):
    """Run SC-CLIP's steps on one image, with the published blocks 4, 9 and 11."""
    trunk, last = student.trunk, student.trunk.blocks[-1]
    outputs = [student.forward_tokens(pixels, blocks)[0] for blocks in range(12)]
    x, c = [tokens[1:] for tokens in outputs], [tokens[0] for tokens in outputs]
    outliers = np.argsort(-compute_reference_outlier_factors(x[11]))[: round(0.05 * grid.tokens)]

    def repair_outliers(tokens):
        tokens = tokens.clone()
        for i in outliers:
            neighbours = [
                j
                for j in range(grid.tokens)
                if j not in outliers
                and abs(np.subtract(divmod(i, grid.w), divmod(j, grid.w))).max() <= 1
            ]
            tokens[i] = tokens[neighbours].mean(0)
        return tokens

    def pool_tokens(tokens, similarity):
        weights = similarity * (similarity >= 0.4)
        return weights / weights.sum(1, keepdim=True) @ tokens

    s9, s4 = (cosine_similarity(z[:, None], z[None], dim=-1) for z in (repair_outliers(x[9]), x[4]))
    m = 3 * (s9 - s9.mean())
    m = m.masked_fill(m < 0, -torch.inf).softmax(1)

    def apply_attention(tokens):
        _, keys, values = (
            part.chunk(2, 1) for part in last.attn.qkv(last.norm1(tokens)).chunk(3, 1)
        )
        heads = [(m + (k @ k.T / 8).softmax(1)) / 2 @ v for k, v in zip(keys, values, strict=True)]
        return last.attn.proj(torch.cat(heads, 1))

    y = (
        apply_attention(pool_tokens(repair_outliers(x[11]), s9))
        + 0.3 * c[11]
        + apply_attention(sum(x[4:11]))
        + 0.3 * sum(c[4:11])
    )
    return trunk.head(trunk.norm(pool_tokens(y, s4)))


def test_calibrated_head_matches_reference_implementation():
    recipe = load_recipe("tiny", {"student": CLIP | {"options": {"depth": 12}}})
    student, grid = VitStudent(recipe.student), Grid(6, 9)
    pixels = torch.randn(2, 3, 96, 144, generator=torch.Generator().manual_seed(0))
    expected = torch.stack(
        [compute_reference_features(student, image[None], grid) for image in pixels]
    )
    torch.testing.assert_close(student(pixels).dense, expected, atol=1e-4, rtol=1e-4)


def test_flat_images_single_patches_and_surrounded_outliers_stay_finite():
    student = VitStudent(load_recipe("tiny", {"student": CLIP}).student)
    for pixels in (torch.zeros(1, 3, 96, 96), torch.randn(1, 3, 16, 16)):
        assert student(pixels).dense.isfinite().all()
    tokens, all_outliers = torch.randn(1, 6, 4), torch.ones(1, 6, dtype=torch.bool)
    assert torch.equal(calibration.replace_outliers(tokens, all_outliers, Grid(2, 3)), tokens)


def test_model_without_class_token_is_rejected():
    recipe = load_recipe("tiny", {"student": CLIP | {"model": "vit_base_patch16_siglip_224"}})
    with pytest.raises(AttncacheError, match=r"student\.attention.*vit_base_patch16_siglip_224"):
        VitStudent(recipe.student)
