"""Text towers against the libraries that publish them, and the query cache."""

import json

import open_clip
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import normalize

from attncache import AttncacheError, load_recipe
from attncache.models.prompts import compute_class_queries, fill_templates
from attncache.models.text import encode_prompts
from attncache.models.vit import Vit
from attncache.models.weights import init_random_weights
from tests.checkpoints import save_siglip

CPU = torch.device("cpu")
PROMPTS = ["A photo of a cat.", "two dogs"]
PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CONFIG = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 3, "width": 32, "head_width": 16},
    "text_cfg": {"width": 32, "heads": 2, "layers": 1},
}


def build_student_config(weights, model="vit_base_patch16_clip_224"):
    return load_recipe("tiny", {"student.model": model, "student.weights": weights}).student


@pytest.fixture
def clip(tmp_path):
    """A QuickGELU CLIP, saved in `tmp_path` as open_clip publishes it."""
    clip = open_clip.CLIP(**CONFIG).eval()
    for part in clip.children():
        init_random_weights(part)
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": CONFIG}))
    return clip


@pytest.fixture
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNCACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("attncache.core.io.weight_files.MIN_FILE_AGE_SECONDS", -1)
    return tmp_path / "home"


@pytest.mark.parametrize("wrapped", [False, True])
def test_both_towers_follow_quick_gelu_in_the_configuration(clip, tmp_path, wrapped):
    state = {f"net._orig_mod.{name}": value for name, value in clip.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    student = build_student_config(tmp_path / "last.ckpt" if wrapped else tmp_path)
    torch.testing.assert_close(Vit(student, "student", 16).trunk(PIXELS), clip.encode_image(PIXELS))
    expected = clip.encode_text(open_clip.tokenize(PROMPTS))
    torch.testing.assert_close(encode_prompts(student, PROMPTS, CPU), expected)


def test_both_towers_match_transformers_clip(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=sizes | {"num_hidden_layers": 1, "intermediate_size": 72},
        vision_config=sizes | {"num_hidden_layers": 3, "image_size": 32, "patch_size": 16},
        projection_dim=16,
    )
    reference = transformers.CLIPModel(config).eval()
    for part in reference.children():
        init_random_weights(part)
    reference.save_pretrained(tmp_path)
    expected, student = (
        reference(open_clip.tokenize(PROMPTS), PIXELS),
        build_student_config(tmp_path),
    )
    image = Vit(student, "student", 16).trunk(PIXELS)
    torch.testing.assert_close(normalize(image), expected.image_embeds)
    text = encode_prompts(student, PROMPTS, CPU)
    torch.testing.assert_close(normalize(text), expected.text_embeds)


def test_siglips_text_tower_and_tokenizer_match_open_clip(tmp_path):
    reference, settings = save_siglip(tmp_path)
    prompts = [*PROMPTS, "a cat " * 20]
    expected = reference.encode_text(open_clip.get_tokenizer(f"local-dir:{tmp_path}")(prompts))
    student = load_recipe("tiny", settings).student
    torch.testing.assert_close(encode_prompts(student, prompts, CPU), expected)


def test_each_name_is_embedded_once_per_tower_and_templates(
    clip, user_cache, tmp_path, monkeypatch
):
    student = build_student_config(tmp_path)

    def check_queries(names, templates="region"):
        tokens = [open_clip.tokenize(fill_templates(name, templates)) for name in names]
        expected = torch.stack([clip.encode_text(t, normalize=True).mean(0) for t in tokens])
        actual = compute_class_queries(student, names, templates, CPU)
        torch.testing.assert_close(actual, normalize(expected))
        return actual

    first = check_queries(["cat", "dog", "cat"])
    with monkeypatch.context() as patch:
        patch.delattr("attncache.models.prompts.read_text_tower")
        assert torch.equal(check_queries(["dog", "cat"]), first[1:])
    check_queries(["oven", "cat"])
    check_queries(["cat"], "plain")
    entries = list(user_cache.glob("prompts-*/*/*"))
    assert len(entries) == 4
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-4] + b"junk")
    check_queries(["cat"])

    clip.text_projection.data.neg_()
    save_file(clip.state_dict(), tmp_path / "open_clip_model.safetensors")
    check_queries(["cat"])
    monkeypatch.setenv("ATTNCACHE_HOME", str(tmp_path / "open_clip_config.json"))
    check_queries(["cat"])


def test_names_equal_after_truncation_are_rejected(user_cache):
    student, prefix = load_recipe("tiny").student, "sheet " * 80
    for name in ("red", "blue"):
        assert len(compute_class_queries(student, [prefix + name, "cat", "Cat"], "plain", CPU)) == 3
    with pytest.raises(AttncacheError, match=r"red'.*blue'.*\b77\b"):
        compute_class_queries(student, [prefix + "red", prefix + "blue"], "plain", CPU)
