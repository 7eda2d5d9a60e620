"""Decode dense features to the class of every pixel.

Upsampling each window, averaging their overlaps and resizing to the original are all linear, and
separable by axis. So they are one small matrix per axis, applied to the scores a tile at a time,
and labelling never holds a full-size map of every class.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from attncache.data.labelled.labels import Labels
from attncache.inference import smooth
from attncache.inference.classifier import Classifier
from attncache.inference.encode import EncodedImage, compute_axis_weights, interpolate_rows
from attncache.inference.protocols import EvalProtocol
from attncache.runtime.transfer import upload_async

MAX_SCORES_PER_TILE = {"cpu": 2**20, "cuda": 2**27}
_TILE_COLUMNS = {"cpu": 64, "cuda": 1024}
_PRUNING_TOLERANCE = 1e-6

Probabilities = NDArray[np.float32]
TileSlices = tuple[slice, slice]


def convert_labels(label_tensor: Tensor) -> Labels:
    return label_tensor.cpu().numpy().astype(np.uint16)


class Segmentation:
    """One image's segmentation. `probabilities` is computed lazily.

    Attributes:
        labels: (H, W), uint16: each pixel's index into the classes.
    """

    def __init__(self, labels: Labels, probabilities: Callable[[], Probabilities]) -> None:
        self.labels = labels
        self._compute_probabilities = probabilities

    @cached_property
    def probabilities(self) -> Probabilities:
        """(K, H, W), float32, summing to one over the classes.

        The label is the likeliest class, except where a threshold or pruning gave the background.
        """
        return self._compute_probabilities()


class _ScoreMaps(NamedTuple):
    """Coarse score maps, with the matrices that upsample them."""

    values: Tensor
    """(h, w, Q)."""
    row_weights: Tensor
    """(H, h)."""
    column_weights: Tensor
    """(W, w)."""

    def iter_tiles(self) -> Iterator[tuple[TileSlices, Tensor]]:
        """Yield each tile's slices and its (rows, columns, Q) scores."""
        for columns, strip in self._iter_strips():
            for rows in self._split_rows():
                yield (rows, columns), torch.tensordot(self.row_weights[rows], strip, 1)

    def iter_argmax_tiles(self) -> Iterator[tuple[TileSlices, Tensor, Tensor]]:
        """Yield each tile's slices, its maximum scores, and the indices of the maps that have them.

        A map is pruned where its maximum is below another's minimum. The weights are non-negative,
        so upsampling a strip's extremes gives these bounds for every row of pixels.
        """
        if self.values.is_cuda:  # pruning would synchronise with the host for every tile
            yield from ((slices, *tile.max(-1)) for slices, tile in self.iter_tiles())
            return
        bands = [(y, self.row_weights[y].any(0).nonzero()[:, 0]) for y in self._split_rows()]
        for columns, strip in self._iter_strips():
            lower_bound = (self.row_weights @ strip.amin(1)).amax(1, keepdim=True)
            is_pruned = self.row_weights @ strip.amax(1) < lower_bound - _PRUNING_TOLERANCE
            for rows, tokens in bands:
                map_indices = (~is_pruned[rows].all(0)).nonzero()[:, 0]
                candidates = strip.index_select(0, tokens).index_select(2, map_indices)
                best, index = torch.tensordot(self.row_weights[rows, tokens], candidates, 1).max(-1)
                yield (rows, columns), best, map_indices[index]

    def _iter_strips(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of pixel columns, and their (h, columns, Q) scores."""
        width = _TILE_COLUMNS[self.values.device.type]
        for x in range(0, len(self.column_weights), width):
            yield slice(x, x + width), self.column_weights[x : x + width] @ self.values

    def _split_rows(self) -> list[slice]:
        device_type, channels = self.values.device.type, self.values.shape[-1]
        height = max(1, MAX_SCORES_PER_TILE[device_type] // (_TILE_COLUMNS[device_type] * channels))
        return [slice(y, y + height) for y in range(0, len(self.row_weights), height)]


class PixelScores:
    """An image's class scores under a protocol. Each class takes its best query's score."""

    def __init__(
        self, encoded: EncodedImage, classifier: Classifier, protocol: EvalProtocol
    ) -> None:
        self.encoded, self.protocol = encoded, protocol
        self.device = encoded.features.device
        self.class_indices = upload_async(classifier.class_indices, self.device)
        queries = upload_async(classifier.queries, self.device)
        self.cosines = normalize(encoded.features, dim=-1) @ queries.T

    def compute_labels(self) -> Labels:
        """Return (H, W) labels: the likeliest class, or 0 where it is below the threshold."""
        return convert_labels(self.compute_label_tensor())

    def compute_label_tensor(self) -> Tensor:
        """Return int32 labels on the device. Only `protocol.smooth` makes this block on a GPU."""
        maps, classes = self._candidates
        labels = torch.empty(self._shape, dtype=torch.int32, device=self.device)
        threshold = self.protocol.threshold
        if threshold and not self.protocol.smooth:  # then a probability needs every query's score
            for slices, tile in maps.iter_tiles():
                best, index = tile.max(-1)
                is_confident = self._to_probability(tile, best) >= threshold
                labels[slices] = classes[index].where(is_confident, 0)
        else:
            for slices, best, index in maps.iter_argmax_tiles():
                winners = classes[index]
                labels[slices] = winners.where(best >= threshold, 0) if threshold else winners
        return labels

    def compute_confidence(self) -> Probabilities:
        """Return the (H, W) probability of the likeliest query, to which the threshold applies."""
        confidence = torch.empty(self._shape, device=self.device)
        for slices, tile in self._candidates[0].iter_tiles():
            confidence[slices] = self._to_probability(tile, tile.amax(-1))
        return confidence.cpu().numpy()

    def compute_probabilities(self, class_count: int) -> Probabilities:
        """Return (class_count, H, W) probabilities. A class without a query has probability 0."""
        classes = torch.arange(class_count, device=self.device)
        smoothed = self.protocol.smooth
        maps = self._build_smoothed_maps(classes) if smoothed else self._candidates[0]
        probabilities = torch.empty(class_count, *self._shape)
        for slices, tile in maps.iter_tiles():
            if smoothed:  # only a candidate can be the label, so cap the other classes below it
                candidates = self._candidates[1]
                ceiling = 0.999 * tile[..., candidates].amax(-1, keepdim=True)
                tile = tile.where(torch.isin(classes, candidates), tile.minimum(ceiling))
            else:
                tile = self._pool_queries(tile, class_count)
            probabilities[:, *slices] = normalize(tile, p=1, dim=-1).permute(2, 0, 1).cpu()
        return probabilities.numpy()

    @property
    def _shape(self) -> tuple[int, int]:
        return self.encoded.image.height, self.encoded.image.width

    @cached_property
    def _candidates(self) -> tuple[_ScoreMaps, Tensor]:
        """The maps whose largest value decides each pixel, and the class of each map."""
        if not self.protocol.smooth:
            return self._build_cosine_maps(self.encoded.image.size), self.class_indices
        by_patch = self._pool_queries(self.cosines, int(self.class_indices.max()) + 1)
        top_classes = by_patch.topk(min(2, len(self.class_indices.unique()))).indices.unique()
        return self._build_smoothed_maps(top_classes), top_classes

    def _build_cosine_maps(self, size: tuple[int, int]) -> _ScoreMaps:
        axes = (self.encoded.row_axis, size[1]), (self.encoded.column_axis, size[0])
        weights = (upload_async(compute_axis_weights(*axis), self.device) for axis in axes)
        return _ScoreMaps(self.cosines, *weights)

    def _build_smoothed_maps(self, classes: Tensor) -> _ScoreMaps:
        """Return the probabilities of `classes`, smoothed along the image's edges."""
        image = self.encoded.image
        class_count = int(max(self.class_indices.max(), classes.max())) + 1
        width, height = smooth.get_working_size(image.size)
        scores = torch.empty(len(classes), height, width, device=self.device)
        for slices, tile in self._build_cosine_maps((width, height)).iter_tiles():
            scores[:, *slices] = self._pool_queries(tile, class_count)[..., classes].movedim(2, 0)
        resized = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2)
        colours = torch.from_numpy(np.array(resized)).to(self.device).permute(2, 0, 1)
        # Averaging logarithms stops a small but confident patch from dominating its neighbours.
        scores = smooth.apply_pamr(colours.float().contiguous(), scores.clamp(min=1e-9).log()).exp()
        lengths = (height, image.height), (width, image.width)
        weights = (interpolate_rows(torch.eye(old), new).to(self.device) for old, new in lengths)
        return _ScoreMaps(scores.permute(1, 2, 0).contiguous(), *weights)

    def _pool_queries(self, cosines: Tensor, class_count: int) -> Tensor:
        """Map (..., Q) `cosines` to (..., class_count) probabilities of each class's best query."""
        by_query = (self.protocol.logit_scale * cosines).softmax(-1)
        empty = by_query.new_zeros(*by_query.shape[:-1], class_count)
        return empty.scatter_reduce_(-1, self.class_indices.expand_as(by_query), by_query, "amax")

    def _to_probability(self, tile: Tensor, best: Tensor) -> Tensor:
        """Return the probabilities of the `best` scores of `tile`, which is overwritten."""
        if self.protocol.smooth:
            return best
        return 1 / tile.sub_(best[..., None]).mul_(self.protocol.logit_scale).exp_().sum(-1)
