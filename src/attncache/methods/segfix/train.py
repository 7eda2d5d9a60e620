"""`attncache segfix train`: the loader and objective for boundaries and directions."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from attncache.core.config import Config
from attncache.core.recipe import Overrides, load_task_recipe
from attncache.core.settings import RANDOM_WEIGHTS, Orientation, TaskRecipe
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import Labels
from attncache.methods.labelled_loader import LabelledLoader
from attncache.methods.segfix.ground_truth import GroundTruthConfig, compute_ground_truth
from attncache.methods.segfix.network import SEGFIX_TASK, NetworkConfig, SegFixModel
from attncache.methods.segfix.offsets import flip_directions
from attncache.models.weights import StateDict
from attncache.runs.run_directory import RunSummary
from attncache.runtime.device import autocast, fork_seeded_rng, resolve_device
from attncache.train.batch import Batch, Sample
from attncache.train.fit import TrainTask, build_task_identity, build_train_overrides, run_training
from attncache.train.objective import Objective, ObjectiveTerm

BoundarySource = Literal["predicted", "true"]


class SegFixViewConfig(Config):
    orientation: Orientation
    flip: bool
    brightness: int = Field(ge=0, le=255)


class SegFixLossConfig(Config):
    direction_on: BoundarySource
    """The boundary mask on which the direction loss is computed."""


class SegFixRecipe(TaskRecipe):
    network: NetworkConfig
    truth: GroundTruthConfig = GroundTruthConfig()
    view: SegFixViewConfig
    loss: SegFixLossConfig


def train_segfix(
    benchmark: str,
    data: str | Path,
    out: str | Path,
    *,
    recipe: str | Path | SegFixRecipe | None = None,
    overrides: Overrides = (),
    instances: bool = False,
    split: str = "train",
    limit: int | None = None,
    labelled_only: bool = False,
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    holdout: int | None = None,
    random_weights: bool = False,
    device: str | None = None,
) -> RunSummary:
    """Train or resume a SegFix network on a benchmark's masks.

    Args:
        recipe: `segfix-hrnet` (the default), `segfix-demo`, `segfix-tiny` or a TOML file.
        instances: Train on instance boundaries instead of class boundaries.
    """
    options = build_train_overrides(steps, batch_size, micro_batch, holdout)
    resolved = load_task_recipe(
        SegFixRecipe,
        "segfix-hrnet",
        recipe,
        overrides,
        random_weights=random_weights,
        options=options,
    )
    dataset = SegmentationDataset(
        benchmark, data, split, limit=limit, labelled_only=labelled_only, instances=instances
    )
    loader = CropLoader(dataset, resolved, resolve_device(device))
    with fork_seeded_rng(loader.device, "initial weights", resolved.train.seed):
        network = SegFixModel(resolved.network)
    loader.identity["backbone"] = network.load_backbone()
    task = TrainTask(
        source=SEGFIX_TASK,
        recipe=resolved,
        identity=build_task_identity(loader, resolved, SEGFIX_TASK),
        build_objective=lambda: SegFixObjective(network, resolved, dataset.summary.digest),
        random_weights=resolved.network.weights == RANDOM_WEIGHTS,
    )
    return run_training(loader, task, Path(out).expanduser())


class CropLoader(LabelledLoader):
    """Loads `image`, (B, H, W, 3), and `boundary` and `direction`, (B, H, W), −1 if ignored."""

    def __init__(
        self, data: SegmentationDataset, recipe: SegFixRecipe, device: torch.device
    ) -> None:
        super().__init__(data, recipe.view.orientation, recipe.train, device)
        self.recipe = recipe

    def augment_sample(self, image: Image.Image, labels: Labels, rng: Generator) -> Sample:
        side, view, config = self.recipe.network.crop, self.recipe.view, self.recipe.truth
        y, x = (int(rng.integers(max(length - side, 0) + 1)) for length in labels.shape)
        # Labels beyond this margin do not affect the crop's targets, unless class sizes matter.
        margin = max(labels.shape) if config.smallest else config.influence_radius
        top, left = max(y - margin, 0), max(x - margin, 0)
        context = labels[top : y + side + margin, left : x + side + margin]
        targets = compute_ground_truth(context, config)

        def crop_target(target: Any) -> Any:
            part = target[y - top :, x - left :][:side, :side]
            return np.pad(part, [(0, side - length) for length in part.shape], constant_values=-1)

        boundary, direction = crop_target(targets.boundary), crop_target(targets.direction)
        pixels = np.asarray(image.crop((x, y, x + side, y + side)), np.int16)
        pixels += rng.integers(-view.brightness, view.brightness + 1, dtype=np.int16)
        if view.flip and rng.integers(2):
            pixels, boundary = pixels[:, ::-1], boundary[:, ::-1]
            direction = flip_directions(direction)
        image_bytes = pixels.clip(0, 255).astype(np.uint8)
        return {"image": image_bytes, "boundary": boundary, "direction": direction}


class SegFixObjective(Objective):
    """Class-balanced cross-entropy for each of the network's two heads."""

    terms = (ObjectiveTerm("boundary"), ObjectiveTerm("direction"))
    can_recompute = False

    def __init__(self, network: SegFixModel, recipe: SegFixRecipe, data_digest: str) -> None:
        super().__init__()
        self.addon, self.recipe, self.data_digest = network, recipe, data_digest

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        logits = self.addon(batch["image"])
        with autocast(logits.device):
            return compute_segfix_losses(logits, batch, self.recipe.loss.direction_on)

    def get_weights(self) -> StateDict:
        return self.addon.state_dict()

    def get_settings(self) -> dict[str, Any]:
        return self.addon.get_settings() | {
            "truth": self.recipe.truth.to_dict(),
            "orientation": self.recipe.view.orientation,
            "data_digest": self.data_digest,
        }


def compute_segfix_losses(
    logits: Tensor, batch: Batch, direction_on: BoundarySource
) -> dict[str, Tensor]:
    """Return the boundary and direction losses of (B, 10, H, W) `logits`."""
    on_boundary = batch["boundary"] == 1 if direction_on == "true" else logits[:, 1] > logits[:, 0]
    boundary, direction = logits.split([2, 8], 1)
    direction_targets = batch["direction"].where(on_boundary, -1)
    return {
        "boundary": compute_balanced_cross_entropy(boundary, batch["boundary"]),
        "direction": compute_balanced_cross_entropy(direction, direction_targets),
    }


def compute_balanced_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Mean cross-entropy with class weights 1 − n_c/Σn; 0, not NaN, if the total weight is 0."""
    targets = targets.long()
    counts = torch.stack([(targets == label).sum() for label in range(logits.shape[1])])
    weights = 1 - counts / counts.sum().clamp(min=1)
    # Contiguous, because CPU softmax over a few interleaved channels is very slow.
    total = cross_entropy(logits.contiguous(), targets, weights, ignore_index=-1, reduction="sum")
    return total / (weights * counts).sum().clamp(min=1e-6)
