import pytest

from attncache import AttncacheError
from attncache.core.io.outputs import OUTPUT_MANIFEST_FILE, OutputDirectory


def test_tracked_file_is_replaced_and_removed_by_later_command(tmp_path):
    OutputDirectory(tmp_path).write_file("a/b.txt", b"one")
    OutputDirectory(tmp_path).write_file("a/b.txt", b"two")
    assert (tmp_path / "a/b.txt").read_bytes() == b"two"
    OutputDirectory(tmp_path).remove_file("a/b.txt")
    assert not (tmp_path / "a/b.txt").exists()


@pytest.mark.parametrize("written_first", [False, True])
def test_untracked_or_edited_file_is_neither_replaced_nor_removed(tmp_path, written_first):
    outputs = OutputDirectory(tmp_path)
    if written_first:
        outputs.write_file("b.txt", b"generated")
    (tmp_path / "b.txt").write_bytes(b"user data")
    with pytest.raises(AttncacheError, match=r"b\.txt"):
        outputs.write_file("b.txt", b"generated")
    outputs.remove_file("b.txt")
    assert (tmp_path / "b.txt").read_bytes() == b"user data"


def test_truncated_manifest_line_loses_no_later_entry(tmp_path):
    (tmp_path / OUTPUT_MANIFEST_FILE).write_bytes(b'\n["a.txt", "12')
    OutputDirectory(tmp_path).write_file("b.txt", b"one")
    assert OutputDirectory(tmp_path).is_tracked_file("b.txt")
