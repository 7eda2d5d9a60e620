"""The cost model that enables `torch.compile`, and helpers that apply it."""

import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from attncache.core.config import Compile
from attncache.core.errors import AttncacheError, summarize_error

BREAK_EVEN_FLOPS = {"cpu": 2e14, "cuda": 3e16}
"""FLOPs per thread or per GPU that amortise about one minute of compilation."""
FLOPS_PER_LAUNCH = {"cpu": 0.0, "cuda": 5e9}
"""The credit toward `BREAK_EVEN_FLOPS` for one saved kernel launch (10 µs)."""
_RECOMPILE_LIMIT = 2**16
"""Torch's default is 8 graphs per function, but a sweep needs one per grid and loss setting."""

logger = logging.getLogger(__name__)


def should_compile(
    setting: Compile, flops: float, device: torch.device, launch_count: float = 0
) -> bool:
    """Resolve `setting`. `auto` is true if a compiler works and the run amortises compilation.

    `flops` is the cost of the code to compile, and `launch_count` the number of kernel launches
    that compiling saves, both over the whole run.
    """
    flops += launch_count * FLOPS_PER_LAUNCH[device.type]
    thread_count = torch.get_num_threads() if device.type == "cpu" else 1
    if not setting or (setting == "auto" and flops < BREAK_EVEN_FLOPS[device.type] * thread_count):
        return False
    if (error := _probe_compiler(device)) is None:
        return True
    message = f"torch.compile failed on {device}: {error}"
    if setting != "auto":
        raise AttncacheError(f"{message}. Install a C++ compiler, or set compile=false.")
    logger.warning("%s. Falling back to eager mode, which is slower.", message)
    return False


def estimate_forward_flops(model: nn.Module, token_count: float) -> float:
    """Estimate a transformer's FLOPs as one multiply-add per parameter and token."""
    return 2 * token_count * sum(parameter.numel() for parameter in model.parameters())


def compile_graph(function: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Any]:
    """Compile `function` as one graph. A graph break is an error, not a slowdown.

    With `dynamic`, integer arguments and tensor sizes (see `mark_token_axes`) are symbolic, so one
    graph serves every grid. Otherwise each shape gets its own graph.
    """
    from torch.fx.experimental import _config as symbolic_config

    graph = torch.compile(function, fullgraph=True, dynamic=dynamic)
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), _RECOMPILE_LIMIT)
    options = torch._dynamo.config.patch({**limits, "specialize_float": True})
    # Duck sizing would equate h and w if the first grid is square, and recompile for the next.
    return symbolic_config.patch(use_duck_shape=False)(options(graph))  # type: ignore[attr-defined]


def compile_modules(modules: Iterable[nn.Module]) -> None:
    """Compile `modules` in place with dynamic shapes. Modules of equal structure share a graph."""
    graph = compile_graph(_call_class_forward, dynamic=True)
    for module in modules:
        module.forward = partial(graph, module)


def _call_class_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def mark_token_axes(tensor: Tensor, *axes: int) -> None:
    """Mark every axis of `tensor` except `axes` as static, which gives faster kernels."""
    torch._dynamo.mark_static(tensor, [axis for axis in range(tensor.ndim) if axis not in axes])


@cache
def _probe_compiler(device: torch.device) -> str | None:
    logger.info("Compiling, which delays the start by a minute or two.")
    try:
        torch.compile(lambda x: x.exp() + 1)(torch.ones(4, device=device))
    except Exception as error:  # the exception type depends on the toolchain
        return summarize_error(error)
    return None
