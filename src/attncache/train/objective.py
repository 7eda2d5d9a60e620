"""A task's model and the table of its loss terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attncache.models.weights import StateDict
from attncache.train.batch import Batch, count_images


@dataclass(frozen=True)
class ObjectiveTerm:
    """One weighted term of an objective's loss."""

    name: str
    weight: float = 1
    count: Callable[[Batch], Tensor | int] = count_images
    """The number of elements that the term averages over, to combine micro-batches exactly."""


class Objective(nn.Module, ABC):
    """Maps a batch to named losses. This is the module that DDP wraps."""

    terms: Sequence[ObjectiveTerm]
    can_recompute = True
    """Whether it honours `train.recompute_activations`."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return each term's unweighted mean over `batch`, or zero if it has no elements."""

    @abstractmethod
    def get_weights(self) -> StateDict:
        """Return the tensors that a finished run saves."""

    @abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Return the settings needed to rebuild and use the model."""

    @property
    def term_names(self) -> list[str]:
        return [term.name for term in self.terms]

    def compute_total_loss[Number: (float, Tensor)](self, values: Mapping[str, Number]) -> Number:
        """Return the weighted sum of `values`, which are keyed by term name."""
        weighted: list[Number] = [term.weight * values[term.name] for term in self.terms]
        return sum(weighted[1:], weighted[0])

    def count_term_elements(self, batch: Batch) -> Tensor:
        """Return the (terms,) fp32 counts of `batch`, on its device, without a host sync."""
        device = next(iter(batch.values())).device
        counts = []
        for term in self.terms:
            count = term.count(batch)
            if not isinstance(count, Tensor):
                count = torch.full((), count, device=device)
            counts.append(count.float())
        return torch.stack(counts)

    def get_max_micro_batch(self, device: torch.device) -> int | None:
        """Return the default of `train.micro_batch` on `device`, or None for no limit."""
        return None

    def estimate_flops(self) -> float:
        """Estimate the FLOPs per image of the code that `compile_modules` compiles."""
        return 0

    def count_launches(self) -> int:
        """Estimate the kernel launches per micro-batch that `compile_modules` saves."""
        return 0

    def compile_modules(self, batch_size: int, *, dynamic: bool) -> None:
        """Compile micro-batches of `batch_size` images: once if `dynamic`, else once per grid."""

    def get_lr_scale(self, parameter: str) -> float:
        """Return the learning rate of the named `parameter`, as a multiple of `train.lr`."""
        return 1
