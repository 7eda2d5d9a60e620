"""Stopping and resuming one process, and its logs."""

import json
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from attncache import (
    AttncacheError,
    Interrupted,
    ablate,
    extract_cache,
    load_student,
    open_cache,
    train_live,
    train_student,
)
from attncache.runs.serialization import serialize_model
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.objective import VitDistillationObjective
from tests.ranks import (
    assert_same_run,
    get_latest_checkpoint_step,
    hook_train_steps,
    read_metrics,
    signal_at_step,
)
from tests.support import flip_bit, make_image, read_all_files

EVERY_STEP = {"train.checkpoint_minutes": 0}


def run_training(cache, out, overrides=None, **options):
    """Nine steps, in epochs of three."""
    options = {"source": "sam", "steps": 9, "holdout": 1} | options
    overrides = {"train.log_every": 4} | (overrides or {})
    return train_student(cache.path, out, overrides=overrides, **options)


def interrupt_training(step, cache, out, overrides=None, signal_number=signal.SIGTERM, **options):
    with signal_at_step(step, signal_number), pytest.raises(Interrupted):
        run_training(cache, out, overrides, **options)


@pytest.fixture(scope="module")
def uninterrupted(cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_training(cache, out, device="cpu")
    return out


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_resumed_run_matches_uninterrupted_bitwise(cache, uninterrupted, tmp_path, signal_number):
    handler = signal.getsignal(signal_number)
    for steps, total in ((2, 2), (1, 3), (4, 7)):
        interrupt_training(steps, cache, tmp_path, signal_number=signal_number)
        assert get_latest_checkpoint_step(tmp_path) == total
        load_student(next(tmp_path.glob("checkpoints/*")))  # blending must not touch the run
    run_training(cache, tmp_path, {"train.workers": 0})
    assert_same_run(tmp_path, uninterrupted)
    assert signal.getsignal(signal_number) == handler
    assert not (tmp_path / "checkpoints").exists()


def test_resume_restores_scaler_and_dropout(images, tmp_path):
    dropout = {"student.options.drop_path_rate": 0.5}
    options = {"recipe": "tiny", "teachers": ["dino", "crops", "sam"], "overrides": dropout}
    cache = extract_cache(images, tmp_path / "cache", **options)
    overflowing = {"train.precision": "fp16", "loss.context_weight": 30}
    interrupt_training(5, cache, tmp_path / "a", overflowing)
    assert load_file(next(tmp_path.glob("a/checkpoints/*")))["scaler.scale"] < 2**16
    for seed, name in enumerate("ab"):
        state = torch.manual_seed(seed).get_state()
        run_training(cache, tmp_path / name, overflowing)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert torch.equal(torch.get_rng_state(), state)


def test_live_run_resumes(images, tmp_path):
    options = {"recipe": "tiny", "source": "blur"}
    with signal_at_step(4), pytest.raises(Interrupted):
        train_live(images, tmp_path / "a", **options)
    for name in "ab":
        train_live(images, tmp_path / name, **options)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_resume_skips_consumed_batches(cache, tmp_path, monkeypatch):
    interrupt_training(7, cache, tmp_path, holdout=0)
    decoded, decode = [], CacheLoader._decode_batch
    monkeypatch.setattr(
        CacheLoader, "_decode_batch", lambda *read: decoded.append(1) or decode(*read)
    )
    run_training(cache, tmp_path, holdout=0)
    assert len(decoded) == 2


@pytest.mark.parametrize("corruption", ["cut", "tensor", "header", "both"])
def test_corrupt_checkpoint_falls_back_to_previous(
    cache, uninterrupted, tmp_path, caplog, corruption
):
    interrupt_training(6, cache, tmp_path, EVERY_STEP)
    previous, newest = sorted(tmp_path.glob("checkpoints/*"))
    if corruption == "tensor":
        flip_bit(newest, -5000)
    elif corruption == "header":
        flip_bit(newest, newest.read_bytes().index(b'step\\": 6') + 8)
    for path in {"cut": [newest], "both": [previous, newest]}.get(corruption, []):
        path.write_bytes(path.read_bytes()[:-9])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    steps = []
    with hook_train_steps(lambda step, _: steps.append(step)):
        run_training(cache, tmp_path)
    assert (len(steps), str(newest) in caplog.text) == (9 if corruption == "both" else 4, True)
    assert_same_run(tmp_path, uninterrupted)

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, key in (("loss", "loss"), ("held_out/region", "held_out_region")):
        lines = [line for line in read_metrics(tmp_path) if key in line]
        expected = [(line["step"], pytest.approx(line[key])) for line in lines]
        assert [(event.step, event.value) for event in board.Scalars(tag)] == expected


def test_held_out_losses_are_logged_each_epoch(uninterrupted):
    lines = read_metrics(uninterrupted)
    assert [line["step"] for line in lines] == [3, 4, 6, 8, 9]
    assert [line["epoch"] for line in lines if "held_out_loss" in line] == [1, 2, 3]
    after = json.loads((uninterrupted / "summary.json").read_text())["after"]
    assert lines[-1]["held_out_loss"] == after["loss"]


def test_resume_refuses_changed_settings_but_accepts_moved_cache(
    cache, images_copy, tar_cache, uninterrupted, tmp_path
):
    out = tmp_path / "run"
    interrupt_training(4, cache, out)
    before = read_all_files(out)
    make_image(99).save(images_copy / "04.png")
    edited = extract_cache(
        images_copy,
        tmp_path / "twin",
        recipe="tiny",
        shard_size=3,
        teachers=["dino", "crops", "sam"],
    )
    attempts = [
        (cache, {"train.lr": 0.5}, "train.lr: recorded 0.001, now 0.5"),
        (cache, {"train.window": 2}, "train.window: recorded unset, now 2"),
        (cache, {"student.attention": "qq"}, "student.attention"),
        (edited, {}, "data.images"),
    ]
    for source, overrides, pattern in attempts:
        with pytest.raises(AttncacheError, match=pattern):
            run_training(source, out, overrides)
    assert read_all_files(out) == before
    run_training(tar_cache, shutil.move(out, tmp_path / "moved"))
    assert_same_run(tmp_path / "moved", uninterrupted)


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_divergence_keeps_last_finite_checkpoint(cache, uninterrupted, tmp_path, fault):
    forward, diverged = VitDistillationObjective.forward, []

    def compute_nan_terms(self, batch):
        terms = forward(self, batch)
        if diverged:
            region = terms["region"]
            terms["region"] = region / 0 if fault == "loss" else (region - region.detach()).sqrt()
        return terms

    with (
        pytest.MonkeyPatch.context() as patch,
        hook_train_steps(lambda n, _: n == 5 and diverged.append(n)),
    ):
        patch.setattr(VitDistillationObjective, "forward", compute_nan_terms)
        with pytest.raises(AttncacheError, match=r"step 5.*step-000000004"):
            run_training(cache, tmp_path, EVERY_STEP)
    assert not (tmp_path / "model.safetensors").exists()
    run_training(cache, tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def test_oom_error_suggests_micro_batch(cache, uninterrupted, tmp_path, monkeypatch):
    forward = VitDistillationObjective.forward

    def limit_memory(self, batch):
        if len(batch["image"]) > 1:
            raise torch.OutOfMemoryError
        return forward(self, batch)

    monkeypatch.setattr(VitDistillationObjective, "forward", limit_memory)
    with pytest.raises(
        AttncacheError, match=r"--micro-batch 1 or --set train\.recompute_activations"
    ):
        run_training(cache, tmp_path)
    interrupt_training(2, cache, tmp_path, micro_batch=1)
    run_training(cache, tmp_path)  # the checkpoint records the micro-batch size
    assert_same_run(tmp_path, uninterrupted, exact=False)


def test_data_wait_warns_once(cache, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("attncache.train.log.WAIT_PERIOD_SECONDS", 0)
    decode = CacheLoader._decode_batch
    monkeypatch.setattr(
        CacheLoader, "_decode_batch", lambda *read: time.sleep(0.2) or decode(*read)
    )
    run_training(cache, tmp_path, {"train.workers": 0, "train.log_every": 1}, steps=4, holdout=0)
    assert caplog.text.count("--stage") == 1


@pytest.mark.parametrize("overrides", [EVERY_STEP, {}])
def test_concurrent_run_in_same_directory_is_not_overwritten(cache, tmp_path, overrides):
    other = {}

    def start_other_run(step, _):
        if step == 1:
            run_training(cache, tmp_path, source="none", steps=2)
            other.update(read_all_files(tmp_path))

    with (
        hook_train_steps(start_other_run),
        pytest.raises(AttncacheError, match="source: recorded 'none'"),
    ):
        run_training(cache, tmp_path, overrides)
    names = [name for name in other if not name.startswith("tensorboard")]
    assert [read_all_files(tmp_path)[name] for name in names] == [other[name] for name in names]
    assert not (tmp_path / "checkpoints").exists()


def test_partial_cache_run_resumes_after_extraction_completes(cache, cache_copy, tmp_path):
    (cache_copy / "sam/c.1.0.0").unlink()
    incomplete = open_cache(cache_copy)
    run_training(incomplete, tmp_path / "unbroken", allow_incomplete=True)
    interrupt_training(2, incomplete, tmp_path / "run", allow_incomplete=True)
    assert run_training(cache, tmp_path / "run", allow_incomplete=True).shards_left_out == [1]
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_signal_during_final_save_loses_nothing(cache, uninterrupted, tmp_path, monkeypatch):
    def signal_and_serialize(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return serialize_model(*arguments)

    monkeypatch.setattr("attncache.train.fit.serialize_model", signal_and_serialize)
    run_training(cache, tmp_path / "run")
    assert_same_run(tmp_path / "run", uninterrupted)
    with pytest.raises(Interrupted):
        ablate(cache.path, tmp_path / "study", steps=1)
    assert [path.parts[-3] for path in tmp_path.glob("study/*/*/summary.json")] == ["none"]


def test_persistent_fp16_overflow_raises(cache, tmp_path):
    with pytest.raises(AttncacheError, match=r"train\.precision"):
        run_training(
            cache, tmp_path, {"train.precision": "fp16", "loss.context_weight": 1e12}, steps=30
        )
