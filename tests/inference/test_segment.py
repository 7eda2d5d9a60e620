import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from attncache import AttncacheError, Segmenter, evaluate, load_student, segment
from attncache.core.io.outputs import OUTPUT_MANIFEST_FILE
from attncache.data.labelled.classes import get_builtin_classes, parse_classes
from attncache.data.labelled.labels import IGNORE_INDEX
from attncache.inference.decode import PixelScores
from attncache.inference.smooth import get_working_size
from attncache.inference.visualization import overlay
from attncache.inference.vocabulary import (
    COMMON_SYNONYMS,
    EXTRA_BACKGROUND_WORDS,
    expand_class_synonyms,
)
from tests.support import make_image, read_all_files, write_images

SMALL = {"protocol.short_side": 64, "protocol.window": 48, "protocol.stride": 32}
QUICK = {"protocol": "single", "overrides": {"protocol.templates": "plain"}}
CLASSES = "a, b, c, d, e, f, g, h"


def read_pixels(path):
    return np.asarray(Image.open(path))


def test_segmenter_matches_segment_for_every_input_type(trained_run, images, tmp_path):
    path, student = images / "01.png", load_student(trained_run)
    mask = read_pixels(segment(trained_run, path, tmp_path, classes=CLASSES, **QUICK).masks[0])
    assert len(np.unique(mask)) > 1
    segmenter = Segmenter(student, CLASSES, **QUICK)
    for image in (path, str(path), Image.open(path), read_pixels(path)):
        np.testing.assert_array_equal(segmenter(image).labels, mask)
    for image, value in (
        (read_pixels(path) / 255, "float64"),
        (read_pixels(path).transpose(2, 0, 1), r"shape \(3, "),
        (read_pixels(path)[:0], r"size \(\d+, 0\)"),
        ([path], "list"),
    ):
        with pytest.raises(AttncacheError, match=f"`image`.*{value}"):
            segmenter(image)
    Segmenter(student, CLASSES, precision="bf16", **QUICK)
    assert {parameter.dtype for parameter in student.parameters()} == {torch.float32}


def test_probabilities_are_lazy_and_consistent_with_labels(monkeypatch):
    segmenter = Segmenter("tiny", "a, b; c, d, e, f, g", **QUICK)
    actual = segmenter(make_image(1))
    assert segmenter.predictor.protocol.smooth
    assert actual.probabilities.shape == (6, *actual.labels.shape) == (6, *make_image(1).size[::-1])
    np.testing.assert_allclose(actual.probabilities.sum(0), 1, atol=1e-5)
    np.testing.assert_array_equal(actual.probabilities.argmax(0), actual.labels)
    monkeypatch.setattr(
        PixelScores,
        "compute_probabilities",
        lambda *_: pytest.fail("`probabilities` must be lazy."),
    )
    np.testing.assert_array_equal(segmenter(make_image(1)).labels, actual.labels)


def test_default_synonyms_exclude_words_of_other_classes():
    classes = parse_classes("Person, Background, Sky, lawn; grass")
    person, background, *others = expand_class_synonyms(classes, background_words=True)
    assert person == ("Person", *COMMON_SYNONYMS["person"])
    default_words = {word for (word,) in get_builtin_classes("voc-background")} | set(
        EXTRA_BACKGROUND_WORDS
    )
    assert set(background) == default_words - {"sky", "grass"}
    assert others == classes[2:]
    custom = parse_classes("background; wall, person; man")
    assert expand_class_synonyms(custom, background_words=True) == custom
    for words, queries in ((True, len(default_words) + 2), (False, 3)):
        overrides = QUICK["overrides"] | {"protocol.background_words": words}
        segmenter = Segmenter("tiny", "background, cat, dog", overrides=overrides)
        assert len(segmenter.predictor.classifier.class_indices) == queries


def test_background_words_exclude_singular_and_plural_class_names():
    def get_background_words(names):
        return set(expand_class_synonyms(parse_classes(f"background, {names}"), True)[0])

    classes = "Trees, sand, leaf, shelves, branches"
    removed = get_background_words("cat") - get_background_words(classes)
    assert removed == {"tree", "sands", "leaves", "shelf", "branch"}


def test_extreme_aspect_ratio_is_smoothed_at_a_bounded_size():
    assert get_working_size((20_000, 2)) == (2048, 1)
    assert Segmenter("tiny", "a, b", **QUICK)(make_image(0, (3000, 2))).labels.shape == (2, 3000)


def test_compare_renders_untrained_and_trained_labels(trained_run, tmp_path, monkeypatch):
    panels, render = {}, overlay.render_comparison
    monkeypatch.setattr(overlay, "render_comparison", lambda *a: panels.update(a[1]) or render(*a))
    make_image(1).save(tmp_path / "a.png")
    options = {"classes": CLASSES, "compare": True, **QUICK}
    result = segment(trained_run, tmp_path / "a.png", tmp_path / "out", **options)
    assert list(panels) == ["Untrained", "Trained"]
    before = Segmenter("tiny", CLASSES, **QUICK)(make_image(1)).labels
    np.testing.assert_array_equal(panels["Untrained"], before)
    np.testing.assert_array_equal(panels["Trained"], read_pixels(result.masks[0]))
    assert (before != panels["Trained"]).any()
    assert Image.open(result.comparisons[0]).width > 2 * make_image(1).width


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "tiny"}, "--recipe"),
        ({"blend": 0.5}, "--blend"),
        ({"overrides": ["protocol.background_words=false"]}, "protocol.background_words"),
        ({"overrides": ["protocol.window=400"], "protocol": "single"}, "protocol.window"),
        ({"overrides": ["train.lr=1"]}, "--set train.lr"),
        ({"overrides": ["teachers.sam.model=vit_b"]}, "--set teachers.sam.model"),
    ],
)
def test_options_without_an_effect_are_refused(options, message):
    with pytest.raises(AttncacheError, match=message):
        Segmenter("tiny", "cat, dog", **options)


def test_recipe_file_and_overrides_define_an_untrained_student(tmp_path):
    (tmp_path / "custom.toml").write_text('extends = "tiny"\n[view]\ngrid = 3\n')
    overrides = QUICK["overrides"] | {"student.attention": "qq", "student.weights": "random"}
    student = Segmenter(tmp_path / "custom.toml", "a, b", overrides=overrides).predictor.student
    assert (student.view.grid, student.config.attention) == (3, "qq")


@pytest.mark.parametrize(
    "changed_file", ["masks/00.png", "overlays/00.jpg", "classes.txt", OUTPUT_MANIFEST_FILE]
)
def test_edited_or_untracked_output_is_never_replaced(images, tmp_path, changed_file):
    for _ in range(2):
        segment("tiny", images / "00.png", tmp_path, classes=CLASSES, **QUICK)
    if changed_file == OUTPUT_MANIFEST_FILE:  # as in the output of the first release
        (tmp_path / changed_file).unlink()
    else:
        (tmp_path / changed_file).write_bytes((tmp_path / changed_file).read_bytes() + b"retouched")
    before = read_all_files(tmp_path)
    refused = "masks/00.png" if changed_file == OUTPUT_MANIFEST_FILE else changed_file
    with pytest.raises(AttncacheError, match=refused):
        segment("tiny", images / "00.png", tmp_path, classes=CLASSES, **QUICK)
    assert read_all_files(tmp_path) == before


def test_saved_masks_preserve_class_names_and_random_weights_flag(benchmark_directory, tmp_path):
    names = (benchmark_directory / "classes.txt").read_text().splitlines()
    segment("tiny", benchmark_directory / "images", tmp_path / "out", classes=names[::-1], **QUICK)
    renumbered = tmp_path / "elsewhere/renumbered"
    renumbered.mkdir(parents=True)
    for mask in (tmp_path / "out/masks").iterdir():
        Image.fromarray(2 - read_pixels(mask)).save(renumbered / mask.name)
    options = {"benchmark": "folder", "data": benchmark_directory}
    actual, expected = (
        evaluate(predictions=p, **options) for p in (tmp_path / "out/masks", renumbered)
    )
    assert actual.details.confusion == expected.details.confusion
    assert (actual.random_weights, expected.random_weights) == (True, False)
    (tmp_path / "out/classes.txt").write_text("zebra\nokapi\nbackground\n")
    with pytest.raises(AttncacheError, match="zebra"):
        evaluate(predictions=tmp_path / "out/masks", **options)


def test_longest_file_name_is_segmented(images, tmp_path):
    image = shutil.copy(images / "00.png", tmp_path / f"{'a' * 251}.png")
    result = segment("tiny", image, tmp_path / "out", classes="a, b", **QUICK)
    assert Path(result.masks[0]).name == image.name
    assert read_pixels(result.masks[0]).shape == read_pixels(image).shape[:2]


def test_palette_colours_are_distinct():
    colours = overlay.build_palette(171).astype(int)
    distances = np.linalg.norm(colours[:, None] - colours, axis=-1) + 999 * np.eye(171)
    assert distances[:21, :21].min() > 60
    assert distances.min() > 16


def test_prediction_preview_does_not_depend_on_ignored_pixels():
    ground_truth = np.zeros(make_image(0).size[::-1], np.uint16)
    outlined = np.where(np.eye(*ground_truth.shape), IGNORE_INDEX, ground_truth)
    first, second = (
        overlay.render_preview("a", make_image(0), labels, ground_truth)
        for labels in (ground_truth, outlined)
    )
    assert (first["predicted"], first["truth"] != second["truth"]) == (second["predicted"], True)


def test_segment_by_example_directories_writes_masks_and_overlays(
    trained_run, images_copy, tmp_path
):
    for seed, name in enumerate(["Ant", "background", "cow"]):
        write_images(tmp_path / "examples" / name, [10 + seed])
    write_images(images_copy / "sub", [0])
    options = {"examples": tmp_path / "examples", "overrides": SMALL}
    result = segment(trained_run, images_copy, tmp_path / "out", **options)
    assert (
        result.classes
        == (tmp_path / "out/classes.txt").read_text().split()
        == ["background", "Ant", "cow"]
    )
    mask, overlay = Image.open(result.masks[-1]), Image.open(result.overlays[-1])
    assert (result.masks[-1], mask.mode, mask.size) == (
        str(tmp_path / "out/masks/sub/00.png"),
        "P",
        make_image(0).size,
    )
    assert overlay.width > mask.width
    assert json.loads((tmp_path / "out/segment.json").read_text())["model"]["source"] == "sam"

    before = read_all_files(tmp_path / "out")
    with pytest.raises(AttncacheError, match=r"/out\b(?!/).*--out"):
        segment(trained_run, images_copy, tmp_path / "out", classes="cat,dog")
    with pytest.raises(AttncacheError, match=r"00\.png.*sub/00\.png|sub/00\.png.*00\.png"):
        segment(
            trained_run,
            [images_copy / "00.png", images_copy / "sub/00.png"],
            tmp_path / "out",
            **options,
        )
    make_image(5).save(images_copy / "sub/00.png")
    with pytest.raises(AttncacheError, match=r"out/masks/sub/00\.png.*--out"):
        segment(trained_run, images_copy, tmp_path / "out", **options)
    for _ in range(2):
        assert len(segment(trained_run, images_copy, images_copy / "inside", **options).masks) == 8
    with pytest.raises(AttncacheError, match=r"segment\.json"):
        segment(trained_run, images_copy, images_copy, **options)
    assert read_all_files(tmp_path / "out") == before


def test_masks_of_over_255_classes_are_16_bit(images, tmp_path):
    options = {
        "classes": [f"thing {n}" for n in range(600)],
        "overrides": SMALL | {"protocol.templates": "plain"},
    }
    mask = Image.open(segment("tiny", images / "00.png", tmp_path, **options).masks[0])
    assert (mask.mode, np.max(mask) < 600) == ("I;16", True)
