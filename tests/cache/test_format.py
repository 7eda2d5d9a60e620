import hashlib
import io
import shutil

import numpy as np
import pytest
import zarr

from attncache import (
    AttncacheError,
    cache_info,
    convert_cache,
    extract_cache,
    load_recipe,
    open_cache,
    repair_cache,
    train_student,
    verify_cache,
)
from attncache.cache import codec
from attncache.cache.formats import SourceImageInfo
from attncache.cache.manifest import CacheField
from attncache.cache.shard import ABSENT_CHUNK, ShardWriter
from attncache.cache.storage.factory import open_store
from attncache.cache.writer import StorageOptions, add_images, create_cache, declare_field
from attncache.core.errors import CorruptShardError, NewerFormatError
from attncache.core.io.checked_json import decode_checked_json, encode_checked_json
from attncache.extract.teachers.dino import DinoConfig, DinoTeacher
from tests.checkpoints import TINY_RECIPE, save_vit
from tests.support import make_image, read_all_files, write_images

SOURCE_INFOS = [SourceImageInfo("a", "1", 1, 1), SourceImageInfo("b", "2", 1, 1)]


def create_empty_shard(path, shape, dtype="float16"):
    """Create an empty cache of two images, and return the `ShardRef` of its field `x`."""
    header = StorageOptions(shard_size=2).build_header(load_recipe("tiny"))
    cache = add_images(create_cache(open_store(path), header), ["a", "b"])
    field = CacheField(name="x", kind="features", dtype=dtype, shape=shape, recipe={}, details={})
    declare_field(cache, field)
    return cache.get_shard_ref(field, 0)


def test_stock_zarr_reads_every_field(cache):
    sam = zarr.open_array(cache.path / "sam", mode="r")
    assert (sam.shape, sam.dtype) == ((7, 16, 16), np.float16)
    for name, field in cache.fields.items():
        array = zarr.open_array(cache.path / name, mode="r")[:]
        for image_id, entry in zip(cache.ids, array, strict=True):
            entry = np.load(io.BytesIO(entry)) if field.ragged else entry
            np.testing.assert_array_equal(entry, cache.read(name, image_id), strict=True)
            if field.kind == "attention":
                np.testing.assert_allclose(entry.sum(1, dtype=np.float32), 1, atol=1e-3)


def test_stock_zarr_reads_added_images_and_nan_in_skipped_rows(images_copy, cache_copy):
    write_images(images_copy, [8])
    (images_copy / "07.png").touch()
    cache = extract_cache(images_copy, cache_copy, teachers=["sam"], skip_broken=True)
    sam = zarr.open_array(cache_copy / "sam", mode="r")
    assert (len(cache), sam.shape[0], cache.row("08.png")) == (8, 11, 10)
    assert np.isnan(sam[7:10]).all()
    np.testing.assert_array_equal(sam[10], cache.read("sam", "08.png"))


@pytest.mark.parametrize(
    ("shape", "arrays"),
    [
        ((3,), [np.zeros(3, "f2"), np.float16([6e-8, 65504, -1])]),
        ((None, 2), [np.zeros((0, 2), "f2"), np.ones((5000, 2), "f2")]),
        ((None, None), [np.zeros((1, 1), "u1"), np.asarray(make_image(0))[..., 0].T]),
    ],
)
def test_zeros_and_ragged_arrays_round_trip(tmp_path, shape, arrays):
    writer = ShardWriter(create_empty_shard(tmp_path, shape, arrays[0].dtype.name))
    for slot, array in enumerate(arrays):
        writer.add_chunk(
            slot, SOURCE_INFOS[slot], codec.encode_chunk(writer.shard_ref.field, array)
        )
    writer.commit_shard(SOURCE_INFOS)
    for image_id, array in zip("ab", arrays, strict=True):
        np.testing.assert_array_equal(open_cache(tmp_path).read("x", image_id), array, strict=True)


def test_two_writers_of_one_shard_cannot_mix(tmp_path):
    shard_ref = create_empty_shard(tmp_path, (1,))
    writers = [ShardWriter(shard_ref) for _ in range(2)]
    for slot in range(2):
        for value, writer in enumerate(writers):
            writer.add_chunk(
                slot, SOURCE_INFOS[slot], codec.encode_chunk(shard_ref.field, np.array([value]))
            )
    assert [writer.commit_shard(SOURCE_INFOS) for writer in reversed(writers)] == [True, False]
    assert [open_cache(tmp_path).read("x", image_id).item() for image_id in "ab"] == [1, 1]
    assert not list(tmp_path.rglob(".*"))


def test_incomplete_shard_cannot_be_committed(tmp_path):
    writer = ShardWriter(create_empty_shard(tmp_path, (1,)))
    with pytest.raises(ValueError, match=r"slots.*\[0, 1\]"):
        writer.commit_shard(SOURCE_INFOS)
    writer.discard_shard()


def test_missing_shard_raises(cache_copy):
    (cache_copy / "sam/c.1.0.0").unlink()
    with pytest.raises(AttncacheError, match=r"c\.1\.0\.0.*attncache extract"):
        open_cache(cache_copy).read("sam", "04.png")
    assert cache_info(cache_copy).fields["sam"].missing_shards == [1]


def test_chunk_missing_from_index_raises(cache_copy):
    path = cache_copy / "sam/c.1.0.0"
    content = path.read_bytes()
    index = np.frombuffer(content[-52:-4], "<u8").reshape(3, 2).copy()
    index[1] = ABSENT_CHUNK
    path.write_bytes(content[:-52] + codec.append_checksum(index.tobytes()))
    assert np.isnan(zarr.open_array(cache_copy / "sam", mode="r")[4]).all()
    with pytest.raises(CorruptShardError, match=r"c\.1\.0\.0.*slots \[1\]"):
        open_cache(cache_copy).read("sam", "04.png")


@pytest.mark.parametrize(
    ("other", "key"), [("sam/c.0.0.0", "shard=0"), ("sd/c.1.0.0", "fingerprint=")]
)
def test_misplaced_shard_raises(cache_copy, other, key):
    shutil.copy(cache_copy / other, cache_copy / "sam/c.1.0.0")
    with pytest.raises(CorruptShardError, match=key):
        open_cache(cache_copy).read("sam", "04.png")


def test_shard_from_other_source_files_raises(images_copy, cache_copy, tmp_path):
    make_image(99).save(images_copy / "04.png")
    extract_cache(images_copy, tmp_path / "other", recipe="tiny", teachers=["sam"], shard_size=3)
    shutil.copy(tmp_path / "other/sam/c.1.0.0", cache_copy / "sam")
    with pytest.raises(CorruptShardError, match=r"sam/c\.1\.0\.0.* image\b"):
        open_cache(cache_copy).read("sam", "04.png")


@pytest.mark.parametrize(
    "name", ["sam/c.1.0.0", "image/c.1", "manifest.json", "ids/0.json", "sam/field.json"]
)
def test_bit_flips_and_truncation_are_always_detected(cache, cache_copy, name):
    for copy in list(cache_copy.rglob("*.copy.json")):
        copy.unlink()
    content, rng = (cache_copy / name).read_bytes(), np.random.default_rng(0)
    error_count = 0
    for trial in range(120):
        modified, offset = bytearray(content), rng.integers(len(content))
        modified[offset] ^= 1 << rng.integers(8)
        (cache_copy / name).write_bytes(modified if trial % 3 else content[:offset])
        try:
            reopened = open_cache(cache_copy)
            for field, image_id in ((f, i) for f in ("sam", "image") for i in cache.ids):
                assert np.array_equal(reopened.read(field, image_id), cache.read(field, image_id))
        except AttncacheError:
            error_count += 1
    assert error_count == 120


def update_document(path, **changes):
    path.write_bytes(encode_checked_json(decode_checked_json(path.read_bytes()) | changes))


def test_document_checksum_covers_subsequent_lines(cache):
    _, line, rest = (cache.path / "manifest.json").read_bytes().split(b"\n", 2)
    assert line.decode() == f' "checksum": "{hashlib.sha256(rest).hexdigest()}",'


def test_newer_format_version_raises(cache_copy):
    update_document(cache_copy / "manifest.json", version=2)
    with pytest.raises(NewerFormatError, match=r"manifest\.json.*version.2"):
        open_cache(cache_copy)


def test_newer_field_or_setting_does_not_block_other_fields(cache, cache_copy, tmp_path):
    recipe = cache.header.recipe
    update_document(
        cache_copy / "manifest.json", recipe=recipe | {"train": recipe["train"] | {"ema": 0.9}}
    )
    update_document(cache_copy / "sd/field.json", kind="from-the-future")
    assert train_student(cache_copy, tmp_path / "run", source="sam").steps == 6
    with pytest.raises(AttncacheError, match=r"sd/field\.json"):
        train_student(cache_copy, tmp_path / "other", source="sd")


def test_new_unset_setting_does_not_change_field_identity(images, cache_copy, monkeypatch):
    class ExtendedDinoConfig(DinoConfig):
        added_later: int | None = None

    monkeypatch.setattr(DinoTeacher, "settings", ExtendedDinoConfig)
    before = read_all_files(cache_copy)
    (cache_copy / "dino/c.1.0.0").unlink()
    extract_cache(images, cache_copy, teachers=["dino"])
    assert read_all_files(cache_copy) == before


def test_stale_writer_does_not_shrink_zarr_arrays(images_copy, cache_copy):
    stale = open_cache(cache_copy)
    extract_cache(write_images(images_copy, [7]), cache_copy, teachers=["sam"])
    declare_field(stale, stale.get_field("sam"))
    assert zarr.open_array(cache_copy / "sam", mode="r").shape[0] == 10


def test_reading_writes_nothing(cache_copy):
    before = read_all_files(cache_copy)
    assert cache_info(cache_copy).images == 7
    open_cache(cache_copy).read("dino", "00.png")
    assert read_all_files(cache_copy) == before


def test_extension_preserves_user_attributes_and_edited_documents(images_copy, cache_copy):
    zarr.open_array(cache_copy / "sam", mode="r+").attrs["note"] = "mine"
    assert verify_cache(cache_copy).ok
    (cache_copy / "sam/field.json").write_text("edited")
    extract_cache(write_images(images_copy, [7]), cache_copy, teachers=["sam"])
    sam = zarr.open_array(cache_copy / "sam", mode="r")
    assert (sam.shape[0], dict(sam.attrs)) == (10, {"note": "mine"})
    assert (cache_copy / "sam/field.json").read_text() == "edited"


@pytest.mark.parametrize("edit", [('"NaN"', "0"), ('"zstd"', '"unknown"'), ("{", "")])
def test_modified_zarr_metadata_is_replaced_only_by_repair(images, cache, cache_copy, edit):
    path = cache_copy / "sam/zarr.json"
    path.write_text(path.read_text().replace(*edit))
    before = read_all_files(cache_copy)
    with pytest.raises(AttncacheError, match=r"sam/zarr\.json"):
        extract_cache(images, cache_copy, teachers=["dino"])
    assert read_all_files(cache_copy) == before
    assert [item.file for item in repair_cache(cache_copy).repaired] == ["sam/zarr.json"]
    assert read_all_files(cache_copy) == read_all_files(cache.path)


def test_directory_with_foreign_manifest_is_not_modified(images, cache, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for write, source in ((extract_cache, images), (convert_cache, cache.path)):
        with pytest.raises(AttncacheError, match=rf"{tmp_path.name} .*manifest\.json"):
            write(source, tmp_path)
    assert read_all_files(tmp_path) == {"manifest.json": b"{}"}


def test_local_weight_paths_are_redacted_and_restored(images, tmp_path):
    weights = save_vit(tmp_path / "dino.safetensors", TINY_RECIPE.teachers["dino"])
    options = {"teachers": ["dino"], "overrides": {"teachers.dino.weights": weights}}
    cache = extract_cache(images, tmp_path / "a", recipe="tiny", limit=1, **options)
    copy = convert_cache(cache.path, tmp_path / "b", format="webdataset")
    for content in (*read_all_files(cache.path).values(), *read_all_files(copy.path).values()):
        assert tmp_path.name.encode() not in content
    assert verify_cache(copy.path, recompute=1, images=images).ok
