"""Priming and pruning for `eval` (cues from the labels) and `segment` (cues from the user)."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from attncache.core.errors import AttncacheError
from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage
from attncache.data.labelled.classes import Classes, parse_cue
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.eval.addon_scoring import EvalAddOn, Prediction, Variant
from attncache.eval.result import EvalResult
from attncache.inference.addons import AddOn, AddOnContext, SavedClassifier
from attncache.inference.classifier import Classifier
from attncache.inference.decode import Segmentation
from attncache.inference.predictor import Predictor
from attncache.inference.settings import EvalSettings, StudentSource
from attncache.methods.leakage import build_training_image_record, check_no_leakage
from attncache.methods.priming.base_student import check_base_student, resolve_base_student
from attncache.methods.priming.controls import PRIMING_VARIANT, ControlEvaluator
from attncache.methods.priming.predictor import (
    PRUNING_MODES,
    PrimedPredictor,
    check_has_background,
    decode_pruned,
    get_class_indices,
)
from attncache.methods.priming.primer import Primer, load_primer

logger = logging.getLogger(__name__)

PRIVILEGED_NOTE = (
    "Priming's cues come from the labels of the scored images, which is privileged information. "
    "Do not compare cued scores with uncued benchmarks."
)
EXPERIMENTAL_NOTE = "Text cues are experimental: they have not been tested with real CLIP weights."


class PrimingAddOn(EvalAddOn):
    """Segments under a cue, by priming, pruning or both."""

    name = "primer"
    runs_student = True

    def __init__(self, primer: Primer | None, settings: EvalSettings) -> None:
        self.primer, self.cue, self.prune = primer, settings.cue, settings.prune
        self.noise = sorted({0.0, *map(float, settings.noise)})
        steps = [step for step, used in (("priming", primer), ("pruning", self.prune)) if used]
        self.title = "After " + " and ".join(steps)
        self.identity = {"weights_sha256": primer.weights_sha256 if primer else None}
        self.random_weights = primer is not None and primer.saved.random_weights
        self._present: dict[str, list[int]] | None = None
        self._cued: list[int] = []

    def resolve_student(self, source: StudentSource) -> StudentSource:
        return resolve_base_student(self.primer, source) if self.primer else source

    def resolve_classes(self, classes: Classes | None) -> Classes | None:
        if classes is None and self.primer is None:
            return None
        if classes is None and self.cue is None:
            raise AttncacheError('Pass the classes in the images, such as --cue "cat, grass".')
        classes = classes or (self.primer.architecture.classes if self.primer else [])
        self._check_pruning(classes)
        self._cued = list(range(len(classes))) if self.cue is None else parse_cue(self.cue, classes)
        self.identity |= {"cue": self._cued, "prune": self.prune}
        return classes

    def get_saved_classifier(self, classes: Classes) -> SavedClassifier | None:
        """Return the primer's example-based classifier, if it has one that covers `classes`."""
        primer = self.primer
        if primer is None or "examples_digest" not in primer.saved.settings:
            return None
        indices = get_class_indices(primer)
        unknown = [words[0] for words in classes if words[0].casefold() not in indices]
        if unknown:
            logger.warning("The primer has no examples of %r, so all classes use text.", unknown[0])
            return None
        labels = torch.full((len(indices),), -1)
        labels[[indices[words[0].casefold()] for words in classes]] = torch.arange(len(classes))
        query_classes = labels[primer.owners.cpu()]
        keep = query_classes >= 0
        if not keep.any():
            return None
        if missing := set(self._cued) - set(query_classes.tolist()):
            name = classes[min(missing)][0]
            logger.warning("The primer had no example of %r, so it is never predicted.", name)
        classifier = Classifier(primer.queries.cpu()[keep], query_classes[keep])
        return SavedClassifier(classifier, primer.saved.settings["examples_digest"])

    def check_dataset(self, dataset: SegmentationDataset) -> None:
        assert self.primer is not None
        self._check_pruning(dataset.classes)
        check_no_leakage("The primer", build_training_image_record(self.primer.saved), dataset)
        names = (sample.name for sample in dataset.samples)
        self._present = dict(zip(names, dataset.summary.present_classes, strict=True))
        self.identity |= {"noise": self.noise, "prune": self.prune or "logits"}

    def attach_predictor(self, predictor: Predictor | None, orientation: Orientation) -> None:
        assert predictor is not None
        self._predictor = predictor
        if self.primer is None:
            return
        check_base_student(self.primer, predictor.student)
        self._primed = PrimedPredictor(predictor, self.primer)
        if self._present is not None:
            prune = self.prune or "logits"
            self._controls = ControlEvaluator(self._primed, self._present, self.noise, prune)
            return
        self._primed.check_cued_classes(self._cued)
        if self.primer.architecture.cue == "text":
            logger.warning(EXPERIMENTAL_NOTE)

    def segment_image(
        self, decoded: DecodedImage, segment_base: Callable[[], Segmentation]
    ) -> Segmentation:
        if self.primer:
            return self._primed.segment_image(decoded.image, self._cued, [self.prune])[0]
        encoded = self._predictor.encode_image(decoded.image)
        return decode_pruned(self._predictor, encoded, self._cued, self.prune)

    def predict_variants(
        self, decoded: DecodedImage, predict_base: Callable[[], Prediction]
    ) -> Prediction:
        maps = self._controls.predict_variants(decoded.id, decoded.image)
        return Prediction(maps, Variant(PRIMING_VARIANT))

    def annotate_result(self, result: EvalResult, scores: Mapping[str, float]) -> EvalResult:
        notes = [PRIVILEGED_NOTE]
        if self.primer and self.primer.architecture.cue == "text":
            notes.append(EXPERIMENTAL_NOTE)
        return replace(result, notes=notes + result.notes)

    def _check_pruning(self, classes: Classes) -> None:
        if self.prune == "relabel":
            check_has_background(classes, "--prune relabel")


def open_addon(settings: EvalSettings, context: AddOnContext) -> AddOn:
    if settings.primer is None and settings.prune is None:
        raise AttncacheError("--cue needs --primer, --prune or both.")
    if settings.prune not in (None, *PRUNING_MODES):
        raise AttncacheError(f"--prune must be one of {PRUNING_MODES}, got {settings.prune!r}.")
    if not all(math.isfinite(sigma) and sigma >= 0 for sigma in settings.noise):
        raise AttncacheError(f"--noise must be finite and ≥ 0 (0–255 scale), got {settings.noise}.")
    return PrimingAddOn(None if settings.primer is None else load_primer(settings.primer), settings)
