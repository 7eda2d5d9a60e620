"""A validated benchmark split and its content digest."""

import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.io.hashing import hash_json
from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage, hash_file, open_image
from attncache.data.labelled.benchmarks import BenchmarkSample, open_benchmark
from attncache.data.labelled.classes import ClassesLike
from attncache.data.labelled.labels import IGNORE_INDEX, Labels
from attncache.runtime.prefetch import prefetch_map, resolve_worker_count


class DatasetSummary(NamedTuple):
    digest: str
    """The hash of the names, images and labels."""
    image_hashes: list[str | None]
    """Each file's sha256."""
    present_classes: list[list[int]]
    """The class indices that occur in each image."""


class SegmentationDataset:
    """The images, masks and classes of one benchmark split."""

    def __init__(
        self,
        benchmark: str,
        data: str | Path,
        split: str,
        *,
        classes: ClassesLike | None = None,
        limit: int | None = None,
        labelled_only: bool = False,
        instances: bool = False,
    ) -> None:
        """With `instances`, labels are per-image instance ids instead of class indices."""
        self.name, self.data, self.split = benchmark.lower(), data, split.lower()
        if limit is not None and limit < 1:
            raise AttncacheError(f"--limit must be at least 1, got {limit}.")
        try:
            samples, self.classes = open_benchmark(self.name, data, self.split, classes, instances)
        except FileNotFoundError as error:
            message = f"Cannot read {self.name}: {error}. Check --data and --split."
            raise AttncacheError(message) from None
        self.samples = [s for s in samples if s.labels or not labelled_only][:limit]
        if not self.samples or (unlabelled := [s for s in self.samples if not s.labels]):
            subject = "any image"
            if self.samples:
                subject = f"{format_count(len(unlabelled), 'image')}, such as {unlabelled[0].image}"
            raise AttncacheError(
                f"{data} has no {self.name} mask for {subject}. Restore the masks, or pass "
                "--labelled-only to use the images that have one."
            )

    def get_class_names(self) -> list[str]:
        """Return the class names, or raise for a `folder` benchmark without a class list."""
        if not self.classes:
            raise AttncacheError(f"Name the classes in {self.data}/classes.txt, or with --classes.")
        return [name for name, *_ in self.classes]

    def load_sample(
        self, sample: BenchmarkSample, orientation: Orientation
    ) -> tuple[DecodedImage, Labels]:
        assert sample.labels is not None
        decoded = open_image(sample.image, orientation)
        labels = sample.labels(orientation=orientation)
        check_mask_size(labels, decoded.image, f"The labels of {sample.image} are")
        return decoded, labels

    @cached_property
    def summary(self) -> DatasetSummary:
        """The digest and present classes. Computing it reads and validates every mask."""

        def scan_sample(sample: BenchmarkSample) -> tuple[list[Any], list[int], bool]:
            assert sample.labels is not None
            labels = sample.labels()
            identity = [sample.name, hash_file(sample.image), zlib.crc32(labels.tobytes())]
            return identity, find_present_classes(labels), bool(labels.max() == IGNORE_INDEX)

        workers = resolve_worker_count(None)
        rows = prefetch_map(scan_sample, self.samples, workers=workers, prefetch_count=4 * workers)
        identities, present, ignored = zip(*rows, strict=True)
        if self.name == "folder" and any(ignored) and not any(map(any, present)):
            raise AttncacheError(
                f"The masks in {self.data} contain only 0 and 255, the ignore index. If 255 marks "
                "the foreground, save the masks with 1 instead."
            )
        hashes = [sha256 for _, sha256, _ in identities]
        return DatasetSummary(hash_json(identities)[:16], hashes, list(present))


def find_present_classes(labels: Labels) -> list[int]:
    flat = labels.ravel()
    runs = np.append(flat[:1], flat[1:][flat[1:] != flat[:-1]])
    return np.unique(runs[runs != IGNORE_INDEX]).tolist()


def check_mask_size(array: Any, image: Image.Image, subject: str) -> None:
    if array.shape[::-1] != image.size:
        raise AttncacheError(
            f"{subject} {array.shape[1]}×{array.shape[0]}, but the image is {image.width}×"
            f"{image.height}. Check the file pairing and view.orientation."
        )
