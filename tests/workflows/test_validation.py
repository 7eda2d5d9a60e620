import json
import re

import pytest

from attncache import AttncacheError, evaluate, train_student
from attncache.eval.evaluator import Evaluator
from tests.support import write_benchmark


def test_validation_matches_eval_and_does_not_affect_training(cache, trained_run, tmp_path, caplog):
    data, out = write_benchmark(tmp_path / "data", range(20, 23)), tmp_path / "run"
    options = {"data": data, "protocol": "single"}
    run = train_student(
        cache.path, out, source="sam", overrides=["train.lr=0.01"], validate="folder", **options
    )
    scores = {step: metrics["miou_folder_single"] for step, metrics in run.validation.items()}
    assert list(scores) == [0, 3, 6]
    assert scores[0] == evaluate(untrained="tiny", benchmark="folder", **options).miou
    assert scores[6] == evaluate(out, benchmark="folder", **options).miou != scores[0]
    assert ("train.lr" in caplog.text) == (scores[6] < scores[0])
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert sum("validation_miou_folder_single" in line for line in lines) == 3
    assert (out / "model.safetensors").read_bytes() == (
        trained_run / "model.safetensors"
    ).read_bytes()


def test_incomplete_options_are_rejected_before_any_work(cache, tmp_path):
    for options in ({"validate": "voc21"}, {"data": tmp_path}, {"protocol": "single"}):
        with pytest.raises(AttncacheError, match=r"--validate.*--data"):
            train_student(cache.path, tmp_path / "run", source="none", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("last", "warned"), [(29.5, True), (30, False)])
def test_regression_logs_warning(
    cache, benchmark_directory, tmp_path, monkeypatch, caplog, last, warned
):
    scores = iter([30, 10, last])
    monkeypatch.setattr(Evaluator, "compute_miou", lambda *_: next(scores))
    options = {"source": "none", "validate": "folder", "data": benchmark_directory}
    for _ in range(2):  # the second call finds the run finished
        caplog.clear()
        train_student(cache.path, tmp_path / "run", **options)
        assert bool(re.search(r"WARNING.*miou_folder_declip.*30\.00", caplog.text)) == warned


def test_validation_on_training_images_logs_warning(cache, benchmark_directory, tmp_path, caplog):
    options = {"validate": "folder", "data": benchmark_directory, "protocol": "single", "steps": 1}
    train_student(cache.path, tmp_path / "run", source="none", **options)
    assert re.search(r"WARNING.* 7 .*images of folder", caplog.text)
