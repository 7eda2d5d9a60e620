"""The GPU's mixed precision against the CPU's fp32."""

import numpy as np
import pytest
import torch
from PIL import Image

from attncache import (
    Interrupted,
    evaluate,
    extract_cache,
    load_recipe,
    load_student,
    predict_focus,
    train_focus,
    train_primer,
    train_segfix,
    train_student,
)
from tests.methods.conftest import write_shapes_dataset
from tests.methods.focus.support import write_pairs
from tests.ranks import read_metrics, signal_at_step
from tests.support import make_image

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]

GPU = "cuda"
IMAGE_SIZES = [(96, 72)] * 9 + [(72, 96)] * 6 + [(96, 48)]
"""Two grids that fill batches, and one that does not."""
UNPADDED_RECIPES = {
    "quick": ("quick-tiny", {}, "none"),
    "regions": ("tiny", {"view.padding": False}, "sam"),
    "regions-from-activations": (
        "tiny",
        {"view.padding": False, "teachers.activations.trained_blocks": 2, "train.blocks": 2},
        "blur",
    ),
}
"""Each has a recipe, its overrides and the source to train with."""


@pytest.fixture(scope="module")
def mixed_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    for seed, size in enumerate(IMAGE_SIZES):
        make_image(seed, size).save(directory / f"{seed:02}.png")
    return directory


@pytest.fixture(scope="module", params=UNPADDED_RECIPES)
def unpadded(request, mixed_images, tmp_path_factory):
    """An unpadded cache that the CPU extracted, and the source to train with."""
    recipe, overrides, source = UNPADDED_RECIPES[request.param]
    path = tmp_path_factory.mktemp("unpadded")
    cache = extract_cache(mixed_images, path, recipe=recipe, overrides=overrides, device="cpu")
    return cache, source


def train_unpadded(unpadded, out, device=GPU, **settings):
    """Three epochs, so that every frequent grid has steps after its warm-up."""
    cache, source = unpadded
    overrides = {f"train.{name}": value for name, value in ({"epochs": 3} | settings).items()}
    return train_student(
        cache.path, out, source=source, holdout=2, overrides=overrides, device=device
    )


def assert_similar_caches(actual, expected, tolerance):
    assert (actual.ids, set(actual.fields)) == (expected.ids, set(expected.fields))
    for field in expected.fields:
        for image_id in expected.ids:
            values, reference = (c.read(field, image_id).astype("f4") for c in (actual, expected))
            assert np.linalg.norm(values - reference) < tolerance * np.linalg.norm(reference), field


def assert_similar_losses(actual_run, expected_run, tolerance):
    """At every step, so that a step which replays stale inputs is detected."""
    actual, expected = (
        [line["loss"] for line in read_metrics(run)] for run in (actual_run, expected_run)
    )
    assert len(expected) > 1
    assert actual == pytest.approx(expected, rel=tolerance)


def assert_similar_improvement(actual, expected):
    """In the held-out loss. This detects missing updates, which barely change the loss itself."""
    improvements = [run.before["loss"] - run.after["loss"] for run in (actual, expected)]
    assert improvements[0] == pytest.approx(improvements[1], rel=0.25)


@pytest.mark.parametrize(
    ("precision", "compile", "tolerance"),
    [("fp16", False, 0.02), ("bf16", False, 0.05), ("fp16", True, 0.02)],
)
def test_extraction_matches_cpu(images, cache, tmp_path, precision, compile, tolerance):
    overrides = {f"teachers.{name}.precision": precision for name in load_recipe("tiny").teachers}
    overrides |= {"extract.compile": compile, "extract.batch_size": 2}
    on_gpu = extract_cache(images, tmp_path, recipe="tiny", overrides=overrides, device=GPU)
    assert_similar_caches(on_gpu, cache, tolerance)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_training_matches_cpu(cache, tmp_path, precision):
    options = {"source": "sam", "steps": 30, "holdout": 2}
    expected = train_student(cache.path, tmp_path / "cpu", device="cpu", **options)
    overrides = {"train.precision": precision}
    actual = train_student(cache.path, tmp_path / "gpu", overrides=overrides, **options)
    assert actual.device == GPU
    assert actual.after["loss"] == pytest.approx(expected.after["loss"], rel=0.05)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_compiled_training_matches_eager(cache, tmp_path, precision):
    def run_training(compile):
        overrides = {"train.precision": precision, "train.compile": compile}
        options = {"source": "sam", "steps": 10, "holdout": 2, "overrides": overrides}
        return train_student(cache.path, tmp_path / str(compile), **options).after

    assert run_training(True) == pytest.approx(run_training(False), rel=0.02)


def test_run_resumed_with_accumulation_matches_and_loads_on_gpu(cache, tmp_path):
    options = {"source": "sam", "steps": 8, "holdout": 2}
    expected = train_student(cache.path, tmp_path / "uninterrupted", **options)
    with signal_at_step(3), pytest.raises(Interrupted):
        train_student(cache.path, tmp_path / "run", **options)
    overrides = {"train.recompute_activations": True}
    actual = train_student(
        cache.path, tmp_path / "run", micro_batch=1, overrides=overrides, **options
    )
    assert actual.after == pytest.approx(expected.after, rel=0.02)
    assert load_student(tmp_path / "run", device=GPU).dense(make_image(0)).is_cuda


def test_evaluation_matches_cpu(trained_run, benchmark_directory, tmp_path):
    options = {"benchmark": "folder", "data": benchmark_directory, "out": tmp_path / "result.json"}
    expected, actual = (evaluate(trained_run, device=device, **options) for device in ("cpu", GPU))
    assert (actual.miou, actual.auc) == pytest.approx((expected.miou, expected.auc), abs=0.5)


def test_unpadded_extraction_matches_cpu(unpadded, mixed_images, tmp_path):
    expected, _ = unpadded
    recipe = load_recipe(base=expected.recipe)
    actual = extract_cache(mixed_images, tmp_path, recipe=recipe, batch_size=4, device=GPU)
    assert_similar_caches(actual, expected, 0.03)


def test_unpadded_training_matches_cpu(unpadded, tmp_path):
    expected = train_unpadded(unpadded, tmp_path / "cpu", device="cpu")
    actual = train_unpadded(unpadded, tmp_path / "gpu")
    assert actual.device == GPU
    assert_similar_losses(tmp_path / "gpu", tmp_path / "cpu", 0.05)
    assert_similar_improvement(actual, expected)


def test_compiled_unpadded_training_matches_eager(unpadded, tmp_path):
    expected = train_unpadded(unpadded, tmp_path / "eager", compile=False)
    actual = train_unpadded(unpadded, tmp_path / "compiled", compile=True)
    assert_similar_losses(tmp_path / "compiled", tmp_path / "eager", 0.02)
    assert_similar_improvement(actual, expected)


@pytest.mark.parametrize(
    ("unpadded", "compile"),
    [*((name, False) for name in UNPADDED_RECIPES), ("quick", True)],
    indirect=["unpadded"],
)
def test_resumed_unpadded_training_matches_uninterrupted(unpadded, tmp_path, compile):
    expected = train_unpadded(unpadded, tmp_path / "uninterrupted", compile=compile)
    with signal_at_step(10), pytest.raises(Interrupted):
        train_unpadded(unpadded, tmp_path / "resumed", compile=compile)
    actual = train_unpadded(unpadded, tmp_path / "resumed", compile=compile)
    assert_similar_losses(tmp_path / "resumed", tmp_path / "uninterrupted", 0.01)
    assert_similar_improvement(actual, expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.5), ("auto", 2)])
def test_quick_extracts_trains_and_evaluates(
    mixed_images, benchmark_directory, tmp_path, precision, tolerance
):
    cache = extract_cache(mixed_images, tmp_path / "cache", recipe="quick-tiny", device=GPU)
    train_student(cache.path, tmp_path / "run", source="none", device=GPU)
    options = {
        "benchmark": "folder",
        "data": benchmark_directory,
        "limit": 3,
        "out": tmp_path / "result.json",
    }
    expected = evaluate(tmp_path / "run", device="cpu", **options)
    options["out"] = tmp_path / "gpu.json"
    actual = evaluate(tmp_path / "run", device=GPU, precision=precision, **options)
    assert (actual.miou, actual.auc) == pytest.approx((expected.miou, expected.auc), abs=tolerance)


def test_mpvit_training_matches_cpu(images, tmp_path):
    extract_cache(images, tmp_path / "cache", recipe="tiny", device=GPU)
    extract_cache(images, tmp_path / "cache", recipe="mpvit", teachers=["clip"], device=GPU)
    architecture = {"depths": [1, 1, 1, 1], "widths": [8, 8, 16, 16], "paths": [1, 2, 1, 1]}
    overrides = {"mpvit.options": architecture, "train.lr": 1e-4}
    options = {"recipe": "mpvit", "overrides": overrides, "steps": 4, "batch_size": 3}
    for name, device in (("cpu", "cpu"), ("gpu", GPU)):
        train_student(tmp_path / "cache", tmp_path / name, source="none", device=device, **options)
    assert_similar_losses(tmp_path / "gpu", tmp_path / "cpu", 0.05)


def assert_similar_variants(actual, expected):
    """Compare the mIoU without the method, with it, and of its controls."""
    assert len(expected.variants) > 1
    actual_scores, expected_scores = ([v["miou"] for v in r.variants] for r in (actual, expected))
    assert actual_scores == pytest.approx(expected_scores, abs=1)


def test_segfix_matches_cpu(tmp_path):
    data = write_shapes_dataset(tmp_path / "data", range(4))
    for name, device in (("cpu", "cpu"), ("gpu", GPU)):
        train_segfix("folder", data, tmp_path / name, recipe="segfix-tiny", device=device)
    assert_similar_losses(tmp_path / "gpu", tmp_path / "cpu", 0.05)
    unseen = write_shapes_dataset(tmp_path / "unseen", range(20, 23))
    options = {"benchmark": "folder", "data": unseen, "predictions": unseen / "coarse"}
    results = (evaluate(segfix=tmp_path / "gpu", device=d, **options) for d in (GPU, "cpu"))
    assert_similar_variants(*results)


def test_priming_matches_cpu(tmp_path):
    data = write_shapes_dataset(tmp_path / "data", range(4))
    options = {"examples": data, "steps": 4, "batch_size": 2, "overrides": {"train.log_every": 1}}
    for name, device in (("cpu", "cpu"), ("gpu", GPU)):
        train_primer("tiny", "folder", data, tmp_path / name, device=device, **options)
    assert_similar_losses(tmp_path / "gpu", tmp_path / "cpu", 0.05)
    unseen = write_shapes_dataset(tmp_path / "unseen", range(20, 23))
    options = {"benchmark": "folder", "data": unseen, "protocol": "single"}
    options |= {"primer": tmp_path / "gpu", "out": tmp_path / "result.json"}
    assert_similar_variants(*(evaluate(device=device, **options) for device in (GPU, "cpu")))


def test_focus_learns_and_its_predictions_match_cpu(tmp_path):
    """Losses differ between devices, since dropout and point sampling use per-device RNGs."""
    images, masks = write_pairs(tmp_path, range(4))
    train_focus(images, masks, tmp_path / "run", recipe="focus-tiny", steps=24, device=GPU)
    losses = [line["loss"] for line in read_metrics(tmp_path / "run")]
    assert np.mean(losses[-4:]) < np.mean(losses[:4])
    for name, device in (("cpu", "cpu"), ("gpu", GPU)):
        predict_focus(tmp_path / "run", images, tmp_path / name, device=device)
    for path in images.iterdir():
        actual, expected = (
            np.float32(Image.open(tmp_path / n / "masks" / path.name)) for n in ("gpu", "cpu")
        )
        assert np.abs(actual - expected).mean() < 0.03 * 255


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_rows_on_device_match_rows_from_storage(unpadded, tmp_path, precision):
    options = {"precision": precision, "epochs": 20}
    train_unpadded(unpadded, tmp_path / "storage", keep_in_memory=False, **options)
    train_unpadded(unpadded, tmp_path / "device", **options)
    assert_similar_losses(tmp_path / "device", tmp_path / "storage", 0.01)
