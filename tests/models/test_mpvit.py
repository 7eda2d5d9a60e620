import argparse
import copy
import gzip
import json
import zlib

import numpy as np
import pytest
import timm
import timm.optim
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import attncache.timm_models  # noqa: F401
from attncache import AttncacheError
from attncache.models.mpvit.backbone import MODEL_CONFIGS, Mpvit, fold, load_official_weights
from attncache.models.mpvit.depthwise import apply_depthwise_conv
from attncache.models.weights import build_uninitialised_model

SMALL = {"depths": [1, 2, 1, 1], "widths": [8, 16, 24, 32]}
PIXELS = torch.randn(2, 3, 65, 40, generator=torch.Generator().manual_seed(0))


def make_noise(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.tensor(values, dtype=torch.float32)


def make_oracle_weights(model):
    def make_value(name, tensor):
        if name.endswith("num_batches_tracked"):
            return torch.tensor(0)
        z = make_noise(name, tensor.shape)
        if name.endswith("running_var"):
            return 1 + 0.1 * z.abs()
        if not name.endswith("weight"):
            return 0.1 * z
        if z.ndim == 1:
            return 1 + 0.1 * z
        return z * (1.25 if z.ndim == 4 and "mhca_blks" not in name else 0.25) / z[0].numel() ** 0.5

    return {name: make_value(name, tensor) for name, tensor in model.state_dict().items()}


def build_small_model(**options):
    model = timm.create_model("mpvit_tiny", **SMALL | options).eval()
    model.load_state_dict(make_oracle_weights(model))
    return model


def add_aliases(model):
    """Return the state dict of `model` with the duplicate keys of the official files."""
    state = dict(model.state_dict())
    for name, value in model.state_dict().items():
        for shared, prefixes in (("cpe", [""]), ("crpe", ["", "factoratt_crpe."])):
            path, separator, rest = name.partition(f".{shared}.")
            for layer in range(len(model.get_submodule(path).MHCA_layers) if separator else 0):
                state |= {f"{path}.MHCA_layers.{layer}.{p}{shared}.{rest}": value for p in prefixes}
    return state


@pytest.mark.parametrize("size", ["tiny", "xsmall", "small", "base"])
def test_each_size_matches_the_oracles(fixtures_directory, size):
    directory = fixtures_directory / "spec/oracles"
    counts = json.loads((directory / "mpvit_counts.json").read_text())[size]
    keys = json.loads(gzip.decompress((directory / "mpvit_keys.json.gz").read_bytes()))[size]
    model = build_uninitialised_model(lambda: Mpvit(**MODEL_CONFIGS[f"mpvit_{size}"]), "mpvit")
    assert sum(parameter.numel() for parameter in model.parameters()) == counts["params"]
    assert len(model.state_dict()) == counts["unique_tensors"]
    assert {name: list(value.shape) for name, value in add_aliases(model).items()} == keys

    model.load_state_dict(make_oracle_weights(model))
    pixels, expected = make_noise("input", (1, 3, 65, 97)), np.load(directory / "mpvit_forward.npz")
    for _ in ("unfolded", "folded"):
        last, maps = model.forward_intermediates(pixels)
        assert [list(x.shape[1:]) for x in maps] == counts["shapes_65x97"]
        actual = {f"{size}_stage{n}": x for n, x in enumerate(maps)}
        actual[f"{size}_logits"] = model.forward_head(last)
        for name in (name for name in expected if name.startswith(size)):
            np.testing.assert_allclose(actual[name][0], expected[name], atol=1e-4, rtol=0)
        fold(model)


def test_flop_count_matches_paper():
    model, size = timm.create_model("mpvit_tiny").eval(), MODEL_CONFIGS["mpvit_tiny"]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 224, 224))
    values = sum(  # each has a kernel padded to 7×7, from 30 taps on average
        len(stage.mhca_blks) * depth * width * (56 >> n) ** 2
        for n, (stage, depth, width) in enumerate(
            zip(model.mhca_stages, size["depths"], size["widths"], strict=True)
        )
    )
    assert counter.get_total_flops() / 2 - (49 - 30) * values == 1_635_527_496


@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (1, 5, 2, 1)])
def test_depthwise_gradients_match_torch(shape):
    torch.manual_seed(0)
    conv = nn.Conv2d(shape[1], shape[1], 7, padding=3, groups=shape[1])
    x, gradient = torch.randn(shape, requires_grad=True), torch.randn(shape)
    inputs = (x, conv.weight, conv.bias)
    actual, expected = (
        torch.autograd.grad(y, inputs, gradient) for y in (apply_depthwise_conv(*inputs), conv(x))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("options", [{}, {"paths": [1, 1, 2, 4]}, {"local": False}])
def test_every_ablation_uses_all_its_parameters_and_folds_exactly(options):
    model = build_small_model(**options)
    assert [len(s.mhca_blks) for s in model.mhca_stages] == options.get("paths", [2, 3, 3, 3])
    assert any("InvRes" in name for name in model.state_dict()) == options.get("local", True)
    expected = model(PIXELS)
    expected.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    fold(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    torch.testing.assert_close(model(PIXELS), expected)


def test_checkpointing_changes_neither_gradients_nor_statistics():
    baseline = build_small_model(drop_path_rate=0.4).train()
    rates = [
        [layer.drop_path.drop_prob for layer in path.MHCA_layers]
        for path in baseline.mhca_stages[1].mhca_blks
    ]
    assert rates == [pytest.approx([0.1, 0.2])] * 3
    recomputed = copy.deepcopy(baseline)
    recomputed.set_grad_checkpointing()
    for model in (baseline, recomputed):
        torch.manual_seed(0)
        model(PIXELS).square().sum().backward()
    torch.testing.assert_close(recomputed.state_dict(), baseline.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (baseline, recomputed)))


def test_initial_weights_have_documented_std():
    torch.manual_seed(0)
    stage = timm.create_model("mpvit_tiny", depths=[1] * 4, paths=[1] * 4).mhca_stages[3]
    expected = {
        "InvRes.dwconv": (2 / 9) ** 0.5,
        "aggregate.conv": (2 / 216) ** 0.5,
        "mhca_blks.0.MHCA_layers.0.mlp.fc1": 0.02,
        "mhca_blks.0.cpe.proj": 27**-0.5,
    }
    assert {n: stage.get_submodule(n).weight.std().item() for n in expected} == pytest.approx(
        expected, rel=0.06
    )


@pytest.mark.parametrize(
    ("wrapper", "prefix"),
    [("model", ""), (None, ""), ("state_dict", "backbone."), ("model", "backbone.bottom_up.")],
)
def test_official_files_load_directly_and_through_timm(tmp_path, wrapper, prefix):
    source, path = build_small_model(), tmp_path / "mpvit.pth"
    state = {prefix + name: value for name, value in add_aliases(source).items()}
    if prefix:  # a detector's
        state = {k: v for k, v in state.items() if "cls_head" not in k and "tracked" not in k}
        state["neck.weight"] = torch.zeros(1)
    torch.save({wrapper: state, "args": argparse.Namespace(lr=1)} if wrapper else state, path)

    backbone = timm.create_model("mpvit_tiny", num_classes=0, **SMALL).eval()
    load_official_weights(backbone, str(path))
    torch.testing.assert_close(backbone.forward_pyramid(PIXELS), source.forward_pyramid(PIXELS))

    options = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path)}, **SMALL}
    features = timm.create_model("mpvit_tiny", features_only=True, **options).eval()
    torch.testing.assert_close(features(PIXELS), source.forward_pyramid(PIXELS))
    tuned = timm.create_model("mpvit_tiny", num_classes=5, in_chans=1, **options)
    assert tuned(PIXELS[:, :1]).shape == (2, 5)
    if not prefix:
        classifier = timm.create_model("mpvit_tiny", checkpoint_path=path, **SMALL).eval()
        torch.testing.assert_close(classifier(PIXELS), source(PIXELS))


def test_missing_tensor_is_rejected(tmp_path):
    state, path = build_small_model().state_dict(), str(tmp_path / "mpvit.pth")
    del state["stem.1.bn.running_var"]
    torch.save(state, path)
    with pytest.raises(AttncacheError, match=r"mpvit\.weights.*stem\.1\.bn\.running_var"):
        load_official_weights(build_small_model(), path)
    options = {"pretrained": True, "pretrained_cfg_overlay": {"file": path}, **SMALL}
    with pytest.raises(AttncacheError, match=r"stem\.1\.bn\.running_var"):
        timm.create_model("mpvit_tiny", num_classes=5, **options)


def test_timm_can_list_prune_and_optimise_mpvit():
    assert timm.list_models("mpvit*") == sorted(MODEL_CONFIGS)
    features = timm.create_model("mpvit_tiny", features_only=True, out_indices=(0, 2), **SMALL)
    assert features.feature_info.channels() == [x.shape[1] for x in features(PIXELS)] == [16, 32]
    assert features.feature_info.reduction() == [4, 16]
    sum(x.sum() for x in features(PIXELS)).backward()
    assert all(parameter.grad is not None for parameter in features.parameters())

    model = build_small_model()
    optimiser = timm.optim.create_optimizer_v2(model, "adamw", lr=1, layer_decay=0.5)
    assert len({group["lr_scale"] for group in optimiser.param_groups}) > 4
    model.reset_classifier(0)
    assert model(PIXELS).shape == (2, model.num_features)
    assert timm.data.resolve_model_data_config(model)["input_size"] == (3, 224, 224)
