"""Repeated `--benchmark` and `--data` options. The command line imports this without torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from attncache.core.errors import AttncacheError


def pair_benchmarks(
    names: Sequence[str], data: str | Path | Sequence[str | Path]
) -> list[tuple[str, str | Path]]:
    """Pair each of `names` with its directory. `data` has one for all, or one for each."""
    directories = [data] if isinstance(data, str | os.PathLike) else list(data)
    if len(directories) == 1 and names:
        directories *= len(names)
    if len(directories) != len(names):
        raise AttncacheError(
            f"Got {len(names)} --benchmark and {len(directories)} --data options. "
            "Pass one --data for all benchmarks, or one for each."
        )
    return list(zip(names, directories, strict=True))
