"""The sections of a recipe that several stages use. Values live in `recipes/*.toml`."""

from typing import Any, Literal

from PIL import Image
from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from attncache.core import geometry
from attncache.core.config import Compile, Config, Precision
from attncache.core.geometry import Grid, Pixels, Size

RANDOM_WEIGHTS = "random"
"""The `weights` value that selects seeded random weights instead of a checkpoint."""

NO_SOURCE = "none"
BLUR_SOURCE = "blur"
"""The two attention sources that need no teacher."""

TEACHER_KINDS = ("dino", "crops", "clip", "activations", "sd", "sam", "ijepa", "dinoattn", "segfix")
MAX_REGION_SAMPLES = 1000
DEFAULT_SHARD_SIZE = 128
DEFAULT_WINDOW = 16

Orientation = Literal["exif", "ignore"]
AttentionMode = Literal["qq", "csa", "calibrated", "plain"]
MpvitSize = Literal["mpvit_tiny", "mpvit_xsmall", "mpvit_small", "mpvit_base"]


def make_optional_field(default: Any, **limits: Any) -> Any:
    """Declare a field that is not serialized at `default`, so that existing digests are stable."""
    return Field(default, exclude_if=lambda value: value == default, **limits)


class ViewConfig(Config):
    """The mapping of an image to a token grid, common to all models."""

    grid: int = Field(ge=2, le=128)
    """Tokens along the image's long side."""
    orientation: Orientation
    padding: bool = make_optional_field(True)

    def get_grid(self, size: Size) -> Grid:
        return Grid(self.grid, self.grid) if self.padding else Grid.from_image_size(size, self.grid)

    def get_resized_size(self, size: Size, patch: int) -> Size:
        """Return the unpadded input size of an image of `size`, for `patch`-pixel patches."""
        if self.padding:
            return geometry.get_resized_size(size, self.grid * patch)
        return self.get_grid(size).get_pixel_size(patch)

    def resize_image(self, image: Image.Image, patch: int) -> Pixels:
        """Resize `image` to `get_resized_size`, without padding."""
        return geometry.resize_image(image, self.get_resized_size(image.size, patch))

    def pad_image(self, resized: Pixels) -> Pixels:
        """Convert `resized`, the result of `resize_image`, to the model input."""
        return geometry.pad_to_square(resized) if self.padding else resized


class VitConfig(Config):
    """A timm vision transformer: its name, weights and constructor overrides."""

    model: str
    weights: str
    options: dict[str, JsonValue] = Field(default_factory=dict)


class StudentConfig(VitConfig):
    projection: NonNegativeInt
    attention: AttentionMode
    attention_scale: PositiveFloat
    blend: float | None = make_optional_field(None, ge=0, le=1)
    """The fraction of the trained weights when a run is loaded; by default DeCLIP's 0.7."""

    def get_frozen_settings(self) -> dict[str, Any]:
        """Return the settings that determine the unmodified model's image embeddings."""
        return self.model_dump(mode="json", exclude={"attention", "attention_scale", "blend"})


class MpvitConfig(Config):
    """An MPViT to train instead of `student`, which becomes a teacher."""

    model: MpvitSize
    weights: str = RANDOM_WEIGHTS
    options: dict[str, JsonValue] = Field(default_factory=dict)
    dino_weight: NonNegativeFloat = 1
    clip_weight: NonNegativeFloat = 1


class ExtractConfig(Config):
    teachers: list[str] | None = make_optional_field(None)
    """The default teachers of a new cache; all if unset."""
    draws: int | None = Field(None, ge=1, le=MAX_REGION_SAMPLES)
    batch_size: PositiveInt | None = None
    compile: Compile = "auto"
    workers: NonNegativeInt | None = None


class LossConfig(Config):
    refine_weight: float = Field(ge=0, le=1)
    unit_diagonal: bool
    blur_sigma: PositiveFloat
    context: Literal["kl", "l2"] = "kl"
    kl_first: Literal["student", "teacher"]
    context_temperature: PositiveFloat
    region_temperature: PositiveFloat
    context_weight: NonNegativeFloat
    content_weight: NonNegativeFloat
    region_weight: NonNegativeFloat
    bins: int = Field(ge=1, le=16)
    features: str = make_optional_field("dino")
    """The cached field to use as DINOv2's features."""
    dense_weight: NonNegativeFloat = make_optional_field(0)
    pooling_temperature: PositiveFloat | None = make_optional_field(None)
    """The softmax temperature with which T pools the dense CLIP features; no pooling if unset."""


class TrainConfig(Config):
    epochs: PositiveInt
    steps: NonNegativeInt | None = None
    batch_size: PositiveInt
    lr: PositiveFloat
    warmup_steps: NonNegativeInt | None = None
    """By default a tenth of the run, and at most `max_warmup_steps`."""
    max_warmup_steps: NonNegativeInt = 1000
    weight_decay: NonNegativeFloat
    optimiser: Literal["adamw", "sgd"] = "adamw"
    schedule: Literal["cosine", "poly", "flat"] = "cosine"
    clip_norm: PositiveFloat | None = None
    blocks: PositiveInt | None = None
    head_rate: NonNegativeFloat = make_optional_field(0)
    """The learning rate of a CLIP's last projection, as a multiple of `lr`. 0 freezes it."""
    precision: Precision
    seed: NonNegativeInt
    holdout: NonNegativeInt
    log_every: PositiveInt
    window: PositiveInt = DEFAULT_WINDOW
    group_by_shape: bool | None = make_optional_field(None)
    """Whether each step takes images of one grid. Unset, only an existing run can turn it off."""
    keep_in_memory: bool = make_optional_field(True)
    """Whether decoded fields stay in free memory for later epochs and experiments."""
    micro_batch: PositiveInt | None = None
    recompute_activations: bool = False
    compile: Compile = "auto"
    checkpoint_minutes: NonNegativeFloat = 10
    workers: NonNegativeInt | None = None


RUNTIME_SETTINGS = {
    "workers",
    "keep_in_memory",
    "log_every",
    "micro_batch",
    "recompute_activations",
    "compile",
    "checkpoint_minutes",
}
"""The `TrainConfig` fields that do not affect the result, and so may change on resume."""


class TaskRecipe(Config):
    """The settings of any task of the trainer."""

    train: TrainConfig


class Recipe(TaskRecipe):
    """All settings of a cache and a run. Each teacher validates its section."""

    view: ViewConfig
    student: StudentConfig
    mpvit: MpvitConfig | None = None
    teachers: dict[str, dict[str, JsonValue]]
    extract: ExtractConfig = ExtractConfig()
    loss: LossConfig

    @property
    def draws(self) -> int:
        """The number of region samples per image: one per planned epoch, unless set."""
        return self.extract.draws or min(self.train.epochs, MAX_REGION_SAMPLES)

    @property
    def family(self) -> Literal["vit", "mpvit"]:
        return "mpvit" if self.mpvit else "vit"

    def get_loss_weights(self) -> dict[str, float]:
        """Return the weight of each loss term that a run computes.

        DeCLIP+'s three terms are logged even at weight zero, except with a dense target, where
        that would require another teacher and much of the step time.
        """
        loss = self.loss
        weights = {
            "context": loss.context_weight,
            "content": loss.content_weight,
            "region": loss.region_weight,
        }
        if loss.dense_weight:
            weights = {name: weight for name, weight in weights.items() if weight}
        if self.mpvit:
            return weights | {"dino": self.mpvit.dino_weight, "clip": self.mpvit.clip_weight}
        return weights | {"clip": loss.dense_weight} if loss.dense_weight else weights

    def list_shared_teachers(self) -> list[str]:
        """List the teachers that every experiment uses."""
        names = self.list_required_fields(NO_SOURCE)
        return [*names, "activations"] if "activations" in self.teachers else names

    def list_required_fields(self, source: str) -> list[str]:
        """List the teacher fields that an experiment with attention `source` reads."""
        terms, names = self.get_loss_weights(), [self.loss.features]
        if "clip" in terms:
            names.append("clip")
        if "content" in terms or "region" in terms:
            names.append("crops")
        if source not in (NO_SOURCE, BLUR_SOURCE):
            names.append(source)
        return names


def get_teacher_kind(name: str) -> str:
    """Return the base teacher of `name`: `sd` for both `sd` and `sd-mean`."""
    return name.partition("-")[0]
