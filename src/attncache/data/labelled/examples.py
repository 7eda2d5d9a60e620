"""Labelled example crops, from a dataset's masks or from one directory per class."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from attncache.core.errors import AttncacheError
from attncache.core.io.hashing import hash_json
from attncache.core.io.walk import walk_files
from attncache.core.settings import Orientation
from attncache.data.collection import find_images
from attncache.data.image import hash_file, open_image
from attncache.data.labelled.benchmarks import BenchmarkSample, open_benchmark
from attncache.data.labelled.classes import Classes, build_label_lookup
from attncache.data.labelled.labels import IGNORE_INDEX
from attncache.runtime.prefetch import prefetch_map, resolve_worker_count

EXAMPLES_PER_CLASS = 5
MAX_SEARCHED_IMAGES = 5000
MIN_REGION_AREA = 32**2
"""In pixels. Smaller regions are used only if their class has too few larger ones."""


class ExampleCrop(NamedTuple):
    label: int
    image: Path
    box: tuple[float, ...] = (0, 0, 1, 1)
    """x0, y0, x1, y1, in fractions of the image."""

    def load_image(self, orientation: Orientation) -> Image.Image:
        return open_image(self.image, orientation).image


def find_examples(root: Path, benchmark: str, classes: Classes) -> list[ExampleCrop]:
    """Find examples in the training split of `root`, or else in one directory per class."""
    try:
        names = ["; ".join(synonyms) for synonyms in classes] if benchmark == "folder" else None
        samples = open_benchmark(benchmark, root, "train", names).samples
        examples = extract_examples_from_masks(samples, len(classes))
    except FileNotFoundError:
        examples = find_examples_in_directories(root, classes)
    if len({example.label for example in examples}) < 2:
        raise AttncacheError(f"--examples {root} must have examples of at least 2 classes.")
    return examples


def hash_examples(examples: Sequence[ExampleCrop]) -> tuple[str, list[str | None]]:
    """Return the digest of `examples`, and the sha256 of each one's image file."""
    files = [hash_file(example.image) for example in examples]
    crops = [[e.label, sha256, e.box] for e, sha256 in zip(examples, files, strict=True)]
    return hash_json(crops)[:16], files


def extract_examples_from_masks(
    samples: Sequence[BenchmarkSample], class_count: int
) -> list[ExampleCrop]:
    """Select up to `EXAMPLES_PER_CLASS` boxes per class, each the largest region in its image."""
    labelled = (sample for sample in samples if sample.labels)
    ordered = sorted(labelled, key=lambda sample: hash_json(sample.name))[:MAX_SEARCHED_IMAGES]
    best: dict[int, list[tuple[int, ExampleCrop]]] = defaultdict(list)
    workers = resolve_worker_count(None)
    results = prefetch_map(_find_largest_regions, ordered, workers=workers, prefetch_count=workers)
    with closing(results):
        for regions in results:
            for area, example in regions:
                pairs = [*best[example.label], (min(area, MIN_REGION_AREA), example)]
                best[example.label] = sorted(pairs, key=lambda pair: -pair[0])[:EXAMPLES_PER_CLASS]
            total_area = sum(area for pairs in best.values() for area, _ in pairs)
            if total_area == class_count * EXAMPLES_PER_CLASS * MIN_REGION_AREA:
                break
    return [example for label in sorted(best) for _, example in best[label]]


def list_class_directories(root: Path) -> list[Path]:
    if not root.is_dir():
        raise AttncacheError(f"--examples {root} is not a directory.")
    # Walking the files excludes links to an ancestor, and duplicate links to one directory.
    paths = walk_files(root, include_duplicate_links=True)
    relative_parts = (path.relative_to(root).parts for path in paths)
    return sorted({root / parts[0] for parts in relative_parts if len(parts) > 1})


def find_examples_in_directories(root: Path, classes: Classes) -> list[ExampleCrop]:
    """List the images in the subdirectories of `root`, which are named after `classes`."""
    find_label = build_label_lookup(classes)
    examples = []
    for directory in list_class_directories(root):
        if (label := find_label(directory.name)) is None:
            raise AttncacheError(
                f"{directory} is not named after a class, such as {classes[-1][0]!r}. --examples "
                "requires one directory per class, or a dataset with a training split."
            )
        images = find_images(directory)
        examples += [ExampleCrop(label, images.get_path(image_id)) for image_id in images.ids]
    return examples


def _find_largest_regions(sample: BenchmarkSample) -> list[tuple[int, ExampleCrop]]:
    assert sample.labels is not None
    labels, regions = sample.labels(), []
    height, width = labels.shape
    for label in np.flatnonzero(np.bincount(labels[labels != IGNORE_INDEX])).tolist():
        components, _ = ndimage.label(labels == label)
        areas = np.bincount(components.ravel())[1:]
        rows, columns = ndimage.find_objects(components)[areas.argmax()]
        box = (columns.start / width, rows.start / height, columns.stop / width, rows.stop / height)
        regions.append((int(areas.max()), ExampleCrop(label, sample.image, box)))
    return regions
