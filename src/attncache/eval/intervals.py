"""95% intervals for differences between paired scores."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from attncache.core.io.hashing import generate_random_uint64

RESAMPLES = 2000


def compute_paired_gain(
    scores: NDArray[np.float64], baseline: NDArray[np.float64]
) -> tuple[float, float | None]:
    """Return the mean of `scores - baseline`, and its 95% Student's t interval's half-width."""
    gains, count = scores - baseline, len(scores)
    if count < 2:
        return float(gains.mean()), None
    return float(gains.mean()), float(stdtrit(count - 1, 0.975) * gains.std(ddof=1) / count**0.5)


def sample_bootstrap_weights(image_count: int) -> NDArray[np.float64]:
    """Return (1 + RESAMPLES, image_count) counts of each image per resample. Row 0 is all ones."""
    random_values = generate_random_uint64(RESAMPLES * image_count, "bootstrap")
    resamples = (random_values.reshape(RESAMPLES, -1) % image_count).astype(np.intp)
    weights = np.ones((1 + RESAMPLES, image_count))
    weights[1:] = [np.bincount(row, minlength=image_count) for row in resamples]
    return weights
