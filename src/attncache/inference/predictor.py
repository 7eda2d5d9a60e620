"""A student with its classifier and protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image

from attncache.data.labelled.classes import Classes
from attncache.data.labelled.examples import ExampleCrop
from attncache.data.labelled.labels import Labels
from attncache.inference import encode
from attncache.inference.classifier import (
    Classifier,
    build_example_classifier,
    build_text_classifier,
)
from attncache.inference.decode import PixelScores, Segmentation, convert_labels
from attncache.inference.encode import EncodedImage, EncoderInput
from attncache.inference.protocols import EvalProtocol
from attncache.runs.load import TrainedStudent
from attncache.runtime.device import autocast
from attncache.runtime.transfer import download_async


@dataclass(frozen=True)
class Predictor:
    """Labels upright RGB images with a student that is frozen and on its device."""

    student: TrainedStudent
    classes: Classes
    classifier: Classifier
    protocol: EvalProtocol
    dtype: torch.dtype = torch.float32

    def __call__(self, image: Image.Image) -> Segmentation:
        return self.decode_features(self.encode_image(image))

    def encode_image(self, image: Image.Image) -> EncodedImage:
        layout = encode.plan_layout(self.student, image.size, self.protocol)
        return self.encode_batch([encode.prepare_input(self.student, image, layout)])[0]

    def encode_batch(self, inputs: Sequence[EncoderInput]) -> list[EncodedImage]:
        with autocast(self.student.device, self.dtype):
            return encode.encode_inputs(self.student, inputs)

    def compute_scores(self, encoded: EncodedImage) -> PixelScores:
        return PixelScores(encoded, self.classifier, self.protocol)

    def decode_features(self, encoded: EncodedImage) -> Segmentation:
        scores = self.compute_scores(encoded)
        compute_probabilities = partial(scores.compute_probabilities, len(self.classes))
        return Segmentation(scores.compute_labels(), compute_probabilities)

    def decode_async(self, encoded: EncodedImage) -> Callable[[], Labels]:
        """Return a getter of the labels of `encoded`, for a worker thread to call.

        On a GPU the kernels are enqueued now. On a CPU the getter does the work.
        """
        if not encoded.features.is_cuda:
            return lambda: self.compute_scores(encoded).compute_labels()
        get_label_tensor = download_async(self.compute_scores(encoded).compute_label_tensor())
        return lambda: convert_labels(get_label_tensor())


def build_classifier(
    student: TrainedStudent,
    classes: Classes,
    protocol: EvalProtocol,
    examples: list[ExampleCrop] | None,
    dtype: torch.dtype,
) -> Classifier:
    """Build from the initial weights, so that all experiments of a study use the same queries."""
    if examples is None:
        return build_text_classifier(student, classes, protocol)
    with autocast(student.device, dtype):
        classifier = build_example_classifier(student.load_initial_student(), examples)
    return classifier._replace(queries=classifier.queries.float())
