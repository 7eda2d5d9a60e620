"""The dense target, unpadded images and cached activations."""

import shutil
import signal

import pytest
import torch
import zarr
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity

from attncache import (
    AttncacheError,
    extract_cache,
    load_recipe,
    load_student,
    train_live,
    train_student,
)
from attncache.data.collection import find_images
from attncache.data.sampler import BatchRequest
from attncache.extract.teachers.registry import load_teachers
from attncache.runs.run_directory import read_run
from attncache.runtime.distributed import DistributedContext
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.task import build_vit_objective
from attncache.train.trainer import Trainer
from attncache.workflows.live import OnlineLoader
from tests.ranks import assert_same_run, get_latest_checkpoint_step, run_train_ranks
from tests.support import CPU, make_image

TEACHERS = ["dino", "clip", "activations", "crops", "sam", "sd", "ijepa"]
ALL_TERMS = {f"loss.{name}_weight": 1 for name in ("context", "content", "region")}


@pytest.fixture(scope="module")
def dense_cache(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("dense")
    return extract_cache(images, path, recipe="quick-tiny", teachers=TEACHERS, shard_size=3, grid=6)


def run_step(loader, recipe, source, batches):
    """The terms of one step, and its gradient, computed from an SGD update."""
    objective = build_vit_objective(recipe, loader, source)
    config = recipe.train.model_copy(update={"optimiser": "sgd", "weight_decay": 0})
    before = torch.cat([p.detach().flatten() for p in objective.parameters()])
    terms = Trainer(objective, config, DistributedContext(CPU)).train_step(batches, 1.0)
    return terms, before - torch.cat([p.detach().flatten() for p in objective.parameters()])


def is_close(a, b, tolerance):
    return all((x - y).norm() < tolerance * x.norm() for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("source", ["none", "blur", "sam", "sd", "ijepa"])
def test_cached_activations_and_targets_match_live(images, dense_cache, source):
    recipe, request = (
        load_recipe(None, ALL_TERMS, base=dense_cache.recipe),
        BatchRequest(dense_cache.ids, 1),
    )
    teachers = load_teachers(recipe, recipe.list_required_fields(source), CPU)
    live = OnlineLoader(find_images(images), recipe, teachers, CPU)
    cached = CacheLoader(dense_cache, source, CPU, recipe)
    batches = cached.read_batch(request)
    assert len(batches) > 1 and not any("image" in batch for batch in batches)
    expected = run_step(live, recipe, source, live.read_batch(request))
    assert is_close(expected, run_step(cached, recipe, source, batches), 2e-3)
    for name in ("activations", "clip"):
        shifted = [batch | {name: batch[name].roll(1, 1)} for batch in batches]
        assert not is_close(expected, run_step(cached, recipe, source, shifted), 2e-3)


def test_mixed_step_matches_mean_of_per_image_gradients(dense_cache):
    recipe = load_recipe(base=dense_cache.recipe)
    loader = CacheLoader(dense_cache, "sam", CPU, recipe)
    whole = run_step(loader, recipe, "sam", loader.read_batch(BatchRequest(dense_cache.ids, 0)))
    per_image = [
        run_step(loader, recipe, "sam", loader.read_batch(BatchRequest([i], 0)))
        for i in dense_cache.ids
    ]
    assert is_close(
        whole, [torch.stack(part).mean(0) for part in zip(*per_image, strict=True)], 1e-4
    )


def test_head_rate_scales_projection_update(dense_cache):
    changes = {}
    for rate in (0, 1, 3):
        recipe = load_recipe(None, {"train.head_rate": rate}, base=dense_cache.recipe)
        loader = CacheLoader(dense_cache, "none", CPU, recipe)
        changes[rate] = run_step(
            loader, recipe, "none", loader.read_batch(BatchRequest(dense_cache.ids, 0))
        )[1]
    head = changes[1] - changes[0]
    assert 16 * 32 <= head.count_nonzero() <= 16 * 33
    torch.testing.assert_close(changes[3], changes[0] + 3 * head)


def test_dense_loss_matches_per_patch_reference(dense_cache):
    recipe = load_recipe(base=dense_cache.recipe)
    loader = CacheLoader(dense_cache, "sam", CPU, recipe)
    (batch,), objective = (
        loader.read_batch(BatchRequest(["01.png"], 0)),
        build_vit_objective(recipe, loader, "sam"),
    )
    dino, clip, attention = (batch[name][0].float() for name in ("dino", "clip", "attention"))
    similarity = cosine_similarity(dino[:, None], dino[None], dim=-1)
    refined = 0.3 * attention / attention.sum(1, keepdim=True) @ similarity + 0.7 * similarity
    contrasts = [(matrix.amax(1) - matrix.mean(1)).mean() for matrix in (refined, similarity)]
    temperature = recipe.loss.pooling_temperature * contrasts[0] / contrasts[1]
    losses = [
        1 - cosine_similarity(feature, (row / temperature).softmax(0) @ clip, 0)
        for feature, row in zip(objective.compute_features(batch).dense[0], refined, strict=True)
    ]
    torch.testing.assert_close(objective(batch), {"clip": torch.stack(losses).mean()})


def test_training_from_pixels_matches_cached_activations(dense_cache, tmp_path):
    bare = shutil.copytree(dense_cache.path, tmp_path / "cache")
    for name in ("activations", "crops"):
        shutil.rmtree(bare / name)
    runs = [
        train_student(path, tmp_path / name, source="none", holdout=2)
        for name, path in (("with", dense_cache.path), ("without", bare))
    ]
    assert runs[0].after == pytest.approx(runs[1].after, rel=1e-3)
    assert runs[0].after["clip"] < runs[0].before["clip"]
    models = [load_file(tmp_path / name / "model.safetensors") for name in ("with", "without")]
    torch.testing.assert_close(*models, atol=5e-3, rtol=0)


def test_activations_are_unused_when_earlier_blocks_train(dense_cache):
    for blocks, usable in ((1, True), (2, True), (3, False)):
        recipe = load_recipe(None, {"train.blocks": blocks}, base=dense_cache.recipe)
        assert bool(CacheLoader(dense_cache, "none", CPU, recipe).activations) == usable


def test_stock_zarr_reads_zero_padded_square_maps(dense_cache):
    maps = zarr.open_array(dense_cache.path / "sam", mode="r")
    assert maps.shape == (7, 36, 36)
    for row, image_id in enumerate(dense_cache.ids):
        h, w = (length // 16 for length in dense_cache.read("image", image_id).shape[:2])
        stored = maps[row].reshape(6, 6, 6, 6).astype(float)
        assert stored[:h, :w, :h, :w].sum() == stored.sum() == pytest.approx(h * w, rel=1e-2)


def test_unpadded_run_is_independent_of_ranks_and_resume(dense_cache, tmp_path):
    arguments = ["--steps", 4, "--batch-size", 5, "--holdout", 2]
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    assert run_train_ranks(dense_cache, one, *arguments) == [0]
    assert run_train_ranks(dense_cache, two, *arguments, ranks=2) == [0, 0]
    assert_same_run(two, one, exact=False)
    stop = {1: {2: signal.SIGTERM}}
    assert run_train_ranks(dense_cache, resumed, *arguments, ranks=2, signals=stop) == [75, 75]
    assert get_latest_checkpoint_step(resumed) == 2
    assert run_train_ranks(dense_cache, resumed, *arguments, ranks=2) == [0, 0]
    assert_same_run(resumed, two)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": ["view.padding=true"]}, "view.padding: recorded False, now True"),
        ({"recipe": "tiny", "overrides": ["view.grid=6"]}, "view.padding"),
        ({"recipe": "clip-b16"}, "view.grid: recorded 6, now 35"),
        ({"overrides": ["student.options=false"]}, "student.options.depth: recorded 3, now unset"),
    ],
)
def test_resetting_cached_setting_is_refused(dense_cache, tmp_path, options, message):
    with pytest.raises(AttncacheError, match=message):
        train_student(dense_cache.path, tmp_path / "run", source="none", **options)


def test_suggested_commands_fix_missing_teacher_and_small_dataset(images, tmp_path, cli):
    cache = tmp_path / "cache"
    text = cli("extract", images, "--cache", cache, "--recipe", "quick-tiny", "--limit", 3)[1]
    assert "H x W x 3" in text and "region" not in text
    command = ["train", "--cache", cache, "--source", "none", "--out", tmp_path / "run"]
    command += ["--set", "loss.content_weight=1"]
    assert "extract IMAGES --cache CACHE --teacher crops`" in cli(*command)[0]
    text = cli("extract", images, "--cache", cache, "--teacher", "crops", "--limit", 3)[1]
    assert "regions x 16" in text and "2 region" in text
    assert "--batch-size 3" in cli(*command, "--batch-size", 8)[0]
    assert cli(*command, "--batch-size", 3)[0] == 0
    assert read_run(tmp_path / "run").summary.steps == 2


def test_mpvit_learns_dense_target(dense_cache, tmp_path):
    small = {"depths": [1] * 4, "widths": [8] * 4, "paths": [1] * 4}
    settings = {"mpvit.options": small, "train.blocks": 4, "train.lr": 0.01}
    options = {"source": "none", "recipe": "mpvit", "steps": 6, "batch_size": 5}
    with pytest.raises(AttncacheError, match="recorded 'calibrated', now 'csa'"):
        train_student(dense_cache.path, tmp_path, overrides=settings, **options)
    settings["teachers.clip.attention"] = "calibrated"
    with pytest.raises(AttncacheError, match=r"loss\.features"):
        other = settings | {"loss.features": "clip"}
        train_student(dense_cache.path, tmp_path, overrides=other, **options)
    lines = []
    train_student(dense_cache.path, tmp_path, overrides=settings, on_log=lines.append, **options)
    assert lines[-1]["clip"] < 0.9 * lines[0]["clip"]
    assert load_student(tmp_path).dense(make_image(0, (96, 64))).shape == (4, 6, 16)


def test_live_run_refuses_non_feature_field(images, tmp_path):
    options = {"recipe": "quick-tiny", "overrides": ["loss.features=activations"]}
    with pytest.raises(AttncacheError, match=r"loss\.features"):
        train_live(images, tmp_path, source="none", **options)
