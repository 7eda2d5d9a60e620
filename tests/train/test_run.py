import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from attncache import AttncacheError, extract_cache, open_cache, train_live, train_student
from attncache.data.sampler import BatchRequest
from attncache.train.distil.cached import CacheLoader
from tests.checkpoints import TINY_RECIPE, save_diffusion, save_sam, save_vit
from tests.support import CPU, read_all_files, run_python


def test_run_writes_metrics_and_reduces_held_out_loss(cache, tmp_path):
    run = train_student(cache.path, tmp_path, source="sam", steps=10, holdout=2)
    assert (run.images, len(run.held_out), run.random_weights) == (5, 2, True)
    assert run.after["loss"] < run.before["loss"]
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, 11))
    assert lines[0].keys() > {"loss", "context", "content", "region", "images_per_s", "data_wait_s"}
    assert json.loads((tmp_path / "recipe.json").read_text())["train"]["steps"] == 10
    assert json.loads((tmp_path / "summary.json").read_text())["after"] == run.after


def test_weights_depend_on_source_but_not_workers(cache, tmp_path):
    def train_weights(source, workers):
        out = tmp_path / f"{source}{workers}"
        train_student(cache.path, out, source=source, overrides={"train.workers": workers})
        return (out / "model.safetensors").read_bytes()

    assert train_weights("sam", 0) == train_weights("sam", 3) != train_weights("none", 0)


def test_live_run_matches_cached(images, cache, tmp_path):
    options = {"source": "ijepa", "steps": 7, "holdout": 2}
    cached = train_student(cache.path, tmp_path / "cached", **options)
    live = train_live(images, tmp_path / "live", recipe="tiny", **options)
    assert live.held_out == cached.held_out
    assert live.after == pytest.approx(cached.after, rel=2e-3)


def test_live_run_reports_broken_image_before_training(images_copy, tmp_path):
    (images_copy / "05.png").write_bytes(b"")
    with pytest.raises(AttncacheError, match=r"05\.png"):
        train_live(images_copy, tmp_path / "run", recipe="tiny", source="none", steps=1)
    assert not (tmp_path / "run").exists()


def test_training_needs_no_teacher_weights_or_network(images_copy, tmp_path, offline):
    directory = tmp_path / "teachers"
    overrides = {
        "teachers.sd.weights": save_diffusion(directory / "sd"),
        "teachers.sam.weights": save_sam(directory / "sam.pth"),
        "teachers.dino.weights": save_vit(directory / "dino", TINY_RECIPE.teachers["dino"]),
        "teachers.ijepa.weights": save_vit(directory / "ijepa", TINY_RECIPE.teachers["ijepa"]),
        "student.weights": save_vit(
            tmp_path / "student", TINY_RECIPE.student.to_dict(), 16, scale=2
        ),
    }
    cache = extract_cache(images_copy, tmp_path / "cache", recipe="tiny", overrides=overrides)
    assert cache.fields["sam"].weights == str(directory / "sam.pth")
    shutil.rmtree(directory)
    shutil.rmtree(images_copy)
    for source in ("sd", "sam", "ijepa"):
        assert not train_student(cache.path, tmp_path / source, source=source).random_weights

    moved = (tmp_path / "student").rename(tmp_path / "moved")
    with pytest.raises(AttncacheError, match=r"--set student\.weights=PATH"):
        train_student(cache.path, tmp_path / "again", source="sam")
    with pytest.raises(AttncacheError, match=r"student\.weights.*sha256.*crops"):
        train_student(cache.path, tmp_path / "again", source="sam", random_weights=True)
    train_student(
        cache.path, tmp_path / "again", source="sam", overrides={"student.weights": moved}
    )
    torch.testing.assert_close(
        *(load_file(tmp_path / run / "model.safetensors") for run in ("sam", "again"))
    )


def test_train_command_imports_no_teacher_library(cache, tmp_path):
    arguments = ["train", "--cache", cache.path, "--source", "sd", "--out", tmp_path, "--json"]
    result = run_python("-X", "importtime", "-m", "attncache", *arguments)
    assert json.loads(result.stdout)["steps"] == 6
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "timm" in imported
    assert not imported & {"diffusers", "segment_anything", "transformers", "attncache.extract"}


def test_epochs_beyond_region_samples_reuse_them(cache, tmp_path, caplog):
    train_student(cache.path, tmp_path / "two", source="none")
    assert "--draws" not in caplog.text
    train_student(cache.path, tmp_path / "three", source="none", overrides=["train.epochs=3"])
    assert "--draws 3" in caplog.text

    def read_boxes(source, epoch):
        return CacheLoader(cache, source, CPU).read_batch(BatchRequest(cache.ids, epoch))["boxes"]

    assert torch.equal(read_boxes("none", 0), read_boxes("sam", 2))
    assert not torch.equal(read_boxes("none", 0), read_boxes("none", 1))


def test_appended_region_samples_match_single_extraction(images, cache_copy, tmp_path):
    extract_cache(images, cache_copy, teachers=["crops"], draws=4)
    complete = extract_cache(
        images, tmp_path / "w", recipe="tiny", teachers=["dino", "crops"], draws=4
    )
    for epoch in range(5):
        request = BatchRequest(complete.ids, epoch)
        actual, expected = (
            CacheLoader(cache, "none", CPU).read_batch(request)
            for cache in (open_cache(cache_copy), complete)
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "dino"}, "'dino'.*none, blur, ijepa, sam, sd"),
        ({"overrides": ["view.grid=5"]}, "view.grid: recorded 4, now 5"),
        ({"overrides": ["view.flip=true"]}, "view.flip"),
        ({"overrides": ["view.orientation=ignore"]}, "view.orientation"),
        ({"overrides": ["teachers.sam.layers=[1]"]}, "teachers.sam.layers"),
        ({"overrides": ["teachers.smm.layers=[1]"]}, "teachers.smm.layers"),
        ({"overrides": ["student.options.num_heads=4"]}, "num_heads"),
        ({"overrides": ["train.blocks=4"]}, "train.blocks.*4.*3"),
        ({"recipe": "b16-35"}, "view.grid"),
        ({"batch_size": 8}, "train.batch_size = 8"),
        ({"holdout": 9}, "0 images.*--holdout"),
        ({"device": "cuda"}, "'cuda'"),
    ],
)
def test_incompatible_options_are_refused(cache, tmp_path, options, message):
    with pytest.raises(AttncacheError, match=message):
        train_student(cache.path, tmp_path / "run", **{"source": "sam"} | options)
    assert not (tmp_path / "run").exists()


def test_incomplete_field_blocks_only_its_source(cache_copy, tmp_path):
    (cache_copy / "sam/c.2.0.0").unlink()
    with pytest.raises(AttncacheError, match=r"sam.*c\.2\.0\.0"):
        train_student(cache_copy, tmp_path / "run", source="sam")
    assert train_student(cache_copy, tmp_path / "run", source="sd").steps == 6


def test_finished_run_is_never_overwritten(cache, tmp_path):
    first = train_student(cache.path, tmp_path, source="sam", steps=2)
    before = read_all_files(tmp_path)
    assert train_student(cache.path, tmp_path, source="sam", steps=2) == first
    with pytest.raises(AttncacheError, match="source: recorded 'sam', now 'sd'"):
        train_student(cache.path, tmp_path, source="sd", steps=2)
    assert read_all_files(tmp_path) == before
