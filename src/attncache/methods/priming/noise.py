"""Gaussian pixel noise for training and scoring primers."""

import numpy as np
from numpy.random import Generator
from PIL import Image


def add_gaussian_noise(image: Image.Image, sigma: float, rng: Generator) -> Image.Image:
    """Add noise of standard deviation `sigma` (0–255 scale) to `image`, and clip to that range."""
    if not sigma:
        return image
    pixels = np.asarray(image)
    noisy = pixels + sigma * rng.standard_normal(pixels.shape, np.float32)
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))
