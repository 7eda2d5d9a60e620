"""MPViT as a `Student`, trained to predict the features of a separate CLIP model."""

from functools import partial
from typing import Any, Self

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn.functional import interpolate

from attncache.core import settings
from attncache.core.config import Config, validate_config
from attncache.core.errors import AttncacheError
from attncache.core.settings import RANDOM_WEIGHTS, MpvitConfig, MpvitSize, Recipe, VitConfig
from attncache.models.mpvit.backbone import MODEL_CONFIGS, STAGE_COUNT, Mpvit, load_official_weights
from attncache.models.student import Features, get_dense_width
from attncache.models.vit import Normalise, build_trunk
from attncache.models.weights import StateDict, build_uninitialised_model
from attncache.runtime.device import fork_seeded_rng


class MpvitArchitecture(Config):
    """The settings that determine an MPViT student's tensor shapes and output grid."""

    model: MpvitSize
    options: dict[str, Any]
    patch: int
    clip_width: int
    dino_width: int


def build_backbone(config: MpvitArchitecture | MpvitConfig) -> Mpvit:
    """Build the uninitialised backbone of `config`."""
    options = MODEL_CONFIGS[config.model] | config.options
    return build_uninitialised_model(lambda: Mpvit(**options, num_classes=0), "mpvit")


class MpvitStudent(nn.Module):
    """An MPViT whose last three stages are projected to CLIP's and DINOv2's feature spaces."""

    def __init__(self, architecture: MpvitArchitecture) -> None:
        """Build `architecture` frozen and uninitialised."""
        super().__init__()
        self.architecture, self.patch = architecture, architecture.patch
        self.normalise = Normalise(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self.backbone = build_backbone(architecture)
        width = sum(stage["num_chs"] for stage in self.backbone.feature_info[1:])
        self.to_clip, self.to_dino = (
            build_uninitialised_model(partial(nn.Linear, width, out_features), "mpvit")
            for out_features in (architecture.clip_width, architecture.dino_width)
        )
        self.eval()

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Initialise the student of `recipe` from `train.seed`, then load any `mpvit.weights`."""
        config = recipe.mpvit
        assert config is not None
        name = recipe.loss.features
        section = recipe.teachers.get(name, {})
        if settings.get_teacher_kind(name) != "dino":
            raise AttncacheError(f"MPViT needs dino or a variant as loss.features, got {name!r}.")
        dino = {key: value for key, value in section.items() if key in VitConfig.model_fields}
        dino_config = validate_config(VitConfig, dino, "teachers", name)
        architecture = MpvitArchitecture(
            model=config.model,
            options=config.options,
            patch=build_trunk(recipe.student, "student").patch_embed.patch_size[0],
            clip_width=get_dense_width(recipe.student),
            dino_width=build_trunk(dino_config, f"teachers.{name}").embed_dim,
        )
        if (size := recipe.view.grid * architecture.patch) <= 32:
            raise AttncacheError(f"MPViT needs an input over 32 pixels, got {size}. Raise --grid.")
        student = cls(architecture)
        with fork_seeded_rng(torch.device("cpu"), "initial weights", recipe.train.seed):
            for projection in (student.to_clip, student.to_dino):
                projection.reset_parameters()
            student.backbone.init_weights()
        if config.weights != RANDOM_WEIGHTS:
            load_official_weights(student.backbone, config.weights)
        return student

    def forward(self, pixels: Tensor) -> Features:
        """As `Student.__call__`. `dense` predicts CLIP's features, and `context` DINOv2's."""
        grid = tuple(length // self.patch for length in pixels.shape[2:])
        maps = [
            x if x.shape[2:] == grid else interpolate(x, grid, mode="bilinear")
            for x in self.backbone.forward_pyramid(pixels)[1:]
        ]
        tokens = torch.cat([x.flatten(2).mT for x in maps], -1)
        return Features(self.to_clip(tokens), (self.to_dino(tokens),))

    def get_hook_points(self) -> dict[str, tuple[nn.Module, int, int]]:
        """As `Student.get_hook_points`: the four stages, whose outputs are (B, C, h, w)."""
        stages = zip(self.backbone.mhca_stages, self.backbone.feature_info, strict=True)
        return {
            f"stages.{n}": (stage, info["num_chs"], 1) for n, (stage, info) in enumerate(stages)
        }

    def unfreeze(self, stages: int | None = None) -> None:
        """Train the projections and the last `stages` stages. The stem is part of stage 0."""
        if stages is not None and stages > STAGE_COUNT:
            raise AttncacheError(
                f"train.blocks = {stages}, but MPViT has only {STAGE_COUNT} stages. To train all, "
                f"pass --set train.blocks={STAGE_COUNT}."
            )
        backbone, frozen_count = self.backbone, STAGE_COUNT - (stages or STAGE_COUNT)
        self.requires_grad_(True)
        backbone.stem.requires_grad_(not frozen_count)
        backbone.patch_embed_stages[:frozen_count].requires_grad_(False)
        backbone.mhca_stages[:frozen_count].requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set `mode`, but keep frozen batch norms in eval mode so that statistics stay fixed."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                module.train(mode and module.weight.requires_grad)
        return self

    def get_weights(self) -> StateDict:
        return self.state_dict()

    def get_settings(self, recipe: Recipe, clip_sha256: str | None) -> dict[str, Any]:
        """As `VitStudent.get_settings`, where `student` and the initial weights are the CLIP's."""
        return {
            "mpvit": self.architecture.to_dict(),
            "student": recipe.student.to_dict(),
            "view": recipe.view.to_dict(),
            "mean": IMAGENET_DEFAULT_MEAN,
            "std": IMAGENET_DEFAULT_STD,
            "initial_weights_sha256": clip_sha256,
        }
