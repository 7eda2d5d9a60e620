"""The host overhead per training step and per extracted image, against a baseline source tree.

These costs bound what any GPU can reach, and are measured on a CPU, as CPU time. Steps run a
student of full depth and negligible arithmetic. Extraction excludes the teachers' forward passes.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from attncache import open_cache
from attncache.cli.printing import print_table
from attncache.runtime.huge_pages import enable_huge_pages
from benchmarks.gpu_check import REPOSITORY
from benchmarks.synthetic import list_images

RECIPES = ("quick", "b16-35-fast")


def read_tokens(cache_path: Path) -> dict[str, Any]:
    """The (T, C) values of each feature field, from a few images and without their padding."""
    cache, tokens = open_cache(cache_path), {}
    for name in {"dino", "clip", "activations"} & set(cache.fields):
        rows = np.concatenate([cache.read(name, image_id) for image_id in cache.ids[:4]])
        tokens[name] = rows[rows.any(axis=1)]
    return tokens


def run_probes(
    source_tree: Path, request: dict[str, Any], tokens: dict[str, Any]
) -> dict[str, float]:
    """Run `host_probes` in a process that imports attncache from `source_tree`."""
    with tempfile.TemporaryDirectory() as directory:
        scratch, request = Path(directory), request | {"source_tree": str(source_tree)}
        (scratch / "request.json").write_text(json.dumps(request))
        np.savez(scratch / "tokens.npz", **tokens)
        environment = {
            "PYTHONPATH": os.pathsep.join([str(source_tree), os.environ.get("PYTHONPATH", "")]),
            "ATTNCACHE_HOME": str(scratch / "home"),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        command = [sys.executable, "-m", "benchmarks.host_probes", directory]
        subprocess.run(command, check=True, cwd=REPOSITORY, env=os.environ | environment)
        return json.loads((scratch / "results.json").read_text())


def format_rows(trees: dict[str, dict[str, float]]) -> list[list[str]]:
    rows = [["", *trees, *(["ratio"] if "baseline" in trees else [])]]
    for name, value in trees["checkout"].items():
        rows.append([name, *(f"{results[name]:.4g}" for results in trees.values())])
        if "baseline" in trees:
            baseline = trees["baseline"][name]
            rows[-1].append(f"{value / baseline:.3g}" if baseline else "")
    return rows


def main(
    images: Annotated[Path, Argument(exists=True, file_okay=False, help="Of mixed shapes.")],
    baseline: Annotated[
        Path | None, Option(exists=True, help="The src directory of another checkout.")
    ] = None,
    recipe: Annotated[list[str] | None, Option(help=f"Of {', '.join(RECIPES)}.")] = None,
    values: Annotated[
        Path | None, Option(help="A real `quick` cache, whose features replace random ones.")
    ] = None,
    image_count: Annotated[int, Option(min=16, help="For the steps.")] = 2048,
    sample_size: Annotated[int, Option(min=1, help="For extraction and the loader.")] = 256,
    compile: Annotated[bool, Option(help="Also time compiled steps.")] = True,
    out: Annotated[Path | None, Option(help="A JSON file for the results.")] = None,
) -> None:
    """Measure this checkout and the baseline in turn, each in a new process."""
    if unknown := set(recipe or ()) - set(RECIPES):
        message = f"got {min(unknown)!r}, expected one of {', '.join(RECIPES)}"
        raise typer.BadParameter(message, param_hint="--recipe")
    enable_huge_pages()  # as the command line does; the processes inherit it
    paths = [str(path) for path in list_images(images.resolve(), image_count)]
    sample_size, tokens = min(sample_size, len(paths)), read_tokens(values) if values else {}
    trees = {"baseline": baseline, "checkout": REPOSITORY / "src"}
    results: dict[str, Any] = {"image_count": len(paths), "sample_size": sample_size}
    for name in recipe or RECIPES:
        request = {"recipe": name, "images": paths, "sample_size": sample_size, "compile": compile}
        results[name] = {
            label: run_probes(tree.resolve(), request, tokens)
            for label, tree in trees.items()
            if tree
        }
        print(f"\n{name}: steps on {len(paths)} images, extraction and loader on {sample_size}")
        print_table(format_rows(results[name]))
        if out:
            out.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    typer.run(main)
