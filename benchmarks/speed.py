"""Time every stage against the stock pipeline, with full-size architectures and random weights.

The sides alternate, each in a new process to isolate its peak memory. Every model of both
sides runs in one precision. On a GPU ours is compiled, as it would be in a study of full length.
"""

import json
import multiprocessing
import platform
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch
import typer
from PIL import Image

from attncache import load_recipe
from attncache.cli.printing import print_table
from attncache.core.settings import Recipe
from attncache.data.regions import RegionSampler
from attncache.runtime.device import resolve_device, resolve_dtype
from attncache.runtime.huge_pages import enable_huge_pages
from attncache.runtime.prefetch import resolve_worker_count
from attncache.workflows.demo.run import list_bundled_images
from benchmarks.stages import Timing, measure_matmul_flops, time_extraction, time_training

SOURCES = ("sam", "sd", "ijepa", "none")
EPOCHS = 6
REGION_COUNT, CELL_COUNT = 12, 71
"""Regions per sample (the mean is 13), and the mean number of distinct cells in six samples."""
SIZES = ((640, 480), (640, 427), (480, 640), (640, 480), (640, 428))
"""The most common sizes in COCO."""
PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

Rows = dict[str, dict[str, Timing]]
"""The timing of each stage and side."""


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure_stages(
    recipe: Recipe,
    sources: Sequence[str],
    batches: int,
    scratch: Path,
    run: Callable[..., Any],
    live: bool = True,
) -> Rows:
    """Time `batches` batches per row, after a warm-up. `run` calls each stage.

    Without `live`, only our extraction and cached steps run.
    """
    images = write_images(recipe, (batches + 1) * recipe.train.batch_size, scratch / "images")
    ours = load_recipe(recipe, {"train.steps": batches + 2})
    # More steps than the loader prefetches during the warm-up, so that data waits are measured.
    cached = load_recipe(ours, {"train.steps": batches + 2 + 3 * resolve_worker_count(None)})
    stock = load_recipe(ours, {"train.compile": False, "extract.compile": False})
    cache, rows = scratch / "cache", {}
    for name in (
        *recipe.list_shared_teachers(),
        *(source for source in sources if source != "none"),
    ):
        rows[f"extract {name}"] = row = {
            "ours": run(time_extraction, name, images, cache, ours, False)
        }
        if live and name != "activations":  # the stock pipeline computes those in every step
            row["stock"] = run(time_extraction, name, images, scratch / "stock", stock, True)
    for name in sources:
        sides = {"ours": (cache, cached), "stock": (images, stock), "our --live": (images, ours)}
        rows[f"train {name}"] = {
            side: run(
                time_training, name, data, scratch / f"{side} {name}", side_recipe, side == "stock"
            )
            for side, (data, side_recipe) in sides.items()
            if side == "ours" or (live and (side == "stock" or name == sources[0]))
        }
    return rows


def estimate_study_cost(rows: Rows) -> dict[str, Any]:
    """Compute the speed-up and break-even epochs of `EPOCHS` epochs per source from `rows`."""
    cost = {stage: {side: t.median for side, t in sides.items()} for stage, sides in rows.items()}
    experiments = {
        s.removeprefix("train "): sides for s, sides in cost.items() if s.startswith("train")
    }

    def sum_extraction(*sources: str) -> float:
        others = {f"extract {name}" for name in experiments if name not in sources}
        stages = [stage for stage in cost if stage.startswith("extract") and stage not in others]
        return sum(cost[stage]["ours"] for stage in stages)

    ours = sum_extraction(*experiments) + EPOCHS * sum(
        experiment["ours"] for experiment in experiments.values()
    )
    saved = {
        name: experiment["stock"] - experiment["ours"] for name, experiment in experiments.items()
    }
    return {
        "speed_up": EPOCHS * sum(experiment["stock"] for experiment in experiments.values()) / ours,
        "break_even_epochs": {name: sum_extraction(name) / saved[name] for name in experiments}
        | {"all arms": sum_extraction(*experiments) / sum(saved.values())},
    }


def build_table(rows: Rows, rate: float) -> list[list[str]]:
    lines = [["stage", "side", "s/image", "range", "speed-up", "peak GB", "of rate", "data wait"]]
    for stage, sides in rows.items():
        for side, timing in sides.items():
            utilisation = timing.operations / timing.median / rate
            lines.append(
                [
                    *(stage, side, f"{timing.median:.3g}"),
                    f"{min(timing.seconds):.3g}-{max(timing.seconds):.3g}",
                    f"{sides['stock'].median / timing.median:.2f}x" if "stock" in sides else "",
                    f"{timing.peak_bytes / 1e9:.1f}",
                    f"{utilisation:.0%}" if utilisation else "",
                    "" if timing.loss is None else f"{timing.data_wait_share:.2%}",
                ]
            )
    return lines


def build_benchmark_recipe(name: str, precision: str, batch: int, compile: bool) -> Recipe:
    teachers = load_recipe(name).teachers
    settings: dict[str, Any] = {f"teachers.{teacher}.precision": precision for teacher in teachers}
    settings |= {"train.precision": precision, "train.batch_size": batch, "train.epochs": EPOCHS}
    settings |= {"train.log_every": 1, "train.warmup_steps": 1}
    settings |= {"train.compile": compile, "extract.compile": compile}
    return load_recipe(name, settings, random_weights=True)


def main(
    recipe: list[str] = ["b16-35-fast"],  # noqa: B006
    beside: str = "b16-35",
    source: list[str] = list(SOURCES),  # noqa: B006
    precision: str = "auto",
    batch_size: int | None = None,
    batches: int | None = None,
    baseline: bool = True,
    compile: bool | None = None,
    out: Path | None = None,
) -> None:
    """The batch is 1 on a CPU and 16 on a GPU, and the precision is training's default.

    Of the recipe `beside`, only our cached step without a source is timed. "" skips it.
    """
    enable_huge_pages()  # as the command does, and for both sides
    device = resolve_device()
    dtype, on_gpu = resolve_dtype(precision, device), device.type == "cuda"
    batch = batch_size or (16 if on_gpu else 1)
    batches = batches or (8 if on_gpu else 3)
    # With a few images of several shapes, a CPU would still be compiling in the timed steps.
    compile = on_gpu if compile is None else compile
    result: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "precision": PRECISIONS[dtype],
        "batch": batch,
        "compiled": compile,
    }
    print(", ".join(f"{key} {value}" for key, value in result.items()))
    plans = dict.fromkeys(recipe, (source, baseline))
    if beside:
        plans.setdefault(beside, (["none"], False))
    for name, (sources, live) in plans.items():
        settings = build_benchmark_recipe(name, PRECISIONS[dtype], batch, compile)
        rate = measure_matmul_flops(dtype)
        with tempfile.TemporaryDirectory() as scratch:
            rows = measure_stages(
                settings, sources, batches, Path(scratch), run_in_subprocess, live
            )
        rate = max(rate, measure_matmul_flops(dtype))
        study = estimate_study_cost(rows) if live else None
        print(f"\n{name}, with a matrix rate of {rate / 1e9:.0f} GFLOP/s")
        print_table(build_table(rows, rate))
        if study:
            break_even = ", ".join(
                f"{key} {n:.1f}" for key, n in study["break_even_epochs"].items()
            )
            print(f"{len(source)} runs of {EPOCHS} epochs and extraction: {study['speed_up']:.2f}x")
            print(f"Break-even epochs: {break_even}", flush=True)
        result[name] = {"matrix_rate": rate, "stages": rows, "study": study}
        if out:
            out.write_text(json.dumps(result, indent=1, default=asdict))


def write_images(recipe: Recipe, image_count: int, directory: Path) -> list[Path]:
    """Write `image_count` images with ids that sample a typical number of regions."""
    crops: Any = recipe.teachers["crops"]
    regions = RegionSampler(crops["seed"], crops["max_regions"])

    def is_typical_id(name: str) -> bool:
        is_typical = all(len(regions.sample_cells(name, epoch)) == REGION_COUNT for epoch in (0, 1))
        return is_typical and abs(len(regions.list_unique_cells(name, EPOCHS)) - CELL_COUNT) <= 2

    directory.mkdir()
    names = islice(filter(is_typical_id, (f"{index:07}.jpg" for index in count())), image_count)
    paths = [directory / name for name in names]
    for path, source, size in zip(paths, cycle(list_bundled_images()), cycle(SIZES)):
        Image.open(source).convert("RGB").resize(size).save(path)
    return paths


if __name__ == "__main__":
    typer.run(main)
