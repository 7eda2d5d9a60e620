import csv
import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from attncache import AttncacheError
from attncache.data.labelled.benchmarks import open_benchmark
from attncache.data.labelled.labels import IGNORE_INDEX

VOC = ("VOCdevkit/VOC2012/JPEGImages/a.jpg", "VOCdevkit/VOC2012/SegmentationClass/a.png")
ADE = ("images/validation/a.jpg", "annotations/validation/a.png")
COCO = ("val2017/a.jpg", "annotations/val2017/a.png")
CITY = ("leftImg8bit/val/x/a_leftImg8bit.png", "gtFine/val/x/a_gtFine_labelIds.png")
CONTEXT = ("VOC2010/JPEGImages/a.jpg", "VOC2010/trainval/a.mat")
CONVERTED = (CONTEXT[0], "VOC2010/SegmentationClassContext/a.png")
DIRECTORY = ("images/x/a.b.JPG", "masks/x/a.b.PNG")


def write_and_read_mask(root, name, files, raw):
    """Write a one-image dataset whose mask has the values `raw`, and return its labels."""
    lists = ["VOCdevkit/VOC2012/ImageSets/Segmentation/val.txt", "VOC2010/ImageSets/Main/val.txt"]
    for path in (root / file for file in (*files, *lists)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"\xef\xbb\xbfa\r\n\r\n")
    if files[1].endswith(".mat"):
        savemat(root / files[1], {"LabelMap": np.uint16([raw])})
    else:
        mask = Image.fromarray(np.uint8([raw]))
        if files is VOC:
            mask.putpalette(np.random.default_rng(0).bytes(768))
        mask.save(root / files[1])
    (sample,) = open_benchmark(name, root).samples
    assert sample.image == root / files[0]
    return sample.labels()[0].tolist()


@pytest.mark.parametrize(
    ("name", "files", "mapping"),
    [
        ("voc21", VOC, {0: 0, 20: 20, 255: IGNORE_INDEX}),
        ("VOC20", VOC, {0: IGNORE_INDEX, 1: 0, 20: 19, 255: IGNORE_INDEX}),
        ("ade150", ADE, {0: IGNORE_INDEX, 1: 0, 150: 149}),
        ("coco-stuff", COCO, {0: 0, 12: 11, 91: 80, 181: 170, 255: IGNORE_INDEX}),
        ("coco-stuff", (COCO[0], "annotations/val2017/a_labelTrainIds.png"), {11: 11, 170: 170}),
        ("coco-object", COCO, {0: 1, 89: 80, 91: 0, 255: 0}),
        ("cityscapes", CITY, {0: IGNORE_INDEX, 7: 0, 29: IGNORE_INDEX, 33: 18}),
        ("context60", CONTEXT, {1: 0, 2: 1, 255: 0, 458: 59}),
        ("context59", CONTEXT, {1: IGNORE_INDEX, 2: 0, 458: 58}),
        ("context59", CONVERTED, {0: IGNORE_INDEX, 59: 58}),
        ("folder", DIRECTORY, {0: 0, 254: 254, 255: IGNORE_INDEX}),
    ],
)
def test_raw_values_map_to_class_indices(tmp_path, name, files, mapping):
    assert write_and_read_mask(tmp_path, name, files, list(mapping)) == list(mapping.values())


@pytest.mark.parametrize(
    ("name", "files", "table", "column"),
    [
        ("coco-stuff", COCO, "coco_stuff_ids", "stuff171"),
        ("coco-object", COCO, "coco_stuff_ids", "object81"),
        ("cityscapes", CITY, "cityscapes_ids", "train_id"),
        ("context59", CONTEXT, "context_ids", "context59"),
        ("context60", CONTEXT, "context_ids", "context60"),
    ],
)
def test_ids_match_published_tables(fixtures_directory, tmp_path, name, files, table, column):
    lines = (fixtures_directory / f"spec/vocab/{table}.tsv").read_text().splitlines()
    mapping = {int(row["raw"]): int(row[column]) for row in csv.DictReader(lines, delimiter="\t")}
    mapping = {raw: IGNORE_INDEX if label == 255 else label for raw, label in mapping.items()}
    assert write_and_read_mask(tmp_path, name, files, list(mapping)) == list(mapping.values())


@pytest.mark.parametrize(
    ("name", "files", "raw", "pattern"),
    [
        ("voc21", VOC, [21], "value 21"),
        ("coco-stuff", COCO, [11], "value 11"),
        ("folder", DIRECTORY, [[128, 0, 0]], "labelmap.txt"),
    ],
)
def test_invalid_mask_values_are_rejected(tmp_path, name, files, raw, pattern):
    with pytest.raises(AttncacheError, match=pattern):
        write_and_read_mask(tmp_path, name, files, raw)


@pytest.mark.parametrize(
    ("name", "directory", "split", "labelled_count", "class_count"),
    [
        ("voc21", ".", "val", 48, 21),
        ("voc20", "VOCdevkit/VOC2012", "train", 37, 20),
        ("ade150", "ADEChallengeData2016", "val", 32, 150),
        ("coco-stuff", "coco-stuff164k", "val", 36, 171),
        ("coco-object", "coco", "val", 80, 81),
        ("coco-things", "coco", "val", 242, 80),
        ("coco-regions", "coco-panoptic-sample", "val", 2, 133),
        ("cityscapes", "cityscapes", "train", 4, 19),
    ],
)
def test_published_layouts_are_read(
    fixtures_directory, name, directory, split, labelled_count, class_count
):
    samples = open_benchmark(name, fixtures_directory / "data" / directory, split).samples
    samples = [sample for sample in samples if sample.labels]
    assert len(samples) == labelled_count
    for sample in samples[:10]:
        labels = sample.labels()
        assert labels.shape[::-1] == Image.open(sample.image).size
        assert labels[labels != IGNORE_INDEX].max(initial=0) < class_count


def test_rasterised_things_match_pixel_maps(fixtures_directory):
    root = fixtures_directory / "data/coco"
    things = {s.image.resolve(): s.labels for s in open_benchmark("coco-things", root).samples}
    for sample in [s for s in open_benchmark("coco-stuff", root).samples if s.labels][:20]:
        labels = sample.labels()
        expected = np.where(labels < 80, labels, IGNORE_INDEX)
        assert np.mean(things[sample.image.resolve()]() == expected) > 0.999


def test_panoptic_areas_match_annotations(fixtures_directory):
    root = fixtures_directory / "data/coco-panoptic-sample"
    content = json.loads((root / "annotations/panoptic_val2017.json").read_text())
    segments = min(content["annotations"], key=lambda a: a["file_name"])["segments_info"]
    person_area = sum(segment["area"] for segment in segments if segment["category_id"] == 1)
    assert (open_benchmark("coco-regions", root).samples[0].labels() == 0).sum() == person_area > 0


@pytest.mark.parametrize(
    ("name", "files", "published"),
    [
        ("voc20", VOC, "voc20"),
        ("voc21", VOC, "voc21"),
        ("ade150", ADE, "ade150"),
        ("coco-stuff", COCO, "coco_stuff171"),
        ("coco-object", COCO, "coco_object81"),
        ("cityscapes", CITY, "cityscapes19"),
        ("context59", CONTEXT, "context59"),
        ("context60", CONTEXT, "context60"),
    ],
)
def test_names_match_published_prompts(fixtures_directory, tmp_path, name, files, published):
    write_and_read_mask(tmp_path, name, files, [7])
    prompts = [synonyms[1:] or synonyms for synonyms in open_benchmark(name, tmp_path).classes]
    lines = (fixtures_directory / f"spec/vocab/{published}.txt").read_text().splitlines()
    assert ["; ".join(synonyms) for synonyms in prompts] == lines
