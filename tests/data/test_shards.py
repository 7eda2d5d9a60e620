import hashlib
import io
import tarfile

import numpy as np
import pytest
import webdataset

from attncache import AttncacheError, extract_cache
from attncache.data.collection import find_images, image_exists
from attncache.data.image import hash_file
from tests.support import make_image


def encode_jpeg(seed):
    file = io.BytesIO()
    make_image(seed, (40, 30)).save(file, "JPEG")
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def test_shard_cache_matches_unpacked_image_cache(tmp_path, caplog):
    (tmp_path / "shards").mkdir(), (tmp_path / "unpacked").mkdir()
    for shard in range(2):
        (tmp_path / f"shards/{shard:05}.parquet").touch()
        with webdataset.TarWriter(str(tmp_path / f"shards/{shard:05}.tar")) as writer:
            for n in (2 * shard, 2 * shard + 1):
                writer.write(
                    {"__key__": f"{n:09}", "jpg": encode_jpeg(n), "txt": "a", "seg.png": b""}
                )
                (tmp_path / f"unpacked/{n}.jpg").write_bytes(encode_jpeg(n))
    packed, unpacked = (
        extract_cache(tmp_path / name, tmp_path / f"{name}-cache", recipe="tiny", teachers=["dino"])
        for name in ("shards", "unpacked")
    )
    assert list(packed.ids) == [f"{n // 2:05}.tar/{n:09}.jpg" for n in range(4)]
    assert "10 files (4 .png, 4 .txt, 2 .parquet)" in caplog.text
    for packed_id, unpacked_id in zip(packed.ids, unpacked.ids, strict=True):
        np.testing.assert_array_equal(
            packed.read("dino", packed_id), unpacked.read("dino", unpacked_id)
        )
    assert find_images(tmp_path / "shards/00001.tar").ids == list(packed.ids)[2:]


def test_member_index_handles_long_names_and_rewritten_shards(tmp_path):
    shard, long = tmp_path / "0.TAR", "写真/" + "x" * 150 + ".v1.JPG"
    write_tar(shard, [("./a.jpg", b"a"), (long, b"long"), ("._a.jpg", b""), ("a_mask.png", b"")])
    assert find_images(shard).ids == ["0.TAR/a.jpg", f"0.TAR/{long}"]
    assert hash_file(shard / long) == hashlib.sha256(b"long").hexdigest()
    write_tar(shard, [("b.jpg", bytes(20_000))])
    assert image_exists(shard / "b.jpg")
    assert not image_exists(shard / "a.jpg")
    assert hash_file(shard / "a.jpg") is None


@pytest.mark.parametrize(
    ("second", "byte_count", "pattern"),
    [
        ("a.jpg", None, " a.jpg"),
        ("../b.jpg", None, r"\.\./b\.jpg"),
        ("b.jpg", 1024, "tar file"),
        ("b.jpg", 1100, "tar file"),
        ("b.jpg", 1540, "tar file"),
    ],
)
def test_invalid_shard_is_rejected(tmp_path, second, byte_count, pattern):
    write_tar(tmp_path / "0.tar", [("a.jpg", b"a"), (second, b"b" * 100)])
    (tmp_path / "0.tar").write_bytes((tmp_path / "0.tar").read_bytes()[:byte_count])
    with pytest.raises(AttncacheError, match=rf"0\.tar.*{pattern}"):
        find_images(tmp_path)
