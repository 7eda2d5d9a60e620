"""Importing this module registers MPViT's four sizes with timm."""

import logging
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from attncache.core.errors import AttncacheError
from attncache.models.mpvit.backbone import (
    MODEL_CONFIGS,
    STAGE_COUNT,
    Mpvit,
    convert_official_weights,
)
from attncache.models.weights import StateDict

_DEFAULT_CFG = {
    "num_classes": 1000,
    "input_size": (3, 224, 224),
    "pool_size": (7, 7),
    "interpolation": "bicubic",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "first_conv": "stem.0.conv",
    "classifier": "cls_head.cls",
}
default_cfgs = generate_default_cfgs(dict.fromkeys(MODEL_CONFIGS, _DEFAULT_CFG))

logger = logging.getLogger(__name__)


def _filter_checkpoint(state: StateDict, model: Mpvit) -> StateDict:
    """Convert `state` and check for missing keys, which timm skips if the classifier changes."""
    if model.num_classes and not any(name.startswith("cls_head.") for name in state):
        logger.warning("The checkpoint has no classifier, so `cls_head` is randomly initialised.")
    state = convert_official_weights(state, model)
    if missing := [name for name in model.state_dict() if name not in state]:
        raise AttncacheError(
            f"The weights lack {len(missing)} of this MPViT's tensors (first: {missing[0]}). "
            "Pass a checkpoint of the same MPViT size."
        )
    return state


def _create_mpvit(name: str, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    if options.get("features_only"):
        options = options | {"num_classes": 0}
    to_kwargs = {key: options.pop(key) for key in ("device", "dtype") if key in options}
    return build_model_with_cfg(
        Mpvit,
        name,
        pretrained,
        pretrained_filter_fn=_filter_checkpoint,
        feature_cfg={"out_indices": tuple(range(STAGE_COUNT)), "feature_cls": "getter"},
        **MODEL_CONFIGS[name] | options,
    ).to(**to_kwargs)


def mpvit_tiny(pretrained: bool = False, **options: Any) -> nn.Module:
    return _create_mpvit("mpvit_tiny", pretrained, options)


def mpvit_xsmall(pretrained: bool = False, **options: Any) -> nn.Module:
    return _create_mpvit("mpvit_xsmall", pretrained, options)


def mpvit_small(pretrained: bool = False, **options: Any) -> nn.Module:
    return _create_mpvit("mpvit_small", pretrained, options)


def mpvit_base(pretrained: bool = False, **options: Any) -> nn.Module:
    return _create_mpvit("mpvit_base", pretrained, options)


for _entrypoint in (mpvit_tiny, mpvit_xsmall, mpvit_small, mpvit_base):
    register_model(_entrypoint)
