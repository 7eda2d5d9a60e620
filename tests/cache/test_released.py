"""Files from released versions must stay fully readable. Never regenerate `tests/released`.

`cache-v1` is the `tiny` recipe at grid 2 in shards of two, with `dino`, `crops` and `sam`. It was
made from images 0 and 1 and an empty file, and then extended with image 2 and `--draws 3`.
`cache-v1-tar` is its compact webdataset copy. `run-v1` is a run on it, stopped at step 2 of 4,
and `model-v1` is that run's final model.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from attncache import (
    cache_info,
    convert_cache,
    extract_cache,
    load_student,
    open_cache,
    train_student,
    verify_cache,
)
from attncache.core import geometry
from attncache.data.image import DecodedImage
from attncache.data.regions import RegionSampler
from attncache.data.sampler import compute_epoch_order
from tests.support import (
    build_teacher,
    compute_teacher_output,
    make_image,
    read_all_files,
    write_images,
)

RELEASED = Path(__file__).parents[1] / "released"
IDS = ["00.png", "01.png", "02.png"]


def test_region_sampling_is_stable():
    expected = [(6, 3, 0, 0), (6, 3, 2, 2), (6, 3, 4, 0), (6, 3, 5, 0)]
    assert RegionSampler(0, 4).sample_cells("a.jpg", 0) == expected
    assert RegionSampler(7, 3).sample_cells("写真/b.png", 5) == [(1, 1, 0, 0)]


def test_epoch_order_is_stable():
    """Checkpoints store only the step, so resuming depends on this order."""
    expected = [7, 14, 8, 5, 9, 0, 10, 1, 11, 2, 6, 3, 12, 4, 13]
    assert compute_epoch_order([6, 6, 3], 2, "order", 0, 1).tolist() == expected


def test_v1_cache_matches_teacher_outputs():
    cache = open_cache(RELEASED / "cache-v1")
    assert (cache.ids, list(cache.skipped)) == (IDS, ["empty.png"])
    models = {name: build_teacher(name, ["view.grid=2"]) for name in ("dino", "sam", "crops")}
    models["crops.2"] = models["crops"].select_sample_range(2, 3)
    for seed, image_id in enumerate(IDS):
        np.testing.assert_array_equal(
            cache.read("image", image_id), geometry.resize_longest_side(make_image(seed), 32)
        )
        image = DecodedImage(image_id, make_image(seed), "")
        for name, model in models.items():
            expected = compute_teacher_output(model, image)
            # Version 1 resized crops with Pillow, which rounds a few pixels differently.
            atol = 3e-2 if name.startswith("crops") else 1e-4
            np.testing.assert_allclose(cache.read(name, image_id), expected, atol=atol, rtol=2e-3)


def test_v1_compact_tar_cache_matches_within_quantization_step():
    compact, cache = open_cache(RELEASED / "cache-v1-tar"), open_cache(RELEASED / "cache-v1")
    assert (compact.ids, compact.skipped) == (cache.ids, cache.skipped)
    for name in cache.fields:
        step = {"dino": 0.15, "sam": 1.2e-3}.get(name, 0)
        for image_id in IDS:
            actual, expected = compact.read(name, image_id), cache.read(name, image_id)
            np.testing.assert_allclose(actual, expected, atol=step, rtol=0)


@pytest.mark.parametrize("name", ["cache-v1", "cache-v1-offsets"])
def test_v1_cache_copy_has_identical_metadata_and_shards(tmp_path, name):
    copy = read_all_files(convert_cache(RELEASED / name, tmp_path).path)
    released = read_all_files(RELEASED / name)
    assert copy.keys() == released.keys()
    for key in copy:
        if b'"weights": "/' in released[key]:
            assert b'"weights": "/' not in copy[key]
        else:
            assert copy[key] == released[key], key


def test_v1_compact_cache_reports_recorded_error():
    error = cache_info(RELEASED / "cache-v1-tar").fields["sam"].error
    assert (error["images"], 0 < error["mean"] <= error["max"]) == (2, True)


@pytest.mark.parametrize("name", ["cache-v1", "cache-v1-tar"])
def test_v1_cache_verifies_extends_and_trains(tmp_path, name):
    path = shutil.copytree(RELEASED / name, tmp_path / "cache")
    assert verify_cache(path).ok
    images = write_images(tmp_path / "images", [3])
    assert extract_cache(images, path, teachers=["dino", "crops", "sam"]).ids == [*IDS, "03.png"]
    run = train_student(path, tmp_path / "run", source="sam", steps=3, holdout=1)
    assert run.after["loss"] == pytest.approx(0.9007, rel=1e-2)


def test_v1_model_loads():
    student = load_student(RELEASED / "model-v1.safetensors")
    assert (student.record["blend"], student.record["step"]) == (0.7, 4)
    assert student.dense(make_image(0))[0, 0, :3].tolist() == pytest.approx(
        [0.34505, -0.89642, -0.25981], abs=1e-4
    )


def test_v1_checkpoint_resumes_to_released_model(tmp_path):
    shutil.copytree(RELEASED / "run-v1", tmp_path / "run")
    options = {"source": "sam", "steps": 4, "holdout": 1, "overrides": ["train.blocks=1"]}
    train_student(RELEASED / "cache-v1", tmp_path / "run", **options)
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 2
    models = (tmp_path / "run/model.safetensors", RELEASED / "model-v1.safetensors")
    torch.testing.assert_close(*map(load_file, models), atol=1e-4, rtol=0)


def test_v1_cache_extension_preserves_precision_and_teachers(tmp_path, monkeypatch):
    monkeypatch.setattr("attncache.runtime.device.has_bf16", lambda: True)
    path = shutil.copytree(RELEASED / "cache-v1", tmp_path / "cache")
    cache = extract_cache(write_images(tmp_path / "images", [3]), path)
    assert list(cache.fields) == list(open_cache(RELEASED / "cache-v1").fields)
    for name in ("crops", "crops.2", "sam"):
        assert cache.get_shard(name, 3).notes["computed_with"] == "cpu float32"
