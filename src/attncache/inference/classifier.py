"""Classes as directions in the student's embedding space, from text or from example crops."""

from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from attncache.core.geometry import crop_to_square
from attncache.data.labelled.classes import Classes, is_builtin_background
from attncache.data.labelled.examples import ExampleCrop
from attncache.inference.protocols import EvalProtocol
from attncache.models.prompts import compute_class_queries
from attncache.runs.load import TrainedStudent
from attncache.runtime.progress import Progress

CROP_BATCH_SIZE = 8


class Classifier(NamedTuple):
    """Query embeddings to compare with dense features, and the class of each."""

    queries: Tensor
    """(Q, C), of unit length."""
    class_indices: Tensor
    """(Q,): each query's class. A class may have several queries, or none."""


def build_text_classifier(
    student: TrainedStudent, classes: Classes, protocol: EvalProtocol
) -> Classifier:
    """Build one query per synonym in `classes`: the mean of its prompts' unit embeddings."""
    words = [_select_words(names, protocol) for names in classes]
    config, names = student.get_text_config(), list(chain(*words))
    queries = compute_class_queries(config, names, protocol.templates, student.device)
    return Classifier(queries, torch.tensor([k for k, group in enumerate(words) for _ in group]))


@torch.no_grad()
def build_example_classifier(student: TrainedStudent, examples: list[ExampleCrop]) -> Classifier:
    """Build one query per class in `examples`: the mean of its crops' unit embeddings."""
    side, parts = student.trunk.patch_embed.img_size[0], []
    with Progress("Embedding", len(examples), "examples") as progress:
        for batch in batched(examples, CROP_BATCH_SIZE):
            crops = []
            for example in batch:
                image = example.load_image(student.view.orientation)
                crops.append(crop_to_square(image, np.array(example.box, np.float32), side))
            pixels = student.normalise(torch.from_numpy(np.stack(crops)).to(student.device))
            parts.append(normalize(student.trunk(pixels), dim=-1).cpu())
            progress.advance(len(batch))
    embeddings, labels = torch.cat(parts), torch.tensor([example.label for example in examples])
    class_indices = labels.unique()
    means = torch.stack([embeddings[labels == label].mean(0) for label in class_indices])
    return Classifier(normalize(means, dim=-1), class_indices)


def _select_words(names: Sequence[str], protocol: EvalProtocol) -> Sequence[str]:
    if not is_builtin_background(names):
        return names
    return names[1:] if protocol.background_words else names[:1]
