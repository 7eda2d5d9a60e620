"""Run one forward pass and copy its outputs to the host, without waiting for the device."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from attncache.data.image import DecodedImage
from attncache.extract.teachers.base import Teacher


class Timestamp:
    """The time at which a device finishes the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event: Any = None
        if device.type == "cuda":
            # A blocking event sleeps in `synchronize`; the default one spins on a core.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record()
        else:
            self._host_seconds = _read_clock()

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def get_seconds_since(self, start: "Timestamp") -> float:
        if self._event is None:
            return self._host_seconds - start._host_seconds
        self.synchronize()
        return start._event.elapsed_time(self._event) / 1000


class ForwardPass:
    """A teacher's outputs for one batch. On a GPU the constructor only queues the work."""

    def __init__(self, teacher: Teacher, inputs: Sequence[Any]) -> None:
        self.start = Timestamp(teacher.device)
        outputs = teacher.compute_stored_outputs(inputs)
        if isinstance(outputs, Tensor):
            self._outputs = list(_copy_to_host(outputs, teacher.device).numpy())
        else:
            self._outputs = [_copy_to_host(each, teacher.device).numpy() for each in outputs]
        if len(self._outputs) != len(inputs):
            raise ValueError(
                f"{teacher.name} returned {len(self._outputs)} outputs for {len(inputs)} inputs."
            )
        self.end = Timestamp(teacher.device)

    def get_output(self, index: int) -> NDArray[Any]:
        """Wait for the copy and return the output of input `index`. Thread-safe."""
        self.end.synchronize()
        return self._outputs[index]


def compute_stored_array(teacher: Teacher, decoded: DecodedImage) -> NDArray[Any]:
    """Compute the array that extraction would encode for one image."""
    return ForwardPass(teacher, [teacher.prepare(decoded)]).get_output(0)


def _copy_to_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to the CPU. From a GPU it is valid only once a later `Timestamp` completes."""
    return tensor.contiguous().to("cpu", non_blocking=device.type == "cuda")


def _read_clock() -> float:
    return time.perf_counter()
