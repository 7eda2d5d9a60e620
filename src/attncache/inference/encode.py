"""A student's dense features of images, by sliding windows or in one pass."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched, islice, product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, pad

from attncache.core.geometry import Size
from attncache.core.grouping import group_indices
from attncache.inference.protocols import EvalProtocol
from attncache.runs.load import TrainedStudent
from attncache.runtime.device import stack_arrays

MAX_BATCH_TOKENS = {"cpu": 2**11, "cuda": 2**15}
"""Per forward pass: 4 and 74 windows of 336 pixels, with patches of 16."""


class WindowAxis(NamedTuple):
    """The positions of the windows along one axis of an image."""

    length: int
    """After resizing."""
    starts: tuple[int, ...]
    window: int
    pad_before: int
    pad_after: int
    """The padding around each window."""
    patch: int

    @classmethod
    def from_single_window(cls, length: int, tokens: int, patch: int) -> "WindowAxis":
        """Build one window of `tokens`, whose first `length` pixels are the image."""
        return cls(length, (0,), length, 0, tokens * patch - length, patch)

    @property
    def window_tokens(self) -> int:
        """The token count along one padded window."""
        return (self.pad_before + self.window + self.pad_after) // self.patch


@lru_cache(maxsize=64)
def compute_axis_weights(axis: WindowAxis, original_length: int) -> Tensor:
    """Return each token's weight per pixel, as (original_length, windows × tokens). Read-only."""
    tokens = axis.window_tokens
    padded_weights = interpolate_rows(torch.eye(tokens), tokens * axis.patch)
    window_weights = padded_weights[axis.pad_before : axis.pad_before + axis.window]
    weights = torch.zeros(axis.length, len(axis.starts), tokens)
    for index, start in enumerate(axis.starts):
        weights[start : start + axis.window, index] = window_weights
    mean = weights.flatten(1) / weights.any(-1).sum(1, keepdim=True)
    return interpolate_rows(mean, original_length)


class WindowLayout(NamedTuple):
    """How an image is resized and split. Protocols with equal layouts give equal features."""

    rows: WindowAxis
    columns: WindowAxis
    sliding: bool
    """If false, the one window is the student's training view of the image."""

    @property
    def window_count(self) -> int:
        return len(self.rows.starts) * len(self.columns.starts)

    @property
    def token_count(self) -> int:
        return self.window_count * self.rows.window_tokens * self.columns.window_tokens


class EncoderInput(NamedTuple):
    """An image after the host's preprocessing."""

    image: Image.Image
    layout: WindowLayout
    pixels: Tensor
    """uint8 (1, H, W, 3), in pinned memory if the student is on a GPU."""


class EncodedImage(NamedTuple):
    """An image, its features, and where each token lies in it."""

    image: Image.Image
    features: Tensor
    """(rows × h, columns × w, C): the windows' features, tiled."""
    row_axis: WindowAxis
    column_axis: WindowAxis


def plan_layout(
    student: TrainedStudent, size: Size, protocol: EvalProtocol, *, single: bool = False
) -> WindowLayout:
    """Lay out an image of `size` under `protocol`, or for a single forward pass if `single`."""
    view, patch = student.view, student.patch
    if single or not protocol.sliding:
        (width, height), grid = view.get_resized_size(size, patch), view.get_grid(size)
        rows = WindowAxis.from_single_window(height, grid.h, patch)
        columns = WindowAxis.from_single_window(width, grid.w, patch)
        return WindowLayout(rows, columns, sliding=False)
    factor = min(protocol.long_side / max(size), protocol.short_side / min(size))
    columns, rows = (_plan_axis(max(1, int(side * factor + 0.5)), protocol, patch) for side in size)
    return WindowLayout(rows, columns, sliding=True)


def prepare_input(
    student: TrainedStudent, image: Image.Image, layout: WindowLayout
) -> EncoderInput:
    """Preprocess `image` on the host. This is thread-safe."""
    view, patch = student.view, student.patch
    array = np.asarray(image) if layout.sliding else view.pad_image(view.resize_image(image, patch))
    return EncoderInput(image, layout, stack_arrays([array], student.device))


@torch.no_grad()
def encode_inputs(student: TrainedStudent, inputs: Sequence[EncoderInput]) -> list[EncodedImage]:
    """Encode `inputs` to fp32 features without blocking on the device.

    Windows of equal shape share forward passes, whichever image they come from.
    """
    windows = [window for item in inputs for window in _extract_windows(student, item)]
    features: dict[int, Tensor] = {}
    for (_, height, width), indices in group_indices(window.shape for window in windows).items():
        window_tokens = height * width // student.patch**2
        max_batch_size = max(1, MAX_BATCH_TOKENS[student.device.type] // window_tokens)
        batch_count = math.ceil(len(indices) / max_batch_size)
        for batch in batched(indices, math.ceil(len(indices) / batch_count)):
            dense = student(torch.stack([windows[index] for index in batch])).dense
            features.update(zip(batch, dense, strict=True))

    encoded, ordered_features = [], map(features.pop, range(len(windows)))
    for image, layout, _ in inputs:
        rows, columns = layout.rows, layout.columns
        dense = torch.stack(list(islice(ordered_features, layout.window_count)))
        shape = len(rows.starts), len(columns.starts), rows.window_tokens, columns.window_tokens
        tiled = dense.reshape(*shape, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        encoded.append(EncodedImage(image, tiled.float(), rows, columns))
    return encoded


def _extract_windows(student: TrainedStudent, encoder_input: EncoderInput) -> list[Tensor]:
    """Return the normalised and padded (3, H, W) windows on the device, in row-major order."""
    rows, columns, sliding = encoder_input.layout
    pixels = encoder_input.pixels.to(student.device, non_blocking=True)
    if not sliding:
        return [student.normalise(pixels)[0]]
    # Without antialiasing, and rounded to bytes, as OpenCV does in the published protocols.
    size = rows.length, columns.length
    resized = interpolate(pixels[0].permute(2, 0, 1)[None].float(), size, mode="bilinear").round()
    normalised = student.normalise(resized.permute(0, 2, 3, 1))[0]
    origins = product(rows.starts, columns.starts)
    windows = [normalised[:, y : y + rows.window, x : x + columns.window] for y, x in origins]
    padding = (columns.pad_before, columns.pad_after, rows.pad_before, rows.pad_after)
    return list(pad(torch.stack(windows), padding)) if any(padding) else windows


def _plan_axis(length: int, protocol: EvalProtocol, patch: int) -> WindowAxis:
    """Split `length` into windows. The last is shifted inwards; odd padding goes at the end."""
    window = min(protocol.window, length)
    count = math.ceil((length - window) / protocol.stride) + 1
    starts = tuple(min(index * protocol.stride, length - window) for index in range(count))
    padding = -window % math.lcm(protocol.pad_multiple, patch)
    return WindowAxis(length, starts, window, padding // 2, padding - padding // 2, patch)


def interpolate_rows(matrix: Tensor, length: int) -> Tensor:
    """Resize the first axis of `matrix` to `length` by linear interpolation."""
    return interpolate(matrix.T[None], length, mode="linear")[0].T.contiguous()
