import json
from types import SimpleNamespace

import pytest
import timm
from huggingface_hub.errors import LocalEntryNotFoundError

from attncache import AttncacheError, load_recipe
from attncache.core.activation import get_default_activation
from attncache.core.io.weight_files import (
    REVISIONS,
    get_file_signature,
    resolve_weight_files,
    wrap_weight_errors,
)

SAM = "facebook/sam-vit-base"
GELU_MODEL, QUICK_MODEL = "vit_base_patch16_clip_224", "vit_base_patch16_clip_quickgelu_224"


@pytest.fixture
def hub(monkeypatch, offline):
    """A mock hub keyed by (name, revision), which raises for other files as the client does."""
    hub = SimpleNamespace(on_disk={}, online={}, status=403, requests=[])

    def download_file(repository, name, revision, local_files_only):
        files = hub.on_disk if local_files_only else hub.online
        if not local_files_only:
            hub.requests.append((name, revision))
        if (name, revision) in files:
            return files[name, revision]
        cause = OSError(f"status {hub.status}" if hub.status else "timed out")
        if hub.status and not local_files_only:
            cause.response = SimpleNamespace(status_code=hub.status)
        raise LocalEntryNotFoundError("Please check your connection.") from cause

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    return hub


def test_default_models_are_pinned_and_cached_copy_needs_no_request(hub):
    pinned = ("model.safetensors", REVISIONS[SAM])
    hub.online = {pinned: "pinned", ("model.safetensors", "v2"): "named"}
    assert resolve_weight_files(f"hf:{SAM}")[0].name == "pinned"
    assert resolve_weight_files(f"hf:{SAM}@v2")[0].name == "named"
    hub.requests.clear()
    hub.on_disk = {("model.safetensors", None): "earlier"}
    assert resolve_weight_files(f"hf:{SAM}")[0].name == "earlier"
    hub.on_disk[pinned] = "pinned"
    assert resolve_weight_files(f"hf:{SAM}")[0].name == "pinned"
    assert not hub.requests


@pytest.mark.parametrize(
    ("status", "message", "error_type"),
    [
        (403, "403", FileNotFoundError),
        (503, "503", ConnectionError),
        (None, "timed out", ConnectionError),
    ],
)
def test_hub_error_reports_its_cause(hub, status, message, error_type):
    hub.status = status
    with (
        pytest.raises(AttncacheError, match=f"student.weights.*{message}") as caught,
        wrap_weight_errors("hf:a/b", "student"),
    ):
        resolve_weight_files("hf:a/b")
    assert isinstance(caught.value.__cause__, error_type)
    assert "connection" not in str(caught.value)


def test_cached_404_needs_no_request(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, revision = tmp_path / "models--facebook--sam-vit-base", REVISIONS[SAM]
    for name in ("snapshots", ".no_exist"):
        (repository / name / revision).mkdir(parents=True)
    (repository / ".no_exist" / revision / "model.safetensors").touch()
    hub.status, hub.on_disk = None, {("open_clip_model.safetensors", revision): "cached"}
    assert resolve_weight_files(f"hf:{SAM}")[0].name == "cached"
    assert not hub.requests


def test_new_file_has_no_signature(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors").write_text("a")
    monkeypatch.setattr("attncache.core.io.weight_files.MIN_FILE_AGE_SECONDS", 3600)
    assert get_file_signature(resolve_weight_files(str(tmp_path))) is None


def load_activation(model, weights, *extra_overrides, **options):
    overrides = [f"student.model={model}", f"student.weights={weights}", *extra_overrides]
    student = load_recipe("tiny", overrides, **options).student
    return get_default_activation(student.model, student.options)


def test_timm_clip_activations_match_timm_notes(offline):
    for name in timm.list_pretrained("vit_*_clip_[0-9]*"):
        notes = " ".join(timm.get_pretrained_cfg(name).notes or ())
        unnoted = name == f"{GELU_MODEL}.dfn2b"  # QuickGELU in open_clip, which trained it
        native = "quick_gelu" if "natively QuickGELU" in notes or unnoted else "gelu"
        for source in (f"timm:{name}", f"hf:timm/{name}/open_clip_model.safetensors", "clip.pt"):
            assert load_activation(name, source) == native, (name, source)


@pytest.mark.parametrize(
    ("file", "content", "native"),
    [
        ("open_clip_config.json", {"model_cfg": {"quick_gelu": True}}, "quick_gelu"),
        ("open_clip_config.json", {"model_cfg": {"embed_dim": 8}}, "gelu"),
        ("config.json", {"model_type": "clip", "vision_config": {}}, "quick_gelu"),
        ("config.json", {"model_type": "clip_vision_model", "hidden_act": "gelu"}, "gelu"),
    ],
)
def test_config_file_overrides_name_but_not_setting(hub, tmp_path, file, content, native):
    (tmp_path / file).write_text(json.dumps(content))
    hub.online = {(file, None): tmp_path / file}
    for source in (tmp_path, tmp_path / "clip.pt", "hf:owner/clip"):
        assert load_activation(GELU_MODEL, source) == load_activation(QUICK_MODEL, source) == native
    for chosen in ("gelu", "quick_gelu"):
        assert (
            load_activation(GELU_MODEL, tmp_path, f"student.options.act_layer={chosen}") == chosen
        )


def test_cache_with_wrong_activation_retains_it_and_warns_once(caplog):
    overrides = {"student.model": GELU_MODEL, "student.weights": f"timm:{GELU_MODEL}.openai"}
    correct = load_recipe("tiny", overrides)
    wrong = load_recipe("tiny", overrides | {"student.options.act_layer": "gelu"})
    assert wrong.student.options == load_recipe("tiny").student.options
    assert wrong.student.get_frozen_settings() != correct.student.get_frozen_settings()
    assert load_recipe(wrong) == wrong
    assert load_recipe("tiny", overrides, base=correct.to_dict()) == correct
    assert not caplog.text
    assert load_recipe("tiny", overrides, base=wrong.to_dict()) == wrong
    assert load_recipe(base=wrong.to_dict()) == wrong
    assert caplog.text.count("student.weights") == 1
