"""`attncache prime train`: train a primer for a frozen student."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attncache.core.errors import AttncacheError
from attncache.core.io.hashing import hash_json
from attncache.core.recipe import Overrides, RecipeLike, load_task_recipe
from attncache.data.labelled.classes import ClassesLike
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.examples import find_examples, hash_examples
from attncache.inference.predictor import build_classifier
from attncache.inference.protocols import resolve_protocol
from attncache.inference.settings import StudentSource, split_overrides
from attncache.methods.priming import base_student
from attncache.methods.priming.objective import CueLoader, PrimeRecipe, PrimingObjective
from attncache.methods.priming.predictor import check_has_background, compute_text_embeddings
from attncache.methods.priming.primer import (
    PRIME_TASK,
    Primer,
    PrimerArchitecture,
    select_hook_points,
)
from attncache.runs.image_set import ImageHashSet
from attncache.runs.run_directory import RunSummary
from attncache.runtime.device import resolve_device, resolve_dtype
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.kernels import freeze_for_inference
from attncache.train.fit import TrainTask, build_task_identity, build_train_overrides, run_training


def train_primer(
    student: str | Path,
    benchmark: str,
    data: str | Path,
    out: str | Path,
    *,
    recipe: str | Path | PrimeRecipe | None = None,
    overrides: Overrides = (),
    sites: str | Sequence[str] | None = None,
    classes: ClassesLike | None = None,
    examples: str | Path | None = None,
    split: str = "train",
    limit: int | None = None,
    labelled_only: bool = False,
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    holdout: int | None = None,
    blend: float | None = None,
    original: str | Path | None = None,
    student_recipe: RecipeLike = None,
    device: str | None = None,
) -> RunSummary:
    """Train or resume a primer on a benchmark's masks. The student is not modified.

    Args:
        student: Anything that `load_student` accepts, with `blend`, `original` and
            `student_recipe`; or a built-in recipe name, for its untrained student.
        recipe: `prime-full` (the default), `prime-demo` or a TOML file.
        overrides: Recipe values, `protocol.logit_scale`, `protocol.templates`, and `student.*`
            values as for `segment`.
        sites: `all`, `early`, `late`, `last`, or names of the student's hook points.
        examples: As for `evaluate`. The resulting classifier is saved with the primer.
    """
    changes, others = split_overrides(overrides, "protocol", "student")
    unused = changes["protocol"].keys() - {"logit_scale", "templates", "background_words"}
    if unused:
        raise AttncacheError(f"protocol.{min(unused)} does not apply to training. Remove it.")
    options = build_train_overrides(steps, batch_size, micro_batch, holdout)
    options |= {"primer.sites": sites}
    resolved = load_task_recipe(PrimeRecipe, "prime-full", recipe, others, options=options)
    dataset = SegmentationDataset(
        benchmark, data, split, classes=classes, limit=limit, labelled_only=labelled_only
    )
    config, names, class_count = resolved.primer, dataset.classes, len(dataset.get_class_names())
    if config.mode == "single":
        check_has_background(names, "primer.mode=single")
    protocol = resolve_protocol(
        "single", dataset.name, changes["protocol"], by_example=True, background=False
    )
    crops = None
    if examples is not None:
        crops = find_examples(Path(examples).expanduser(), dataset.name, names)

    student_overrides = {f"student.{key}": value for key, value in changes["student"].items()}
    source = StudentSource(None, None, blend, original, student_recipe, student_overrides)
    source = source.resolve_name(student)
    model, context = source.load_student(), DistributedContext(resolve_device(device))
    dtype = resolve_dtype(resolved.train.precision, context.device)
    hook_points = select_hook_points(model.get_hook_points(), config.sites)
    loader = CueLoader(dataset, resolved, model.view, model.patch, context.device)
    record: dict[str, Any] = {"fingerprint": base_student.compute_student_fingerprint(model)}
    example_hashes: list[str | None] = []
    if crops:
        record["examples_digest"], example_hashes = hash_examples(crops)
    loader.identity |= record | {"classes": hash_json(names)[:16], "view": model.view.to_dict()}
    loader.identity["protocol"] = dict(changes["protocol"])

    def build_objective() -> PrimingObjective:
        freeze_for_inference(model, context.device, dtype)
        run_once = context.run_on_rank_zero
        classifier = run_once(lambda: build_classifier(model, names, protocol, crops, dtype))
        embeddings = None
        if config.cue == "text":
            embeddings = run_once(lambda: compute_text_embeddings(model, names, protocol))
        length = class_count if embeddings is None else embeddings.shape[1]
        architecture = PrimerArchitecture(
            sites=hook_points, cue=config.cue, length=length, mode=config.mode, classes=names
        )
        origin = base_student.serialize_student_source(source)
        settings = record | {"origin": origin, "data_digest": dataset.summary.digest}
        primer = Primer(architecture, *classifier)
        return PrimingObjective(primer, model, protocol.logit_scale, embeddings, settings)

    identity = build_task_identity(loader, resolved, PRIME_TASK)
    inherited = ImageHashSet.from_hashes(filter(None, example_hashes))
    is_random = model.random_weights
    task = TrainTask(
        PRIME_TASK, resolved, identity, build_objective, is_random, inherited_images=inherited
    )
    return run_training(loader, task, Path(out).expanduser())
