"""`attncache focus predict`: write soft masks and cut-outs at the original image size."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from attncache.core import geometry
from attncache.core.config import Precision, validate_config
from attncache.core.errors import AttncacheError
from attncache.core.io.files import check_output_directory
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import exists, is_dir
from attncache.core.io.weight_files import WeightsError
from attncache.core.recipe import load_recipe, load_task_recipe
from attncache.data.image import DecodedImage, hash_file, open_image
from attncache.data.pairing import find_images_by_name
from attncache.extract.teachers.base import Canvas, Teacher
from attncache.extract.teachers.registry import load_teachers
from attncache.inference.mask_metadata import add_random_weights_flag
from attncache.inference.visualization.rendering import (
    build_source_metadata,
    encode_image,
    read_source_hash,
)
from attncache.methods.focus.config import FOCUS_TASK, STATE_PREFIX, FocusRecipe
from attncache.methods.focus.inputs import build_model_inputs
from attncache.methods.focus.masks import GreyMask, read_grey_mask
from attncache.methods.focus.model.decoder import compute_foreground_map
from attncache.methods.focus.model.network import FocusModel
from attncache.methods.focus.records import PREDICTIONS_FILE, PredictionRecord
from attncache.methods.focus.train import DEFAULT_RECIPE
from attncache.models.weights import hash_tensors
from attncache.runs.serialization import open_saved_model
from attncache.runtime.device import (
    autocast,
    log_device,
    resolve_device,
    resolve_dtype,
    upload_arrays,
)
from attncache.runtime.prefetch import SerialExecutor, prefetch_map, resolve_worker_count
from attncache.runtime.progress import Progress
from attncache.train.batch import Sample

MAX_ASPECT_RATIO = 4
"""With augmentation, the input's long side is at most this multiple of `model.size`."""


class FocusPredictor:
    """Foreground prediction with a trained FOCUS run."""

    def __init__(
        self,
        run: str | Path,
        *,
        original: str | Path | None = None,
        precision: Precision = "auto",
        device: str | None = None,
    ) -> None:
        """`original` is the path of a cached run's DINOv2 weights, if they have dino_recipe."""
        saved = open_saved_model(run, FOCUS_TASK)
        self.recipe = validate_config(FocusRecipe, saved.settings["recipe"])
        self.random_weights = self.recipe.random_weights or saved.random_weights
        self.device, self.trained_on = resolve_device(device), saved.trained_on
        overrides = {"train.precision": precision, "teachers.dino.precision": precision}
        resolve = partial(load_task_recipe, FocusRecipe, DEFAULT_RECIPE, self.recipe, overrides)
        self.dtype = resolve_dtype(resolve().train.precision, self.device)
        self.model = FocusModel(resolve(random_weights=True))  # all weights are loaded below
        self.weights_sha256 = hash_tensors(saved.load_into_model(self.model, STATE_PREFIX))
        self.model.eval().to(self.device)
        self.dino = None
        if self.recipe.model.cached:
            dino_recipe = resolve(options={"teachers.dino.weights": original})
            self.dino = _load_dino_teacher(dino_recipe, saved.settings["dino_sha256"], self.device)

    def __call__(self, image: Image.Image) -> GreyMask:
        """Predict the foreground of the upright RGB `image`: (H, W), from 0 to 255."""
        return self.predict_mask(self.prepare_sample(image), image.size)

    def prepare_sample(self, image: Image.Image) -> Sample:
        """Resize `image` to `model.size`: its short side with augmentation, else its long side."""
        size = self.recipe.model.size
        long_side = round(size * min(max(image.size) / min(image.size), MAX_ASPECT_RATIO))
        pixels = geometry.resize_longest_side(image, long_side if self.recipe.augment else size)
        height, width = (-(-length // 32) * 32 for length in pixels.shape[:2])
        shape = (height, width) if self.recipe.augment else (size, size)
        sample = build_model_inputs(pixels, shape, self.recipe.canny)
        if self.dino:
            sample["dino_canvas"] = geometry.resize_and_pad(image, self.dino.side)
        return sample

    @torch.no_grad()
    def predict_mask(self, sample: Sample, size: tuple[int, int]) -> GreyMask:
        batch = {name: upload_arrays([array], self.device) for name, array in sample.items()}
        if self.dino and "dino" not in batch:  # rounded as the cache rounds them
            dino_input = Canvas(sample["dino_canvas"], self.recipe.view.get_grid(size), "")
            batch["dino"] = self.dino([dino_input])[0][None].half()
        with autocast(self.device, self.dtype):
            output = self.model(batch)[-1]
        input_shape = sample["image"].shape[:2]
        logits = resize_to_image(output.masks, input_shape, sample["extent"], size)[0]
        if not logits.isfinite().all():
            raise AttncacheError("The model's output is not finite. Try --precision fp32.")
        foreground = compute_foreground_map(logits, output.classes[0])
        return (255 * foreground).round().byte().cpu().numpy()


def resize_to_image(
    maps: Tensor, input_shape: tuple[int, ...], extent: Any, size: tuple[int, int]
) -> Tensor:
    """Crop `maps` (B, C, h, w) to `extent`, in fractions of `input_shape`; resize to `size`."""
    height, width = np.rint(extent * input_shape).astype(int)
    unpadded = interpolate(maps, input_shape, mode="bilinear")[..., :height, :width]
    return interpolate(unpadded, size[::-1], mode="bilinear", antialias=size[0] < width)


class _Job(NamedTuple):
    """An image path and the names of its outputs."""

    image: Path
    mask: str
    cutout: str


@dataclass(frozen=True)
class ForegroundOutputs:
    """The output files of `predict_focus`, including those that already existed."""

    masks: list[str]
    cutouts: list[str]
    random_weights: bool


def predict_focus(
    run: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    binary: bool = False,
    original: str | Path | None = None,
    precision: Precision = "auto",
    device: str | None = None,
) -> ForegroundOutputs:
    """Write `masks/NAME.png` (grey) and `cutouts/NAME.png` (RGBA) for each image.

    An existing mask is not replaced, even if edited, and is used to render a missing cut-out.

    Args:
        run: A finished run, or one of its checkpoints.
        images: A directory, or one image.
        binary: Threshold the masks at 0.5, as the paper does.
        original: The path of a cached run's DINOv2 weights, if they have dino_recipe.
    """
    images, out = Path(images).expanduser(), Path(out).expanduser()
    if is_dir(images) and out.resolve().is_relative_to(images.resolve()):
        raise AttncacheError(f"--out {out} is inside --images. Choose a directory outside it.")
    check_output_directory(out, PREDICTIONS_FILE, "prediction directory")
    jobs = [
        _Job(file, f"masks/{name}.png", f"cutouts/{name}.png")
        for name, file in find_images_by_name(images).items()
    ]
    existing = {job for job in jobs if exists(out / job.mask)}
    for job in sorted(existing):
        if read_source_hash(out / job.mask) != hash_file(job.image):
            raise AttncacheError(
                f"{out / job.mask} was edited, or is another image's mask. Rename {job.image}, "
                "or use a new --out."
            )
    predictor = FocusPredictor(run, original=original, precision=precision, device=device)
    outputs = _claim_directory(out, predictor, binary)
    log_device(predictor.device, predictor.dtype)

    def load_job(job: _Job) -> tuple[DecodedImage, Sample | None]:
        decoded = open_image(job.image, predictor.recipe.view.orientation)
        return decoded, None if job in existing else predictor.prepare_sample(decoded.image)

    def write_outputs(job: _Job, decoded: DecodedImage, grey: GreyMask | None) -> None:
        if grey is None:
            mask = Image.fromarray(read_grey_mask(out / job.mask)).resize(decoded.image.size)
        else:
            levels = np.where(grey > 127, 255, 0).astype(np.uint8) if binary else grey
            mask = Image.fromarray(levels)
        if outputs.can_overwrite_file(job.cutout):  # first, so that no mask has a stale cut-out
            cutout = render_cutout(decoded.image, mask)
            outputs.write_file(job.cutout, encode_image(cutout, compress_level=1))
        if grey is not None:
            metadata = build_source_metadata(decoded)
            metadata = add_random_weights_flag(metadata, predictor.random_weights)
            outputs.write_file(job.mask, encode_image(mask, pnginfo=metadata))

    pending = [job for job in jobs if job not in existing or not exists(out / job.cutout)]
    loaded = prefetch_map(load_job, pending, workers=resolve_worker_count(None), prefetch_count=2)
    with (
        Progress("Predicting", len(pending), "images") as progress,
        SerialExecutor(max_pending=2) as writer,
    ):
        for job, (decoded, sample) in zip(pending, loaded, strict=True):
            grey = None if sample is None else predictor.predict_mask(sample, decoded.image.size)
            writer.submit(partial(write_outputs, job, decoded, grey))
            progress.advance()
    masks, cutouts = [str(out / job.mask) for job in jobs], [str(out / job.cutout) for job in jobs]
    return ForegroundOutputs(masks, cutouts, predictor.random_weights)


def _claim_directory(out: Path, predictor: FocusPredictor, binary: bool) -> OutputDirectory:
    """Record the run and settings in `out`. Raise if it contains masks of different ones."""
    outputs = OutputDirectory(out)
    record = PredictionRecord(
        weights_sha256=predictor.weights_sha256,
        binary=binary,
        random_weights=predictor.random_weights,
        trained_on=predictor.trained_on.to_base64(),
    )
    has_masks = exists(out / "masks")
    is_same = has_masks and record.is_same_run(PredictionRecord.read(out / PREDICTIONS_FILE))
    outputs.write_marker(PREDICTIONS_FILE, record.encode(), is_same=is_same, has_outputs=has_masks)
    return outputs


def render_cutout(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Return `image` with alpha `mask`. Transparent pixels are zeroed, to remove their content."""
    cutout = Image.new("RGBA", image.size)
    cutout.paste(image, mask=mask.point(lambda level: 255 * bool(level)))
    cutout.putalpha(mask)
    return cutout


def _load_dino_teacher(recipe: FocusRecipe, sha256: str, device: torch.device) -> Teacher:
    hint = "Pass the DINOv2 weights that the run was trained on as --original."
    try:
        dino = load_teachers(load_recipe(None, recipe.extraction), ["dino"], device)["dino"]
    except WeightsError as error:
        raise AttncacheError(f"{error.reason} {hint}") from None
    if dino.field.weights_sha256 != sha256:
        raise AttncacheError(f"{recipe.teachers.dino.weights} has another sha256. {hint}")
    return dino
