"""Labelled directories exported by annotation tools, and predictions with a class list."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from attncache import AttncacheError
from attncache.data.labelled.benchmarks import open_benchmark
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.examples import find_examples_in_directories
from attncache.data.labelled.labels import IGNORE_INDEX
from attncache.data.labelled.predictions import open_predictions

LABELS = np.uint8([[0, 1, 2, 2], [0, 0, 1, 2]])
CLASSES = "background\nsoil\nwater"
COLOURS = np.uint8([[0, 0, 0], [48, 112, 32], [176, 112, 32]])
LABEL_MAP = "background:0,0,0::\nsoil:48,112,32::\nwater:176,112,32::"
IMAGE = np.zeros((2, 4, 3), np.uint8)
VOC_LIST = "ImageSets/Segmentation/"


def write_files(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif callable(content):
            content(path)
        else:
            Image.fromarray(content).save(path)


def make_palette_writer(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image.save


def make_grey_writer(indices, *levels):
    return make_palette_writer(indices, np.repeat(levels, 3))


def write_2bit_png(path):
    def pack_chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(bytes([0, row @ [64, 16, 4, 1]]) for row in LABELS)
    header = pack_chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 2, 2, 0, 0, 0, 0))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + header
        + pack_chunk(b"IDAT", zlib.compress(rows))
        + pack_chunk(b"IEND", b"")
    )


def make_rotated_writer(pixels):
    exif = Image.Exif()
    exif[0x0112] = 3
    return lambda path: Image.fromarray(np.rot90(pixels, 2)).save(path, exif=exif)


def make_layout(mask, name="a.png", **others):
    return {"images/a.jpg": IMAGE, f"masks/{name}": mask, "classes.txt": CLASSES, **others}


EXPORTS = {
    "CVAT": {
        "JPEGImages/a b.jpg": IMAGE,
        "SegmentationClass/a b.png": COLOURS[LABELS],
        VOC_LIST + "default.txt": "a b\n",
        "labelmap.txt": LABEL_MAP,
    },
    "label map in another order": make_layout(
        make_palette_writer(2 - LABELS, COLOURS[::-1]),
        **{"labelmap.txt": "\n".join(LABEL_MAP.split()[::-1])},
    ),
    "label map beside index masks": make_layout(LABELS, **{"labelmap.txt": LABEL_MAP}),
    "Roboflow": {
        "valid/a.rf.0.jpg": IMAGE,
        "valid/a.rf.0_mask.png": LABELS,
        "valid/_classes.csv": "Pixel Value, Class\n0, background\n1, soil\n2, water",
        "train/b.jpg": IMAGE,
        "train/b_mask.png": LABELS,
    },
    "labelme": {
        "JPEGImages/a.jpg": IMAGE,
        "SegmentationClass/a.npy": "",
        "SegmentationClassPNG/a.png": make_palette_writer(LABELS, COLOURS),
        "labels.txt": "__ignore__\n_background_\nsoil\nwater",
    },
    "VOC with splits": {
        **{f"JPEGImages/{name}.png": IMAGE for name in "ab"},
        **{f"SegmentationClass/{name}.png": LABELS for name in "ab"},
        VOC_LIST + "val.txt": "b",
        VOC_LIST + "train.txt": "a",
        "classes.json": '["background", "soil", "water"]',
    },
    "CVAT's only subset": {
        "JPEGImages/a.jpg": IMAGE,
        "SegmentationClass/a.png": COLOURS[LABELS],
        VOC_LIST + "Test.txt": "a",
        "labelmap.txt": LABEL_MAP,
    },
    "VOC listed by file name": {
        **{f"JPEGImages/x/{name}.jpg": IMAGE for name in "ab"},
        "SegmentationClass/x/b.png": LABELS,
        VOC_LIST + "val.txt": 'x\\b.jpg\n" "\n',
        "classes.txt": CLASSES,
    },
    "lossless WebP": make_layout(
        lambda path: Image.fromarray(LABELS).save(path, lossless=True), "a.webp"
    ),
    "float TIFF": make_layout(np.float32(LABELS), "a.tif"),
    "_mask": make_layout(LABELS, "A_mask.png"),
    "EXIF": make_layout(make_rotated_writer(LABELS)),
    "2-bit PNG": make_layout(write_2bit_png),
    "4-bit TIFF": make_layout(
        lambda path: tifffile.imwrite(path, LABELS, bitspersample=4), "a.tif"
    ),
    "optimised": make_layout(make_grey_writer((LABELS + 1) % 3, 2, 0, 1)),
    "display greys": make_layout(make_grey_writer(LABELS, 0, 128, 255)),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_exports_give_same_labels_and_classes(tmp_path, export):
    write_files(tmp_path, EXPORTS[export])
    data = SegmentationDataset("folder", tmp_path, "val")
    (sample,) = data.samples
    np.testing.assert_array_equal(data.load_sample(sample, "exif")[1], LABELS)
    assert data.get_class_names() == CLASSES.split()


def test_orientation_ignore_applies_to_masks(tmp_path):
    write_files(tmp_path, make_layout(make_rotated_writer(LABELS)))
    data = SegmentationDataset("folder", tmp_path, "val")
    np.testing.assert_array_equal(
        data.load_sample(data.samples[0], "ignore")[1], np.rot90(LABELS, 2)
    )


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (make_grey_writer([[0, 1]], 0, 255), [[0, 1], [0, 1]]),
        (make_grey_writer([[0, 1]], 0, 2), [[0, IGNORE_INDEX], [0, 2]]),
    ],
)
def test_other_masks_determine_whether_white_is_ignored(tmp_path, second, expected):
    write_files(
        tmp_path,
        make_layout(make_grey_writer([[0, 1]], 0, 255))
        | {"images/b.jpg": IMAGE, "masks/b.png": second},
    )
    assert [s.labels()[0].tolist() for s in open_benchmark("folder", tmp_path).samples] == expected


def test_unused_palette_entries_may_differ(tmp_path):
    second = {
        "images/b.jpg": IMAGE,
        "masks/b.png": make_palette_writer([[0, 1]], [*COLOURS[:2], [9, 9, 0]]),
    }
    write_files(tmp_path, make_layout(make_palette_writer(LABELS, COLOURS)) | second)
    assert open_benchmark("folder", tmp_path).samples[1].labels().tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        (make_layout(LABELS, "a.jpg"), r"a\.jpg.*JPEG"),
        (make_layout(lambda path: Image.fromarray(LABELS).save(path, "JPEG")), "JPEG"),
        (
            make_layout(
                lambda path: Image.fromarray(LABELS).save(path, icc_profile=bytes(99)), "a.webp"
            ),
            r"a\.webp.*JPEG",
        ),
        (make_layout(np.float32(LABELS) / 2, "a.tif"), r"a\.tif.* 0\.5"),
        (make_layout(np.float32([[0, np.nan]]), "a.tif"), r"a\.tif.* nan"),
        (
            make_layout(make_palette_writer(LABELS, COLOURS))
            | {
                "images/b.jpg": IMAGE,
                "masks/b.png": make_palette_writer(LABELS, COLOURS[[0, 2, 1]]),
            },
            r"a\.png.*b\.png.*value 1",
        ),
        (make_layout(COLOURS[LABELS] + 1, **{"labelmap.txt": LABEL_MAP}), r"a\.png.*\(1, 1, 1\)"),
        (
            make_layout(LABELS, **{"labelmap.txt": LABEL_MAP.replace("176", "48")}),
            r"\(48, 112, 32\).*'water'",
        ),
        (make_layout(LABELS, **{"labelmap.txt": "soil:1,2,3::\nsand:4,5,6::"}), "'sand'"),
        ({"train/a.jpg": IMAGE, "train/a_mask.png": LABELS}, " val .* valid "),
        (
            {
                "JPEGImages/a.jpg": IMAGE,
                "SegmentationClass/a.png": LABELS,
                VOC_LIST + "Train.txt": "a",
            },
            r" val\.txt",
        ),
        ({"a.jpg": IMAGE}, "NAME_mask.png"),
    ],
)
def test_ambiguous_dataset_is_rejected(tmp_path, files, pattern):
    write_files(tmp_path, files)
    with pytest.raises(AttncacheError, match=pattern):
        SegmentationDataset("folder", tmp_path, "val").samples[0].labels()


def test_voc_falls_back_to_augmented_masks(tmp_path):
    lines = [f"/JPEGImages/{name}.jpg /SegmentationClassAug/{name}.png" for name in "ab"]
    masks = {f"SegmentationClassAug/{name}.png": LABELS for name in "ab"}
    write_files(
        tmp_path, masks | {"SegmentationClass/b.png": LABELS + 1, "train_aug.txt": "\n".join(lines)}
    )
    samples = open_benchmark("voc21", tmp_path, "train_aug").samples
    np.testing.assert_array_equal([sample.labels() for sample in samples], [LABELS, LABELS + 1])


@pytest.mark.parametrize("directory", [".", "masks"])
def test_predictions_are_remapped_by_their_class_list(tmp_path, directory):
    classes, images = [("bird",), ("potted plant",), ("ship", "boat")], {"a": tmp_path / "a.jpg"}

    def read_prediction():
        return open_predictions(tmp_path / directory, images, classes).read_mask("a", "exif")

    write_files(tmp_path, {"masks/a.png": LABELS})
    np.testing.assert_array_equal(read_prediction(), LABELS)
    write_files(tmp_path, {"classes.txt": "background\nBoat\nfern; pottedplant"})
    np.testing.assert_array_equal(read_prediction(), np.array([IGNORE_INDEX, 2, 1])[LABELS])
    write_files(tmp_path, {"classes.txt": "bird\nshop"})
    with pytest.raises(AttncacheError, match=r"classes\.txt.*'shop'.*'ship'"):
        read_prediction()


def test_names_that_differ_only_in_punctuation_stay_distinct(tmp_path):
    label_map = LABEL_MAP.replace("soil", "ER+").replace("water", "ER-")
    files = {"labelmap.txt": label_map, "classes.txt": "background\nER+\nER-"}
    write_files(tmp_path / "data", make_layout(COLOURS[LABELS], **files))
    (sample,), classes = open_benchmark("folder", tmp_path / "data")
    np.testing.assert_array_equal(sample.labels(), LABELS)

    write_files(tmp_path / "out", {"a.png": LABELS, "classes.txt": files["classes.txt"]})
    predictions = open_predictions(tmp_path / "out", {"a": sample.image}, classes)
    np.testing.assert_array_equal(predictions.read_mask("a", "exif"), LABELS)

    write_files(tmp_path / "examples", {"ER+/a.png": IMAGE, "ER-/a.png": IMAGE})
    examples = find_examples_in_directories(tmp_path / "examples", classes)
    assert [example.label for example in examples] == [1, 2]
