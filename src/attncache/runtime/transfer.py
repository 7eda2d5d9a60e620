"""Copies between host and device that do not block the calling thread."""

from collections.abc import Callable

import torch
from torch import Tensor


def upload_async(tensor: Tensor, device: torch.device) -> Tensor:
    """Enqueue a copy of `tensor` to `device`. A copy from pageable memory would synchronise."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download_async(tensor: Tensor) -> Callable[[], Tensor]:
    """Enqueue a copy of `tensor` to the host, and return a getter that any thread may call.

    The getter blocks until this copy is complete, but not for kernels enqueued after it.
    """
    if not tensor.is_cuda:
        return lambda: tensor
    host_tensor = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.Event(blocking=True)
    copied.record()

    def get_tensor() -> Tensor:
        copied.synchronize()
        return host_tensor

    return get_tensor
