"""Shuffled reads of attention and features at grid 35 on one core, against stock readers.

All files are in the page cache, so this measures the readers and not the disk.
"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import typer
import webdataset
import zarr
from numcodecs import blosc

from attncache import Cache, convert_cache, decode_sample, open_cache
from attncache.cache.storage.stream import RowRequest, stream_rows
from attncache.cli.printing import print_table
from attncache.core.io.hashing import generate_permutation
from attncache.core.settings import DEFAULT_WINDOW
from attncache.data.sampler import ROWS_PER_RUN
from benchmarks.synthetic import write_cache

FIELDS = ("sam", "dino")
BASELINE, LOWER_BOUND = "stock zarr, default codec", "bare read, checksum, decompress"


def make_random_arrays(tokens: int) -> dict[str, list[Any]]:
    """Generate arrays for `tokens` patches that compress about as well as real ones."""
    rng = np.random.default_rng(0)
    scores = np.exp(1.5 * rng.standard_normal((4, tokens, tokens), np.float32))
    attention = scores / scores.sum(-1, keepdims=True)
    features = rng.standard_normal((4, tokens, 768), np.float32)
    return {"sam": list(attention.astype("f2")), "dino": list(features.astype("f2"))}


def build_readers(
    arrays: dict[str, list[Any]], rows: int, scratch: Path
) -> dict[str, Callable[[], Iterator[Any]]]:
    """Build readers of all `rows`: shuffled, except for stock webdataset, which cannot seek."""
    zarr_cache = write_cache(scratch / "zarr", arrays, rows)
    tar_cache = convert_cache(zarr_cache.path, scratch / "tars", format="webdataset")
    order, zarr_arrays = generate_permutation(rows, "bench").tolist(), {}
    for name, values in arrays.items():
        shape = values[0].shape
        layout = {"chunks": (1, *shape), "shards": (zarr_cache.shard_size, *shape)}
        zarr_arrays[name] = zarr.create_array(
            scratch / name, shape=(rows, *shape), dtype="f2", **layout
        )
        zarr_arrays[name][:] = np.stack(
            [zarr_cache.read(name, image_id) for image_id in zarr_cache.ids]
        )

    def iter_indexed(cache: Cache) -> Iterator[Any]:
        return ([cache.read(name, cache.ids[row]) for name in FIELDS] for row in order)

    def iter_streamed() -> Iterator[Any]:
        for chunks in stream_rows(
            zarr_cache, (RowRequest(row, FIELDS) for row in order), ROWS_PER_RUN * DEFAULT_WINDOW
        ):
            yield [
                zarr_cache.get_shard(name, 0).decode_chunk(chunk) for name, chunk in chunks.items()
            ]

    def read_raw(name: str, row: int) -> Any:
        shard_index, slot = divmod(row, zarr_cache.shard_size)
        shard = zarr_cache.get_shard(name, shard_index)
        offset, length = shard.index[slot].tolist()
        with Path(shard.shard_ref.name).open("rb", buffering=0) as file:
            frame = os.pread(file.fileno(), length - 4, offset)
        assert google_crc32c.value(frame) == shard.checksums[slot]
        return np.frombuffer(blosc.decompress(frame), "f2").reshape(shard.shard_ref.field.shape)

    def iter_stock_tars(name: str) -> Iterator[Any]:
        urls = sorted(map(str, (tar_cache.path / name).glob("*.tar")))
        samples = webdataset.WebDataset(urls, shardshuffle=False).map(decode_sample)
        return (sample["array"] for sample in samples)

    return {
        "attncache, zarr": lambda: iter_indexed(zarr_cache),
        "attncache, webdataset": lambda: iter_indexed(tar_cache),
        "attncache, training's stream": iter_streamed,
        LOWER_BOUND: lambda: ([read_raw(name, row) for name in FIELDS] for row in order),
        BASELINE: lambda: ([zarr_arrays[name][row] for name in FIELDS] for row in order),
        "stock webdataset, in order": lambda: zip(*map(iter_stock_tars, FIELDS), strict=True),
    }


def main(
    cache: Path | None = None, rows: int = 256, rounds: int = 7, out: Path | None = None
) -> None:
    """With --cache, use its `sam` and `dino` arrays instead of random ones."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    blosc.set_nthreads(1)
    arrays = make_random_arrays(35**2)
    if cache:
        real = open_cache(cache)
        arrays = {name: [real.read(name, i) for i in real.ids[:32]] for name in FIELDS}
    with tempfile.TemporaryDirectory() as scratch:
        readers = build_readers(arrays, rows, Path(scratch))
        times: dict[str, list[float]] = {name: [] for name in readers}
        for _ in range(rounds):
            for name, read in readers.items():
                start = time.perf_counter()
                assert sum(1 for _ in read()) == rows
                times[name].append(1000 * (time.perf_counter() - start) / rows)

    median = {name: statistics.median(values) for name, values in times.items()}
    table = [["reader", "ms per image", "range", "against stock zarr", "time over bare"]]
    for name, values in times.items():
        ratios = (
            f"{median[BASELINE] / median[name]:.1f}x",
            f"{median[name] / median[LOWER_BOUND] - 1:+.0%}",
        )
        table.append([name, f"{median[name]:.2f}", f"{min(values):.2f}-{max(values):.2f}", *ratios])
    print_table(table)
    if out:
        out.write_text(json.dumps(times, indent=1))


if __name__ == "__main__":
    typer.run(main)
