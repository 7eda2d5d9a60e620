"""Load a trained student for inference, blended with its original weights."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

import attncache.models.load  # noqa: F401 (registers `Features` with torch.export)
from attncache.core.activation import resolve_activation
from attncache.core.config import validate_config
from attncache.core.errors import AttncacheError
from attncache.core.geometry import Size
from attncache.core.io.user_cache import get_cached_hash
from attncache.core.io.weight_files import (
    WeightsError,
    get_file_signature,
    resolve_weight_files,
    wrap_weight_errors,
)
from attncache.core.recipe import RecipeLike, load_recipe
from attncache.core.settings import RANDOM_WEIGHTS, Recipe, StudentConfig, ViewConfig
from attncache.data.image import open_image, to_upright_rgb
from attncache.models.mpvit.backbone import Mpvit, fold
from attncache.models.mpvit.student import MpvitArchitecture, MpvitStudent
from attncache.models.student import Features, Student, VitStudent
from attncache.models.vit import Normalise
from attncache.models.weights import StateDict, hash_tensors
from attncache.runs.image_set import ImageHashSet
from attncache.runs.records import StudentRecord, read_export
from attncache.runs.run_directory import STUDENT_TASK
from attncache.runs.serialization import (
    SavedModel,
    check_architecture,
    find_saved_model,
    open_saved_model,
)
from attncache.runtime.device import resolve_device

DEFAULT_BLEND = 0.7
"""The fraction of the trained weights, as in DeCLIP, unless the recipe sets `student.blend`."""
_ORIGINAL_HINT = "Pass the run's initial weights as --original (`original` in Python)."


class MpvitStudentConfig(StudentConfig):
    """The settings of an MPViT's CLIP teacher, with the MPViT's architecture."""

    mpvit: MpvitArchitecture


class TrainedStudent(nn.Module):
    """A frozen student and its record. It maps normalised (B, 3, H, W) pixels to `Features`."""

    def __init__(
        self, model: VitStudent | MpvitStudent, info: StudentRecord, weights_sha256: str
    ) -> None:
        super().__init__()
        self.model, self.info, self.weights_sha256 = model, info, weights_sha256
        self.patch, self.view = model.patch, info.view
        self.blend, self.random_weights = info.blend, info.random_weights
        self.config: StudentConfig
        if isinstance(model, MpvitStudent):
            self.config = MpvitStudentConfig(**dict(info.student), mpvit=model.architecture)
            fold(model)
        else:
            self.config = model.config
        if info.mean and info.std:
            model.normalise = Normalise(info.mean, info.std)
        self.eval()

    def forward(self, pixels: Tensor) -> Features:
        return self.model(pixels)

    def get_hook_points(self) -> dict[str, tuple[nn.Module, int, int]]:
        return self.model.get_hook_points()

    @property
    def normalise(self) -> Normalise:
        return self.model.normalise

    @property
    def trunk(self) -> Any:
        """A ViT's timm model. `load_initial_student` always returns a ViT."""
        return self.model.trunk

    @property
    def backbone(self) -> Mpvit:
        """An MPViT's network, without its projections."""
        assert isinstance(self.model, MpvitStudent)
        return self.model.backbone

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device

    @property
    def record(self) -> dict[str, Any]:
        """`info` as JSON values: the settings, the blend and any overrides."""
        excluded = {"trained_on"} if self.info.mpvit else {"trained_on", "mpvit"}
        return self.info.model_dump(mode="json", exclude=excluded)

    @cached_property
    def trained_on(self) -> ImageHashSet:
        """The training images, if they were recorded."""
        return ImageHashSet.from_base64(self.info.trained_on)

    @property
    def initial_weights_sha256(self) -> str:
        if self.info.kind == "export":
            return self.weights_sha256
        return self.info.initial_weights_sha256 or self.weights_sha256

    def load_initial_student(self) -> "TrainedStudent":
        """Load the run's initial model, whose embeddings the dense features were trained to match.

        An export or a third-party file returns itself. An MPViT returns its CLIP teacher.
        """
        if self.initial_weights_sha256 == self.weights_sha256:
            return self
        model = _load_initial(self.info)
        info = self.info.model_copy(update={"mpvit": None, "mean": None, "std": None})
        return TrainedStudent(model, info, model.weights_sha256).to(self.device)

    def get_text_config(self) -> StudentConfig:
        """Return the CLIP whose text tower matches the dense features, after checking its hash."""
        config, initial = self.info.student, self.initial_weights_sha256
        if initial == self.weights_sha256 and self.info.kind != "run":
            return self.config
        if config.weights != RANDOM_WEIGHTS:
            try:
                with wrap_weight_errors(config.weights, "student"):
                    signature = get_file_signature(resolve_weight_files(config.weights))
            except WeightsError as error:
                raise WeightsError(error.reason, _ORIGINAL_HINT) from None
            get_cached_hash(lambda: _load_initial(self.info).weights_sha256, signature, initial)
        return config

    def get_provenance(self) -> dict[str, Any]:
        fields = self.info.model_dump(include={"source", "step", "overrides"})
        return fields | {"weights_sha256": self.weights_sha256}

    @torch.no_grad()
    def encode_single_pass(
        self, image: Image.Image, view: ViewConfig | None = None
    ) -> tuple[Tensor, Size]:
        """Return the (h, w, C) features of the upright `image`, and its unpadded input size."""
        view = view or self.view
        resized = view.resize_image(image, self.patch)
        pixels = torch.tensor(view.pad_image(resized), device=self.device)
        features = self(self.normalise(pixels[None])).dense[0]
        height, width, _ = resized.shape
        return features.unflatten(0, view.get_grid(image.size)), (width, height)

    def dense(self, image: str | Path | Image.Image, grid: int | None = None) -> Tensor:
        """Return the unnormalised patch features of `image`, (h, w, C), without padding.

        Args:
            grid: Patches along the longer side; by default as in training.
        """
        if isinstance(image, Image.Image):
            rgb = to_upright_rgb(image.copy(), self.view.orientation)
        else:
            rgb = open_image(Path(image).expanduser(), self.view.orientation).image
        view = self.view
        if grid is not None:
            view = validate_config(ViewConfig, view.to_dict() | {"grid": grid})
        features, size = self.encode_single_pass(rgb, view)
        width, height = (-(-length // self.patch) for length in size)
        return features[:height, :width]


def load_student(
    path: str | Path,
    *,
    blend: float | None = None,
    original: str | Path | None = None,
    attention: str | None = None,
    recipe: RecipeLike = None,
    device: str | torch.device = "cpu",
) -> TrainedStudent:
    """Load a run, one of its checkpoints, an export, or an EVA-CLIP, DeCLIP or CLIP file.

    Args:
        blend: The fraction of the trained weights; the rest is the original weights. By default
            the recipe's `student.blend`, or 0.7. 1 needs no original. Exports, third-party files
            and MPViTs are not blended.
        original: The path of the original weights, if they have moved; for an MPViT, its CLIP's.
        attention: `qq`, `csa`, `calibrated` or `plain`, to override the run's dense head.
        recipe: The architecture of a file that does not record one; by default `b16-35`'s.
    """
    path = Path(path).expanduser()
    hint = "Pass a run, an export or a weights file."
    if not path.exists():
        raise AttncacheError(f"{path} does not exist. {hint}")
    if path.suffix.lower() == ".toml" and path.is_file():
        raise AttncacheError(f"{path} is a recipe, not a trained student. {hint}")
    device = resolve_device(str(device))
    overrides = {} if attention is None else {"attention": attention}

    if find_saved_model(path):
        _check_no_recipe(path, recipe)
        saved = open_saved_model(path, STUDENT_TASK)
        return _load_run(saved, blend, original, overrides).to(device)
    if blend not in (None, 1) or original is not None:
        raise AttncacheError(f"--blend and --original need a run or a checkpoint, got {path}.")
    return _load_weights_file(path, recipe, overrides).to(device)


def untrained_student(recipe: RecipeLike, blend: float | None = None) -> TrainedStudent:
    """Build the student of `recipe` before training. `blend` is recorded, but has no effect."""
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    return _build_student(recipe, blend, None)


def snapshot_student(model: Student, recipe: Recipe) -> TrainedStudent:
    """Copy `model` during training, as `load_student` would return it if the run ended now."""
    state = {name: value.to("cpu", copy=True) for name, value in model.get_weights().items()}
    return _build_student(recipe, None, state).to(model.normalise.mean.device)


def _build_student(
    recipe: Recipe, blend: float | None, trained: StateDict | None
) -> TrainedStudent:
    clip = VitStudent(recipe.student)
    is_random = recipe.student.weights == RANDOM_WEIGHTS
    fields = {"kind": "untrained", "step": 0, "random_weights": is_random}
    if recipe.mpvit:
        mpvit = MpvitStudent.from_recipe(recipe)
        if trained:
            mpvit.load_state_dict(trained)
        settings = mpvit.get_settings(recipe, clip.weights_sha256) | fields | {"blend": 1}
        info = StudentRecord.model_validate(settings)
        return TrainedStudent(mpvit, info, hash_tensors(mpvit.get_weights()))

    blend = _resolve_blend(blend, recipe.student)
    info = StudentRecord.model_validate(clip.get_settings(recipe.view) | fields | {"blend": blend})
    if not trained:
        return TrainedStudent(clip, info, clip.weights_sha256)
    _blend_weights(clip, trained, blend)
    return TrainedStudent(clip, info, hash_tensors(clip.get_weights()))


def _load_run(
    saved: SavedModel, blend: float | None, original: str | Path | None, overrides: dict[str, str]
) -> TrainedStudent:
    section = saved.settings["student"] | overrides
    if original is not None:
        section["weights"] = os.path.expanduser(original)  # noqa: PTH111 (it may be a hub name)
    record = saved.record.model_dump(include={"source", "step", "trained_on"})
    record |= {"kind": "run", "overrides": overrides, "random_weights": saved.random_weights}
    info = validate_config(StudentRecord, saved.settings | record | {"student": section})

    model: VitStudent | MpvitStudent
    signature = get_file_signature([saved.file])
    if info.mpvit:  # its CLIP is loaded lazily, for text or examples
        if blend not in (None, 1) or overrides:
            raise AttncacheError(
                f"{saved.file} is an MPViT, which supports neither --blend nor student.attention."
            )
        model, blend = MpvitStudent(info.mpvit), 1
        saved.load_into_model(model, "model.student.")
    else:
        blend = _resolve_blend(blend, info.student)
        skip_original = blend == 1 and original is None
        model = VitStudent(info.student, pretrained=False) if skip_original else _load_initial(info)
        trained = saved.read_tensors("model.student.trunk.")
        check_architecture(saved.file, trained, model.get_weights())
        _blend_weights(model, trained, blend)
    sha256 = get_cached_hash(
        lambda: hash_tensors(model.get_weights()), signature, saved.checksum, blend
    )
    return TrainedStudent(model, info.model_copy(update={"blend": blend}), sha256)


def _load_weights_file(path: Path, recipe: RecipeLike, overrides: dict[str, str]) -> TrainedStudent:
    """Load an export with its recorded settings, or a third-party file with those of `recipe`."""
    directory = path if path.is_dir() else path.parent
    export = read_export(directory)
    info: StudentRecord
    if export and path in (directory, directory / export.file):
        _check_no_recipe(path, recipe)
        if export.to == "onnx":
            raise AttncacheError(f"{path} is an ONNX export. Pass the run that it came from.")
        info, path = export, directory / export.file
    else:
        resolved = load_recipe(recipe)
        section = resolve_activation(resolved.student.to_dict() | {"weights": str(path)}, "student")
        fields = {"kind": "file", "student": section, "view": resolved.view}
        info = validate_config(StudentRecord, fields)
    section = info.student.to_dict() | overrides | {"weights": str(path)}
    model = VitStudent(validate_config(StudentConfig, section, "student"))
    info = info.model_copy(update={"overrides": overrides})
    return TrainedStudent(model, info, model.weights_sha256)


def _load_initial(info: StudentRecord) -> VitStudent:
    """Load the student before training, and check it against `info.initial_weights_sha256`."""
    try:
        model = VitStudent(info.student)
    except WeightsError as error:
        raise WeightsError(error.reason, _ORIGINAL_HINT) from None
    if (actual := model.weights_sha256) != (expected := info.initial_weights_sha256):
        reason = f"{info.student.weights} has other weights: sha256 {actual}, not {expected}."
        raise WeightsError(reason, _ORIGINAL_HINT)
    return model


def _resolve_blend(blend: float | None, config: StudentConfig) -> float:
    if blend is None:
        return DEFAULT_BLEND if config.blend is None else config.blend
    if not 0 <= blend <= 1:
        raise AttncacheError(f"blend must be from 0 to 1, got {blend}.")
    return blend


def _blend_weights(model: VitStudent, trained: StateDict, blend: float) -> None:
    """Interpolate `model` toward `trained` by `blend`. At 1 it assigns them without a copy."""
    if blend == 1:
        model.trunk.load_state_dict(trained, assign=True)
        return
    for name, tensor in model.get_weights().items():
        tensor.lerp_(trained[name], blend)


def _check_no_recipe(path: Path, recipe: RecipeLike) -> None:
    if recipe is not None:
        raise AttncacheError(f"{path} records its architecture. Omit --recipe.")
