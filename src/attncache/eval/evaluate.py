"""`attncache eval`: score a run, an untrained student, or saved predictions."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict, Unpack, overload

from attncache.core.config import Precision
from attncache.core.errors import AttncacheError
from attncache.core.io.paths import is_file
from attncache.core.recipe import Overrides, RecipeLike
from attncache.data.labelled.classes import ClassesLike
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.eval import result as result_files
from attncache.eval.benchmark_options import pair_benchmarks
from attncache.eval.evaluator import Evaluator, score_student
from attncache.eval.result import EvalResult
from attncache.inference.addons import resolve_student_source
from attncache.inference.settings import (
    EvalSettings,
    StudentSource,
    get_mask_orientation,
    split_overrides,
)
from attncache.runs.load import TrainedStudent
from attncache.runs.serialization import find_saved_model
from attncache.runtime.device import log_device, resolve_device
from attncache.runtime.distributed import DistributedContext


class EvaluateOptions(TypedDict, total=False):
    """The optional arguments of `evaluate`, for its overloads."""

    untrained: RecipeLike
    predictions: str | Path | None
    protocol: str | None
    overrides: Overrides
    classes: ClassesLike | None
    examples: str | Path | None
    split: str
    limit: int | None
    labelled_only: bool
    blend: float | None
    original: str | Path | None
    recipe: RecipeLike
    segfix: str | Path | None
    primer: str | Path | None
    noise: Sequence[float]
    prune: str | None
    precision: Precision
    out: str | Path | None
    device: str | None


@overload
def evaluate(
    run: str | Path | None = None,
    *,
    benchmark: str,
    data: str | Path,
    **options: Unpack[EvaluateOptions],
) -> EvalResult: ...


@overload
def evaluate(
    run: str | Path | None = None,
    *,
    benchmark: list[str] | tuple[str, ...],
    data: str | Path | Sequence[str | Path],
    **options: Unpack[EvaluateOptions],
) -> list[EvalResult]: ...


def evaluate(
    run: str | Path | None = None,
    *,
    benchmark: str | Sequence[str],
    data: str | Path | Sequence[str | Path],
    untrained: RecipeLike = None,
    predictions: str | Path | None = None,
    protocol: str | None = None,
    overrides: Overrides = (),
    classes: ClassesLike | None = None,
    examples: str | Path | None = None,
    split: str = "val",
    limit: int | None = None,
    labelled_only: bool = False,
    blend: float | None = None,
    original: str | Path | None = None,
    recipe: RecipeLike = None,
    segfix: str | Path | None = None,
    primer: str | Path | None = None,
    noise: Sequence[float] = (),
    prune: str | None = None,
    precision: Precision = "fp32",
    out: str | Path | None = None,
    device: str | None = None,
) -> EvalResult | list[EvalResult]:
    """Score one of `run`, `untrained` and `predictions` on one benchmark or several.

    Args:
        run: Anything that `load_student` takes, with its `blend`, `original` and `recipe`.
        untrained: A recipe, whose student is scored as it is before training.
        predictions: A directory with an index PNG per image, named by its stem. A `classes.txt`
            in or beside it names the masks' values.
        benchmark: A name, or a list of names, which gives a list of results. Images common to
            several benchmarks are encoded once.
        data: The dataset directory, as downloaded: one for all benchmarks, or one for each.
        protocol: `declip` (the default), `proxyclip`, `clearclip` or `single`. All of them score
            `predictions` alike.
        overrides: `protocol.*` and `segfix.*` values, and `student.attention`; for `untrained`, any
            of its recipe.
        classes: Class names that replace the benchmark's.
        examples: Embed classes from crops instead of text: a dataset with a training split, or a
            directory with one subdirectory of images per class.
        labelled_only: Skip images without a mask, instead of failing.
        segfix: Refine by a SegFix run, a cache with offsets, or a directory of .mat offsets.
        primer: Prime with each image's ground-truth classes. Alone, it loads its base student.
        noise: With a primer, also score at these standard deviations of pixel noise.
        prune: How a primer's table prunes: `logits` (the default) or `relabel`.
        out: The result file. By default a run's result is saved in its `eval` directory.
            For a list of benchmarks, a directory that receives `BENCHMARK-PROTOCOL_ID.json` files.
    """
    sections, recipe_overrides = split_overrides(overrides, "protocol", "segfix")
    source = StudentSource(run, untrained, blend, original, recipe, recipe_overrides)
    settings = EvalSettings(
        protocol, sections, examples, precision, segfix, primer, prune=prune, noise=noise
    )
    _check_options(source, settings, predictions is not None)
    is_list = not isinstance(benchmark, str)
    pairs = pair_benchmarks([benchmark] if isinstance(benchmark, str) else benchmark, data)
    if not pairs:
        raise AttncacheError("`benchmark` is an empty list; expected at least one name.")
    out, is_directory = None if out is None else Path(out).expanduser(), is_list
    if out and is_list and (out.suffix.lower() == ".json" or is_file(out)):
        raise AttncacheError(f"With several benchmarks --out must be a directory, got file {out}.")
    load = partial(SegmentationDataset, classes=classes, limit=limit, labelled_only=labelled_only)
    datasets = [load(name, root, split) for name, root in pairs]
    distributed = DistributedContext(resolve_device(device))
    evaluators = [Evaluator(dataset, settings, distributed) for dataset in datasets]
    if predictions is None:
        source = resolve_student_source(evaluators[0].addons, source)
        student = source.load_student()
        if out is None:
            out, is_directory = _get_results_directory(source.run), True
        scored = score_student(student, evaluators)
    else:
        student, directory = None, Path(predictions).expanduser()
        orientation = get_mask_orientation(recipe_overrides)
        scored = ((item, item.score_masks(directory, orientation)) for item in evaluators)
    paths, results = _resolve_output_paths(evaluators, student, out, is_directory), {}
    if student or evaluators[0].addons:
        log_device(distributed.device, evaluators[0].dtype)
    for evaluator, (*_, result) in scored:  # lazy, so scoring starts after the paths are checked
        results[evaluator] = result
        if evaluator in paths:
            distributed.run_on_rank_zero(partial(result.save_json, paths[evaluator]))
    return [results[evaluator] for evaluator in evaluators] if is_list else results[evaluators[0]]


def _check_options(source: StudentSource, settings: EvalSettings, has_predictions: bool) -> None:
    input_count = sum([source.run is not None, source.untrained is not None, has_predictions])
    if input_count > 1 or (input_count == 0 and settings.primer is None):
        raise AttncacheError("Pass exactly one of RUN, --untrained RECIPE and --predictions DIR.")
    if settings.primer is None and (settings.noise or settings.prune):
        raise AttncacheError("--noise and --prune require --primer.")
    if not has_predictions:
        return
    if settings.primer is not None:
        raise AttncacheError("--primer requires a student, so it cannot take --predictions.")
    student_options = {
        "--examples": settings.examples,
        "--blend": source.blend,
        "--original": source.original,
        "--recipe": source.recipe,
    }
    for key, value in settings.get_section("protocol").items():
        if key != "boundary_pixels":
            student_options[f"--set protocol.{key}"] = value
    for option, value in student_options.items():
        if value is not None:
            raise AttncacheError(f"{option} does not apply to --predictions. Remove it.")


def _resolve_output_paths(
    evaluators: list[Evaluator], student: TrainedStudent | None, out: Path | None, is_dir: bool
) -> dict[Evaluator, Path]:
    """Return writable result paths: `out` itself, or files in that directory if `is_dir`."""
    if out is None:
        return {}
    paths, model = {}, student.get_provenance() if student else {}
    for evaluator in evaluators:
        conditions = evaluator.list_conditions(student)[-1]
        path = paths[evaluator] = (
            out / result_files.format_result_name(conditions) if is_dir else out
        )
        check = partial(result_files.check_result_writable, path, conditions, model)
        evaluator.distributed.run_on_rank_zero(check)
    return paths


def _get_results_directory(run: str | Path | None) -> Path | None:
    """Return the default output directory, if `run` is a writable run directory."""
    if run is None:
        return None
    run = Path(run).expanduser()
    is_writable = run.is_dir() and find_saved_model(run) and os.access(run, os.W_OK)
    return run / result_files.RESULTS_DIRECTORY if is_writable else None
