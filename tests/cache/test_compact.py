import numpy as np
import pytest
import zarr

from attncache import cache_info, convert_cache, extract_cache, verify_cache
from attncache.cache.compact import QUANTIZATION_STEPS, quantize_values
from attncache.cache.manifest import CacheField
from attncache.cache.verify import find_attention_error
from attncache.extract.recompute import compute_target_error
from attncache.extract.teachers.dino import DinoTeacher
from tests.support import FORMATS, read_all_files

OPTIONS = {"recipe": "tiny", "shard_size": 3}


def compute_reference_error(exact, stored):
    """Compute the target error of `stored` against `exact` from its definition, in NumPy."""

    def compute_targets(features, attention):
        unit = features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)
        similarity = unit @ unit.T
        rows = attention / attention.sum(1, keepdims=True, dtype=float)
        target = 0.3 * rows @ similarity + 0.7 * similarity
        np.fill_diagonal(target, 1)
        return [matrix - matrix.mean(1, keepdims=True) for matrix in (similarity, target)]

    similarity, target = compute_targets(*exact)
    return np.linalg.norm(compute_targets(*stored)[1] - target) / np.linalg.norm(
        target - similarity
    )


def read_target_inputs(cache, image_id):
    return cache.read("dino", image_id), cache.read("sam", image_id)


def test_rounded_rows_sum_to_exactly_one():
    rows = np.random.default_rng(0).dirichlet(np.full(300, 0.1), 300)
    rows[0] = np.eye(300)[7]
    rounded = quantize_values("attention", rows.astype("f2"), QUANTIZATION_STEPS["attention"])
    assert (rounded.dtype, rounded.min()) == (np.float16, 0)
    assert (rounded.sum(1, dtype=float) == 1).all()
    assert np.abs(rounded - rows).max() < 1.5 * QUANTIZATION_STEPS["attention"]


@pytest.mark.parametrize("scale", [1e-5, 0.03, 1, 40, 5000])
def test_quantized_features_preserve_norms_and_basis_at_any_scale(scale):
    rng = np.random.default_rng(0)
    features = (scale * rng.normal(size=(90, 70)) * rng.uniform(0.7, 1.5, (90, 1))).astype("f2")
    features[3] = 0
    rounded = quantize_values("features", features, QUANTIZATION_STEPS["features"]).astype(float)
    features = features.astype(float)
    assert np.linalg.norm(rounded - features) < 0.04 * np.linalg.norm(features)
    norms = [np.linalg.norm(array, axis=1) for array in (rounded, features)]
    np.testing.assert_allclose(*norms, rtol=0.02)


def test_error_feedback_changes_cosines_less_than_nearest_rounding():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(256, 8)) @ rng.normal(size=(8, 192)) + rng.normal(size=(256, 192))
    features = (features / features.std()).astype("f2")
    with_feedback, nearest = (
        quantize_values("features", features, 2**-4),
        np.rint(features * 16) / 16,
    )
    errors = [
        compute_target_error((features, None), (rounded, None))
        for rounded in (with_feedback, nearest)
    ]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("format", FORMATS)
def test_recomputed_error_matches_reference(images, cache, tmp_path, format):
    extract_cache(images, tmp_path / "a", teachers=["sam"], compact=True, format=format, **OPTIONS)
    compact = extract_cache(images, tmp_path / "a", teachers=list(cache.recipe["teachers"]))
    convert_cache(cache.path, tmp_path / "b", compact=True, format=format)
    assert read_all_files(tmp_path / "b") == read_all_files(tmp_path / "a")
    result = verify_cache(compact.path, recompute=7, images=images)
    max_error = max(
        compute_reference_error(read_target_inputs(cache, i), read_target_inputs(compact, i))
        for i in cache.ids
    )
    assert result.ok
    assert result.recomputed["sam"].target_error == pytest.approx(max_error, rel=0.01)
    assert 0 < result.recomputed["dino"].target_error < 1


def test_quantizing_attention_does_not_load_dino(images, tmp_path, monkeypatch):
    monkeypatch.setattr(DinoTeacher, "__init__", lambda *_: pytest.fail("DINOv2 was loaded."))
    cache = extract_cache(images, tmp_path / "a", teachers=["sam"], **OPTIONS)
    convert_cache(cache.path, tmp_path / "b", compact=True)
    extract_cache(images, tmp_path / "c", teachers=["sam"], compact=True, **OPTIONS)
    assert read_all_files(tmp_path / "b") == read_all_files(tmp_path / "c")
    assert verify_cache(tmp_path / "c", recompute=1, images=images).ok


def test_activations_have_bounded_relative_error():
    rng = np.random.default_rng(0)
    exact = (rng.normal(size=(50, 40)) * np.geomspace(0.05, 500, 40)).astype("f2")
    exact[0, :2] = 65504, -65504
    rounded = quantize_values("activations", exact, QUANTIZATION_STEPS["activations"])
    np.testing.assert_allclose(rounded.astype(float), exact.astype(float), rtol=2**-6, atol=2**-20)
    assert not (rounded[1:].view("u2") % 32).any()


@pytest.mark.parametrize(("height", "width"), [(1, 6), (6, 2), (6, 6)])
def test_unpadded_image_matches_its_native_grid(height, width):
    rng, count = np.random.default_rng(0), height * width
    token_indices = np.flatnonzero(np.outer(np.arange(6) < height, np.arange(6) < width))

    def pad_to_square(kind, values):
        square = np.zeros((36, 36), "f2")
        square[np.ix_(token_indices, token_indices if kind == "attention" else range(36))] = values
        return square

    native = {
        "features": rng.normal(size=(count, 36)),
        "attention": rng.dirichlet([1] * count, count),
    }
    native = {kind: values.astype("f2") for kind, values in native.items()}
    rounded = {
        kind: quantize_values(kind, values, QUANTIZATION_STEPS[kind])
        for kind, values in native.items()
    }
    exact, stored = (
        [pad_to_square(*item) for item in arrays.items()] for arrays in (native, rounded)
    )
    for kind, square, expected in zip(native, exact, stored, strict=True):
        np.testing.assert_array_equal(
            quantize_values(kind, square, QUANTIZATION_STEPS[kind]), expected
        )
    expected = compute_reference_error(native.values(), rounded.values())
    assert compute_target_error(exact, stored) == pytest.approx(expected, rel=0.01)

    def find_error(attention, padding=False):
        settings = {"recipe": {"view": {"padding": padding}}, "details": {}}
        field = CacheField(name="x", kind="attention", dtype="float16", shape=(36, 36), **settings)
        return find_attention_error(field, attention.astype("f2"))

    attention = exact[1]
    assert find_error(attention) is None
    assert (find_error(attention, padding=True) is None) == (count == 36)
    assert find_error(attention * 0) is not None
    assert find_error(attention * (np.arange(36) > 0)[:, None]) is not None
    assert (find_error(np.roll(attention, 5, axis=1)) is None) == (count == 36)


def test_stock_zarr_reads_compact_arrays_as_fp16(cache, tmp_path):
    compact = convert_cache(cache.path, tmp_path, compact=True)
    for name in ("sam", "dino"):
        stock = zarr.open_array(tmp_path / name, mode="r")[4]
        np.testing.assert_array_equal(stock, compact.read(name, "04.png"), strict=True)
    np.testing.assert_array_equal(compact.read("crops", "04.png"), cache.read("crops", "04.png"))


@pytest.mark.slow
def test_real_sam_l_meets_the_size_and_error_targets(fixtures_directory, tmp_path):
    sam = {"teachers.sam.model": "vit_l", "teachers.sam.weights": "hf:facebook/sam-vit-large"}
    options = {"recipe": "b16-35", "overrides": sam, "grid": 35, "teachers": ["dino", "sam"]}
    cache = extract_cache(
        fixtures_directory / "data/coco/val2017", tmp_path / "a", limit=3, **options
    )
    compact = convert_cache(cache.path, tmp_path / "b", compact=True)
    fields = cache_info(compact.path).fields
    assert (fields["dino"].bytes + fields["sam"].bytes) / 3 < 1.4e6
    assert (
        max(
            compute_reference_error(read_target_inputs(cache, i), read_target_inputs(compact, i))
            for i in cache.ids
        )
        < 0.015
    )
