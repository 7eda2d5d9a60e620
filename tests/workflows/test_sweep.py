"""`ablate --vary`, and the calibrated dense head as a baseline."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest

from attncache import AttncacheError, ablate, evaluate, train_student, write_report
from attncache.eval import evaluator
from attncache.eval.evaluator import Evaluator
from attncache.runs.run_directory import read_run
from attncache.workflows.sweep import parse_sweep
from tests.ranks import assert_same_run, hook_train_steps
from tests.support import read_all_files, write_benchmark

W = "loss.refine_weight"


@pytest.fixture(scope="module")
def eval_options(tmp_path_factory):
    data = write_benchmark(tmp_path_factory.mktemp("scored"), range(20, 23))
    return {"benchmarks": [("folder", data)], "protocol": "single"}


def read_miou_rows(study):
    write_report(study)
    rows = csv.DictReader((study / "report.csv").read_text().splitlines())
    return [row for row in rows if row["metric"] == "miou"]


def record_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def test_values_are_parsed_like_set_values():
    options = ["a.b=0.3, 1", "a.c=qq,csa", "a.d=[1,2],[3]", "a.e=true"]
    expected = {"a.b": [0.3, 1], "a.c": ["qq", "csa"], "a.d": [[1, 2], [3]], "a.e": [True]}
    assert parse_sweep(options, fixed_keys=()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": [W]}, "section.key=A,B,C"),
        ({"vary": {W: 0.3}}, r"loss\.refine_weight.*0\.3"),
        ({"vary": [f"{W}=0.3,7"]}, r"loss\.refine_weight.*\b1\b"),
        ({"vary": ["loss.refine_wieght=1"]}, "refine_wieght"),
        ({"vary": [f"{W}=0", f"{W}=1"]}, rf"{W}.*one --vary"),
        ({"vary": [f"{W}=0"], "overrides": {W: 1}}, rf"{W}.*one --vary"),
        ({"vary": ["train.steps=1,2"], "steps": 3}, r"train\.steps.*one --vary"),
        ({"vary": ["train.seed=1,2"]}, "--repeats"),
        ({"vary": ["train.workers=1,2"]}, r"train\.workers.*--set"),
        ({"vary": ["teachers.sam.model=vit_b"]}, r"teachers\.sam\.model.*--cache"),
        ({"vary": ["view.grid=4,5"]}, r"view\.grid"),
        ({"vary": ["train.batch_size=2,99"]}, r"\b99\b"),
        ({"vary": ["protocol.logit_scale=1,2"]}, "--benchmark"),
        ({"vary": {W: range(99), "train.lr": range(99)}}, "9,801.*1,000"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_work(cache, tmp_path, options, message):
    with pytest.raises(AttncacheError, match=message):
        ablate(cache.path, tmp_path, sources=["none"], **options)
    assert not list(tmp_path.iterdir())


def test_make_sweep_varies_w_and_then_reports():
    command = ["make", "--dry-run", "-o", "install", "sweep", "WEIGHTS=0,0.5"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert output.index(" ablate ") < output.index(f"--vary {W}=0,0.5") < output.index(" report ")


def test_unaffected_source_runs_once_and_only_new_values_are_trained(
    cache, eval_options, tmp_path, monkeypatch
):
    study, options = tmp_path / "study", {"sources": ["none", "sam"], "steps": 1, **eval_options}
    scored = record_calls(monkeypatch, Evaluator, "build_task")
    classifiers = record_calls(monkeypatch, evaluator, "build_classifier")
    runs = ablate(cache.path, study, vary=[f"{W}=1,0.5,1.0"], **options).runs
    names = ["none/seed-0", f"sam/{W}=1.0/seed-0", f"sam/{W}=0.5/seed-0"]
    assert runs == [str(study / name) for name in names]
    assert (len(scored), len(classifiers)) == (2 + 3, 1)
    train_student(cache.path, tmp_path / "standalone", source="sam", steps=1, overrides={W: 0.5})
    assert_same_run(Path(runs[2]), tmp_path / "standalone")

    before, steps = read_all_files(study), []
    with hook_train_steps(lambda step, _: steps.append(step)):
        ablate(cache.path, study, vary={W: [0.25, 0.5, 1]}, **options)
    assert (len(steps), len(scored)) == (1, 6)
    assert before.items() < read_all_files(study).items()
    rows = read_miou_rows(study)
    assert [(row["arm"], row[W]) for row in rows] == [
        ("untrained", ""),
        ("calibrated", ""),
        ("none", ""),
        *(("sam", w) for w in ("0.25", "0.5", "1.0")),
    ]
    assert all(row["gain_vs_none"] for row in rows[3:])


def test_grid_compares_each_experiment_with_matching_baselines(cache, eval_options, tmp_path):
    vary = {"student.attention": ["csa", "qq"], "train.steps": [0, 2]}
    options = {"sources": ["none", "sam"], "overrides": {"train.lr": 0.05}, **eval_options}
    ablate(cache.path, tmp_path, vary=vary, **options)
    rows = {
        (r["arm"], r["student.attention"], r["train.steps"]): r for r in read_miou_rows(tmp_path)
    }
    means = {key: float(row["mean"]) for key, row in rows.items()}
    assert len(rows) == 3 + 8
    assert len({mean for (source, *_), mean in means.items() if source == "none"}) == 4
    for (source, attention, steps), row in rows.items():
        if source == "sam":
            baselines = means["none", attention, steps], means["untrained", attention, ""]
            gains = [float(row[f"gain_vs_{name}"]) for name in ("none", "untrained")]
            assert gains == pytest.approx([float(row["mean"]) - mean for mean in baselines])


def test_evaluation_sweep_trains_once(cache, eval_options, tmp_path):
    vary = {"protocol.logit_scale": [10, 20], "student.blend": [0, 1]}
    ablation = ablate(cache.path, tmp_path, sources=["sam"], vary=vary, steps=1, **eval_options)
    assert (len(ablation.runs), len(ablation.results)) == (1, 3 * 4)
    rows = [row for row in read_miou_rows(tmp_path) if row["arm"] == "sam"]
    assert len({(row["protocol.logit_scale"], row["student.blend"]) for row in rows}) == 4
    assert {row["gain_vs_untrained"] for row in rows if float(row["student.blend"]) == 0} == {"0.0"}


@pytest.mark.parametrize("attention", ["qq", "calibrated"])
def test_calibrated_head_is_a_baseline(cache, eval_options, tmp_path, attention):
    overrides = {"student.attention": attention}
    ablate(cache.path, tmp_path, sources=["none"], steps=1, overrides=overrides, **eval_options)
    untrained, calibrated, none = read_miou_rows(tmp_path)
    assert [row["arm"] for row in (untrained, calibrated)] == ["untrained", "calibrated"]
    assert (untrained["mean"] == calibrated["mean"]) == (attention == "calibrated")
    standalone = evaluate(
        untrained="tiny",
        overrides={"student.attention": "calibrated"},
        benchmark="folder",
        data=eval_options["benchmarks"][0][1],
        protocol="single",
    )
    assert float(calibrated["mean"]) == pytest.approx(standalone.miou)
    assert float(none["gain_vs_calibrated"]) == pytest.approx(float(none["mean"]) - standalone.miou)


def test_released_sweep_without_a_finished_run_keeps_sample_order_for_all_sources(tmp_path):
    released = Path(__file__).parents[1] / "released"
    shutil.copytree(released / "run-v1-quick", tmp_path / "none/train.blocks=1/seed-0")
    options = {"sources": ["blur", "none"], "vary": {"train.blocks": [1]}, "holdout": 1}
    steps = []
    with hook_train_steps(lambda step, _: steps.append(step)):
        runs = ablate(released / "cache-v1-quick", tmp_path, **options).runs
    assert len(steps) == 8 + 5  # the checkpoint is at step 3 of 8
    for run in runs:
        assert "train.group_by_shape" not in read_run(Path(run)).summary.identity
