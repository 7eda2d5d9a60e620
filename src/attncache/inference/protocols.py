"""Named protocols: every setting that affects a segmentation score."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PositiveFloat

from attncache.core.config import Config, validate_config
from attncache.core.errors import AttncacheError


class EvalProtocol(Config):
    """How an image is split into windows, and how its scores are decoded to labels."""

    name: str
    version: Literal[1] = 1
    sliding: bool = True
    """If false, one forward pass encodes the training view, and the sizes below are unused."""
    short_side: int = Field(448, ge=16, le=8192)
    long_side: int = Field(2048, ge=16, le=16384)
    window: int = Field(336, ge=16, le=4096)
    stride: int = Field(112, ge=8)
    pad_multiple: int = Field(1, ge=1, le=512)
    """Windows are padded to a multiple of this and of the student's patch."""
    logit_scale: PositiveFloat = 40
    threshold: float = Field(0, ge=0, le=1)
    """Where the best class is less likely than this, class 0 is predicted."""
    background_words: bool = True
    """Prompt the background with many words, and not with "background"."""
    templates: Literal["imagenet", "region", "plain"] = "imagenet"
    boundary_pixels: int = Field(2, ge=0, le=32)
    smooth: bool = Field(False, exclude_if=lambda smooth: not smooth)
    """Smooth the probabilities along the image's edges, before the threshold applies."""


_DECLIP: dict[str, dict[str, Any]] = {
    "voc21": {"logit_scale": 80, "threshold": 0.4},
    "coco-object": {"long_side": 2048, "threshold": 0.2},
    "context60": {"threshold": 0.15},
    "cityscapes": {"short_side": 560},
}
PROTOCOLS: dict[str, tuple[dict[str, Any], dict[str, dict[str, Any]]]] = {
    "declip": ({"long_side": 4096}, _DECLIP),
    "proxyclip": (
        {"short_side": 336, "pad_multiple": 56},
        {
            "voc21": {"threshold": 0.2},
            "coco-object": {"threshold": 0.25},
            "context60": {"threshold": 0.15},
            "ade150": {"short_side": 448},
            "cityscapes": {"short_side": 448, "window": 224},
        },
    ),
    "clearclip": (
        {"window": 448, "stride": 224, "logit_scale": 50, "background_words": False},
        {
            "voc21": {"threshold": 0.5},
            "coco-object": {"threshold": 0.4},
            "context60": {"threshold": 0.15},
            "cityscapes": {"window": 224},
        },
    ),
    "single": ({"sliding": False}, _DECLIP),
}
"""Each protocol's settings, and its overrides by benchmark."""


def resolve_protocol(
    name: str | None,
    benchmark: str,
    changes: Mapping[str, Any],
    *,
    by_example: bool,
    background: bool,
) -> EvalProtocol:
    """Apply `changes` to protocol `name`: by default `declip`, or `single` for `coco-regions`."""
    is_regions = benchmark == "coco-regions"
    default = "single" if is_regions else "declip"
    names = {str(value).lower() for value in (name, changes.get("name")) if value} or {default}
    if len(names) > 1:
        raise AttncacheError(f"--protocol and protocol.name differ: {sorted(names)}. Set only one.")
    (name,) = names
    if name not in PROTOCOLS:
        raise AttncacheError(f"Unknown protocol {name!r}; expected one of {', '.join(PROTOCOLS)}.")
    defaults, by_benchmark = PROTOCOLS[name]
    values = {**defaults, **by_benchmark.get(benchmark, {})}
    if is_regions:
        values["templates"] = "region"
    if by_example:  # the published thresholds were tuned for text
        values["threshold"] = 0
    protocol = validate_config(EvalProtocol, {**values, **changes, "name": name}, "protocol")
    if protocol.threshold and not background:
        raise AttncacheError(
            f'protocol.threshold={protocol.threshold} requires a first class named "background". '
            "Add that class, or remove the threshold."
        )
    if (stride := protocol.stride) > (window := protocol.window):
        raise AttncacheError(f"protocol.stride={stride} must not exceed protocol.window={window}.")
    return protocol
