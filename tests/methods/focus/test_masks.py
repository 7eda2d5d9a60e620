"""Mask decoding and pairing, and the foreground metrics."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch.nn.functional import interpolate
from torchmetrics.functional.classification import binary_auroc

from attncache import AttncacheError
from attncache.core.errors import NewerFormatError
from attncache.core.io.outputs import OutputDirectory
from attncache.methods.focus.masks import (
    MaskPair,
    find_pairs,
    read_ground_truth,
    resize_ground_truth,
    resize_prediction,
)
from attncache.methods.focus.metrics import (
    aggregate_metrics,
    compute_image_metrics,
    evaluate_foreground,
)
from attncache.methods.focus.records import PredictionRecord, SavedScores
from attncache.runs.image_set import ImageHashSet

TARGET = np.zeros((24, 32), bool)
TARGET[8:16, 8:24] = True


def make_colour_mask(foreground, background):
    return Image.fromarray(np.where(TARGET[..., None], foreground, background).astype(np.uint8))


def make_palette_mask(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


FORMATS = {
    "grey.png": Image.fromarray(TARGET * np.uint8(255)),
    "zero-one.png": Image.fromarray(TARGET.astype(np.uint8)),
    "zero-128.png": Image.fromarray(TARGET * np.uint8(128)),
    "one-bit.png": Image.fromarray(TARGET),
    "soft.png": Image.fromarray(np.where(TARGET, 129, 128).astype(np.uint8)),
    "16-bit.png": Image.fromarray(TARGET * np.uint16(65535)),
    "float.tif": Image.fromarray(TARGET.astype(np.float32)),
    "rgb.png": make_colour_mask([255] * 3, [0] * 3),
    "rgb-zero-one.png": make_colour_mask([1] * 3, [0] * 3),
    "rgb.JPG": make_colour_mask([255] * 3, [0] * 3),
    "red.png": make_colour_mask([128, 0, 0], [0] * 3),
    "opaque.png": make_colour_mask([255] * 4, [0, 0, 0, 255]),
    "alpha.png": make_colour_mask([0, 0, 0, 255], [255, 255, 255, 0]),
    "voc.png": make_palette_mask(TARGET, [0, 0, 0, 128, 0, 0]),
    "white-first.png": make_palette_mask(~TARGET, [255, 255, 255, 0, 0, 0]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_common_mask_formats_decode_equally(name, tmp_path):
    for directory, file in (("predicted", name), ("true", "grey.png")):
        (tmp_path / directory).mkdir()
        FORMATS[file].save(tmp_path / directory / f"a.{file.rpartition('.')[2]}")
    np.testing.assert_array_equal(read_ground_truth(next(tmp_path.glob("predicted/*"))), TARGET)
    assert evaluate_foreground(tmp_path / "predicted", tmp_path / "true").mae < 0.01


@pytest.mark.parametrize(
    ("pixels", "pattern"),
    [
        (1 + TARGET, "1, 2,"),
        (TARGET + 2 * np.roll(TARGET, 8, 0), "0, 1, 2,"),
        (TARGET + 255 * np.roll(TARGET, 8, 0), "0, 1, 255,"),
        (np.pad(TARGET + 255 * np.roll(TARGET, 8, 0), 100), "0, 1, 255,"),
        (np.where(TARGET[..., None], [255, 0, 0], [0, 0, 255]), "colour"),
    ],
)
def test_ambiguous_masks_raise(pixels, pattern, tmp_path):
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "a.png")
    with pytest.raises(AttncacheError, match=rf"a\.png.*{pattern}"):
        read_ground_truth(tmp_path / "a.png")


def test_nearly_opaque_black_is_empty(tmp_path):
    make_colour_mask([0, 0, 0, 254], [0, 0, 0, 255]).save(tmp_path / "a.png")
    assert not read_ground_truth(tmp_path / "a.png").any()


def test_unpaired_or_invalid_files_are_reported(tmp_path):
    def save_mask(name, pixels=TARGET):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)

    def score_masks(**options):
        return evaluate_foreground(tmp_path / "predicted", tmp_path / "true", **options)

    save_mask("predicted/sub/Cat.v2.BMP"), save_mask("true/dog.png")
    with pytest.raises(AttncacheError, match=r"Cat\.v2\.BMP.*true/dog\.png"):
        score_masks()
    save_mask("true/sub/cat.v2.png"), save_mask("predicted/bird.png")
    with pytest.raises(AttncacheError, match=r"bird\.png.*dog\.png.*--paired-only"):
        score_masks()
    scores = score_masks(paired_only=True)
    assert (scores.images, len(scores.unpaired), scores.mae) == (1, 2, 0)
    save_mask("predicted/dog.png", TARGET.T)
    with pytest.raises(AttncacheError, match=r"24×32.*32×24"):
        score_masks(paired_only=True)
    (tmp_path / "predicted/dog.png").write_bytes(b"")
    with pytest.raises(AttncacheError, match=r"^[^×]*predicted/dog\.png[^×]*$"):
        score_masks(paired_only=True)
    save_mask("predicted/dog.bmp")
    with pytest.raises(AttncacheError, match=r"(predicted/dog\.(bmp|png).*){2}"):
        score_masks()


def test_masks_can_be_in_image_directory(tmp_path):
    for name in ("data/a.jpg", "data/a_mask.png", "predicted/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        FORMATS["grey.png" if "png" in name else "zero-one.png"].save(tmp_path / name)
    data = tmp_path / "data"
    assert find_pairs(data, data, "image", False) == ([(data / "a.jpg", data / "a_mask.png")], [])
    assert evaluate_foreground(tmp_path / "predicted", data).mae == 0


def test_small_size_mismatch_is_resized_bilinearly(tmp_path):
    pair = MaskPair(tmp_path / "predicted/a.png", tmp_path / "true/a.png")
    grey = np.random.default_rng(0).integers(0, 256, (23, 35), np.uint8)
    expected = interpolate(torch.tensor(grey)[None, None].double(), TARGET.shape, mode="bilinear")
    np.testing.assert_allclose(resize_prediction(pair, grey, TARGET), expected[0, 0], atol=0.501)
    assert resize_ground_truth(pair, TARGET, (33, 24)).sum(0).nonzero()[0].tolist() == list(
        range(8, 25)
    )
    with pytest.raises(AttncacheError, match=r"64×48.*32×24"):
        resize_ground_truth(pair, TARGET, (64, 48))

    for path, pixels in zip(pair, (TARGET[:-1], TARGET), strict=True):
        path.parent.mkdir()
        Image.fromarray(pixels).save(path)
        Image.fromarray(TARGET).save(path.with_name("b.png"))
    scores = evaluate_foreground(tmp_path / "predicted", tmp_path / "true")
    assert (scores.images, scores.resized) == (2, 1)
    assert 0 < scores.mae < 0.02


def test_training_images_are_excluded_from_scores(tmp_path):
    def score_excluding(*digits):
        hashes = ImageHashSet.from_hashes(digit * 64 for digit in digits).to_base64()
        record = PredictionRecord(
            weights_sha256="", binary=False, random_weights=False, trained_on=hashes
        )
        (tmp_path / "out/focus.json").write_bytes(record.encode())
        return evaluate_foreground(tmp_path / "out", tmp_path / "true")

    (tmp_path / "out/masks").mkdir(parents=True), (tmp_path / "true").mkdir()
    for digit, prediction in (("a", TARGET), ("b", ~TARGET)):
        metadata = PngInfo()
        metadata.add_text("source sha256", digit * 64)
        Image.fromarray(prediction).save(tmp_path / f"out/masks/{digit}.png", pnginfo=metadata)
        Image.fromarray(TARGET).save(tmp_path / f"true/{digit}.png")
    assert score_excluding("c").mae == 0.5
    scores = score_excluding("a")
    assert (scores.images, scores.mae) == (1, 1)
    assert scores.trained_on == [str(tmp_path / "out/masks/a.png")]
    with pytest.raises(AttncacheError, match=r"out/masks .*training"):
        score_excluding("a", "b")


def test_released_scores_load_without_overwriting_edits(tmp_path):
    scores = aggregate_metrics([compute_image_metrics(TARGET * np.uint8(255), TARGET)])
    fields = {"version": 1, "weights_sha256": "w", "binary": False, "random_weights": False}
    saved = SavedScores.from_scores(scores, PredictionRecord(**fields), "key")
    released = vars(scores) | fields | {"masks_digest": "key"}
    del released["resized"], released["trained_on"]
    path = tmp_path / "eval/foreground-key.json"
    path.parent.mkdir()
    path.write_text(json.dumps(released))
    assert SavedScores.read(path) == saved
    saved.write_to_run(OutputDirectory(tmp_path))
    assert json.loads(path.read_text()) == released

    path.write_text(json.dumps(released | {"mae": 0.5}))
    with pytest.raises(AttncacheError, match=r"foreground-key\.json"):
        saved.write_to_run(OutputDirectory(tmp_path))
    path.write_text(json.dumps({"version": 2}))
    with pytest.raises(NewerFormatError, match=r"foreground-key\.json.*\b2\b"):
        SavedScores.read(path)


def test_metrics_match_reference_code(fixtures_directory):
    arrays = np.load(fixtures_directory / "spec/oracles/focus_metrics.npz")
    cases = json.loads((fixtures_directory / "spec/oracles/focus_metrics.json").read_text())
    assert len(cases) == 7
    for case, expected in cases.items():
        scores = vars(
            aggregate_metrics(
                [compute_image_metrics(arrays[f"{case}_pred"], arrays[f"{case}_gt"] > 128)]
            )
        )
        actual = {name: scores["s_measure" if name == "s" else name] for name in expected}
        assert actual == pytest.approx(expected, abs=1e-9), case


def test_directory_scores_match_pysodmetrics(fixtures_directory):
    directory = fixtures_directory / "data/foreground/pysodmetrics"
    expected = json.loads((directory / "version_performance.json").read_text())["v1_4_3"]
    scores = evaluate_foreground(directory / "preds", directory / "masks")
    actual = {
        "MAE": scores.mae,
        "Smeasure": scores.s_measure,
        "wFmeasure": scores.f_weighted,
        "sample_biber": scores.ber / 100,
        "sample_bif1": scores.f1,
    }
    for prefix, suffix in (("adp", "adaptive"), ("mean", "mean"), ("max", "max")):
        actual |= {f"{prefix}{m.upper()}m": getattr(scores, f"{m}_{suffix}") for m in "ef"}
    assert actual == pytest.approx({name: expected[name] for name in actual}, abs=1e-9)
    assert (scores.images, scores.empty_masks) == (3, 1)


@pytest.mark.filterwarnings("error")
def test_degenerate_masks_give_valid_metrics():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = rng.integers(1, 6, 2)
        grey, target = 85 * rng.integers(0, 4, shape, np.uint8), rng.random(shape) < rng.random()
        measures = compute_image_metrics(grey, target)
        auc = measures.pop("auc")
        assert all(np.isfinite(value).all() for value in measures.values())
        assert 0 <= measures["s_measure"] <= 1 + 1e-9
        if auc is not None:
            expected = binary_auroc(torch.tensor(grey / 255), torch.tensor(target).long())
            assert auc == pytest.approx(float(expected), abs=1e-6)
