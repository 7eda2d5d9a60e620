"""`attncache segment`: write a mask and an overlay for each image."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

from attncache.core.config import Precision
from attncache.core.errors import AttncacheError
from attncache.core.io.files import check_output_directory
from attncache.core.io.outputs import OutputDirectory
from attncache.core.io.paths import exists
from attncache.core.recipe import Overrides, RecipeLike
from attncache.data.image import DecodedImage, hash_file, open_image
from attncache.data.labelled.classes import ClassesLike
from attncache.data.labelled.labels import Labels
from attncache.data.labelled.predictions import CLASSES_FILE
from attncache.data.pairing import find_images_by_name
from attncache.inference.addons import AddOnContext, open_addons
from attncache.inference.mask_metadata import add_random_weights_flag
from attncache.inference.segmenter import Segmenter
from attncache.inference.settings import EvalSettings, split_overrides
from attncache.inference.visualization import overlay, rendering
from attncache.runs.load import TrainedStudent
from attncache.runtime.device import log_device
from attncache.runtime.prefetch import SerialExecutor, prefetch_map, resolve_worker_count
from attncache.runtime.progress import Progress

RECORD_FILE = "segment.json"
_PATH_PATTERNS = {
    "masks": "masks/{}.png",
    "overlays": "overlays/{}.jpg",
    "comparisons": "comparisons/{}.jpg",
}
_DESCRIPTION = "mask directory"

Panels = dict[str, Labels]
"""An image's label maps by title. The last is its mask."""


@dataclass(frozen=True)
class SegmentOutputs:
    """The files that `segment` wrote."""

    classes: list[str]
    """A mask's value is the index into this list."""
    masks: list[str]
    overlays: list[str]
    random_weights: bool
    comparisons: list[str] = field(default_factory=list)


def segment(
    run: str | Path | TrainedStudent,
    images: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    classes: ClassesLike | None = None,
    examples: str | Path | None = None,
    protocol: str | None = None,
    overrides: Overrides = (),
    blend: float | None = None,
    original: str | Path | None = None,
    recipe: RecipeLike = None,
    cue: ClassesLike | None = None,
    primer: str | Path | None = None,
    prune: str | None = None,
    segfix: str | Path | None = None,
    compare: bool = False,
    precision: Precision = "fp32",
    device: str | None = None,
) -> SegmentOutputs:
    """Write `masks/NAME.png` and `overlays/NAME.jpg` for each image, and `classes.txt`.

    See `Segmenter` for the other arguments.

    Args:
        images: Image files, or directories of them.
        segfix: Refine by a SegFix run, a cache with offsets, or a directory of .mat offsets.
            `overrides` then takes `segfix.*` values.
        compare: Also write `comparisons/NAME.jpg`: the untrained student beside the trained one,
            or with a cue or SegFix, the masks before and after each.
    """
    out, (sections, other_overrides) = Path(out).expanduser(), split_overrides(overrides, "segfix")
    files = find_images_by_name(images, [out / name for name in _PATH_PATTERNS])
    check_output_directory(out, RECORD_FILE, _DESCRIPTION)
    segmenter = Segmenter(
        run,
        classes,
        examples=examples,
        protocol=protocol,
        overrides=other_overrides,
        blend=blend,
        original=original,
        recipe=recipe,
        cue=cue,
        primer=primer,
        prune=prune,
        precision=precision,
        device=device,
    )
    context = AddOnContext(segmenter.device, segmenter.dtype, files)
    for addon in open_addons(EvalSettings(section_overrides=sections, segfix=segfix), context):
        segmenter.add_addon(addon)
    return _segment_files(segmenter, files, OutputDirectory(out), compare)


def _segment_files(
    segmenter: Segmenter, files: Mapping[str, Path], outputs: OutputDirectory, compare: bool
) -> SegmentOutputs:
    predict_panels = _build_panel_function(segmenter, compare)
    kinds = [kind for kind in _PATH_PATTERNS if compare or kind != "comparisons"]
    names = {kind: [_PATH_PATTERNS[kind].format(name) for name in files] for kind in kinds}
    _claim_directory(outputs, segmenter, files, list(chain(*names.values())))

    log_device(segmenter.device, segmenter.dtype)
    load_image = partial(open_image, orientation=segmenter.predictor.student.view.orientation)
    worker_count = resolve_worker_count(None)
    images = prefetch_map(load_image, files.values(), workers=worker_count, prefetch_count=2)
    with (
        Progress("Segmenting", len(files), "images") as progress,
        SerialExecutor(max_pending=2) as writer,
    ):
        for name, decoded in zip(files, images, strict=True):
            named = replace(decoded, id=name)
            writer.submit(partial(_write_outputs, outputs, segmenter, named, predict_panels(named)))
            progress.advance()
    paths = {kind: [str(outputs.directory / name) for name in names[kind]] for kind in kinds}
    return SegmentOutputs(segmenter.classes, random_weights=segmenter.random_weights, **paths)


def _build_panel_function(segmenter: Segmenter, compare: bool) -> Callable[[DecodedImage], Panels]:
    def predict_stages(decoded: DecodedImage) -> Panels:
        stages = list(segmenter.build_stages(decoded).items())
        return {title: stage().labels for title, stage in (stages if compare else stages[-1:])}

    if segmenter.addons or not compare:
        return predict_stages
    untrained = segmenter.build_untrained_predictor()
    if untrained is None:
        raise AttncacheError("--compare needs something to compare: a run, --segfix or --cue.")
    predictors = {"Untrained": untrained, "Trained": segmenter.predictor}
    return lambda decoded: {name: item(decoded.image).labels for name, item in predictors.items()}


def _claim_directory(
    outputs: OutputDirectory, segmenter: Segmenter, files: Mapping[str, Path], names: list[str]
) -> None:
    """Claim the output directory, unless that would mix settings or overwrite other files."""
    record = segmenter.to_record()
    outputs.claim_directory(RECORD_FILE, record, _DESCRIPTION, companion_files=[CLASSES_FILE])
    outputs.check_can_overwrite(names)
    for name, file in files.items():
        mask = outputs.directory / _PATH_PATTERNS["masks"].format(name)
        if exists(mask) and rendering.read_source_hash(mask) != hash_file(file):
            raise AttncacheError(f"{mask} is another image's mask. Rename {file}, or change --out.")
    lines = "".join(f"{'; '.join(words)}\n" for words in segmenter.predictor.classes)
    outputs.write_file(CLASSES_FILE, lines.encode())


def _write_outputs(
    outputs: OutputDirectory, segmenter: Segmenter, decoded: DecodedImage, panels: Panels
) -> None:
    *_, labels = panels.values()
    names, metadata = segmenter.classes, rendering.build_source_metadata(decoded)
    add_random_weights_flag(metadata, segmenter.random_weights)
    images = {"overlays": overlay.render_overlay_with_legend(decoded.image, labels, names)}
    if len(panels) > 1:
        images["comparisons"] = overlay.render_comparison(decoded.image, panels, names)
    mask = overlay.render_index_mask(labels, len(names))
    contents = {"masks": rendering.encode_image(mask, pnginfo=metadata)}
    contents |= {kind: rendering.encode_image(image, "jpeg") for kind, image in images.items()}
    for kind, content in contents.items():
        outputs.write_file(_PATH_PATTERNS[kind].format(decoded.id), content)
