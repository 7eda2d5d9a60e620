"""GELU or QuickGELU: a CLIP state dict does not identify it, and a mismatch reduces accuracy.

A recipe is resolved once, to the activation that its weights were trained with. The recorded value
then applies, so outputs that were computed with different activations never compare equal.
"""

import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from attncache.core.io.local_paths import LOCAL_PREFIX
from attncache.core.io.weight_files import (
    HUB_PREFIX,
    OPEN_CLIP_CONFIG,
    TIMM_PREFIX,
    read_sibling_config,
    wrap_weight_errors,
)
from attncache.core.settings import RANDOM_WEIGHTS

GELU, QUICK_GELU = "gelu", "quick_gelu"
_QUICK_GELU_PATTERN = re.compile(
    r"_clip_quickgelu_|_clip_\d+\.(openai|dfn[25]b|metaclip_(400m|2pt5b))($|[/@])"
    r"|vit_base_patch32_clip_224\.laion400m_e32|vit_huge_patch14_clip_224\.metaclip2_worldwide"
)

logger = logging.getLogger(__name__)


def get_default_activation(model: str, options: Mapping[str, Any]) -> str:
    """Return the activation with which timm builds `model`, given its constructor `options`."""
    return options.get("act_layer") or (QUICK_GELU if "quickgelu" in model else GELU)


def resolve_activation(
    section: dict[str, Any], setting: str, recorded: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Set `options.act_layer` in `section` if its weights need a non-default activation.

    Args:
        setting: The recipe key of `section`, for messages.
        recorded: The same model's section in the current cache, whose activation takes precedence.
    """
    model, options = section["model"], dict(section.get("options", {}))
    if not re.match(r"vit_.*_clip_", model):
        return section
    if "act_layer" in options and recorded and recorded.get("options") == options:
        return section
    if "act_layer" not in options:
        options["act_layer"] = native = _detect_activation(model, section["weights"], setting)
        if recorded is not None:
            options["act_layer"] = get_default_activation(model, recorded.get("options", {}))
        if native not in (None, options["act_layer"]):
            _warn_once(
                f"The cache used {options['act_layer']} for {setting}.weights = "
                f"{section['weights']}, so this command does too, but the weights were trained "
                f"with {native}. Extract a new cache to use {native}."
            )
    if options["act_layer"] in (None, get_default_activation(model, {})):
        del options["act_layer"]
    return section | {"options": options}


def _detect_activation(model: str, source: str, setting: str) -> str | None:
    """Infer the activation from the name or config file of `source`, or else from `model`."""
    if source == RANDOM_WEIGHTS:
        return None
    if source.startswith((f"{HUB_PREFIX}timm/vit_", TIMM_PREFIX)) and "_clip_" in source:
        return QUICK_GELU if _QUICK_GELU_PATTERN.search(source) else GELU
    activation = None
    if not source.startswith(LOCAL_PREFIX):
        with wrap_weight_errors(source, setting):
            try:
                activation = _read_config_activation(source)
            except ConnectionError:
                _warn_once(f"The hub is unreachable, so {setting}.model selects the activation.")
    return activation or (QUICK_GELU if _QUICK_GELU_PATTERN.search(model) else None)


def _read_config_activation(source: str) -> str | None:
    if config := read_sibling_config(source, OPEN_CLIP_CONFIG).get("model_cfg"):
        vision = config.get("vision_cfg", {})
        if name := vision.get("timm_model_name"):  # `quick_gelu` does not apply to a timm tower
            return get_default_activation(name, vision.get("timm_model_kwargs") or {})
        return QUICK_GELU if config.get("quick_gelu") else GELU
    config = read_sibling_config(source, "config.json")
    if config.get("model_type") in ("clip", "clip_vision_model"):
        activation = config.get("vision_config", config).get("hidden_act", QUICK_GELU)
        return activation if activation in (GELU, QUICK_GELU) else None
    return None


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
