"""Differences between experiments, with intervals over images and over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from attncache.eval.intervals import compute_paired_gain, sample_bootstrap_weights
from attncache.eval.metrics import MetricTerms, compute_class_mean, densify_terms
from attncache.eval.result import BASE_VARIANT, CONTROLS
from attncache.reports import experiments
from attncache.reports.experiments import ExperimentComparison, ExperimentConfig, Settings

MIN_IMAGES = 10
"""With fewer images the bootstrap is unreliable, so every difference counts as within noise."""
MEAN_MIOU = "mean_miou"
METRIC_TITLES = {
    MEAN_MIOU: "Mean mIoU",
    "miou": "mIoU",
    "auc": "Feature AUC",
    "boundary_f": "Boundary F",
    "boundary_iou": "Boundary IoU",
    "pixel_accuracy": "Pixel accuracy",
    "things_boxes_top1": "Thing boxes, top-1",
    "things_masks_top1": "Thing masks, top-1",
    "stuff_masks_top1": "Stuff masks, top-1",
}
OFFSET_METRIC_TITLES = {
    "mask_f": "mask F-score",
    "direction_accuracy": "direction accuracy",
    "offset_accuracy": "offset accuracy",
    "share_of_ceiling": "fraction of the ground-truth offsets' gain in boundary F",
}
VARIANT_METRICS = ("miou", "boundary_f", "boundary_iou")
Scores = NDArray[np.float64]
"""(repeats, 1 + resamples). The first column takes every image once."""


@dataclass(frozen=True)
class Difference:
    """An experiment's gain over a baseline, with its uncertainty."""

    gain: float
    low: float
    high: float
    """The paired 95% bootstrap interval over images, of the mean over repeats."""
    seed_ci95: float | None
    """Half the width of the paired 95% interval over repeats. None for a single repeat."""
    within_noise: bool
    """Whether either interval includes zero, or there are too few images."""


@dataclass(frozen=True)
class ReportRow:
    """One experiment's score by one metric on one benchmark."""

    benchmark: str
    protocol_id: str
    scored: str
    """A description of the images, protocol and classes."""
    metric: str
    arm: str
    """The experiment's name."""
    repeats: int
    mean: float
    sd: float | None
    """Over repeats."""
    against: dict[str, Difference]
    """By baseline: `none`, `untrained` and `calibrated`, or `plain` and `constant cue`."""
    settings: Settings = field(default_factory=dict)
    """The settings that vary within the study and can affect this experiment."""
    noise: float = 0
    """The standard deviation of the noise that was added to the pixels."""


@dataclass(frozen=True)
class HeadlineRow:
    """An experiment's mIoU on each benchmark, and the row for their mean."""

    by_benchmark: dict[str, float]
    row: ReportRow


class _Bootstrap:
    """Resamples of a comparison's images. All experiments use the same ones, which pairs them."""

    def __init__(self, comparison: ExperimentComparison) -> None:
        self.comparison = comparison
        self.weights = sample_bootstrap_weights(comparison.reference_result.images)

    def compute_scores(self, repeats: Sequence[list[MetricTerms]]) -> Scores:
        class_count = len(self.comparison.reference_result.per_class)
        sums = (self.weights @ densify_terms(terms, class_count) for terms in repeats)
        return np.array(list(map(compute_class_mean, sums)))

    def score_experiments(self, metric: str) -> dict[ExperimentConfig, Scores]:
        return {
            config: self.compute_scores([result.details.terms[metric] for result in results])
            for config, results in self.comparison.results.items()
        }


def compare_experiments(comparison: ExperimentComparison) -> list[ReportRow]:
    """Compare every experiment with its baselines, by every metric."""
    reference, bootstrap, rows = comparison.reference_result, _Bootstrap(comparison), []
    for metric in METRIC_TITLES:
        if not any(reference.details.terms.get(metric, ())):
            continue
        scores = bootstrap.score_experiments(metric)
        for config in scores:
            against = _compare_baselines(config, scores, reference.images)
            rows.append(_build_row(comparison, metric, config, scores[config], against))
    return rows


def build_headline_rows(comparisons: Sequence[ExperimentComparison]) -> list[HeadlineRow]:
    """Build a row per protocol and experiment, from each benchmark's result with most images."""
    by_protocol: dict[tuple[str, ...], dict[str, ExperimentComparison]] = defaultdict(dict)
    sort_key = attrgetter("reference_result.benchmark", "reference_result.images")
    for item in sorted(comparisons, key=sort_key):
        protocol = tuple(experiments.format_assignments(item.settings))
        by_protocol[protocol][item.reference_result.benchmark] = item
    return [line for key in sorted(by_protocol) for line in _build_protocol_rows(by_protocol[key])]


def _build_protocol_rows(benchmarks: dict[str, ExperimentComparison]) -> list[HeadlineRow]:
    scores = {name: _Bootstrap(item).score_experiments("miou") for name, item in benchmarks.items()}
    first = next(iter(benchmarks.values()))
    configs = [key for key in first.results if all(key in item for item in scores.values())]
    means = {config: np.mean([item[config] for item in scores.values()], 0) for config in configs}
    image_count = min(comparison.reference_result.images for comparison in benchmarks.values())
    lines = []
    for config in configs:
        against = _compare_baselines(config, means, image_count)
        row = _build_row(first, "miou", config, means[config], against)
        if len(benchmarks) > 1:
            scored = ", ".join(benchmarks)
            row = replace(row, benchmark="mean", protocol_id="", scored=scored, metric=MEAN_MIOU)
        by_benchmark = {name: float(item[config][:, 0].mean()) for name, item in scores.items()}
        lines.append(HeadlineRow(by_benchmark, row))
    return lines


def compare_variants(comparison: ExperimentComparison) -> list[ReportRow]:
    """Compare each SegFix or priming variant with the base variant, at each noise level."""
    reference, bootstrap, rows = comparison.reference_result, _Bootstrap(comparison), []
    levels = dict.fromkeys(variant["noise"] for variant in reference.variants)
    for noise, metric, config in product(levels, VARIANT_METRICS, comparison.results):
        repeats = [result.details.variants for result in comparison.results[config]]
        scores = {
            variant["name"]: bootstrap.compute_scores([terms[index][metric] for terms in repeats])
            for index, variant in enumerate(reference.variants)
            if variant["noise"] == noise and metric in variant
        }
        for index, (name, values) in enumerate(scores.items()):
            baselines = {BASE_VARIANT: next(iter(scores.values()))} if index else {}
            if name in CONTROLS:
                baselines[CONTROLS[name]] = scores[CONTROLS[name]]
            against = {
                b: _subtract_scores(values, baselines[b], reference.images) for b in baselines
            }
            row = _build_row(comparison, metric, config, values, against)
            title = f"{config.name}: {name}" if config.name else name
            scored = f"{row.scored}, noise {noise:g}" if noise else row.scored
            rows.append(replace(row, arm=title, scored=scored, noise=noise))
    return rows


def _build_row(
    comparison: ExperimentComparison,
    metric: str,
    config: ExperimentConfig,
    values: Scores,
    against: dict[str, Difference],
) -> ReportRow:
    return ReportRow(
        benchmark=comparison.reference_result.benchmark,
        protocol_id=comparison.results[config][0].protocol_id,
        scored=comparison.reference_result.format_caption(),
        metric=metric,
        arm=config.name,
        repeats=len(values),
        mean=float(values[:, 0].mean()),
        sd=float(values[:, 0].std(ddof=1)) if len(values) > 1 else None,
        against=against,
        settings=config.settings | comparison.settings,
    )


def _compare_baselines(
    config: ExperimentConfig, scores: dict[ExperimentConfig, Scores], image_count: int
) -> dict[str, Difference]:
    """Compare `config` with each baseline whose settings are a subset of its settings."""
    if config.name == experiments.UNTRAINED:
        return {}
    names = [name for name in experiments.BASELINES if name != config.name]
    if config.name == experiments.CALIBRATED:
        names = [experiments.UNTRAINED]
    return {
        name: _subtract_scores(scores[config], scores[other], image_count)
        for name, other in product(names, scores)
        if other.name == name and other.settings.items() <= config.settings.items()
    }


def _subtract_scores(scores: Scores, baseline: Scores, image_count: int) -> Difference:
    """An untrained `baseline` has one row, which is broadcast over the repeats of `scores`."""
    gain, seed_ci95 = compute_paired_gain(scores[:, 0], baseline[:, 0])
    low, high = np.nanpercentile((scores - baseline).mean(0)[1:], [2.5, 97.5]).tolist()
    is_noise = image_count < MIN_IMAGES or low <= 0 <= high or abs(gain) <= (seed_ci95 or 0)
    return Difference(gain, low, high, seed_ci95, is_noise)
