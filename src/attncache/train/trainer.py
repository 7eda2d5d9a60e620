"""One optimiser step over a global batch, split over ranks and micro-batches."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from attncache.core.config import Compile
from attncache.core.errors import AttncacheError
from attncache.core.settings import TrainConfig
from attncache.models.weights import StateDict
from attncache.runtime.compiling import should_compile
from attncache.runtime.device import autocast, enable_tf32, resolve_dtype
from attncache.runtime.distributed import DistributedContext
from attncache.train.batch import Batch, split_batch
from attncache.train.objective import Objective

_OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


class Trainer:
    """Owns the optimiser, and takes steps with the gradient of the global batch."""

    def __init__(
        self, objective: Objective, config: TrainConfig, ranks: DistributedContext
    ) -> None:
        if ranks.world_size > 1 and ranks.device.type == "cuda":  # torch has no CPU counterpart
            convert_sync_batchnorm(objective)  # timm's, which keeps its norms' activations
        self.distributed, self.device = ranks, ranks.device
        self.objective = objective.to(self.device)
        self.dtype = resolve_dtype(config.precision, self.device)
        limit = config.micro_batch or objective.get_max_micro_batch(self.device)
        local_size = math.ceil(config.batch_size / ranks.world_size)
        self.micro_batch = min(limit or local_size, local_size)
        """The maximum number of images in a forward pass."""
        self._trainable = {name: p for name, p in objective.named_parameters() if p.requires_grad}
        self._clip_norm = config.clip_norm
        parameters_by_options = defaultdict(list)
        for name, parameter in self._trainable.items():
            decay = config.weight_decay if parameter.ndim > 1 else 0.0
            parameters_by_options[decay, objective.get_lr_scale(name)].append(parameter)
        groups = [
            {"params": members, "weight_decay": decay, "scale": scale}
            for (decay, scale), members in parameters_by_options.items()
        ]
        # A fused optimiser also lets the scaler skip an overflowed step without a host sync.
        self.optimiser = _OPTIMISERS[config.optimiser](groups, config.lr, fused=True)
        if config.optimiser == "sgd":
            # Fused SGD leaves `momentum_buffer` uninitialised if `GradScaler` skips step 1.
            for parameter in self._trainable.values():
                self.optimiser.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.scaler = torch.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self._ddp = None
        if ranks.world_size > 1:
            # torch 2.11 lacks `forward_sync_buffers`, the new name of this argument.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._ddp = DistributedDataParallel(objective, broadcast_buffers=False)

    def enable_acceleration(self, setting: Compile, image_count: float, grid_count: int) -> None:
        """Compile the objective if `setting` asks for it, or under `auto` if that saves time.

        Args:
            image_count: The images that this rank processes in the whole run.
            grid_count: The distinct grids of the data. A CPU compiles each, and a GPU all at once.
        """
        objective, dynamic = self.objective, grid_count > 1 and self.device.type == "cuda"
        operations = objective.estimate_flops() * image_count / (1 if dynamic else grid_count)
        launches = objective.count_launches() * image_count / self.micro_batch
        if operations and should_compile(setting, operations, self.device, launches):
            objective.compile_modules(self.micro_batch, dynamic=dynamic)

    def train_step(self, batch: Batch | list[Batch], lr: float) -> Tensor:
        """Update at rate `lr` on this rank's `batch` (a list has one per shape), without a sync.

        Returns:
            (terms,) contributions, whose sums over all ranks are the means of the global batch.
        """
        objective, ddp = self.objective, self._ddp
        for param_group in self.optimiser.param_groups:
            param_group["lr"] = lr * param_group["scale"]
        micro_batches = self._split_micro_batches(batch)
        if isinstance(batch, list) and self._has_sync_batch_norm():
            rank_counts = self.distributed.all_gather_object(len(micro_batches))
            _check_equal_counts(rank_counts, "Set view.padding=true, or use one GPU.")
        counts = torch.stack([objective.count_term_elements(micro) for micro in micro_batches])
        fractions = counts / self.distributed.all_reduce_sum(counts.sum(0)).clamp(min=1)
        terms = []
        with self.wrap_oom_error(), enable_tf32(self.device, self.dtype):
            for micro, fraction in zip(micro_batches, fractions, strict=True):
                # Gradients are all-reduced once, in each rank's last micro-batch.
                with ddp.no_sync() if ddp and micro is not micro_batches[-1] else nullcontext():
                    terms.append(self._forward_backward(micro, fraction))
            if self._clip_norm:
                self.scaler.unscale_(self.optimiser)
                nn.utils.clip_grad_norm_(self._trainable.values(), self._clip_norm)
            self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return sum(terms[1:], terms[0])

    def _forward_backward(self, batch: Batch, fractions: Tensor) -> Tensor:
        """Accumulate one micro-batch's gradients, and return its terms times `fractions`."""
        objective = self.objective
        terms = self._compute_terms(self._ddp or objective, batch) * fractions
        loss = objective.compute_total_loss(dict(zip(objective.term_names, terms, strict=True)))
        self.scaler.scale(loss * self.distributed.world_size).backward()  # DDP takes the mean
        return terms.detach()

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        """Run the objective in evaluation mode, without gradients and without compiling."""
        self.objective.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self.objective.train()

    def evaluate_batches(self, batches: Iterable[Batch | list[Batch]]) -> dict[str, float]:
        """Return the mean losses over the `batches` of all ranks."""
        objective = self.objective
        sums = torch.zeros(2, len(objective.terms), device=self.device, dtype=torch.float64)
        with self.wrap_oom_error(), self.use_eval_mode():
            for batch in batches:
                for micro in self._split_micro_batches(batch):
                    counts = objective.count_term_elements(micro)
                    sums += torch.stack([self._compute_terms(objective, micro) * counts, counts])
        weighted, counts = self.distributed.all_reduce_sum(sums)
        return self.to_loss_dict((weighted / counts.clamp(min=1)).tolist())

    def to_loss_dict(self, terms: Iterable[float]) -> dict[str, float]:
        """Key `terms` by name, preceded by their weighted total as `loss`."""
        named = dict(zip(self.objective.term_names, terms, strict=True))
        return {"loss": self.objective.compute_total_loss(named), **named}

    def check_equal_micro_batches(self, batch_size: int) -> None:
        """Refuse a `batch_size` that gives one rank an extra micro-batch under SyncBatchNorm."""
        world_size = self.distributed.world_size
        local_sizes = (len(range(rank, batch_size, world_size)) for rank in range(world_size))
        if self._has_sync_batch_norm():
            counts = [math.ceil(size / self.micro_batch) for size in local_sizes]
            _check_equal_counts(counts, "Change --micro-batch, or use ranks that divide the batch.")

    def has_finite_weights(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self._trainable.values())

    def state_dict(self) -> StateDict:
        """Return the unblended weights and the optimiser and scaler states, on the host."""
        state = {f"model.{name}": value for name, value in self.objective.state_dict().items()}
        for name, parameter in self._trainable.items():
            moments = self.optimiser.state.get(parameter, {})
            state |= {f"optimiser.{name}.{key}": value for key, value in moments.items()}
        for key, value in self.scaler.state_dict().items():
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            state[f"scaler.{key}"] = torch.tensor(value, dtype=dtype)
        return {name: value.cpu().contiguous() for name, value in state.items()}

    def load_state_dict(self, state: StateDict) -> None:
        def select_prefix(prefix: str) -> StateDict:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        self.objective.load_state_dict(select_prefix("model."))
        names = {parameter: name for name, parameter in self._trainable.items()}
        ordered = [p for entry in self.optimiser.param_groups for p in entry["params"]]
        moments = {
            n: {key: _match_strides(p, value) for key, value in saved.items()}
            for n, p in enumerate(ordered)
            if (saved := select_prefix(f"optimiser.{names[p]}."))
        }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        if scaler := select_prefix("scaler."):
            self.scaler.load_state_dict({key: value.item() for key, value in scaler.items()})

    @contextmanager
    def wrap_oom_error(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            fixes = []
            if self.micro_batch > 1:
                fixes.append(f"--micro-batch {self.micro_batch // 2}")
            if self.objective.can_recompute:
                fixes.append("--set train.recompute_activations=true")
            raise AttncacheError(
                f"The GPU ran out of memory at a micro-batch size of {self.micro_batch}. "
                f"Repeat the command with {' or '.join(fixes) or 'smaller inputs'}."
            ) from None

    def _has_sync_batch_norm(self) -> bool:
        modules = self.objective.modules() if self.distributed.world_size > 1 else ()
        return any(isinstance(module, nn.SyncBatchNorm) for module in modules)

    def _split_micro_batches(self, batch: Batch | list[Batch]) -> list[Batch]:
        batches = batch if isinstance(batch, list) else [batch]
        return [
            micro for one_shape in batches for micro in split_batch(one_shape, self.micro_batch)
        ]

    def _compute_terms(self, model: nn.Module, batch: Batch) -> Tensor:
        with autocast(self.device, self.dtype):
            terms = model(batch)
        return torch.stack([terms[name] for name in self.objective.term_names])


def _check_equal_counts(counts: list[int], fix: str) -> None:
    """SyncBatchNorm communicates in every micro-batch, so unequal `counts` would deadlock."""
    if len(set(counts)) > 1:
        raise AttncacheError(
            f"SyncBatchNorm requires equal micro-batch counts on all ranks, got {counts}. {fix}"
        )


def _match_strides(parameter: Tensor, moment: Tensor) -> Tensor:
    """Give `moment` the strides of `parameter`, as fused optimisers require."""
    return torch.empty_like(parameter).copy_(moment) if moment.ndim else moment
