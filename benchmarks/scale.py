"""Open and read a cache of very many tiny samples, in a fresh process."""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import typer

from attncache import open_cache
from attncache.cache.storage.stream import RowRequest, stream_rows
from attncache.core.settings import DEFAULT_WINDOW
from attncache.data.sampler import ROWS_PER_RUN, iter_shuffled_batches
from benchmarks.synthetic import write_cache

FIELDS = ("image", "dino", "crops", "sam")


def get_peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def measure_reads(path: Path, samples: int) -> dict[str, float]:
    before, start = get_peak_mb(), time.perf_counter()
    cache = open_cache(path)
    cache.read("sam", cache.ids[len(cache) // 2])
    metrics = {"open, list ids and read one, s": time.perf_counter() - start}

    for row in np.random.default_rng(0).integers(len(cache), size=samples).tolist():
        for name in FIELDS:
            cache.read(name, cache.ids[row])
    metrics["peak growth after random reads, MB"] = get_peak_mb() - before

    batches = iter_shuffled_batches(cache.id_groups, 1, samples, 0, DEFAULT_WINDOW)
    requests = (RowRequest(cache.row(batch.ids[0]), FIELDS) for batch in batches)
    assert sum(1 for _ in stream_rows(cache, requests, ROWS_PER_RUN * DEFAULT_WINDOW)) == samples
    return metrics | {"and after training's stream, MB": get_peak_mb() - before}


def measure_scaling(rows: int, samples: int, scratch: Path) -> dict[str, float]:
    # Started first, since a new process inherits its parent's peak memory counter.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(get_peak_mb).result()
        write_cache(scratch, {name: [np.ones((2, 2), "f2")] for name in FIELDS}, rows)
        return pool.submit(measure_reads, scratch, samples).result()


def main(rows: int = 1_200_000, samples: int = 20_000, out: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        metrics = measure_scaling(rows, samples, Path(scratch))
    print(f"{rows} images in {len(FIELDS)} fields, {samples} samples read each way")
    for name, value in metrics.items():
        print(f"{name}: {value:.3g}")
    if out:
        out.write_text(json.dumps(metrics, indent=1))


if __name__ == "__main__":
    typer.run(main)
