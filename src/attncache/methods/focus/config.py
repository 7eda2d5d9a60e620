"""FOCUS recipe sections. The values are in `recipes/focus/*.toml`."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from attncache.core.config import Config, Precision
from attncache.core.errors import AttncacheError
from attncache.core.settings import RANDOM_WEIGHTS, TaskRecipe, ViewConfig, VitConfig

FOCUS_TASK = "focus"
"""The `kind` stored in a FOCUS run and its files."""
STATE_PREFIX = "model.focus."
"""Prefix of the network's `state_dict` keys in those files."""


class TaskTarget(NamedTuple):
    noun: str
    clip_weight: float = 1


TARGETS = {
    "salient": TaskTarget("the salient objects"),
    "camouflaged": TaskTarget("the camouflaged objects"),
    "shadow": TaskTarget("the shadows"),
    "blur": TaskTarget("the out-of-focus regions"),
    "forgery": TaskTarget("the forged regions", 0.01),
}

_Lowercase = BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)
_FalseToNone = BeforeValidator(lambda section: None if section is False else section)
"""`false` disables a section, even if the recipe does not define it."""


class FocusDinoConfig(VitConfig):
    precision: Precision = "auto"
    """Precision of feature extraction."""


class FocusTeachersConfig(Config):
    """Mirrors the cache recipe's layout, so that extraction errors name the same keys."""

    dino: FocusDinoConfig


class ModelConfig(Config):
    cached: bool
    size: int = Field(ge=64, le=2048, multiple_of=32)
    dino_rate: NonNegativeFloat
    dino_width: PositiveInt | None = None
    dino_dropout: float = Field(ge=0, lt=1)
    drop_path: float = Field(ge=0, lt=1)
    width: int = Field(ge=32, multiple_of=32)
    heads: PositiveInt
    pixel_layers: PositiveInt
    query_layers: int = Field(ge=3)
    background: bool
    pca_mask: bool
    weights: str | None = None


class EdgeConfig(Config):
    model: str
    weights: str
    options: dict[Literal["layers", "channels"], list[PositiveInt]] = Field(default_factory=dict)
    rate: NonNegativeFloat
    heads: PositiveInt
    canny: bool
    inject: bool


class ClipLossConfig(VitConfig):
    """The frozen CLIP that scores masks during training (the paper's "refiner")."""

    projection: PositiveInt
    temperature: PositiveFloat
    every_layer: bool
    weight: NonNegativeFloat | None = None
    prompts: tuple[str, str] | None = None


class FocusLossConfig(Config):
    points: int = Field(ge=4)
    bce_weight: PositiveFloat
    dice_weight: NonNegativeFloat
    class_weight: NonNegativeFloat
    box_weight: NonNegativeFloat
    giou_weight: NonNegativeFloat
    no_object_weight: PositiveFloat


class AugmentConfig(Config):
    scale: float = Field(ge=1, le=8)
    colour: float = Field(ge=0, lt=1)
    flip: bool


class FocusRecipe(TaskRecipe):
    task: Annotated[Literal["salient", "camouflaged", "shadow", "blur", "forgery"], _Lowercase]
    view: ViewConfig
    teachers: FocusTeachersConfig
    model: ModelConfig
    edges: Annotated[EdgeConfig | None, _FalseToNone] = None
    refiner: Annotated[ClipLossConfig | None, _FalseToNone] = None
    augment: Annotated[AugmentConfig | None, _FalseToNone] = None
    loss: FocusLossConfig

    def model_post_init(self, context: Any) -> None:
        model = self.model
        online_only = {
            "augment=false": self.augment,
            "edges.inject=false": self.edges and self.edges.inject,
            "model.dino_rate=0": model.dino_rate,
        }
        if model.cached and (fixes := [fix for fix, enabled in online_only.items() if enabled]):
            raise AttncacheError(
                "model.cached=true requires fixed images and a fixed DINOv2. Set "
                f"{' and '.join(fixes)}, or model.cached=false."
            )
        if model.dino_width and self.edges and self.edges.inject:
            raise AttncacheError("model.dino_width requires edges.inject=false. Change one.")
        if model.width % model.heads:
            raise AttncacheError(f"model.heads={model.heads} must divide the width {model.width}.")
        if not self.view.padding:
            raise AttncacheError("FOCUS requires square inputs. Remove view.padding=false.")
        if self.train.epochs != 1:
            raise AttncacheError(f"FOCUS counts --steps, not train.epochs={self.train.epochs}.")
        if self.train.blocks:
            raise AttncacheError("FOCUS has no train.blocks. model.dino_rate=0 freezes DINOv2.")
        if self.train.head_rate:
            raise AttncacheError("FOCUS does not use train.head_rate. Remove it.")

    @property
    def pretrained(self) -> dict[str, str]:
        """The weight source of each pretrained module, by recipe section."""
        parts = {"teachers.dino": self.teachers.dino, "edges": self.edges, "refiner": self.refiner}
        return {section: part.weights for section, part in parts.items() if part}

    @property
    def random_weights(self) -> bool:
        return RANDOM_WEIGHTS in self.pretrained.values()

    @property
    def canny(self) -> bool:
        return bool(self.edges and self.edges.canny)

    @property
    def extraction(self) -> dict[str, Any]:
        """Overrides that give a cache recipe this view and exactly this DINOv2."""
        return {"teachers.dino": False} | self.model_dump(mode="json", include={"view", "teachers"})

    @property
    def prompts(self) -> tuple[str, str]:
        """Foreground and background prompts. They avoid negation, which CLIP ignores."""
        noun = TARGETS[self.task].noun
        return (self.refiner and self.refiner.prompts) or (
            f"A cut-out of {noun} on a black background.",
            f"A scene with a black silhouette in place of {noun}.",
        )

    @property
    def clip_weight(self) -> float:
        weight = self.refiner.weight if self.refiner else None
        return TARGETS[self.task].clip_weight if weight is None else weight
