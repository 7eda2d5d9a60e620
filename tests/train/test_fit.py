"""Validation, the schedule, and what a run records about itself."""

import json
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from attncache import AttncacheError, load_recipe
from attncache.runs.image_set import ImageHashSet
from attncache.runs.run_directory import read_run
from attncache.runs.serialization import open_saved_model
from attncache.train.schedule import compute_learning_rate, compute_warmup_steps
from tests.ranks import read_metrics
from tests.train import toy


def compute_error(objective):
    """Use the RNG and the batch norm, neither of which may affect training."""
    return {"error": objective({"x": torch.rand(3, 1)})["error"].item()}


def test_validation_runs_each_epoch_without_changing_weights(tmp_path):
    toy.run_toy_task(tmp_path / "baseline")
    lines = []
    uninterrupted = toy.run_toy_task(
        tmp_path / "unbroken", validate=compute_error, on_log=lines.append
    )
    assert list(uninterrupted.validation) == [0, 3, 6]
    assert lines == read_run(tmp_path / "unbroken").read_metrics()
    logged = {n["step"]: {"error": n["validation_error"]} for n in lines if "validation_error" in n}
    assert logged == uninterrupted.validation == read_run(tmp_path / "unbroken").summary.validation

    out = tmp_path / "resumed"
    with pytest.raises(ZeroDivisionError):  # before any checkpoint
        toy.run_toy_task(out, validate=compute_error, on_log=lambda line: 1 / (line["step"] - 1))
    for steps in (3, 1):
        toy.interrupt_toy_task(steps, out, validate=compute_error)
    assert toy.run_toy_task(out, validate=compute_error).validation == uninterrupted.validation
    assert read_metrics(out) == read_metrics(tmp_path / "unbroken")
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("validation/error")] == [0, 3, 6]
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


def test_validation_time_is_excluded_from_training_seconds(tmp_path, monkeypatch):
    hours, clock = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    run = toy.run_toy_task(tmp_path, validate=lambda _: hours.append(1) or {"metric": 1})
    assert (len(hours), 0 < run.seconds < 3600) == (3, True)


def test_validating_finished_run_is_refused(tmp_path):
    toy.run_toy_task(tmp_path)
    with pytest.raises(AttncacheError, match="--validate"):
        toy.run_toy_task(tmp_path, validate=compute_error)


@pytest.mark.parametrize("recipe", ["b16-35", "mpvit"])
def test_default_warmup_scales_with_run_length(recipe):
    config = load_recipe(recipe).train
    for steps in (1, 2, 11, 186):
        assert max(compute_learning_rate(config, n, steps) for n in range(steps)) == pytest.approx(
            config.lr
        )
    full = config.epochs * (118_287 // config.batch_size)
    assert (compute_warmup_steps(config, 186), compute_warmup_steps(config, full)) == (19, 1000)


def test_recorded_warmup_is_restored_on_resume(tmp_path):
    def read_rates(name):
        return [1000 * line["lr"] for line in read_metrics(tmp_path / name)]

    toy.interrupt_toy_task(2, tmp_path / "old", {"warmup_steps": 1000})
    for _ in range(2):  # resume, then repeat the finished run
        toy.run_toy_task(tmp_path / "old")
    assert read_rates("old") == pytest.approx([step / 1000 for step in range(1, 7)])
    toy.run_toy_task(tmp_path / "chosen", {"warmup_steps": 4})
    assert read_rates("chosen")[:4] == pytest.approx([0.25, 0.5, 0.75, 1])
    with pytest.raises(AttncacheError, match="warmup_steps: recorded 4, now 1"):
        toy.run_toy_task(tmp_path / "chosen")


def test_model_file_records_task_and_training_images(tmp_path, caplog):
    caplog.set_level("INFO", "attncache")
    earlier = ImageHashSet.from_hashes([toy.hash_number(99)])
    toy.interrupt_toy_task(1, tmp_path / "run", inherited_images=earlier)
    checkpoint = open_saved_model(next(tmp_path.glob("run/checkpoints/*")), "toy")
    run = toy.run_toy_task(tmp_path / "run", inherited_images=earlier)
    model = open_saved_model((tmp_path / "run/model.safetensors").rename(tmp_path / "alone"), "toy")
    expected = {toy.hash_number(n) for n in [*range(7), 99] if str(n) not in run.held_out}
    for saved in (checkpoint, model):
        assert saved.trained_on & map(toy.hash_number, range(200)) == expected
        assert (saved.settings, saved.random_weights) == ({"width": 4}, False)
    assert json.loads((tmp_path / "run/summary.json").read_text())["kind"] == "toy"
    assert "Running on cpu in fp32." in caplog.text
