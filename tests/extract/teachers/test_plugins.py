import sys

import pytest

from attncache import AttncacheError, extract_cache, train_student, verify_cache
from attncache.core.settings import TEACHER_KINDS
from attncache.extract.teachers.registry import TEACHERS

PACKAGE = """
import torch
from attncache.teachers import DenseTeacher, TeacherConfig

class ColourConfig(TeacherConfig):
    sharpness: float

class Colour(DenseTeacher):
    settings = ColourConfig

    def __init__(self, name, config, recipe, device):
        super().__init__(name, config, recipe, device)
        self.side, self.patch, self.sharpness = self.view.grid, 1, config.sharpness
        self.field = self.describe_attention(weights_sha256="", layers=[])

    def compute(self, inputs):
        colours = self.upload_canvases(inputs).flatten(1, 2) / 255
        return (-self.sharpness * torch.cdist(colours, colours)).softmax(-1)
"""


def test_settings_list_every_teacher_kind():
    assert set(TEACHER_KINDS) == set(TEACHERS)


def test_plugin_cache_is_usable_after_uninstalling(images, tmp_path, monkeypatch):
    site, cache = tmp_path / "site", tmp_path / "cache"
    (site / "colours-1.dist-info").mkdir(parents=True)
    (site / "colours.py").write_text(PACKAGE)
    (site / "colours-1.dist-info/METADATA").write_text("Name: colours\nVersion: 1\n")
    (site / "colours-1.dist-info/entry_points.txt").write_text(
        "[attncache.teachers]\ncolour = colours:Colour\n"
    )
    options = {"recipe": "quick-tiny", "overrides": {"teachers.colour.sharpness": 5}}
    with monkeypatch.context() as patch:
        patch.syspath_prepend(site)
        extract_cache(images, cache, teachers=["dino", "clip", "colour"], **options)
    del sys.modules["colours"]

    assert "sam" in extract_cache(images, cache, teachers=["sam"]).fields
    assert verify_cache(cache).ok
    assert train_student(cache, tmp_path / "run", source="colour", steps=1).source == "colour"
    with pytest.raises(AttncacheError, match=r"teachers\.colour.*dino, crops"):
        extract_cache(images, tmp_path / "other", teachers=["colour"], **options)


def test_dino_attention_and_variant_features_can_be_trained_on(images, tmp_path):
    dino = {"model": "vit_small_patch14_reg4_dinov2", "weights": "random"}
    dino["options"] = {"img_size": 42, "embed_dim": 16, "depth": 2, "num_heads": 2}
    overrides = {"teachers": {"dinoattn": dino | {"layers": [-1]}, "dino-small": dino}}
    names, cache = ["dino", "dino-small", "clip", "dinoattn"], tmp_path / "cache"
    extract_cache(images, cache, recipe="quick-tiny", overrides=overrides, teachers=names)
    options = {"source": "dinoattn", "steps": 1, "holdout": 2}
    default, other = (
        train_student(cache, tmp_path / name, overrides={"loss.features": name}, **options)
        for name in ("dino", "dino-small")
    )
    assert default.before["clip"] != other.before["clip"]
    assert "data.dino" not in other.identity
