import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from attncache import AttncacheError
from attncache.core.errors import NewerFormatError
from attncache.runs.run_directory import find_runs, read_run
from attncache.runs.serialization import (
    CorruptModelError,
    ModelRecord,
    find_saved_model,
    open_saved_model,
    serialize_model,
)
from tests.support import flip_bit

RELEASED = Path(__file__).parents[1] / "released"
KINDS = {
    "model-v1.safetensors": "student",
    "mpvit-v1.safetensors": "student",
    "run-v1/checkpoints/step-000000002.safetensors": "student",
    "segfix-v1.safetensors": "segfix",
    "primer-v1.safetensors": "prime",
    "focus-v1.safetensors": "focus",
}
STATE = {"weight": torch.arange(4.0)}


def write_model(path, **record):
    path.write_bytes(serialize_model(STATE, ModelRecord(kind="student", source="sam", **record)))
    return path


@pytest.mark.parametrize(("name", "kind"), KINDS.items())
def test_released_file_opens_only_as_its_kind(name, kind):
    saved = open_saved_model(RELEASED / name, kind)
    torch.testing.assert_close(saved.read_tensors(), load_file(RELEASED / name), rtol=0, atol=0)
    assert not saved.trained_on
    for other in set(KINDS.values()) - {kind}:
        command = "train" if other == "student" else f"{other} train"
        with pytest.raises(AttncacheError, match=f"{name}.*`attncache {command}`"):
            open_saved_model(RELEASED / name, other)


def test_released_run_directory_supplies_random_weights_flag(trained_run, tmp_path):
    """The first release's files recorded only the source of the student's weights."""
    real = {"student": {"weights": "hf:some/model"}}
    assert not find_saved_model(write_model(tmp_path / "alone", **real)).random_weights
    unfinished = shutil.copytree(RELEASED / "run-v1", tmp_path / "unfinished")
    assert find_saved_model(
        write_model(unfinished / "checkpoints/step.safetensors", **real)
    ).random_weights
    run = shutil.copytree(trained_run, tmp_path / "run")
    write_model(run / "model.safetensors", **real)
    summary = json.loads((run / "summary.json").read_text())
    for random in (True, False):
        (run / "summary.json").write_text(json.dumps(summary | {"random_weights": random}))
        assert find_saved_model(run).random_weights == random


def test_local_weights_path_is_redacted_and_restored(tmp_path):
    student = {"weights": str(tmp_path / "clip.safetensors")}
    path = write_model(tmp_path / "model", student=student)
    assert tmp_path.name.encode() not in path.read_bytes()
    assert find_saved_model(path).settings == {"student": student}


def test_invalid_models_raise_distinct_errors(tmp_path):
    save_file(STATE, tmp_path / "model.safetensors")
    (tmp_path / "recipe.json").write_text("{}")
    flip_bit(write_model(tmp_path / "corrupt"), -1)
    assert find_saved_model(tmp_path) is None
    cases = {
        tmp_path: (AttncacheError, "student.*attncache train"),
        tmp_path / "nowhere": (AttncacheError, "nowhere.*exist"),
        tmp_path / "corrupt": (CorruptModelError, "corrupt"),
        write_model(tmp_path / "later", version=2): (NewerFormatError, "version 2"),
        RELEASED / "run-v1": (AttncacheError, "run-v1.*checkpoint"),
    }
    for path, (error_type, pattern) in cases.items():
        with pytest.raises(error_type, match=pattern):
            open_saved_model(path, "student").read_tensors()


def test_find_runs_filters_by_kind_through_symlinks_and_released_summaries(trained_run, tmp_path):
    (tmp_path / "linked").symlink_to(trained_run)
    summary = json.loads((trained_run / "summary.json").read_text())
    for added in ("kind", "precision", "validation", "extraction_seconds"):
        del summary[added]
    for source in ("blur", "focus"):
        (tmp_path / source).mkdir()
        (tmp_path / source / "summary.json").write_text(json.dumps(summary | {"source": source}))
    assert [run.source for run in find_runs(tmp_path)] == ["blur", "sam"]
    assert [run.path.name for run in find_runs(tmp_path, "focus")] == ["focus"]
    assert read_run(trained_run).read_term_names() == ["context", "content", "region"]
