"""The ablation, from the Makefile to the report."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from attncache import AttncacheError, Interrupted, ablate, evaluate, train_student, write_report
from attncache.eval.result import read_result
from attncache.reports.compare import build_headline_rows, compare_experiments
from attncache.reports.experiments import ExperimentComparison, ExperimentConfig
from attncache.reports.tables import build_cost_table
from attncache.runs.run_directory import read_run
from tests.ranks import assert_same_run, hook_train_steps, launch_command, signal_at_step
from tests.support import join_processes, read_all_files, write_benchmark

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def study(cache, tmp_path_factory):
    """A finished study, and its `ablate` arguments. Shared: do not modify."""
    directory = tmp_path_factory.mktemp("study")
    benchmarks = [("folder", write_benchmark(directory / "data", range(20, 32)))]
    options = {"sources": ["none", "sam"], "repeats": 2, "benchmarks": benchmarks, "holdout": 1}
    options |= {"protocol": "single", "device": "cpu"}
    ablate(cache.path, directory / "runs", **options)
    return directory / "runs", options


@pytest.fixture
def study_copy(study, tmp_path):
    return shutil.copytree(study[0], tmp_path / "runs")


def test_make_ablation_runs_every_source(benchmark_directory, tmp_path):
    def run_make(target):
        variables = {
            "BIN": Path(sys.executable).parent,
            "IMAGES": benchmark_directory / "images",
            "DATA": benchmark_directory,
        }
        variables |= {"CACHE": tmp_path / "my cache", "RUNS": tmp_path / "runs", "RECIPE": "tiny"}
        variables |= {"GRID": 3, "BENCHMARKS": "folder", "ABLATE_OPTIONS": "--protocol single"}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        subprocess.run(["make", "-o", "install", target, *assignments], cwd=ROOT, check=True)

    run_make("ablation-sd-mean")
    first = read_all_files(tmp_path / "runs")
    run_make("ablation")
    assert first.items() < read_all_files(tmp_path / "runs").items()
    rows = csv.DictReader((tmp_path / "runs/report.csv").read_text().splitlines())
    labels = [row["arm"] for row in rows if row["metric"] == "miou"]
    assert labels == ["untrained", "calibrated", "none", "blur", "ijepa", "sam", "sd", "sd-mean"]
    assert len({path.read_bytes() for path in tmp_path.glob("runs/*/*/model.safetensors")}) == 6


def test_sources_share_batches_and_repeats_do_not(cache, tmp_path):
    batches = []
    with hook_train_steps(
        lambda _, batch: batches.append([batch[k].tolist() for k in ("image", "boxes")])
    ):
        ablate(cache.path, tmp_path, sources=["none", "sd"], repeats=2, steps=4)
    assert batches[:4] == batches[4:8] != batches[8:12] == batches[12:]
    assert any("--benchmark" in note for note in write_report(tmp_path).notes)


def test_interrupted_work_resumes_and_finished_work_is_skipped(cache, study, tmp_path):
    with signal_at_step(9), pytest.raises(Interrupted):
        ablate(cache.path, tmp_path, **study[1])
    steps = []
    with hook_train_steps(lambda step, _: steps.append(step)):
        ablate(cache.path, tmp_path, **study[1])
    assert len(steps) == 4 * 6 - 9
    assert_same_run(tmp_path / "sam/seed-0", study[0] / "sam/seed-0")
    before = read_all_files(tmp_path)
    assert len(ablate(cache.path, tmp_path, **study[1]).results) == 6
    assert read_all_files(tmp_path) == before


def test_study_stopped_on_two_ranks_and_resumed_on_three_equals_one_rank(cache, study, tmp_path):
    command = ["ablate", "--cache", cache.path, "--out", tmp_path, "--source=none", "--source=sam"]
    command += ["--benchmark=folder", "--data", study[1]["benchmarks"][0][1], "--protocol=single"]
    command += ["--holdout=1", "--repeats=2"]
    signals = {rank: {2: signal.SIGTERM} for rank in range(2)}
    assert join_processes(*launch_command(command, 2, signals)) == [Interrupted.STATUS] * 2
    assert list(tmp_path.glob("*/*/checkpoints/step-*"))
    assert join_processes(*launch_command(command, 3)) == [0] * 3

    for name in ("none/seed-0", "none/seed-1", "sam/seed-0", "sam/seed-1"):
        assert read_run(tmp_path / name).summary.ranks == 1
        assert_same_run(tmp_path / name, study[0] / name)
    actual, expected = (
        {
            path.relative_to(root): replace(read_result(path), seconds=0)
            for path in root.rglob("eval/*.json")
        }
        for root in (tmp_path, study[0])
    )
    assert len(actual) == 6
    assert actual == expected


def test_incomparable_runs_and_protocols_are_rejected(cache, large_cache, study, study_copy):
    with pytest.raises(AttncacheError, match=r"(?s)train\.lr.*--vary train\.lr=0\.5"):
        ablate(cache.path, study_copy, sources=["sd"], holdout=1, overrides=["train.lr=0.5"])
    assert not (study_copy / "sd").exists()
    for seed in (0, 1):
        train_student(
            cache.path,
            study_copy / f"x{seed}",
            source="sd",
            holdout=1,
            overrides={"train.seed": seed},
        )
    with pytest.raises(AttncacheError, match=r"\bx0\b") as error:
        write_report(study_copy)
    assert "protocol.logit_scale" not in str(error.value)
    options = {"benchmark": "folder", "data": study[1]["benchmarks"][0][1], "protocol": "single"}
    evaluate(study_copy / "x0", overrides=["protocol.logit_scale=9"], **options)
    with pytest.raises(AttncacheError, match=r"protocol\.logit_scale\b.*\b40"):
        write_report(study_copy)
    with pytest.raises(AttncacheError, match=r"data\.images"):
        ablate(large_cache.path, study_copy, sources=["blur"])
    train_student(large_cache.path, study_copy / "y", source="blur", steps=0)
    with pytest.raises(AttncacheError, match=r"data\.images"):
        write_report(study_copy)


def test_unmatched_results_are_noted_or_rejected(study, study_copy):
    options = {"benchmark": "folder", "data": study[1]["benchmarks"][0][1], "protocol": "single"}
    notes = write_report(study_copy).notes
    evaluate(study_copy / "sam/seed-0", limit=2, **options)
    (note,) = set(write_report(study_copy).notes) - set(notes)
    assert "folder" in note
    assert "folder, 12 val images, protocol single" in (study_copy / "report.tex").read_text()
    shutil.copy(
        next(study_copy.glob("untrained/eval/*.json")), study_copy / "sam/seed-0/eval/z.json"
    )
    with pytest.raises(AttncacheError, match=r"z\.json"):
        write_report(study_copy)


def test_run_written_by_train_is_reused(cache, tmp_path):
    train_student(cache.path, tmp_path / "sam", source="sam")
    assert ablate(cache.path, tmp_path, sources=["sam"]).runs == [str(tmp_path / "sam")]


def test_symlinked_experiment_is_counted_once(study_copy, tmp_path):
    expected = write_report(study_copy).rows
    (study_copy / "sam").rename(tmp_path / "elsewhere")
    (study_copy / "sam").symlink_to(tmp_path / "elsewhere")
    (study_copy / "latest").symlink_to(study_copy / "none")
    assert write_report(study_copy).rows == expected


def test_report_overwrites_only_unedited_tracked_files(study_copy):
    notes = write_report(study_copy).notes
    shutil.rmtree(study_copy / "sam/seed-1")
    pattern = re.compile(r"(?i)seed\W+1\b.*\bnone\b")
    assert not any(map(pattern.search, notes))
    assert any(map(pattern.search, write_report(study_copy).notes))
    assert pattern.search((study_copy / "report.md").read_text())
    shutil.rmtree(study_copy / "none/seed-1")
    (study_copy / "report.tex").write_text("custom table")
    before = read_all_files(study_copy)
    with pytest.raises(AttncacheError, match=r"report\.tex"):
        write_report(study_copy)
    assert read_all_files(study_copy) == before


def test_report_notes_data_overlap_and_counts_extraction_time(cache, benchmark_directory, tmp_path):
    options = {"benchmarks": [("folder", benchmark_directory)], "protocol": "single"}
    ablation = ablate(cache.path, tmp_path / "runs", sources=["sam"], steps=1, **options)
    result = read_result(Path(ablation.results[-1]))
    assert result.trained_on == 7
    assert set() < set(result.notes) < set(write_report(tmp_path / "runs").notes)
    run = read_run(Path(ablation.runs[0]))

    def get_costs(**seconds):
        summary = replace(run.summary, seconds=30, extraction_seconds=seconds)
        return build_cost_table({"sam": [replace(run, summary=summary)]}).rows[0][1:4]

    assert get_costs(dino=30, crops=30, sam=120) == ["3.00", "0.50", "3.50"]
    assert get_costs(dino=30, crops=30) == ["", "0.50", ""]


def test_zero_steps_give_zero_difference(cache, study, tmp_path):
    ablate(cache.path, tmp_path, **study[1] | {"steps": 0, "repeats": 1})
    rows = [row for row in write_report(tmp_path).rows if row.arm != "calibrated"]
    differences = [d for row in rows for name, d in row.against.items() if name != "calibrated"]
    assert {(d.gain, d.low, d.high, d.within_noise) for d in differences} == {(0, 0, 0, True)}
    assert "+0.00 [+0.00, +0.00], within noise" in (tmp_path / "report.md").read_text()


def test_intervals_match_scipy_and_either_kind_of_noise_counts(study):
    template = read_result(next(study[0].glob("untrained/eval/*.json")))
    rng = np.random.default_rng(0)

    def make_result(hits):
        details = replace(template.details, terms={"auc": [[[0, hit, 1]] for hit in hits]})
        return replace(template, images=len(hits), details=details)

    base = rng.uniform(0.3, 0.9, 200)
    gains = rng.normal(0.01, 0.02, 200)
    shifts = {
        "steady": [0, 0.001, -0.001],
        "erratic": [0, 0.02, -0.02],
        "nothing": [-gains.mean()] * 3,
    }
    experiments = {
        ExperimentConfig(name): [make_result(base + gains + s) for s in offsets]
        for name, offsets in shifts.items()
    }
    rows = {
        row.arm: row
        for row in compare_experiments(
            ExperimentComparison({ExperimentConfig("none"): [make_result(base)] * 3, **experiments})
        )
    }
    expected = stats.bootstrap(
        [100 * gains], np.mean, method="percentile", rng=0
    ).confidence_interval
    steady = rows["steady"].against["none"]
    assert (steady.low, steady.high) == pytest.approx(expected, abs=0.03)
    assert rows["erratic"].sd == pytest.approx(2)
    assert [rows[name].against["none"].within_noise for name in shifts] == [False, True, True]


def test_mean_over_benchmarks_has_interval_of_independent_samples(study):
    template = read_result(next(study[0].glob("untrained/eval/*.json")))
    rng = np.random.default_rng(0)
    gains = {"a": rng.normal(0.01, 0.02, 150), "b": rng.normal(0.05, 0.04, 200)}

    def make_result(name, hits):
        details = replace(template.details, terms={"miou": [[[0, hit, 1]] for hit in hits]})
        return [replace(template, benchmark=name, images=len(hits), details=details)]

    comparisons = [
        ExperimentComparison(
            {
                ExperimentConfig("none"): make_result(name, 0 * values),
                ExperimentConfig("sam"): make_result(name, values),
            }
        )
        for name, values in gains.items()
    ]
    sam = build_headline_rows(comparisons)[-1]
    assert sam.by_benchmark == pytest.approx({name: 100 * g.mean() for name, g in gains.items()})
    centre = 50 * sum(values.mean() for values in gains.values())
    half_width = 1.96 * 50 * np.hypot(*(stats.sem(values) for values in gains.values()))
    actual = sam.row.against["none"]
    assert (actual.low, actual.high) == pytest.approx(
        (centre - half_width, centre + half_width), abs=0.03
    )


def test_report_page_and_tables_match_results(study_copy, page):
    report = write_report(study_copy)
    page.goto(Path(report.page).as_uri())
    sam = next(row for row in report.rows if (row.metric, row.arm) == ("miou", "sam"))
    scores = [json.loads(path.read_text())["miou"] for path in study_copy.glob("sam/*/eval/*.json")]
    assert (sam.mean, sam.sd) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    cells = page.locator(".miou tr").last.locator("td").all_text_contents()
    assert cells[:2] == ["sam", f"{sam.mean:.2f} ± {sam.sd:.2f}"]
    assert ("within noise" in cells[2]) == sam.against["none"].within_noise
    assert "<b>cat" in page.text_content(".classes")
    assert "random" in page.text_content(".note")
    assert page.locator("#costs tr").count() == 3
    widths = page.evaluate("[...document.images].map((image) => image.naturalWidth)")
    assert (len(widths), min(widths) > 0) == (6 * 6 + 2, True)

    assert f"| sam | {cells[1]} | {cells[2]} |" in (study_copy / "report.md").read_text()
    gain = sam.against["none"]
    numbers = [f"{x:z.2f}" for x in (gain.gain, gain.low, gain.high, gain.seed_ci95)]
    line = " & ".join(["sam", f"{sam.mean:.2f}", f"{sam.sd:.2f}", "none", *numbers])
    assert line in (study_copy / "report.tex").read_text()
    assert (study_copy / "report.pdf").read_bytes().startswith(b"%PDF")
    assert page.locator("h1 + div .summary tr").count() == 5
    setup = dict(row.split("\t") for row in page.locator(".setup tr").all_inner_texts())
    titles = "Weight of the refinement, w", "Learning rate", "Batch", "Teacher sam"
    assert [setup[t] for t in titles] == ["0.3", "0.001", "2", "vit_l, with random weights"]
    assert "Teacher sd" not in setup
    assert ",'=dog," in (study_copy / "report-classes.csv").read_text()
