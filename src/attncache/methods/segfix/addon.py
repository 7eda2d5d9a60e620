"""SegFix for `eval` and `segment`: refined masks, and the upper bound from true offsets."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import Labels
from attncache.eval.addon_scoring import EvalAddOn, Prediction, Variant
from attncache.eval.metrics import ImageTerms
from attncache.eval.result import BASE_VARIANT, EvalResult
from attncache.inference.addons import AddOn, AddOnContext
from attncache.inference.decode import Probabilities, Segmentation
from attncache.inference.predictor import Predictor
from attncache.inference.settings import EvalSettings
from attncache.methods.leakage import check_no_leakage
from attncache.methods.segfix import ground_truth
from attncache.methods.segfix.offsets import ZERO_OFFSET, OffsetPrediction, shift_labels
from attncache.methods.segfix.sources import OffsetSource

REFINED, CEILING = "SegFix", "true offsets"


class SegFixAddOn(EvalAddOn):
    """Refines the boundaries of the preceding label map."""

    name, title = "segfix", "After SegFix"

    def __init__(self, source: OffsetSource) -> None:
        self.source, self.identity = source, source.identity
        self.random_weights = source.random_weights
        config = ground_truth.GroundTruthConfig(**source.record.get("truth", {}))
        self._target_config = config.model_copy(update={"deepest": config.width + 1})
        self._coarse = Variant(BASE_VARIANT)

    def check_dataset(self, dataset: SegmentationDataset) -> None:
        check_no_leakage("SegFix", self.source.record, dataset)

    def attach_predictor(self, predictor: Predictor | None, orientation: Orientation) -> None:
        self._orientation = orientation

    def segment_image(
        self, decoded: DecodedImage, segment_base: Callable[[], Segmentation]
    ) -> Segmentation:
        offsets = self.source.get_offsets(decoded, self._orientation).offsets
        scale, coarse = self.source.scale, segment_base()

        def shift_probabilities() -> Probabilities:
            return np.stack([shift_labels(x, offsets, scale) for x in coarse.probabilities])

        return Segmentation(shift_labels(coarse.labels, offsets, scale), shift_probabilities)

    def predict_variants(
        self, decoded: DecodedImage, predict_base: Callable[[], Prediction]
    ) -> Prediction:
        predicted, coarse = self.source.get_offsets(decoded, self._orientation), predict_base()
        labels, scale = coarse.maps[coarse.main], self.source.scale
        self._coarse = coarse.main
        refined, ceiling = (_derive_variant(coarse.main, step) for step in (REFINED, CEILING))

        def apply_ground_truth(target_labels: Labels) -> tuple[dict[Variant, Labels], ImageTerms]:
            target = ground_truth.compute_ground_truth(target_labels, self._target_config)
            maps = {
                refined: shift_labels(labels, predicted.offsets, scale),
                ceiling: shift_labels(labels, target.offsets, scale),
            }
            return maps, compute_offset_terms(target, predicted)

        return replace(coarse, main=refined, ground_truth_hook=apply_ground_truth)

    def annotate_result(self, result: EvalResult, scores: Mapping[str, float]) -> EvalResult:
        boundary_f = {
            Variant(row["name"], row["noise"]): row.get("boundary_f", 0) for row in result.variants
        }
        base = boundary_f[self._coarse]
        after, best = (boundary_f[_derive_variant(self._coarse, s)] for s in (REFINED, CEILING))
        quality = {n: scores.get(n) for n in ("mask_f", "direction_accuracy", "offset_accuracy")}
        percentage = 100 * (after - base) / (best - base) if best > base else None
        return replace(result, segfix=quality | {"share_of_ceiling": percentage})


def open_addon(settings: EvalSettings, context: AddOnContext) -> AddOn:
    assert settings.segfix is not None
    changes, (device, dtype, images) = settings.get_section("segfix"), context
    return SegFixAddOn(OffsetSource(settings.segfix, changes, images, device, dtype))


def compute_offset_terms(
    target: ground_truth.SegFixGroundTruth, predicted: OffsetPrediction
) -> ImageTerms:
    """Return metric terms for the `predicted` boundary, and its directions on the true boundary."""
    expected = target.boundary == 1
    actual = (predicted.offsets != ZERO_OFFSET) & (target.boundary >= 0)
    counts = {"mask_f": (2 * (expected & actual).sum(), expected.sum() + actual.sum())}
    for name, directions in zip(("offset", "direction"), predicted, strict=True):
        if directions is not None:
            correct = (directions == target.direction)[expected]
            counts[f"{name}_accuracy"] = correct.sum(), expected.sum()
    return {name: [[0, int(hits), int(total)]] for name, (hits, total) in counts.items()}


def _derive_variant(coarse: Variant, step: str) -> Variant:
    return Variant(step if coarse.name == BASE_VARIANT else f"{coarse.name} and {step}")
