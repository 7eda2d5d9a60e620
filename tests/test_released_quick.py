"""The cache, runs and result of `quick-tiny` that version 0.2.0 wrote must remain usable.

`cache-v1-quick` contains the images of `IMAGE_SIZES` in shards of five, with activations for one
trained block. `run-v1-quick` was stopped after step 3 of 8, within its first epoch, and
`run-v1-quick-finished` is the same run without a stop. `results-v1/quick.json` scores the latter.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from attncache import evaluate, extract_cache, open_cache, train_student, verify_cache
from attncache.eval.result import read_result
from tests.ranks import read_metrics
from tests.support import make_image, read_all_files

RELEASED = Path(__file__).parent / "released"
CACHE, FINISHED_RUN = RELEASED / "cache-v1-quick", RELEASED / "run-v1-quick-finished"
IMAGE_SIZES = [(64, 48), (48, 64), (64, 32)] * 2 + [(64, 48), (48, 64), (64, 48)]
TRAIN_OPTIONS = {"source": "none", "holdout": 1, "overrides": ["train.blocks=1"]}


def write_images(directory, sizes):
    directory.mkdir()
    for seed, size in enumerate(sizes):
        make_image(seed, size).save(directory / f"{seed:02}.png")
    return directory


def test_extended_released_cache_matches_new_extraction(tmp_path):
    images = write_images(tmp_path / "images", [*IMAGE_SIZES, (48, 64), (64, 64)])
    released = open_cache(CACHE)
    assert (len(released), set(released.fields)) == (9, {"image", "dino", "clip", "activations"})

    extended = extract_cache(images, shutil.copytree(CACHE, tmp_path / "extended"))
    overrides = {"teachers.activations.trained_blocks": 1}
    expected = extract_cache(images, tmp_path / "new", recipe="quick-tiny", overrides=overrides)
    assert verify_cache(extended.path).ok
    assert extended.ids == expected.ids == [*released.ids, "09.png", "10.png"]
    for name, field in released.fields.items():
        assert field.fingerprint == expected.get_field(name).fingerprint
        for image_id in released.ids:
            np.testing.assert_array_equal(
                extended.read(name, image_id), released.read(name, image_id)
            )
        for image_id in expected.ids:
            pair = (cache.read(name, image_id) for cache in (extended, expected))
            np.testing.assert_allclose(*pair, atol=1e-3, rtol=2e-3)


def test_released_checkpoint_resumes_in_its_original_order(tmp_path):
    run = shutil.copytree(RELEASED / "run-v1-quick", tmp_path / "run")
    first_lines = (run / "metrics.jsonl").read_text()
    summary = train_student(CACHE, run, **TRAIN_OPTIONS)
    assert (run / "metrics.jsonl").read_text().startswith(first_lines)  # it did not restart
    assert read_metrics(run) == [
        pytest.approx(line, rel=1e-4) for line in read_metrics(FINISHED_RUN)
    ]
    assert summary.identity == json.loads((FINISHED_RUN / "summary.json").read_text())["identity"]
    weights = (load_file(path / "model.safetensors") for path in (run, FINISHED_RUN))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_released_finished_run_is_recognised_and_unchanged(tmp_path):
    run = shutil.copytree(FINISHED_RUN, tmp_path / "run")
    summary = train_student(CACHE, run, **TRAIN_OPTIONS)
    assert (summary.steps, summary.after["loss"]) == (8, read_metrics(run)[-1]["held_out_loss"])
    assert read_all_files(run) == read_all_files(FINISHED_RUN)


def test_released_result_is_reproduced(tmp_path):
    expected = read_result(RELEASED / "results-v1/quick.json")
    actual = evaluate(
        FINISHED_RUN,
        benchmark="folder",
        data=RELEASED / "results-v1/data",
        overrides={"protocol.short_side": 48, "protocol.window": 32, "protocol.stride": 16},
        out=tmp_path / "result.json",
    )
    assert (actual.protocol_id, actual.conditions) == (expected.protocol_id, expected.conditions)
    for name in ("miou", "pixel_accuracy", "boundary_f", "boundary_iou", "auc", "per_class"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=0.05)
