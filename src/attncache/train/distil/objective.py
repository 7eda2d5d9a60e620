"""The distillation objective: a batch in, named losses out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid
from attncache.core.refine import blur_attention, dense_target, refined_target
from attncache.core.roi import roi_bins
from attncache.core.settings import BLUR_SOURCE, Recipe
from attncache.models.student import Features, Student, VitStudent
from attncache.models.weights import StateDict
from attncache.runtime.compiling import (
    compile_graph,
    estimate_forward_flops,
    mark_token_axes,
)
from attncache.runtime.device import autocast
from attncache.train.batch import Batch, GridBatch, count_images, map_tensors
from attncache.train.distil import losses
from attncache.train.distil.batch import TOKEN_AXES, to_public_batch
from attncache.train.log import RESERVED_METRICS
from attncache.train.objective import Objective, ObjectiveTerm

CPU_MICRO_BATCH_TOKENS = 4096
LAUNCHES_PER_BLOCK, HEAD_LAUNCHES = 25, 250
"""Kernel launches that compiling saves in the forward and backward passes."""

Loss = Callable[[Features, Batch], Tensor]


@dataclass(frozen=True)
class LossTerm:
    """A custom loss term, added to the recipe's."""

    name: str
    weight: float
    function: Loss
    """Returns the mean over a batch's images, from the student's features and the batch."""


class DistillationObjective(Objective):
    """The distillation losses of any student.

    Experiments differ only in the attention that refines DINOv2's correlations.
    """

    def __init__(
        self, student: Student, recipe: Recipe, source: str, settings: dict[str, Any]
    ) -> None:
        """`settings` is what a saved run needs besides the student's weights."""
        super().__init__()
        self.student, self.source, self._settings = student, source, settings
        self.config, self.view = recipe.loss, recipe.view
        # Each term's function, and the count of what it averages over.
        table: dict[str, tuple[Loss, Callable[[Batch], Tensor | int]]] = {
            "context": (self.compute_context_loss, count_images),
            "content": (self.compute_content_loss, _count_regions),
            "region": (self.compute_region_loss, _count_regions),
            "dino": (self.compute_dino_loss, count_images),
            "clip": (self.compute_dense_loss, count_images),
        }
        weights = recipe.get_loss_weights()
        self.terms = [ObjectiveTerm(name, weights[name], table[name][1]) for name in weights]
        self._losses = {name: table[name][0] for name in weights}
        self._custom_losses: dict[str, Loss] = {}
        self._blur_by_grid: dict[Grid, Tensor] = {}

    def add_term(self, term: LossTerm) -> None:
        if term.name in (*self.term_names, *RESERVED_METRICS):
            raise AttncacheError(f"LossTerm.name = {term.name!r} is already in the log. Rename it.")
        self.terms = [*self.terms, ObjectiveTerm(term.name, term.weight)]
        self._custom_losses[term.name] = term.function

    def forward(self, batch: GridBatch) -> dict[str, Tensor]:  # type: ignore[override]
        features, batch = self.compute_features(batch), self._add_blur(batch)
        return self.compute_losses(features, batch, batch.grid)

    def compute_features(self, batch: GridBatch) -> Features:
        return self.student(self.student.normalise(batch["image"]))

    def compute_losses(self, features: Features, batch: Batch, grid: Grid) -> dict[str, Tensor]:
        """Compute each unweighted term, in fp32."""
        with autocast(features.dense.device):
            if "boxes" in batch:
                maps = [features.dense, batch["dino"]]
                bins, dino_bins = roi_bins(maps, batch["boxes"], grid, self.config.bins)
                batch = {**batch, "bins": bins, "dino_bins": dino_bins}
            terms = {name: function(features, batch) for name, function in self._losses.items()}
            for name, function in self._custom_losses.items():
                # The loader may reuse the tensors, so user code gets copies.
                copies = map_tensors(batch, torch.clone)
                terms[name] = function(features, to_public_batch(copies, grid))
        return terms

    def compute_target(self, batch: Batch) -> Tensor:
        """Return the (B, N, N) target T of `batch`."""
        config, attention = self.config, batch.get("attention")
        return refined_target(batch["dino"], attention, config.refine_weight, config.unit_diagonal)

    def compute_context_loss(self, features: Features, batch: Batch) -> Tensor:
        config = self.config
        pair = (losses.context_similarity(features.context), self.compute_target(batch))
        if config.context == "l2":
            return losses.row_distance(*pair).mean()
        return losses.row_kl(*pair, config.context_temperature, config.kl_first).mean()

    def compute_content_loss(self, features: Features, batch: Batch) -> Tensor:
        return _average_regions(losses.content_loss(batch["bins"], batch["crops"].float()), batch)

    def compute_region_loss(self, features: Features, batch: Batch) -> Tensor:
        config, bins = self.config, (batch["bins"], batch["dino_bins"])
        per_region = losses.region_loss(*bins, config.region_temperature, config.kl_first)
        return _average_regions(per_region, batch)

    def compute_dino_loss(self, features: Features, batch: Batch) -> Tensor:
        return losses.imitation_loss(features.context[0], batch["dino"]).mean()

    def compute_dense_loss(self, features: Features, batch: Batch) -> Tensor:
        target, temperature = batch["clip"], self.config.pooling_temperature
        if temperature is not None:
            attention, weight = batch.get("attention"), self.config.refine_weight
            target = dense_target(target, batch["dino"], attention, weight, temperature)
        return losses.imitation_loss(features.dense, target).mean()

    def get_weights(self) -> StateDict:
        return self.student.get_weights()

    def get_settings(self) -> dict[str, Any]:
        return self._settings

    def _add_blur(self, batch: GridBatch) -> GridBatch:
        """Add the (N, N) `attention` of the `blur` source, computed once per grid."""
        if self.source != BLUR_SOURCE:
            return batch
        if batch.grid not in self._blur_by_grid:
            blur = blur_attention(batch.grid, self.config.blur_sigma)
            self._blur_by_grid[batch.grid] = blur.to(batch["dino"].device, non_blocking=True)
        return batch | {"attention": self._blur_by_grid[batch.grid]}


class VitDistillationObjective(DistillationObjective):
    """A vision transformer, which may start from cached activations and can be compiled."""

    student: VitStudent

    def __init__(self, student: VitStudent, recipe: Recipe, source: str, block: int = 0) -> None:
        """`block` is the index of the block whose input the cached activations are."""
        super().__init__(student, recipe, source, student.get_settings(recipe.view))
        self.block, self._head_rate = block, recipe.train.head_rate
        student.cache_position_embeddings(antialias=False)
        self._compiled_heads: dict[int, Callable[..., dict[str, Tensor]]] = {}

    def forward(self, batch: GridBatch) -> dict[str, Tensor]:  # type: ignore[override]
        states, batch = self._compute_hidden_states(batch), self._add_blur(batch)
        targets = {name: batch[name] for name in batch if name not in ("activations", "image")}
        if (head := self._compiled_heads.get(len(states[0]))) is None:
            return self._compute_head_losses(states, batch, batch.grid)
        for state in states:
            mark_token_axes(state, 1)
        for name, tensor in targets.items():
            mark_token_axes(tensor, *(axis % tensor.ndim for axis in TOKEN_AXES.get(name, ())))
        return head(states, targets, batch.grid)

    def compute_features(self, batch: GridBatch) -> Features:
        return self.student.apply_dense_head(self._compute_hidden_states(batch), batch.grid)

    def _compute_hidden_states(self, batch: GridBatch) -> list[Tensor]:
        student = self.student
        if "activations" in batch:
            tokens, block = batch["activations"].float(), self.block
        else:
            tokens, block = student.forward_tokens(student.normalise(batch["image"]), 0), 0
        return student.compute_hidden_states(tokens, batch.grid, block)

    def _compute_head_losses(
        self, states: list[Tensor], batch: Batch, grid: Grid
    ) -> dict[str, Tensor]:
        return self.compute_losses(self.student.apply_dense_head(states, grid), batch, grid)

    def get_max_micro_batch(self, device: torch.device) -> int | None:
        """On a CPU, larger micro-batches take more memory and are no faster."""
        max_size = max(1, CPU_MICRO_BATCH_TOKENS // self.view.grid**2)
        return 2 ** (max_size.bit_length() - 1) if device.type == "cpu" else None

    def get_lr_scale(self, parameter: str) -> float:
        return self._head_rate if parameter.startswith("student.trunk.head.") else 1

    def estimate_flops(self) -> float:
        blocks: nn.Module = self.student.trunk.blocks[self.block :]
        return 3 * estimate_forward_flops(blocks if self.block else self.student, self.view.grid**2)

    def count_launches(self) -> int:
        return LAUNCHES_PER_BLOCK * (len(self.student.trunk.blocks) - self.block) + HEAD_LAUNCHES

    def compile_modules(self, batch_size: int, *, dynamic: bool) -> None:
        """Compile two regions: one block for all blocks, and the dense head with the losses.

        A user's terms may be any Python, so with them only the blocks are compiled.
        """
        self.student.compile_blocks(batch_size, dynamic=dynamic)
        if not self._custom_losses:
            head = compile_graph(self._compute_head_losses, dynamic=dynamic)
            self._compiled_heads[batch_size] = head


def _count_regions(batch: Batch) -> Tensor:
    return batch["valid"].sum()


def _average_regions(values: Tensor, batch: Batch) -> Tensor:
    return (batch["valid"] / _count_regions(batch) * values).sum()
