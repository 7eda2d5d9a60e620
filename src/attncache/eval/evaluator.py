"""A benchmark with its protocol and classes, on which students or saved masks are scored."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.io.hashing import hash_json
from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage
from attncache.data.labelled.classes import has_background
from attncache.data.labelled.dataset import SegmentationDataset, check_mask_size
from attncache.data.labelled.examples import ExampleCrop, find_examples, hash_examples
from attncache.data.labelled.labels import Labels
from attncache.data.labelled.predictions import open_predictions
from attncache.eval import metrics
from attncache.eval.addon_scoring import EvalAddOn, Prediction, Variant
from attncache.eval.metrics import ImageTerms
from attncache.eval.pipeline import ScoringTask, get_image_keys, run_tasks
from attncache.eval.result import EvalResult, ResultDetails, VariantScores, compute_protocol_id
from attncache.eval.scoring import ImageScorer, ImageScores, aggregate_scores, sum_confusions
from attncache.inference.addons import AddOnContext, find_saved_classifier, open_addons
from attncache.inference.classifier import Classifier
from attncache.inference.mask_metadata import has_random_weights_flag
from attncache.inference.predictor import Predictor, build_classifier
from attncache.inference.protocols import resolve_protocol
from attncache.inference.settings import EvalSettings
from attncache.inference.visualization.overlay import build_palette
from attncache.runs.load import TrainedStudent
from attncache.runtime.device import resolve_device, resolve_dtype
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.kernels import freeze_for_inference

PREVIEW_COUNT = 6
MAX_SHARED_EVALUATORS = 16
"""Bounds the per-image scores in memory when a sweep varies the protocol."""
_BACKGROUND_BENCHMARKS = ("voc21", "coco-object", "context60")


class Evaluator:
    """Scores label maps on one benchmark, for any number of students.

    The dataset and settings are validated once, and the classes embedded once. Under torchrun
    every rank must make the same calls, and the images are partitioned among the ranks.
    """

    def __init__(
        self,
        dataset: SegmentationDataset,
        settings: EvalSettings | None = None,
        distributed: DistributedContext | None = None,
    ) -> None:
        settings = settings or EvalSettings()
        self.dataset, self.name, self.class_names = dataset, dataset.name, dataset.get_class_names()
        self.distributed = distributed or DistributedContext(resolve_device())
        self.dtype = resolve_dtype(settings.precision, self.distributed.device)
        self._images = {sample.name: sample.image for sample in dataset.samples}
        context = AddOnContext(self.distributed.device, self.dtype, self._images)
        self.addons = cast(list[EvalAddOn], open_addons(settings, context))

        self._examples: list[ExampleCrop] | None = None
        self._examples_digest: str | None = None
        self._saved_classifier: Classifier | None = None
        self._classifiers: dict[str, Classifier] = {}
        if settings.examples is not None:
            self._load_examples(Path(settings.examples).expanduser())
        elif saved := find_saved_classifier(self.addons, dataset.classes):
            self._saved_classifier, self._examples_digest = saved
        for addon in self.addons:
            addon.check_dataset(dataset)
        self.protocol = resolve_protocol(
            settings.protocol,
            self.name,
            settings.get_section("protocol"),
            by_example=self._examples_digest is not None,
            background=self.name in _BACKGROUND_BENCHMARKS or has_background(dataset.classes),
        )
        self._data_digest = dataset.summary.digest

    def list_conditions(self, student: TrainedStudent | None) -> list[dict[str, Any]]:
        """Return the conditions of the base result, and then of the result with add-ons, if any."""
        base: dict[str, Any] = {
            "benchmark": self.name,
            "split": self.dataset.split,
            "images": len(self.dataset.samples),
            "classes_digest": hash_json(self.dataset.classes)[:16],
            "data_digest": self._data_digest,
        }
        if self._examples_digest:
            base["examples_digest"] = self._examples_digest
        if self.dtype != torch.float32:
            base["precision"] = str(self.dtype).removeprefix("torch.")
        if student is None:
            base["protocol"] = {"boundary_pixels": self.protocol.boundary_pixels}
        else:
            base |= {
                "protocol": self.protocol.to_dict(),
                "classes_from": "examples" if self._examples_digest else "text",
                "student": student.config.model_dump(mode="json", exclude={"weights"}),
                "view": student.view.to_dict(),
                "blend": student.blend,
                "initial_weights_sha256": student.initial_weights_sha256,
            }
        if not self.addons:
            return [base]
        return [base, base | {addon.name: addon.identity for addon in self.addons}]

    def score_masks(self, directory: Path, orientation: Orientation) -> list[EvalResult]:
        """Score the PNG masks in `directory`, returning one result per `list_conditions` entry."""
        start_time = time.perf_counter()
        masks = open_predictions(directory, self._images, self.dataset.classes)

        def read_prediction(decoded: DecodedImage) -> Prediction:
            labels = masks.read_mask(decoded.id, orientation)
            check_mask_size(labels, decoded.image, f"The prediction {masks.paths[decoded.id]} is")
            return Prediction.from_labels(labels)

        task = self.build_task(read_prediction, orientation)
        (scores,) = run_tasks([task], orientation, self.distributed)
        random_weights = any(map(has_random_weights_flag, masks.paths.values()))
        return self.build_results(scores, None, random_weights, start_time)

    def compute_miou(self, student: TrainedStudent) -> float:
        """Return the base mIoU of `student`, without the cost of the other metrics."""
        class_count = len(self.class_names)

        def score_image(_: int, __: DecodedImage, labels: Labels, output: Prediction) -> ImageTerms:
            return metrics.compute_iou_terms(labels, output.maps[output.main], class_count)

        task = ScoringTask(self.dataset, self.build_predictor(student), score_image)
        (terms,) = run_tasks([task], student.view.orientation, self.distributed)
        return self._require_miou(aggregate_scores(terms, class_count).scores)

    def _load_examples(self, root: Path) -> None:
        self._examples = find_examples(root, self.name, self.dataset.classes)
        self._examples_digest, hashes = hash_examples(self._examples)
        scored = set(self.dataset.summary.image_hashes)
        for example, sha256 in zip(self._examples, hashes, strict=True):
            if sha256 in scored:
                raise AttncacheError(
                    f"--examples contains the evaluation image {example.image}, which would "
                    "inflate the scores. Use other images."
                )

    def build_predictor(self, student: TrainedStudent) -> Predictor:
        """Move `student` to the device and cast it to `self.dtype`, both in place."""
        freeze_for_inference(student, self.distributed.device, self.dtype)
        classes, key = self.dataset.classes, student.initial_weights_sha256
        if key not in self._classifiers:
            arguments = student, classes, self.protocol, self._examples, self.dtype
            self._classifiers[key] = self._saved_classifier or self.distributed.run_on_rank_zero(
                lambda: build_classifier(*arguments)
            )
        return Predictor(student, classes, self._classifiers[key], self.protocol, self.dtype)

    def build_task(
        self, source: Predictor | Callable[[DecodedImage], Prediction], orientation: Orientation
    ) -> ScoringTask[ImageScores]:
        """Attach the add-ons to `source`, and return the task that computes all metrics."""
        predictor = source if isinstance(source, Predictor) else None
        for addon in self.addons:
            addon.attach_predictor(predictor, orientation)
        samples = self.dataset.samples
        scorer = ImageScorer(len(self.class_names), self.protocol.boundary_pixels, predictor)
        previewed = {index * len(samples) // PREVIEW_COUNT for index in range(PREVIEW_COUNT)}

        def score_image(
            index: int, decoded: DecodedImage, ground_truth: Labels, prediction: Prediction
        ) -> ImageScores:
            preview = decoded.image if index in previewed else None
            return scorer.score_image(samples[index], ground_truth, prediction, preview)

        def predict_on_demand(decoded: DecodedImage) -> Prediction:
            assert predictor is not None
            return Prediction.from_labels(predictor(decoded.image).labels)

        if any(addon.runs_student for addon in self.addons):
            source = predict_on_demand
        return ScoringTask(self.dataset, source, score_image, self.addons, needs_features=True)

    def build_results(
        self, images: list[ImageScores], predictor: Predictor | None, is_random: bool, start: float
    ) -> list[EvalResult]:
        """Aggregate `images` into one result per `list_conditions` entry, timed from `start`."""
        all_conditions = self.list_conditions(predictor.student if predictor else None)
        variants, results = (next(iter(images[0].maps)), images[0].main), []
        for variant, conditions in zip(variants, all_conditions, strict=False):
            result = self._build_result(images, variant, conditions, predictor)
            seconds = time.perf_counter() - start
            results.append(replace(result, random_weights=is_random, seconds=seconds))
        if self.addons:
            results[1] = self._add_variants(results[1], images)
        return results

    def _build_result(
        self,
        images: list[ImageScores],
        variant: Variant,
        conditions: dict[str, Any],
        predictor: Predictor | None,
    ) -> EvalResult:
        names, maps = self.class_names, [image.maps[variant] for image in images]
        image_terms = [image.maps[variant].terms | image.feature_terms for image in images]
        terms, scores = aggregate_scores(image_terms, len(names))
        sums = metrics.densify_terms(terms["miou"], len(names)).sum(1)
        ious = [None if np.isnan(x) else x for x in metrics.compute_per_class_scores(sums).tolist()]
        queried = predictor.classifier.class_indices.tolist() if predictor else range(len(names))
        trained_on = self._count_training_images(predictor.student) if predictor else None
        previews = [item.preview for item in maps if item.preview]
        colours = ["#" + colour.tobytes().hex() for colour in build_palette(len(names))]
        notes = []
        if trained_on:
            notes.append(
                f"The student was trained, without labels, on {trained_on:,} of the "
                f"{format_count(len(images), 'scored image')} of {self.name}."
            )
        return EvalResult(
            benchmark=self.name,
            images=len(images),
            miou=self._require_miou(scores),
            pixel_accuracy=scores["pixel_accuracy"],
            boundary_f=scores.get("boundary_f"),
            boundary_iou=scores["boundary_iou"],
            auc=scores.get("auc"),
            regions={name: v for name, v in scores.items() if name.startswith(("things", "stuff"))},
            per_class=dict(zip(names, ious, strict=True)),
            classes_without_examples=[n for k, n in enumerate(names) if k not in queried],
            protocol_id=compute_protocol_id(conditions),
            conditions=conditions,
            model=predictor.student.get_provenance() if predictor else {},
            random_weights=False,
            seconds=0,
            details=ResultDetails(terms, sum_confusions(maps), previews, colours=colours),
            notes=notes,
            trained_on=trained_on,
        )

    def _add_variants(self, result: EvalResult, images: list[ImageScores]) -> EvalResult:
        rows, terms, class_count = [], [], len(self.class_names)
        for variant in sorted(images[0].maps, key=lambda variant: variant.noise):
            totals = aggregate_scores([image.maps[variant].terms for image in images], class_count)
            rows.append(cast(VariantScores, variant._asdict() | totals.scores))
            terms.append(totals.terms)
        random_weights = result.random_weights or any(a.random_weights for a in self.addons)
        details = replace(result.details, variants=terms)
        result = replace(result, variants=rows, random_weights=random_weights, details=details)
        addon_scores = aggregate_scores([image.addon_terms for image in images], class_count).scores
        for addon in self.addons:
            result = addon.annotate_result(result, addon_scores)
        return result

    def _count_training_images(self, student: TrainedStudent) -> int | None:
        """Count the evaluation images that `student` was trained on. None if unrecorded."""
        if student.info.step == 0:
            return 0
        if not student.trained_on:
            return None
        return sum(h in student.trained_on for h in self.dataset.summary.image_hashes if h)

    def _require_miou(self, scores: dict[str, float]) -> float:
        if "miou" not in scores:
            masks = format_count(len(self.dataset.samples), "mask")
            raise AttncacheError(f"Every pixel of the {masks} is ignored. Check the label values.")
        return scores["miou"]


def group_by_images(evaluators: Sequence[Evaluator]) -> list[list[Evaluator]]:
    """Partition `evaluators` into groups that have images in common."""
    groups: list[list[Evaluator]] = []
    for evaluator in evaluators:
        keys = set(get_image_keys(evaluator.dataset))
        for group in groups:
            has_capacity = len(group) < MAX_SHARED_EVALUATORS
            if has_capacity and not keys.isdisjoint(get_image_keys(group[0].dataset)):
                group.append(evaluator)
                break
        else:
            groups.append([evaluator])
    return groups


def score_student(
    student: TrainedStudent,
    evaluators: Sequence[Evaluator],
    before_chunk: Callable[[], None] | None = None,
) -> Iterator[tuple[Evaluator, list[EvalResult]]]:
    """Yield each of `evaluators` with one result per `list_conditions` entry, in completion order.

    Images common to several evaluators are encoded once. `before_chunk` is as in `run_tasks`.
    """
    if len(dtypes := {evaluator.dtype for evaluator in evaluators}) > 1:
        raise ValueError(f"`student` is cast in place, so evaluators need one dtype; got {dtypes}.")
    orientation = student.view.orientation
    for group in group_by_images(evaluators):
        start_time = time.perf_counter()
        predictors = {evaluator: evaluator.build_predictor(student) for evaluator in group}
        tasks = [evaluator.build_task(predictors[evaluator], orientation) for evaluator in group]
        all_scores = run_tasks(tasks, orientation, group[0].distributed, before_chunk)
        for (evaluator, predictor), scores in zip(predictors.items(), all_scores, strict=True):
            results = evaluator.build_results(scores, predictor, student.random_weights, start_time)
            yield evaluator, results
