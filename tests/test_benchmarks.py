import json
import sys

import numpy as np
import pytest
import torch
import typer

from attncache import extract_cache, load_recipe, open_cache
from benchmarks import compact, gpu_check, host_probes, read, scale, speed
from benchmarks.gpu_stages import summarise_training
from benchmarks.stages import Timing
from tests.support import make_image


def test_stock_and_cached_pipelines_compute_equal_results(tmp_path, offline):
    recipe = speed.build_benchmark_recipe("tiny", "fp32", batch=1, compile=False)
    rows = speed.measure_stages(recipe, speed.SOURCES, 1, tmp_path, lambda call, *rest: call(*rest))
    for source in speed.SOURCES:
        ours, *others = (side.loss for side in rows[f"train {source}"].values())
        assert others == pytest.approx([ours] * len(others), rel=1e-3)
    ours, stock = open_cache(tmp_path / "cache"), open_cache(tmp_path / "stock")
    for field in ("dino", "crops", "sam", "sd", "ijepa"):
        pair = (cache.read(field, ours.ids[0]) for cache in (ours, stock))
        np.testing.assert_allclose(*pair, rtol=2e-3, atol=1e-5)
    assert all(sides["ours"].operations > 0 for sides in rows.values())
    assert len(speed.build_table(rows, rate=1e9)) == 20


def test_study_cost_is_computed_from_rates():
    seconds = {"extract dino": [1], "extract crops": [2], "extract sam": [9]}
    seconds |= {"train none": [1, 3], "train sam": [1, 13]}
    rows = {
        stage: {side: Timing([s]) for side, s in zip(("ours", "stock"), pair, strict=False)}
        for stage, pair in seconds.items()
    }
    expected = {"none": 1.5, "sam": 1, "all arms": 12 / 14}
    assert speed.estimate_study_cost(rows) == {"speed_up": 4, "break_even_epochs": expected}


def test_all_readers_return_equal_arrays(tmp_path):
    readers = read.build_readers(read.make_random_arrays(9), 6, tmp_path)
    first, *others = (
        sorted([array.tobytes() for array in row] for row in rows()) for rows in readers.values()
    )
    assert len(first) == 6
    assert others == [first] * 5


def test_compact_activations_cause_small_gradient_error(images, tmp_path):
    cache = extract_cache(images, tmp_path / "cache", recipe="quick-tiny")
    result = compact.measure_compaction(cache, load_recipe(base=cache.recipe), "none", 3, tmp_path)
    assert 0 < result["errors"]["compact activations"] < 0.1
    assert result["bytes"][1] < result["bytes"][0]


def test_scale_benchmark_reports_the_memory_growth_of_a_new_process(tmp_path):
    _, after_random_reads, after_stream = scale.measure_scaling(300, 50, tmp_path).values()
    cache = open_cache(tmp_path)
    assert (len(cache), set(cache.fields)) == (300, set(scale.FIELDS))
    # In MB. The imports alone take more than the upper bound, and must not be counted.
    assert 0 <= after_random_reads <= after_stream < 30


def test_training_summary_separates_startup_warmup_and_steady_state():
    rates = {10: 4, 20: 50, 30: 100, 35: 100}
    lines = [
        {"step": step, "images_per_s": rate, "data_wait_s": 0.03, "loss": 1 / step}
        for step, rate in rates.items()
    ]
    summary = summarise_training(lines, batch_size=2, seconds=8.7)
    expected = {"images_per_s": 100, "startup_seconds": 3, "warmup_seconds": 5}
    expected["data_wait_share"] = 0.2
    assert {name: summary[name] for name in expected} == pytest.approx(expected)


def test_gpu_check_kills_a_stage_that_ignores_sigint(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 1.1)
    program = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); signal.pause()"
    processes, start_process = [], gpu_check.subprocess.Popen

    def record_process(*arguments, **options):
        processes.append(start_process(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(gpu_check.subprocess, "Popen", record_process)
    status = gpu_check.run_with_timeout([sys.executable, "-c", program], 0.3, tmp_path / "log", {})
    assert status == "timeout"
    assert processes[0].wait(30) < 0


def test_gpu_check_keeps_partial_results_and_continues_after_a_failure(tmp_path, monkeypatch):
    timeouts = {}

    def run_stage(options, timeout):
        timeouts[options.stage] = timeout
        gpu_check.update_results(tmp_path, options.stage, {"images_per_s": 1})
        return "failed" if options.stage == "quick" else "passed"

    monkeypatch.setattr(gpu_check, "run_stage", run_stage)
    with pytest.raises(typer.Exit) as stop:
        gpu_check.main(tmp_path, stage=["live", "quick"])
    results = json.loads((tmp_path / gpu_check.RESULTS_FILE).read_text())
    assert stop.value.exit_code == 1
    assert [(name, r["status"], r["images_per_s"]) for name, r in results.items()] == [
        ("quick", "failed", 1),
        ("live", "passed", 1),
    ]
    assert timeouts["quick"] < gpu_check.TIMEOUT_SECONDS - gpu_check.RESERVED_SECONDS["live"]


@pytest.mark.parametrize("name", host_probes.SOURCES)
def test_small_grid_groups_images_as_the_real_grid_does(name):
    real, small = (host_probes.build_recipe(name, narrow).view for narrow in (False, True))
    sizes = [size for side in range(20, 641, 10) for size in ((640, side), (side, 640))]
    pairs = {(real.get_grid(size), small.get_grid(size)) for size in sizes}
    assert len(pairs) == len(dict(pairs)) == len({grid for _, grid in pairs}) > 1


def test_operator_counter_ignores_views():
    matrix = torch.ones(2, 2)
    with host_probes.OperatorCounter() as counter:
        (matrix.T[:1] + 1).exp().view(-1)
    assert counter.count == 2


def test_step_probe_counts_the_steps_that_split(tmp_path, monkeypatch):
    """Of two steps of two images, exactly one has the only portrait image."""
    monkeypatch.setattr(host_probes, "REPLAYED_STEP_COUNT", 1)
    images = [tmp_path / f"{index}.png" for index in range(4)]
    for seed, size in enumerate([(64, 48)] * 3 + [(48, 64)]):
        make_image(seed, size).save(images[seed])
    recipe = load_recipe("tiny", {"view.padding": False, "train.epochs": 1})
    cache, _ = host_probes.extract_without_models(images, tmp_path / "cache", recipe, "sam", {})
    results = host_probes.measure_steps(cache, recipe, "sam", tmp_path, compile=False)
    assert results["steps of one compiled micro-batch, %"] == 50
    assert results["micro-batches per step"] == 1.5
