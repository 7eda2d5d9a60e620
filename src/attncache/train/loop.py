"""The task-independent training loop: steps, logging, validation and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from attncache.core.errors import AttncacheError, Interrupted
from attncache.core.geometry import Grid
from attncache.core.settings import TrainConfig
from attncache.data.sampler import (
    BatchRequest,
    IdGroups,
    iter_ordered_batches,
    iter_shuffled_batches,
)
from attncache.runtime.device import fork_seeded_rng
from attncache.runtime.prefetch import resolve_worker_count
from attncache.runtime.progress import Progress
from attncache.train.checkpoints import CheckpointManager, TrainState
from attncache.train.loader import BatchLoader
from attncache.train.log import MetricsLogger
from attncache.train.objective import Objective
from attncache.train.schedule import compute_learning_rate
from attncache.train.trainer import Trainer

MIN_LOSS_SCALE = 2**-4
"""Twenty halvings from the initial scale, which means that every step overflows."""
MAX_LOADER_WORKERS = 8
"""By default. Each worker holds one batch, and more of them only compete for the GIL."""

ValidationFn = Callable[[Objective], dict[str, float]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainPlan:
    """The data, the length and the per-epoch validation of a run."""

    config: TrainConfig
    loader: BatchLoader
    train_groups: IdGroups
    held_out: Sequence[str]
    steps: int
    validate: ValidationFn | None
    shapes: Mapping[str, Grid] | None = None
    """The grid of each image id, if steps are bucketed by grid."""

    @property
    def loader_workers(self) -> int:
        default = min(resolve_worker_count(None), MAX_LOADER_WORKERS)
        return default if self.config.workers is None else self.config.workers

    @property
    def image_count(self) -> int:
        return sum(map(len, self.train_groups))

    @property
    def steps_per_epoch(self) -> int:
        return self.image_count // self.config.batch_size

    def iter_batches(self, start: int) -> Iterator[BatchRequest]:
        """Yield the global batches that follow `start` finished steps."""
        config = self.config
        order = (config.seed, config.window, start, self.shapes)
        return iter_shuffled_batches(self.train_groups, config.batch_size, self.steps, *order)


@dataclass
class _LogInterval:
    """The steps of this process since the last logged line."""

    start_time: float = field(default_factory=time.perf_counter)
    steps: int = 0
    data_wait: float = 0


class TrainLoop:
    """Executes `plan` from `state` on. Only rank 0 has a `log`."""

    def __init__(
        self,
        plan: TrainPlan,
        trainer: Trainer,
        state: TrainState,
        checkpoints: CheckpointManager,
        log: MetricsLogger | None,
    ) -> None:
        self.plan, self.trainer, self.train_state = plan, trainer, state
        self.checkpoints, self.logger = checkpoints, log
        self.held_out: dict[str, float] | None = None
        """The latest losses on the held-out images."""
        self._pending_terms: list[Tensor] = []
        """Each step's terms, until they are fetched into `train_state.unlogged`."""
        self._first_step = state.step + 1
        self._timer_start = time.perf_counter()

    def evaluate_initial_model(self) -> None:
        """Compute the metrics before training, unless a checkpoint has restored them."""
        if self.train_state.step == 0:
            self.train_state.before = self.held_out = self._evaluate_held_out()
            if (metrics := self._run_validation()) and self.logger:
                self.logger.log_metrics(0, {"epoch": 0.0, **metrics})
        elif self.train_state.step == self.plan.steps:
            self.held_out = self._evaluate_held_out()

    def run_steps(self, is_stop_requested: Callable[[], bool]) -> None:
        """Train to the last step, or save and raise `Interrupted` once `is_stop_requested()`."""
        plan, config, ranks = self.plan, self.plan.config, self.trainer.distributed
        state, steps = self.train_state, plan.steps
        batches = plan.iter_batches(state.step)
        requests = (BatchRequest(ranks.select_local_items(ids), epoch) for ids, epoch in batches)
        self.trainer.objective.train()
        with (
            plan.loader.prefetch_batches(requests, plan.loader_workers) as loaded,
            Progress("Training", steps, "steps", state.step, ranks.rank == 0) as progress,
        ):
            interval = _LogInterval()
            last_save = self._timer_start = time.perf_counter()
            for step in range(state.step + 1, steps + 1):
                wait_start = time.perf_counter()
                inputs = next(loaded)
                interval.data_wait += time.perf_counter() - wait_start
                lr = compute_learning_rate(config, step - 1, steps)
                # Dropout is seeded by the step, so checkpoints need no RNG state.
                with (
                    fork_seeded_rng(ranks.device, "step", config.seed, step, ranks.rank),
                    self.trainer.wrap_oom_error(),
                ):
                    batch = plan.loader.finalize_batch(inputs)
                    self._pending_terms.append(self.trainer.train_step(batch, lr))
                state.step, interval.steps = step, interval.steps + 1

                note, is_last = None, step == steps
                epoch_ends = is_last or step % plan.steps_per_epoch == 0
                evaluate = epoch_ends and bool(plan.held_out or plan.validate)
                if is_last or evaluate or step % config.log_every == 0:
                    note, interval = self._log_interval(interval, lr, evaluate), _LogInterval()
                progress.advance(note=note)

                save_due = time.perf_counter() - last_save >= 60 * config.checkpoint_minutes
                stop, any_save_due = ranks.all_reduce_max(is_stop_requested(), save_due)
                if (stop or any_save_due) and not is_last:
                    self._save_checkpoint()
                    last_save = time.perf_counter()
                    if stop:
                        raise Interrupted(
                            f"Stopped and saved at step {step} of {steps}. "
                            "Repeat the command to resume."
                        )
        self._update_seconds()
        self._check_finite(self.trainer.has_finite_weights())

    def _log_interval(self, interval: _LogInterval, lr: float, evaluate: bool) -> str:
        """Log one line, and return a short form of it for the progress bar."""
        step = self.train_state.step
        metrics = {
            "epoch": step / self.plan.steps_per_epoch,
            "lr": lr,
            **self._summarise_interval(interval),
        }
        if evaluate:
            self.held_out = self._evaluate_held_out()
            metrics |= {f"held_out_{name}": value for name, value in (self.held_out or {}).items()}
            metrics |= self._run_validation()
        if self.logger:
            self.logger.log_metrics(step, metrics)
        names = self.trainer.objective.term_names
        terms = ", ".join(f"{name} {metrics[name]:.3f}" for name in names)
        held_out = f", held out {self.held_out['loss']:.4f}" if self.held_out else ""
        rate = metrics["images_per_s"]
        return f"loss {metrics['loss']:.4f} ({terms}){held_out}, {rate:.3g} images/s"

    def _evaluate_held_out(self) -> dict[str, float] | None:
        plan, trainer = self.plan, self.trainer
        if not plan.held_out:
            return None
        local_ids = trainer.distributed.select_local_items(plan.held_out)
        requests = iter_ordered_batches(local_ids, trainer.micro_batch)
        with plan.loader.prefetch_batches(requests, plan.loader_workers) as loaded:
            return trainer.evaluate_batches(map(plan.loader.finalize_batch, loaded))

    def _run_validation(self) -> dict[str, float]:
        """Return the task's validation metrics, keyed for the log. This is not training time."""
        if self.plan.validate is None:
            return {}
        trainer, step, start_time = self.trainer, self.train_state.step, time.perf_counter()
        with fork_seeded_rng(trainer.device, "validation"), trainer.use_eval_mode():
            values = self.plan.validate(trainer.objective)
        self._timer_start += time.perf_counter() - start_time
        metrics = self.train_state.validation[step] = {k: float(v) for k, v in values.items()}
        if self.logger:
            summary = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            logger.info("Validation at step %d: %s", step, summary)
        return {f"validation_{name}": value for name, value in metrics.items()}

    def _fetch_terms(self) -> None:
        """Copy the pending terms to the host. This is the loop's only host synchronisation."""
        if self._pending_terms:
            terms = self.trainer.distributed.all_reduce_sum(
                torch.stack(self._pending_terms)
            ).tolist()
            self.train_state.unlogged += terms
            self._pending_terms.clear()
            self._check_finite(all(math.isfinite(term) for step in terms for term in step))

    def _summarise_interval(self, interval: _LogInterval) -> dict[str, float]:
        """Return the mean losses and the throughput of `interval`."""
        self._fetch_terms()
        elapsed = time.perf_counter() - interval.start_time
        losses = self.trainer.to_loss_dict(map(fmean, zip(*self.train_state.unlogged, strict=True)))
        self.train_state.unlogged = []
        (data_wait,) = self.trainer.distributed.all_reduce_max(interval.data_wait)
        # The first batch always waits.
        if self.logger and self.train_state.step - interval.steps >= self._first_step:
            self.logger.record_data_wait(data_wait, elapsed)
        rate = interval.steps * self.plan.config.batch_size / elapsed
        return losses | {"images_per_s": rate, "data_wait_s": data_wait} | self._get_loss_scale()

    def _get_loss_scale(self) -> dict[str, float]:
        """Under fp16, a step whose gradients overflow is skipped, and the scale halves."""
        if not self.trainer.scaler.is_enabled():
            return {}
        scale = self.trainer.scaler.get_scale()
        self._check_finite(scale >= MIN_LOSS_SCALE)
        return {"loss_scale": scale}

    def _update_seconds(self) -> None:
        self.train_state.seconds += time.perf_counter() - self._timer_start

    def _save_checkpoint(self) -> None:
        self._fetch_terms()
        self._check_finite(self.trainer.has_finite_weights())
        self._update_seconds()

        def write_checkpoint() -> None:
            assert self.logger
            self.logger.flush()
            self.checkpoints.save_checkpoint(self.train_state, self.trainer.state_dict())

        self.trainer.distributed.run_on_rank_zero(write_checkpoint)
        self._timer_start = time.perf_counter()

    def _check_finite(self, finite: bool) -> None:
        if not finite:
            newest = self.trainer.distributed.run_on_rank_zero(lambda: self.checkpoints.newest)
            raise AttncacheError(
                f"The loss, gradients or weights were not finite by step {self.train_state.step}. "
                f"The last finite state is {newest or 'the initial weights'}. Start a run "
                "in another --out with a lower train.lr, or with train.precision bf16 or fp32."
            )
