"""Every fast path against its reference implementation."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention

from attncache import (
    AttncacheError,
    Interrupted,
    extract_cache,
    load_recipe,
    load_student,
    train_student,
)
from attncache.core.settings import VitConfig
from attncache.extract.teachers.registry import load_teachers
from attncache.models.vit import Vit
from attncache.runtime import compiling, kernels
from attncache.runtime.device import autocast, has_bf16, resolve_dtype
from tests.ranks import signal_at_step

CPU = torch.device("cpu")


def compute_relative_error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().float() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("tile", [50, 400, 10**6], ids=["rows", "heads", "whole"])
def test_tiled_attention_and_its_gradients_equal_the_fused_kernel(monkeypatch, tile):
    monkeypatch.setattr(kernels, "MAX_SCORES_PER_TILE", tile)
    monkeypatch.setattr(kernels, "_HAS_AMX", False)
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, 3, *shape, requires_grad=True) for shape in ((11, 8), (13, 8), (13, 4))
    ]
    expected = scaled_dot_product_attention(*inputs, scale=0.3)
    with autocast(CPU, torch.bfloat16):
        actual = kernels.apply_attention(*inputs, 0.3)
    assert "Attention" not in actual.grad_fn.name()
    assert compute_relative_error(actual, expected) < 0.01
    assert compute_relative_error(kernels.apply_attention(*inputs, 0.3), expected) < 1e-6
    output_gradient = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad((x * output_gradient).sum(), inputs) for x in (actual, expected)
    )
    assert max(map(compute_relative_error, *gradients)) < 0.02


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.eye(5) > 0}])
def test_masked_attention_is_not_tiled(options, monkeypatch):
    monkeypatch.setattr(kernels, "_HAS_AMX", False)
    monkeypatch.setattr(kernels, "apply_attention", lambda *_: "tiled")
    q = torch.randn(1, 2, 5, 8)
    with autocast(CPU, torch.bfloat16):
        expected = scaled_dot_product_attention(q, q, q, **options)
        with kernels.use_tiled_attention(CPU):
            assert torch.equal(scaled_dot_product_attention(q, q, q, **options), expected)
            assert scaled_dot_product_attention(q, q, q) == "tiled"


def test_gram_matrix_passes_gradcheck():
    x = torch.randn(2, 5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(kernels.compute_gram_matrix, [x])


@pytest.mark.parametrize(
    "model",
    [
        "eva02_base_patch16_clip_224",
        "vit_base_patch16_clip_224",
        "vit_base_patch14_reg4_dinov2",
        "vit_huge_patch14_gap_224",
    ],
)
def test_image_embedding_matches_timm(model):
    options = {"img_size": 112, "embed_dim": 32, "depth": 2, "num_heads": 2}
    vit = Vit(VitConfig(model=model, weights="random", options=options), "student", 8)
    pixels = torch.randn(2, 3, 112, 112)
    torch.testing.assert_close(vit.encode_image(pixels), vit.trunk(pixels))


@pytest.mark.parametrize("native", [False, True])
def test_bf16_is_default_only_on_native_cpus_and_validated_teachers(monkeypatch, native):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr("attncache.runtime.device.has_cpu_feature", {"avx512_bf16": native}.get)
    assert has_bf16() == native == (resolve_dtype("auto", CPU) == torch.bfloat16)
    recipe = load_recipe("tiny")
    teachers = load_teachers(recipe, recipe.teachers, CPU)
    bf16_teachers = {name for name, teacher in teachers.items() if teacher.dtype == torch.bfloat16}
    assert bf16_teachers == ({"sam", "crops"} if native else set())


def test_extraction_in_bf16_is_close_to_fp32(images, cache, tmp_path):
    overrides = {f"teachers.{name}.precision": "bf16" for name in load_recipe("tiny").teachers}
    actual = extract_cache(images, tmp_path, recipe="tiny", overrides=overrides, limit=2)
    for field in cache.fields:
        pair = (c.read(field, actual.ids[1]).copy() for c in (actual, cache))
        assert compute_relative_error(*pair) < 0.05, field


@pytest.mark.parametrize("recompute", [False, True])
def test_training_in_bf16_is_close_to_fp32(cache, tmp_path, recompute):
    options = {"source": "sam", "steps": 10, "holdout": 2}
    expected = train_student(cache.path, tmp_path / "fp32", **options)
    overrides = {"train.precision": "bf16", "train.recompute_activations": recompute}
    actual = train_student(cache.path, tmp_path / "bf16", overrides=overrides, **options)
    assert actual.after != expected.after
    assert actual.after == pytest.approx(expected.after, rel=0.02)


@pytest.mark.parametrize(("precision", "source"), [("fp32", "sam"), ("bf16", "blur")])
def test_step_compiles_once_and_matches_eager(
    cache, tmp_path, aot_eager_compile, precision, source
):
    """Covers epochs, validation, a varying learning rate and regions, and uneven micro-batches."""
    options = {"source": source, "steps": 6, "holdout": 2, "batch_size": 3, "micro_batch": 2}
    runs = [
        train_student(
            cache.path,
            tmp_path / str(setting),
            overrides={"train.precision": precision, "train.compile": setting},
            **options,
        )
        for setting in (True, False)
    ]
    assert runs[0].after == pytest.approx(runs[1].after, rel=1e-5 if precision == "fp32" else 1e-2)
    # The first block, whose input needs no gradient; all the other blocks; the head and losses.
    assert counters["stats"]["unique_graphs"] == 3
    assert not counters["graph_break"]


def test_unpadded_training_compiles_once_for_each_shape(images, tmp_path, aot_eager_compile):
    cache = extract_cache(images, tmp_path / "cache", recipe="quick-tiny")
    options = {"source": "none", "holdout": 1, "micro_batch": 1}
    runs = [
        train_student(cache.path, tmp_path / str(on), overrides={"train.compile": on}, **options)
        for on in (True, False)
    ]
    assert runs[0].after == pytest.approx(runs[1].after, rel=1e-5)
    grids = {cache.read("image", i).shape[:2] for i in cache.ids if i not in runs[0].held_out}
    token_counts = {height * width for height, width in grids}
    # A block's graph depends on the token count, and that of the head and losses on the grid.
    assert counters["stats"]["unique_graphs"] <= len(token_counts) + len(grids)
    assert len(grids) > 1 and not counters["graph_break"]


def test_teachers_compile_once_and_match_eager(images, cache, tmp_path, aot_eager_compile):
    names = ["dino", "crops", "sam", "ijepa"]
    options = {"overrides": ["extract.compile=true"], "batch_size": 2, "teachers": names}
    actual = extract_cache(images, tmp_path, recipe="tiny", **options)
    assert counters["stats"]["unique_graphs"] == 3  # tiny's I-JEPA reads its first block
    for field in names:
        for image_id in cache.ids:
            pair = (c.read(field, image_id) for c in (actual, cache))
            np.testing.assert_allclose(*pair, rtol=2e-3, atol=1e-5)


def test_only_long_runs_compile(cache, tmp_path, aot_eager_compile, monkeypatch):
    train_student(cache.path, tmp_path / "short", source="none", steps=2)
    assert not counters["stats"]["unique_graphs"]
    monkeypatch.setitem(compiling.BREAK_EVEN_FLOPS, "cpu", 1)
    train_student(cache.path, tmp_path / "long", source="none", steps=2)
    assert counters["stats"]["unique_graphs"]


def test_missing_compiler_falls_back_under_auto_and_raises_under_true(monkeypatch, caplog):
    def fail_compilation(function):
        raise RuntimeError("No working C++ compiler actual")

    monkeypatch.setattr(torch, "compile", fail_compilation)
    monkeypatch.setattr(compiling, "_probe_compiler", compiling._probe_compiler.__wrapped__)
    assert not compiling.should_compile("auto", 1e30, CPU)
    assert "No working C++ compiler" in caplog.text
    with pytest.raises(AttncacheError, match="compile=false"):
        compiling.should_compile(True, 1, CPU)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_inductor_run_matches_eager_and_resumes_exactly(cache, tmp_path, precision):
    def run_training(name, compile):
        overrides = {"train.precision": precision, "train.compile": compile}
        options = {"source": "sam", "steps": 6, "holdout": 2, "overrides": overrides}
        return train_student(cache.path, tmp_path / name, **options).after

    tolerance = 1e-4 if precision == "fp32" else 2e-2
    assert run_training("compiled", True) == pytest.approx(
        run_training("eager", False), rel=tolerance
    )
    with signal_at_step(3), pytest.raises(Interrupted):
        run_training("resumed", True)
    run_training("resumed", True)
    assert len({load_student(tmp_path / n).weights_sha256 for n in ("compiled", "resumed")}) == 1
