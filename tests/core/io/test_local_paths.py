import json

import pytest

from attncache import load_recipe
from attncache.core.io import local_paths
from attncache.core.io.local_paths import redact_paths, restore_paths
from attncache.core.io.user_cache import read_cache_entry, write_cache_entry

RECORD = {
    "student": {"weights": "/home/alice/clip@2.pt"},
    "teachers": {"sam": {"weights": "hf:owner/name@v2"}, "sd": {"weights": "random"}},
    "origin": {"run": "/home/alice/runs/sam", "original": None},
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNCACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(local_paths, "_memory_entries", {})
    return tmp_path / "home"


def test_paths_are_redacted_and_restored_only_for_their_owner(monkeypatch, tmp_path):
    redacted = redact_paths(RECORD)
    assert "alice" not in json.dumps(redacted)
    assert redacted["student"]["weights"].startswith("local:clip@2.pt@")
    assert redact_paths(RECORD) == redact_paths(redacted) == redacted
    assert restore_paths(redacted) == restore_paths(RECORD) == RECORD
    overrides = {"student.weights": redacted["student"]["weights"]}
    assert load_recipe("tiny", overrides).student.weights == RECORD["student"]["weights"]

    monkeypatch.setenv("ATTNCACHE_HOME", str(tmp_path / "another user"))
    assert restore_paths(redacted) == redacted != redact_paths(RECORD)


def test_unwritable_user_cache_falls_back_to_memory(home, caplog):
    home.write_text("not a directory")
    assert restore_paths(redact_paths(RECORD)) == RECORD
    assert "ATTNCACHE_HOME" in caplog.text


def test_corrupt_or_renamed_entry_reads_as_absent(home):
    assert write_cache_entry("a", b"value")
    assert read_cache_entry("a") == b"value"
    (home / "b").write_bytes((home / "a").read_bytes())
    (home / "a").write_bytes((home / "a").read_bytes()[:-1])
    assert read_cache_entry("a") is read_cache_entry("b") is read_cache_entry("c") is None
