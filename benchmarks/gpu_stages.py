"""The measuring stages of `gpu_check`, which runs each in a new process, on random weights."""

import fcntl
import json
import logging
import os
import platform
import shutil
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import profiler

from attncache import evaluate, extract_cache, load_recipe, train_student
from attncache.core.recipe import parse_overrides
from attncache.core.settings import DEFAULT_SHARD_SIZE, Recipe
from attncache.runtime.huge_pages import enable_huge_pages
from benchmarks.gpu_check import PROFILE_FILE, StageOptions, update_results
from benchmarks.speed import run_in_subprocess, write_images
from benchmarks.stages import Timing, time_extraction, time_training
from benchmarks.synthetic import list_images

TINY_RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "quick": ("quick-tiny", {}),
    "b16-35": ("tiny", {}),
    "b16-35-fast": (
        "tiny",
        {"view.padding": False, "teachers.activations.trained_blocks": 2, "train.blocks": 2},
    ),
}
STEPS_PER_LOG_LINE = 8
EPOCHS = {"eager": 2, "compiled": 6}
EVALUATION_IMAGE_COUNT, CLASS_COUNT = 32, 21
STOCK_BATCH_COUNT = 10


class Stage:
    """One stage's inputs, and the measurements that several stages share."""

    def __init__(self, options: StageOptions) -> None:
        self.options = options
        self.output_directory = Path(options.output_directory)
        self.scratch = Path(options.scratch_directory)
        self.cache_path = self.scratch / "cache"
        self.failed = False
        if options.image_directory:
            self.images = list_images(Path(options.image_directory), options.image_count)
        else:
            self.images = write_images(load_recipe(), options.image_count, self.scratch / "images")

    def build_recipe(self, name: str, settings: dict[str, Any] | None = None) -> Recipe:
        """The recipe `name` with random weights, `settings`, and then the user's overrides."""
        name, tiny_settings = TINY_RECIPES[name] if self.options.tiny else (name, {})
        overrides = dict(parse_overrides(self.options.overrides))
        return load_recipe(name, tiny_settings | (settings or {}) | overrides, random_weights=True)

    def record_result(self, name: str, value: Any) -> None:
        update_results(self.output_directory, self.options.stage, {name: value})

    @contextmanager
    def record_errors(self, name: str) -> Iterator[None]:
        """Record an exception under `name`, so that the next measurement still runs."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record_result(f"{name}_error", repr(error)[:500])
            self.failed = True

    def measure_extraction(self, recipe: Recipe, sources: list[str]) -> None:
        """The rate is over the shards after the first, whose time includes the start-up."""
        start, image_count = time.time(), len(self.images)
        cache = extract_cache(
            self.images,
            self.cache_path,
            recipe=recipe,
            teachers=[*recipe.list_shared_teachers(), *sources],
            shard_size=min(DEFAULT_SHARD_SIZE, image_count // 2),
        )
        seconds = time.time() - start
        commit_times = sorted(path.stat().st_mtime for path in self.cache_path.glob("dino/c.*"))
        rate = (image_count - len(cache.shard_ids[0])) / (commit_times[-1] - commit_times[0])
        result = {
            "images": image_count,
            "images_per_s": rate,
            "startup_seconds": seconds - image_count / rate,
            "seconds": seconds,
            "teacher_seconds_per_image": {
                name: cache.get_extraction_seconds(name) for name in cache.fields
            },
        }
        self.record_result("extract", result)

    def measure_training(self, recipe_name: str, source: str, mode: str) -> None:
        """Train in `mode`, a key of `EPOCHS`. The result is rewritten after every log line."""
        settings = {"train.compile": mode == "compiled", "train.epochs": EPOCHS[mode]}
        recipe = self.build_recipe(recipe_name, settings | {"train.log_every": STEPS_PER_LOG_LINE})
        lines: list[dict[str, float]] = []
        start = time.perf_counter()

        def record_line(line: dict[str, float]) -> None:
            lines.append(line)
            summary = summarise_training(
                lines, recipe.train.batch_size, time.perf_counter() - start
            )
            self.record_result(f"train_{mode}", summary | {"compile": recipe.train.compile})

        with self.record_errors(f"train_{mode}"):
            run = self.scratch / mode
            train_student(self.cache_path, run, source=source, recipe=recipe, on_log=record_line)

    def measure_evaluation(self, run: Path) -> None:
        """On arbitrary masks, since random weights have no score to check."""
        data = self.scratch / "data"
        for name in ("images", "masks"):
            (data / name).mkdir(parents=True)
        (data / "classes.txt").write_text("".join(f"class {n}\n" for n in range(CLASS_COUNT)))
        for index, path in enumerate(self.images[:EVALUATION_IMAGE_COUNT]):
            shutil.copy(path, data / "images" / f"{index}{path.suffix}")
            labels = np.random.default_rng(index).integers(CLASS_COUNT, size=(2, 2), dtype=np.uint8)
            mask = Image.fromarray(labels).resize(read_size(path), Image.Resampling.NEAREST)
            mask.save(data / "masks" / f"{index}.png")
        start, protocol = time.perf_counter(), "single" if self.options.tiny else None
        result = evaluate(run, benchmark="folder", data=data, protocol=protocol)
        rates = {"images": result.images, "images_per_s": result.images / result.seconds}
        self.record_result("eval", rates | {"seconds": time.perf_counter() - start})


def summarise_training(
    lines: list[dict[str, float]], batch_size: int, seconds: float
) -> dict[str, Any]:
    """Split the `seconds` of a run with these lines of metrics.jsonl into their parts.

    The steady-state rate is the median over the second half of the lines. The warm-up is what the
    steps took beyond that rate: compilation, graph capture and the first epoch's reads.
    """
    steps = [0, *(line["step"] for line in lines)]
    periods = [
        (line["step"] - previous) * batch_size / line["images_per_s"]
        for previous, line in zip(steps, lines, strict=False)
    ]
    half = len(lines) // 2
    rate = median(line["images_per_s"] for line in lines[half:])
    return {
        "steps": steps[-1],
        "images_per_s": rate,
        "startup_seconds": seconds - sum(periods),
        "warmup_seconds": sum(periods) - steps[-1] * batch_size / rate,
        "data_wait_share": sum(line["data_wait_s"] for line in lines[half:]) / sum(periods[half:]),
        "first_and_last_loss": [lines[0]["loss"], lines[-1]["loss"]],
        "seconds_at_each_line": " ".join(f"{elapsed:.2f}" for elapsed in accumulate(periods)),
    }


def read_size(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.size


def measure_quick(stage: Stage) -> None:
    """Compiled training is last, so that a timeout in compilation loses nothing else."""
    stage.measure_extraction(stage.build_recipe("quick"), [])
    stage.measure_training("quick", "none", "eager")
    with stage.record_errors("eval"):
        stage.measure_evaluation(stage.scratch / "eager")
    stage.measure_training("quick", "none", "compiled")


def measure_fast(stage: Stage) -> None:
    stage.measure_extraction(stage.build_recipe("b16-35-fast"), ["sam"])
    for mode in EPOCHS:
        stage.measure_training("b16-35-fast", "sam", mode)


def measure_live(stage: Stage) -> None:
    """The stock pipeline, with DINOv2, the region crops and SAM in every step."""
    settings = {"train.steps": STOCK_BATCH_COUNT, "train.log_every": 1}
    recipe = stage.build_recipe("b16-35-fast", settings)
    recipe = load_recipe(recipe, {"train.compile": False, "extract.compile": False})
    timing = time_training("sam", stage.images, stage.scratch / "run", recipe, stock=True)
    stage.record_result("stock", summarise_timing(timing))


def measure_teachers(stage: Stage) -> None:
    """Both sides of every teacher are built in parallel, and then timed one at a time."""
    ours = stage.build_recipe("b16-35", {"train.batch_size": 8})
    recipes = {"ours": ours, "stock": load_recipe(ours, {"extract.compile": False})}
    images = stage.images[: STOCK_BATCH_COUNT * ours.train.batch_size]
    results: dict[str, dict[str, Any]] = defaultdict(dict)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        submit = partial(pool.submit, run_in_subprocess, time_exclusively, stage.scratch, images)
        futures = {
            submit(teacher, side, recipe): (teacher, side)
            for teacher in stage.options.teachers
            for side, recipe in recipes.items()
        }
        for future in as_completed(futures):
            teacher, side = futures[future]
            with stage.record_errors(f"{teacher}_{side}"):
                sides = results[teacher]
                sides[side] = summarise_timing(future.result())
                if len(sides) == len(recipes):
                    sides["speedup"] = (
                        sides["ours"]["images_per_s"] / sides["stock"]["images_per_s"]
                    )
                stage.record_result(teacher, sides)


def time_exclusively(
    scratch: Path, images: list[Path], teacher: str, side: str, recipe: Recipe
) -> Timing:
    """Hold a shared lock while building, and an exclusive one until this process exits."""
    lock = os.open(scratch / "lock", os.O_CREAT | os.O_RDWR)
    fcntl.flock(lock, fcntl.LOCK_SH)
    acquire = partial(fcntl.flock, lock, fcntl.LOCK_EX)
    cache_path = scratch / f"{teacher}-{side}"
    return time_extraction(teacher, images, cache_path, recipe, side == "stock", acquire)


def summarise_timing(timing: Timing) -> dict[str, float]:
    return {"images_per_s": 1 / timing.median, "peak_gb": timing.peak_bytes / 1e9}


def profile_training(stage: Stage) -> None:
    """Profile `quick` on the most common image size, which needs only one compilation."""
    by_size = defaultdict(list)
    for path in stage.images:
        by_size[read_size(path)].append(path)
    skipped_lines = 3
    settings = {"train.compile": True, "train.log_every": STEPS_PER_LOG_LINE}
    settings["train.steps"] = (skipped_lines + 2) * STEPS_PER_LOG_LINE
    recipe = stage.build_recipe("quick", settings)
    images = max(by_size.values(), key=len)[: 8 * recipe.train.batch_size]
    extract_cache(images, stage.cache_path, recipe=recipe)

    schedule = profiler.schedule(wait=skipped_lines - 1, warmup=1, active=1, repeat=1)
    with profiler.profile(schedule=schedule) as profile:
        run = stage.scratch / "run"
        train_student(
            stage.cache_path, run, source="none", recipe=recipe, on_log=lambda _: profile.step()
        )
    averages = profile.key_averages()
    tables = [
        f"{recipe.train.log_every} steps of {recipe.train.batch_size} images, by {key}\n"
        + averages.table(sort_by=key, row_limit=40, max_name_column_width=90)
        for key in ("self_device_time_total", "self_cpu_time_total")
    ]
    (stage.output_directory / PROFILE_FILE).write_text("\n".join(tables))


STAGES = {
    "quick": measure_quick,
    "fast": measure_fast,
    "live": measure_live,
    "teachers": measure_teachers,
    "profile": profile_training,
}


def main(options: StageOptions) -> None:
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not options.tiny:
        sys.exit("torch.cuda.is_available() is false. Use a GPU, or pass --tiny.")
    enable_huge_pages()  # as the command line does
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("attncache").setLevel(logging.INFO)
    environment = {
        "device": torch.cuda.get_device_name() if on_gpu else platform.machine(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "tiny": options.tiny,
        "overrides": options.overrides,
    }
    update_results(Path(options.output_directory), "environment", environment)
    stage = Stage(options)
    with stage.record_errors("stage"):
        STAGES[options.stage](stage)
    sys.exit(int(stage.failed))


if __name__ == "__main__":
    main(StageOptions(**json.loads(sys.argv[1])))
