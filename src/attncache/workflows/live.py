"""`attncache train --live`: train without a cache, running the teachers in every step."""

from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attncache.core.errors import AttncacheError, BrokenImageError
from attncache.core.grouping import group_indices
from attncache.core.io.hashing import hash_json
from attncache.core.recipe import Overrides, RecipeLike, load_recipe
from attncache.core.settings import DEFAULT_SHARD_SIZE, Recipe
from attncache.data.collection import ImageCollection, Images, find_images
from attncache.data.image import DecodedImage, load_collection_image
from attncache.data.sampler import BatchRequest
from attncache.extract.teachers.base import DenseTeacher, Teacher
from attncache.extract.teachers.crops import CropsTeacher
from attncache.extract.teachers.pixels import PixelsTeacher
from attncache.extract.teachers.registry import load_teachers
from attncache.runs.run_directory import RunSummary
from attncache.runtime.device import resolve_device
from attncache.runtime.prefetch import map_with_progress
from attncache.train.batch import Batch, GridBatch, Sample
from attncache.train.distil.batch import build_region_boxes, get_feature_fields
from attncache.train.distil.objective import LossTerm
from attncache.train.distil.task import TrainHooks, run_distillation
from attncache.train.fit import build_train_overrides
from attncache.train.loader import BatchLoader
from attncache.train.log import LogCallback
from attncache.workflows.validation import build_validator, warn_on_regression


class _LoadedBatch(NamedTuple):
    """The student's batch and each teacher's inputs, for images of one grid."""

    batch: GridBatch
    inputs: dict[str, list[Any]]


class OnlineLoader(BatchLoader):
    """A loader that computes the targets by running the teachers in every step."""

    def __init__(
        self,
        images: ImageCollection,
        recipe: Recipe,
        teachers: Mapping[str, Teacher],
        device: torch.device,
    ) -> None:
        """`teachers` has one entry for each of `recipe.list_required_fields(source)`."""
        self.images, self.device, self.view = images, device, recipe.view
        self.pixels = PixelsTeacher(recipe)
        self.crops: CropsTeacher | None = None
        self.dense: dict[str, DenseTeacher] = {}
        for name, teacher in teachers.items():
            if isinstance(teacher, CropsTeacher):
                self.crops, self.region_sample_count = teacher, recipe.draws
            elif not isinstance(teacher, DenseTeacher):
                raise AttncacheError(f"{name} has no per-patch output. Train with a dense teacher.")
            elif teacher.field.kind == "attention":
                self.dense["attention"] = teacher
            else:
                roles = get_feature_fields(recipe).items()
                self.dense |= {key: teacher for key, field in roles if field == name}
        self.teacher_batch_size = recipe.extract.batch_size
        # Match the default shards of a cache, so that the sample order is the same.
        ids = images.ids
        self.id_groups = [list(group) for group in batched(ids, DEFAULT_SHARD_SIZE)]
        self.fields = {name: teacher.field for name, teacher in teachers.items()}
        # Decode every image now, so that a corrupt file fails before training starts.
        decoded = map_with_progress(self._load_image, ids, "Checking", workers=recipe.train.workers)
        metadata = [(image.id, image.sha256, image.image.size) for image in decoded]
        self.image_hashes = {image_id: sha256 for image_id, sha256, _ in metadata}
        self.grids = {image_id: self.view.get_grid(size) for image_id, _, size in metadata}
        self.identity = {"images": hash_json(list(self.image_hashes.items()))}

    def load_batch(self, request: BatchRequest) -> list[_LoadedBatch]:
        prepared = [self._prepare_sample(self._load_image(i), request.epoch) for i in request.ids]
        samples, inputs = zip(*prepared, strict=True)
        return [
            _LoadedBatch(
                GridBatch(self.collate_samples([samples[index] for index in indices]), grid),
                {key: [inputs[index][key] for index in indices] for key in inputs[0]},
            )
            for grid, indices in group_indices(self.grids[i] for i in request.ids).items()
        ]

    def finalize_batch(self, loaded: list[_LoadedBatch]) -> Batch | list[Batch]:
        batches = [self._run_teachers(part) for part in loaded]
        return batches[0] if self.view.padding else batches

    def _prepare_sample(self, image: DecodedImage, epoch: int) -> tuple[Sample, dict[str, Any]]:
        resized = self.pixels.prepare(image)
        sample: Sample = {"image": self.view.pad_image(resized)}
        inputs: dict[str, Any] = {key: model.prepare(image) for key, model in self.dense.items()}
        if self.crops and self.region_sample_count:
            regions = self.crops.region_sampler
            cells = regions.sample_cells(image.id, epoch % self.region_sample_count)
            size = (resized.shape[1], resized.shape[0])
            sample |= build_region_boxes(cells, size, self.view, regions.max_regions)
            inputs["crops"] = self.crops.render_crops(image, cells)
        return sample, inputs

    def _run_teachers(self, loaded: _LoadedBatch) -> Batch:
        batch = self.to_device(loaded.batch)
        for key, teacher in self.dense.items():
            batch_size = self.teacher_batch_size or teacher.get_default_batch_size()
            outputs = map(teacher.compute_on_native_grids, batched(loaded.inputs[key], batch_size))
            batch[key] = torch.stack([x for output in outputs for x in output])
        if self.crops:
            indices = torch.arange(self.crops.region_sampler.max_regions, device=self.device)
            embeddings = self.crops(loaded.inputs["crops"])
            batch["crops"] = torch.stack([rows[indices % len(rows)] for rows in embeddings])
        return batch

    def _load_image(self, image_id: str) -> DecodedImage:
        try:
            return load_collection_image(self.images, image_id, self.view.orientation)
        except BrokenImageError as error:
            path = self.images.get_path(image_id)
            raise BrokenImageError(f"Cannot read {path}: {error}. Fix or remove it.") from None


def train_live(
    images: Images,
    out: str | Path,
    *,
    source: str,
    recipe: RecipeLike = None,
    overrides: Overrides = (),
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    holdout: int | None = None,
    image_root: str | Path | None = None,
    validate: str | None = None,
    data: str | Path | None = None,
    protocol: str | None = None,
    extra_terms: Sequence[LossTerm] = (),
    on_log: LogCallback | None = None,
    random_weights: bool = False,
    device: str | None = None,
) -> RunSummary:
    """Train a student without a cache. Arguments are as in `extract_cache` and `train_student`."""
    options = build_train_overrides(steps, batch_size, micro_batch, holdout)
    resolved = load_recipe(recipe, overrides, random_weights=random_weights, options=options)
    collection, torch_device = find_images(images, image_root), resolve_device(device)
    source = source.lower()
    teachers = load_teachers(resolved, resolved.list_required_fields(source), torch_device)
    if source in teachers and teachers[source].field.kind != "attention":
        raise AttncacheError(f"--source {source} has no attention. Use none, blur or e.g. sam.")
    if teachers[features := resolved.loss.features].field.kind != "features":
        raise AttncacheError(f"loss.features = {features!r} must give features, as dino does.")
    loader = OnlineLoader(collection, resolved, teachers, torch_device)
    validator = build_validator(validate, data, protocol, resolved, loader)
    hooks = TrainHooks(extra_terms, validator, on_log)
    run = run_distillation(loader, resolved, source, Path(out).expanduser(), hooks=hooks)
    warn_on_regression(run)
    return run
