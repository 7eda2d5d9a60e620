"""Batched and shared evaluation equal one image and one benchmark at a time."""

import json
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from attncache import AttncacheError, evaluate, load_recipe, untrained_student
from attncache.cli.app import app
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.eval import pipeline
from attncache.eval.evaluator import Evaluator, score_student
from attncache.eval.result import read_result
from attncache.inference import encode
from attncache.inference.protocols import EvalProtocol
from attncache.inference.settings import EvalSettings
from attncache.runs.load import TrainedStudent
from tests.support import make_image, write_benchmark

WINDOWS = {"short_side": 64, "window": 48, "stride": 32}
OPTIONS = {"untrained": "tiny", "overrides": {f"protocol.{k}": v for k, v in WINDOWS.items()}}


@pytest.fixture
def batch_sizes(monkeypatch):
    """The batch size of each forward pass of a student."""
    sizes, forward = [], TrainedStudent.forward

    def record_forward(student, pixels):
        sizes.append(len(pixels))
        return forward(student, pixels)

    monkeypatch.setattr(TrainedStudent, "forward", record_forward)
    return sizes


def drop_timing(results):
    return [replace(result, seconds=0) for result in results]


@pytest.mark.parametrize("padding", [True, False])
def test_batched_features_equal_those_of_each_image_alone(padding, batch_sizes):
    student = untrained_student(load_recipe("tiny", {"view.padding": padding}))
    protocol = EvalProtocol(name="test", long_side=200, **WINDOWS)
    images = [*map(make_image, range(4)), make_image(4, (300, 37))]  # the last has padded windows
    inputs = [
        encode.prepare_input(
            student, image, encode.plan_layout(student, image.size, protocol, single=single)
        )
        for image in images
        for single in (False, True)
    ]
    batched = encode.encode_inputs(student, inputs)
    assert len(batch_sizes) < len(inputs)
    for actual, encoder_input in zip(batched, inputs, strict=True):
        (expected,) = encode.encode_inputs(student, [encoder_input])
        torch.testing.assert_close(actual.features, expected.features)
    torch.testing.assert_close(batched[1].features, student.encode_single_pass(images[0])[0])


@pytest.mark.parametrize("limit_name", ["MAX_CHUNK_TOKENS", "MAX_CHUNK_PIXELS"])
def test_batched_result_equals_one_image_at_a_time(
    benchmark_directory, monkeypatch, batch_sizes, limit_name
):
    batched = evaluate(benchmark="folder", data=benchmark_directory, **OPTIONS)
    assert len(batch_sizes) == 2 * 2  # windows and single passes, in two chunks
    batch_sizes.clear()
    monkeypatch.setattr(pipeline, limit_name, 1)
    unbatched = evaluate(benchmark="folder", data=benchmark_directory, **OPTIONS)
    assert len(batch_sizes) == 2 * 7
    assert drop_timing([batched]) == drop_timing([unbatched])


def test_batch_size_respects_the_token_limit(benchmark_directory, monkeypatch, batch_sizes):
    monkeypatch.setitem(encode.MAX_BATCH_TOKENS, "cpu", 3 * 9)
    evaluate(benchmark="folder", data=benchmark_directory, **OPTIONS)
    assert max(batch_sizes) == 3


@pytest.mark.parametrize(
    ("names", "directory"), [(["voc21", "voc20"], "."), (["coco-stuff", "coco-object"], "coco")]
)
def test_benchmark_pair_is_encoded_once_with_equal_results(
    fixtures_directory, batch_sizes, names, directory
):
    options = OPTIONS | {
        "data": fixtures_directory / "data" / directory,
        "limit": 2,
        "labelled_only": True,
    }
    separate = [evaluate(benchmark=name, **options) for name in names]
    separate_window_count = sum(batch_sizes)
    batch_sizes.clear()
    shared = evaluate(benchmark=names, **options)
    assert drop_timing(shared) == drop_timing(separate)
    assert 2 * sum(batch_sizes) == separate_window_count


def test_partial_overlap_duplicates_and_other_protocols_equal_separate_runs(
    benchmark_directory, tmp_path
):
    overlapping = write_benchmark(tmp_path / "overlapping", [5, 6, 7])
    for kind in ("images", "masks"):
        shutil.copy(overlapping / kind / "05.png", overlapping / kind / "copy.png")
    disjoint = write_benchmark(tmp_path / "disjoint", [20])
    evaluators = [
        Evaluator(
            SegmentationDataset("folder", root, "val"),
            EvalSettings(section_overrides={"protocol": changes}),
        )
        for root, changes in (
            (benchmark_directory, WINDOWS),
            (disjoint, WINDOWS),
            (overlapping, WINDOWS),
            (benchmark_directory, WINDOWS | {"stride": 16}),
        )
    ]
    student = untrained_student("tiny")
    shared = dict(score_student(student, evaluators))
    for evaluator in evaluators:
        ((_, expected),) = score_student(student, [evaluator])
        assert drop_timing(shared[evaluator]) == drop_timing(expected)


def test_evaluators_with_different_dtypes_are_refused(benchmark_directory):
    dataset = SegmentationDataset("folder", benchmark_directory, "val")
    evaluators = [Evaluator(dataset, EvalSettings(precision=name)) for name in ("bf16", "fp32")]
    student = untrained_student("tiny")
    with pytest.raises(ValueError, match="dtype"):
        next(score_student(student, evaluators))
    assert {parameter.dtype for parameter in student.parameters()} == {torch.float32}


def test_cli_prints_and_saves_one_result_per_benchmark(benchmark_directory, tmp_path):
    other = write_benchmark(tmp_path / "other", [5, 6])
    command = ["eval", "--untrained=tiny", "--protocol=single", "--json", f"--out={tmp_path}/out"]
    command += [
        "--benchmark=folder",
        f"--data={benchmark_directory}",
        "--benchmark=folder",
        f"--data={other}",
    ]
    summaries = json.loads(CliRunner().invoke(app, command).stdout)["results"]
    assert [summary["images"] for summary in summaries] == [7, 2]
    for summary in summaries:
        saved = read_result(tmp_path / f"out/folder-{summary['protocol_id']}.json")
        assert saved.miou == summary["miou"]


def test_invalid_benchmark_lists_are_refused(benchmark_directory, tmp_path):
    for message, options in {
        "`benchmark`": {"benchmark": [], "data": []},
        "3 --benchmark.*2 --data": {
            "benchmark": ["folder"] * 3,
            "data": [benchmark_directory] * 2,
        },
        r"--out.*a\.json": {
            "benchmark": ["folder"],
            "data": benchmark_directory,
            "out": tmp_path / "a.json",
        },
    }.items():
        with pytest.raises(AttncacheError, match=message):
            evaluate(**OPTIONS, **options)


def test_loader_error_reaches_the_caller_and_stops_all_threads(benchmark_directory):
    Image.new("L", (5, 5)).save(benchmark_directory / "masks/05.png")
    threads_before = set(threading.enumerate())
    with pytest.raises(AttncacheError, match=r"05\.png.*5×5"):
        evaluate(benchmark="folder", data=benchmark_directory, **OPTIONS)
    assert set(threading.enumerate()) <= threads_before
