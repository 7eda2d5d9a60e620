"""The part of the add-on interface that evaluation uses: extra label maps and metrics."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from attncache.data.image import DecodedImage
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import Labels
from attncache.eval.metrics import ImageTerms
from attncache.eval.result import BASE_VARIANT, EvalResult
from attncache.inference.addons import AddOn


class Variant(NamedTuple):
    """The name of a label map, and the standard deviation of its input's pixel noise."""

    name: str
    noise: float = 0


@dataclass(frozen=True)
class Prediction:
    """The label maps to score for one image. The first is the base map, without add-ons."""

    maps: dict[Variant, Labels]
    main: Variant
    """The variant whose scores are the result's top-level metrics."""
    features: Tensor | None = None
    """(h, w, C), from a single pass."""
    ground_truth_hook: Callable[[Labels], tuple[dict[Variant, Labels], ImageTerms]] | None = None
    """Returns the maps and metric terms that need the ground truth. Runs on a worker thread."""

    @classmethod
    def from_labels(cls, labels: Labels, features: Tensor | None = None) -> "Prediction":
        return cls({Variant(BASE_VARIANT): labels}, Variant(BASE_VARIANT), features)


class EvalAddOn(AddOn):
    """An `AddOn` that `Evaluator` can score. Every entry of `ADDONS` implements it."""

    @abstractmethod
    def check_dataset(self, dataset: SegmentationDataset) -> None:
        """Record the images of `dataset`, and reject any whose labels were used in training."""

    @abstractmethod
    def predict_variants(
        self, decoded: DecodedImage, predict_base: Callable[[], Prediction]
    ) -> Prediction:
        """Return this add-on's maps and controls. `predict_base` predicts without it."""

    @abstractmethod
    def annotate_result(self, result: EvalResult, scores: Mapping[str, float]) -> EvalResult:
        """Add notes to `result`, and the `scores` of the terms from `ground_truth_hook`."""
