import pytest
import timm
import torch
from safetensors.torch import load_file

from attncache import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.roi import build_roi_matrix
from attncache.core.settings import StudentConfig
from attncache.models.student import VitStudent

SMALL = {"img_size": 56, "embed_dim": 32, "depth": 2, "num_heads": 2}
FAMILIES = [
    "eva02_base_patch16_clip_224",
    "eva02_large_patch14_clip_224",
    "eva02_small_patch14_224",
    "vit_base_patch16_clip_quickgelu_224",
    "vit_base_patch16_224",
    "vit_base_patch14_reg4_dinov2",
]


def build_small_student(model, attention="csa"):
    return VitStudent(
        StudentConfig(
            model=model,
            weights="random",
            options=SMALL,
            projection=8,
            attention=attention,
            attention_scale=0.125,
        )
    )


@pytest.mark.parametrize("attention", ["qq", "csa"])
def test_student_matches_declip_outputs(fixtures_directory, tmp_path, attention):
    path = fixtures_directory / "spec/oracles/eva_tiny.safetensors"
    oracle = load_file(path)
    config = StudentConfig(
        model="eva02_base_patch16_clip_224",
        weights=str(path),
        options={"img_size": 64, "embed_dim": 64, "depth": 3, "num_heads": 2},
        projection=32,
        attention=attention,
        attention_scale=1,
    )
    student = VitStudent(config)
    features = student(oracle["in.canvas"])
    trunk = student.trunk
    vanilla = trunk.head(trunk.norm(student.forward_tokens(oracle["in.canvas"], 3)))[:, 1:]
    actual = {
        "crop_cls": trunk(oracle["in.crop"]),
        "dense_vanilla": vanilla.mT.unflatten(2, (7, 7)),
        f"dense_{attention}": features.dense.mT.unflatten(2, (7, 7)),
        "context_q": features.context[0],
    }
    if attention == "qq":
        pooling = build_roi_matrix(oracle["in.boxes"].expand(2, -1, -1), Grid(7, 7), 1)
        actual["roi_qq"] = (pooling @ features.dense).flatten(0, 1)
    for name, value in actual.items():
        torch.testing.assert_close(value, oracle[f"out.{name}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", FAMILIES)
def test_every_family_matches_timm_blocks_and_csa_formula(model):
    student = build_small_student(model)
    trunk, last = student.trunk, student.trunk.blocks[-1]
    pixels = torch.randn(2, 3, *[trunk.patch_embed.grid_size[0] * student.patch] * 2)
    torch.testing.assert_close(
        trunk.norm(student.forward_tokens(pixels, 2)), trunk.forward_features(pixels)
    )

    # Run timm's attention module, replacing only its attention weights with the formula's.
    def apply_csa_attention(q, k, v, **options):
        return ((q @ q.mT / 8).softmax(-1) + (k @ k.mT / 8).softmax(-1)) @ v

    normed = last.norm1(student.forward_tokens(pixels, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.nn.functional.scaled_dot_product_attention", apply_csa_attention)
        x = getattr(last, "ls1", lambda x: x)(last.attn(normed))
    expected = trunk.head(trunk.fc_norm(trunk.norm(x)))[:, student.num_prefix_tokens :]
    torch.testing.assert_close(student(pixels).dense, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("model", ["vit_small_patch16_dinov3", "vit_small_patch16_dinov3_qkvb"])
def test_dinov3_matches_timm_on_non_square_grid(model):
    student = build_small_student(model)
    reference = timm.create_model(model, num_classes=8, **SMALL).eval()
    reference.load_state_dict(student.get_weights())
    pixels = torch.randn(2, 3, 48, 80)
    actual = student.trunk.norm(student.forward_tokens(pixels, 2))
    torch.testing.assert_close(actual, reference.forward_features(pixels))


def test_siglip_dense_features_match_timm_pooling_per_token():
    student = build_small_student("vit_base_patch16_siglip_224", "plain")
    pixels = torch.randn(1, 3, 48, 48)
    tokens = student.trunk.forward_features(pixels)
    expected = student.trunk.forward_head(tokens.transpose(0, 1))
    torch.testing.assert_close(student(pixels).dense[0], expected)
    torch.testing.assert_close(student.encode_image(pixels), student.trunk(pixels))


@pytest.mark.parametrize("model", ["resnet18", "swin_tiny_patch4_window7_224", "no_such_model"])
def test_other_architectures_are_rejected(model):
    with pytest.raises(AttncacheError, match=r"student\.model"):
        build_small_student(model)
