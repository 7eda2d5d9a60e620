"""Collectives over the processes that torchrun started. A single process has world size 1."""

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from attncache.core.errors import AttncacheError, summarize_error
from attncache.runtime.ranks import get_rank_partition

TIMEOUT = timedelta(hours=1)
"""The timeout of collectives. One cache read may take 15 minutes, and NCCL's default is 10."""


class DistributedContext:
    """Collective operations. All ranks must make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        partition = get_rank_partition()
        self.rank, self.world_size, self.device = partition.index, partition.count, device
        self._host_group: Any = None
        if self.world_size == 1:
            return
        if not dist.is_initialized():
            _init_process_group(device)
        self._host_group = _get_host_group(dist.group.WORLD)
        if device.type == "cuda":
            gpu_ids = self.all_gather_object(str(torch.cuda.get_device_properties(device).uuid))
            if len(set(gpu_ids)) < self.world_size:
                raise AttncacheError(
                    f"WORLD_SIZE={self.world_size} exceeds the {len(set(gpu_ids))} GPU(s) in use. "
                    "Start one rank per GPU, and omit --device."
                )

    def select_local_items[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's slice of `items`. Striding keeps each sampler lane on one rank."""
        return items[self.rank :: self.world_size]

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum the device tensor `tensor` over all ranks, in place, without host synchronisation."""
        if self.world_size > 1:
            with _wrap_collective_errors():
                dist.all_reduce(tensor)
        return tensor

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the maximum of each of `values` over all ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        with _wrap_collective_errors():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._host_group)
        return tensor.tolist()

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with _wrap_collective_errors():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def run_on_rank_zero[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 only, and broadcast its result or error to all ranks."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (AttncacheError, OSError) as error:
                outcome[1] = error
        with _wrap_collective_errors():
            dist.broadcast_object_list(outcome, 0, self._host_group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


def _init_process_group(device: torch.device) -> None:
    if "MASTER_ADDR" not in os.environ:
        raise AttncacheError("WORLD_SIZE is set but MASTER_ADDR is not. Launch with torchrun.")
    with _wrap_connection_errors():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    atexit.register(_destroy_process_group)


@cache
def _get_host_group(world: Any) -> Any:
    """Return a Gloo group for host values, which must not wait for a CUDA stream."""
    if dist.get_backend(world) == "gloo":
        return None
    # Gloo selects its interface by hostname, which on many clusters resolves to loopback.
    interface = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")
    if interface in (name for _, name in socket.if_nameindex()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    with _wrap_connection_errors():
        return dist.new_group(backend="gloo", timeout=TIMEOUT)


@contextmanager
def _wrap_connection_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise AttncacheError(
            f"The ranks cannot connect ({summarize_error(error)}). Check MASTER_ADDR and "
            "MASTER_PORT. On multiple nodes, set GLOO_SOCKET_IFNAME to an interface in `ip addr`."
        ) from None


def _destroy_process_group() -> None:
    # After a failure, NCCL would block here on the pending collectives of other ranks.
    if dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()


@contextmanager
def _wrap_collective_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise AttncacheError(
            "Another rank has failed or is unreachable; see its log. "
            f"Repeat the command to resume. ({summarize_error(error)})"
        ) from error
