"""Each exporter variant of a COCO file gives the canonical labels, or an `AttncacheError`."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from attncache import AttncacheError
from attncache.data.coco_file import Rle
from attncache.data.collection import find_images
from attncache.data.labelled.benchmarks import open_benchmark
from attncache.data.labelled.labels import IGNORE_INDEX

FILE = "annotations/instances_val2017.json"
EXPECTED = np.full((2, 6, 8), IGNORE_INDEX)
EXPECTED[0, :, :6], EXPECTED[0, 1:3, 1:3], EXPECTED[1, :3, 4:] = 0, 1, 1


def make_coco_content():
    def make_annotation(annotation_id, image, category, x, y, width, height):
        polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
        ids = {"id": annotation_id, "image_id": image, "category_id": category, "iscrowd": 0}
        return ids | {
            "area": width * height,
            "bbox": [x, y, width, height],
            "segmentation": [polygon],
        }

    return {
        "images": [{"id": n, "file_name": f"x/{n}.png", "width": 8, "height": 6} for n in (1, 2)],
        "annotations": [
            make_annotation(1, 1, 10, 1, 1, 2, 2),
            make_annotation(2, 1, 9, 0, 0, 6, 6),
            make_annotation(3, 2, 10, 4, 0, 4, 3),
        ],
        "categories": [{"id": 10, "name": "water"}, {"id": 9, "name": "soil"}],
    }


def write_and_read(root, content, file=FILE, images="val2017", **options):
    for path in (root / file, root / images / "x/1.png"):
        path.parent.mkdir(parents=True, exist_ok=True)
    for n in (1, 2):
        Image.new("RGB", (8, 6)).save(root / images / f"x/{n}.png")
    (root / file).write_text(json.dumps(content), encoding="utf-8-sig")
    samples, classes = open_benchmark("coco-things", root, **options)
    assert [s.image for s in samples] == [root / images / f"x/{n}.png" for n in (1, 2)]
    return [sample.labels() for sample in samples], [name for name, *_ in classes]


def make_edit(section, **changes):
    """Build an edit that maps each key of `section` through `changes`. None removes the key."""

    def apply_edit(content):
        for record in content[section]:
            for key, change in changes.items():
                value = record.pop(key)
                if change:
                    record[key] = change(value)

    return apply_edit


def as_rle(polygons):
    rle = coco_mask.merge(coco_mask.frPyObjects(polygons, 6, 8))
    return {"size": ["6", 8.0], "counts": rle["counts"].decode()}


def make_parent_edit(name):
    def apply_edit(content):
        for category in content["categories"]:
            category["supercategory"] = name
        content["categories"].append({"id": 0, "name": name, "supercategory": "none"})

    return apply_edit


NUMBERS = ("image_id", "category_id", "iscrowd", "area")
EDITS = {
    "text": make_edit("annotations", **dict.fromkeys(NUMBERS, str)),
    "floats": make_edit("annotations", **dict.fromkeys(NUMBERS, float)),
    "lists": make_edit("annotations", **dict.fromkeys(NUMBERS, lambda value: [value])),
    "required keys only": make_edit("annotations", id=None, area=None, iscrowd=None, bbox=None),
    "flags": make_edit("annotations", iscrowd=bool),
    "flat": make_edit("annotations", segmentation=lambda shape: shape[0]),
    "points": make_edit("annotations", segmentation=lambda s: np.reshape(s, (-1, 2)).tolist()),
    "text points": make_edit("annotations", segmentation=lambda s: [list(map(str, s[0])), []]),
    "rle": make_edit("annotations", segmentation=as_rle),
    "only boxes": make_edit("annotations", segmentation=None),
    "text categories": make_edit("categories", id=str),
    "mixed image types": make_edit(
        "images", id=str, width=lambda n: f"{n}.0", height=lambda n: [n]
    ),
    "null sizes": make_edit("images", width=lambda _: None, height=lambda _: None),
    "no url": lambda content: content["images"][0].update(coco_url=0),
    "no sizes": make_edit("images", width=None, height=None),
    "backslashes": make_edit("images", file_name=lambda name: name.replace("/", "\\")),
    "by id": lambda content: content.update(annotations=dict(enumerate(content["annotations"]))),
    "one box": lambda content: content["annotations"].append(
        {"image_id": 2, "category_id": 9, "bbox": [0, 0, 8, 6]}
    ),
    "parent": make_parent_edit("objects"),
    "parent with duplicate name": make_parent_edit("water"),
}


@pytest.mark.parametrize("variant", EDITS)
def test_variants_give_same_images_labels_and_classes(tmp_path, variant):
    content = make_coco_content()
    EDITS[variant](content)
    labels, classes = write_and_read(tmp_path, content)
    np.testing.assert_array_equal(labels, EXPECTED)
    assert classes == ["soil", "water"]
    assert find_images(tmp_path / FILE, tmp_path / "val2017").ids == ["x/1.png", "x/2.png"]


@pytest.mark.parametrize(
    ("file", "images"),
    [("valid/_annotations.coco.json", "valid"), ("annotations/instances_default.json", "images")],
)
def test_roboflow_and_cvat_file_names_are_located(tmp_path, file, images):
    np.testing.assert_array_equal(
        write_and_read(tmp_path, make_coco_content(), file, images)[0], EXPECTED
    )


def test_parent_category_is_a_class_if_named(tmp_path):
    content = make_coco_content()
    make_parent_edit("water")(content)
    assert write_and_read(tmp_path, content, classes="a, b")[0][1].min() == 1
    assert write_and_read(tmp_path, content, classes="none, a, b")[0][1].min() == 2


@pytest.mark.parametrize(
    ("section", "change", "pattern"),
    [
        ("images", {"id": "1"}, r"id 1 .*x/1\.png.*x/2\.png"),
        ("images", {"file_name": "x/1.png"}, r"image x/1\.png"),
        ("images", {"width": "wide"}, r"'wide'.*images\[1\]"),
        ("categories", {"name": "Water"}, "'water'"),
        ("categories", {"name": None}, r"name.*None.*categories\[1\]"),
        ("annotations", {"image_id": 7}, "annotation 3.*image_id 7"),
        ("annotations", {"category_id": 7}, "annotation 3.*category_id 7"),
        ("annotations", {"segmentation": {"size": [8, 6], "counts": [48]}}, "annotation 3.*6×8"),
        ("annotations", {"segmentation": {"size": [6, 8], "counts": [9, 9]}}, "RLE.* 18 .* 48"),
        ("annotations", {"segmentation": {"size": [6, 8], "counts": "99"}}, "RLE.* 18 .* 48"),
        ("annotations", {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "polygon.*8×6"),
        ("annotations", {"segmentation": 5}, "annotation 3"),
    ],
)
def test_invalid_record_error_names_file_and_record(tmp_path, section, change, pattern):
    content = make_coco_content()
    content[section][-1].update(change)
    with pytest.raises(AttncacheError, match=rf"instances_val2017\.json.*{pattern}") as caught:
        write_and_read(tmp_path, content)
    assert "Error" not in str(caught.value)


def test_run_lengths_round_trip_through_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(50):
        runs = rng.integers(1, 10 ** rng.integers(1, 6), rng.integers(1, 30)).tolist()
        encoded = coco_mask.frPyObjects({"size": [1, sum(runs)], "counts": runs}, 1, sum(runs))
        assert Rle((1, sum(runs)), encoded["counts"].decode()).decode_run_lengths() == runs
