import pytest
import torch
from safetensors.torch import load_file, save_file

from attncache.extract.teachers.sd_models import load_diffusion
from tests.checkpoints import save_diffusion


@pytest.mark.usefixtures("offline")
def test_fp16_variant_matches_fp32_files_of_same_values(tmp_path, monkeypatch):
    files = list(save_diffusion(tmp_path).glob("*/*.safetensors"))
    for path in files:
        fp16_state = {name: value.half() for name, value in load_file(path).items()}
        save_file(fp16_state, path.with_suffix(".fp16.safetensors"))
        save_file({name: value.float() for name, value in fp16_state.items()}, path)
    expected = load_diffusion(str(tmp_path), {}, "teachers.sd").sha256
    for path in files:
        path.unlink()
    monkeypatch.setattr("attncache.models.weights.snapshot_download", lambda *_, **__: tmp_path)
    for source in (str(tmp_path), "hf:owner/sd"):
        actual = load_diffusion(source, {}, "teachers.sd")
        assert (actual.sha256, actual.unet.dtype) == (expected, torch.float32)
