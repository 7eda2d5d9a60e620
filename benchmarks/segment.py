"""Time `segment` with a real student: single pass against windows, and start-up overhead."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import typer

from attncache import Segmenter
from attncache.data.collection import find_images
from attncache.data.image import open_image
from attncache.runtime.huge_pages import enable_huge_pages

CLASSES = "background, person, cat, dog, car, chair"


def time_action(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_per_image(run: Path, paths: list[Path], protocol: str) -> float:
    """Return the mean seconds from decoded pixels to smoothed labels, after a warm-up."""
    segmenter = Segmenter(run, CLASSES, protocol=protocol)
    images = [open_image(path, "exif").image for path in paths]
    segmenter(images[0])
    return sum(time_action(partial(segmenter, image)) for image in images) / len(images)


def time_python(*arguments: str | Path) -> float:
    command = [sys.executable, *map(str, arguments)]
    return time_action(lambda: subprocess.run(command, check=True, capture_output=True))


def time_repeated_command(
    run: Path, path: Path, protocol: str, repeats: int
) -> tuple[float, float]:
    """Return the median seconds of the command, and of only importing torch and timm."""
    with tempfile.TemporaryDirectory() as out:
        command = ["-m", "attncache", "segment", run, path, "--classes", CLASSES, "--out", out]
        command += ["--protocol", protocol]
        time_python(*command)
        pairs = [
            (time_python(*command), time_python("-c", "import torch, timm")) for _ in range(repeats)
        ]
    total, imports = map(median, zip(*pairs, strict=True))
    return total, imports


def main(run: Path, images: Path, limit: int = 8, repeats: int = 3) -> None:
    enable_huge_pages()
    collection = find_images(images, limit=limit)
    paths = [collection.root / name for name in collection.ids]
    times = {protocol: time_per_image(run, paths, protocol) for protocol in ("declip", "single")}
    for protocol, seconds in times.items():
        print(f"{protocol}: {seconds:.2f} s for an image, {times['declip'] / seconds:.1f}x")

    for protocol in times:
        total, imports = time_repeated_command(run, paths[0], protocol, repeats)
        print(
            f"{protocol}: a repeated command takes {total:.2f} s, and the imports {imports:.2f} s"
        )


if __name__ == "__main__":
    typer.run(main)
