"""Each teacher against its library's forward pass and a reference softmax."""

import functools
import math
import re

import numpy as np
import pytest
import timm
import torch
import transformers
from diffusers import AutoencoderKL, PNDMScheduler, UNet2DConditionModel
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.functional import normalize, to_tensor

from attncache import AttncacheError, extract_cache
from attncache.core import geometry
from attncache.core.geometry import Grid
from attncache.extract.teachers import attention
from attncache.extract.teachers.sd import sharpen_attention
from attncache.extract.teachers.sd_models import HUB_FILES
from tests.checkpoints import TINY_RECIPE, save_diffusion, save_sam, save_vit
from tests.support import build_teacher, compute_teacher_output, make_decoded_image

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-4)
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def diffusion(tmp_path_factory):
    return save_diffusion(tmp_path_factory.mktemp("sd"))


def preprocess_image(image, side, statistics=IMAGENET):
    return normalize(to_tensor(geometry.resize_and_pad(image.image, side)), *statistics)[None]


def pool_by_kronecker(maps, grid):
    """P·A·Pᵀ, with the overlaps counted on a common subdivision of both grids."""
    side = math.isqrt(len(maps))
    u = torch.eye(side).repeat_interleave(grid, 0).view(grid, side, side).mean(1)
    pooled = torch.kron(u, u) @ maps @ torch.kron(u, u).T
    return pooled / pooled.sum(1, keepdim=True)


@pytest.mark.parametrize(("side", "grid"), [(8, 4), (8, 5), (6, 6), (4, 7), (64, 35)])
def test_pooling_matches_kronecker_product(side, grid):
    maps = torch.randn(side**2, side**2, generator=torch.Generator().manual_seed(0)).softmax(1)
    assert_close(
        attention.pool_attention(maps, Grid(side, side), Grid(grid, grid)),
        pool_by_kronecker(maps, grid),
    )


def test_pooling_maps_marked_patch_to_its_cell():
    maps = torch.eye(64).view(8, 8, 8, 8)
    maps[2:4, 6:8] = 0
    maps[2:4, 6:8, 5, 0] = 1
    pooled = attention.pool_attention(maps.view(64, 64), Grid(8, 8), Grid(4, 4))
    assert pooled.view(4, 4, 4, 4)[1, 3, 2, 0] == 1


@pytest.mark.parametrize("model", ["vit_huge_patch14_gap_224", "vit_small_patch14_reg4_dinov2"])
@pytest.mark.parametrize("grid", [2, 5])
def test_ijepa_matches_reference_softmax_without_prefix_tokens(tmp_path, model, grid):
    section = TINY_RECIPE.teachers["ijepa"] | {"model": model}
    state = load_file(save_vit(tmp_path / "w.safetensors", section))
    table = state["pos_embed"].mT.unflatten(2, (3, 3))
    table = interpolate(table, (grid, grid), mode="bicubic", align_corners=False)
    reference = timm.create_model(model, **section["options"] | {"img_size": 14 * grid}).eval()
    reference.load_state_dict(state | {"pos_embed": table.flatten(2).mT})
    maps = []
    for layer in (-4, -2):
        reference.blocks[layer].attn.qkv.register_forward_hook(lambda _, x, qkv: maps.append(qkv))
    reference(preprocess_image(make_decoded_image(), 14 * grid))
    q, k, _ = torch.cat(maps).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
    expected = (q @ k.mT / 4).softmax(-1).mean((0, 1))[-(grid**2) :, -(grid**2) :]

    settings = {"model": model, "weights": tmp_path / "w.safetensors"}
    actual = compute_teacher_output(
        build_teacher("ijepa", {"teachers.ijepa": settings, "view.grid": grid}),
        make_decoded_image(),
    )
    assert_close(actual, expected / expected.sum(1, keepdim=True))


def test_dino_matches_timm_patch_tokens(tmp_path):
    section = TINY_RECIPE.teachers["dino"]
    reference = timm.create_model(section["model"], dynamic_img_size=True, **section["options"])
    reference.load_state_dict(load_file(save_vit(tmp_path / "w.safetensors", section)))
    expected = reference.eval().forward_features(preprocess_image(make_decoded_image(), 56))[0, 5:]
    assert_close(compute_teacher_output(build_teacher("dino"), make_decoded_image()), expected)


def compute_transformers_maps(model, image, side, layers, grid):
    """The mean of the maps that transformers' eager attention returns."""
    maps = []
    for layer in layers:
        model.layers[layer].attn.register_forward_hook(
            lambda _, x, result: maps.append(result[1].flatten(0, -3).mean(0))
        )
    model.eval()(preprocess_image(image, side))
    return pool_by_kronecker(torch.stack(maps).mean(0), grid)


@pytest.mark.parametrize("layers", [[1, 3], [3], [1]])
def test_sam_from_hub_directory_matches_transformers(tmp_path, monkeypatch, layers):
    # Several tiles, of which the last is partial.
    monkeypatch.setitem(attention.MAX_SCORES_PER_TILE, "cpu", 36 * 5)
    config = transformers.SamVisionConfig(
        image_size=96,
        hidden_size=32,
        mlp_dim=128,
        num_hidden_layers=4,
        num_attention_heads=2,
        window_size=4,
        global_attn_indexes=[1, 3],
        attn_implementation="eager",
    )
    torch.manual_seed(0)
    reference = transformers.SamVisionModel(config)
    for parameter in reference.parameters():
        parameter.normal_(std=0.3)
    reference.save_pretrained(tmp_path)
    sam = build_teacher("sam", {"teachers.sam": {"weights": tmp_path, "layers": layers}})
    expected = compute_transformers_maps(
        reference.vision_encoder, make_decoded_image(), 96, layers, 4
    )
    assert_close(compute_teacher_output(sam, make_decoded_image()), expected)


def test_real_sam_b_matches_transformers(fixtures_directory, monkeypatch):
    # Resize with Pillow, as the reference does. test_device_paths.py covers the vectorised resize.
    monkeypatch.setattr("attncache.extract.teachers.sam._MIN_VECTORISED_SIDE", math.inf)
    image = make_decoded_image(
        image=Image.open(min((fixtures_directory / "data/coco/val2017").iterdir()))
    )
    model = transformers.SamModel.from_pretrained(
        "facebook/sam-vit-base", attn_implementation="eager"
    )
    expected = compute_transformers_maps(model.vision_encoder, image, 1024, [2, 5, 8, 11], 35)
    sam = build_teacher("sam", {"view.grid": 35, "view.padding": True}, recipe="demo")
    assert_close(compute_teacher_output(sam, image), expected)


def test_official_sam_checkpoint_loads(tmp_path):
    loaded = build_teacher("sam", {"teachers.sam.weights": save_sam(tmp_path / "sam.pth")})
    assert loaded.field.fingerprint == build_teacher("sam").field.fingerprint


@pytest.mark.parametrize("fusion", ["chain", "mean"])
@pytest.mark.parametrize(("indexing", "block"), [("interleaved", 3), ("self", 2)])
def test_sd_matches_reference_forward_pass(diffusion, fusion, indexing, block):
    settings = {"weights": diffusion, "fusion": fusion, "indexing": indexing, "threshold": 0.3}
    sd = build_teacher("sd", {"teachers.sd": settings, "view.grid": 3})
    indices = {3: (1, 0), 2: (2, 0)}[block]
    names = [f"up_blocks.{block}.attentions.{n}.transformer_blocks.0.attn1" for n in indices]
    assert sd.field.details["layers"] == names

    unet = UNet2DConditionModel.from_pretrained(diffusion / "unet")
    vae = AutoencoderKL.from_pretrained(diffusion / "vae")
    text = transformers.CLIPTextModel.from_pretrained(diffusion / "text_encoder")
    scheduler = PNDMScheduler.from_pretrained(diffusion / "scheduler")
    scheduler.set_timesteps(50)
    timestep = scheduler.timesteps[45]
    latents = (
        0.18215
        * vae.encode(preprocess_image(make_decoded_image(), 64, (0.5, 0.5))).latent_dist.mean
    )
    noisy = scheduler.add_noise(
        latents, torch.from_numpy(sd.sample_noise("0.png", latents.shape[1:])), timestep
    )
    inputs = {}
    for name in names:
        unet.get_submodule(name).register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]}))
    unet(noisy, timestep, text(torch.tensor([[2, 3] + [0] * 75])).last_hidden_state)

    heads = []
    for attn in map(unet.get_submodule, names):
        q, k = (attn.head_to_batch_dim(f(inputs[attn])) for f in (attn.to_q, attn.to_k))
        for head in (q @ k.mT * attn.scale).softmax(-1):
            head = head / (head.max(0).values + 1e-5)
            head[head < 0.3] = 0
            heads.append(head / (head.sum(1, keepdim=True) + 1e-5))
    fused = functools.reduce(torch.matmul, heads) if fusion == "chain" else sum(heads) / 4
    assert_close(compute_teacher_output(sd, make_decoded_image()), pool_by_kronecker(fused, 3))


def test_all_zero_row_attends_to_itself():
    head = torch.tensor([[1, 0, 0], [0.01, 0.01, 0.01], [0, 0.5, 0.5]])
    assert_close(sharpen_attention(head, 0.1), torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0.5, 0.5]]))


def test_sd_downloads_only_required_files(diffusion, tmp_path, monkeypatch, offline):
    def download_snapshot(repository, allow_patterns, **options):
        assert (repository, tuple(allow_patterns)) == ("owner/sd", HUB_FILES)
        for name in allow_patterns:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes((diffusion / name).read_bytes())
        return str(tmp_path)

    monkeypatch.setattr("attncache.models.weights.snapshot_download", download_snapshot)
    hub, local = (
        build_teacher("sd", {"teachers.sd.weights": w}) for w in ("hf:owner/sd", diffusion)
    )
    assert hub.field.fingerprint == local.field.fingerprint


@pytest.mark.parametrize("file", [name for name in HUB_FILES if name.endswith(".safetensors")])
def test_sd_loads_strictly(tmp_path, file):
    state = load_file(save_diffusion(tmp_path) / file)
    state["renamed"] = state.pop(max(state))
    save_file({name: value.clone() for name, value in state.items()}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / file)
    with pytest.raises(AttncacheError, match=r"1 missing.*1 unexpected"):
        build_teacher("sd", {"teachers.sd.weights": tmp_path})


def test_noise_is_standard_normal_and_seeded_by_id():
    sd, other = (build_teacher("sd", {"teachers.sd": {"seed": seed}}) for seed in (0, 1))
    noise = sd.sample_noise("0.png", (4, 64, 64))
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)
    assert (noise**4).mean() == pytest.approx(3, abs=0.3)
    np.testing.assert_array_equal(noise, sd.sample_noise("0.png", noise.shape))
    assert not np.allclose(noise, sd.sample_noise("1.png", noise.shape))
    assert not np.allclose(noise, other.sample_noise("0.png", noise.shape))


@pytest.mark.parametrize(
    ("name", "layers", "pattern"),
    [
        ("sam", [2], r"\[1, 3\]"),
        ("sam", [4], r" -4\D+3\b"),
        ("ijepa", [-5], r" -4\D+3\b"),
        ("ijepa", [0, -4], r" -4\D+3\b"),
        ("ijepa", [], r" -4\D+3\b"),
        ("sd", [32], r" -32\D+31\b"),
        ("sd", [-3], "indexing"),
        ("sd", [-2, -8], "attn1"),
    ],
)
def test_invalid_layers_are_rejected(name, layers, pattern):
    setting = re.escape(f"teachers.{name}.layers = {layers}")
    with pytest.raises(AttncacheError, match=f"{setting}.*{pattern}"):
        compute_teacher_output(
            build_teacher(name, {f"teachers.{name}.layers": layers}), make_decoded_image()
        )


class SoftmaxRecorder(TorchDispatchMode):
    """Records the size and type of every softmax."""

    def __init__(self):
        super().__init__()
        self.softmaxes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "softmax" in str(func):
            self.softmaxes.append(result)
        return result


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(("name", "tokens"), [("sam", 36), ("ijepa", 16), ("sd", 64)])
def test_scores_are_fp32_and_one_head_at_a_time(name, tokens, precision, monkeypatch):
    monkeypatch.setattr("attncache.runtime.kernels._HAS_AMX", True)  # so only stored maps are seen
    model = build_teacher(name, {f"teachers.{name}.precision": precision})
    with SoftmaxRecorder() as recorder:
        actual = compute_teacher_output(model, make_decoded_image())
    assert {(s.numel(), s.dtype) for s in recorder.softmaxes} == {(tokens**2, torch.float32)}
    assert_close(actual.sum(1), torch.ones(16))
    torch.testing.assert_close(
        actual, compute_teacher_output(build_teacher(name), make_decoded_image()), atol=0.02, rtol=0
    )


def test_teachers_stop_at_their_last_layer():
    sd, sam, ijepa = build_teacher("sd"), build_teacher("sam"), build_teacher("ijepa")
    ran = []
    for module in (
        sd.unet.up_blocks[3].attentions[1].transformer_blocks[0].attn1.to_v,
        sam.encoder.blocks[3].attn.proj,
        ijepa.model.trunk.blocks[2].attn.proj,
    ):
        module.register_forward_hook(lambda module, *_: ran.append(module))
    for model in (sd, sam, ijepa):
        compute_teacher_output(model, make_decoded_image())
    assert not ran
    assert not any(module._forward_pre_hooks for module in sd.unet.modules())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides", "layers"),
    [
        ("sd", {}, ["up_blocks.3.attentions.1", "up_blocks.3.attentions.0"]),
        ("ijepa", {}, ["blocks.28", "blocks.30"]),
        ("sam", {}, [f"blocks.{layer}" for layer in (5, 11, 17, 23)]),
        ("sam", {"teachers.sam.model": "vit_h"}, [f"blocks.{layer}" for layer in (7, 15, 23, 31)]),
    ],
)
def test_full_size_architectures_run(images, tmp_path, offline, name, overrides, layers):
    cache = extract_cache(
        images, tmp_path, teachers=[name], overrides=overrides, limit=1, random_weights=True
    )
    actual = cache.fields[name].details["layers"]
    assert [layer.removesuffix(".transformer_blocks.0.attn1") for layer in actual] == layers
    sums = cache.read(name, "00.png").sum(1, dtype=np.float32)
    np.testing.assert_allclose(sums, np.ones(1225), atol=1e-3)
