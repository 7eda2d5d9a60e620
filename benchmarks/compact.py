"""Measure the bytes per step and the gradient error of a compact cache."""

import tempfile
from pathlib import Path

import torch
import typer
from torch import Tensor

from attncache import Cache, convert_cache, load_recipe
from attncache.cli.printing import print_table
from attncache.core.settings import Recipe
from attncache.data.sampler import BatchRequest
from attncache.runtime.device import autocast
from attncache.train.batch import Batch
from attncache.train.distil.cached import CacheLoader
from attncache.train.distil.task import build_vit_objective

CPU = torch.device("cpu")


def measure_compaction(
    cache: Cache, recipe: Recipe, source: str, image_count: int, scratch: Path
) -> dict:
    """Return the bytes per image of `cache` and its compact copy, and relative gradient errors."""
    compact = convert_cache(cache.path, scratch / "compact", compact=True)
    loaders = [CacheLoader(reader, source, CPU, recipe) for reader in (cache, compact)]
    objective = build_vit_objective(recipe, loaders[0], source)
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]

    def load_batches(loader: CacheLoader) -> list[Batch]:
        loaded = [
            loader.finalize_batch(loader.load_batch(BatchRequest([name], 0)))
            for name in cache.ids[:image_count]
        ]
        return [batch[0] if isinstance(batch, list) else batch for batch in loaded]

    def compute_gradient(micro_batches: list[Batch], dtype: torch.dtype = torch.float32) -> Tensor:
        objective.zero_grad()
        for batch in micro_batches:
            with autocast(CPU, dtype):
                objective.compute_total_loss(objective(batch)).backward()
        return torch.cat([p.grad.flatten() for p in trained if p.grad is not None]).double()

    exact, rounded = map(load_batches, loaders)
    mixed = [a | {"activations": b["activations"]} for a, b in zip(exact, rounded, strict=True)]
    expected = compute_gradient(exact)
    gradients = {
        "compact activations": compute_gradient(mixed),
        "all fields compact": compute_gradient(rounded),
        "lossless, in bf16": compute_gradient(exact, torch.bfloat16),
    }
    return {
        "bytes": [loader.bytes_per_image for loader in loaders],
        "errors": {
            name: float((g - expected).norm() / expected.norm()) for name, g in gradients.items()
        },
    }


def main(cache: Path, source: str = "none", images: int = 8) -> None:
    """CACHE is a small lossless cache with activations."""
    reader = Cache(cache)
    with tempfile.TemporaryDirectory() as scratch:
        result = measure_compaction(
            reader, load_recipe(base=reader.recipe), source, images, Path(scratch)
        )
    lossless, compact = (size / 1e6 for size in result["bytes"])
    print(f"A step reads {lossless:.2f} MB for an image, or {compact:.2f} MB if compact.")
    print_table([["", "gradient error"], *([k, f"{e:.1%}"] for k, e in result["errors"].items())])


if __name__ == "__main__":
    typer.run(main)
