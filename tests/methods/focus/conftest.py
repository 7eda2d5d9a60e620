import shutil

import pytest

from attncache.methods.focus.train import train_focus
from tests.methods.focus.support import CACHED, FP32, write_pairs


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Six images and their masks. Shared: do not modify."""
    return write_pairs(tmp_path_factory.mktemp("pairs"), range(6))


@pytest.fixture
def pairs_copy(pairs, tmp_path):
    return [shutil.copytree(directory, tmp_path / directory.name) for directory in pairs]


@pytest.fixture(scope="session")
def full_run(pairs, tmp_path_factory):
    """Shared: do not modify."""
    out = tmp_path_factory.mktemp("focus") / "full"
    train_focus(*pairs, out, recipe="focus-tiny", overrides=FP32, device="cpu")
    return out


@pytest.fixture(scope="session")
def cached_run(pairs, tmp_path_factory):
    """A cached run fitted to `pairs`. Shared: do not modify."""
    out = tmp_path_factory.mktemp("focus") / "cached"
    overrides = CACHED | {"train.lr": 3e-3, "train.clip_norm": 1}
    train_focus(*pairs, out, recipe="focus-tiny", overrides=overrides, steps=45, device="cpu")
    return out
