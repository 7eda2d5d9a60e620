"""The measurements of `host_overhead`, for whichever attncache is on PYTHONPATH.

This module must also run against a baseline source tree, so it imports no other benchmark, and
looks up the internal names that differ between versions in `NAMES_IN_0_2`.
"""

import json
import random
import sys
import time
from collections.abc import Sequence
from functools import cache
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import attncache
from attncache import Cache, extract_cache, load_recipe, train_student
from attncache.data import sampler
from attncache.teachers import Teacher
from attncache.train.distil import cached
from attncache.train.trainer import Trainer

NAMES_IN_0_2 = {
    "BatchRequest": "Request",
    "CacheLoader": "CacheFeed",
    "finalize_batch": "finish",
    "get_loss_weights": "loss_weights",
    "list_shared_teachers": "shared_teachers",
    "prefetch_batches": "prefetched",
    "setup_model": "install",
    "train_step": "step",
}
SOURCES = {"quick": "none", "b16-35-fast": "sam"}
"""The recipes that are measured, each with its attention source."""
NARROW = {"embed_dim": 16, "num_heads": 2}
SMALL_GRID = 8
"""Makes the N × N arithmetic negligible too, while each aspect ratio still has its own grid."""
EXTRACTION_BATCH_SIZE, WORKER_COUNT = 8, 4
LOADER_EPOCHS = 3
REPLAYED_STEP_COUNT = 12
"""Of the steps with one micro-batch, and again of those with several."""


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that are not views, which is roughly a GPU's kernel launches."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def resolve_name(name: str) -> str:
    """Translate a key of `NAMES_IN_0_2` to its name in the imported source tree."""
    return name if hasattr(Trainer, "train_step") else NAMES_IN_0_2[name]


def get_attribute(owner: Any, name: str) -> Any:
    return getattr(owner, resolve_name(name))


def build_recipe(name: str, narrow: bool) -> Any:
    """With `narrow`, a student of full depth and width 16. Otherwise fields of their real sizes."""
    settings: dict[str, Any] = {
        "teachers.dino.options": {"depth": 1} | (NARROW if narrow else {}),
        "teachers.sam.options": NARROW | {"depth": 1},
        "train.precision": "fp32",
        "train.micro_batch": load_recipe(name).train.batch_size,  # a GPU's default
        "extract.compile": False,
        "extract.workers": WORKER_COUNT,
    }
    if name == "quick":
        settings |= {"teachers.clip.ensemble": False, "teachers.clip.attention": "csa"}
        settings |= {"teachers.clip.window_stride": 1}
    if narrow:
        settings |= {"student.options": NARROW | {"img_size": 32}, "student.projection": 16}
        settings |= {"view.grid": SMALL_GRID, "train.epochs": 1}
    else:
        settings |= {"student.options": {"depth": 2}, "student.attention": "csa"}
        settings |= {"teachers.activations.trained_blocks": 1, "train.blocks": 1}
    return load_recipe(name, settings, random_weights=True)


def extract_without_models(
    images: Sequence[Path], path: Path, recipe: Any, source: str, tokens: dict[str, Any]
) -> tuple[Cache, float]:
    """Extract with each teacher's forward pass, which a GPU would run, replaced by a lookup.

    Args:
        tokens: For some fields, real (T, C) values. The other fields get random values.

    Returns:
        The cache, and the CPU seconds of all threads since the last teacher was built.
    """
    call, setup_model, start = Teacher.__call__, get_attribute(Teacher, "setup_model"), 0.0

    @cache
    def get_output(name: str, kind: str, row_count: int, width: int) -> Tensor:
        nonlocal start
        before = time.thread_time()
        if kind == "attention":
            output = (2 * torch.randn(row_count, row_count)).softmax(-1)
        elif name in tokens:
            output = torch.from_numpy(np.resize(tokens[name], (row_count, width)))
        else:
            output = torch.randn(row_count, width)
        start += time.thread_time() - before
        return output.half()

    def look_up_outputs(teacher: Teacher, inputs: Sequence[Any]) -> Any:
        name, kind, shape = teacher.field.name, teacher.field.kind, teacher.field.shape
        if kind == "image":
            return call(teacher, inputs)
        if kind == "regions":
            return [get_output(name, kind, len(crops), shape[1]) for crops in inputs]
        row_count = shape[0] - recipe.view.grid**2 + inputs[0].grid.tokens
        return get_output(name, kind, row_count, shape[1]).expand(len(inputs), -1, -1)

    def restart_clock(teacher: Teacher, model: Any) -> None:
        nonlocal start
        setup_model(teacher, model)
        start = time.process_time()

    teachers = [*get_attribute(recipe, "list_shared_teachers")(), *({source} - {"none"})]
    methods: dict[str, Any] = {
        "__call__": look_up_outputs,
        resolve_name("setup_model"): restart_clock,
    }
    with patch.multiple(Teacher, **methods):
        extracted = extract_cache(
            images, path, recipe=recipe, teachers=teachers, batch_size=EXTRACTION_BATCH_SIZE
        )
    return extracted, time.process_time() - start


def measure_loader(extracted: Cache, recipe: Any, source: str) -> dict[str, float]:
    """CPU time of all threads, reading from the page cache. Batches are grouped as in training."""
    request_class = get_attribute(sampler, "BatchRequest")
    loader = get_attribute(cached, "CacheLoader")(extracted, source, torch.device("cpu"), recipe)
    shapes = {image_id: extracted.read("image", image_id).shape for image_id in extracted.ids}
    milliseconds = []
    for epoch in range(LOADER_EPOCHS):
        generator = random.Random(epoch)
        ids = generator.sample(list(shapes), len(shapes))
        if hasattr(recipe.train, "group_by_shape"):
            ids.sort(key=shapes.__getitem__)
        requests = [request_class(batch, epoch) for batch in batched(ids, recipe.train.batch_size)]
        generator.shuffle(requests)
        start = time.process_time()
        with get_attribute(loader, "prefetch_batches")(requests, WORKER_COUNT) as loaded:
            for _ in requests:
                get_attribute(loader, "finalize_batch")(next(loaded))
        milliseconds.append(1000 * (time.process_time() - start) / len(ids))
    return {
        "loader, MB per image": loader.bytes_per_image / 1e6,
        "loader, first epoch, ms per image": milliseconds[0],
        "loader, later epochs, ms per image": fmean(milliseconds[1:]),
    }


def capture_steps(
    extracted: Cache, run: Path, recipe: Any, source: str, **options: Any
) -> tuple[Trainer, list[Any]]:
    """Return the trainer and each step's batches, from a run whose steps compute nothing."""
    trainers, steps = [], []

    def record_step(trainer: Trainer, batches: Any, lr: float) -> Tensor:
        trainers.append(trainer)
        steps.append(batches)
        return torch.zeros(len(get_attribute(recipe, "get_loss_weights")()))

    with patch.object(Trainer, resolve_name("train_step"), record_step):
        train_student(extracted.path, run, source=source, recipe=recipe, **options)
    return trainers[0], steps


def time_step(trainer: Trainer, batches: Any) -> float:
    """The least CPU milliseconds of a few repetitions, the first of which is a warm-up."""
    train_step, seconds = get_attribute(trainer, "train_step"), []
    for _ in range(3):
        start = time.thread_time()
        train_step(batches, 0.0)
        seconds.append(time.thread_time() - start)
    return 1000 * min(seconds[1:])


def count_operators(trainer: Trainer, batches: Any) -> int:
    with OperatorCounter() as counter:
        get_attribute(trainer, "train_step")(batches, 0.0)
    return counter.count


def measure_steps(
    extracted: Cache, recipe: Any, source: str, scratch: Path, compile: bool
) -> dict[str, float]:
    """Means over one epoch, from a sample of its steps that is stratified by whether they split.

    Only a step of one micro-batch has the batch size that is compiled.
    """
    trainer, steps = capture_steps(
        extracted, scratch / "eager", recipe, source, overrides={"train.compile": False}
    )
    strata = [[step for step in steps if (len(step) > 1) == split] for split in (False, True)]
    unsplit, split = (random.Random(0).sample(s, min(len(s), REPLAYED_STEP_COUNT)) for s in strata)

    def compute_mean(measure: Any, trainer: Trainer, *samples: list[Any]) -> float:
        return sum(
            len(stratum) / len(steps) * fmean(measure(trainer, step) for step in sample)
            for stratum, sample in zip(strata, samples, strict=True)
            if sample
        )

    results = {
        "steps of one compiled micro-batch, %": 100 * len(strata[0]) / len(steps),
        "micro-batches per step": fmean(map(len, steps)),
        "eager step, ms": compute_mean(time_step, trainer, unsplit, split),
        "operators per image": compute_mean(count_operators, trainer, unsplit, split)
        / recipe.train.batch_size,
    }
    if compile:
        options = {"steps": 1, "overrides": {"train.compile": True}}
        trainer, _ = capture_steps(extracted, scratch / "compiled", recipe, source, **options)
        # A CPU compiles each grid, so one step stands for all that have one micro-batch.
        repeated = unsplit[:1] * len(unsplit)
        results["compiled step, ms"] = compute_mean(time_step, trainer, repeated, split)
    return results


def measure_recipe(
    name: str,
    images: Sequence[Path],
    sample_size: int,
    tokens: dict[str, Any],
    scratch: Path,
    compile: bool,
) -> dict[str, float]:
    """Steps are measured on all `images`; extraction and the loader on `sample_size` of them."""
    source, recipe = SOURCES[name], build_recipe(name, narrow=True)
    extracted, _ = extract_without_models(images, scratch / "narrow", recipe, source, {})
    results = measure_steps(extracted, recipe, source, scratch, compile)

    sample, recipe = images[:sample_size], build_recipe(name, narrow=False)
    extracted, seconds = extract_without_models(sample, scratch / "wide", recipe, source, tokens)
    results["extraction, ms per image"] = 1000 * seconds / len(sample)
    return results | measure_loader(extracted, recipe, source)


def main(scratch: Path) -> None:
    """Read request.json and tokens.npz in `scratch`, and write results.json there."""
    request = json.loads((scratch / "request.json").read_text())
    if not Path(attncache.__file__).is_relative_to(request["source_tree"]):
        sys.exit(f"Imported {attncache.__file__}, expected a file in {request['source_tree']}.")
    images, tokens = list(map(Path, request["images"])), dict(np.load(scratch / "tokens.npz"))
    results = measure_recipe(
        request["recipe"], images, request["sample_size"], tokens, scratch, request["compile"]
    )
    (scratch / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
