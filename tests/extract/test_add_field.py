"""Fields computed by a user's function."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from attncache import (
    AttncacheError,
    add_field,
    cache_info,
    convert_cache,
    extract_cache,
    repair_cache,
    score_cache,
    show_cache,
    train_student,
    verify_cache,
)
from tests.support import (
    flip_bit,
    get_shard_stats,
    join_processes,
    read_all_files,
    start_process,
    write_images,
)


def make_random_attention(image, tokens=16):
    """Return (tokens, tokens) attention, seeded by every pixel of `image`."""
    return np.random.default_rng(int(image.sum())).dirichlet(np.ones(tokens), tokens)


def test_added_attention_is_equivalent_to_teacher_attention(
    cache, cache_copy, benchmark_directory, tmp_path
):
    by_pixels = {cache.read("image", i).tobytes(): cache.read("sam", i) for i in cache.ids}
    add_field(cache_copy, "my_sam", "attention", lambda image: by_pixels[image.tobytes()])
    options = {"steps": 2, "holdout": 2}
    runs = [train_student(cache_copy, tmp_path / s, source=s, **options) for s in ("my_sam", "sam")]
    assert runs[0].after == pytest.approx(runs[1].after, rel=1e-3)
    aucs = {
        row.source: row.auc
        for row in score_cache(cache_copy, "folder", benchmark_directory, weights=[1]).rows
    }
    assert aucs["my_sam"] == pytest.approx(aucs["sam"], abs=0.1)
    assert "my_sam" in Path(show_cache(cache_copy, tmp_path / "show", count=1).page).read_text()


def test_tensor_features_are_computed_from_cached_pixels(cache_copy_in_each_format):
    def get_corner_pixels(image):
        return torch.tensor(image[:4, :4], dtype=torch.float32, requires_grad=True).flatten(0, 1)

    cache = add_field(cache_copy_in_each_format, "my_colours", "features", get_corner_pixels)
    for image_id in cache.ids:
        expected = cache.read("image", image_id)[:4, :4].reshape(16, 3).astype("f2")
        np.testing.assert_array_equal(cache.read("my_colours", image_id), expected, strict=True)
    assert verify_cache(cache_copy_in_each_format).ok


def test_interrupted_and_partitioned_calls_match_single_call(cache, cache_copy, tmp_path):
    expected = add_field(
        convert_cache(cache.path, tmp_path / "whole"), "x", "attention", make_random_attention
    )
    calls = iter(range(5))
    with pytest.raises(StopIteration):
        add_field(
            cache_copy,
            "x",
            "attention",
            lambda image: (next(calls), make_random_attention(image))[1],
        )
    assert cache_info(cache_copy).fields["x"].missing_shards == [1, 2]
    committed = get_shard_stats(cache_copy)
    call = (add_field, cache_copy, "x", "attention", make_random_attention)
    processes = [start_process(*call, part=f"{index}/2") for index in (0, 1, 1)]
    assert join_processes(*processes) == [0, 0, 0]
    assert read_all_files(cache_copy) == read_all_files(expected.path)
    assert committed.items() < get_shard_stats(cache_copy).items()


def test_unpadded_compact_cache_uses_native_grids(images, tmp_path):
    options = {"teachers": ["dino"], "compact": True, "overrides": ["view.padding=false"]}
    cache = extract_cache(images, tmp_path, recipe="tiny", **options)

    def make_native_attention(image):
        return make_random_attention(image, image.shape[0] * image.shape[1] // 16**2)

    for _ in range(2):
        cache = add_field(cache, "x", "attention", make_native_attention)
    for image_id in cache.ids:
        token_mask, stored = cache.read("dino", image_id).any(1), cache.read("x", image_id)
        expected = make_native_attention(cache.read("image", image_id))
        np.testing.assert_allclose(stored[token_mask][:, token_mask], expected, atol=2e-3)
    assert not all(cache.read("dino", image_id).any(1).all() for image_id in cache.ids)
    assert verify_cache(tmp_path, recompute=7, images=images).ok


@pytest.mark.parametrize(
    ("name", "kind", "output", "pattern"),
    [
        ("x", "attention", np.eye(9), r"\(9, 9\).*\(16, 16\)"),
        ("x", "attention", np.ones((16, 16)), r"sum.* 15\b"),
        ("x", "attention", 2 * np.eye(16) - 1 / 16, r"-0\.0625"),
        ("x", "features", np.full((16, 2), 1e6), "fp16"),
        ("x", "features", np.ones(16), r"\(16,\).*\(16, C\)"),
        ("x", "features", None, "NoneType"),
        ("x", "regions", np.eye(16), "kind.*'regions'"),
        ("../x", "attention", np.eye(16), r"name='\.\./x'.*a-z"),
        ("sam", "attention", np.eye(16), "name='sam'"),
        ("blur", "attention", np.eye(16), "name='blur'"),
    ],
)
def test_invalid_arguments_are_rejected_without_writing(
    cache, cache_copy, name, kind, output, pattern
):
    with pytest.raises(AttncacheError, match=pattern):
        add_field(cache_copy, name, kind, lambda image: output)
    assert read_all_files(cache_copy) == read_all_files(cache.path)


def test_different_function_cannot_extend_field(cache_copy):
    add_field(cache_copy, "x", "attention", make_random_attention, part="0/2")
    before = read_all_files(cache_copy)
    with pytest.raises(AttncacheError, match=r"`compute`.*\d+%"):
        add_field(cache_copy, "x", "attention", lambda image: np.eye(16))
    with pytest.raises(AttncacheError, match=r"kind\b.*attention.*features"):
        add_field(cache_copy, "x", "features", make_random_attention)
    assert read_all_files(cache_copy) == before


def test_cache_with_added_field_can_be_extended_and_repaired(images_copy, tmp_path, caplog):
    path = extract_cache(images_copy, tmp_path / "cache", recipe="tiny", teachers=["dino"]).path
    add_field(path, "x", "attention", make_random_attention)
    extract_cache(write_images(images_copy, [7]), path)
    assert re.search(r" x .*add_field", caplog.text)
    flip_bit(path / "dino/c.0.0.0", 30)
    with pytest.raises(AttncacheError, match=r"x/c\.1\.0\.0.*add_field"):
        repair_cache(path, images_copy)
    add_field(path, "x", "attention", make_random_attention)
    assert verify_cache(path, recompute=1, images=images_copy).ok
