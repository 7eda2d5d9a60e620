"""The cache in somebody else's loop, and their losses in ours."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from attncache import (
    AttncacheError,
    CacheDataset,
    LossTerm,
    extract_cache,
    train_student,
    untrained_student,
)
from attncache.data.sampler import BatchRequest
from attncache.train.distil.batch import to_public_batch
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.task import build_vit_objective
from tests.support import CPU

EXAMPLE_FILE = Path(__file__).parents[3] / "examples/own_loop.py"
EXAMPLE = runpy.run_path(EXAMPLE_FILE)


def test_example_is_short():
    assert len(EXAMPLE_FILE.read_text().splitlines()) < 50


@pytest.mark.parametrize("source", ["blur", "sam"])
def test_example_losses_match_trainer(cache, source):
    dataset, cache_loader = CacheDataset(cache.path, source=source), CacheLoader(cache, source, CPU)
    dataset.set_epoch(1)
    objective = build_vit_objective(dataset.recipe, cache_loader, source)
    batch = default_collate([dataset[index] for index in range(len(dataset))])
    actual = EXAMPLE["compute_losses"](objective.student, batch, dataset.recipe.loss)
    torch.testing.assert_close(
        actual, objective(cache_loader.read_batch(BatchRequest(dataset.ids, 1)))
    )
    student = EXAMPLE["run_training"](cache.path, source)
    after = EXAMPLE["compute_losses"](student, batch, dataset.recipe.loss)
    assert after["context"] < actual["context"]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_of_two_ranks_yield_each_image_once(cache, context):
    dataset = CacheDataset(cache.path, source="sam")
    for rank in range(2 if context == "fork" else 1):
        sampler = DistributedSampler(dataset, 2, rank, shuffle=False, drop_last=True)
        options = {"num_workers": 1, "multiprocessing_context": context}
        (batch,) = DataLoader(dataset, 3, sampler=sampler, **options)
        expected = CacheLoader(cache, "sam", CPU).read_batch(BatchRequest(dataset.ids[rank:6:2], 0))
        torch.testing.assert_close(batch, to_public_batch(expected, expected.grid))


def test_by_shape_matches_trainer_batches(images, tmp_path):
    teachers = ["dino", "clip", "sam"]
    cache = extract_cache(images, tmp_path, recipe="quick-tiny", teachers=teachers, grid=6)
    dataset = CacheDataset(cache.path, source="sam")
    actual = dataset.by_shape(next(iter(DataLoader(dataset, len(dataset)))))
    expected = CacheLoader(cache, "sam", CPU).read_batch(BatchRequest(dataset.ids, 0))
    expected.sort(key=lambda part: part.grid)
    torch.testing.assert_close(actual, [to_public_batch(part, part.grid) for part in expected])


def test_custom_term_is_trained_and_logged(cache, tmp_path):
    term = LossTerm("size", 100, lambda features, batch: features.dense.square().mean())
    options, lines = {"source": "none", "holdout": 2}, []
    run = train_student(
        cache.path, tmp_path / "a", extra_terms=[term], on_log=lines.append, **options
    )
    assert run.after["size"] < 0.9 * run.before["size"]
    assert [line["step"] for line in lines if "size" in line] == list(range(1, run.steps + 1))
    with pytest.raises(AttncacheError, match="extra_terms"):
        train_student(cache.path, tmp_path / "a", **options)


@pytest.mark.parametrize("name", ["context", "loss", "step", "lr"])
def test_reserved_term_name_is_refused(cache, tmp_path, name):
    term = LossTerm(name, 1, lambda features, batch: features.dense.mean())
    with pytest.raises(AttncacheError, match=repr(name)):
        train_student(cache.path, tmp_path, source="none", extra_terms=[term])


def test_example_trains_on_unpadded_cache(images, tmp_path):
    teachers = ["dino", "clip", "crops", "sam"]
    cache = extract_cache(images, tmp_path, recipe="quick-tiny", teachers=teachers, grid=6)
    trained, start = (
        EXAMPLE["run_training"](cache.path, "sam"),
        untrained_student("quick-tiny").model,
    )
    change = trained.trunk.blocks[-1].attn.proj.weight - start.trunk.blocks[-1].attn.proj.weight
    assert 0 < change.abs().max() < 1e-3
