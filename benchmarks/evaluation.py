"""Evaluation at `b16-35` with random weights: time outside the encoders, and peak memory."""

import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import typer
from PIL import Image

from attncache import evaluate, load_recipe
from attncache.cli.printing import print_table
from attncache.inference import predictor
from attncache.models.student import VitStudent
from attncache.workflows.demo.run import list_bundled_images


def time_encoders(benchmark: str, data: Path, recipe: str, limit: int) -> Counter[str]:
    """Return the seconds in the whole `evaluate` call, and in its two encoders."""
    seconds: Counter[str] = Counter()

    def wrap_with_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            seconds[name] += time.perf_counter() - start
            return result

        return call_timed

    with (
        patch.object(VitStudent, "forward", wrap_with_timer("image", VitStudent.forward)),
        patch.object(
            predictor,
            "build_text_classifier",
            wrap_with_timer("text", predictor.build_text_classifier),
        ),
    ):
        untrained = load_recipe(recipe, random_weights=True)
        options = {"benchmark": benchmark, "data": data, "limit": limit, "device": "cpu"}
        wrap_with_timer("all", evaluate)(untrained=untrained, **options)
    return seconds


def measure_peak_gb(recipe: str, class_count: int) -> float:
    """Return the peak memory of evaluating one 1024×2048 image under DeCLIP's protocol."""
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("images", "masks"):
            Path(scratch, name).mkdir()
        Image.open(list_bundled_images()[0]).resize((2048, 1024)).save(f"{scratch}/images/a.png")
        blocks = np.random.default_rng(0).integers(class_count, size=(8, 16), dtype=np.uint16)
        Image.fromarray(blocks.repeat(128, 0).repeat(128, 1)).save(f"{scratch}/masks/a.png")
        evaluate(
            untrained=load_recipe(recipe, random_weights=True),
            benchmark="folder",
            data=scratch,
            classes=[f"thing {index}" for index in range(class_count)],
            overrides={"protocol.short_side": 560},
            device="cpu",
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main(data: Path, recipe: str = "b16-35", limit: int = 8, classes: int = 847) -> None:
    """DATA contains VOCdevkit and ADEChallengeData2016."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak = pool.submit(measure_peak_gb, recipe, classes).result()
    print(f"1024x2048, {classes} classes: {peak:.2f} GB")
    rows = [["benchmark", "s per image", "image encoder", "text encoder", "all else"]]
    for benchmark in ("voc21", "ade150"):
        seconds = time_encoders(benchmark, data, recipe, limit)
        parts = (
            seconds["image"],
            seconds["text"],
            seconds["all"] - seconds["image"] - seconds["text"],
        )
        rows.append(
            [
                benchmark,
                f"{seconds['all'] / limit:.2f}",
                *(f"{p / seconds['all']:.1%}" for p in parts),
            ]
        )
    print_table(rows)


if __name__ == "__main__":
    typer.run(main)
