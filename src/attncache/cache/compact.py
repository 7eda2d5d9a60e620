"""`--compact`: quantize values so that they compress better.

Quantized arrays remain ordinary fp16 in their original basis, so readers need no special case.
"""

import math
from typing import Any

import numpy as np
from numcodecs import BitRound
from numpy.typing import NDArray

from attncache.cache.manifest import CacheField

ROUNDING_KEY = "rounding"
"""The key of the quantization step in `CacheField.details`."""
QUANTIZATION_STEPS = {"attention": 2**-10, "features": 2**-4, "activations": 2**-5}
"""Absolute for attention, relative to the RMS value for features, and relative to each value for
activations. Relative steps are rounded to a power of two."""
_FP16_MAX = 65504
_DAMPING = 0.05
_CHANNELS_PER_BLOCK = 32

Array = NDArray[Any]


def to_compact_field(field: CacheField) -> CacheField:
    """Return `field` with the quantization step that a compact cache uses for its kind."""
    if field.kind not in QUANTIZATION_STEPS:
        return field
    details = field.details | {ROUNDING_KEY: QUANTIZATION_STEPS[field.kind]}
    return field.copy_with_updates(details=details)


def quantize_values(kind: str, values: Array, step: float) -> Array:
    """Quantize the (N, C) or (N, N) `values` of a field of `kind` with `step`, and return fp16.

    Rows of zeros, which lie outside an unpadded image, stay zero and do not affect the others.
    """
    quantizers = {
        "attention": _round_attention,
        "features": _round_features,
        "activations": _round_activations,
    }
    exact = values.astype(np.float32)
    nonzero = exact.any(axis=1)
    rounded = np.zeros(values.shape, "<f2")
    if nonzero.any():
        rounded[nonzero] = quantizers[kind](exact[nonzero], step)
    return rounded


def _round_attention(attention: Array, step: float) -> Array:
    """Round the cumulative sum of each row of `attention`, so that the row sums to exactly one.

    A key's error moves to the next key, whose features are similar, and mostly cancels in A·S.
    """
    cumulative = attention.cumsum(-1)
    levels = np.rint(cumulative / (np.maximum(cumulative[:, -1:], step) * step))
    return np.diff(levels, prepend=np.float32(0)) * step


def _round_features(features: Array, step: float) -> Array:
    """Round (N, C) `features` channel by channel, compensating for earlier channels' errors.

    This is LDLQ (Chee et al., 2023, "QuIP"). It keeps the error out of the principal directions of
    the image's patches, the only ones in which it would change their cosine similarities.
    """
    channel_count = features.shape[1]
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    rms = float(np.median(norms)) / channel_count**0.5
    if not 2**-10 < rms < 2**10:  # such steps would leave fp16's range
        return features
    step *= 2.0 ** round(math.log2(rms))

    unit = features / np.maximum(norms, 1e-12)
    moments = (unit.T @ unit).astype(np.float64)
    moments += _DAMPING * len(unit) / channel_count * np.eye(channel_count)
    upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)

    exact = np.ascontiguousarray(features.T / step)
    levels, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, channel_count, _CHANNELS_PER_BLOCK):
        block = slice(start, start + _CHANNELS_PER_BLOCK)
        targets = exact[block] + feedback[block, :start] @ errors[:start]
        for channel, target in enumerate(targets, start):
            correction = feedback[channel, start:channel] @ errors[start:channel]
            levels[channel] = np.rint(target + correction)
            errors[channel] = exact[channel] - levels[channel]
    return (levels.T * step + 0.0).clip(-_FP16_MAX, _FP16_MAX)  # adding zero turns −0 into 0


def _round_activations(activations: Array, step: float) -> Array:
    """Round the mantissas of `activations`: no absolute step suits channels that differ 100×."""
    codec = BitRound(keepbits=round(-math.log2(step)))
    return codec.decode(codec.encode(activations)).clip(-_FP16_MAX, _FP16_MAX)
