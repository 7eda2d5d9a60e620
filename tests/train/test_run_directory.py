"""Training never replaces or deletes a file that it did not write, or that was edited."""

import re
import shutil

import pytest

from attncache import AttncacheError
from attncache.core.io.outputs import OUTPUT_MANIFEST_FILE
from tests.ranks import assert_same_run, hook_train_steps
from tests.support import flip_bit, read_all_files
from tests.train import toy

EVERY_STEP = {"checkpoint_minutes": 0}
USER_CONTENT = b'{"step": 5, "mine": true}\n'


def write_user_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(USER_CONTENT)


def assert_refused(out, message, **options):
    before = read_all_files(out)
    with pytest.raises(AttncacheError, match=message):
        toy.run_toy_task(out, **options)
    assert read_all_files(out) == before


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    toy.run_toy_task(out)
    return out


@pytest.mark.parametrize(
    "name",
    [
        "identity.json",
        "summary.json",
        "model.safetensors",
        "metrics.jsonl",
        "checkpoints/step-1000.safetensors",
        "checkpoints/step-000001000.safetensors",
        "tensorboard/events.out.tfevents.1",
    ],
)
def test_matching_file_names_do_not_identify_a_run(tmp_path, name):
    write_user_files(tmp_path, "recipe.json", name)
    assert_refused(tmp_path, re.escape(str(tmp_path)))


@pytest.mark.parametrize("name", ["model.safetensors", "metrics.jsonl"])
def test_untracked_file_blocks_resume(uninterrupted, tmp_path, name):
    toy.interrupt_toy_task(2, tmp_path)
    write_user_files(tmp_path, name)
    assert_refused(tmp_path, name)
    (tmp_path / name).unlink()
    toy.run_toy_task(tmp_path)
    assert (
        read_all_files(tmp_path)["model.safetensors"]
        == read_all_files(uninterrupted)["model.safetensors"]
    )


def test_resume_preserves_untracked_and_edited_files(uninterrupted, tmp_path):
    toy.interrupt_toy_task(3, tmp_path, EVERY_STEP)
    newest = tmp_path / "checkpoints/step-000000003.safetensors"
    shutil.copy(newest, tmp_path / "checkpoints/step-3-best.safetensors")
    flip_bit(newest, -1)
    names = ["recipe.json", "checkpoints/step-1000.safetensors", "tensorboard/notes.txt"]
    write_user_files(tmp_path, *names, "checkpoints/step-000001000.safetensors")
    before = read_all_files(tmp_path)
    toy.run_toy_task(tmp_path, EVERY_STEP)
    assert_same_run(tmp_path, uninterrupted)
    after = read_all_files(tmp_path)
    assert [after[name] for name in names] == [USER_CONTENT] * 3
    del before["checkpoints/step-000000002.safetensors"]
    old, new = (sorted(v for k, v in c.items() if "checkpoints" in k) for c in (before, after))
    assert old == new


def test_run_without_summary_keeps_its_model(uninterrupted, tmp_path):
    out = shutil.copytree(uninterrupted, tmp_path / "run")
    (out / "summary.json").unlink()
    assert_refused(out, "source: recorded 'toy'", source="other")
    toy.run_toy_task(out)
    assert_same_run(out, uninterrupted)
    (out / "summary.json").unlink()
    flip_bit(out / "model.safetensors", -1)
    assert_refused(out, r"model\.safetensors")


def test_concurrently_created_model_is_preserved(uninterrupted, tmp_path):
    with (
        hook_train_steps(lambda *_: write_user_files(tmp_path, "model.safetensors")),
        pytest.raises(AttncacheError, match=r"model\.safetensors"),
    ):
        toy.run_toy_task(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == USER_CONTENT
    (tmp_path / "model.safetensors").unlink()
    with hook_train_steps(lambda *_: pytest.fail("A step was taken again.")):
        toy.run_toy_task(tmp_path)
    assert_same_run(tmp_path, uninterrupted)


@pytest.mark.parametrize("lost", [OUTPUT_MANIFEST_FILE, "identity.json", "recipe.json"])
def test_checkpoints_suffice_to_resume(uninterrupted, tmp_path, lost):
    toy.interrupt_toy_task(2, tmp_path)
    (tmp_path / lost).unlink()
    assert_refused(tmp_path, "source: recorded 'toy'", source="other")
    toy.run_toy_task(tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def test_run_without_checkpoint_accepts_new_settings(uninterrupted, tmp_path):
    with pytest.raises(ZeroDivisionError):
        toy.run_toy_task(tmp_path, {"lr": 5.0}, on_log=lambda _: 1 / 0)
    toy.run_toy_task(tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def test_released_run_without_checkpoint_resumes(tmp_path):
    with pytest.raises(ZeroDivisionError):
        toy.run_toy_task(tmp_path, {"warmup_steps": 1000}, on_log=lambda _: 1 / 0)
    (tmp_path / OUTPUT_MANIFEST_FILE).unlink()
    assert toy.run_toy_task(tmp_path).identity["train.warmup_steps"] == 1000
