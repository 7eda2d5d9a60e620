"""The SegFix network (Yuan et al., 2020), which predicts boundaries and directions."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate, pad

from attncache.core.config import Config, validate_config
from attncache.core.errors import AttncacheError
from attncache.core.settings import RANDOM_WEIGHTS
from attncache.methods.leakage import build_training_image_record
from attncache.methods.segfix.offsets import DIRECTION_COUNT, ZERO_OFFSET, OffsetPrediction
from attncache.models.vit import Normalise
from attncache.models.weights import StateDict, hash_tensors, load_weights
from attncache.runs.serialization import SavedModel, open_saved_model

SEGFIX_TASK = "segfix"
STRIDE = 32
"""Largest stride of any supported backbone."""


class NetworkConfig(Config):
    model: str = "hrnet_w18"
    weights: str = RANDOM_WEIGHTS
    """Initial backbone weights."""
    stages: tuple[NonNegativeInt, ...] = Field((1, 2, 3, 4), min_length=1)
    """timm's feature indices. In HRNet and ResNet, stage n has a stride of 2ⁿ⁺¹."""
    hidden: PositiveInt = 256
    crop: int = Field(512, ge=STRIDE, le=4096)
    """Training crop size, in pixels."""


class InferenceConfig(Config):
    threshold: float = Field(0.5, gt=0, lt=1)
    """Boundary probability above which a pixel is shifted."""
    window: int | None = Field(None, ge=STRIDE)
    """Sliding-window size in pixels, with a stride of one third. By default the whole image."""


class SegFixModel(nn.Module):
    """Predicts which pixels are near a boundary, and the direction into their region."""

    saved: SavedModel
    """Set by `load_segfix`."""
    weights_sha256: str

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, self.backbone = config, _build_backbone(config)
        self.mean, self.std = (self.backbone.pretrained_cfg[key] for key in ("mean", "std"))
        self.normalise = Normalise(self.mean, self.std)
        self.widths = self.backbone.feature_info.channels()
        self.mix = nn.Conv2d(sum(self.widths), 2 * config.hidden, 1, bias=False)
        """The first layers of both heads, concatenated."""
        self.norm = nn.BatchNorm2d(2 * config.hidden)
        self.boundary = nn.Conv2d(config.hidden, 2, 1, bias=False)
        self.direction = nn.Conv2d(config.hidden, DIRECTION_COUNT, 1, bias=False)

    def load_backbone(self) -> str:
        """Load `config.weights`, and return their hash."""
        # timm flattens some module names in a feature extractor.
        names = {name.replace(".", "_"): name for name in self.backbone.state_dict()}

        def convert_keys(state: StateDict) -> StateDict:
            flat = {key.replace(".", "_"): value for key, value in state.items()}
            return {names[key]: value for key, value in flat.items() if key in names}

        if self.config.weights == RANDOM_WEIGHTS:
            return RANDOM_WEIGHTS
        return load_weights(self.backbone, self.config.weights, "network", convert_keys)

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 (B, H, W, 3) `images` to fp32 (B, 2 + 8, H, W) boundary, direction logits."""
        maps = self.backbone(self.normalise(images))
        # Resizing and a 1×1 convolution commute, so the maps need never be concatenated.
        finest, *others = map(conv2d, maps, self.mix.weight.split(self.widths, 1))
        mixed = sum((resize_maps(x, finest.shape[2:]) for x in others), finest)
        boundary, direction = self.norm(mixed).relu_().chunk(2, 1)
        logits = torch.cat([self.boundary(boundary), self.direction(direction)], 1)
        return resize_maps(logits.float(), images.shape[1:3])

    @torch.no_grad()
    def predict_offsets(
        self, image: Image.Image | NDArray[np.uint8], config: InferenceConfig
    ) -> OffsetPrediction:
        """Predict offsets for an upright RGB `image`, at its native resolution."""
        pixels = torch.from_numpy(np.array(image)).to(self.normalise.mean.device)
        if config.window is None:
            logits = self._compute_logits(pixels)
        else:
            logits = torch.zeros(*pixels.shape[:2], 2 + DIRECTION_COUNT, device=pixels.device)
            counts = torch.zeros_like(logits[..., :1])
            for window in product(*(_list_windows(n, config.window) for n in pixels.shape[:2])):
                logits[window] += self._compute_logits(pixels[window])
                counts[window] += 1
            logits /= counts
        if not logits.sum().isfinite():
            raise AttncacheError("SegFix's output is not finite. Use --precision fp32, or retrain.")
        direction = logits[..., 2:].max(-1).indices.byte()
        moving = (logits[..., 1] - logits[..., 0]).sigmoid() > config.threshold
        offsets = direction.where(moving, ZERO_OFFSET)
        return OffsetPrediction(offsets.cpu().numpy(), direction.cpu().numpy())

    def get_settings(self) -> dict[str, Any]:
        return {"network": self.config.to_dict(), "mean": self.mean, "std": self.std}

    def _compute_logits(self, pixels: Tensor) -> Tensor:
        """Return (H, W, 10) logits. `pixels` is padded to the crop size modulo `STRIDE`."""
        height, width, _ = pixels.shape
        bottom, right = ((self.config.crop - length) % STRIDE for length in (height, width))
        padded = pad(pixels.permute(2, 0, 1), (0, right, 0, bottom), "replicate")
        logits = self(padded.permute(1, 2, 0).contiguous()[None])
        return logits[0, :, :height, :width].permute(1, 2, 0)


def resize_maps(maps: Tensor, size: torch.Size) -> Tensor:
    return interpolate(maps, size, mode="bilinear", align_corners=True)


def load_segfix(run: str | Path, device: str | torch.device = "cpu") -> SegFixModel:
    """Load `run`, a finished run of `segfix train` or one of its checkpoints."""
    saved = open_saved_model(run, SEGFIX_TASK)
    with torch.random.fork_rng([]):
        network = SegFixModel(validate_config(NetworkConfig, saved.settings["network"], "network"))
    state = saved.load_into_model(network, "model.addon.")
    network.normalise = Normalise(saved.settings["mean"], saved.settings["std"])
    network.saved, network.weights_sha256 = saved, hash_tensors(state)
    return network.eval().requires_grad_(False).to(device)


def build_training_record(saved: SavedModel) -> dict[str, Any]:
    """Return the training metadata of `saved` that is stored with its offsets."""
    targets = {key: value for key, value in saved.settings.items() if key == "truth"}
    return targets | build_training_image_record(saved) | {"random_weights": saved.random_weights}


def _build_backbone(config: NetworkConfig) -> Any:
    if not timm.is_model(config.model):
        raise AttncacheError(f"network.model={config.model!r} is not in timm. Try resnet18.")
    is_hrnet = timm.models.is_model_in_modules(config.model, ["hrnet"])
    if is_hrnet and (config.crop % STRIDE or config.stages[-4:] != (1, 2, 3, 4)):
        raise AttncacheError(
            f"HRNet needs network.stages 1 to 4 and a network.crop divisible by {STRIDE}, got "
            f"{list(config.stages)} and {config.crop}."
        )
    options = {"feature_location": ""} if is_hrnet else {}  # branch outputs, before the head
    side = STRIDE + config.crop % STRIDE
    try:
        if list(config.stages) != sorted(set(config.stages)):
            raise ValueError("stages must be strictly increasing")
        backbone = timm.create_model(
            config.model, features_only=True, out_indices=config.stages, **options
        )
        # Fails for backbones with a fixed input size or another layout.
        with torch.enable_grad():
            maps = backbone.eval()(torch.zeros(1, 3, side, side + STRIDE))
        if [x.shape[1] for x in maps] != backbone.feature_info.channels():
            raise ValueError("feature maps are not channels-first")
    except (TypeError, ValueError, RuntimeError, AssertionError, IndexError) as error:
        raise AttncacheError(
            f"Cannot use network.stages={list(config.stages)} of {config.model}: {error}. Check "
            "the stages, and use a convolutional network.model such as resnet18."
        ) from None
    # Freeze layers past the last stage, whose missing gradients would block other ranks.
    parameters = list(backbone.parameters())
    gradients = torch.autograd.grad(maps, parameters, maps, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    return backbone


def _list_windows(length: int, side: int) -> list[slice]:
    last = max(length - side, 0)
    return [slice(start, start + side) for start in [*range(0, last, side // 3), last]]
