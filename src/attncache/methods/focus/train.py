"""`attncache focus train`: extract features if the recipe is cached, then train."""

from pathlib import Path

import torch

from attncache.cache.manifest import IMAGE_FIELD
from attncache.cache.reader import Cache
from attncache.cache.storage.factory import open_store
from attncache.cache.storage.store import Location
from attncache.cache.writer import open_cache_if_exists
from attncache.core.errors import AttncacheError
from attncache.core.io.weight_files import WeightsError, wrap_weight_errors
from attncache.core.recipe import Overrides, load_task_recipe
from attncache.core.settings import RANDOM_WEIGHTS
from attncache.data.collection import find_images
from attncache.extract.extract import extract_cache
from attncache.methods.focus.config import FOCUS_TASK, STATE_PREFIX, FocusRecipe
from attncache.methods.focus.loader import FocusLoader
from attncache.methods.focus.masks import find_pairs
from attncache.methods.focus.objective import FocusObjective
from attncache.models.weights import hash_tensors, read_weights
from attncache.runs.image_set import ImageHashSet
from attncache.runs.run_directory import RunSummary, check_run_directory, read_run_identity
from attncache.runs.serialization import open_saved_model
from attncache.runtime.device import resolve_device
from attncache.runtime.distributed import DistributedContext
from attncache.train.fit import TrainTask, build_task_identity, build_train_overrides, run_training
from attncache.train.schedule import compute_total_steps

DEFAULT_RECIPE = "focus-full"


def train_focus(
    images: str | Path,
    masks: str | Path,
    out: str | Path,
    *,
    recipe: str | Path | FocusRecipe | None = None,
    overrides: Overrides = (),
    task: str | None = None,
    cache: Location | None = None,
    image_root: str | Path | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    holdout: int | None = None,
    limit: int | None = None,
    paired_only: bool = False,
    random_weights: bool = False,
    device: str | None = None,
) -> RunSummary:
    """Train FOCUS on the directories `images` and `masks`, paired by file name.

    Args:
        out: The run directory. An unfinished run resumes; a finished one is never overwritten.
        recipe: `focus-full` (the default), `focus-cached`, `focus-demo`, `focus-tiny` or a file.
        task: `salient`, `camouflaged`, `shadow`, `blur` or `forgery`; selects the CLIP prompts.
        cache: For a cached recipe, the cache to use, extend or create; by default `OUT-cache`.
        image_root: The directory that cache ids are relative to; by default `images`.
        limit: Use only the first `limit` pairs, in name order.
        paired_only: Skip unpaired files instead of raising.
    """
    options = build_train_overrides(steps, batch_size, micro_batch, holdout) | {"task": task}
    resolved = load_task_recipe(
        FocusRecipe,
        DEFAULT_RECIPE,
        recipe,
        overrides,
        random_weights=random_weights,
        options=options,
    )
    if cache is not None and not resolved.model.cached:
        raise AttncacheError("--cache needs a cached recipe. Omit it, or use focus-cached.")
    out, target_device = Path(out).expanduser(), resolve_device(device)
    check_run_directory(out)
    if read_run_identity(out).get("source", FOCUS_TASK) != FOCUS_TASK:
        raise AttncacheError(f"--out {out} holds a run of another task. Choose another directory.")
    pairs, _ = find_pairs(images, masks, "image", paired_only)
    collection = find_images([pair.file for pair in pairs], image_root or images, limit)
    loader = FocusLoader(dict(zip(collection.ids, pairs, strict=False)), resolved, target_device)

    compute_total_steps(resolved.train, max(0, len(collection.ids) - resolved.train.holdout))

    source = resolved.model.weights
    initial = open_saved_model(source, FOCUS_TASK) if source and source != RANDOM_WEIGHTS else None
    hashes = _hash_pretrained_weights(resolved)
    if initial:
        hashes["model"] = hash_tensors(initial.read_tensors(STATE_PREFIX))
    if resolved.model.cached:
        cache = cache or f"{out.resolve()}-cache"
        loader.attach_cache(extract_features(loader, collection.root, cache, target_device))

    def build_objective() -> FocusObjective:
        dino_sha256 = loader.fields["dino"].weights_sha256 if resolved.model.cached else None
        objective = FocusObjective(resolved, dino_sha256)
        if initial:
            initial.load_into_model(objective.focus, STATE_PREFIX)
            if initial.settings["dino_sha256"] != dino_sha256:
                raise AttncacheError(
                    f"model.weights={source} was trained on other DINOv2 features. Use that run's "
                    "teachers.dino.weights."
                )
        return objective

    identity = build_task_identity(loader, resolved, FOCUS_TASK)
    identity |= {f"{section}.weights_sha256": sha256 for section, sha256 in hashes.items()}
    is_random = resolved.random_weights or bool(initial and initial.random_weights)
    inherited = initial.trained_on if initial else ImageHashSet()
    train_task = TrainTask(
        FOCUS_TASK, resolved, identity, build_objective, is_random, inherited_images=inherited
    )
    return run_training(loader, train_task, out)


def extract_features(
    loader: FocusLoader, root: Path, cache: Location, device: torch.device
) -> Cache:
    """Extract any missing DINOv2 features of `loader`'s images into `cache`, and open it."""
    context, existing = DistributedContext(device), open_cache_if_exists(open_store(cache))
    other_fields = existing and existing.fields.keys() - {IMAGE_FIELD, "dino"}
    if existing and other_fields and (missing := loader.pairs.keys() - set(existing.ids)):
        raise AttncacheError(
            f"The cache {cache} lacks {len(missing)} images (first: {min(missing)}); adding them "
            f"would leave {min(other_fields)} incomplete. Check --image-root, or omit --cache."
        )
    extract_cache(
        list(loader.pairs),
        cache,
        image_root=root,
        overrides=loader.recipe.extraction,
        teachers=["dino"],
        limit=len(loader.pairs),  # excludes the cache's other images
        device=str(device),
    )
    context.all_gather_object(None)  # barrier: each rank extracts a partition of the shards
    return Cache(cache)


def _hash_pretrained_weights(recipe: FocusRecipe) -> dict[str, str]:
    """Hash the initial weights by section, so that missing ones raise before extraction."""
    hashes = {}
    for section, source in recipe.pretrained.items():
        if recipe.model.cached and section == "teachers.dino":
            continue  # the cache records this hash
        try:
            with wrap_weight_errors(source, section):
                is_random = source == RANDOM_WEIGHTS
                hashes[section] = source if is_random else hash_tensors(read_weights(source))
        except WeightsError as error:
            if section != "refiner":
                raise
            raise AttncacheError(f"{error} --set refiner=false trains without it.") from None
    return hashes
