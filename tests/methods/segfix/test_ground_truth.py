"""SegFix ground truth, refinement, loss and files, against the authors' reference outputs."""

import json

import numpy as np
import pytest
import torch
from scipy.io import loadmat, savemat

from attncache import AttncacheError
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import IGNORE_INDEX
from attncache.eval.metrics import compute_segmentation_terms
from attncache.methods.segfix.ground_truth import GroundTruthConfig, compute_ground_truth
from attncache.methods.segfix.matfiles import (
    encode_ground_truth_mat,
    encode_offsets_mat,
    read_offsets,
)
from attncache.methods.segfix.network import resize_maps
from attncache.methods.segfix.offsets import (
    OFFSET_VECTORS,
    ZERO_OFFSET,
    flip_directions,
    shift_labels,
)
from attncache.methods.segfix.train import compute_segfix_losses
from benchmarks.segfix import (
    compute_reference_directions,
    compute_reference_ground_truth,
    measure_speedups,
    refine_with_grid_sample,
)


@pytest.fixture(scope="module")
def oracle(fixtures_directory):
    directory = fixtures_directory / "spec/oracles"
    case = dict(np.load(directory / "segfix_case.npz"))
    case["label"] = np.where(case["label"] == 255, IGNORE_INDEX, case["label"].astype(np.uint16))
    scores = json.loads((directory / "segfix_case.json").read_text())
    return case | {"scores": scores, "directory": directory}


def make_regions(seed, shape):
    """Return Voronoi cells of random points, some ignored, with a few isolated pixels."""
    rng = np.random.default_rng(seed)
    points = rng.random((7, 2)) * shape
    cells = np.linalg.norm(np.indices(shape).T[:, :, None] - points, axis=-1).argmin(-1).T
    labels = np.uint16([0, 1, 2, 1, 300, 0, IGNORE_INDEX])[cells]
    labels[rng.random(shape) < 0.001] = 9
    labels[-1, -1] = 8
    return labels


def test_ground_truth_matches_reference(oracle):
    target = compute_ground_truth(oracle["label"], GroundTruthConfig(smallest=100))
    stable = oracle["direction_stable"]
    np.testing.assert_array_equal(target.depth, oracle["depth"], strict=True)
    np.testing.assert_array_equal(target.boundary, oracle["boundary"], strict=True)
    np.testing.assert_array_equal(target.direction[stable], oracle["direction"][stable])
    np.testing.assert_array_equal(OFFSET_VECTORS[target.offsets][stable], oracle["offset"][stable])
    small = oracle["label"] == 9
    assert len(np.unique(compute_ground_truth(oracle["label"]).direction[small])) == 8


def test_refinement_metrics_match_reference(oracle):
    offsets, coarse = read_offsets(oracle["directory"] / "segfix_offset.mat"), oracle["coarse"]
    for scale, name in enumerate(("coarse", "refined_scale1", "refined_scale2")):
        refined = shift_labels(coarse, offsets, scale)
        expected = oracle["scores"][name]["per_class"]
        np.testing.assert_array_equal(refined, oracle[name], strict=True)
        for radius in (1, 2, 3):
            terms, _ = compute_segmentation_terms(
                oracle["label"], refined.astype(np.uint16), 13, radius
            )
            keys = {"miou": "iou", "boundary_iou": "boundary_iou"}
            for metric, key in (keys | {"boundary_f": f"boundary_f_{radius}px"}).items():
                actual = {str(label): hits / total for label, hits, total in terms[metric]}
                assert actual == pytest.approx({n: row[key] for n, row in expected.items()})


def test_loss_matches_reference(oracle):
    logits = torch.from_numpy(np.hstack([oracle["boundary_logits"], oracle["direction_logits"]]))
    batch = {name: torch.from_numpy(oracle[name])[None] for name in ("boundary", "direction")}
    terms = compute_segfix_losses(resize_maps(logits, (96, 128)), batch, "predicted")
    assert terms["boundary"].item() == pytest.approx(oracle["scores"]["loss_boundary"], rel=1e-5)
    assert sum(terms.values()).item() == pytest.approx(oracle["scores"]["loss_total"], rel=1e-5)


def test_direction_loss_is_zero_without_predicted_boundary():
    logits = torch.zeros(1, 10, 4, 4)
    logits[:, 0] = 5
    batch = {"boundary": torch.eye(4).long()[None], "direction": torch.arange(4).expand(1, 4, 4)}
    terms = compute_segfix_losses(logits.requires_grad_(), batch, "predicted")
    sum(terms.values()).backward()
    assert terms["direction"] == 0 < compute_segfix_losses(logits, batch, "true")["direction"]
    assert logits.grad.isfinite().all()


def test_mat_files_match_reference_layout(oracle, tmp_path):
    directory = oracle["directory"]
    offsets = read_offsets(directory / "segfix_offset.mat")
    (tmp_path / "segfix_offset.mat").write_bytes(encode_offsets_mat(offsets))
    target = compute_ground_truth(oracle["label"], GroundTruthConfig(smallest=100))
    (tmp_path / "segfix_ground_truth.mat").write_bytes(encode_ground_truth_mat(target))
    for path in tmp_path.iterdir():
        actual, expected = loadmat(path), loadmat(directory / path.name)
        assert actual.keys() == expected.keys()
        for name in actual.keys() & {"mat", "depth", "deg_reduce"}:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    angle_error = (target.angle.astype(int) - oracle["dir_deg"] + 90) % 180 - 90
    assert abs(angle_error[oracle["direction_stable"]]).max() <= 1


@pytest.mark.parametrize(
    "content", [{"mat": np.full((4, 4, 2), 2)}, {"mat": np.zeros((2, 4, 4))}, {"depth": 1}, None]
)
def test_invalid_mat_files_raise(tmp_path, content):
    (tmp_path / "a.mat").write_text("junk")
    if content:
        savemat(tmp_path / "a.mat", content)
    with pytest.raises(AttncacheError, match=r"a\.mat.*`mat`"):
        read_offsets(tmp_path / "a.mat")


@pytest.mark.parametrize(
    ("shape", "kernel", "deepest"),
    [((70, 530), 5, 250), ((150, 40), 9, 12), ((1, 30), 5, 250), ((30, 1), 3, 6), ((2, 2), 5, 6)],
)
def test_joint_transform_matches_per_class_transform(shape, kernel, deepest):
    labels = make_regions(kernel, shape)
    target = compute_ground_truth(labels, GroundTruthConfig(kernel=kernel, deepest=deepest))
    distance, gradient = compute_reference_ground_truth(labels, kernel)
    np.testing.assert_array_equal(target.depth, distance.clip(max=deepest).astype(np.uint8))
    valid = (labels != IGNORE_INDEX) & (distance < deepest)
    np.testing.assert_array_equal(target.direction >= 0, valid)
    stable = valid & (np.hypot(*gradient) > 0.01)
    mismatches = target.direction != compute_reference_directions(gradient)
    assert mismatches[stable].sum() <= stable.sum() / 1000


def test_one_region_has_no_boundary():
    target = compute_ground_truth(np.zeros((9, 9), np.uint16))
    assert (target.offsets == ZERO_OFFSET).all()
    assert (target.depth == 250).all()


def test_flipped_directions_match_flipped_labels():
    labels = make_regions(0, (60, 80))
    expected = compute_ground_truth(labels[:, ::-1]).direction
    assert (flip_directions(compute_ground_truth(labels).direction) == expected).mean() > 0.95
    np.testing.assert_array_equal(
        OFFSET_VECTORS[flip_directions(np.arange(8)[:, None])][:, 0], OFFSET_VECTORS[:8] * (1, -1)
    )


@pytest.mark.parametrize("scale", [1, 2, 50])
def test_shift_labels_matches_grid_sample(scale):
    rng = np.random.default_rng(scale)
    labels = np.uint16([0, 7, 900, IGNORE_INDEX])[rng.integers(4, size=(31, 23))].T
    offsets = rng.integers(9, size=labels.shape, dtype=np.uint8)
    refined = shift_labels(labels, offsets, scale)
    np.testing.assert_array_equal(
        refined, refine_with_grid_sample(labels, OFFSET_VECTORS[offsets].astype("f4"), scale)
    )
    assert set(refined.flat) <= set(labels.flat)
    unchanged = shift_labels(labels, np.full_like(offsets, ZERO_OFFSET), scale)
    np.testing.assert_array_equal(unchanged, labels, strict=True)


def test_benchmark_implementations_agree():
    assert set(measure_speedups(make_regions(1, (64, 96)), 1)) == {"ground truth", "refinement"}


@pytest.mark.parametrize(
    ("name", "directory", "split"),
    [
        ("voc21", ".", "val"),
        ("cityscapes", ".", "train"),
        ("coco-things", "coco", "val"),
        ("coco-regions", "coco-panoptic-sample", "val"),
    ],
)
def test_each_instance_has_one_class(fixtures_directory, name, directory, split):
    datasets = (
        SegmentationDataset(name, fixtures_directory / "data" / directory, split, instances=i)
        for i in (True, False)
    )
    has_split_class = False
    for samples in zip(*(dataset.samples for dataset in datasets), strict=True):
        objects, classes = (sample.labels()[::4, ::4] for sample in samples)
        inside = (objects != 0) & (objects != IGNORE_INDEX) & (classes != IGNORE_INDEX)
        pairs = np.unique(np.stack([objects[inside], classes[inside]]), axis=1)
        assert len(set(pairs[0])) == pairs.shape[1]
        if has_split_class := len(set(pairs[1])) < pairs.shape[1]:
            break
    assert has_split_class
