import errno
import os
from pathlib import Path

import pytest

from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import exists, is_dir, is_file


def test_predicates_match_pathlib_on_working_storage(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "link").symlink_to("file")
    for name in (".", "file", "link", "loop", "absent", "file/below", "nul\0"):
        path = tmp_path / name
        expected = path.exists(), path.is_file(), path.is_dir()
        assert (exists(path), is_file(path), is_dir(path)) == expected, name


def test_file_is_not_replaced_when_stat_fails(tmp_path, monkeypatch):
    user_file, stat = tmp_path / "report.html", os.stat
    user_file.write_text("my notes")

    def raise_stale_handle(path, **options):
        if Path(path) == user_file:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", raise_stale_handle)
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        OutputDirectory(tmp_path).write_file(user_file.name, b"a report")
    assert user_file.read_text() == "my notes"
