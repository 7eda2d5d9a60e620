"""`attncache prime eval`: score priming and its controls under pixel noise."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attncache.eval.evaluate import evaluate
from attncache.eval.result import EvalResult

NOISE_LEVELS = (0, 20, 40, 80)


def evaluate_primer(
    primer: str | Path,
    *,
    benchmark: str,
    data: str | Path,
    student: str | Path | None = None,
    noise: Sequence[float] = NOISE_LEVELS,
    **options: Any,
) -> EvalResult:
    """Run `evaluate` with `primer` at each `noise` level. `student` defaults to the primer's."""
    return evaluate(student, benchmark=benchmark, data=data, primer=primer, noise=noise, **options)
