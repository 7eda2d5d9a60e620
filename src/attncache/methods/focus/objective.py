"""The FOCUS training objective. Its losses need no host synchronisation."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torchvision.ops import box_area, box_convert
from transformers import Mask2FormerConfig
from transformers.models.mask2former.modeling_mask2former import Mask2FormerLoss, sample_point

from attncache.methods.focus.config import STATE_PREFIX, FocusRecipe
from attncache.methods.focus.model.clip_loss import ClipLoss
from attncache.methods.focus.model.decoder import NO_OBJECT, QueryPrediction
from attncache.methods.focus.model.network import FocusModel
from attncache.models.weights import StateDict
from attncache.runtime.device import autocast, fork_seeded_rng
from attncache.train.batch import Batch
from attncache.train.objective import Objective, ObjectiveTerm


class FocusObjective(Objective):
    """Mask2Former and CLIP losses, each summed over the decoder's predictions.

    A batch has the model inputs and `masks`, (B, 2, H, W): foreground and background. An empty
    mask is not a target, and its query learns "no object". It gets zero weight instead of being
    removed, so that no shape depends on the data.
    """

    def __init__(self, recipe: FocusRecipe, dino_sha256: str | None = None) -> None:
        """`dino_sha256` identifies the weights that produced the cached features."""
        super().__init__()
        self.recipe, self.dino_sha256, loss = recipe, dino_sha256, recipe.loss
        self.focus = FocusModel(recipe)
        self.query_count = 1 + recipe.model.background
        terms = [
            ObjectiveTerm("bce", loss.bce_weight, self._count_targets),
            ObjectiveTerm("dice", loss.dice_weight, self._count_targets),
            ObjectiveTerm("box", loss.box_weight, self._count_targets),
            ObjectiveTerm("giou", loss.giou_weight, self._count_targets),
            ObjectiveTerm("class", loss.class_weight, self._sum_class_weights),
        ]
        self.refiner = None  # matches the recipe section; part of the checkpoint keys
        if recipe.refiner:
            recompute = recipe.train.recompute_activations
            self.refiner = ClipLoss(recipe.refiner, recipe.prompts, recompute)
            terms.append(ObjectiveTerm("clip", recipe.clip_weight, self._count_clip_images))
        self.terms = terms
        config = Mask2FormerConfig(
            num_labels=NO_OBJECT,
            no_object_weight=loss.no_object_weight,
            train_num_points=loss.points,
        )
        self.criterion = Mask2FormerLoss(config, {})

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        # The loss samples random points, and the loop seeds the RNG only in training steps.
        with nullcontext() if self.training else fork_seeded_rng(batch["masks"].device, "held out"):
            return self._compute_terms(batch)

    def _compute_terms(self, batch: Batch) -> dict[str, Tensor]:
        predictions: list[QueryPrediction] = self.focus(batch)
        has_both, present = _find_targets(batch).all(1), _find_targets(batch)[:, : self.query_count]
        masks = batch["masks"][:, : self.query_count].float()
        boxes = masks_to_boxes(masks.flatten(0, 1)).unflatten(0, masks.shape[:2])
        rows = torch.arange(len(masks), device=masks.device)[:, None]
        every_layer = self.recipe.refiner and self.recipe.refiner.every_layer
        totals = dict.fromkeys(self.term_names, masks.new_zeros(()))
        for prediction in predictions:
            with autocast(masks.device):
                assignment = self._match_queries(prediction, masks, present)
                matched = present[rows, assignment]
                classes = assignment.where(matched, NO_OBJECT)
                losses_by_name = self._compute_mask_losses(
                    prediction.masks, masks[rows, assignment]
                )
                losses_by_name |= _compute_box_losses(prediction.boxes, boxes[rows, assignment])
                terms = {name: _average_masked(x, matched) for name, x in losses_by_name.items()}
                weights = self.criterion.empty_weight
                terms["class"] = cross_entropy(prediction.classes.mT, classes, weights)
            if self.refiner and (every_layer or prediction is predictions[-1]):
                logits = prediction.masks[rows, assignment]  # a swap is its own inverse
                both = logits if self.query_count == 2 else torch.cat([logits, -logits], 1)
                terms["clip"] = _average_masked(self.refiner(batch["image"], both), has_both)
            totals |= {name: totals[name] + value for name, value in terms.items()}
        return totals

    @torch.no_grad()
    def _match_queries(self, prediction: QueryPrediction, masks: Tensor, present: Tensor) -> Tensor:
        """Return each query's target index, (B, Q), by Mask2Former's matching costs.

        With at most two queries, Hungarian matching reduces to deciding whether to swap them.
        """
        loss, order = self.recipe.loss, torch.arange(self.query_count, device=masks.device)
        points = torch.rand(len(masks), loss.points, 2, device=masks.device)
        logits, targets = (_sample_maps(maps, points) for maps in (prediction.masks, masks))
        pairs = torch.broadcast_tensors(logits[:, :, None], targets[:, None])
        bce, dice = _compute_bce_dice(*pairs)
        class_probs = prediction.classes.softmax(2)[..., : self.query_count]
        costs = loss.bce_weight * bce + loss.dice_weight * dice - loss.class_weight * class_probs
        costs = costs.where(present[:, None], 0)  # (B, query, target)
        identity, swapped = (x.diagonal(0, 1, 2).sum(1) for x in (costs, costs.flip(1)))
        return torch.where((swapped < identity)[:, None], order.flip(0), order)

    def _compute_mask_losses(self, logits: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """Return (B, Q) losses at points importance-sampled where `logits` are uncertain."""
        criterion, shape = self.criterion, logits.shape[:2]
        logits, masks = logits.flatten(0, 1)[:, None], masks.flatten(0, 1)[:, None]
        with torch.no_grad():
            points = criterion.sample_points_using_uncertainty(
                logits,
                criterion.calculate_uncertainty,
                criterion.num_points,
                criterion.oversample_ratio,
                criterion.importance_sample_ratio,
            )
        bce, dice = _compute_bce_dice(_sample_maps(logits, points), _sample_maps(masks, points))
        return {"bce": bce.view(shape), "dice": dice.view(shape)}

    def _count_targets(self, batch: Batch) -> Tensor:
        return _find_targets(batch)[:, : self.query_count].sum()

    def _count_clip_images(self, batch: Batch) -> Tensor:
        return _find_targets(batch).all(1).sum()

    def _sum_class_weights(self, batch: Batch) -> Tensor:
        targets = self._count_targets(batch)
        unmatched = self.query_count * len(batch["masks"]) - targets
        return targets + self.recipe.loss.no_object_weight * unmatched

    def get_lr_scale(self, parameter: str) -> float:
        if self.recipe.edges and parameter.startswith("focus.edges.resnet."):
            return self.recipe.edges.rate
        return self.recipe.model.dino_rate if parameter.startswith("focus.dino.") else 1

    def get_weights(self) -> StateDict:
        """Return the weights under their checkpoint keys, so that both files load alike."""
        return self.focus.state_dict(prefix=STATE_PREFIX)

    def get_settings(self) -> dict[str, Any]:
        return {"recipe": self.recipe.to_dict(), "dino_sha256": self.dino_sha256}


def masks_to_boxes(masks: Tensor) -> Tensor:
    """Convert (R, H, W) `masks` to (R, 4) fractional x0, y0, x1, y1; the full image if empty."""
    profiles = masks.amax(1), masks.amax(2)
    starts = [profile.argmax(1) / profile.shape[1] for profile in profiles]
    ends = [1 - profile.flip(1).argmax(1) / profile.shape[1] for profile in profiles]
    return torch.stack(starts + ends, 1)


def _find_targets(batch: Batch) -> Tensor:
    """Return (B, 2): whether each target mask is non-empty."""
    return batch["masks"].flatten(2).any(2)


def _average_masked(losses: Tensor, mask: Tensor) -> Tensor:
    return losses.where(mask, 0).sum() / mask.sum().clamp(min=1)


def _sample_maps(maps: Tensor, points: Tensor) -> Tensor:
    """Sample (B, C, h, w) `maps` at (B, P, 2) `points`, giving (B, C, P)."""
    return sample_point(maps, points, align_corners=False)


def _compute_bce_dice(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the BCE and Dice losses, reduced over the last axis."""
    bce = binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(-1)
    probs = logits.sigmoid()
    dice = 1 - (2 * (probs * targets).sum(-1) + 1) / (probs.sum(-1) + targets.sum(-1) + 1)
    return bce, dice


def _compute_box_losses(boxes: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return (B, Q) L1 and GIoU losses of cxcywh `boxes` against xyxy `targets`.

    torchvision's GIoU loss indexes the overlapping pairs, which synchronises with the host.
    """
    distance = (boxes - box_convert(targets, "xyxy", "cxcywh")).abs().sum(2)
    corners, targets = box_convert(boxes, "cxcywh", "xyxy").flatten(0, 1), targets.flatten(0, 1)
    lower, upper = corners.minimum(targets), corners.maximum(targets)
    overlap = (lower[:, 2:] - upper[:, :2]).clamp(min=0).prod(1)
    hull = (upper[:, 2:] - lower[:, :2]).prod(1)
    union = box_area(corners) + box_area(targets) - overlap
    giou = overlap / (union + 1e-7) - (hull - union) / (hull + 1e-7)
    return {"box": distance, "giou": (1 - giou).view_as(distance)}
