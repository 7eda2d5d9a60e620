"""`attncache ablate`: train and evaluate one experiment per source and sweep point."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from attncache.cache.reader import Cache
from attncache.cache.storage.staging import DEFAULT_MAX_SIZE, LocalShardCache
from attncache.cache.storage.store import Location
from attncache.core.config import Precision, flatten_dict, format_config_diff
from attncache.core.errors import AttncacheError
from attncache.core.io.hashing import hash_json
from attncache.core.io.paths import exists
from attncache.core.recipe import Overrides, RecipeLike, load_recipe, parse_overrides
from attncache.core.settings import BLUR_SOURCE, NO_SOURCE, Recipe
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.eval.evaluator import Evaluator, score_student
from attncache.eval.result import get_result_path, read_result
from attncache.inference.settings import EvalSettings, split_overrides
from attncache.models.student import supports_calibration
from attncache.reports import experiments as reporting
from attncache.reports.experiments import CALIBRATED, UNTRAINED, Settings, affects_source
from attncache.runs.load import TrainedStudent, load_student, untrained_student
from attncache.runs.run_directory import FinishedRun, find_runs, read_run_identity
from attncache.runtime.device import resolve_device
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.job_queue import run_jobs
from attncache.runtime.ranks import run_as_lone_rank
from attncache.runtime.signals import raise_if_stop_requested
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.compatibility import align_recipe_with_cache
from attncache.train.distil.field_memory import retry_on_device_oom
from attncache.train.distil.task import build_run_identity, run_distillation
from attncache.train.fit import build_train_overrides
from attncache.train.schedule import restore_recorded_defaults
from attncache.workflows.sweep import Sweep, Vary, expand_sweep, parse_sweep

_RUN_LENGTH_KEYS = {"train.epochs", "train.steps", "train.batch_size", "train.holdout"}
"""The settings that determine the default `train.warmup_steps`."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ablation:
    """The run directories and result files of an ablation."""

    runs: list[str]
    results: list[str]


@dataclass(frozen=True)
class _Experiment:
    """A source with one combination of the varied settings that can affect it."""

    source: str
    varied: Settings
    recipe: Recipe
    loader: CacheLoader
    identity: dict[str, Any]

    def get_directory(self, out: Path, seed: int) -> Path:
        levels = (quote(text, safe="=") for text in reporting.format_assignments(self.varied))
        return out.joinpath(self.source, *levels, f"seed-{seed}")


def ablate(
    cache: Location,
    out: str | Path,
    *,
    sources: Sequence[str] = (),
    vary: Vary = (),
    repeats: int = 1,
    benchmarks: Sequence[tuple[str, str | Path]] = (),
    protocol: str | None = None,
    examples: str | Path | None = None,
    split: str = "val",
    limit: int | None = None,
    labelled_only: bool = False,
    segfix: str | Path | None = None,
    precision: Precision = "fp32",
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    holdout: int | None = None,
    stage: str | Path | None = None,
    stage_size: int | str = DEFAULT_MAX_SIZE,
    device: str | None = None,
) -> Ablation:
    """Train each source into `out/SOURCE/seed-N`, and evaluate the runs and the untrained student.

    Finished work is skipped, and interrupted work resumes. The other arguments are those of
    `train_student` and `evaluate`. With several ranks, each run is trained and evaluated by a
    single rank, with the same result as in a single process.

    Args:
        sources: By default `none`, `blur` and all cached attention.
        vary: Settings to sweep, as in `{"loss.refine_weight": [0.3, 1]}`; several make a grid. Runs
            go to `out/SOURCE/KEY=VALUE/seed-N`. A source that a setting cannot affect runs once.
        repeats: Runs per experiment, with seeds that count up from `train.seed`.
        benchmarks: Pairs of a benchmark name and its data directory.
        precision: The evaluation precision. Training uses `train.precision`.
    """
    if repeats < 1:
        raise AttncacheError(f"--repeats must be at least 1, got {repeats}.")
    overrides = dict(parse_overrides(overrides))
    options = build_train_overrides(steps, batch_size, micro_batch, holdout)
    explicit_keys = {key for key, value in options.items() if value is not None}
    sweep = parse_sweep(vary, fixed_keys=explicit_keys | overrides.keys())
    eval_sweep = {key: sweep.pop(key) for key in list(sweep) if key.startswith("protocol.")}
    blends = sweep.pop("student.blend", [])
    sections, recipe_overrides = split_overrides(overrides, "protocol", "segfix")
    eval_options = [protocol, examples, limit, labelled_only, segfix, eval_sweep, blends]
    eval_options += [*sections.values(), split != "val", precision != "fp32"]
    if not benchmarks and any(eval_options):
        raise AttncacheError("Evaluation options require --benchmark and --data.")

    out, reader = Path(out).expanduser(), Cache(cache)
    context = DistributedContext(resolve_device(device))
    base = load_recipe(recipe, recipe_overrides, base=reader.recipe, options=options)
    base = align_recipe_with_cache(reader, base)
    shard_cache = None if stage is None else LocalShardCache(Path(stage).expanduser(), stage_size)
    names = [name.lower() for name in sources] or [NO_SOURCE, BLUR_SOURCE, *reader.sources]
    blends = [load_recipe(base, {"student.blend": blend}).student.blend for blend in blends]
    finished = context.run_on_rank_zero(lambda: find_runs(out))
    recorded = context.run_on_rank_zero(lambda: _find_recorded_identity(out, names, finished))
    if not _RUN_LENGTH_KEYS.isdisjoint(sweep):
        recorded = {key: value for key, value in recorded.items() if key != "train.warmup_steps"}
    base = restore_recorded_defaults(base, recorded)
    settings = EvalSettings(protocol, sections, examples, precision, segfix)
    with run_as_lone_rank():  # loaders and evaluators read the world size when they are built
        experiments = _plan_experiments(reader, base, names, sweep, shard_cache, context.device)
        for experiment in experiments:
            _check_comparable(finished, experiment, set(sweep))
        evaluators, local_context = [], DistributedContext(context.device)
        for name, root in benchmarks:
            data = SegmentationDataset(name, root, split, limit=limit, labelled_only=labelled_only)
            for point in expand_sweep(eval_sweep):
                sections, _ = split_overrides(overrides | point, "protocol", "segfix")
                settings = replace(settings, section_overrides=sections)
                evaluators.append(Evaluator(data, settings, local_context))

    def score_baseline(recipe: Recipe, blend: float | None) -> list[str]:
        load = partial(untrained_student, recipe, blend)
        return retry_on_device_oom(partial(_run_evaluators, evaluators, load, out / UNTRAINED))

    def run_experiment(experiment: _Experiment, seed: int, path: Path, is_done: bool) -> list[str]:
        if not is_done:
            if context.world_size > 1:
                logger.info("Rank %d trains %s.", context.rank, path)
            seeded = load_recipe(experiment.recipe, {"train.seed": seed})
            loader = experiment.loader
            run_distillation(loader, seeded, loader.source, path, has_followup_work=True)
        results = []
        for blend in (blends or [None]) if evaluators else ():
            load = partial(load_student, path, blend=blend, original=base.student.weights)
            results += retry_on_device_oom(partial(_run_evaluators, evaluators, load, path))
        return results

    # Baselines run first, so that invalid benchmark data fails before any training.
    baselines = _list_baseline_recipes(base, experiments) if evaluators else []
    jobs = [partial(score_baseline, *pair) for pair in product(baselines, blends or [None])]
    finished_paths = {(_hash_experiment(r.summary.identity), r.seed): r.path for r in finished}
    runs = []
    for seed, experiment in product(range(base.train.seed, base.train.seed + repeats), experiments):
        key = _hash_experiment(experiment.identity), seed  # also finds runs that `train` wrote
        directory = finished_paths.get(key) or experiment.get_directory(out, seed)
        jobs.append(partial(run_experiment, experiment, seed, directory, key in finished_paths))
        runs.append(str(directory))
    conditions = [evaluator.list_conditions(None) for evaluator in evaluators]
    _check_same_plan(context, [[e.identity for e in experiments], conditions, len(jobs)])
    if context.rank == 0 and len(jobs) < context.world_size:
        logger.warning(
            "Only %d of %d ranks have work, since each run uses one. To train one run on several "
            "ranks, use `attncache train`.",
            *(len(jobs), context.world_size),
        )
    result_paths = chain.from_iterable(run_jobs(jobs, context, out))
    return Ablation(runs, list(dict.fromkeys(result_paths)))


def _find_recorded_identity(
    out: Path, sources: Sequence[str], finished: Sequence[FinishedRun]
) -> dict[str, Any]:
    """Return the identity of a `finished` run, else of a checkpointed run in `out`, else {}."""
    if finished:
        return finished[0].summary.identity
    directories = (path for source in sources for path in sorted((out / source).rglob("seed-*")))
    return next(filter(None, map(read_run_identity, directories)), {})


def _check_same_plan(context: DistributedContext, plan: list[Any]) -> None:
    """Raise if the JSON-serialisable `plan` of any rank differs from that of rank 0."""
    digests = context.all_gather_object(hash_json(plan))
    if mismatched := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise AttncacheError(
            f"Rank {mismatched[0]} has different settings or data from rank 0. Pass the same "
            "options, --cache and --data to every rank."
        )


def _plan_experiments(
    cache: Cache,
    base: Recipe,
    sources: Sequence[str],
    sweep: Sweep,
    stage: LocalShardCache | None,
    device: torch.device,
) -> list[_Experiment]:
    """List the distinct experiments of `sources` × `sweep`, validating each before any work."""
    experiments: dict[str, _Experiment] = {}
    for point in expand_sweep(sweep):
        resolved = flatten_dict(align_recipe_with_cache(cache, load_recipe(base, point)).to_dict())
        for source in sources:
            varied = {k: resolved.get(k, v) for k, v in point.items() if affects_source(k, source)}
            recipe = load_recipe(base, varied)
            loader = CacheLoader(cache, source, device, recipe, stage)
            identity = build_run_identity(loader, recipe, source)
            experiment = _Experiment(source, varied, recipe, loader, identity)
            experiments.setdefault(_hash_experiment(identity), experiment)
    return list(experiments.values())


def _hash_experiment(identity: dict[str, Any]) -> str:
    return hash_json([identity["source"], reporting.get_effective_settings(identity)])


def _check_comparable(runs: list[FinishedRun], experiment: _Experiment, varied: set[str]) -> None:
    """Require the data of all finished `runs`, and the settings of one except for `varied` keys."""
    if varied & _RUN_LENGTH_KEYS and experiment.recipe.train.warmup_steps is None:
        varied = varied | {"train.warmup_steps"}

    def get_fixed_settings(identity: dict[str, Any]) -> Settings:
        settings = reporting.get_shared_settings(identity)
        return {key: value for key, value in settings.items() if key not in varied}

    subject = f"The {experiment.source} experiment"
    for run in runs:
        reporting.check_same_data(run, experiment.identity, subject)
    current = get_fixed_settings(experiment.identity)
    if not runs or any(get_fixed_settings(run.summary.identity) == current for run in runs):
        return
    recorded = get_fixed_settings(runs[0].summary.identity)
    key = min(key for key in recorded | current if recorded.get(key) != current.get(key))
    value = reporting.format_setting_value(flatten_dict(experiment.recipe.to_dict()).get(key))
    raise AttncacheError(
        f"{subject} and {runs[0].path} differ in more than the source:\n"
        f"{format_config_diff(recorded, current)}\nUse the same settings or another --out, or "
        f"compare the settings with --vary {key}={value}."
    )


def _list_baseline_recipes(base: Recipe, experiments: Sequence[_Experiment]) -> list[Recipe]:
    """List the distinct initial models of `experiments`, and `base` with the calibrated head."""
    recipes = [experiment.recipe for experiment in experiments]
    if not base.mpvit and supports_calibration(base.student):
        recipes.append(load_recipe(base, {"student.attention": CALIBRATED}))
    keys = (hash_json(r.model_dump(mode="json", include={"student", "mpvit"})) for r in recipes)
    return list(dict(zip(keys, recipes, strict=True)).values())


def _run_evaluators(
    evaluators: Sequence[Evaluator], load: Callable[[], TrainedStudent], directory: Path
) -> list[str]:
    """Evaluate `load()`, reusing the results in `directory`, and return the result paths."""
    raise_if_stop_requested()
    student = load()
    paths = {
        evaluator: [get_result_path(directory, c) for c in evaluator.list_conditions(student)]
        for evaluator in evaluators
    }
    pending = [e for e in evaluators if not all(_is_result_of(student, path) for path in paths[e])]
    for evaluator, results in score_student(student, pending, raise_if_stop_requested):
        for result, path in zip(results, paths[evaluator], strict=True):
            result.save_json(path)
        arguments = directory, student.config.attention, evaluator.name, results[0].miou
        logger.info("%s, dense head %s: %s mIoU %.2f", *arguments)
    return [str(path) for evaluator in evaluators for path in paths[evaluator]]


def _is_result_of(student: TrainedStudent, path: Path) -> bool:
    return exists(path) and read_result(path).model["weights_sha256"] == student.weights_sha256
