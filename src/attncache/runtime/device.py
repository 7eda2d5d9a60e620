"""Device and precision selection, and host-to-device copies of arrays."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attncache.core.config import Precision
from attncache.core.errors import AttncacheError, summarize_error
from attncache.core.io.hashing import generate_random_uint64
from attncache.runtime.ranks import get_rank_partition

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_GPU_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": ("", "-1", "NoDevFiles"),
    "SLURM_JOB_GPUS": ("",),
    "SLURM_STEP_GPUS": ("",),
    "SLURM_GPUS_ON_NODE": ("", "0"),
}
"""Environment variables that allocate GPUs to a job, each with its values for no GPU."""
_GPU_HINT = (
    "Install a torch build for this GPU and driver (`nvidia-smi` shows the latest supported CUDA "
    "version, and pytorch.org/get-started lists the builds), or pass --device cpu."
)

logger = logging.getLogger(__name__)


def resolve_device(name: str | None = None) -> torch.device:
    """Return the device `name`. The default is the local rank's GPU if there is one, else the CPU.

    Raises if the job was allocated a GPU that torch cannot use, unless `name` is `cpu`.
    """
    name = name.lower() if name else None
    if name == "cpu":
        return torch.device(name)
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpu_count and (allocation := _get_gpu_allocation()):
        raise AttncacheError(
            f"{allocation} allocates a GPU, but torch {torch.__version__} cannot use it: "
            f"{_diagnose_cuda()}. {_GPU_HINT}"
        )
    if name is None and not gpu_count:
        return torch.device("cpu")
    name = name or "cuda"
    if name == "cuda" and gpu_count and "LOCAL_RANK" in os.environ:
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % gpu_count}"
    available = ["cuda", *(f"cuda:{index}" for index in range(gpu_count))] if gpu_count else []
    if name not in available:
        choices = ", ".join(["cpu", *available])
        raise AttncacheError(f"There is no device {name!r}. Set --device to one of: {choices}.")
    try:
        if ":" in name:  # otherwise seeding and pinned memory would use GPU 0
            torch.cuda.set_device(name)
        torch.ones(1, device=name).item()  # torch also lists GPUs for which it has no kernels
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise AttncacheError(
            f"torch {torch.__version__} cannot run on {name}: {summarize_error(error)}. {_GPU_HINT}"
        ) from None
    return torch.device(name)


def _get_gpu_allocation() -> str | None:
    for variable, empty_values in _GPU_VARIABLES.items():
        if (value := os.environ.get(variable, "").strip()) not in empty_values:
            return f"{variable}={value}"
    return None


def _diagnose_cuda() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # AssertionError: a build without CUDA
        return summarize_error(error)
    return "no CUDA device is visible"


def log_device(device: torch.device, *dtypes: torch.dtype) -> None:
    """Log `device` and the precisions `dtypes`, on rank 0 only."""
    partition = get_rank_partition()
    if partition.index:
        return
    description = str(device)
    if device.type == "cuda":
        description += f" ({torch.cuda.get_device_name(device)})"
    if dtypes:
        description += " in " + " and ".join(sorted(set(map(get_precision_name, dtypes))))
    if partition.count > 1:
        description += f", as rank 0 of {partition.count}"
    logger.info("Running on %s.", description)


def get_precision_name(dtype: torch.dtype) -> str:
    """Return `fp32`, `fp16` or `bf16`."""
    return next(name for name, candidate in _DTYPES.items() if candidate == dtype)


def resolve_dtype(
    precision: Precision, device: torch.device, *, allow_bf16: bool = True
) -> torch.dtype:
    """Resolve `auto` to fp16 on a GPU; on a CPU, to bf16 if native and `allow_bf16`, else fp32."""
    if precision == "auto":
        if device.type == "cuda":
            return torch.float16
        return torch.bfloat16 if allow_bf16 and has_bf16() else torch.float32
    return _DTYPES[precision]


def has_bf16() -> bool:
    """Whether the CPU multiplies bf16 natively. Emulation is slower than fp32."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and has_cpu_feature("avx512_bf16")


def has_cpu_feature(feature: str) -> bool:
    """Whether the CPU has `feature`, a key of `torch.cpu.get_capabilities`."""
    return bool(torch.cpu.get_capabilities().get(feature))


def autocast(device: torch.device, dtype: torch.dtype = torch.float32) -> torch.autocast:
    """Enable mixed precision in `dtype`. fp32 disables an enclosing autocast."""
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled)


@contextmanager
def enable_tf32(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """On a GPU, use TF32 for fp32 matmuls if `dtype` is a half precision, and only then."""
    if device.type != "cuda":
        yield
        return
    # Setting the newer `fp32_precision` would make this flag raise when Inductor reads it.
    matmul = torch.backends.cuda.matmul
    try:
        previous = matmul.allow_tf32
    except RuntimeError:  # the caller has set `fp32_precision`
        previous = matmul.fp32_precision == "tf32"
    matmul.allow_tf32 = dtype != torch.float32
    try:
        yield
    finally:
        matmul.allow_tf32 = previous


@contextmanager
def fork_seeded_rng(device: torch.device, *key: str | int) -> Iterator[None]:
    """Seed torch's RNGs from `key`, and restore their state on exit."""
    seed = int(generate_random_uint64(1, *key)[0])
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


def allocate_host_buffer(shape: Sequence[int], dtype: str, device: torch.device) -> Tensor:
    """Allocate uninitialised host memory from which `device` can copy without blocking."""
    return torch.empty(*shape, dtype=getattr(torch, dtype), pin_memory=device.type == "cuda")


def stack_arrays(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Stack `arrays` in host memory from which `device` can copy without blocking."""
    stacked = allocate_host_buffer((len(arrays), *arrays[0].shape), arrays[0].dtype.name, device)
    np.stack(arrays, out=stacked.numpy())
    return stacked


def upload_arrays(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Stack `arrays` on `device`."""
    return stack_arrays(arrays, device).to(device, non_blocking=True)
