"""The teacher interface: a model that maps images to one cached field."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from attncache.cache.manifest import CacheField, FieldKind
from attncache.core.config import Config, Precision
from attncache.core.errors import AttncacheError
from attncache.core.geometry import Grid, Pixels, Size, get_resized_size
from attncache.core.grouping import group_indices
from attncache.core.settings import Recipe, make_optional_field
from attncache.data.image import DecodedImage
from attncache.extract.teachers.resizing import resize_decoded_image
from attncache.runtime.device import autocast, enable_tf32, resolve_dtype, upload_arrays
from attncache.runtime.kernels import freeze_for_inference

FULL_BATCH_MEMORY = 32 * 2**30
"""A GPU with fewer bytes than this gets a proportionally smaller default batch size."""

TeacherOutputs = Tensor | Sequence[Tensor]


class TeacherConfig(Config):
    precision: Precision = "auto"
    allow_bf16: bool = make_optional_field(False)
    """Resolve `auto` to bf16 on a CPU that supports it, even without `bf16_by_default`."""


class Teacher(ABC):
    """A frozen model. `prepare` runs in worker threads, and `compute` on the device."""

    settings: type[TeacherConfig]
    """The config class of the teacher's recipe section."""
    bf16_by_default = False
    """Whether `auto` is bf16 on a CPU that supports it. Measure real weights before enabling."""
    field: CacheField
    side: int
    """The side of the model's input, in pixels."""
    flops_per_image: float = 0
    """The approximate cost of the code that `compile_model` compiles."""
    gpu_batch_size = 8
    """The default number of images in a forward pass, on a GPU with `FULL_BATCH_MEMORY`."""

    def __init__(self, name: str, config: Any, recipe: Recipe, device: torch.device) -> None:
        self.name = name
        self.section = f"teachers.{name}"
        self.device = device
        bf16 = self.bf16_by_default or config.allow_bf16
        self.dtype = resolve_dtype(config.precision, device, allow_bf16=bf16)
        self.view = recipe.view
        self._recipe = {"view": recipe.view.to_dict(), "teachers": {name: config.to_dict()}}

    @classmethod
    def estimate_field_sizes(
        cls, name: str, config: Any, recipe: Recipe, ids: Sequence[str], samples: Sequence[range]
    ) -> dict[str, tuple[FieldKind, float]]:
        """Return each field's kind and mean value count over `ids`, without loading weights."""
        return {name: ("attention", recipe.view.grid**4)}

    @abstractmethod
    def prepare(self, decoded: DecodedImage) -> Any:
        """Convert `decoded` to the model's input for one image."""

    @abstractmethod
    def compute(self, inputs: Sequence[Any]) -> TeacherOutputs:
        """Compute one output for each of the prepared `inputs`."""

    def __call__(self, inputs: Sequence[Any]) -> TeacherOutputs:
        """Run `compute` in the teacher's precision. Each output has the field's shape."""
        device, dtype = self.device, self.dtype
        with torch.no_grad(), autocast(device, dtype), enable_tf32(device, dtype):
            return self.compute(inputs)

    def compute_stored_outputs(self, inputs: Sequence[Any]) -> TeacherOutputs:
        """Compute outputs in the field's dtype, on the device, for `inputs` of one batch key."""
        return _cast_to_stored(self(inputs))

    def get_batch_key(self, prepared: Any) -> Hashable:
        """Return a key that is equal for all `prepared` inputs that can be batched together."""
        return None

    def get_default_batch_size(self) -> int:
        if self.device.type == "cpu":
            return 1
        _, total_bytes = torch.cuda.mem_get_info(self.device)
        return max(1, round(self.gpu_batch_size * min(1, total_bytes / FULL_BATCH_MEMORY)))

    def compile_model(self, batch_size: int) -> None:
        """Compile the model for `batch_size` images, if the teacher supports it."""
        return

    def setup_model(self, model: nn.Module) -> None:
        """Move the frozen `model` to the teacher's device and precision."""
        freeze_for_inference(model, self.device, self.dtype)

    @property
    def computed_with(self) -> str:
        return f"{self.device.type} {str(self.dtype).removeprefix('torch.')}"

    def upload_images(self, images: Sequence[NDArray[np.uint8]]) -> Tensor:
        return upload_arrays(images, self.device)

    def describe_field(
        self,
        kind: FieldKind,
        shape: tuple[int | None, ...],
        weights_sha256: str,
        name: str | None = None,
        **details: Any,
    ) -> CacheField:
        """Build the teacher's field. `details` are JSON values that its recipe resolved to."""
        return CacheField(
            name=name or self.name,
            kind=kind,
            dtype="float16",
            shape=shape,
            recipe=self._recipe,
            weights_sha256=weights_sha256,
            details={"input_side": self.side, **details},
        )


class Canvas(NamedTuple):
    """The prepared input of a `DenseTeacher` for one image."""

    pixels: Pixels
    grid: Grid
    """The output grid, which may differ from the model's native grid."""
    image_id: str


class DenseTeacher(Teacher):
    """A teacher with an output for each token. `compute` gets images of one grid at a time."""

    patch: int
    """The side of the model's patches, in pixels. `side` is a multiple of it."""

    def prepare(self, decoded: DecodedImage) -> Canvas:
        grid = self.view.get_grid(decoded.image.size)
        if self.view.padding:
            resized = self.resize_input(decoded, get_resized_size(decoded.image.size, self.side))
            return Canvas(self.view.pad_image(resized), grid, decoded.id)
        tokens = self.side // self.patch
        native_grid = Grid(*(max(1, round(length * tokens / max(grid))) for length in grid))
        size = native_grid.get_pixel_size(self.patch)
        return Canvas(self.resize_input(decoded, size), grid, decoded.id)

    def resize_input(self, decoded: DecodedImage, size: Size) -> Pixels:
        return resize_decoded_image(decoded, size)

    def get_batch_key(self, prepared: Canvas) -> Grid:
        return prepared.grid

    def compute_stored_outputs(self, inputs: Sequence[Canvas]) -> Tensor:
        outputs = _cast_to_stored(super().__call__(inputs))
        batch = outputs if isinstance(outputs, Tensor) else torch.stack(list(outputs))
        return pad_tokens(batch, self.field.kind, inputs[0].grid, self.view.grid)

    def __call__(self, inputs: Sequence[Canvas]) -> list[Tensor]:
        outputs = zip(self.compute_on_native_grids(inputs), inputs, strict=True)
        kind, side = self.field.kind, self.view.grid
        return [pad_tokens(output[None], kind, each.grid, side)[0] for output, each in outputs]

    def compute_on_native_grids(self, inputs: Sequence[Canvas]) -> list[Tensor]:
        """Compute the outputs of `inputs` of any grids, without padding to the square grid."""
        outputs: dict[int, Tensor] = {}
        for indices in group_indices(each.grid for each in inputs).values():
            batch = super().__call__([inputs[index] for index in indices])
            outputs.update(zip(indices, batch, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def upload_canvases(self, inputs: Sequence[Canvas]) -> Tensor:
        return self.upload_images([each.pixels for each in inputs])

    def describe_attention(self, weights_sha256: str, layers: Sequence[str]) -> CacheField:
        shape = (self.view.grid**2,) * 2
        return self.describe_field("attention", shape, weights_sha256, layers=list(layers))

    def resolve_layers(self, layers: Sequence[int], count: int) -> list[int]:
        """Convert `layers`, Python-style indices into `count` layers, to non-negative ones."""
        resolved = [layer % count for layer in layers if -count <= layer < count]
        if not layers or len(set(resolved)) != len(layers):
            raise AttncacheError(
                f"{self.section}.layers = {list(layers)} must be one or more distinct indices "
                f"from {-count} to {count - 1}."
            )
        return resolved


def pad_tokens(batch: Tensor, kind: FieldKind, grid: Grid, side: int) -> Tensor:
    """Zero-pad the tokens of `batch` from `grid` to `side` × `side`, aligned top left."""
    h, w = grid
    if grid.tokens == side**2:
        return batch
    if kind == "attention":
        square = batch.new_zeros(len(batch), side, side, side, side)
        square[:, :h, :w, :h, :w] = batch.reshape(-1, h, w, h, w)
        return square.view(-1, side**2, side**2)
    prefix = batch.shape[1] - grid.tokens
    square = batch.new_zeros(len(batch), prefix + side**2, batch.shape[2])
    square[:, :prefix] = batch[:, :prefix]
    patches = square[:, prefix:].unflatten(1, (side, side))
    patches[:, :h, :w] = batch[:, prefix:].unflatten(1, grid)
    return square


def _cast_to_stored(outputs: TeacherOutputs) -> Any:
    if not isinstance(outputs, Tensor):
        return [_cast_to_stored(output) for output in outputs]
    return outputs.half() if outputs.is_floating_point() else outputs
