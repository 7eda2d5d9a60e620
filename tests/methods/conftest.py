import numpy as np
import pytest
from PIL import Image

from attncache.methods.priming.train import train_primer
from attncache.methods.segfix.train import train_segfix

COLOURS = np.uint8([[40, 40, 40], [220, 60, 60], [60, 200, 90], [70, 90, 230]])
FP32 = {"train.precision": "fp32"}


def write_shapes_dataset(directory, seeds):
    """Write a `folder` benchmark of coloured boxes, with `coarse` masks shifted by 3 pixels."""
    for name in ("images", "masks", "coarse"):
        (directory / name).mkdir(parents=True)
    (directory / "classes.txt").write_text("background\n<b>cat; kitten\ndog\nbird\n")
    for seed in seeds:
        rng = np.random.default_rng(seed)
        mask = np.zeros(rng.integers(48, 64, 2), np.uint8)
        for label in rng.permutation([1, 2, 3])[: 1 + seed % 2]:
            (y, x), (height, width) = rng.integers(2, 26, 2), rng.integers(14, 30, 2)
            mask[y : y + height, x : x + width] = label
        pixels = COLOURS[mask] + rng.integers(0, 20, (*mask.shape, 3), np.uint8)
        Image.fromarray(pixels).save(directory / "images" / f"{seed:02}.png")
        Image.fromarray(np.roll(mask, (3, -3), (0, 1))).save(
            directory / "coarse" / f"{seed:02}.png"
        )
        mask[0] = 255
        Image.fromarray(mask).save(directory / "masks" / f"{seed:02}.png")
    return directory


@pytest.fixture(scope="session")
def train_dataset(tmp_path_factory):
    """Training images. Shared: do not modify."""
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), range(8))


@pytest.fixture(scope="session")
def eval_dataset(tmp_path_factory):
    """Held-out images. Shared: do not modify."""
    return write_shapes_dataset(tmp_path_factory.mktemp("unseen"), range(20, 24))


@pytest.fixture(scope="session")
def segfix_run(train_dataset, tmp_path_factory):
    """A SegFix run fitted to `train_dataset`. Shared: do not modify."""
    out, overrides = tmp_path_factory.mktemp("segfix"), FP32 | {"train.lr": 0.02}
    train_segfix(
        "folder",
        train_dataset,
        out,
        recipe="segfix-tiny",
        overrides=overrides,
        steps=150,
        batch_size=4,
    )
    return out


@pytest.fixture(scope="session")
def primer_run(train_dataset, tmp_path_factory):
    """An example-based primer for the untrained `tiny` student. Shared: do not modify."""
    out, overrides = tmp_path_factory.mktemp("primer"), FP32 | {"train.lr": 0.05}
    train_primer(
        "tiny", "folder", train_dataset, out, examples=train_dataset, overrides=overrides, steps=40
    )
    return out
