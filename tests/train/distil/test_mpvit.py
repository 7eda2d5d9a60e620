import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import attncache.timm_models  # noqa: F401
from attncache import (
    AttncacheError,
    ablate,
    evaluate,
    export_run,
    extract_cache,
    load_recipe,
    load_student,
    segment,
    train_live,
    train_student,
    write_report,
)
from attncache.models.mpvit.student import MpvitStudent
from attncache.models.student import VitStudent
from attncache.runs.load import untrained_student
from attncache.train.checkpoints import CheckpointManager
from benchmarks.mpvit import compute_held_out_cosines, measure_throughput
from tests import ranks
from tests.support import build_teacher, compute_teacher_output, make_decoded_image, make_image

OPTIONS = {"depths": [1, 1, 1, 1], "widths": [8, 8, 16, 16], "paths": [1, 2, 1, 1]}
SETTINGS = {
    "mpvit.options": OPTIONS,
    "train.warmup_steps": 1,
    "train.lr": 0.01,
    "train.batch_size": 3,
    "train.precision": "fp32",
}
PIXELS = torch.randn(2, 3, 48, 80, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def clip_cache(cache, images, tmp_path_factory):
    """The ViT's cache, with the dense CLIP added."""
    path = shutil.copytree(cache.path, tmp_path_factory.mktemp("taught") / "cache")
    exact = {"teachers.clip.precision": "fp32"}
    return extract_cache(
        images, path, recipe="mpvit", overrides=exact, teachers=["clip"], device="cpu"
    )


def train_mpvit(cache, out, changes=None, *, source="sam", steps=3, **options):
    overrides = SETTINGS | (changes or {})
    options |= {"recipe": "mpvit", "overrides": overrides, "steps": steps, "device": "cpu"}
    return train_student(cache.path, out, source=source, **options)


def load_mpvit_recipe(cache):
    return load_recipe("mpvit", SETTINGS, base=cache.recipe)


@pytest.fixture(scope="module")
def run(clip_cache, tmp_path_factory):
    out = tmp_path_factory.mktemp("mpvit")
    train_mpvit(clip_cache, out, steps=24, holdout=1)
    return out


def test_mpvit_16_adds_one_teacher_to_b16_16():
    recipe, base = load_recipe("mpvit-16"), load_recipe("b16-16")
    assert (recipe.view, recipe.student, recipe.draws) == (base.view, base.student, base.draws)
    assert recipe.teachers == base.teachers | {"clip": recipe.teachers["clip"]}


def test_clip_field_matches_untrained_vit(clip_cache, images):
    vit = untrained_student(load_recipe("tiny"))
    expected = vit.dense(images / "00.png")
    actual = torch.tensor(clip_cache.read("clip", "00.png")).unflatten(0, (4, 4)).float()
    actual = actual[: len(expected), : expected.shape[1]]
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
    mixed = build_teacher(
        "clip", {"teachers.clip.precision": "bf16"}, load_mpvit_recipe(clip_cache)
    )
    cosines = torch.cosine_similarity(
        compute_teacher_output(mixed, make_decoded_image()),
        torch.tensor(clip_cache.read("clip", "00.png")),
    )
    assert cosines.min() > 0.99


def test_loaded_model_reproduces_held_out_losses(clip_cache, run):
    summary = json.loads((run / "summary.json").read_text())
    first, *_, last = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert all(last[term] < first[term] - 0.2 for term in ("dino", "clip"))
    student, (held_out,) = load_student(run), summary["held_out"]
    padded = torch.zeros(1, 64, 64, 3, dtype=torch.uint8)
    resized = torch.tensor(clip_cache.read("image", held_out))
    padded[0, : len(resized), : resized.shape[1]] = resized
    features = student(student.normalise(padded))
    for name, actual in (("clip", features.dense), ("dino", features.context[0])):
        target = torch.tensor(clip_cache.read(name, held_out)).float()
        loss = 1 - torch.cosine_similarity(actual[0], target).mean()
        assert loss.item() == pytest.approx(summary["after"][name], abs=1e-4)


def test_benchmarks_run(clip_cache, run):
    rates = measure_throughput(load_mpvit_recipe(clip_cache), ["mpvit_tiny"], batch=1, rounds=1)
    assert [row["float32"] > 0 for row in rates.values()] == [True] * 3
    cosines = compute_held_out_cosines(clip_cache.path, run)
    assert [0 < row["clip"].abs().item() <= 1 for row in cosines.values()] == [True] * 4


def test_added_clip_field_does_not_change_vit_training(cache, clip_cache, tmp_path):
    for name, source_cache in (("plain", cache), ("taught", clip_cache)):
        train_student(source_cache.path, tmp_path / name, source="sam", steps=1, device="cpu")
    baseline, other = (load_file(tmp_path / n / "model.safetensors") for n in ("plain", "taught"))
    torch.testing.assert_close(other, baseline, atol=0, rtol=0)


def test_initial_weights_follow_seed(clip_cache, tmp_path):
    expected = untrained_student(load_mpvit_recipe(clip_cache)).weights_sha256
    for seed in (0, 1):
        train_mpvit(clip_cache, tmp_path / str(seed), {"train.seed": seed}, steps=0)
        assert (load_student(tmp_path / str(seed)).weights_sha256 == expected) == (seed == 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_matches_uninterrupted(clip_cache, tmp_path, monkeypatch, precision):
    changes = {"train.checkpoint_minutes": 0, "train.precision": precision}
    changes["mpvit.options"] = OPTIONS | {"drop_path_rate": 0.3}
    train_mpvit(clip_cache, tmp_path / "whole", changes)
    save = CheckpointManager.save_checkpoint

    def save_and_fail(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointManager, "save_checkpoint", save_and_fail)
        train_mpvit(clip_cache, tmp_path / "broken", changes)
    (checkpoint,) = (tmp_path / "broken/checkpoints").iterdir()
    assert load_student(checkpoint).record["step"] == 1
    train_mpvit(clip_cache, tmp_path / "broken", changes | {"train.recompute_activations": True})
    whole, broken = (load_student(tmp_path / name) for name in ("whole", "broken"))
    assert whole.weights_sha256 == broken.weights_sha256


def test_two_ranks_train(clip_cache, tmp_path):
    sizes = [f"--set=mpvit.options.{key}={value}" for key, value in OPTIONS.items()]
    arguments = ["--recipe", "mpvit", "--steps", 2, "--batch-size", 4, *sizes]
    assert ranks.run_train_ranks(clip_cache, tmp_path, *arguments, ranks=2) == [0, 0]
    assert load_student(tmp_path)(PIXELS).dense.isfinite().all()


def test_live_matches_cached(clip_cache, images, tmp_path):
    cached = train_mpvit(clip_cache, tmp_path / "cached", steps=0, holdout=3)
    options = {"recipe": load_mpvit_recipe(clip_cache), "steps": 0, "holdout": 3, "device": "cpu"}
    live = train_live(images, tmp_path / "live", source="sam", **options)
    assert live.before == pytest.approx(cached.before, rel=5e-3)


def test_ablation_compares_sources_and_seeds(clip_cache, benchmark_directory, tmp_path):
    options = {"recipe": "mpvit", "overrides": SETTINGS, "steps": 2, "device": "cpu"}
    options["overrides"] = SETTINGS | {"protocol.templates": "plain"}
    scoring = {"benchmarks": [("folder", benchmark_directory)], "protocol": "single", "limit": 2}
    done = ablate(
        clip_cache.path, tmp_path / "s", sources=["none", "sam"], repeats=2, **scoring, **options
    )
    assert len({load_student(run).weights_sha256 for run in done.runs}) == 4
    assert len(done.results) == 5
    assert len({Path(result).name for result in done.results}) == 1
    write_report(tmp_path / "s")


def test_evaluation_uses_teacher_text_tower(run, benchmark_directory, images, tmp_path):
    sizes = {"protocol.short_side": 50, "protocol.window": 40, "protocol.stride": 24}
    overrides = sizes | {"protocol.templates": "plain"}
    result = evaluate(
        run, benchmark="folder", data=benchmark_directory, overrides=overrides, out=tmp_path / "r"
    )
    assert result.conditions["student"]["mpvit"]["options"] == OPTIONS
    assert result.random_weights
    for name, seed in (("cat", 10), ("dog", 11)):
        (tmp_path / "examples" / name).mkdir(parents=True)
        make_image(seed).save(tmp_path / "examples" / name / "0.png")
    done = segment(run, images, tmp_path / "out", examples=tmp_path / "examples", overrides=sizes)
    assert len(done.masks) == 7
    clip = load_student(run).load_initial_student()
    assert clip.weights_sha256 == VitStudent(load_recipe("tiny").student).weights_sha256


def test_text_tower_requires_original_clip_weights(run, tmp_path):
    state = VitStudent(load_recipe("tiny").student).trunk.state_dict()
    save_file(state, tmp_path / "moved.safetensors")
    save_file({name: 2 * value for name, value in state.items()}, tmp_path / "other.safetensors")
    moved = load_student(run, original=tmp_path / "moved.safetensors")
    assert moved.get_text_config().weights == str(tmp_path / "moved.safetensors")
    with pytest.raises(AttncacheError, match=r"other\.safetensors"):
        load_student(run, original=tmp_path / "other.safetensors").get_text_config()


def test_hook_points_affect_dense_features(run):
    student = load_student(run)
    baseline = student(PIXELS).dense
    assert baseline.shape == (2, 15, 16)
    assert list(student.get_hook_points()) == [f"stages.{n}" for n in range(4)]
    for module, channels, axis in student.get_hook_points().values():
        gain = torch.ones(1, 1, 1, channels).movedim(-1, axis).requires_grad_()
        with module.register_forward_hook(lambda _, __, x, gain=gain: x * gain):
            student(PIXELS).dense.square().sum().backward()
        assert gain.grad.any()


def test_grid_follows_clip_patch_size():
    changes = {"student.options.patch_size": 14, "student.options.img_size": 28}
    recipe = load_recipe("tiny", {"mpvit.model": "mpvit_tiny", **SETTINGS, **changes})
    assert MpvitStudent.from_recipe(recipe)(torch.zeros(1, 3, 42, 70)).dense.shape == (1, 15, 16)


def test_run_loads_as_timm_backbone_and_initial_weights(clip_cache, run, tmp_path):
    file = shutil.copy(run / "model.safetensors", tmp_path / "start.safetensors")
    options = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(file)}, **OPTIONS}
    features = timm.create_model("mpvit_tiny", features_only=True, **options).eval()
    expected = load_student(run).backbone.forward_pyramid(PIXELS)
    torch.testing.assert_close(features(PIXELS), expected, atol=1e-4, rtol=1e-4)

    changes = {"mpvit.weights": file, "train.blocks": 1}
    train_mpvit(clip_cache, tmp_path / "next", changes)
    start, end = load_file(file), load_file(tmp_path / "next/model.safetensors")
    moved = {".".join(n.split(".")[:3]) for n in start if not torch.equal(start[n], end[n])}
    assert {name for name in moved if name.startswith("backbone")} == {
        "backbone.patch_embed_stages.3",
        "backbone.mhca_stages.3",
    }
    save_file(end, tmp_path / "other.safetensors")
    with pytest.raises(AttncacheError, match=r"mpvit\.weights_sha256"):
        train_mpvit(
            clip_cache,
            tmp_path / "next",
            changes | {"mpvit.weights": tmp_path / "other.safetensors"},
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mpvit.model": "mpvit_huge"}, "mpvit_xsmall"),
        ({"mpvit.options.paths": 2}, "paths.*4"),
        ({"mpvit.options.widths": [8, 8, 8, 12]}, "widths"),
        ({"mpvit.options.local": "no"}, "local"),
        ({"mpvit.options.path": [1] * 4}, "'path'"),
        ({"mpvit.weights": "absent.pth"}, "absent.pth"),
        ({"train.blocks": 5}, "train.blocks.*5.*4"),
        ({"teachers.clip.attention": "qq"}, "teachers.clip.attention"),
    ],
)
def test_invalid_settings_are_refused_before_writing(clip_cache, tmp_path, changes, message):
    with pytest.raises(AttncacheError, match=message):
        train_mpvit(clip_cache, tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_released_v1_model_loads():
    student = load_student(Path(__file__).parents[2] / "released/mpvit-v1.safetensors")
    assert student.weights_sha256.startswith("b6e067efbcb9e039")
    corner = student.dense(make_image(0))[-1, -1, :3]
    assert corner.tolist() == pytest.approx([-0.1531, -0.0424, -0.3016], abs=2e-4)


def test_inapplicable_options_are_refused(cache, run, tmp_path):
    with pytest.raises(AttncacheError, match="--teacher clip"):
        train_mpvit(cache, tmp_path / "run")
    with pytest.raises(AttncacheError, match="MPViT"):
        export_run(run, "open-clip", tmp_path / "export")
    for options in ({"blend": 0.7}, {"attention": "qq"}):
        with pytest.raises(AttncacheError, match="MPViT"):
            load_student(run, **options)
