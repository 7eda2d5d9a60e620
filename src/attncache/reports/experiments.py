"""Group a directory's runs and results into experiments, and check that they are comparable."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from attncache.core.config import flatten_dict, format_config_diff
from attncache.core.errors import AttncacheError
from attncache.core.grouping import group_indices
from attncache.core.io.hashing import hash_json
from attncache.core.settings import BLUR_SOURCE, NO_SOURCE
from attncache.eval.result import RESULTS_DIRECTORY, EvalResult, read_result
from attncache.inference.protocols import EvalProtocol
from attncache.runs.run_directory import FinishedRun

UNTRAINED, CALIBRATED = "untrained", "calibrated"
BASELINES = (NO_SOURCE, UNTRAINED, CALIBRATED)
_FIRST_ROWS = (UNTRAINED, CALIBRATED, NO_SOURCE, BLUR_SOURCE)
_ARCHITECTURE = ("student.", "mpvit.model", "mpvit.options.")

Settings = dict[str, Any]
"""Values by their dotted keys."""


@dataclass(frozen=True)
class ExperimentConfig:
    """One row of a study: a source or an untrained model, and the settings that distinguish it."""

    name: str
    settings: Settings = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return ", ".join([self.name, *format_assignments(self.settings)])


@dataclass(frozen=True)
class ExperimentComparison:
    """Each experiment's results, one per repeat, on the same images under the same protocol."""

    results: dict[ExperimentConfig, list[EvalResult]]
    settings: Settings = field(default_factory=dict)
    """The settings that distinguish this protocol from others on the same benchmark."""

    @property
    def reference_result(self) -> EvalResult:
        """Any one result, for reading the fields that all have in common."""
        return next(iter(self.results.values()))[0]


@dataclass(frozen=True)
class AblationStudy:
    """The finished runs in a directory, and their results."""

    experiments: dict[ExperimentConfig, list[FinishedRun]]
    """Each experiment's repeats, in the same order of seeds."""
    comparisons: list[ExperimentComparison]
    """One for each benchmark and protocol."""
    addons: list[ExperimentComparison]
    """Likewise for the results with SegFix or a primer, which some experiments may lack."""
    notes: list[str]


def format_setting_value(value: Any) -> str:
    """Format `value` as it is typed after `--set`."""
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def format_assignments(settings: Settings) -> list[str]:
    return [f"{key}={format_setting_value(value)}" for key, value in settings.items()]


def affects_source(key: str, source: str) -> bool:
    """Whether the setting `key` can affect training with `source`."""
    if key == "loss.blur_sigma":
        return source == BLUR_SOURCE
    return source != NO_SOURCE or key not in ("loss.refine_weight", "loss.unit_diagonal")


def get_shared_settings(identity: Mapping[str, Any]) -> Settings:
    """Return `identity` without the source, the seed and the data digests."""
    keys = (key for key in identity if key not in ("source", "train.seed"))
    return {key: identity[key] for key in keys if not key.startswith("data.")}


def get_effective_settings(identity: Mapping[str, Any]) -> Settings:
    """Return the settings in `identity` that distinguish experiments with the same source."""
    settings = get_shared_settings(identity)
    return {key: settings[key] for key in settings if affects_source(key, identity["source"])}


def get_teacher_settings(run: FinishedRun) -> dict[str, Settings]:
    """Return the recipe section of each teacher whose field `run` was trained on."""
    teachers = run.read_recipe()["teachers"]
    return {name: teachers[name] for name in teachers if f"data.{name}" in run.summary.identity}


def check_same_data(run: FinishedRun, identity: Mapping[str, Any], subject: str) -> None:
    """Raise unless `run` and `identity` have equal images, and equal data in common fields."""
    pair = run.summary.identity, identity
    fields = [{key: key.split(".")[1] for key in item if key.startswith("data.")} for item in pair]
    common = set(fields[0].values()) & set(fields[1].values())
    keys = [key for key, name in (fields[0] | fields[1]).items() if name in common]
    if changes := format_config_diff(*({k: item[k] for k in keys if k in item} for item in pair)):
        raise AttncacheError(
            f"{subject} and {run.path} have different data, so they cannot be compared:\n"
            f"{changes}\nUse the same cache, or use separate directories."
        )


def find_differing_keys(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = sorted({key for table in tables for key in table})
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def read_study(directory: Path, runs: Sequence[FinishedRun]) -> AblationStudy:
    """Group the finished `runs` below `directory`, and read their results."""
    by_config = _group_runs(runs)
    seeds = sorted(set.intersection(*map(set, by_config.values())))
    if not seeds:
        raise AttncacheError(f"No train.seed is common to all experiments in {directory}. Add one.")
    experiments = {config: [by_config[config][seed] for seed in seeds] for config in by_config}
    notes = [
        f"Seed {seed} of {config} is left out, since not every experiment has that seed."
        for config, by_seed in by_config.items()
        for seed in by_seed
        if seed not in seeds
    ]

    grouped: dict[str, dict[ExperimentConfig, list[EvalResult]]] = defaultdict(dict)
    by_run: dict[Path, dict[str, EvalResult]] = {}
    for config, repeats in experiments.items():
        for run in repeats:
            run_results = _read_results(run.path, run.source, run.summary.steps)
            by_run[run.path] = {_hash_conditions(r): r for r in run_results if not r.variants}
            for result in run_results:
                grouped[_hash_conditions(result)].setdefault(config, []).append(result)
    untrained = _read_results(directory / UNTRAINED, None, 0)

    comparisons = []
    for key in _select_common_keys(by_run, notes):
        results = _match_untrained(grouped[key], untrained) | grouped[key]
        comparisons.append(ExperimentComparison(results))
        if all(config.name != UNTRAINED for config in results):
            benchmark = comparisons[-1].reference_result.benchmark
            notes.append(f"The untrained student has no {benchmark} result like these.")
    addons = [
        ExperimentComparison(_match_untrained(results, untrained) | results)
        for results in grouped.values()
        if ExperimentComparison(results).reference_result.variants
    ]
    return AblationStudy(experiments, _annotate_protocols(comparisons), addons, notes)


def _group_runs(runs: Sequence[FinishedRun]) -> dict[ExperimentConfig, dict[int, FinishedRun]]:
    """Group `runs` by experiment and then by seed, in the order of the report's rows."""
    columns = []
    for key in find_differing_keys([get_shared_settings(run.summary.identity) for run in runs]):
        identities = [run.summary.identity for run in runs if affects_source(key, run.source)]
        if any(identity.get(key) != identities[0].get(key) for identity in identities):
            columns.append(key)
    defaults: Settings = {}  # an identity omits default values
    for run in runs:
        recipe = flatten_dict(run.read_recipe())
        defaults |= {key: recipe[key] for key in recipe if key not in run.summary.identity}

    by_config: dict[ExperimentConfig, dict[int, FinishedRun]] = defaultdict(dict)
    for index, run in enumerate(runs):
        for other in runs[:index]:
            check_same_data(other, run.summary.identity, str(run.path))
        values = defaults | run.summary.identity
        settings = {key: values.get(key) for key in columns if affects_source(key, run.source)}
        config = ExperimentConfig(run.source, settings)
        if (existing := by_config[config].setdefault(run.seed, run)) is not run:
            raise AttncacheError(f"{existing.path} and {run.path} are the same run. Move one.")
    return {config: by_config[config] for config in sorted(by_config, key=_get_sort_key)}


def _get_sort_key(config: ExperimentConfig) -> tuple[Any, ...]:
    rank = _FIRST_ROWS.index(config.name) if config.name in _FIRST_ROWS else len(_FIRST_ROWS)
    values = [
        (value, "") if isinstance(value, int | float) else (0, format_setting_value(value))
        for value in config.settings.values()
    ]
    return rank, config.name, values


def _read_results(directory: Path, source: str | None, steps: int) -> list[EvalResult]:
    results: dict[str, EvalResult] = {}
    for path in sorted((directory / RESULTS_DIRECTORY).glob("*.json")):
        result = read_result(path)
        matches = (result.model.get("source"), result.model.get("step")) == (source, steps)
        if not matches or results.setdefault(result.protocol_id, result) is not result:
            raise AttncacheError(f"{path} is a duplicate, or another model's result. Move it away.")
    return list(results.values())


def _get_common_conditions(result: EvalResult) -> Settings:
    """Return the conditions without `student`, which may differ between experiments."""
    return {key: value for key, value in result.conditions.items() if key != "student"}


def _hash_conditions(result: EvalResult) -> str:
    return hash_json([_get_common_conditions(result), result.model.get("overrides") or {}])


def _select_common_keys(by_run: dict[Path, dict[str, EvalResult]], notes: list[str]) -> list[str]:
    """Return the keys that all runs have. Others are added to `notes`, or raise if none is left."""
    by_key = {key: result for run_results in by_run.values() for key, result in run_results.items()}
    shared = [key for key in by_key if all(key in run_results for run_results in by_run.values())]
    for key, result in by_key.items():
        if key in shared:
            continue
        if shared:
            subject = f"{result.benchmark} under protocol {result.protocol_id}"
            notes.append(f"{subject} is left out: some runs lack it.")
            continue
        path = next(path for path, run_results in by_run.items() if key not in run_results)
        others = [other for other in by_run[path].values() if other.benchmark == result.benchmark]
        reason = "has not been scored on it."
        if others:
            changes = format_config_diff(result.conditions, others[0].conditions)
            reason = f"had another protocol:\n{changes}"
        raise AttncacheError(
            f"The runs cannot be compared on {result.benchmark}, since {path} {reason}\n"
            "Repeat `attncache ablate` with every experiment, to score them under one protocol."
        )
    return sorted(shared, key=lambda key: (by_key[key].benchmark, by_key[key].protocol_id))


def _match_untrained(
    trained: dict[ExperimentConfig, list[EvalResult]], untrained: Iterable[EvalResult]
) -> dict[ExperimentConfig, list[EvalResult]]:
    """Select from `untrained` each experiment's initial student, and the calibrated dense head."""
    conditions = _get_common_conditions(ExperimentComparison(trained).reference_result)
    matches = {r.protocol_id: r for r in untrained if _get_common_conditions(r) == conditions}
    rows = {}
    for config, results in trained.items():
        if initial := matches.get(results[0].protocol_id):
            architecture = {k: v for k, v in config.settings.items() if k.startswith(_ARCHITECTURE)}
            rows[ExperimentConfig(UNTRAINED, architecture)] = [initial]
    for result in matches.values():
        student = result.conditions["student"]
        if student["attention"] == CALIBRATED and "mpvit" not in student:
            rows.setdefault(ExperimentConfig(CALIBRATED), [result])
    return rows


def _annotate_protocols(comparisons: list[ExperimentComparison]) -> list[ExperimentComparison]:
    """Set each comparison's `settings` to those that differ among its benchmark's protocols."""
    protocols = [_get_protocol_settings(item.reference_result) for item in comparisons]
    by_benchmark = group_indices(item.reference_result.benchmark for item in comparisons)
    labelled = []
    for comparison, settings in zip(comparisons, protocols, strict=True):
        peers = [protocols[i] for i in by_benchmark[comparison.reference_result.benchmark]]
        same_name = [peer for peer in peers if peer["protocol.name"] == settings["protocol.name"]]
        keys = find_differing_keys(same_name)
        if len(same_name) < len(peers):
            keys.insert(0, "protocol.name")
        labelled.append(replace(comparison, settings={key: settings.get(key) for key in keys}))
    return labelled


def _get_protocol_settings(result: EvalResult) -> Settings:
    protocol = EvalProtocol.model_validate(result.conditions["protocol"])  # restores defaults
    settings = {f"protocol.{name}": value for name, value in protocol}
    return settings | {"student.blend": result.conditions["blend"]}
