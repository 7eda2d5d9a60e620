"""Time a training step of `focus-cached` against one of `focus-full`.

Both sides have the same DINOv2, image size, images and precision, with random weights, so the ratio
is that of the two designs. A step includes reading its batch, from a real cache on the cached side.
The sides alternate, so that system load affects them equally.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image

from attncache.cli.printing import print_table
from attncache.core.recipe import load_task_recipe
from attncache.data.sampler import BatchRequest
from attncache.methods.focus.config import FocusRecipe
from attncache.methods.focus.loader import FocusLoader
from attncache.methods.focus.masks import MaskPair
from attncache.methods.focus.objective import FocusObjective
from attncache.methods.focus.train import DEFAULT_RECIPE, extract_features
from attncache.runtime.device import resolve_device
from attncache.runtime.distributed import DistributedContext
from attncache.train.trainer import Trainer
from attncache.workflows.demo.run import list_bundled_images


def build_recipes(
    dino: str, size: int, batch: int, precision: str, clip: bool
) -> dict[str, FocusRecipe]:
    shared = {
        "teachers.dino.model": dino,
        "model.size": size,
        "view.grid": size // 16,
        "train.batch_size": batch,
        "train.precision": precision,
    } | ({} if clip else {"refiner": False})
    return {
        name: load_task_recipe(FocusRecipe, DEFAULT_RECIPE, name, shared, random_weights=True)
        for name in ("focus-full", "focus-cached")
    }


def write_pairs(directory: Path, count: int) -> dict[str, MaskPair]:
    """Write `count` images to `directory`, with their brighter halves as foreground masks."""
    pairs, paths = {}, list_bundled_images()
    for index in range(count):
        pair = pairs[f"{index}.jpg"] = MaskPair(
            directory / f"{index}.jpg", directory / f"{index}.png"
        )
        image = Image.open(paths[index % len(paths)]).convert("RGB")
        grey = np.asarray(image.convert("L"))
        image.save(pair.file)
        Image.fromarray(grey > np.median(grey)).save(pair.mask)
    return pairs


def measure_step_times(sides: dict[str, FocusRecipe], steps: int, scratch: Path) -> dict[str, Any]:
    """Time `steps` steps of each of `sides`, after one warm-up step. No image is read twice."""
    device, batch = resolve_device(), next(iter(sides.values())).train.batch_size
    pairs = write_pairs(scratch, batch * (steps + 1))
    loaders, trainers = {}, {}
    for name, recipe in sides.items():
        loaders[name] = loader = FocusLoader(pairs, recipe, device)
        if recipe.model.cached:
            loader.attach_cache(extract_features(loader, scratch, scratch / "cache", device))
        trainers[name] = Trainer(
            FocusObjective(recipe).train(), recipe.train, DistributedContext(device)
        )

    result: dict[str, Any] = {name: {"seconds": [], "losses": []} for name in sides}
    for step in range(steps + 1):
        request = BatchRequest(list(pairs)[step * batch :][:batch], 0)
        for name, trainer in trainers.items():
            start, loader = time.perf_counter(), loaders[name]
            terms = trainer.train_step(
                loader.finalize_batch(loader.load_batch(request)), sides[name].train.lr
            ).tolist()
            result[name]["seconds"] += [time.perf_counter() - start] if step else []
            result[name]["losses"].append(trainer.to_loss_dict(terms)["loss"])
    return result


def main(
    dino: str = "vit_base_patch14_reg4_dinov2",
    size: int = 224,
    batch: int = 2,
    steps: int = 5,
    precision: str = "auto",
    clip: bool = False,
    out: Path | None = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        result = measure_step_times(
            build_recipes(dino, size, batch, precision, clip), steps, Path(scratch)
        )
    print(
        f"{dino}, {size} pixels, batch {batch}, {precision}, {'with' if clip else 'without'} the "
        f"refiner; {resolve_device()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )
    rows = [["step", "median, s", "range, s", "speed-up"]]
    full = statistics.median(result["focus-full"]["seconds"])
    for name, side in result.items():
        times, median = side["seconds"], statistics.median(side["seconds"])
        spread = f"{min(times):.2f}-{max(times):.2f}"
        rows.append([name, f"{median:.2f}", spread, f"{full / median:.1f}x"])
    print_table(rows)
    if out:
        out.write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    typer.run(main)
