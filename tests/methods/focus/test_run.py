"""`focus train`, `predict` and `eval`, end to end."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from attncache import (
    AttncacheError,
    Interrupted,
    extract_cache,
    load_recipe,
    load_student,
    open_cache,
    write_report,
)
from attncache.cli.app import app
from attncache.core.io.outputs import OUTPUT_MANIFEST_FILE
from attncache.data.image import hash_file
from attncache.data.sampler import BatchRequest
from attncache.methods.focus.metrics import evaluate_foreground
from attncache.methods.focus.predict import FocusPredictor, predict_focus, resize_to_image
from attncache.methods.focus.train import train_focus
from attncache.models.vit import Vit
from attncache.runs.serialization import open_saved_model
from benchmarks import focus, focus_ecssd
from tests.methods.focus.support import CACHED, FP32, build_loader, load_tiny_recipe, write_pairs
from tests.ranks import launch_command, signal_at_step
from tests.support import join_processes, make_image, read_all_files, run_python

RELEASED = Path(__file__).parents[2] / "released"


def load_weights(run):
    return load_file(run / "model.safetensors")


def test_resumed_run_matches_uninterrupted_run(pairs, full_run, tmp_path, offline):
    with signal_at_step(2), pytest.raises(Interrupted):
        train_focus(*pairs, tmp_path, recipe="focus-tiny", overrides=FP32)
    with pytest.raises(AttncacheError, match=f"{tmp_path}.*checkpoint"):
        FocusPredictor(tmp_path)
    predictor = FocusPredictor(next(tmp_path.glob("checkpoints/*")))
    assert predictor(make_image(0, (9, 5))).shape == (5, 9)
    train_focus(*pairs, tmp_path, recipe="focus-tiny", overrides=FP32)
    torch.testing.assert_close(load_weights(tmp_path), load_weights(full_run), rtol=0, atol=0)
    assert load_weights(tmp_path)["model.focus.edges.injectors.0.gamma"].any()
    assert not any("refiner" in name for name in load_weights(tmp_path))


def test_two_ranks_train_with_empty_mask(pairs_copy, tmp_path):
    images, masks = pairs_copy
    Image.new("L", Image.open(images / "00.png").size).save(masks / "00.png")
    settings = CACHED | {"model.background": False}
    command = ["focus", "train", "--images", images, "--masks", masks, "--out", tmp_path / "run"]
    command += [f"--set={key}={str(value).lower()}" for key, value in settings.items()]
    assert join_processes(*launch_command([*command, "--recipe", "focus-tiny"], ranks=2)) == [0, 0]
    assert json.loads((tmp_path / "run/summary.json").read_text())["ranks"] == 2


def test_run_initialises_from_another_run(pairs, full_run, cached_run, tmp_path):
    options = {"recipe": "focus-tiny", "steps": 0}
    train_focus(*pairs, tmp_path / "a", overrides={"model.weights": full_run}, **options)
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(full_run))
    with pytest.raises(AttncacheError, match=r"cached/model\.safetensors"):
        train_focus(*pairs, tmp_path / "b", overrides={"model.weights": cached_run}, **options)


def test_cached_run_predicts_accurate_masks_at_image_size(pairs, cached_run, tmp_path):
    result = predict_focus(cached_run, pairs[0], tmp_path / "soft")
    with pytest.raises(AttncacheError, match=r"soft/masks .*training"):
        evaluate_foreground(tmp_path / "soft", pairs[1])
    anonymous = shutil.copytree(tmp_path / "soft/masks", tmp_path / "anonymous")
    assert evaluate_foreground(anonymous, pairs[1]).s_measure > 0.8
    assert result.random_weights
    for image, *outputs in zip(
        sorted(pairs[0].iterdir()), result.masks, result.cutouts, strict=True
    ):
        pixels, mask, cutout = (np.asarray(Image.open(path)) for path in (image, *outputs))
        np.testing.assert_array_equal(cutout, np.dstack([pixels * (mask > 0)[..., None], mask]))
    (hard,) = predict_focus(cached_run, image, tmp_path / "hard", binary=True).masks
    np.testing.assert_array_equal(Image.open(hard), 255 * (mask > 127))


def test_online_features_match_cached_features(pairs, cached_run):
    predictor = FocusPredictor(cached_run, precision="fp32")
    loader = build_loader(pairs, predictor.recipe)
    loader.attach_cache(open_cache(f"{cached_run}-cache"))
    sample = {
        name: value[0].numpy()
        for name, value in loader.load_batch(BatchRequest(["03.png"], 0)).items()
    }
    image = Image.open(pairs[0] / "03.png")
    np.testing.assert_array_equal(predictor(image), predictor.predict_mask(sample, image.size))


@pytest.mark.parametrize("size", [(200, 50), (20, 30)])
def test_resize_to_image_removes_padding(size):
    extent, centres = np.divide(size[::-1], max(size)), (torch.arange(48) + 0.5) / 48
    coordinates = torch.stack(torch.meshgrid(centres, centres, indexing="ij"))[None]
    actual = resize_to_image(coordinates, (192, 192), extent, size)[0]
    assert actual.shape[1:] == size[::-1]
    assert actual.mean((1, 2)).tolist() == pytest.approx(extent / 2, abs=2e-3)


def test_distillation_cache_is_reused_unmodified(pairs, tmp_path):
    fp32 = {"teachers.dino.precision": "fp32"}
    cache = tmp_path / "cache"
    extract_cache(pairs[0], cache, recipe="tiny", overrides=fp32, teachers=["dino"])
    before = read_all_files(cache)
    options = {"recipe": "focus-tiny", "cache": cache, "steps": 1, "limit": 4}
    with pytest.raises(AttncacheError, match=r"teachers\.dino\.options"):
        train_focus(*pairs, tmp_path / "run", overrides=CACHED, **options)
    same = CACHED | {"teachers.dino.options": load_recipe("tiny").teachers["dino"]["options"]}
    assert train_focus(*pairs, tmp_path / "run", overrides=same, **options).images == 4
    assert read_all_files(cache) == before


def test_cache_with_other_fields_is_not_extended(pairs, cache_copy, tmp_path):
    before, options = read_all_files(cache_copy), {"recipe": "focus-tiny", "overrides": CACHED}
    with pytest.raises(AttncacheError, match="--image-root"):
        train_focus(
            *pairs, tmp_path / "run", cache=cache_copy, image_root=pairs[0].parent, **options
        )
    assert read_all_files(cache_copy) == before


def test_arguments_are_validated_before_extraction(pairs, trained_run, tmp_path):
    options = {"recipe": "focus-tiny", "overrides": CACHED, "cache": tmp_path / "cache"}
    with pytest.raises(AttncacheError, match=r"\b999\b"):
        train_focus(*pairs, tmp_path / "run", batch_size=999, **options)
    with pytest.raises(AttncacheError, match=f"--out {trained_run}"):
        train_focus(*pairs, trained_run, **options)
    assert not list(tmp_path.iterdir())


def test_prediction_requires_cached_dinov2_weights(pairs, cached_run, tmp_path):
    state = Vit(load_tiny_recipe().teachers.dino, "dino").trunk.state_dict()
    save_file(state, tmp_path / "same")
    save_file({name: 2 * value for name, value in state.items()}, tmp_path / "other")
    assert FocusPredictor(cached_run, original=tmp_path / "same").dino
    for name in ("other", "missing"):
        with pytest.raises(AttncacheError, match="--original"):
            FocusPredictor(cached_run, original=tmp_path / name)


def test_invalid_inputs_raise_before_writing(pairs_copy, tmp_path, caplog):
    def run_training(overrides=CACHED, **options):
        out = tmp_path / "run"
        return train_focus(*pairs_copy, out, recipe="focus-tiny", overrides=overrides, **options)

    with pytest.raises(AttncacheError, match=r"refiner\.weights.*refiner=false"):
        run_training({"refiner.weights": tmp_path / "missing"})
    with pytest.raises(AttncacheError, match="--cache"):
        run_training({}, cache=tmp_path / "run-cache")
    (pairs_copy[1] / "05.png").unlink()
    with pytest.raises(AttncacheError, match=r"images/05\.png.*--paired-only"):
        run_training()
    for name in ("00.png", "01.png"):
        Image.new("RGB", Image.open(pairs_copy[0] / name).size).save(pairs_copy[1] / name)
    with pytest.raises(AttncacheError, match=r"empty.*masks/00\.png"):
        run_training(paired_only=True, limit=2)
    assert not list(tmp_path.glob("run*"))

    run = run_training(paired_only=True, steps=2, holdout=1)
    assert run.images == 4
    assert np.isfinite(run.after["loss"])
    assert "2 empty masks" in caplog.text
    Image.new("L", Image.open(pairs_copy[0] / "00.png").size, 255).save(pairs_copy[1] / "00.png")
    with pytest.raises(AttncacheError, match=r"data\.pairs"):
        run_training(paired_only=True, steps=2, holdout=1)


def test_prediction_does_not_overwrite_other_files(pairs_copy, full_run, cached_run, tmp_path):
    (images, masks), out = pairs_copy, tmp_path / "out"
    predict_focus(full_run, images / "00.png", out)
    shutil.copy(images / "01.png", tmp_path / "00.png")
    (out / "cutouts" / "00.png").write_bytes(b"retouched")
    before = read_all_files(tmp_path)
    predict_focus(full_run, images / "00.png", out)
    for arguments, pattern in [
        ((cached_run, images, out), rf"{out}(?!/).*--out"),
        ((full_run, tmp_path / "00.png", out), r"out/masks/00\.png"),
        ((full_run, images, masks), rf"{masks}.*focus\.json"),
        ((full_run, images, images / "out"), "--images"),
        ((RELEASED / "model-v1.safetensors", images, out), r"model-v1\.safetensors.*focus train"),
        ((tmp_path / "missing", images, out), "/missing.*focus train"),
    ]:
        with pytest.raises(AttncacheError, match=pattern):
            predict_focus(*arguments)
    assert read_all_files(tmp_path) == before


def test_prediction_computes_only_missing_outputs(pairs, full_run, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "attncache")
    predict_focus(full_run, pairs[0], tmp_path)
    assert re.search("cpu.*fp32", caplog.text)
    with Image.open(tmp_path / "masks/00.png") as mask:
        metadata = PngInfo()
        for key, text in mask.text.items():
            metadata.add_text(key, text)
        Image.new("L", mask.size, 77).save(tmp_path / "masks/00.png", pnginfo=metadata)
    (tmp_path / "cutouts/01.png").write_bytes(b"retouched")
    before, predict, sizes = read_all_files(tmp_path), FocusPredictor.predict_mask, []
    (tmp_path / "cutouts/00.png").unlink()
    (tmp_path / "masks/01.png").unlink()

    def record_size(self, sample, size):
        sizes.append(size)
        return predict(self, sample, size)

    monkeypatch.setattr(FocusPredictor, "predict_mask", record_size)
    predict_focus(full_run, pairs[0], tmp_path)
    assert sizes == [make_image(1).size]
    changed = {
        name for name, content in read_all_files(tmp_path).items() if content != before[name]
    }
    assert changed == {"cutouts/00.png", OUTPUT_MANIFEST_FILE}
    assert Image.open(tmp_path / "cutouts/00.png").getchannel("A").getextrema() == (77, 77)


def test_run_inherits_training_image_hashes(pairs, full_run, tmp_path):
    others = write_pairs(tmp_path, [10, 11])
    options = {"recipe": "focus-tiny", "steps": 0, "overrides": {"model.weights": full_run}}
    train_focus(*others, tmp_path / "run", **options)
    hashes = {
        hash_file(path) for directory in (pairs[0], others[0]) for path in directory.iterdir()
    }
    assert open_saved_model(tmp_path / "run", "focus").trained_on & hashes == hashes


def test_report_compares_runs_on_same_masks(full_run, cached_run, tmp_path, page):
    runs, scores, pairs = tmp_path / "study", {}, write_pairs(tmp_path, [10, 11])
    for name, run in (("<full>", full_run), ("=cached", cached_run)):
        predict_focus(shutil.copytree(run, runs / name), pairs[0], tmp_path / name)
        scores[name] = evaluate_foreground(tmp_path / name, pairs[1], run=runs / name)
        assert scores[name].random_weights
    with pytest.raises(AttncacheError, match="--run"):
        evaluate_foreground(tmp_path / "<full>", pairs[1], run=runs / "=cached")
    page.goto(Path(write_report(runs).page).as_uri())
    rows = page.locator("table.scores").first.locator("tr").all_inner_texts()[1:]
    assert [row.split()[:2] for row in rows] == [
        [name, f"{result.s_measure:.3f}"] for name, result in scores.items()
    ]
    assert "model.cached" in page.inner_text("body")
    assert "'=cached" in (runs / "report.csv").read_text()
    assert "<full>" not in (runs / "report.md").read_text()
    assert page.locator(".legend > span").all_inner_texts() == list(scores)


def test_load_student_rejects_focus_run(full_run):
    with pytest.raises(AttncacheError, match="attncache train"):
        load_student(full_run)


def test_released_model_predictions_are_unchanged():
    predictor = FocusPredictor(RELEASED / "focus-v1.safetensors", precision="fp32")
    expected = np.asarray(Image.open(RELEASED / "focus-v1.png"), int)
    assert np.ptp(expected) > 100
    assert np.abs(predictor(make_image(0, (48, 36))) - expected).max() <= 2


def test_commands_print_one_json_object(pairs, tmp_path):
    def run_command(*arguments):
        result = CliRunner().invoke(app, ["focus", *map(str, arguments), "--json"])
        return json.loads(result.stdout)

    images, masks = ("--images", pairs[0]), ("--masks", pairs[1])
    options = "--recipe", "focus-tiny", "--steps", 1, "--task", "Shadow"
    assert run_command("train", *images, *masks, "--out", tmp_path / "run", *options)[
        "random_weights"
    ]
    unseen = write_pairs(tmp_path, range(10, 16))
    images, masks = ("--images", unseen[0]), ("--masks", unseen[1])
    assert (
        len(run_command("predict", tmp_path / "run", *images, "--out", tmp_path / "out")["masks"])
        == 6
    )
    assert 0 < run_command("eval", "--predictions", tmp_path / "out", *masks)["mae"] < 1


def test_help_and_scoring_import_neither_torch_nor_transformers():
    code = "import sys, attncache.cli.app, attncache.methods.focus.metrics; print(*sys.modules)"
    loaded = set(run_python("-c", code).stdout.split())
    assert "attncache.cli.focus" in loaded
    assert not loaded & {"torch", "transformers"}


def test_benchmarks_run(pairs_copy, tmp_path):
    pairs_copy[1].rename(tmp_path / "ground_truth_mask")
    overrides = CACHED | {"train.steps": 1}
    result = focus_ecssd.compare_methods(tmp_path, tmp_path / "out", 4, 2, "focus-tiny", overrides)
    rows = result["rows"]
    for method in ("pca", "probe", "focus"):
        directories = tmp_path / "out" / method, tmp_path / "ground_truth_mask"
        assert rows[method]["mae"] == evaluate_foreground(*directories, paired_only=True).mae
    timings = focus.measure_step_times(
        {"full": load_tiny_recipe(), "cached": load_tiny_recipe(CACHED)}, 1, tmp_path
    )
    assert all(len(s["seconds"]) == 1 and np.isfinite(s["losses"]).all() for s in timings.values())
