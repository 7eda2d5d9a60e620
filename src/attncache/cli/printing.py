"""Results as text or JSON, on standard output."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attncache.core.formatting import format_count
from attncache.runtime.ranks import get_rank_partition

if TYPE_CHECKING:
    from attncache.runs.run_directory import RunSummary

RANDOM_WEIGHTS_NOTICE = "Made with random weights: suitable for tests and benchmarks only."


def print_json(result: Any) -> None:
    print(json.dumps(asdict(result)))


def print_output(result: Any, print_text: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print_text(result)


def print_message(result: Any, message: str, as_json: bool) -> None:
    """Print `result` as JSON, or else `message` and a notice if `result.random_weights`."""
    notice = f"\n{RANDOM_WEIGHTS_NOTICE}" if result.random_weights else ""
    print_output(result, lambda _: print(message + notice), as_json)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_run(run: "RunSummary", out: Path, as_json: bool) -> None:
    if get_rank_partition().index:
        return
    if as_json:
        print_json(run)
        return
    source = f" with source {run.source}" if run.kind == "student" else ""
    steps, images = format_count(run.steps, "step"), format_count(run.images, "image")
    print(f"{out}: {steps} on {images}{source}.")
    if run.before and run.after:
        changes = (f"{run.before[name]:.4f} -> {run.after[name]:.4f}" for name in run.before)
        print(f"Losses on {format_count(len(run.held_out), 'held-out image')}, before -> after:")
        print_table([["experiment", *run.before], [run.source, *changes]])
    if run.validation:
        _print_validation(run.validation)
    if run.random_weights:
        print(RANDOM_WEIGHTS_NOTICE)


def _print_validation(validation: dict[int, dict[str, float]]) -> None:
    names = list({name: None for metrics in validation.values() for name in metrics})
    rows = [
        [str(step), *(f"{metrics[name]:.2f}" if name in metrics else "" for name in names)]
        for step, metrics in validation.items()
    ]
    print("Validation:")
    print_table([["step", *names], *rows])
