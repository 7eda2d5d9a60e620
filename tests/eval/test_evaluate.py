import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torchmetrics.classification import MulticlassJaccardIndex

from attncache import AttncacheError, evaluate, load_recipe, load_student, train_student
from attncache.data.labelled.benchmarks import open_benchmark
from attncache.data.labelled.coco import PanopticSegment
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.examples import extract_examples_from_masks
from attncache.data.labelled.labels import IGNORE_INDEX
from attncache.eval.evaluator import Evaluator, score_student
from attncache.eval.metrics import compute_segmentation_terms
from attncache.eval.regions import compute_region_terms
from attncache.eval.result import read_result
from attncache.inference.classifier import Classifier
from attncache.inference.protocols import resolve_protocol
from attncache.inference.settings import EvalSettings
from attncache.runs.load import untrained_student
from tests.ranks import launch_command
from tests.support import join_processes, make_image, read_all_files, write_benchmark

SMALL = {"protocol.short_side": 64, "protocol.window": 48, "protocol.stride": 32}


def evaluate_small(data, changes=None, **options):
    options = {"untrained": None if "run" in options else "tiny"} | options
    return evaluate(benchmark="folder", data=data, overrides=SMALL | (changes or {}), **options)


@pytest.mark.parametrize(
    ("name", "directory", "options"),
    [
        *((name, ".", {}) for name in ("voc20", "voc21", "ade150", "coco-stuff", "coco-things")),
        ("coco-object", "coco", {"labelled_only": True}),
        ("coco-regions", "coco-panoptic-sample", {}),
        ("cityscapes", ".", {"split": "train"}),
    ],
)
def test_real_labels_score_100_and_perturbed_ones_match_torchmetrics(
    fixtures_directory, tmp_path, name, directory, options
):
    data = fixtures_directory / "data" / directory
    samples, classes = open_benchmark(name, data, options.get("split", "val"))
    samples = [sample for sample in samples if sample.labels][: 1 if name == "cityscapes" else 12]
    oracle = MulticlassJaccardIndex(len(classes), ignore_index=IGNORE_INDEX)
    rng = np.random.default_rng(0)
    for kind in ("true", "perturbed"):
        (tmp_path / kind).mkdir()
    for sample in samples:
        ground_truth = sample.labels()
        perturbed = np.roll(ground_truth, (9, -14), (0, 1))
        perturbed[perturbed == IGNORE_INDEX], perturbed[:40] = rng.integers(len(classes), size=2)
        oracle.update(torch.tensor(perturbed.astype(int)), torch.tensor(ground_truth.astype(int)))
        for kind, labels in (("true", ground_truth), ("perturbed", perturbed)):
            Image.fromarray(labels.astype(np.uint8)).save(
                tmp_path / kind / f"{sample.image.stem}.png"
            )

    options = {"benchmark": name, "data": data, "limit": len(samples), **options}
    perfect, actual = (evaluate(predictions=tmp_path / k, **options) for k in ("true", "perturbed"))
    assert perfect.miou == perfect.pixel_accuracy == 100
    assert perfect.boundary_f == perfect.boundary_iou == 100
    assert actual.miou == pytest.approx(100 * oracle.compute().item(), abs=1e-4)
    assert [
        [*pair, oracle.confmat[tuple(pair)]] for pair in oracle.confmat.nonzero().tolist()
    ] == actual.details.confusion


def test_boundary_metrics_match_per_class_reference():
    def find_contour(mask):
        padded = np.pad(mask, ((0, 1), (0, 1)), "edge")
        return (mask != padded[1:, :-1]) | (mask != padded[:-1, 1:]) | (mask != padded[1:, 1:])

    def extract_band(mask):
        return mask & ~ndimage.binary_erosion(mask, np.ones((3, 3)), iterations=3)

    rng = np.random.default_rng(0)
    ground_truth = np.kron(rng.integers(0, 45, (9, 12)), np.ones((10, 10))).astype(np.uint16)
    predicted = np.roll(ground_truth, (3, 1), (0, 1))
    ground_truth[20:35, 50:70], predicted[60:75, :30] = IGNORE_INDEX, 49
    terms, _ = compute_segmentation_terms(ground_truth, predicted, 50, 2)
    scores, overlaps = [], []
    for label in range(50):
        masks = [
            (labels == label) & (ground_truth != IGNORE_INDEX)
            for labels in (ground_truth, predicted)
        ]
        if masks[0].any() or masks[1].any():
            first, second = map(find_contour, masks)
            near = [
                np.mean(ndimage.distance_transform_edt(~b)[a] <= 2) if a.any() and b.any() else 0
                for a, b in ((first, second), (second, first))
            ]
            scores.append([label, 2 * near[0] * near[1] / (sum(near) or 1), 1])
            first, second = map(extract_band, masks)
            overlaps.append([label, (first & second).sum(), (first | second).sum()])
    assert len(scores) > 32
    np.testing.assert_allclose(terms["boundary_f"], scores)
    assert terms["boundary_iou"] == overlaps


def test_iou_with_absent_and_mispredicted_classes(tmp_path):
    for directory, row in (
        ("masks", [0, 0, 0, 1, 1, 255]),
        ("saved", [0, 0, 1, 1, 300, 3]),
        ("images", [0] * 6),
    ):
        (tmp_path / directory).mkdir()
        Image.fromarray(np.uint16([row]) if directory == "saved" else np.uint8([row])).save(
            tmp_path / directory / "a.png"
        )
    options = {"predictions": tmp_path / "saved", "benchmark": "folder", "data": tmp_path}
    with pytest.raises(AttncacheError, match=r" 300\b"):
        evaluate(classes="a,b,c,d", **options)
    Image.fromarray(np.uint16([[0, 0, 0, 1, 1, 65535]])).save(tmp_path / "masks/a.png")
    result = evaluate(classes=[f"c{n}" for n in range(847)], **options)
    ious = {name: iou for name, iou in result.per_class.items() if iou is not None}
    assert ious == pytest.approx({"c0": 200 / 3, "c1": 100 / 3, "c300": 0})
    assert (result.miou, result.pixel_accuracy) == pytest.approx((100 / 3, 60))


def test_published_protocols():
    def get_settings(name, benchmark):
        p = resolve_protocol(name, benchmark, {}, by_example=False, background=True)
        return p.short_side, p.long_side, p.window, p.stride, p.logit_scale, p.threshold

    assert get_settings(None, "voc21") == (448, 4096, 336, 112, 80, 0.4)
    assert get_settings("DeCLIP", "cityscapes") == (560, 4096, 336, 112, 40, 0)
    assert get_settings("proxyclip", "coco-object") == (336, 2048, 336, 112, 40, 0.25)
    assert get_settings("clearclip", "context60") == (448, 2048, 448, 224, 50, 0.15)


def test_protocol_name_override_selects_the_protocol():
    def resolve_voc_protocol(name, changes):
        return resolve_protocol(name, "voc21", changes, by_example=False, background=True)

    assert resolve_voc_protocol(None, {"name": "ProxyCLIP"}) == resolve_voc_protocol(
        "proxyclip", {}
    )
    with pytest.raises(AttncacheError, match=r"--protocol.*protocol\.name"):
        resolve_voc_protocol("single", {"name": "proxyclip"})


def test_every_setting_that_affects_scores_changes_the_protocol_id(benchmark_directory):
    changes = {"threshold": 0.2, "templates": "plain", "short_side": 80, "window": 64, "stride": 16}
    changes |= {"logit_scale": 9, "background_words": False, "sliding": False, "boundary_pixels": 1}
    changes["smooth"] = True
    results = [
        evaluate_small(benchmark_directory, {f"protocol.{key}": value}, limit=1)
        for key, value in changes.items()
    ]
    results += [
        evaluate_small(benchmark_directory, {"student.attention": "qq"}, limit=1),
        evaluate_small(benchmark_directory, limit=2),
    ]
    results += [
        evaluate_small(benchmark_directory, classes="background,cat,wolf", limit=1),
        evaluate_small(benchmark_directory, limit=1),
    ]
    moved = shutil.copytree(benchmark_directory, benchmark_directory.with_name("moved"))
    assert results[-1].protocol_id == evaluate_small(moved, limit=1).protocol_id
    Image.new("L", make_image(0).size).save(benchmark_directory / "masks/00.png")
    results.append(evaluate_small(benchmark_directory, limit=1))
    assert len({result.protocol_id for result in results}) == len(results)
    with pytest.raises(AttncacheError, match=r"protocol\.threshold=0\.2"):
        evaluate_small(benchmark_directory, {"protocol.threshold": 0.2}, classes="sky,cat,dog")


def test_one_two_and_three_ranks_give_equal_results(trained_run, benchmark_directory, tmp_path):
    results = []
    for ranks in (1, 2, 3):
        command = ["eval", trained_run, "--benchmark=folder", "--data", benchmark_directory]
        command += ["--out", tmp_path / f"{ranks}.json"]
        command += [f"--set={key}={value}" for key, value in SMALL.items()]
        assert join_processes(*launch_command(command, ranks)) == [0] * ranks
        results.append(read_result(tmp_path / f"{ranks}.json"))
    assert results[0].details == results[1].details == results[2].details
    pixels = sum(make_image(seed).width * (make_image(seed).height - 1) for seed in range(7))
    assert (results[2].images, sum(row[2] for row in results[2].details.confusion)) == (7, pixels)


def test_missing_or_mismatched_files_are_refused(benchmark_directory, tmp_path):
    predictions = shutil.copytree(benchmark_directory / "masks", tmp_path / "saved")
    options = {"predictions": predictions, "benchmark": "folder", "data": benchmark_directory}
    Image.new("L", (5, 5)).save(predictions / "02.png")
    with pytest.raises(AttncacheError, match=r"saved/02\.png.*5×5"):
        evaluate(**options)
    (predictions / "02.png").unlink()
    with pytest.raises(AttncacheError, match=r"saved/02\.png"):
        evaluate(**options)
    (benchmark_directory / "masks/02.png").unlink()
    with pytest.raises(AttncacheError, match=r"02\.png.*--labelled-only"):
        evaluate(**options)
    assert evaluate(labelled_only=True, **options).images == 6
    for name, unused in {
        "--examples": {"examples": benchmark_directory},
        "--blend": {"blend": 1},
        "protocol.short_side": {"overrides": SMALL},
    }.items():
        with pytest.raises(AttncacheError, match=f"{name}.*--predictions"):
            evaluate(**options, **unused)
    with pytest.raises(AttncacheError, match=r"classes\.txt.*attncache eval"):
        evaluate(labelled_only=True, out=benchmark_directory / "classes.txt", **options)


def test_masks_of_0_and_255_alone_are_refused(benchmark_directory):
    for path in (benchmark_directory / "masks").iterdir():
        Image.open(path).point(lambda value: 255 * bool(value)).save(path)
    with pytest.raises(AttncacheError, match=r"\b0\b.* 255\b"):
        evaluate_small(benchmark_directory)


def test_zero_step_run_scores_exactly_as_the_untrained_student(
    cache, trained_run, benchmark_directory, tmp_path
):
    train_student(cache.path, tmp_path / "run", source="sam", steps=0)
    examples = write_benchmark(tmp_path / "examples", range(10, 14))
    for options in ({}, {"examples": examples}):
        expected = evaluate_small(benchmark_directory, **options)
        actual = evaluate_small(benchmark_directory, run=tmp_path / "run", **options)
        assert (actual.details, actual.protocol_id) == (expected.details, expected.protocol_id)
        assert read_result(tmp_path / f"run/eval/folder-{expected.protocol_id}.json") == actual
        other = evaluate_small(
            benchmark_directory, run=trained_run, out=tmp_path / "other.json", **options
        )
        assert (other.protocol_id, other.auc == expected.auc) == (expected.protocol_id, False)
    with pytest.raises(AttncacheError, match=r"--examples.*copy/images"):
        evaluate_small(
            benchmark_directory, examples=shutil.copytree(benchmark_directory, tmp_path / "copy")
        )


def test_examples_are_the_boxes_of_labelled_regions(tmp_path):
    samples = open_benchmark("folder", write_benchmark(tmp_path, range(12))).samples
    examples = extract_examples_from_masks(samples, 3)
    assert [example.label for example in examples] == [0] * 5 + [1] * 5 + [2] * 5
    for label, image, (x0, y0, x1, y1) in examples:
        mask = np.asarray(Image.open(tmp_path / "masks" / image.name))
        rows, columns = (
            slice(round(a * n), round(b * n))
            for a, b, n in ((y0, y1, len(mask)), (x0, x1, mask.shape[1]))
        )
        assert (mask[rows, columns] == label).all()
        assert mask[rows, columns].size == (mask == label).sum()


def test_region_classification_runs_on_real_segments(fixtures_directory):
    result = evaluate(
        untrained="tiny",
        benchmark="coco-regions",
        data=fixtures_directory / "data/coco-panoptic-sample",
    )
    assert (len(result.per_class), len(result.regions)) == (133, 8)
    assert result.conditions["protocol"]["templates"] == "region"


@pytest.mark.parametrize("padded", [True, False])
def test_region_top_k_hits_follow_the_class_rank(padded):
    mask = np.zeros((40, 80), bool)
    mask[:, 50:] = True
    features = torch.arange(7.0).repeat(4 if padded else 2, 4, 1)
    features[:2, 2:] = torch.arange(7.0).flip(0)  # here class n is the nth likeliest
    segments = [
        PanopticSegment(label=n, is_thing=True, box=(50, 0, 30, 30), mask=mask) for n in (0, 4, 5)
    ]
    terms = compute_region_terms(
        features, segments, Classifier(torch.eye(7), torch.arange(7)), padded
    )
    for pooling in ("boxes", "masks"):
        assert terms[f"things_{pooling}_top1"] == [[0, 1, 1], [4, 0, 1], [5, 0, 1]]
        assert terms[f"things_{pooling}_top5"] == [[0, 1, 1], [4, 1, 1], [5, 0, 1]]


def test_result_counts_overlap_with_training_images(trained_run, tmp_path):
    data = write_benchmark(tmp_path / "data", [5, 6, 30])
    result = evaluate_small(data, run=trained_run, out=tmp_path / "result.json")
    assert (result.trained_on, evaluate_small(data).trained_on) == (2, 0)
    assert "on 2 of the 3 scored images" in result.notes[0]
    assert str(tmp_path.parent) not in (tmp_path / "result.json").read_text()


def test_only_an_unedited_result_of_this_version_is_replaced(benchmark_directory, tmp_path):
    out = tmp_path / "result.json"
    evaluate_small(benchmark_directory, limit=1, out=out)
    assert evaluate_small(benchmark_directory, limit=2, out=out) == read_result(out)
    released = shutil.copy(Path(__file__).parents[1] / "released/results-v1/text.json", tmp_path)
    out.write_text(out.read_text().replace('"notes": []', '"notes": ["mine"]'))
    before = read_all_files(tmp_path)
    evaluate_small(benchmark_directory, limit=2, out=out)  # the same result again
    for path in (out, released):
        with pytest.raises(AttncacheError, match=re.escape(str(path))):
            evaluate_small(benchmark_directory, limit=1, out=path)
    assert read_all_files(tmp_path) == before


def test_compute_miou_equals_the_full_result(trained_run, benchmark_directory):
    evaluator = Evaluator(
        SegmentationDataset("folder", benchmark_directory, "val"), EvalSettings(protocol="single")
    )
    students = untrained_student(load_recipe("tiny")), load_student(trained_run)
    mious = [evaluator.compute_miou(student) for student in students]
    results = [dict(score_student(student, [evaluator]))[evaluator][0] for student in students]
    assert mious == [result.miou for result in results]
    assert mious[0] != mious[1]
