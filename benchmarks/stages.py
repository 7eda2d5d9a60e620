"""Time one stage through the real `extract` or `train`, as ours or with the stock models."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from attncache import extract_cache, train_live, train_student
from attncache.core.settings import Recipe
from attncache.extract.teachers.base import Teacher
from attncache.runs.run_directory import METRICS_FILE
from attncache.runtime.device import resolve_device
from attncache.train.trainer import Trainer
from benchmarks.stock import use_stock_models

aten = torch.ops.aten
# Attention's backward pass has twice the FLOPs of its forward pass, excluding recomputation.
_ATTENTION_FLOPS = {
    aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
    ),
    **dict.fromkeys(
        (
            aten._scaled_dot_product_flash_attention_for_cpu_backward,
            aten._scaled_dot_product_flash_attention_backward,
            aten._scaled_dot_product_efficient_attention_backward,
            aten._scaled_dot_product_cudnn_attention_backward,
        ),
        lambda g, q, k, v, *_, **__: sdpa_backward_flop_count(g, q, k, v) * 4 // 5,
    ),
}


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    """Per image, for each batch after the warm-up."""
    operations: float = 0
    """Per image, in matrix products and convolutions."""
    peak_bytes: int = 0
    data_wait_share: float = 0
    loss: float | None = None
    wall_seconds: float = 0
    """Of the whole call, including model loading and compilation."""

    @property
    def median(self) -> float:
        return median(self.seconds)


def time_extraction(
    teacher: str,
    images: Sequence[Path],
    cache: Path,
    recipe: Recipe,
    stock: bool,
    before_first_batch: Callable[[], None] = lambda: None,
) -> Timing:
    """Time `teacher` between batch starts, which includes waits for decoding and writing."""
    timing, starts, call = Timing(), [], Teacher.__call__
    batch = recipe.train.batch_size

    def call_timed(self: Teacher, inputs: Sequence[Any]) -> Any:
        if self.name != teacher:
            return call(self, inputs)
        if not starts:
            before_first_batch()
        if not starts and not stock:
            with _count_flops(timing, batch):
                call(self, inputs)
        starts.append(_read_clock())
        return call(self, inputs)

    with _measure_side(timing, stock), patch.object(Teacher, "__call__", call_timed):
        extract_cache(images, cache, recipe=recipe, teachers=[teacher], batch_size=batch)
        starts.append(_read_clock())
    timing.seconds = [(end - start) / batch for start, end in pairwise(starts[1:])]
    return timing


def time_training(
    source: str, data: Path | Sequence[Path], run: Path, recipe: Recipe, stock: bool
) -> Timing:
    """Time training from the cache `data`, or with live teachers if `data` lists images."""
    timing, step = Timing(), Trainer.train_step

    def count_first_step(self: Trainer, batch: Any, lr: float) -> Any:
        if not timing.operations and isinstance(data, Path):
            with _count_flops(timing, recipe.train.batch_size):
                step(self, batch, 0)
                self.optimiser.state.clear()
        return step(self, batch, lr)

    with _measure_side(timing, stock), patch.object(Trainer, "train_step", count_first_step):
        train = train_student if isinstance(data, Path) else train_live
        train(data, run, source=source, recipe=recipe)
    # The allocator and the optimiser still initialise in the second step.
    lines = [json.loads(line) for line in (run / METRICS_FILE).read_text().splitlines()][2:]
    timing.seconds = [1 / line["images_per_s"] for line in lines]
    wait_seconds = sum(line["data_wait_s"] for line in lines)
    timing.data_wait_share = wait_seconds / (sum(timing.seconds) * recipe.train.batch_size)
    timing.loss = lines[0]["loss"]
    return timing


def measure_matmul_flops(dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of several large square matrix products in `dtype`."""
    device = resolve_device()
    side = 8192 if device.type == "cuda" else 2048
    a, b, out = torch.randn(3, side, side, device=device).to(dtype)
    times = []
    for right in [b, b.T] * 5:
        start = _read_clock()
        torch.mm(a, right, out=out)
        times.append(_read_clock() - start)
    return 2 * side**3 / min(times)


@contextmanager
def _count_flops(timing: Timing, image_count: int) -> Iterator[None]:
    counter = FlopCounterMode(display=False, custom_mapping=_ATTENTION_FLOPS)
    with torch.compiler.set_stance("force_eager"), counter:
        yield
    timing.operations = counter.get_total_flops() / image_count


@contextmanager
def _measure_side(timing: Timing, stock: bool) -> Iterator[None]:
    start = _read_clock()
    with use_stock_models() if stock else nullcontext():
        yield
    timing.wall_seconds = _read_clock() - start
    unit = 1 if sys.platform == "darwin" else 1024
    timing.peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if torch.cuda.is_available():
        timing.peak_bytes = torch.cuda.max_memory_allocated()


def _read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
