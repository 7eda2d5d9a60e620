"""`train --validate`: a student's mIoU before training and after each epoch."""

import logging
from pathlib import Path

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.settings import Recipe
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.eval.evaluator import Evaluator
from attncache.inference.settings import EvalSettings
from attncache.runs.load import snapshot_student
from attncache.runs.run_directory import RunSummary
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.ranks import get_rank_partition
from attncache.train.distil.objective import DistillationObjective
from attncache.train.loader import BatchLoader
from attncache.train.loop import ValidationFn
from attncache.train.objective import Objective

logger = logging.getLogger(__name__)


def build_validator(
    benchmark: str | None,
    data: str | Path | None,
    protocol: str | None,
    recipe: Recipe,
    loader: BatchLoader,
) -> ValidationFn | None:
    """Build a callback that scores `benchmark` as `eval` does, but in `train.precision`."""
    if benchmark is None and data is None and protocol is None:
        return None
    if benchmark is None or data is None:
        raise AttncacheError("Validation requires both --validate BENCHMARK and --data DIRECTORY.")
    settings = EvalSettings(protocol, precision=recipe.train.precision)
    dataset = SegmentationDataset(benchmark, data, "val")
    evaluator = Evaluator(dataset, settings, DistributedContext(loader.device))
    overlap = set(loader.image_hashes.values()).intersection(evaluator.dataset.summary.image_hashes)
    if overlap and not get_rank_partition().index:
        logger.warning(
            "The training data contains %s of %s, without labels, which may inflate the mIoU.",
            *(format_count(len(overlap), "validation image"), evaluator.name),
        )
    name = f"miou_{evaluator.name}_{evaluator.protocol.name}"

    def validate_student(objective: Objective) -> dict[str, float]:
        assert isinstance(objective, DistillationObjective)
        return {name: evaluator.compute_miou(snapshot_student(objective.student, recipe))}

    return validate_student


def warn_on_regression(run: RunSummary) -> None:
    """Log a warning for each validation metric of `run` that ends below its initial value."""
    first, last = run.validation.get(0, {}), run.validation.get(run.steps, {})
    for name in first.keys() & last.keys():
        if last[name] < first[name] and not get_rank_partition().index:
            logger.warning(
                "Training made the student worse: %s fell from %.2f to %.2f. Use the untrained "
                "student, or train with more images or a lower train.lr.",
                *(name, first[name], last[name]),
            )
