"""Detect evaluation images whose labels a model was trained on."""

from collections.abc import Mapping
from typing import Any

from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.runs.image_set import ImageHashSet
from attncache.runs.serialization import SavedModel


def build_training_image_record(saved: SavedModel) -> dict[str, Any]:
    """Describe the training images of `saved` as JSON. Version 0.1 stored a subset, `seen`."""
    record = {key: value for key, value in saved.settings.items() if key in ("data_digest", "seen")}
    if saved.trained_on:
        record["trained_on"] = saved.trained_on.to_base64()
    return record


def check_no_leakage(subject: str, record: Mapping[str, Any], data: SegmentationDataset) -> None:
    """Raise if `data` has an image in `record`, from `build_training_image_record`."""
    trained_on = ImageHashSet.from_base64(record.get("trained_on", ""))
    trained_on |= ImageHashSet.from_hashes(record.get("seen", ()))
    same_data = "trained_on" not in record and record.get("data_digest") == data.summary.digest
    leaked = [
        sample.image
        for sample, sha256 in zip(data.samples, data.summary.image_hashes, strict=True)
        if same_data or (sha256 and sha256 in trained_on)
    ]
    if leaked:
        count = format_count(len(leaked), "image")
        raise AttncacheError(
            f"{subject} was trained on the labels of {count} being scored (first: {leaked[0]}), "
            "which inflates metrics. Use another --split or --data, or train it without them."
        )
