import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, interpolate, normalize

from attncache import (
    AttncacheError,
    Interrupted,
    Segmenter,
    ablate,
    evaluate,
    load_recipe,
    segment,
    write_report,
)
from attncache.core.recipe import load_task_recipe
from attncache.data.labelled.classes import parse_classes, parse_cue
from attncache.data.labelled.dataset import SegmentationDataset, find_present_classes
from attncache.data.sampler import BatchRequest
from attncache.eval.addon_scoring import Variant
from attncache.inference.classifier import Classifier, build_text_classifier
from attncache.inference.encode import compute_axis_weights
from attncache.inference.predictor import Predictor
from attncache.inference.protocols import EvalProtocol
from attncache.methods.priming.controls import ControlEvaluator
from attncache.methods.priming.evaluate import evaluate_primer
from attncache.methods.priming.objective import CueLoader, PrimeRecipe, PrimingObjective
from attncache.methods.priming.predictor import PrimedPredictor, decode_pruned
from attncache.methods.priming.primer import (
    Primer,
    PrimerArchitecture,
    load_primer,
    select_hook_points,
)
from attncache.methods.priming.train import train_primer
from attncache.models.weights import hash_tensors
from attncache.runs.load import untrained_student
from attncache.runtime.distributed import DistributedContext
from attncache.train.trainer import Trainer
from tests.ranks import assert_same_run, launch_command, signal_at_step
from tests.support import CPU, join_processes, make_image

RELEASED = Path(__file__).parents[2] / "released"
CLASSES = parse_classes("background, <b>cat; kitten, dog, bird")
MPVIT = {"depths": [1, 1, 1, 1], "widths": [8, 8, 16, 16], "paths": [1, 2, 1, 1]}
SINGLE = EvalProtocol(name="single", sliding=False)
FP32 = {"train.precision": "fp32"}
PIXELS = torch.randn(3, 3, 64, 64, generator=torch.Generator().manual_seed(0))
IMAGE = make_image(3)
FEATURES = torch.randn(4, 4, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=["vit", "mpvit"])
def student(request):
    mpvit = {"mpvit": {"model": "mpvit_tiny", "options": MPVIT}} if request.param == "mpvit" else {}
    return untrained_student(load_recipe("tiny", mpvit))


@pytest.fixture(scope="module")
def vit():
    return untrained_student(load_recipe("tiny"))


def build_primed(student, scale=0.5, mode="present", query_classes=(0, 1, 1, 2, 3)):
    """Build a `PrimedPredictor` whose gains are normal with standard deviation `scale`."""
    sites = select_hook_points(student.get_hook_points(), "all")
    config = PrimerArchitecture(sites=sites, cue="classes", length=4, mode=mode, classes=CLASSES)
    features = student.encode_single_pass(IMAGE)[0].flatten(0, 1)
    queries = normalize(features[[0, 2, 5, 7, 9]] - features.mean(0), dim=-1)
    primer, generator = Primer(config, queries, torch.tensor(query_classes)), torch.Generator()
    for matrix in primer.gains.values():
        matrix.data.normal_(generator=generator).mul_(scale)
    return PrimedPredictor(
        Predictor(student, CLASSES, Classifier(queries, primer.owners), SINGLE), primer
    )


def read_pixels(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize(("shape", "axis"), [((1, 1, 2), -1), ((1, 2, 1, 1), 1)])
def test_gains_match_hand_computed_example(shape, axis):
    config = PrimerArchitecture(sites={"a": 2}, cue="classes", length=2, mode="present", classes=[])
    primer, site = Primer(config, torch.eye(2), torch.arange(2)), nn.Identity()
    primer.gains["a"].data = torch.tensor([[0.5, 0], [-1, 0.25]])
    with primer.apply_gains({"a": (site, 2, axis)}, torch.ones(2)):
        assert site(torch.tensor([1.0, 2]).view(shape)).flatten().tolist() == [1.5, 0.5]


@pytest.mark.parametrize("half", [False, True])
def test_zero_gains_zero_cue_or_removed_hooks_are_identity(student, half):
    def compute_dense(primer, cue):
        with primer.apply_gains(student.get_hook_points(), cue):
            return student(PIXELS).dense

    zero, other = (build_primed(student, scale).primer for scale in (0, 0.5))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=half):
        free = student(PIXELS).dense
        assert torch.equal(compute_dense(zero, torch.ones(4)), free)
        assert torch.equal(compute_dense(other, torch.zeros(4)), free)
        assert not torch.equal(compute_dense(other, torch.ones(4)), free)
        assert torch.equal(student(PIXELS).dense, free)


def test_batched_cues_match_separate_calls(student):
    primer, cues = build_primed(student).primer, torch.eye(4)[1:]
    with primer.apply_gains(student.get_hook_points(), cues):
        batched = student(PIXELS).dense
    for image, cue, expected in zip(PIXELS, cues, batched, strict=True):
        with primer.apply_gains(student.get_hook_points(), cue):
            torch.testing.assert_close(
                student(image[None]).dense[0], expected, atol=1e-4, rtol=1e-4
            )


def test_hook_points_are_selected_by_group_or_name():
    sites = {f"blocks.{n}": (None, n, -1) for n in range(5)}
    for choice, expected in {
        "early": [0, 1, 2],
        "Late": [3, 4],
        "last": [4],
        "blocks.4, blocks.0,": [0, 4],
    }.items():
        assert list(select_hook_points(sites, choice).values()) == expected
    for choice in ("blocks.9", ""):
        with pytest.raises(AttncacheError, match=r"primer\.sites.* blocks\.0"):
            select_hook_points(sites, choice)


def test_step_lowers_reference_loss_with_student_frozen(student, train_dataset):
    recipe = load_task_recipe(PrimeRecipe, "prime-full", overrides=FP32)
    loader = CueLoader(
        SegmentationDataset("folder", train_dataset, "train"),
        recipe,
        student.view,
        student.patch,
        CPU,
    )
    batch = loader.load_batch(BatchRequest(loader.id_groups[0], 0))
    primer = build_primed(student, 0, query_classes=(0, 1, 1, 2, 2)).primer
    objective = PrimingObjective(primer, student, 40, None, {})
    before = hash_tensors(student.state_dict())
    maps = (
        40 * primer.queries @ normalize(student(student.normalise(batch["image"])).dense, dim=-1).mT
    )
    logits = torch.stack([maps[:, primer.owners == label].amax(1) for label in range(3)], 1)
    logits = interpolate(logits.unflatten(-1, (4, 4)), (16, 16), mode="bilinear")
    expected = cross_entropy(
        logits, batch["labels"].where(batch["labels"] < 3, -1), ignore_index=-1
    )
    first = Trainer(objective.train(), recipe.train, DistributedContext(CPU)).train_step(
        batch, 1e-3
    )
    assert first.item() == pytest.approx(expected.item(), rel=1e-5)
    assert objective(batch)["pixels"] < first
    assert hash_tensors(student.state_dict()) == before
    assert not any(module.training for module in student.modules() if hasattr(module, "momentum"))
    assert all(matrix.any() for matrix in list(primer.gains.values()))


@pytest.mark.parametrize("mode", ["present", "single"])
def test_cues_and_labels_match_crop(vit, train_dataset, mode):
    recipe = load_task_recipe(
        PrimeRecipe, "prime-full", None, {"primer.mode": mode, "view.noise": [0]}
    )
    loader = CueLoader(
        SegmentationDataset("folder", train_dataset, "train"), recipe, vit.view, vit.patch, CPU
    )
    labels = np.arange(4, dtype=np.uint16).repeat(50)[None].repeat(120, 0)
    image, cues = Image.fromarray(np.uint8(50 * labels + 50)).convert("RGB"), set()
    for seed in range(12):
        sample = loader.augment_sample(image, labels, np.random.default_rng(seed))
        cued = np.flatnonzero(sample["cue"]).tolist()
        expected = np.rint(sample["image"][2::4, 2::4, 0] / 50) - 1
        cues.add(tuple(cued))
        if mode == "single":
            assert len(cued) == 1 and cued != [0]
            expected[(expected > 0) & (expected != cued[0])] = 0
        else:
            assert set(sample["labels"].flat) - {-1} <= set(cued)
        assert (expected == sample["labels"]).mean() > 0.85
    assert len(cues) > 2


@pytest.mark.parametrize("prune", ["logits", "relabel"])
def test_pruning_restricts_labels_to_cued_classes(vit, prune):
    predictor = build_primed(vit).predictor
    encoded = predictor.encode_image(IMAGE)._replace(features=FEATURES)
    free = predictor.decode_features(encoded).labels
    assert find_present_classes(free) == [0, 1, 2, 3]
    for cued in ([], [0, 1, 2, 3], [1, 2, 3]):
        np.testing.assert_array_equal(decode_pruned(predictor, encoded, cued, prune).labels, free)
    pruned, allowed = decode_pruned(predictor, encoded, [2], prune).labels, np.isin(free, [0, 2])
    assert find_present_classes(pruned) == [0, 2]
    np.testing.assert_array_equal(pruned[allowed], free[allowed])  # correct pixels stay correct
    assert pruned[~allowed].any() == (prune == "logits")


@pytest.mark.parametrize("mode", ["present", "single"])
def test_pruning_preserves_thresholded_background(vit, mode, monkeypatch):
    primed = build_primed(vit, mode=mode)
    protocol = SINGLE.model_copy(update={"threshold": 0.7, "logit_scale": 5})
    primed.predictor = replace(primed.predictor, protocol=protocol)
    encoded = primed.predictor.encode_image(IMAGE)._replace(features=FEATURES)
    monkeypatch.setattr(primed, "encode_image", lambda image, cue: encoded)
    free = primed.predictor.decode_features(encoded).labels
    (pruned,) = primed.segment_image(IMAGE, [2], ["logits"])
    assert (free == 0).mean() > 0.5
    assert not pruned.labels[free == 0].any()


def test_single_mode_merges_per_class_predictions(vit):
    primed, scores = build_primed(vit, 0.3, "single"), []
    queries, query_classes = primed.predictor.classifier
    for label in (1, 3):
        encoded = primed.encode_image(IMAGE, torch.eye(4)[label])
        logits = normalize(encoded.features, dim=-1) @ queries.T
        row_weights = compute_axis_weights(encoded.row_axis, IMAGE.height)
        column_weights = compute_axis_weights(encoded.column_axis, IMAGE.width)
        best, query = (
            (40 * torch.einsum("yh,xw,hwq->yxq", row_weights, column_weights, logits))
            .softmax(-1)
            .max(-1)
        )
        scores.append(best * (query_classes[query] == label))
    expected = np.array([0, 1, 3])[np.argmax([np.full_like(scores[0], 1e-9), *scores], 0)]
    (actual,) = primed.segment_image(IMAGE, [0, 1, 3])
    assert (actual.labels == expected).mean() > 0.999
    assert len(find_present_classes(actual.labels)) > 1
    np.testing.assert_allclose(actual.probabilities[1:].sum(0), np.max(scores, 0), atol=1e-4)


def test_controls_use_expected_cues_with_same_noise(vit):
    primed, present = build_primed(vit), {"a": [0, 1], "b": [0, 2]}
    maps = ControlEvaluator(primed, present, [0, 40], "logits").predict_variants("a", IMAGE)
    cues = {"priming": [1, 1, 0, 0], "shuffled cue": [1, 0, 1, 0], "constant cue": [1, 0.5, 0.5, 0]}
    for name, cue in cues.items():
        expected = primed.predictor.decode_features(
            primed.encode_image(IMAGE, torch.tensor(cue))
        ).labels
        np.testing.assert_array_equal(maps[Variant(name)], expected)
    maps = ControlEvaluator(build_primed(vit, 0), present, [0, 40], "logits").predict_variants(
        "a", IMAGE
    )
    for name in cues:
        np.testing.assert_array_equal(maps[Variant(name, 40)], maps[Variant("free viewing", 40)])
    assert (maps[Variant("free viewing", 40)] != maps[Variant("free viewing")]).any()


def test_training_and_example_images_are_rejected_in_eval(
    trained_run, train_dataset, eval_dataset, tmp_path
):
    train_primer(
        trained_run, "folder", train_dataset, tmp_path / "run", examples=eval_dataset, steps=1
    )
    for data in (train_dataset, eval_dataset):
        with pytest.raises(AttncacheError, match=f"{data}.*--split"):
            evaluate_primer(tmp_path / "run", benchmark="folder", data=data, limit=3)
    for file in (tmp_path / "run").rglob("*.*"):
        assert str(tmp_path.parent).encode() not in file.read_bytes()


def test_primer_restores_student_overrides(trained_run, train_dataset, tmp_path):
    options = {"examples": train_dataset, "steps": 0, "overrides": ["student.attention=qq"]}
    for name, student in (("a", "tiny"), ("b", trained_run)):
        train_primer(student, "folder", train_dataset, tmp_path / name, **options)
        assert Segmenter(tmp_path / name, cue="dog").predictor.student.config.attention == "qq"


def test_primer_trains_on_native_grids(train_dataset, tmp_path):
    (tmp_path / "unpadded.toml").write_text('extends = "tiny"\n[view]\ngrid = 8\npadding = false\n')
    student = untrained_student(load_recipe(tmp_path / "unpadded.toml"))
    recipe = load_task_recipe(PrimeRecipe, "prime-full")
    loader = CueLoader(
        SegmentationDataset("folder", train_dataset, "train"),
        recipe,
        student.view,
        student.patch,
        CPU,
    )
    batches = loader.load_batch(BatchRequest(loader.id_groups[0], 0))
    assert len(batches) > 1
    for batch in batches:
        assert batch["image"][:, ::4, ::4, 0].shape == batch["labels"].shape
        assert (batch["labels"][:, -1] >= 0).all()
    options = {"examples": train_dataset, "steps": 2, "holdout": 2, "batch_size": 6}
    run = train_primer(
        tmp_path / "unpadded.toml", "folder", train_dataset, tmp_path / "run", **options
    )
    assert run.after["pixels"] < run.before["pixels"]


def test_trained_primer_beats_free_viewing_on_held_out_images(
    primer_run, train_dataset, eval_dataset
):
    options = {"benchmark": "folder", "data": eval_dataset, "protocol": "single"}
    result = evaluate_primer(primer_run, noise=[40], **options)
    mious = {(row["name"], row["noise"]): row["miou"] for row in result.variants}
    baseline = evaluate(untrained="tiny", examples=train_dataset, **options)
    assert len(mious) == 14
    assert result.miou == mious["priming", 0] > mious["free viewing", 0] == baseline.miou
    assert mious["priming", 0] > mious["shuffled cue", 0]
    assert "privileged" in result.notes[0]
    assert result.protocol_id != baseline.protocol_id


def test_segment_applies_cue(primer_run, eval_dataset, tmp_path):
    def segment_mask(name, run=primer_run, **options):
        result = segment(
            run, eval_dataset / "images/21.png", tmp_path / name, protocol="single", **options
        )
        return read_pixels(result.masks[0])

    free = segment_mask("free", cue="")
    assert (segment_mask("cued", cue=" Kitten,DOG", compare=True) != free).any()
    assert (tmp_path / "cued/comparisons/21.jpg").exists()
    assert set(segment_mask("pruned", cue="dog", prune="logits").flat) <= {0, 2}
    np.testing.assert_array_equal(
        np.uint8([2, 0])[
            segment_mask("two", "tiny", primer=primer_run, classes="dog, background", cue="dog")
        ],
        read_pixels(tmp_path / "pruned/masks/21.png"),
    )
    text = {"run": "tiny", "classes": "a, b, c"}
    assert set(segment_mask("alone", cue="b", prune="logits", **text).flat) == {1}
    for options, pattern in [
        ({"cue": "dgo"}, "'dgo'.*'dog'"),
        ({"classes": "dog, zebra"}, "cue 'zebra'"),
        ({}, '--cue "cat, grass"'),
        ({"cue": "a", **text}, "--cue.*--primer.*--prune"),
        ({"cue": "a", "prune": "relabel", **text}, "--prune relabel.*background"),
        ({"cue": "dog", "prune": "hard"}, "--prune.*'hard'"),
        ({"compare": True, **text}, "--compare"),
    ]:
        with pytest.raises(AttncacheError, match=pattern):
            segment_mask("refused", **options)
    assert not (tmp_path / "refused").exists()


def test_primer_rejects_other_student(primer_run, segfix_run, trained_run, eval_dataset, tmp_path):
    options = {"benchmark": "folder", "data": eval_dataset}
    with pytest.raises(AttncacheError, match=r"\n  weights_sha256"):
        segment(trained_run, eval_dataset / "images", tmp_path, primer=primer_run, cue="dog")
    with pytest.raises(AttncacheError, match=r"\n  attention"):
        evaluate(untrained="tiny", overrides=["student.attention=qq"], primer=primer_run, **options)
    for other in (segfix_run, trained_run):
        with pytest.raises(AttncacheError, match=f"{other}.*prime train"):
            evaluate_primer(other, **options)
    with pytest.raises(AttncacheError, match=r"primer.*--predictions"):
        evaluate(predictions=eval_dataset / "coarse", primer=primer_run, **options)


def test_text_cues_accept_new_class_names(vit, train_dataset, eval_dataset, tmp_path, caplog):
    overrides = {"primer.cue": "text", "protocol.templates": "plain", "train.precision": "bf16"}
    train_primer(
        "tiny",
        "folder",
        train_dataset,
        tmp_path / "run",
        overrides=overrides,
        steps=2,
        sites="late",
    )
    primer, classes = load_primer(tmp_path / "run"), parse_classes("zebra, grass, sky")
    assert {site: tuple(w.shape) for site, w in primer.gains.items()} == {"blocks_1": (32, 16)}
    protocol = SINGLE.model_copy(update={"templates": "plain"})
    text = build_text_classifier(vit, classes, protocol)
    primed = PrimedPredictor(Predictor(vit, classes, text, protocol), primer)
    torch.testing.assert_close(primed.build_cues([0, 2])[0], text.queries[[0, 2]].mean(0))
    assert not primed.build_cues([]).any()
    options = {"classes": "zebra, grass", "cue": "zebra", "overrides": ["protocol.templates=plain"]}
    segment(
        tmp_path / "run",
        eval_dataset / "images/20.png",
        tmp_path / "out",
        protocol="single",
        **options,
    )
    assert "experimental" in caplog.text


def test_resumed_and_two_rank_runs_match_uninterrupted_run(train_dataset, tmp_path):
    overrides = ["train.precision=fp32", "train.optimiser=sgd", "primer.mode=single"]
    options = {
        "examples": train_dataset,
        "overrides": overrides,
        "steps": 4,
        "batch_size": 3,
        "holdout": 2,
    }
    train_primer("tiny", "folder", train_dataset, tmp_path / "uninterrupted", **options)
    with signal_at_step(2), pytest.raises(Interrupted):
        train_primer("tiny", "folder", train_dataset, tmp_path / "resumed", **options)
    shutil.copytree(tmp_path / "resumed", tmp_path / "ranks")
    train_primer("tiny", "folder", train_dataset, tmp_path / "resumed", **options)
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    command = ["prime", "train", "tiny", "--benchmark", "folder", "--data", train_dataset]
    command += ["--steps", 4, "--batch-size", 3, "--holdout", 2]
    command += ["--examples", train_dataset, "--out", tmp_path / "ranks"]
    command += [word for override in overrides for word in ("--set", override)]
    assert join_processes(*launch_command(command, ranks=2)) == [0, 0]
    assert_same_run(tmp_path / "ranks", tmp_path / "uninterrupted", exact=False)


def test_report_includes_priming_and_segfix(
    cli, cache, segfix_run, train_dataset, eval_dataset, tmp_path, page
):
    runs, data = tmp_path / "runs", ["--benchmark", "folder", "--data", eval_dataset]
    options = {"sources": ["none"], "steps": 1, "protocol": "single", "examples": train_dataset}
    result = ablate(
        cache.path, runs, benchmarks=[("folder", eval_dataset)], segfix=segfix_run, **options
    )
    assert len(result.results) == 6
    train = ["prime", "train", result.runs[0], "--benchmark", "folder", "--data", train_dataset]
    assert cli(*train, "--examples", train_dataset, "--steps", 1, "--out", runs / "primer")[0] == 0
    score = ["prime", "eval", runs / "primer", *data, "--protocol", "single", "--noise", 40]
    primed = json.loads(cli(*score, "--json")[1])
    text = cli(*score, "--segfix", segfix_run, "--out", tmp_path / "both.json")[1]
    assert all(part in text for part in ("noise 40", "priming and SegFix", "privileged"))

    write_report(runs)
    rows = csv.DictReader((runs / "report.csv").read_text().splitlines())
    rows = {(r["arm"], "noise" in r["scored"]): r for r in rows if r["metric"] == "miou"}
    baseline, refined, cued = (
        rows[experiment, False] for experiment in ("none", "none: SegFix", "none: priming")
    )
    assert float(cued["mean"]) == pytest.approx(primed["miou"])
    assert float(refined["gain_vs_plain"]) == pytest.approx(
        float(refined["mean"]) - float(baseline["mean"])
    )
    assert cued["gain_vs_constant_cue"] and ("untrained: true offsets", False) in rows
    page.goto((runs / "report.html").as_uri())
    sections = page.locator("section.addon").all_inner_texts()
    assert ["privileged" in text for text in sections] == [False, True]
    assert "mask F-score" in sections[0]
    assert "With noise 40" in sections[1]


def test_mpvit_supports_primer_with_segfix(segfix_run, train_dataset, eval_dataset, tmp_path):
    run = next(RELEASED.glob("mpvit*"))
    train_primer(
        run,
        "folder",
        train_dataset,
        tmp_path / "run",
        examples=train_dataset,
        steps=2,
        sites="early",
    )
    assert list(load_primer(tmp_path / "run").architecture.sites) == ["stages.0", "stages.1"]
    options = {"benchmark": "folder", "data": eval_dataset, "protocol": "single"}
    both = evaluate(run, primer=tmp_path / "run", segfix=segfix_run, **options)
    mious = {row["name"]: row["miou"] for row in both.variants}
    assert mious["free viewing"] == evaluate(run, examples=train_dataset, **options).miou
    assert both.miou == mious["priming and SegFix"]
    assert both.segfix["mask_f"] > 70


def test_parse_cue_accepts_common_formats(tmp_path):
    (tmp_path / "header.txt").write_text("Class\ndog\n")
    with pytest.raises(AttncacheError, match=r"header\.txt.*'Class'"):
        parse_cue(tmp_path / "header.txt", CLASSES)
    (tmp_path / "cue.txt").write_bytes(b'\xef\xbb\xbf# Class\r\n"Dog"\r\n\r\nkitten \r\n')
    for cue in (tmp_path / "cue.txt", "dog; KITTEN", " kitten , dog,dog,", ["dog", "<b>cat"]):
        assert parse_cue(cue, CLASSES) == [1, 2]


def test_released_primer_loads(vit, tmp_path):
    path, options = RELEASED / "primer-v1.safetensors", {"cue": "kitten", "protocol": "single"}
    IMAGE.save(tmp_path / "a.png")
    assert segment(path, tmp_path / "a.png", tmp_path / "out", **options).classes[2] == "dog"
    with load_primer(path).apply_gains(vit.get_hook_points(), torch.tensor([1, 0, 1, 0])):
        actual = vit(torch.linspace(-1, 1, 768).view(1, 3, 16, 16)).dense.flatten()[:4]
    assert actual.tolist() == pytest.approx([-0.8806, -1.0127, -0.4271, -0.1231], abs=1e-3)
