"""The optimised inference paths against reference loops and open_clip."""

import math

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import interpolate, normalize, pad
from torchvision.ops import roi_align

from attncache import load_recipe
from attncache.core import geometry
from attncache.data.labelled.benchmarks import open_benchmark
from attncache.data.labelled.classes import get_background_class
from attncache.data.labelled.examples import ExampleCrop
from attncache.eval.auc import compute_patch_labels
from attncache.eval.regions import compute_region_terms
from attncache.inference import decode, smooth
from attncache.inference.classifier import (
    Classifier,
    build_example_classifier,
    build_text_classifier,
)
from attncache.inference.predictor import Predictor
from attncache.inference.protocols import EvalProtocol
from attncache.models.prompts import fill_templates
from attncache.runs.load import untrained_student
from tests.checkpoints import TINY_RECIPE
from tests.support import make_image

STUDENT = untrained_student(TINY_RECIPE)
SINGLE = EvalProtocol(name="single", sliding=False)
CLASS_INDICES = torch.tensor([0, 0, 1, 2, 2, 4])


def make_noise_image(size):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))


def make_predictor(classifier, protocol):
    return Predictor(STUDENT, [(name,) for name in "abcde"], classifier, protocol)


def make_classifier(image, protocol):
    """Build queries orthogonal to the image's mean feature, so that several classes appear."""
    features = normalize(
        make_predictor(None, protocol).encode_image(image).features[:2].flatten(0, 1), dim=-1
    )
    mean = normalize(features.mean(0), dim=0)
    selected = features[torch.linspace(0, len(features) - 1, len(CLASS_INDICES)).long()]
    return Classifier(
        normalize(selected - (selected @ mean)[:, None] * mean, dim=-1), CLASS_INDICES
    )


def resize_bilinear(logits, size):
    return interpolate(logits, size, mode="bilinear", align_corners=False)


def compute_cosines(pixels, queries):
    dense = normalize(STUDENT(pixels).dense, dim=-1)
    return resize_bilinear(
        (dense @ queries.T).mT.unflatten(2, (pixels.shape[2] // 16, -1)), pixels.shape[2:]
    )


def compute_sliding_logits(image, queries, p):
    factor = min(p.long_side / max(image.size), p.short_side / min(image.size))
    height, width = (math.floor(side * factor + 0.5) for side in image.size[::-1])
    pixels = resize_bilinear(
        torch.tensor(np.asarray(image)).permute(2, 0, 1)[None].float(), (height, width)
    )
    pixels = STUDENT.normalise(pixels.round().permute(0, 2, 3, 1))
    total, count = torch.zeros(1, len(queries), height, width), torch.zeros(height, width)
    for row in range(math.ceil(max(height - p.window, 0) / p.stride) + 1):
        for column in range(math.ceil(max(width - p.window, 0) / p.stride) + 1):
            y1, x1 = (
                min(row * p.stride + p.window, height),
                min(column * p.stride + p.window, width),
            )
            y0, x0 = max(y1 - p.window, 0), max(x1 - p.window, 0)
            pad_h, pad_w = -(y1 - y0) % 16, -(x1 - x0) % 16
            padding = (pad_w // 2, pad_w - pad_w // 2, pad_h // 2, pad_h - pad_h // 2)
            logits = compute_cosines(pad(pixels[..., y0:y1, x0:x1], padding), queries)
            total[..., y0:y1, x0:x1] += logits[..., padding[2] :, padding[0] :][
                ..., : y1 - y0, : x1 - x0
            ]
            count[y0:y1, x0:x1] += 1
    return total / count


def compute_single_pass_logits(image, queries, _):
    fitted = geometry.resize_longest_side(image, 64)
    logits = compute_cosines(
        STUDENT.normalise(torch.tensor(geometry.pad_to_square(fitted))[None]), queries
    )
    return logits[..., : fitted.shape[0], : fitted.shape[1]]


@pytest.mark.parametrize("size", [(200, 131), (50, 75), (300, 37), (64, 64)])
@pytest.mark.parametrize(
    "changes", [{}, {"threshold": 0.7}, {"window": 56, "stride": 56}, {"sliding": False}]
)
def test_labels_match_reference_loop(monkeypatch, size, changes):
    monkeypatch.setitem(decode.MAX_SCORES_PER_TILE, "cpu", 5000)
    sizes = {"short_side": 90, "long_side": 220, "window": 48, "stride": 20}
    protocol, image = EvalProtocol(name="test", **sizes | changes), make_noise_image(size)
    classifier = make_classifier(image, protocol)
    logits = (compute_sliding_logits if protocol.sliding else compute_single_pass_logits)(
        image, classifier.queries, protocol
    )
    probabilities = (40 * resize_bilinear(logits, size[::-1])[0]).softmax(0)
    classes = torch.stack(
        [(probabilities * (k == CLASS_INDICES)[:, None, None]).amax(0) for k in range(5)]
    )
    expected = classes.argmax(0).where(classes.amax(0) >= protocol.threshold, 0)
    if protocol.threshold:
        assert not torch.equal(expected, classes.argmax(0))

    actual = make_predictor(classifier, protocol)(image)
    assert len(np.unique(actual.labels)) > 1
    assert np.mean(actual.labels == expected.numpy()) > 0.9995
    np.testing.assert_allclose(actual.probabilities, classes / classes.sum(0), atol=1e-4)


def test_single_pass_without_padding_uses_the_native_grid():
    student, image = (
        untrained_student(load_recipe(TINY_RECIPE, {"view.padding": False})),
        make_noise_image((90, 70)),
    )
    queries = make_classifier(image, SINGLE).queries
    pixels = torch.tensor(geometry.resize_image(image, (64, 48)))[None]
    expected = resize_bilinear(compute_cosines(student.normalise(pixels), queries), (70, 90))[
        0
    ].argmax(0)
    encoded = Predictor(student, [], None, SINGLE).encode_image(image)
    labels = decode.PixelScores(
        encoded, Classifier(queries, torch.arange(6)), SINGLE
    ).compute_labels()
    assert encoded.features.shape[:2] == (3, 4)
    assert np.mean(labels == expected.numpy()) > 0.9995
    blocks = np.arange(12, dtype=np.uint16).reshape(3, 4).repeat(23, 0).repeat(22, 1)
    assert compute_patch_labels(blocks, geometry.Grid(3, 4), padded=False).tolist() == list(
        range(12)
    )


def test_pamr_matches_a_loop_over_pixels():
    generator = torch.Generator().manual_seed(0)
    image, scores = (torch.rand(n, 6, 7, generator=generator) for n in (3, 2))
    expected, steps = scores, [(y, x) for d in (1, 3) for y in (-d, 0, d) for x in (-d, 0, d)]
    for _ in range(2):
        before, expected = expected, torch.empty_like(scores)
        for y, x in np.ndindex(6, 7):
            rows, columns = (np.array(steps) + np.array([y, x])).clip(0, (5, 6)).T
            window, others = image[:, rows, columns], torch.tensor(steps).any(1)
            distances = (window - image[:, y, x, None]).abs() / (0.1 * window.std(1, keepdim=True))
            weights = (-distances.mean(0))[others].softmax(0)
            expected[:, y, x] = before[:, rows, columns][:, others] @ weights
    torch.testing.assert_close(smooth.apply_pamr(image, scores, (1, 3), 2, 0.1), expected)


def test_smoothing_aligns_boundaries_with_edges_before_thresholding():
    pixels = np.zeros((160, 160, 3), np.uint8)
    pixels[:, 85:] = 200
    features = torch.zeros(4, 4, 4)
    features[:, :2, 1] = features[:, 2:, 2] = 1  # these meet at column 80
    encoded = make_predictor(None, SINGLE).encode_image(Image.fromarray(pixels))
    encoded = encoded._replace(features=features)

    def build_scores(**changes):
        protocol = SINGLE.model_copy(update={"logit_scale": 3, **changes})
        return decode.PixelScores(encoded, Classifier(torch.eye(4), torch.arange(4)), protocol)

    unsmoothed, smoothed = build_scores(), build_scores(smooth=True)
    assert (unsmoothed.compute_labels()[80] == 1).sum() == 80
    # Smoothing runs at another resolution, which can shift the boundary by one pixel.
    assert abs((smoothed.compute_labels()[80] == 1).sum() - 85) <= 1
    probabilities = smoothed.compute_probabilities(4)
    np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(0), smoothed.compute_labels())
    expected = np.where(smoothed.compute_confidence() >= 0.7, smoothed.compute_labels(), 0)
    np.testing.assert_array_equal(
        build_scores(smooth=True, threshold=0.7).compute_labels(), expected
    )
    assert 0 < (expected == 0).sum() != (build_scores(threshold=0.7).compute_labels() == 0).sum()


@pytest.mark.parametrize("background_words", [True, False])
def test_text_queries_match_open_clip(tmp_path, background_words):
    vision = {"image_size": 32, "layers": 3, "width": 32, "head_width": 16}
    clip = open_clip.CLIP(
        16, vision, {"width": 128, "heads": 2, "layers": 2}, quick_gelu=True
    ).eval()
    save_file(clip.state_dict(), tmp_path / "clip.safetensors")
    settings = {
        "model": "vit_base_patch16_clip_quickgelu_224",
        "weights": tmp_path / "clip.safetensors",
    }
    student = untrained_student(load_recipe("tiny", {"student": settings}))
    classes = [*get_background_class("coco-background"), ("background", "sausage " * 90)]
    actual = build_text_classifier(
        student, classes, EvalProtocol(name="test", background_words=background_words)
    )

    words = [*(classes[0][1:] if background_words else ["background"]), *classes[1]]
    for word, query in zip(words, actual.queries, strict=True):
        tokens = open_clip.tokenize([fill(word) for fill in open_clip.OPENAI_IMAGENET_TEMPLATES])
        expected = normalize(clip.encode_text(tokens, normalize=True).mean(0), dim=0)
        torch.testing.assert_close(query, expected)
    assert actual.class_indices.tolist() == [0] * (len(words) - 2) + [1, 1]


@pytest.mark.parametrize(("kind", "file"), [("region", "region63"), ("imagenet", "imagenet80")])
def test_templates_match_the_published_ones(fixtures_directory, kind, file):
    lines = (fixtures_directory / f"spec/vocab/templates_{file}.txt").read_text().splitlines()
    for name, article in (("cat", "a"), ("oven", "an")):
        expected = [line.format(name, article=article) for line in lines]
        assert sorted(fill_templates(name, kind)) == sorted(expected)


def test_example_query_is_the_mean_crop_embedding(images):
    examples = [
        ExampleCrop(3, images / "00.png"),
        ExampleCrop(1, images / "01.png", (0, 0, 0.5, 1)),
    ]
    actual = build_example_classifier(STUDENT, [*examples, ExampleCrop(3, images / "02.png")])
    left = make_image(1).crop((0, 0, round(make_image(1).width / 2), make_image(1).height))
    crops = [
        geometry.pad_to_square(geometry.resize_longest_side(image, 32), centred=True)
        for image in (left, make_image(0), make_image(2))
    ]
    unit = normalize(STUDENT.trunk(STUDENT.normalise(torch.tensor(np.stack(crops)))), dim=-1)
    assert actual.class_indices.tolist() == [1, 3]
    torch.testing.assert_close(
        actual.queries, normalize(torch.stack([unit[0], unit[1:].sum(0)]), dim=-1)
    )


def test_regions_are_classified_by_their_pooled_features(fixtures_directory):
    sample = open_benchmark(
        "coco-regions", fixtures_directory / "data/coco-panoptic-sample"
    ).samples[0]
    labels = torch.tensor(sample.labels().astype(int)).clamp(max=133)
    side = max(labels.shape)
    one_hot = torch.eye(134)[
        pad(labels, (0, side - labels.shape[1], 0, side - labels.shape[0]), value=133)
    ]
    features = interpolate(one_hot.permute(2, 0, 1)[None, :133], (80, 80), mode="area")
    segments = sample.segments()
    terms = compute_region_terms(
        features[0].permute(1, 2, 0), segments, Classifier(torch.eye(133), torch.arange(133))
    )
    for kind in ("things", "stuff"):
        assert np.mean([hit for _, hit, _ in terms[f"{kind}_masks_top1"]]) > 0.9

    things = [s for s in segments if s.is_thing and s.box[2] * s.box[3] >= 64]
    boxes = (
        torch.tensor([[x, y, x + w, y + h] for x, y, w, h in (s.box for s in things)]) * 80 / side
    )
    best = roi_align(features, [boxes], 1, aligned=True).flatten(1).argmax(1).tolist()
    expected = [
        [s.label, float(s.label == actual), 1] for s, actual in zip(things, best, strict=True)
    ]
    assert terms["things_boxes_top1"] == expected
