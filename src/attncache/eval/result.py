"""The result of one evaluation, and its file."""

import json
import logging
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from attncache.core.io.hashing import hash_json
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.versioned_json import read_versioned_json
from attncache.eval.metrics import ConfusionCounts, MetricTerms

logger = logging.getLogger(__name__)

RESULTS_DIRECTORY = "eval"
"""The subdirectory of a run that contains its results."""
RESULT_VERSION = 1
MIOU_TOLERANCE = 0.05
"""The bound on rounding differences between devices, in mIoU points."""

BASE_VARIANT = "plain"
"""The name of the variant without add-ons."""
CONTROLS = {"priming": "constant cue"}
"""The control with which a variant is also compared, by variant name."""
_ADDONS = {
    "primer": ("Priming", "primed with privileged cues from the labels"),
    "segfix": ("SegFix", "refined by SegFix"),
}


class VariantScores(TypedDict):
    """The scores of one step or control of an add-on. With noise, only mIoU is present."""

    name: str
    noise: float
    miou: float
    pixel_accuracy: NotRequired[float]
    boundary_f: NotRequired[float]
    boundary_iou: NotRequired[float]


@dataclass(frozen=True)
class ResultDetails:
    """Data for reports, which is saved but not printed."""

    terms: dict[str, list[MetricTerms]]
    """For each metric, each image's terms."""
    confusion: ConfusionCounts
    previews: list[dict[str, str]]
    """For a few images: the `name`, and as data URLs the `image`, `truth` and `predicted`."""
    variants: list[dict[str, list[MetricTerms]]] = field(default_factory=list)
    """The terms of each of the result's `variants`."""
    colours: list[str] = field(default_factory=list)
    """The preview colour of each class, as #rrggbb, if recorded."""


@dataclass(frozen=True)
class EvalResult:
    """One model's scores on one benchmark, in percent."""

    benchmark: str
    images: int
    miou: float
    pixel_accuracy: float
    boundary_f: float | None
    boundary_iou: float
    auc: float | None
    """Dense-feature AUC at the training input size. None for external predictions."""
    regions: dict[str, float]
    """For `coco-regions`: mean per-class accuracies, such as `things_boxes_top1`."""
    per_class: dict[str, float | None]
    """IoU. None for a class that is neither labelled nor predicted, which mIoU excludes."""
    classes_without_examples: list[str]
    protocol_id: str
    conditions: dict[str, Any]
    """The settings on which comparable results must agree. `protocol_id` is its digest."""
    model: dict[str, Any]
    random_weights: bool
    seconds: float
    details: ResultDetails
    version: int = RESULT_VERSION
    variants: list[VariantScores] = field(default_factory=list)
    """With SegFix or a primer, each step and control. The first is without them."""
    segfix: dict[str, float | None] = field(default_factory=dict)
    """Metrics of the offsets, such as `mask_f` and `direction_accuracy`."""
    notes: list[str] = field(default_factory=list)
    trained_on: int | None = None
    """The number of images in the student's unlabelled training set. None if unknown."""
    kind: Literal["segmentation"] = "segmentation"

    def list_addon_titles(self) -> list[str]:
        return [title for key, (title, _) in _ADDONS.items() if key in self.conditions]

    def format_caption(self) -> str:
        conditions = self.conditions
        parts = [self.benchmark, f"{self.images} {conditions['split']} images"]
        if self.model:
            parts.append(f"protocol {conditions['protocol']['name']} ({self.protocol_id})")
            parts.append(f"classes from {conditions['classes_from']}")
        else:
            parts.append(f"given predictions ({self.protocol_id})")
        if self.classes_without_examples:
            parts[-1] += f" ({len(self.classes_without_examples)} without any)"
        parts += [phrase for key, (_, phrase) in _ADDONS.items() if key in conditions]
        return ", ".join(parts)

    def to_summary_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "details"}

    def save_json(self, path: Path) -> None:
        """Write the result to `path`, unless an untracked file there has the same result."""
        existing = check_result_writable(path, self.conditions, self.model)
        if existing and math.isclose(existing.miou, self.miou, abs_tol=MIOU_TOLERANCE):
            logger.warning("%s already contains this result, so it is not modified.", path)
        else:
            outputs, name = _get_output_location(path)
            outputs.write_file(name, json.dumps(asdict(self)).encode())


def compute_protocol_id(conditions: dict[str, Any]) -> str:
    return hash_json(conditions)[:12]


def format_result_name(conditions: dict[str, Any]) -> str:
    return f"{conditions['benchmark']}-{compute_protocol_id(conditions)}.json"


def get_result_path(run: Path, conditions: dict[str, Any]) -> Path:
    return run / RESULTS_DIRECTORY / format_result_name(conditions)


def check_result_writable(
    path: Path, conditions: dict[str, Any], model: dict[str, Any]
) -> EvalResult | None:
    """Raise if `path` is untracked, unless it matches `model` and `conditions`; then return it."""
    outputs, name = _get_output_location(path)
    if outputs.can_overwrite_file(name):
        return None
    existing = read_result(path)
    same_student = model and existing.model.get("weights_sha256") == model["weights_sha256"]
    if not same_student or existing.protocol_id != compute_protocol_id(conditions):
        outputs.check_can_overwrite([name])
    return existing


def read_result(path: Path) -> EvalResult:
    hint = "Expected a result of `attncache eval`. Move it."
    return read_versioned_json(path, EvalResult, RESULT_VERSION, hint)


def _get_output_location(path: Path) -> tuple[OutputDirectory, str]:
    """Split `path` at the run directory, so that the output manifest stays out of `eval/`."""
    directory = path.parent.parent if path.parent.name == RESULTS_DIRECTORY else path.parent
    return OutputDirectory(directory), path.relative_to(directory).as_posix()
