"""Loading trained students, and exporting them for stock open_clip and for EVA-CLIP code."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import open_clip
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from attncache import AttncacheError, evaluate, export_run, load_recipe, load_student, train_live
from attncache.core import geometry
from attncache.core.errors import NewerFormatError
from attncache.models.checkpoint_conversion import convert_to_eva
from attncache.models.student import VitStudent
from attncache.models.weights import init_random_weights
from attncache.runs.load import snapshot_student, untrained_student
from attncache.runs.serialization import CorruptModelError, open_saved_model, serialize_model
from tests.checkpoints import TINY_RECIPE, save_siglip, save_vit
from tests.support import flip_bit, make_image, read_all_files

TINY_OPTIONS = TINY_RECIPE.student.options
TEXT = {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 2, "layers": 2}
EVA = {"timm_model_name": TINY_RECIPE.student.model, "timm_pool": "token", "timm_proj": None}
FAMILIES = {
    "eva02_base_patch16_clip_224": (
        open_clip.CustomTextCLIP,
        EVA | {"timm_model_kwargs": TINY_OPTIONS},
    ),
    "vit_base_patch16_clip_224.openai": (
        open_clip.CLIP,
        {"layers": 3, "width": 32, "head_width": 16},
    ),
}
PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TOKENS = open_clip.tokenize(["a photo of a cat", "two dogs"])


def train_run(images, out, overrides, steps=4):
    overrides = {"train.lr": 0.01} | overrides
    train_live(images, out, recipe="tiny", source="none", steps=steps, overrides=overrides)
    return out


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, images, tmp_path_factory):
    """A CLIP made by open_clip, and a run that started from its file."""
    directory, (kind, vision) = tmp_path_factory.mktemp("family"), FAMILIES[request.param]
    clip = kind(16, {"image_size": 32, **vision}, TEXT, quick_gelu="openai" in request.param).eval()
    for part in clip.children():
        init_random_weights(part)
    save_file(clip.state_dict(), directory / "clip.safetensors")
    overrides = {"student.model": request.param, "student.weights": directory / "clip.safetensors"}
    return clip, train_run(images, directory / "run", overrides)


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    """From `tiny`'s random weights. Shared: do not modify."""
    return train_run(images, tmp_path_factory.mktemp("run"), {"student.attention": "qq"})


@pytest.mark.parametrize("blend", [0, 0.7, 1])
def test_stock_open_clip_gives_equal_embeddings(family, tmp_path, blend):
    original, run = family
    export_run(run, "open-clip", tmp_path, blend=blend)
    stock, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    student, stock = load_student(run, blend=blend), stock.eval()
    torch.testing.assert_close(stock.encode_image(PIXELS), student.trunk(PIXELS))
    torch.testing.assert_close(stock.encode_text(TOKENS), original.encode_text(TOKENS))
    assert stock.logit_scale == original.logit_scale
    unchanged = torch.allclose(stock.encode_image(PIXELS), original.encode_image(PIXELS), atol=1e-4)
    assert unchanged == (blend == 0)

    square = make_image(0, (32, 32))
    torch.testing.assert_close(
        preprocess(square)[None], student.normalise(torch.tensor(np.asarray(square))[None])
    )
    assert torch.equal(open_clip.get_tokenizer(f"local-dir:{tmp_path}")("two dogs")[0], TOKENS[1])
    assert json.loads((tmp_path / "attncache.json").read_text())["blend"] == blend
    assert str(run.parent) not in (tmp_path / "attncache.json").read_text()


def test_blend_is_applied_on_loading_and_recorded(run):
    raw = load_file(run / "model.safetensors")
    start = VitStudent(TINY_RECIPE.student).trunk.state_dict()
    student = load_student(run)
    expected = {name: 0.7 * raw[name] + 0.3 * start[name] for name in raw}
    torch.testing.assert_close(student.trunk.state_dict(), expected)
    torch.testing.assert_close(load_student(run, blend=1).trunk.state_dict(), raw, atol=0, rtol=0)
    assert (student.record["blend"], student.config.attention) == (0.7, "qq")
    other = load_student(run, attention="csa")
    assert other.record["overrides"] == {"attention": "csa"}
    assert not torch.allclose(other.dense(make_image(0)), student.dense(make_image(0)))


def test_zero_step_run_equals_original(images, tmp_path):
    student = load_student(train_run(images, tmp_path, {}, steps=0))
    assert student.weights_sha256 == VitStudent(TINY_RECIPE.student).weights_sha256


def test_dense_features_cover_the_upright_image_as_in_training(run, cache, images, tmp_path):
    student, image = load_student(run), make_image(0, (120, 50))
    assert student.dense(image).shape == (2, 4, 16)
    assert student.dense(image, grid=12).shape == (5, 12, 16)
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
    for rotated in (tmp_path / "rotated.png", Image.open(tmp_path / "rotated.png")):
        assert torch.equal(student.dense(rotated), student.dense(image))

    pixels = torch.from_numpy(geometry.pad_to_square(cache.read("image", "03.png")))[None]
    actual = student.dense(images / "03.png")
    full = student(student.normalise(pixels)).dense.view(4, 4, 16)
    assert torch.equal(actual, full[: actual.shape[0], : actual.shape[1]])


@pytest.mark.parametrize("to", ["open-clip", "eva"])
def test_export_reloads_with_equal_dense_features_and_is_not_blended_again(run, tmp_path, to):
    result = export_run(run, to, tmp_path)
    assert result.random_weights
    for path in (tmp_path, result.file):
        reloaded = load_student(path)
        assert torch.equal(reloaded.dense(make_image(0)), load_student(run).dense(make_image(0)))
        assert reloaded.record["blend"] == 0.7
    with pytest.raises(AttncacheError, match="--blend"):
        load_student(tmp_path, blend=0.7)

    before = read_all_files(tmp_path)
    export_run(run, to, tmp_path)
    with pytest.raises(AttncacheError, match="--out"):
        export_run(run, to, tmp_path, blend=0.5)
    assert read_all_files(tmp_path) == before


def test_eva_layout_is_the_original_one(fixtures_directory, run, tmp_path):
    path = fixtures_directory / "spec/oracles/eva_tiny.safetensors"
    oracle = {name: value for name, value in load_file(path).items() if name.startswith("visual.")}
    options = {"img_size": 64, "embed_dim": 64, "depth": 3, "num_heads": 2}
    recipe = load_recipe("tiny", {"student.options": options, "student.projection": 32})
    torch.testing.assert_close(
        convert_to_eva(load_student(path, recipe=recipe).trunk.state_dict()),
        oracle,
        check_dtype=False,
    )

    exported = torch.load(export_run(run, "eva", tmp_path).file, weights_only=True)
    assert {name for name in exported if name.startswith("visual.")} == oracle.keys()
    assert {name.partition(".")[0] for name in exported} == {"visual", "text", "logit_scale"}


@pytest.mark.parametrize("wrapper", ["state_dict", "model", "module"])
def test_declips_checkpoints_load_strictly_and_can_be_trained_on(run, images, tmp_path, wrapper):
    state = torch.load(export_run(run, "eva", tmp_path / "eva").file, weights_only=True)
    state |= {f"visual.{part}rope.freqs_cos": torch.ones(4, 16) for part in ("", "blocks.0.attn.")}
    wrapped = {wrapper: {f"module.{name}": value for name, value in state.items()}}
    path = tmp_path / "epoch_6.pt"
    torch.save(wrapped | {"epoch": 6, "name": "x", "optimizer": {"state": {}}}, path)
    assert load_student(path, recipe="tiny").weights_sha256 == load_student(run).weights_sha256
    reloaded = export_run(train_run(images, tmp_path / "run", {"student.weights": path}), "eva")
    assert torch.equal(
        torch.load(reloaded.file)["text.text_projection"], state["text.text_projection"]
    )

    state["visual.blocks.1.mlp.w4.bias"] = state.pop("visual.blocks.1.mlp.w3.bias")
    torch.save(state, path)
    with pytest.raises(AttncacheError, match=r"mlp\.(w3|fc2)\.bias.*mlp\.w4\.bias"):
        load_student(path, recipe="tiny")


def test_moved_or_other_original_weights(images, tmp_path):
    path = save_vit(tmp_path / "vision.safetensors", TINY_RECIPE.student.to_dict(), 16, scale=2)
    run = train_run(images, tmp_path / "run", {"student.weights": path})
    expected = load_student(run).weights_sha256
    with pytest.raises(AttncacheError, match="text tower"):
        export_run(run, "open-clip")
    moved = path.rename(tmp_path / "moved.safetensors")
    with pytest.raises(AttncacheError, match=r"student\.weights.*vision\.safetensors.*--original"):
        load_student(run)
    assert load_student(run, original=moved).weights_sha256 == expected
    assert load_student(run, blend=1).weights_sha256 != expected
    save_vit(path, TINY_RECIPE.student.to_dict(), 16, scale=3)
    for attempt in (lambda: load_student(run), lambda: export_run(run, "eva", blend=1)):
        with pytest.raises(AttncacheError, match=r"sha256.*--original"):
            attempt()


def test_corrupt_renamed_and_unfinished_models_are_rejected(run, tmp_path):
    path = shutil.copytree(run, tmp_path / "run") / "model.safetensors"
    saved = open_saved_model(path, "student")
    state, settings = saved.read_tensors(), saved.settings

    def rewrite_model(**changes):
        path.write_bytes(serialize_model(state, saved.record.model_copy(update=changes)))

    flip_bit(path, -100)
    with pytest.raises(CorruptModelError, match=r"model\.safetensors"):
        load_student(path.parent)
    rewrite_model(version=2)
    with pytest.raises(NewerFormatError, match="version 2"):
        load_student(path)
    with_checkpoint_path = settings["student"] | {"options": {"checkpoint_path": "other.pt"}}
    rewrite_model(student=with_checkpoint_path)
    with pytest.raises(AttncacheError, match="checkpoint_path"):
        load_student(path)
    state["renamed"] = state.pop("norm.bias")
    rewrite_model()
    with pytest.raises(AttncacheError, match=r"norm\.bias"):
        load_student(path)
    path.unlink()
    with pytest.raises(AttncacheError, match="checkpoint"):
        load_student(path.parent)


def test_standalone_model_file_retains_its_settings(run, tmp_path):
    with safe_open(run / "model.safetensors", "pt") as file:
        metadata = {"format": "pt"} | file.metadata()
    save_file(load_file(run / "model.safetensors"), tmp_path / "model.safetensors", metadata)
    assert load_student(tmp_path).record == load_student(run).record


def test_local_weights_path_is_redacted_and_required_on_other_machines(
    family, tmp_path, monkeypatch
):
    run = family[1]
    for path in (run / "model.safetensors", run / "recipe.json"):
        assert str(run.parent).encode() not in path.read_bytes()
    expected = load_student(run).weights_sha256
    monkeypatch.setenv("ATTNCACHE_HOME", str(tmp_path / "another user"))
    for attempt in (lambda: load_student(run), load_student(run, blend=1).get_text_config):
        with pytest.raises(AttncacheError, match=r"local:clip\.safetensors.*--original"):
            attempt()
    original = run.parent / "clip.safetensors"
    assert load_student(run, original=original).weights_sha256 == expected
    export_run(run, "open-clip", tmp_path / "out", original=original)
    for path in (tmp_path / "out").iterdir():
        assert str(run.parent).encode() not in path.read_bytes()


def test_repeated_load_hashes_nothing_and_blend_1_reads_no_original(family, monkeypatch):
    monkeypatch.setattr("attncache.core.io.weight_files.MIN_FILE_AGE_SECONDS", -1)
    first = {blend: load_student(family[1], blend=blend) for blend in (0.7, 1)}
    assert first[0.7].weights_sha256 != first[1].weights_sha256
    source = first[1].get_text_config()
    for module in ("runs.load", "models.weights"):
        monkeypatch.delattr(f"attncache.{module}.hash_tensors")
    assert load_student(family[1]).weights_sha256 == first[0.7].weights_sha256
    monkeypatch.delattr("attncache.models.vit.load_weights")
    reloaded = load_student(family[1], blend=1)
    assert (reloaded.weights_sha256, reloaded.get_text_config()) == (
        first[1].weights_sha256,
        source,
    )


def test_real_student_of_random_teachers_is_flagged(family, tmp_path):
    run = family[1]
    assert not untrained_student(
        load_recipe("tiny", {"student": load_student(run).config.to_dict()})
    ).random_weights
    assert export_run(run, "open-clip", tmp_path).random_weights
    assert load_student(run).random_weights and load_student(tmp_path).random_weights
    assert "only a test" in (tmp_path / "README.md").read_text()
    assert load_student(tmp_path).trained_on == load_student(run).trained_on


def test_recipes_blend_is_the_default_and_an_unpadded_view_holds(images, tmp_path):
    overrides = {"student.blend": 1, "view.padding": False}
    run = train_run(images, tmp_path / "run", overrides, steps=1)
    student = load_student(run)
    assert student.blend == export_run(run, "eva").blend == 1
    assert untrained_student(load_recipe("tiny", overrides)).blend == 1
    torch.testing.assert_close(student.trunk.state_dict(), load_file(run / "model.safetensors"))
    image = make_image(0, (64, 48))
    full = student(student.normalise(torch.tensor(np.asarray(image))[None])).dense
    assert torch.equal(student.dense(image), full.view(3, 4, 16))


def test_snapshot_matches_loaded_run(run):
    model = load_student(run, blend=1).model
    actual = snapshot_student(model, load_recipe("tiny", {"student.attention": "qq"}))
    assert actual.weights_sha256 == load_student(run).weights_sha256


def test_recipe_is_rejected_as_run_and_with_run(run, tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "tiny"')
    with pytest.raises(AttncacheError, match=r"mine\.toml.*recipe"):
        load_student(tmp_path / "mine.toml")
    for path in (run, export_run(run, "eva", tmp_path / "eva").folder):
        with pytest.raises(AttncacheError, match="--recipe"):
            load_student(path, recipe="tiny")


@pytest.mark.parametrize("name", ["eva_clip.pt", "README.md"])
def test_edited_file_of_an_export_is_never_replaced(run, tmp_path, name):
    export_run(run, "eva", tmp_path)
    (tmp_path / name).write_text("mine")
    before = read_all_files(tmp_path)
    with pytest.raises(AttncacheError, match=name):
        export_run(run, "eva", tmp_path)
    assert read_all_files(tmp_path) == before


def test_card_has_the_recipe_data_licences_and_scores_of_these_weights(
    run, benchmark_directory, tmp_path
):
    run = shutil.copytree(run, tmp_path / "run")
    recipe = json.loads((run / "recipe.json").read_text())
    recipe["teachers"]["dino"]["weights"] = "hf:timm/vit_base_patch14_reg4_dinov2.lvd142m"
    recipe["teachers"]["ijepa"]["weights"] = "hf:facebook/ijepa_vith14_1k"
    recipe["teachers"]["crops"]["weights"] = "/home/alice/<b>|.pt"
    (run / "recipe.json").write_text(json.dumps(recipe))
    card = run / "eva" / "README.md"
    export_run(run, "eva")
    assert "had not been scored" in card.read_text()

    options = {"benchmark": "folder", "data": benchmark_directory, "protocol": "single", "limit": 1}
    default, other = (evaluate(run, blend=blend, **options) for blend in (0.7, 0))
    export_run(run, "eva")
    text = card.read_text()
    assert f"({default.protocol_id}) | text | {default.miou:.2f} |" in text
    assert "lvd142m | apache-2.0 |" in text and '"lr": 0.01' in text
    assert "| &#60;b&#62;&#124;.pt | unknown |" in text
    assert f"images: {json.loads((run / 'summary.json').read_text())['images']}," in text
    assert not any(word in text for word in (other.protocol_id, "ijepa", "alice"))


def check_onnx(run, out, grid):
    student, result = load_student(run), export_run(run, "onnx", out, grid=grid)
    session = onnxruntime.InferenceSession(result.file)
    for batch in (1, 3):
        shape = (batch, 3, *(16 * side for side in grid))
        pixels = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        (actual,) = session.run(["dense"], {"pixels": pixels.numpy()})
        torch.testing.assert_close(torch.tensor(actual), student(pixels).dense, atol=1e-4, rtol=0)
    assert b"student.py" not in (out / "model.onnx").read_bytes()


def test_onnx_matches_torch_at_two_batch_sizes(run, tmp_path):
    check_onnx(run, tmp_path, (3, 4))
    with pytest.raises(AttncacheError, match="--out"):
        export_run(run, "onnx", tmp_path)
    with pytest.raises(AttncacheError, match="--grid"):
        export_run(run, "eva", grid=(3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["calibrated", "siglip", "mpvit"])
def test_onnx_of_every_other_student(images, tmp_path, recipe):
    if recipe == "mpvit":
        run = Path(__file__).parents[1] / "released/mpvit-v1.safetensors"
    else:
        calibrated = {"student.model": "vit_base_patch16_clip_224", "student.attention": recipe}
        overrides = save_siglip(tmp_path)[1] if recipe == "siglip" else calibrated
        run = train_run(images, tmp_path / "run", overrides, steps=1)
    check_onnx(run, tmp_path / "onnx", (6, 8))


def test_torch_export_has_dynamic_batch_and_can_be_saved(run, tmp_path):
    student, dynamic_shapes = load_student(run), [{0: torch.export.Dim("batch")}]
    program = torch.export.export(student, (PIXELS,), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, tmp_path / "student.pt2")
    loaded = torch.export.load(tmp_path / "student.pt2").module()
    pixels = PIXELS.repeat(2, 1, 1, 1)[:3]
    torch.testing.assert_close(loaded(pixels).dense, student(pixels).dense)


def test_stock_open_clip_loads_an_exported_siglip_with_its_tokenizer(images, tmp_path):
    original, overrides = save_siglip(tmp_path)
    run = train_run(images, tmp_path / "run", overrides, steps=1)
    directory = export_run(run, "open-clip").folder
    stock = open_clip.create_model(f"local-dir:{directory}").eval()
    torch.testing.assert_close(stock.encode_image(PIXELS), load_student(run).trunk(PIXELS))
    tokens = open_clip.get_tokenizer(f"local-dir:{directory}")("Two dogs.")
    assert tokens[0, :4].tolist() == [7, 8, 1, 0]
    torch.testing.assert_close(stock.encode_text(tokens), original.encode_text(tokens))
    assert load_student(directory).weights_sha256 == load_student(run).weights_sha256


def test_export_of_the_first_release_opens_and_gains_a_card(run, tmp_path):
    export_run(run, "eva", tmp_path)
    record = json.loads((tmp_path / "attncache.json").read_text())
    added = ("kind", "version", "mpvit", "grid", "trained_on")
    (tmp_path / "attncache.json").write_text(
        json.dumps({k: record[k] for k in record if k not in added})
    )
    for name in ("README.md", ".attncache-files.jsonl"):
        (tmp_path / name).unlink()
    before = read_all_files(tmp_path)
    assert load_student(tmp_path).get_provenance() == load_student(run).get_provenance()
    export_run(run, "eva", tmp_path)
    assert before.items() <= read_all_files(tmp_path).items()
    assert (tmp_path / "README.md").is_file()
