"""A training process's resident memory over many steps of the `tiny` recipe. Needs Linux."""

import os
import tempfile
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import typer

from attncache import extract_cache, train_student
from attncache.train.trainer import Trainer
from attncache.workflows.demo.run import list_bundled_images


def get_resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def main(steps: int = 5000, allowed_mb: float = 10) -> None:
    """Fail if memory grows by more than --allowed-mb after the first tenth of the steps."""
    train_step, steps_done, samples = Trainer.train_step, count(1), {}

    def sample_memory(*arguments: Any) -> Any:
        if (step := next(steps_done)) % (steps // 10) == 0:
            samples[step] = get_resident_mb()
        return train_step(*arguments)

    # Frequent held-out losses and checkpoints expose leaks in those code paths too.
    overrides = {"train.checkpoint_minutes": 0.01}
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch.object(Trainer, "train_step", sample_memory),
    ):
        cache = extract_cache(list_bundled_images(), Path(scratch, "cache"), recipe="tiny")
        out = Path(scratch, "run")
        train_student(cache.path, out, source="sam", steps=steps, holdout=2, overrides=overrides)
    for step, size in samples.items():
        print(f"step {step}: {size:.1f} MB")
    first, *later = samples.values()
    print(f"Growth: {max(later) - first:.1f} MB")
    raise typer.Exit(max(later) - first > allowed_mb)


if __name__ == "__main__":
    typer.run(main)
