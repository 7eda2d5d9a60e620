"""`attncache segfix apply`, `offsets` and `truth`: SegFix on files from other tools."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from attncache.core.config import Precision, validate_config
from attncache.core.errors import AttncacheError
from attncache.core.io.hashing import hash_json
from attncache.core.io.outputs import OutputDirectory
from attncache.core.recipe import Overrides
from attncache.core.settings import Orientation
from attncache.data.image import open_image
from attncache.data.labelled.benchmarks import BenchmarkSample
from attncache.data.labelled.dataset import SegmentationDataset
from attncache.data.labelled.labels import read_indices, read_palette
from attncache.data.labelled.predictions import CLASSES_FILE, MASKS_DIRECTORY
from attncache.data.pairing import find_files_by_name, find_images_by_name, pair_names
from attncache.inference.mask_metadata import add_random_weights_flag, has_random_weights_flag
from attncache.inference.settings import get_mask_orientation, split_overrides
from attncache.inference.visualization.rendering import encode_image
from attncache.methods.segfix.ground_truth import GroundTruthConfig, compute_ground_truth
from attncache.methods.segfix.matfiles import encode_ground_truth_mat, encode_offsets_mat
from attncache.methods.segfix.offsets import Offsets, shift_labels
from attncache.methods.segfix.sources import OffsetSource
from attncache.runtime import prefetch
from attncache.runtime.device import log_device, resolve_device, resolve_dtype
from attncache.runtime.progress import Progress

RECORD_FILE = "segfix.json"


@dataclass(frozen=True)
class SegFixOutputs:
    """Summary of the files that a SegFix command wrote."""

    out: str
    images: int
    files: int
    changed_pixels: int | None = None
    random_weights: bool = False


def apply_segfix(
    source: str | Path,
    images: str | Path,
    predictions: str | Path,
    out: str | Path,
    *,
    instances: bool = False,
    overrides: Overrides = (),
    precision: Precision = "fp32",
    device: str | None = None,
) -> SegFixOutputs:
    """Refine every PNG under `predictions`, and write it to the same relative path under `out`.

    Args:
        source: A SegFix run, a cache with offsets, or a directory of .mat offsets.
        instances: Each PNG is one object's mask, named IMAGE, IMAGE_* or IMAGE/*. The default
            `segfix.scale` is then 1 pixel instead of 2.
        overrides: `segfix.*` values, and `view.orientation`.
    """
    directory, out = Path(predictions).expanduser(), Path(out).expanduser()
    changes, orientation = _parse_overrides(overrides)
    if out.resolve() == directory.resolve():
        raise AttncacheError(f"--out {out} equals --predictions. Choose another directory.")
    masks = _exclude_output(out, find_files_by_name(directory, ".png"), directory)
    if not masks:
        raise AttncacheError(f"Found no PNG files in {directory}. Check --predictions.")
    paths = _find_images(images, out, directory)
    by_image = _group_masks(masks, paths, instances, images)
    paths = {name: paths[name] for name in by_image}
    provider = _open_source(source, changes, paths, precision, device)
    scale = 1 if instances and "scale" not in changes else provider.scale

    def check_image(name: str) -> None:
        _check_sizes(paths[name], by_image[name], orientation)

    list(prefetch.map_with_progress(check_image, list(paths), "Checking"))
    # Cityscapes lists each image's instance masks in a text file, by relative path.
    texts = _exclude_output(out, find_files_by_name(directory, ".txt"), directory).values()
    copies = {path.relative_to(directory).as_posix(): path for path in texts}
    class_list = directory.resolve().parent / CLASSES_FILE
    if directory.resolve().name == MASKS_DIRECTORY and class_list.is_file():
        copies.setdefault(CLASSES_FILE, class_list)  # `eval` reads the class indices from it
    names = {path: path.relative_to(directory).as_posix() for path in masks.values()}
    inputs = {"predictions": hash_json(str(directory.resolve())), "orientation": orientation}
    record = inputs | provider.identity | {"scale": scale}
    outputs = _claim_output(out, record, [*names.values(), *copies])
    for name, path in copies.items():
        outputs.write_file(name, path.read_bytes())

    def refine_masks(item: tuple[str, Offsets]) -> int:
        changed = 0
        for path in by_image[item[0]]:
            labels = read_indices(path, orientation)
            refined = shift_labels(labels, item[1], scale)
            outputs.write_file(names[path], _encode_mask(refined, path, provider.random_weights))
            changed += int((refined != labels).sum())
        return changed

    items = _iter_offsets(provider, paths, orientation, "Refining")
    workers = prefetch.resolve_worker_count(None)
    counts = prefetch.prefetch_map(refine_masks, items, workers=workers, prefetch_count=workers)
    return SegFixOutputs(str(out), len(paths), len(masks), sum(counts), provider.random_weights)


def export_offsets(
    source: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    overrides: Overrides = (),
    precision: Precision = "fp32",
    device: str | None = None,
) -> SegFixOutputs:
    """Write `STEM.mat` for each image, in the authors' format. See `apply_segfix` for arguments."""
    out, (changes, orientation) = Path(out).expanduser(), _parse_overrides(overrides)
    if "scale" in changes:
        raise AttncacheError("Offsets are stored unscaled. Remove segfix.scale.")
    paths = _find_images(images, out)
    provider = _open_source(source, changes, paths, precision, device)
    stems = _get_output_stems(paths)
    root = os.path.commonpath([path.resolve() for path in paths.values()])
    record = {"offsets": provider.identity, "orientation": orientation, "images": hash_json(root)}
    outputs = _claim_output(out, record, [f"{stem}.mat" for stem in stems.values()])

    def write_offsets(name: str, offsets: Offsets) -> None:
        outputs.write_file(f"{stems[name]}.mat", encode_offsets_mat(offsets))

    with prefetch.SerialExecutor(max_pending=2) as writer:
        for name, offsets in _iter_offsets(provider, paths, orientation, "Predicting"):
            writer.submit(partial(write_offsets, name, offsets))
    return SegFixOutputs(str(out), len(paths), len(paths), random_weights=provider.random_weights)


def export_truth(
    benchmark: str,
    data: str | Path,
    out: str | Path,
    *,
    instances: bool = False,
    split: str = "train",
    limit: int | None = None,
    labelled_only: bool = False,
    overrides: Overrides = (),
) -> SegFixOutputs:
    """Write `truth/STEM.mat` and `offsets/STEM.mat` per image. `overrides` sets `truth.*`."""
    out, (changes, others) = Path(out).expanduser(), split_overrides(overrides, "truth")
    if others:
        raise AttncacheError(f"--set {next(iter(others))}: only truth.* values can be set here.")
    config = validate_config(GroundTruthConfig, changes["truth"], "truth")
    dataset = SegmentationDataset(
        benchmark, data, split, limit=limit, labelled_only=labelled_only, instances=instances
    )
    samples = dataset.samples
    stems = _get_output_stems({sample.name: sample.image for sample in samples})
    names = [f"{kind}/{stem}.mat" for stem in stems.values() for kind in ("truth", "offsets")]
    record = {"truth": config.to_dict(), "data_digest": dataset.summary.digest}
    outputs = _claim_output(out, record, names)

    def write_sample(sample: BenchmarkSample) -> None:
        assert sample.labels is not None
        target = compute_ground_truth(sample.labels(), config)
        outputs.write_file(f"truth/{stems[sample.name]}.mat", encode_ground_truth_mat(target))
        outputs.write_file(f"offsets/{stems[sample.name]}.mat", encode_offsets_mat(target.offsets))

    list(prefetch.map_with_progress(write_sample, samples, "Writing"))
    return SegFixOutputs(str(out), len(samples), 2 * len(samples))


def _parse_overrides(overrides: Overrides) -> tuple[dict[str, Any], Orientation]:
    changes, others = split_overrides(overrides, "segfix")
    return changes["segfix"], get_mask_orientation(others)


def _open_source(
    source: str | Path,
    changes: Mapping[str, Any],
    paths: Mapping[str, Path],
    precision: Precision,
    device: str | None,
) -> OffsetSource:
    target_device = resolve_device(device)
    dtype = resolve_dtype(precision, target_device)
    provider = OffsetSource(source, changes, paths, target_device, dtype)
    log_device(target_device, dtype)
    return provider


def _find_images(images: str | Path, *excluded: Path) -> dict[str, Path]:
    """Find `images` by name, skipping those `excluded` directories that are below it."""
    root = Path(images).expanduser().resolve()
    nested = [path for path in excluded if root in path.resolve().parents]
    return find_images_by_name(images, nested)


def _exclude_output(out: Path, files: Mapping[str, Path], directory: Path) -> dict[str, Path]:
    """Exclude the `files` in `out` (earlier output), if `out` is below `directory`."""
    if directory.resolve() not in out.resolve().parents:
        return dict(files)
    return {name: p for name, p in files.items() if out.resolve() not in p.resolve().parents}


def _group_masks(
    masks: Mapping[str, Path], paths: Mapping[str, Path], instances: bool, images: str | Path
) -> dict[str, list[Path]]:
    def list_prefixes(name: str) -> list[str]:
        """Return the candidate image names for the mask `name`, longest first."""
        ends = range(len(name) - 1, name.rfind("/") + 1, -1)
        return [name, *(name[:end] for end in ends if instances and name[end] == "_")]

    parents = {name: name.rpartition("/")[0] for name in masks}
    by_parent = pair_names(set(parents.values()), paths) if instances else {}
    unmatched = [name for name in masks if parents[name] not in by_parent]
    by_prefix = pair_names({prefix for name in unmatched for prefix in list_prefixes(name)}, paths)
    by_image = defaultdict(list)
    for name, path in masks.items():
        matches = (by_parent.get(parents[name]), *map(by_prefix.get, list_prefixes(name)))
        image_name = next(filter(None, matches), None)
        if image_name is None:
            hint = "" if instances else ", or pass --instances for a mask of each object"
            raise AttncacheError(
                f"{path} matches no single image in {images}. Name it after its image{hint}."
            )
        by_image[image_name].append(path)
    return by_image


def _get_output_stems(paths: Mapping[str, Path]) -> dict[str, str]:
    """Map names to bare stems, as in the authors' layout, unless two images have the same stem."""
    stems = {name: path.stem for name, path in paths.items()}
    return stems if len(set(stems.values())) == len(stems) else {name: name for name in paths}


def _check_sizes(image: Path, masks: Iterable[Path], orientation: Orientation) -> None:
    size = open_image(image, orientation).image.size
    for path in masks:
        actual = read_indices(path, orientation).shape[::-1]
        if actual != size:
            raise AttncacheError(
                f"{path} is {actual[0]}×{actual[1]}, but {image} is {size[0]}×{size[1]}. Save "
                "masks at their image's size, and check view.orientation."
            )


def _claim_output(out: Path, record: dict[str, Any], names: Iterable[str]) -> OutputDirectory:
    outputs = OutputDirectory(out)
    outputs.claim_directory(RECORD_FILE, record, "SegFix output directory")
    outputs.check_can_overwrite(names)
    return outputs


def _iter_offsets(
    provider: OffsetSource, paths: Mapping[str, Path], orientation: Orientation, title: str
) -> Iterator[tuple[str, Offsets]]:
    load = partial(open_image, orientation=orientation)
    workers = prefetch.resolve_worker_count(None)
    loaded = prefetch.prefetch_map(load, paths.values(), workers=workers, prefetch_count=2)
    with Progress(title, len(paths), "images") as progress:
        for name, image in zip(paths, loaded, strict=True):
            yield name, provider.get_offsets(replace(image, id=name), orientation).offsets
            progress.advance()


def _encode_mask(labels: NDArray[Any], original: Path, random_weights: bool) -> bytes:
    """Encode `labels` as a PNG with the palette of `original`."""
    mask = Image.fromarray(labels)
    if palette := read_palette(original):
        mask.putpalette(palette)
    random_weights = random_weights or has_random_weights_flag(original)
    return encode_image(mask, pnginfo=add_random_weights_flag(PngInfo(), random_weights))
