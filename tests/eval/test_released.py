"""Every kind of version 1 result must be readable and reproducible."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from attncache import evaluate, evaluate_foreground
from attncache.eval.result import read_result

RELEASED = Path(__file__).parents[1] / "released"
STUDENT = RELEASED / "model-v1.safetensors"
SMALL = {"protocol.short_side": 48, "protocol.window": 32, "protocol.stride": 16}
KINDS = ["text", "examples", "predictions", "segfix", "primer"]


def write_shifted_masks(data, scale=1):
    directory = data / f"shifted-{scale}"
    directory.mkdir()
    for path in (data / "masks").iterdir():
        mask = np.roll(np.asarray(Image.open(path)) % 255, 5, axis=1)
        Image.fromarray(mask * np.uint8(scale)).save(directory / path.name)
    return directory


def evaluate_kind(kind, directory, out=None):
    data = shutil.copytree(RELEASED / "results-v1/data", directory / "data")
    examples = RELEASED / "results-v1/examples"
    options = {
        "text": {"run": STUDENT, "overrides": SMALL},
        "examples": {"untrained": "tiny", "examples": examples, "protocol": "single"},
        "predictions": {"predictions": write_shifted_masks(data)},
        "segfix": {
            "run": STUDENT,
            "segfix": RELEASED / "segfix-v1.safetensors",
            "overrides": SMALL,
        },
        "primer": {
            "primer": RELEASED / "primer-v1.safetensors",
            "noise": [0, 20],
            "classes": ["background", "<b>cat", "dog"],
            "protocol": "single",
        },
    }[kind]
    return evaluate(benchmark="folder", data=data, out=out, **options)


def score_foreground(directory):
    data = shutil.copytree(RELEASED / "results-v1/data", directory / "data")
    ground_truth = data / "truth"
    ground_truth.mkdir()
    for path in (data / "masks").iterdir():
        Image.fromarray(np.asarray(Image.open(path)) == 1).save(ground_truth / path.name)
    return evaluate_foreground(write_shifted_masks(data, scale=100), ground_truth)


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_result_is_read_and_reproduced(kind, tmp_path):
    expected = read_result(RELEASED / f"results-v1/{kind}.json")
    actual = evaluate_kind(kind, tmp_path)
    assert (actual.protocol_id, actual.conditions) == (expected.protocol_id, expected.conditions)
    for name in ("miou", "pixel_accuracy", "boundary_f", "boundary_iou", "auc", "per_class"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=0.05)
    assert actual.segfix == pytest.approx(expected.segfix, abs=0.05)
    assert len(actual.variants) == len(expected.variants)
    for row, expected_row in zip(actual.variants, expected.variants, strict=True):
        assert (row["name"], row["noise"]) == (expected_row["name"], expected_row["noise"])
        assert row["miou"] == pytest.approx(expected_row["miou"], abs=0.05)


def test_version_1_foreground_scores_are_reproduced(tmp_path):
    expected = json.loads((RELEASED / "results-v1/foreground.json").read_text())
    actual = score_foreground(tmp_path)
    for name in ("s_measure", "e_mean", "f_max", "f_weighted", "mae", "ber", "images"):
        assert getattr(actual, name) == pytest.approx(expected[name])
