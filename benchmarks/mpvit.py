"""Compare MPViT's speed with the ViT-B student's, and a run's features with its teachers'."""

import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import typer
from torch import Tensor
from torch.nn.functional import normalize

from attncache import load_recipe, load_student, open_cache
from attncache.cli.printing import print_table
from attncache.core import geometry
from attncache.core.settings import Recipe
from attncache.models.mpvit.backbone import MODEL_CONFIGS, fold
from attncache.models.mpvit.student import MpvitStudent
from attncache.models.student import VitStudent
from attncache.runs.load import untrained_student
from attncache.runtime.device import autocast, resolve_device, resolve_dtype

app = typer.Typer()


@torch.no_grad()
def measure_throughput(
    recipe: Recipe, sizes: Sequence[str], batch: int, rounds: int
) -> dict[str, dict[str, float]]:
    """Return the median images per second of each student, alternating them after a warm-up."""
    device, vit = resolve_device(), VitStudent(recipe.student)
    students = {recipe.student.model: vit}
    for size in sizes:
        students[size] = MpvitStudent.from_recipe(load_recipe(recipe, {"mpvit.model": size}))
        fold(students[size])
    unfolded = MpvitStudent.from_recipe(load_recipe(recipe, {"mpvit.model": sizes[0]}))
    students[f"{sizes[0]}, not folded"] = unfolded
    side = recipe.view.grid * vit.patch
    images = torch.randint(256, (batch, side, side, 3), dtype=torch.uint8, device=device)
    rates = {name: {} for name in students}
    for dtype in dict.fromkeys([torch.float32, resolve_dtype("auto", device)]):
        seconds = {name: [] for name in students}
        with autocast(device, dtype):
            for _ in range(1 + rounds):
                for name, student in students.items():
                    start = time.perf_counter()
                    student.to(device)(student.normalise(images)).dense[0, 0, 0].item()
                    seconds[name].append(time.perf_counter() - start)
        for name, times in seconds.items():
            rates[name][str(dtype).removeprefix("torch.")] = batch / statistics.median(times[1:])
    return rates


@torch.no_grad()
def compute_held_out_cosines(cache_path: Path, run: Path) -> dict[str, dict[str, Tensor]]:
    """Return each predictor's mean cosine to each teacher per held-out image, excluding padding."""
    cache = open_cache(cache_path)
    recipe = Recipe.model_validate_json((run / "recipe.json").read_bytes())
    held_out = json.loads((run / "summary.json").read_bytes())["held_out"]
    students = {"untrained": untrained_student(recipe), "trained": load_student(run)}
    patch, grid = students["trained"].patch, recipe.view.grid

    def read_sample(image_id: str) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        resized, valid = cache.read("image", image_id), torch.zeros(grid, grid, dtype=torch.bool)
        valid[: -(-resized.shape[0] // patch), : -(-resized.shape[1] // patch)] = True
        targets = {name: torch.tensor(cache.read(name, image_id)) for name in ("dino", "clip")}
        unit_targets = {name: normalize(x.float(), dim=-1) for name, x in targets.items()}
        return torch.from_numpy(geometry.pad_to_square(resized)), valid.flatten(), unit_targets

    # The sum of unit vectors points along the constant with the highest mean cosine.
    sums = {"dino": 0, "clip": 0}
    for _, valid, unit_targets in map(read_sample, sorted(set(cache.ids) - set(held_out))):
        sums = {name: total + unit_targets[name] * valid[:, None] for name, total in sums.items()}
    constants = {
        "mean feature": {name: total.sum(0, keepdim=True) for name, total in sums.items()},
        "mean feature of each position": sums,
    }
    cosines = {predictor: {name: [] for name in sums} for predictor in (*constants, *students)}
    for image, valid, unit_targets in map(read_sample, held_out):
        predictions = dict(constants)
        for predictor, student in students.items():
            dense, (context,) = student(student.normalise(image[None]))
            predictions[predictor] = {"dino": context[0], "clip": dense[0]}
        for predictor, predicted in predictions.items():
            for name, target in unit_targets.items():
                values = (normalize(predicted[name], dim=-1) * target).sum(-1)
                cosines[predictor][name].append(values[valid].mean())
    return {
        p: {name: torch.stack(values) for name, values in row.items()} for p, row in cosines.items()
    }


@app.command("speed")
def print_speed(grid: int = 16, batch: int = 4, rounds: int = 5) -> None:
    recipe = load_recipe("mpvit", {"view.grid": grid}, random_weights=True)
    rates = measure_throughput(recipe, list(MODEL_CONFIGS), batch, rounds)
    print(f"Images per second at grid {grid}, batch {batch}, {torch.get_num_threads()} threads")
    rows = [[name, *(f"{rate:.1f}" for rate in row.values())] for name, row in rates.items()]
    print_table([["student", *rates[recipe.student.model]], *rows])


@app.command("imitation")
def print_imitation(cache: Path, run: Path) -> None:
    cosines, rows = compute_held_out_cosines(cache, run), []
    for predictor, row in cosines.items():
        means = (f"{x.mean():.3f} ± {1.96 * x.std() / len(x) ** 0.5:.3f}" for x in row.values())
        wins = (f"{(cosines['trained'][n] > x).sum()} of {len(x)}" for n, x in row.items())
        rows.append([predictor, *means, *wins])
    print_table([["predictor", "dino", "clip", "run wins, dino", "run wins, clip"], *rows])


if __name__ == "__main__":
    app()
