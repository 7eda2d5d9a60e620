import errno
import resource
import signal
from contextlib import contextmanager

import pytest

from attncache.core.io.files import AtomicFileWriter, remove_stale_temp_files, write_file_atomically
from attncache.core.io.outputs import OutputDirectory


@pytest.mark.parametrize("name", ["a.png", 230 * "a" + ".png", 255 * "a", 85 * "写"])
def test_any_valid_name_is_committed_and_its_stale_temp_file_removed(tmp_path, name):
    stale_writer = AtomicFileWriter(tmp_path / name)
    remove_stale_temp_files(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    write_file_atomically(tmp_path / name, b"content")
    remove_stale_temp_files(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: b"content"}
    stale_writer.discard_file()


def test_user_files_that_resemble_temp_files_are_not_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("attncache.core.io.files.REPLACEMENT_TIMEOUT_SECONDS", -1)
    names = {"notes.txt", ".notes.txt.old.draft", ".notes.redo"}
    for name in names:
        (tmp_path / name).touch()
    remove_stale_temp_files(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == names


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [2**10, 2**20])
def test_failed_write_names_its_path_and_leaves_no_file(tmp_path, size):
    with pytest.raises(OSError) as caught, limit_file_size(100):
        write_file_atomically(tmp_path / "model", bytes(size))
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / "model"))
    assert not list(tmp_path.iterdir())


def test_failed_manifest_write_names_output_path(tmp_path):
    with pytest.raises(OSError) as caught, limit_file_size(10):
        OutputDirectory(tmp_path).write_file("mask.png", b"small")
    assert caught.value.filename == str(tmp_path / "mask.png")
