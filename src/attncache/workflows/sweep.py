"""Parse and expand the grid of settings of `ablate --vary`."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from attncache.core.errors import AttncacheError
from attncache.core.recipe import parse_overrides
from attncache.core.settings import RUNTIME_SETTINGS
from attncache.reports.experiments import Settings

MAX_POINTS = 1000

Vary = Mapping[str, Sequence[Any]] | Iterable[str]
"""`{"train.lr": [1e-5, 1e-4]}`, or `["train.lr=1e-5,1e-4"]` as typed after `--vary`."""
Sweep = dict[str, list[Any]]


def parse_sweep(vary: Vary, fixed_keys: Collection[str]) -> Sweep:
    """Map each key of `vary` to its values. `fixed_keys` are those that other options set."""
    sweep: Sweep = {}
    for key, values in vary.items() if isinstance(vary, Mapping) else map(_parse_option, vary):
        if key in sweep or key in fixed_keys:
            raise AttncacheError(f"{key} is set twice. List all its values in one --vary.")
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise AttncacheError(f"--vary {key} requires a non-empty list, got {values!r}.")
        if reason := _get_rejection_reason(key):
            raise AttncacheError(f"--vary does not support {key}. {reason}")
        sweep[key] = list(values)
    if (count := math.prod(map(len, sweep.values()))) > MAX_POINTS:
        raise AttncacheError(f"--vary has {count:,} combinations. Use at most {MAX_POINTS:,}.")
    return sweep


def expand_sweep(sweep: Sweep) -> list[Settings]:
    """List every combination of the values in `sweep`; `[{}]` if it is empty."""
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def _parse_option(option: str) -> tuple[str, list[Any]]:
    key, _, text = (part.strip() for part in option.partition("="))
    items = [item.strip() for item in text.split(",")]
    if not key or not all(items):
        raise AttncacheError(f"Invalid --vary {option!r}. Expected section.key=A,B,C.")

    def parse_value(item: str) -> Any:
        return dict(parse_overrides([f"{key}={item}"]))[key]

    as_array = parse_value(f"[{text}]")  # allows commas within a value
    return key, as_array if isinstance(as_array, list) else list(map(parse_value, items))


def _get_rejection_reason(key: str) -> str | None:
    section, _, name = key.partition(".")
    if key == "train.seed":
        return "Use --repeats for more seeds."
    if section == "train" and name in RUNTIME_SETTINGS:
        return "It does not affect the trained weights. Pass one value with --set."
    if section in ("teachers", "extract") or key == "student.weights":
        return "It requires another extraction. Use a separate --cache and ablation for each value."
    if section == "segfix" or key.endswith(".weights"):
        return "Pass one value with --set, and use a separate --out for each value."
    return None
