import json
import tracemalloc
import zipfile

import pytest

from attncache import AttncacheError
from attncache.data.collection import find_images

NAMES = ["a.b.c.JPG", "naïve 写真.png", "one/x.jpeg", "two/x.jpeg"]


@pytest.fixture
def root(tmp_path):
    for name in [*NAMES, "notes.txt", "._a.jpg", ".hidden/y.png"]:
        (tmp_path / "root" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "root" / name).touch()
    return tmp_path / "root"


def test_directory_scan_is_sorted_despite_symlink_loop(root):
    (root / "one" / "loop").symlink_to(root)
    assert find_images(root).ids == NAMES
    assert find_images(root, limit=2).ids == NAMES[:2]
    assert find_images(root / "one", image_root=root).ids[-1] == "one/x.jpeg"


@pytest.mark.parametrize(
    "format_list",
    [
        lambda root: "\n".join(NAMES),
        lambda root: "\ufeff" + "\r\n\r\n".join(NAMES) + "\r\n",
        lambda root: "\n".join(f"  ./{name} " for name in NAMES),
        lambda root: "\n".join(f'"{name}"'.replace("/", "\\") for name in NAMES),
        lambda root: "\n".join(str(root / name) for name in NAMES),
    ],
)
def test_path_list_variants_give_same_ids(root, format_list):
    (root / "list.txt").write_bytes(format_list(root).encode())
    assert find_images(root / "list.txt").ids == NAMES


def test_absolute_paths_default_to_common_parent_as_root(root, tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "all").write_text("\n".join(str(root / name) for name in NAMES))
    collection = find_images(tmp_path / "lists" / "all")
    assert (collection.root, collection.ids) == (root, NAMES)


def test_json_suffix_selects_coco_or_lvis_reader(root):
    records = [
        {"file_name": NAMES[0], "width": 4, "height": 3},
        {"coco_url": "http://example.org/two/x.jpeg", "width": 2, "height": 1},
    ]
    (root / "subset.JSON").write_text(json.dumps({"images": records}))
    assert find_images(root / "subset.JSON", root).sizes == {NAMES[0]: (4, 3), NAMES[3]: (2, 1)}
    with pytest.raises(AttncacheError, match="--image-root"):
        find_images(root / "subset.JSON")


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("input", b"one/x.jpeg\ntwo/../one/x.jpeg", "^one/x.jpeg "),
        ("input", b"../elsewhere.png", r"^\S*elsewhere.png .*--image-root"),
        ("input", b"gone.png", "input.*gone.png.*--image-root"),
        pytest.param("input", b"x" * 300 + b".png", "xxx.png.*--image-root", id="long name"),
        ("input", b"\n\n", "input.*jpeg .*webp"),
        ("input", b"\xff\xd8\xff", "UTF-8"),
        ("input.csv", b"file_name\none/x.jpeg", "Line 1.*'file_name'"),
        ("input.bak", b'{"images": []}', r"Line 1.*\.json"),
        ("input.json", b'{"annotations": []}', "COCO.*`images`"),
        ("input.json", b'{"images": [', "COCO.*JSON"),
        ("input.json", b'{"images": "\xff"}', "COCO.*UTF-8"),
    ],
)
def test_invalid_input_file_is_rejected(root, name, content, pattern):
    (root / name).write_bytes(content)
    with pytest.raises(AttncacheError, match=pattern):
        find_images(root / name, root)


def test_path_list_accepts_existing_file_without_suffix(root):
    (root / "0001").touch()
    (root / "list.txt").write_text("0001")
    assert find_images(root / "list.txt").ids == ["0001"]


def test_scan_logs_ignored_files_including_masks(tmp_path, caplog):
    for name in ("a.HEIC", "a_mask.png", "face_mask.jpg", "b.CR2", "c.cr2", "unpacked.tar"):
        (tmp_path / name).touch()
    assert find_images(tmp_path).ids == ["a.HEIC", "face_mask.jpg"]
    assert "4 files (2 .cr2, 1 .tar, 1 _mask)" in caplog.text


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_archive_is_rejected_without_being_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.jpg", bytes(8 * 2**20))

    def assert_rejected():
        with pytest.raises(AttncacheError, match=r"all\.zip.*\.tar"):
            find_images(tmp_path / "all.zip")

    assert measure_peak_bytes(assert_rejected) < 2**20


def test_coco_listing_streams_the_file(root):
    annotations = [{"id": 1, "segmentation": [[1.5] * 60]}] * 5000
    file = root / "all.json"
    file.write_text(json.dumps({"annotations": annotations, "images": [{"file_name": NAMES[0]}]}))
    assert measure_peak_bytes(lambda: find_images(file, root)) < file.stat().st_size / 4
