"""The libraries that publish the checkpoints write them here, and give the expected outputs."""

import argparse

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from attncache import AttncacheError
from attncache.core.settings import VitConfig
from attncache.models.checkpoint_conversion import convert_to_timm
from attncache.models.vit import Vit
from attncache.models.weights import hash_tensors, init_random_weights, read_weights, rename_keys

SMALL = {"img_size": 56, "embed_dim": 32, "depth": 2, "num_heads": 2}
HUB = {"image_size": 56, "patch_size": 14, "hidden_size": 32, "layer_norm_eps": 1e-6}
HUB |= {"num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 1, "layers": 1}
IJEPA = "vit_huge_patch14_gap_224"
PIXELS = torch.randn(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))


def load_vit(model, weights, projection=0, **options):
    config = VitConfig(model=model, weights=str(weights), options=SMALL | options)
    return Vit(config, "student", projection)


@pytest.mark.parametrize(
    ("model", "kind", "extra"),
    [
        (IJEPA, "IJepa", {"intermediate_size": 128}),
        ("vit_small_patch14_dinov2", "Dinov2", {}),
        ("vit_small_patch14_reg4_dinov2", "Dinov2WithRegisters", {"num_register_tokens": 4}),
        ("vit_large_patch14_224", "ViT", {"intermediate_size": 128}),
    ],
)
def test_transformers_directories_match_reference(tmp_path, model, kind, extra):
    config = getattr(transformers, f"{kind}Config")(**HUB, **extra)
    reference = getattr(transformers, f"{kind}Model")(config).eval()
    init_random_weights(reference)
    reference.save_pretrained(tmp_path)
    actual = load_vit(model, tmp_path).trunk.forward_features(PIXELS)
    torch.testing.assert_close(actual, reference(PIXELS).last_hidden_state, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "vision"),
    [
        (
            "vit_large_patch14_clip_quickgelu_224",
            {"layers": 2, "width": 32, "head_width": 16, "patch_size": 14},
        ),
        (
            "eva02_large_patch14_clip_224",
            {
                "timm_model_name": "eva02_large_patch14_clip_224",
                "timm_pool": "token",
                "timm_proj": None,
                "timm_model_kwargs": SMALL,
            },
        ),
    ],
)
def test_open_clip_files_match_reference(tmp_path, model, vision):
    clip = open_clip.CLIP(8, {"image_size": 56, **vision}, TEXT, quick_gelu=True).eval()
    init_random_weights(clip.visual)
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    actual = load_vit(model, tmp_path, projection=8).trunk(PIXELS)
    torch.testing.assert_close(actual, clip.encode_image(PIXELS), atol=1e-4, rtol=0)


def test_official_ijepa_file_loads_context_encoder(tmp_path):
    original = load_vit(IJEPA, "random")
    encoder = {f"module.{name}": value for name, value in original.trunk.state_dict().items()}
    target = {name: value + 1 for name, value in encoder.items()}
    content = {"target_encoder": target, "encoder": encoder, "predictor": {}, "epoch": 300}
    torch.save(content, tmp_path / "IN1K.pth.tar")
    assert load_vit(IJEPA, tmp_path / "IN1K.pth.tar").weights_sha256 == original.weights_sha256


def test_hub_source_tries_local_cache_first(tmp_path, monkeypatch, offline):
    original, path = load_vit(IJEPA, "random"), tmp_path / "model.safetensors"
    save_file(original.trunk.state_dict(), path)
    calls = []

    def mock_download(repository, name, revision, local_files_only):
        calls.append((repository, name, revision, local_files_only))
        if local_files_only:
            raise FileNotFoundError
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock_download)
    assert load_vit(IJEPA, "hf:owner/name@v2").weights_sha256 == original.weights_sha256
    assert calls == [("owner/name", "model.safetensors", "v2", local) for local in (True, False)]


def test_timm_source_loads_pretrained_weights(fixtures_directory):
    name = "vit_base_patch14_reg4_dinov2.lvd142m"
    direct, through_timm = (
        Vit(VitConfig(model=name, weights=source), "teachers.dino").weights_sha256
        for source in (f"hf:timm/{name}", f"timm:{name}")
    )
    assert direct == through_timm


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("norm.bias"), r"1 missing.*norm\.bias"),
        (lambda state: state.update(extra=torch.ones(1)), r"1 unexpected.*extra"),
        (lambda state: state.update(pos_embed=torch.ones(1, 25, 32)), r"pos_embed.*\(1, 25, 32\)"),
    ],
)
def test_loading_is_strict(tmp_path, change, message):
    path = tmp_path / "weights.safetensors"
    state = load_vit(IJEPA, "random").trunk.state_dict()
    change(state)
    save_file(state, path)
    with pytest.raises(AttncacheError, match=message):
        load_vit(IJEPA, path)


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_checkpoint_never_runs(tmp_path):
    torch.save({"model": FileCreatingPickle(tmp_path / "ran")}, tmp_path / "weights.pt")
    with pytest.raises(AttncacheError, match=r"weights\.pt.*torch\.save"):
        load_vit(IJEPA, tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_missing_weights_fail_without_trying_the_network(offline):
    with pytest.raises(AttncacheError, match=r"student\.weights.*owner/name") as error:
        load_vit(IJEPA, "owner/name")
    assert isinstance(error.value.__cause__, FileNotFoundError)


def add_prefix(prefix, state):
    return rename_keys(state, [("^", prefix)])


def perturb_weights(state):
    return {name: value + 1 for name, value in state.items()}


def chunk_blocks(state):
    return rename_keys(state, [(r"^blocks\.", "blocks.0.")])


DINO_HEAD = {"dino_head.mlp.0.weight": torch.ones(2)}
SCRIPTS = {
    "DDP": lambda s: {"model": add_prefix("module.", s), "args": argparse.Namespace(lr=1)},
    "compiled": lambda s: add_prefix("_orig_mod.", s),
    "compiled blocks": lambda s: rename_keys(s, [(r"^(blocks\.\d\.)", r"module.\1_orig_mod.")]),
    "tutorial": lambda s: {
        "epoch": 3,
        "model": "ViT",
        "model_state_dict": s,
        "loss": torch.ones(1),
    },
    "any key": lambda s: {
        "net": s,
        "net_ema": perturb_weights(s),
        "optimizer": {"state": {0: DINO_HEAD["dino_head.mlp.0.weight"]}},
    },
    "Lightning": lambda s: {
        "state_dict": add_prefix("clip.visual.", s) | {"loss.weight": torch.ones(1)}
    },
    "DINOv2 eval": lambda s: {"teacher": add_prefix("backbone.", chunk_blocks(s)) | DINO_HEAD},
    "DINOv2 training": lambda s: {
        "model": add_prefix("student.backbone.", perturb_weights(s))
        | add_prefix("teacher.", add_prefix("backbone.", s) | DINO_HEAD)
    },
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_training_script_checkpoints_load_strictly(tmp_path, script):
    original, path = load_vit(IJEPA, "random"), tmp_path / "last.ckpt"
    state = original.trunk.state_dict()
    torch.save(SCRIPTS[script](state), path)
    assert load_vit(IJEPA, path).weights_sha256 == original.weights_sha256
    torch.save(SCRIPTS[script](state | {"blocks.0.extra": torch.ones(1)}), path)
    with pytest.raises(AttncacheError, match="unexpected"):
        load_vit(IJEPA, path)


def test_errors_name_ambiguous_models_and_unsafe_objects(tmp_path):
    state, path = load_vit(IJEPA, "random").trunk.state_dict(), tmp_path / "last.ckpt"
    torch.save({"student": state, "teacher": perturb_weights(state)}, path)
    with pytest.raises(AttncacheError, match=r"\(student, teacher\)"):
        load_vit(IJEPA, path)
    torch.save({"model": state, "best": np.float64(1)}, path)
    with pytest.raises(AttncacheError, match=r"numpy.*scalar.*torch.save\(model.state_dict"):
        load_vit(IJEPA, path)


def test_sharded_weights_match_single_file(tmp_path):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**HUB))
    model.save_pretrained(tmp_path / "single")
    model.save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    name = "vit_small_patch14_dinov2"
    single, shards = (
        load_vit(name, tmp_path / part).weights_sha256 for part in ("single", "shards")
    )
    assert single == shards
    max((tmp_path / "shards").glob("model-*")).unlink()
    with pytest.raises(AttncacheError, match=r"model-0\d+-of-"):
        load_vit(name, tmp_path / "shards")


@pytest.mark.parametrize("gated", [False, True])
def test_dinov3_in_transformers_layout_gives_transformers_outputs(tmp_path, gated):
    sizes = {"intermediate_size": 128, "num_register_tokens": 4, "use_gated_mlp": gated}
    settings = HUB | sizes | {"layer_norm_eps": 1e-5, "hidden_act": "silu" if gated else "gelu"}
    reference = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**settings)).eval()
    init_random_weights(reference)
    reference.save_pretrained(tmp_path)
    name = f"vit_small{'_plus' if gated else ''}_patch16_dinov3_qkvb"
    model = timm.create_model(name, **SMALL, patch_size=14).eval()
    model.load_state_dict(convert_to_timm(read_weights(str(tmp_path))))
    expected = reference(PIXELS).last_hidden_state
    torch.testing.assert_close(model.forward_features(PIXELS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "vit_small_plus_patch16_dinov3_qkvb"])
def test_dinov3_in_its_official_layout_converts_as_in_timm(name):
    model = timm.create_model(name, **SMALL, patch_size=14)
    init_random_weights(model)
    rules = [("reg_token", "storage_tokens"), (r"gamma_(\d)", r"ls\1.gamma")]
    if "plus" in name:
        rules += [("fc1_g", "w1"), ("fc1_x", "w2"), ("fc2", "w3")]
    official = rename_keys(model.state_dict(), rules)
    official |= {"mask_token": torch.ones(1, 32), "rope_embed.periods": torch.ones(4)}
    zero = torch.zeros(32)
    for attn in ("blocks.0.attn", "blocks.1.attn"):
        q, v = (official.pop(f"{attn}.{part}_bias", zero) for part in "qv")
        official[f"{attn}.qkv.bias"] = official[f"{attn}.qkv.bias_mask"] = torch.cat([q, zero, v])
    expected = timm.models.eva.checkpoint_filter_fn(official, model)
    torch.testing.assert_close(convert_to_timm(official), expected, atol=0, rtol=0)
    model.load_state_dict(convert_to_timm(official))


def test_unchanged_weights_are_hashed_once(tmp_path, monkeypatch):
    state, path = load_vit(IJEPA, "random").trunk.state_dict(), tmp_path / "model.safetensors"
    save_file(state, path)
    hashes = []

    def record_hash(tensors):
        hashes.append(hash_tensors(tensors))
        return hashes[-1]

    monkeypatch.setattr("attncache.models.weights.hash_tensors", record_hash)
    monkeypatch.setattr("attncache.core.io.weight_files.MIN_FILE_AGE_SECONDS", -1)
    assert [load_vit(IJEPA, path).weights_sha256] * 2 == [
        load_vit(IJEPA, path).weights_sha256,
        *hashes,
    ]
    save_file(perturb_weights(state), path)
    assert load_vit(IJEPA, path).weights_sha256 == hash_tensors(perturb_weights(state))
