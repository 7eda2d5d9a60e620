"""Classify COCO's panoptic segments from pooled dense features, as CLIPSelf and DeCLIP do."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from attncache.core.geometry import Grid
from attncache.core.roi import build_roi_matrix
from attncache.data.labelled.coco import PanopticSegment
from attncache.eval.metrics import MetricTerms
from attncache.inference.classifier import Classifier

MAX_SEGMENTS = 100
BOX_AREA_RANGE = (8**2, 1024**2)


def compute_region_terms(
    features: Tensor,
    segments: Sequence[PanopticSegment],
    classifier: Classifier,
    padded: bool = True,
) -> dict[str, MetricTerms]:
    """Count top-1 and top-5 hits on `segments`, pooling (h, w, C) `features` by box and by mask."""
    features, terms = features.cpu(), defaultdict(list)
    grid = Grid(*features.shape[:2])
    for segment in segments[:MAX_SEGMENTS]:
        x0, y0, x1, y1 = box = _get_box(segment)
        if not BOX_AREA_RANGE[0] <= (x1 - x0) * (y1 - y0) <= BOX_AREA_RANGE[1]:
            continue
        height, width = segment.mask.shape
        input_h, input_w = (max(height, width),) * 2 if padded else (height, width)
        size = [max(1, round(height * grid.h / input_h)), max(1, round(width * grid.w / input_w))]
        boxes = torch.tensor([[box]]) / torch.tensor([input_w, input_h] * 2)
        # Without antialiasing, so a small mask can vanish. It still counts, as in the reference.
        mask = interpolate(torch.from_numpy(segment.mask)[None, None].float(), size, mode="bicubic")
        pooled = {
            "boxes": build_roi_matrix(boxes, grid, 1)[0, 0] @ features.flatten(0, 1),
            "masks": features[: size[0], : size[1]][mask[0, 0] > 0].sum(0),
        }
        for pooling, feature in pooled.items():
            cosines = classifier.queries @ normalize(feature, dim=0)
            order = cosines.argsort(descending=True, stable=True)
            ranked = list(dict.fromkeys(classifier.class_indices[order].tolist()))
            for top_k in (1, 5):
                name = f"{'things' if segment.is_thing else 'stuff'}_{pooling}_top{top_k}"
                terms[name].append([segment.label, float(segment.label in ranked[:top_k]), 1])
    return terms


def _get_box(segment: PanopticSegment) -> tuple[float, float, float, float]:
    """Return (x0, y0, x1, y1): the annotated box of a thing, or the mask's extent for stuff."""
    if segment.is_thing:
        x, y, width, height = segment.box
        return x, y, x + width, y + height
    rows, columns = (np.flatnonzero(segment.mask.any(axis)).tolist() or [0] for axis in (1, 0))
    return columns[0], rows[0], columns[-1], rows[-1]
