"""Priming's loader and objective. Only the gains are trained; the student is frozen."""

from typing import Annotated, Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate, normalize

from attncache.core.config import Config
from attncache.core.settings import TaskRecipe, ViewConfig
from attncache.data.labelled.dataset import SegmentationDataset, find_present_classes
from attncache.data.labelled.labels import IGNORE_INDEX, Labels
from attncache.methods.labelled_loader import LabelledLoader
from attncache.methods.priming.noise import add_gaussian_noise
from attncache.methods.priming.primer import CueKind, CueMode, Primer, compute_cue_vectors
from attncache.models.weights import StateDict
from attncache.runs.load import TrainedStudent
from attncache.runtime.device import autocast
from attncache.train.batch import Batch, Sample
from attncache.train.objective import Objective, ObjectiveTerm

POINTS_PER_PATCH = 4
"""Loss points per patch side. The logits are smooth, so a per-pixel loss would only add cost."""
UnitFraction = Annotated[float, Field(gt=0, le=1)]


class PrimerConfig(Config):
    sites: str | tuple[str, ...]
    cue: CueKind
    mode: CueMode


class PrimeViewConfig(Config):
    crop: tuple[UnitFraction, UnitFraction]
    """Minimum and maximum crop size, as fractions of the image sides."""
    grid: int | None = Field(None, ge=2, le=128)
    """Token grid that a crop is resized to; by default the student's."""
    flip: bool
    noise: tuple[NonNegativeFloat, ...] = Field(min_length=1)
    """Standard deviations (0–255 scale); one is chosen at random per sample."""


class PrimeRecipe(TaskRecipe):
    primer: PrimerConfig
    view: PrimeViewConfig


class CueLoader(LabelledLoader):
    """Loads the padded `image`, its `labels` (−1 if ignored) and the (B, K) multi-hot `cue`."""

    def __init__(
        self,
        data: SegmentationDataset,
        recipe: PrimeRecipe,
        view: ViewConfig,
        patch: int,
        device: torch.device,
    ) -> None:
        super().__init__(data, view.orientation, recipe.train, device)
        self.recipe, self.patch = recipe, patch
        self.view = view.model_copy(update={"grid": recipe.view.grid or view.grid})

    def augment_sample(self, image: Image.Image, labels: Labels, rng: Generator) -> Sample:
        config = self.recipe.view
        fraction = rng.uniform(min(config.crop), max(config.crop))
        height, width = (max(1, round(fraction * length)) for length in labels.shape)
        y, x = rng.integers(np.subtract(labels.shape, (height, width)) + 1).tolist()
        image, labels = image.crop((x, y, x + width, y + height)), labels[y:, x:][:height, :width]
        if config.flip and rng.integers(2):
            image, labels = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), labels[:, ::-1]
        cued = find_present_classes(labels)
        if self.recipe.primer.mode == "single":
            objects = [label for label in cued if label]
            cued = [int(rng.choice(objects))] if objects else []
            labels = np.where(np.isin(labels, [*cued, IGNORE_INDEX]), labels, 0)
        cue = np.zeros(len(self.dataset.classes), np.float32)
        cue[cued] = 1

        noisy = add_gaussian_noise(image, float(rng.choice(config.noise)), rng)
        padded = self.view.pad_image(self.view.resize_image(noisy, self.patch))
        return {"image": padded, "labels": self._sample_labels(labels), "cue": cue}

    def _sample_labels(self, labels: Labels) -> NDArray[np.int64]:
        """Sample `labels` at the loss points, with −1 for ignored pixels and padding."""
        height, width = labels.shape
        shape = [tokens * POINTS_PER_PATCH for tokens in self.view.get_grid((width, height))]
        padded_shape = (max(height, width),) * 2 if self.view.padding else (height, width)
        rows, columns = (
            ((np.arange(points) + 0.5) * length / points).astype(int)
            for points, length in zip(shape, padded_shape, strict=True)
        )
        inside = labels[np.ix_(rows[rows < height], columns[columns < width])].astype(np.int64)
        targets = np.full(shape, -1)
        targets[: len(inside), : inside.shape[1]] = np.where(inside == IGNORE_INDEX, -1, inside)
        return targets


class PrimingObjective(Objective):
    """Cross-entropy of the primed student's segmentation."""

    can_recompute = False
    embeddings: Tensor | None

    def __init__(
        self,
        primer: Primer,
        student: TrainedStudent,
        logit_scale: float,
        embeddings: Tensor | None,
        record: dict[str, Any],
    ) -> None:
        """`student` must be frozen and on the device. Text cues need (K, C) class `embeddings`."""
        super().__init__()
        self.addon, self.logit_scale, self.record = primer, logit_scale, record
        self.terms = [ObjectiveTerm("pixels", count=lambda b: (self._get_targets(b) >= 0).sum())]
        # Not a submodule, so that it stays in evaluation mode and out of the checkpoints.
        self._frozen = (student,)
        self.register_buffer("embeddings", embeddings, persistent=False)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        (student,), primer, targets = self._frozen, self.addon, self._get_targets(batch)
        cues = compute_cue_vectors(batch["cue"], self.embeddings)
        with primer.apply_gains(student.get_hook_points(), cues):
            dense = student(student.normalise(batch["image"])).dense
        with autocast(dense.device):
            cosines = primer.queries @ normalize(dense.float(), dim=-1).mT
            maps = cosines.unflatten(-1, (targets.shape[1] // POINTS_PER_PATCH, -1))
            maps = maps * self.logit_scale
            # A class logit is the maximum over its queries, or −1e4 if it has none.
            logits = maps.new_full((len(maps), batch["cue"].shape[1], *maps.shape[2:]), -1e4)
            query_classes = primer.owners.view(1, -1, 1, 1).expand_as(maps)
            logits = logits.scatter_reduce(1, query_classes, maps, "amax")
            logits = interpolate(logits, targets.shape[1:], mode="bilinear")
            total = cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
        return {"pixels": total / (targets >= 0).sum().clamp(min=1)}

    def get_weights(self) -> StateDict:
        return self.addon.state_dict()

    def get_settings(self) -> dict[str, Any]:
        return {"primer": self.addon.architecture.to_dict(), **self.record}

    def _get_targets(self, batch: Batch) -> Tensor:
        """Return `batch["labels"]`, with −1 for classes that the classifier has no query for."""
        return batch["labels"].where(torch.isin(batch["labels"], self.addon.owners), -1)
