"""`attncache demo`: extract, train and segment, with real weights on a laptop."""

import logging
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

from attncache.core.config import flatten_dict
from attncache.core.errors import AttncacheError
from attncache.core.formatting import format_count
from attncache.core.io.files import check_output_directory
from attncache.core.io.hashing import hash_json
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import exists
from attncache.core.recipe import Overrides, RecipeLike, load_recipe
from attncache.core.settings import NO_SOURCE, Recipe
from attncache.data.collection import Images, find_images
from attncache.data.labelled.classes import ClassesLike, parse_classes
from attncache.extract.extract import extract_cache
from attncache.runs.run_directory import RunSummary
from attncache.workflows.demo.page import PAGE_FILE, render_demo_page
from attncache.workflows.train import train_student

BUNDLED_IMAGES = (
    *("motorcycle_left.png", "motorcycle_right.png", "rocket.jpg", "coins.png", "brick.png"),
    *("grass.png", "gravel.png", "hubble_deep_field.jpg", "clock_motion.png"),
    *("camera.png", "astronaut.png", "coffee.png"),
)
"""Files inside scikit-image's wheel, so they need no download. The last quarter is held out."""
CLASSES = (
    "person, flag, helmet, rocket, wall, cup, saucer, spoon, table, tripod, building, sky, grass"
)
MARKER_FILE = "demo.sha256"
MAX_HELD_OUT = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    models: list[str]
    runs: dict[str, RunSummary]
    report: str


def run_demo(
    out: str | Path | None = None,
    *,
    images: Images | None = None,
    classes: ClassesLike | None = None,
    limit: int = len(BUNDLED_IMAGES),
    recipe: RecipeLike = "demo",
    overrides: Overrides = (),
    device: str | None = None,
) -> DemoResult:
    """Train on a few images, and segment the last quarter of them, which are held out.

    Args:
        out: The directory for the caches, the run and `report.html`. By default
            `attncache-demo`, or `attncache-demo-NAME` for images in a directory called NAME.
        images: By default, twelve images that scikit-image bundles.
        classes: The classes to segment; by default those in the bundled images.
        limit: The maximum number of images.
    """
    collection = find_images(list_bundled_images() if images is None else images, limit=limit)
    suffix = "" if images is None else f"-{collection.root.name}"
    outputs = OutputDirectory(Path(out or f"attncache-demo{suffix}").expanduser())
    ids, class_list = collection.ids, parse_classes(CLASSES if classes is None else classes)
    if len(ids) < 2:
        raise AttncacheError(f"The demo needs at least two images in --images, got {len(ids)}.")
    train_count = len(ids) - min(max(1, len(ids) // 4), MAX_HELD_OUT)
    base = load_recipe(recipe, {"train.batch_size": min(2, train_count)})
    resolved = load_recipe(base, overrides)
    _claim_directory(outputs, ids, resolved)
    models = describe_models(resolved)
    logger.info(
        "Using %s and these models:\n  %s", format_count(len(ids), "image"), "\n  ".join(models)
    )

    directory, teachers = outputs.directory, resolved.list_shared_teachers()
    extract = partial(extract_cache, image_root=collection.root, recipe=resolved, device=device)
    cache = extract(ids[:train_count], directory / "cache", teachers=teachers)
    held_out = extract(ids[train_count:], directory / "shown", teachers=["dino", "sam"])
    run_path = directory / NO_SOURCE
    run = train_student(cache.path, run_path, source=NO_SOURCE, recipe=resolved, device=device)
    page = render_demo_page(run_path, collection, held_out, class_list, models, run, device)
    outputs.write_file(PAGE_FILE, page)
    return DemoResult(models, {NO_SOURCE: run}, str(directory / PAGE_FILE))


def list_bundled_images() -> list[str]:
    return [str(files("skimage") / "data" / name) for name in BUNDLED_IMAGES]


def describe_models(recipe: Recipe) -> list[str]:
    weights = {
        "student": recipe.student.weights,
        "DINOv2": recipe.teachers.get("dino", {}).get("weights"),
        "SAM": recipe.teachers.get("sam", {}).get("weights"),
    }
    if second := flatten_dict(recipe.teachers).get("clip.ensemble.weights"):
        weights["second model"] = second
    return [f"{role}: {str(name).removeprefix('hf:')}" for role, name in weights.items()]


def _claim_directory(outputs: OutputDirectory, ids: list[str], recipe: Recipe) -> None:
    """Raise, before any work, if `outputs` contains unrelated files or another demo's results."""
    directory, marker = outputs.directory, hash_json([ids, recipe.to_dict()]).encode()
    check_output_directory(directory, MARKER_FILE, "demo")
    has_cache = exists(directory / "cache")
    is_same = has_cache and (directory / MARKER_FILE).read_bytes() == marker
    outputs.check_can_overwrite([PAGE_FILE])
    outputs.write_marker(MARKER_FILE, marker, is_same=is_same, has_outputs=has_cache)
