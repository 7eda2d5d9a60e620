from functools import partialmethod

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from attncache import AttncacheError, evaluate, extract_cache, losses, score_cache
from attncache.core.geometry import Grid
from attncache.data.labelled.labels import IGNORE_INDEX, build_identity_table, read_mask
from attncache.eval.auc import compute_mean_auc, compute_patch_labels
from attncache.inference.encode import EncodedImage
from attncache.inference.predictor import Predictor
from attncache.reports.targets.sources import TargetSources
from tests.support import make_image


def compute_reference_auc(matrix, labels):
    scores = []
    for row, label in enumerate(labels):
        others = (labels != IGNORE_INDEX) & (np.arange(len(labels)) != row)
        same, different = (
            matrix[row, others & kind] for kind in (labels == label, labels != label)
        )
        if label != IGNORE_INDEX and len(same) and len(different):
            scores.append(
                stats.mannwhitneyu(same, different).statistic / len(same) / len(different)
            )
    return np.mean(scores)


@pytest.mark.parametrize("levels", [2, 10**6])
def test_auc_equals_scipy_rank_sum_with_and_without_ties(levels):
    rng = np.random.default_rng(0)
    for _ in range(5):
        matrix = (np.rint(rng.uniform(-1, 1, (40, 40)) * levels) / levels).astype(np.float32)
        labels = rng.choice([0, 1, 2, IGNORE_INDEX], 40).astype(np.uint16)
        labels[0] = 9
        assert compute_mean_auc(matrix, labels) == pytest.approx(
            compute_reference_auc(matrix.astype(float), labels)
        )


def test_patch_label_is_the_majority_with_padding_ignored():
    labels = np.full((14, 30), 1, np.uint16)
    labels[:, 16:] = 2
    labels[:6, :10] = IGNORE_INDEX
    assert compute_patch_labels(labels, Grid(3, 3), True).tolist() == [
        IGNORE_INDEX,
        1,
        2,
        *[IGNORE_INDEX] * 6,
    ]
    assert compute_patch_labels(labels.T, Grid(3, 3), True)[::3].tolist() == [IGNORE_INDEX, 1, 2]


def test_rows_match_reference_computation(cache_in_each_format, benchmark_directory):
    score = score_cache(cache_in_each_format.path, "folder", benchmark_directory, weights=[0.3, 1])
    configs = [(name, w) for name in ("ijepa", "sam", "sd", "blur") for w in (0.3, 1)]
    assert [(row.source, row.weight) for row in score.rows] == [("none", 0), *configs]

    unrefined, refined = [], []
    for image_id in cache_in_each_format.ids:
        labels = compute_patch_labels(
            read_mask(benchmark_directory / "masks" / image_id, build_identity_table(3)),
            Grid(4, 4),
            True,
        )
        features, attention = (
            cache_in_each_format.read(name, image_id).astype(float) for name in ("dino", "sam")
        )
        unit = features / np.linalg.norm(features, axis=1, keepdims=True)
        similarity = unit @ unit.T
        target = 0.3 * attention / attention.sum(1, keepdims=True) @ similarity + 0.7 * similarity
        unrefined.append(100 * compute_reference_auc(similarity, labels))
        refined.append(100 * compute_reference_auc(target, labels))
    low, high = stats.ttest_rel(refined, unrefined).confidence_interval()
    row = score.rows[3]
    assert score.images == 7
    assert (score.rows[0].auc, row.auc) == pytest.approx((np.mean(unrefined), np.mean(refined)))
    assert (row.gain - row.ci95, row.gain + row.ci95) == pytest.approx((low, high))


def test_only_identical_images_with_matching_masks_are_scored(cache, benchmark_directory):
    make_image(99).save(benchmark_directory / "images/00.png")
    (benchmark_directory / "masks/01.png").unlink()
    Image.new("L", make_image(2).size).save(benchmark_directory / "masks/02.png")
    score = score_cache(cache.path, "folder", benchmark_directory)
    assert (score.images, score.left_out) == (4, 1)
    assert score_cache(cache.path, "folder", benchmark_directory, limit=2).rows[1].ci95 is None

    Image.open(benchmark_directory / "masks/03.png").transpose(Image.Transpose.TRANSPOSE).save(
        benchmark_directory / "masks/03.png"
    )
    with pytest.raises(AttncacheError, match=r"03\.png.*view\.orientation"):
        score_cache(cache.path, "folder", benchmark_directory)
    with pytest.raises(AttncacheError, match=r"ImageSets/Segmentation/val\.txt"):
        score_cache(cache.path, "voc21", benchmark_directory)


def test_real_features_separate_real_regions_and_the_blur_helps(fixtures_directory, tmp_path):
    data = fixtures_directory / "data/coco-stuff164k"
    extract_cache(data / "images/train2017", tmp_path, recipe="b16-16", teachers=["dino"], limit=8)
    score = score_cache(tmp_path, "coco-stuff", data, weights=[0.3])
    assert (score.split, score.images + score.left_out) == ("train", 8)
    assert 75 < score.rows[0].auc < score.rows[1].auc < 95


def test_pooled_miou_equals_that_of_a_student_that_outputs_the_target(
    benchmark_directory, tmp_path, monkeypatch
):
    teachers = ["dino", "clip", "sam"]
    cache = extract_cache(
        benchmark_directory / "images", tmp_path / "cache", recipe="quick-tiny", teachers=teachers
    )
    rows = score_cache(cache.path, "folder", benchmark_directory, weights=[1]).rows
    sources, ids = (
        TargetSources(cache),
        {make_image(seed).size: f"{seed:02}.png" for seed in range(7)},
    )

    def encode_target(image, layout, source):
        image_id = ids[image.size]
        grid = Grid(layout.rows.window_tokens, layout.columns.window_tokens)
        clip, dino = (sources.read_features(name, image_id, grid) for name in ("clip", "dino"))
        attention = source and sources.read_attention(source, image_id, grid)
        target = losses.dense_target(clip, dino, attention, 1, sources.loss.pooling_temperature)
        return EncodedImage(image, target.unflatten(0, grid), layout.rows, layout.columns)

    def encode_batch(predictor, inputs, source):
        return [encode_target(image, layout, source) for image, layout, _ in inputs]

    for row, source in zip(rows, (None, "sam", "blur"), strict=True):
        monkeypatch.setattr(Predictor, "encode_batch", partialmethod(encode_batch, source=source))
        result = evaluate(
            untrained="quick-tiny", benchmark="folder", data=benchmark_directory, protocol="single"
        )
        assert row.pooled.miou == pytest.approx(result.miou)
        assert row.pooled.gain == pytest.approx(result.miou - rows[0].pooled.miou)
    assert rows[1].pooled.low < rows[1].pooled.high
