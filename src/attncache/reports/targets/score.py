"""`attncache cache score`: rank the sources without training."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from attncache.cache.formats import SourceImageInfo
from attncache.cache.reader import Cache
from attncache.cache.storage.store import Location
from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.refine import refine_similarity
from attncache.core.settings import NO_SOURCE
from attncache.data.image import hash_file
from attncache.data.labelled.benchmarks import SPLITS, BenchmarkSample, open_benchmark
from attncache.data.labelled.classes import Classes
from attncache.data.labelled.labels import Labels
from attncache.eval.auc import compute_mean_auc, compute_patch_labels, is_scorable
from attncache.eval.intervals import compute_paired_gain
from attncache.eval.metrics import MetricTerms
from attncache.reports.targets.pooled import PooledScore, PooledScorer
from attncache.reports.targets.sources import TargetSources
from attncache.runtime.prefetch import map_with_progress

WEIGHTS = (0.1, 0.3, 0.5, 0.7, 1.0)
DEFAULT_LIMIT = 1000

_Match = tuple[SourceImageInfo, BenchmarkSample]


@dataclass(frozen=True)
class ScoreRow:
    source: str
    weight: float
    auc: float
    """In percent."""
    gain: float
    """Over DINOv2 alone, in points."""
    ci95: float | None
    """Half the width of the gain's paired 95% interval. None for a single image."""
    pooled: PooledScore | None = None
    """The mIoU of the dense target pooled with this source and weight, if the cache has one."""


@dataclass(frozen=True)
class CacheScore:
    benchmark: str
    split: str
    images: int
    left_out: int
    """The count of labelled images that are excluded because their AUC is undefined."""
    random_weights: bool
    rows: list[ScoreRow]
    """DINOv2 alone as the source `none`, then each source at each weight."""


def score_cache(
    cache: Location,
    benchmark: str,
    data: str | Path,
    *,
    split: str | None = None,
    weights: Sequence[float] = (),
    limit: int = DEFAULT_LIMIT,
) -> CacheScore:
    """Measure how well each refined target separates the labelled regions of cached images.

    If the cache has a dense target, each row also has the mIoU of that target.

    Args:
        data: The dataset directory. Its images are matched to the cache's by name and content.
        split: By default `val`, or `train` if the cache has no image of `val`.
        weights: The values of w to try; by default 0.1, 0.3, 0.5, 0.7 and 1.
        limit: The maximum number of images.
    """
    if not all(0 <= weight <= 1 for weight in weights) or limit < 1:
        raise AttncacheError(f"Expected 0 <= --weight <= 1, --limit >= 1; got {weights}, {limit}.")
    sources, weights = TargetSources(Cache(cache)), sorted(set(weights or WEIGHTS))
    has_dense = "clip" in sources.cache.fields and sources.loss.pooling_temperature is not None
    ids = sources.list_image_ids("clip") if has_dense else sources.list_image_ids()
    split, classes, matches = _find_labelled_images(sources, ids, benchmark, data, split, limit)
    pooled = PooledScorer(sources, benchmark.lower(), classes) if has_dense and classes else None

    def score_image(match: _Match) -> tuple[list[float] | None, list[MetricTerms]]:
        info, mask = match[0], _read_mask(*match)
        grid = sources.view.get_grid((info.width, info.height))
        terms = pooled.compute_terms(info.id, grid, mask, weights) if pooled else []
        return _compute_aucs(sources, info.id, grid, mask, weights), terms

    results = list(map_with_progress(score_image, matches, "Scoring"))
    scores = [aucs for aucs, _ in results if aucs is not None]
    if not scores:
        raise AttncacheError(
            f"None of the {len(matches)} images has two classes at grid {sources.view.grid}, so "
            "the AUC is undefined. Use a benchmark that labels the background, or a finer grid."
        )
    table = 100 * np.array(scores).T
    configs = [(NO_SOURCE, 0.0), *((name, weight) for name in sources.names for weight in weights)]
    all_terms = [terms for _, terms in results]
    mious = pooled.aggregate_scores(all_terms) if pooled else [None] * len(configs)
    rows = [
        ScoreRow(*config, float(aucs.mean()), *compute_paired_gain(aucs, table[0]), miou)
        for config, aucs, miou in zip(configs, table, mious, strict=True)
    ]
    excluded, random_weights = len(matches) - len(scores), sources.cache.random_weights
    return CacheScore(benchmark.lower(), split, len(scores), excluded, random_weights, rows)


def _find_labelled_images(
    sources: TargetSources,
    ids: Sequence[str],
    benchmark: str,
    data: str | Path,
    split: str | None,
    limit: int,
) -> tuple[str, Classes, list[_Match]]:
    reasons = []
    for name in [split.lower()] if split else SPLITS:
        try:
            samples, classes = open_benchmark(benchmark, data, name)
        except FileNotFoundError as error:
            reasons.append(str(error))
            continue
        if matches := list(islice(_match_images(sources, ids, samples), limit)):
            return name, classes, matches
        count = sum(sample.labels is not None for sample in samples)
        reasons.append(f"{count} of {len(samples)} {name} images have labels, and none is cached")
    raise AttncacheError(
        f"There is nothing to score for {benchmark}: {'; '.join(dict.fromkeys(reasons))}. Pass the "
        "dataset directory as --data, and a cache extracted from its image files."
    )


def _match_images(
    sources: TargetSources, ids: Sequence[str], samples: Sequence[BenchmarkSample]
) -> Iterator[_Match]:
    """Yield the cached `ids` whose file name and SHA-256 match one of the labelled `samples`."""
    by_name = defaultdict(list)
    for sample in samples:
        if sample.labels is not None:
            by_name[sample.image.name].append(sample)
    for image_id in ids:
        candidates = by_name.get(PurePosixPath(image_id).name, [])
        info = sources.cache.get_source_info(image_id) if candidates else None
        for sample in candidates:
            if info and hash_file(sample.image) == info.sha256:
                candidates.remove(sample)
                yield info, sample
                break


def _read_mask(info: SourceImageInfo, sample: BenchmarkSample) -> Labels:
    assert sample.labels is not None
    mask = sample.labels()
    if mask.shape != (info.height, info.width):
        raise AttncacheError(
            f"The labels of {sample.image} are {mask.shape[1]}×{mask.shape[0]}, but the cached "
            f"image is {info.width}×{info.height}. Check the mask, and view.orientation."
        )
    return mask


def _compute_aucs(
    sources: TargetSources, image_id: str, grid: Grid, mask: Labels, weights: Sequence[float]
) -> list[float] | None:
    labels = compute_patch_labels(mask, grid, sources.view.padding)
    if not is_scorable(labels):
        return None
    similarity = sources.compute_similarity(image_id, grid)
    aucs = [compute_mean_auc(similarity.numpy(), labels)]
    for name in sources.names:
        # T is linear in w, so one product serves the whole sweep. The diagonal is not scored.
        attention = sources.read_attention(name, image_id, grid)
        refined = refine_similarity(similarity, attention, 1, unit_diagonal=False)
        aucs += [compute_mean_auc(similarity.lerp(refined, w).numpy(), labels) for w in weights]
    return aucs
