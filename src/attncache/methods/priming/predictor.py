"""Segmentation under a cue: priming scales features, and pruning restricts the classes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from attncache.core.errors import AttncacheError
from attncache.data.labelled.classes import Classes, has_background
from attncache.inference.classifier import Classifier, build_text_classifier
from attncache.inference.decode import Probabilities, Segmentation
from attncache.inference.encode import EncodedImage
from attncache.inference.predictor import Predictor
from attncache.inference.protocols import EvalProtocol
from attncache.methods.priming.primer import Primer, compute_cue_vectors
from attncache.runs.load import TrainedStudent

PRUNING_MODES = ("logits", "relabel")


class PrimedPredictor:
    """Runs a predictor's student with a primer's gains applied."""

    def __init__(self, predictor: Predictor, primer: Primer) -> None:
        self.predictor, self.primer = predictor, primer.to(predictor.student.device)
        self.single = primer.architecture.mode == "single"
        if self.single:
            check_has_background(predictor.classes, "primer.mode=single")
        self._embeddings = None
        if primer.architecture.cue == "text":
            student, protocol = predictor.student, predictor.protocol
            self._embeddings = compute_text_embeddings(student, predictor.classes, protocol)

    def check_cued_classes(self, cued: Sequence[int]) -> None:
        """Raise if `cued` has a class that the primer was not trained on, unless it takes text."""
        indices = get_class_indices(self.primer)
        for label in chain(*self._group_cues(cued)):
            name = self.predictor.classes[label][0]
            if self._embeddings is None and name.casefold() not in indices:
                raise AttncacheError(
                    f"Unknown cue {name!r}. The primer was trained on {len(indices)} classes; use "
                    f"one of them, such as {', '.join(map(repr, list(indices)[:3]))}."
                )

    def build_cues(self, cued: Sequence[int]) -> Tensor:
        """Return (cues, n): one cue for all of `cued`, or one per object in `single` mode."""
        self.check_cued_classes(cued)
        classes, groups = self.predictor.classes, self._group_cues(cued)
        if self._embeddings is None:
            indices, length = get_class_indices(self.primer), self.primer.architecture.length
            columns = {label: indices[classes[label][0].casefold()] for label in chain(*groups)}
        else:
            columns, length = {label: label for label in cued}, len(classes)
        multi_hot = torch.zeros(len(groups), length)
        for row, labels in zip(multi_hot, groups, strict=True):
            row[[columns[label] for label in labels]] = 1
        return compute_cue_vectors(multi_hot, self._embeddings)

    def encode_image(self, image: Image.Image, cue: Tensor) -> EncodedImage:
        with self.primer.apply_gains(self.predictor.student.get_hook_points(), cue):
            return self.predictor.encode_image(image)

    def segment_image(
        self, image: Image.Image, cued: Sequence[int], prunings: Sequence[str | None] = (None,)
    ) -> list[Segmentation]:
        """Segment `image` under `cued`, once for each pruning mode in `prunings`."""
        encodings = [self.encode_image(image, cue) for cue in self.build_cues(cued)]
        if self.single and cued:
            return [self._merge_cues(image, encodings, cued, prune) for prune in prunings]
        return [decode_pruned(self.predictor, encodings[0], cued, prune) for prune in prunings]

    def _group_cues(self, cued: Sequence[int]) -> list[Sequence[int]]:
        return [[label] for label in cued if label] if self.single and cued else [cued]

    def _merge_cues(
        self,
        image: Image.Image,
        encodings: Sequence[EncodedImage],
        cued: Sequence[int],
        prune: str | None,
    ) -> Segmentation:
        """Label each pixel with the most confident class predicted under its own cue, else 0."""
        predictor = _prune_classifier(self.predictor, cued) if prune == "logits" else self.predictor
        shape = image.height, image.width
        labels, best = np.zeros(shape, np.uint16), np.zeros(shape, np.float32)
        for (label,), encoded in zip(self._group_cues(cued), encodings, strict=True):
            predicted = decode_pruned(self.predictor, encoded, cued, prune).labels
            confidence = predictor.compute_scores(encoded).compute_confidence()
            update = (predicted == label) & (confidence > best)
            labels[update], best[update] = label, confidence[update]

        def compute_probabilities() -> Probabilities:
            """Assign the predicted class its confidence, and the background the remainder."""
            merged = np.zeros((len(predictor.classes), *shape), np.float32)
            np.put_along_axis(merged, labels[None], best[None], axis=0)
            merged[0] = 1 - best
            return merged

        return Segmentation(labels, compute_probabilities)


def decode_pruned(
    predictor: Predictor, encoded: EncodedImage, cued: Sequence[int], prune: str | None
) -> Segmentation:
    """Decode `encoded`, restricted by `prune` to `cued` (if non-empty) and the background."""
    if prune == "logits":
        result = _prune_classifier(predictor, cued).decode_features(encoded)
        if predictor.protocol.threshold:  # removing classes inflates the softmax confidence
            result.labels[predictor.decode_features(encoded).labels == 0] = 0
        return result
    result = predictor.decode_features(encoded)
    if prune == "relabel" and cued:
        result.labels[~np.isin(result.labels, cued)] = 0
    return result


def get_class_indices(primer: Primer) -> dict[str, int]:
    """Map the case-folded name of each class that `primer` was trained on to its index."""
    return {words[0].casefold(): index for index, words in enumerate(primer.architecture.classes)}


def compute_text_embeddings(
    student: TrainedStudent, classes: Classes, protocol: EvalProtocol
) -> Tensor:
    """Return (K, C): the L2-normalised mean of each class's synonym queries."""
    queries, query_classes = build_text_classifier(student, classes, protocol)
    sums = torch.zeros(len(classes), queries.shape[1]).index_add(0, query_classes, queries)
    return normalize(sums, dim=-1)


def check_has_background(classes: Classes, subject: str) -> None:
    if not has_background(classes):
        raise AttncacheError(f'{subject} needs "background" as class 0, got {classes[0][0]!r}.')


def _prune_classifier(predictor: Predictor, cued: Sequence[int]) -> Predictor:
    queries, query_classes = predictor.classifier
    allowed = [*cued, 0] if cued and has_background(predictor.classes) else cued
    keep = torch.isin(query_classes, torch.tensor(allowed, dtype=query_classes.dtype))
    if not keep.any():
        return predictor
    return replace(predictor, classifier=Classifier(queries[keep], query_classes[keep]))
