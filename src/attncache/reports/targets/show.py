"""`attncache cache show`: a PNG sheet, and a page that shows any patch's row under the pointer."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attncache.cache.manifest import IMAGE_FIELD
from attncache.cache.reader import Cache
from attncache.cache.storage.store import Location
from attncache.core.errors import AttncacheError, CacheError
from attncache.core.io.files import check_output_directory
from attncache.core.io.outputs import OutputDirectory
from attncache.core.refine import refine_similarity
from attncache.core.settings import BLUR_SOURCE
from attncache.inference.visualization import rendering
from attncache.inference.visualization.rendering import THUMBNAIL_SIZE
from attncache.inference.visualization.text import draw_text
from attncache.reports.targets.sources import TargetSources

PAGE_FILE, SHEET_FILE = "cache.html", "cache.png"
MAX_IMAGES = 200
MAX_VALUES = 300_000_000
"""Matrix entries on one page: about what a browser opens without trouble."""
LEVELS_PER_OCTAVE = 12
"""The page stores attention as an 8-bit logarithm, within 3% of each value."""


@dataclass(frozen=True)
class ShowOutputs:
    ids: list[str]
    page: str
    sheet: str


def show_cache(
    cache: Location, out: str | Path = "attncache-show", *, ids: Sequence[str] = (), count: int = 4
) -> ShowOutputs:
    """Write `cache.html` and `cache.png` into the directory `out`.

    Args:
        ids: The images to show; by default `count` of them, evenly spaced in the cache.
    """
    sources, outputs = TargetSources(Cache(cache)), OutputDirectory(Path(out).expanduser())
    if count < 1:
        raise AttncacheError(f"--count must be at least 1, got {count}.")
    if not ids:
        available = sources.list_image_ids(IMAGE_FIELD)
        if not available:
            raise CacheError(f"No image is in every field of {cache}. Repeat `attncache extract`.")
        count = min(count, len(available))
        ids = [available[index * len(available) // count] for index in range(count)]
    max_count = min(MAX_VALUES // (len(sources.names) * sources.view.grid**4), MAX_IMAGES)
    if not max_count:
        raise AttncacheError(
            f"At grid {sources.view.grid}, even one image's maps are too large for a page. To look "
            "at the teachers, extract a few images with --grid 64 or less."
        )
    if len(ids) > max_count:
        raise AttncacheError(f"--count or --image must select at most {max_count}, got {len(ids)}.")
    check_output_directory(outputs.directory, PAGE_FILE, "visualization directory")
    outputs.check_can_overwrite([PAGE_FILE, SHEET_FILE])

    loss, entries, strips, blurs = sources.loss, [], [], {}
    for image_id in ids:
        pixels, grid = sources.cache.read(IMAGE_FIELD, image_id), sources.get_grid(image_id)
        similarity = sources.compute_similarity(image_id, grid)
        attention = {name: sources.read_attention(name, image_id, grid) for name in sources.names}
        maps = {"DINOv2": similarity}
        for name, matrix in attention.items():
            target = refine_similarity(similarity, matrix, loss.refine_weight, loss.unit_diagonal)
            maps[f"{name} attention"] = matrix.sqrt()
            maps[f"{name} target, w = {loss.refine_weight:g}"] = target
            maps[f"{name} change, T - S"] = target - similarity
        strips.append((image_id, rendering.render_row_heatmaps(pixels, maps, grid)))
        blur, shape = attention.pop(BLUR_SOURCE), f"{grid.h},{grid.w}"
        if shape not in blurs:
            blurs[shape] = _pack_attention(blur)
        entry = {
            "id": image_id,
            "url": rendering.to_data_url(Image.fromarray(pixels)),
            "size": pixels.shape[1::-1],
            "grid": grid,
            "patch": rendering.get_central_patch(pixels, grid),
            "similarity": _pack_levels((similarity + 1) * 127.5),
            "attention": {name: _pack_attention(a) for name, a in attention.items()},
        }
        entries.append(entry)

    ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
    data = {
        "side": sources.view.grid,
        "sources": sources.names,
        "images": entries,
        "blurs": blurs,
        "levelsPerOctave": LEVELS_PER_OCTAVE,
        "unitDiagonal": loss.unit_diagonal,
        "colours": list(rendering.apply_colormap(ramp).tobytes()),
    }
    random_weights = sources.cache.random_weights
    values = {"data": data, "weight": loss.refine_weight, "random_weights": random_weights}
    page = rendering.render_template("attncache.reports.targets", "show.html", **values)
    outputs.write_file(PAGE_FILE, page)
    outputs.write_file(SHEET_FILE, rendering.encode_image(_render_sheet(strips, random_weights)))
    paths = (str(outputs.directory / name) for name in (PAGE_FILE, SHEET_FILE))
    return ShowOutputs(list(ids), *paths)


def _pack_levels(levels: Tensor) -> str:
    content = levels.round().clamp(0, 255).to(torch.uint8).numpy().tobytes()
    return base64.b64encode(zlib.compress(content, 1)).decode()


def _pack_attention(attention: Tensor) -> str:
    """Quantise `attention` logarithmically: level 255 is the row's maximum, and level 0 is zero."""
    relative = attention / attention.amax(-1, keepdim=True)
    return _pack_levels(255 + LEVELS_PER_OCTAVE * relative.log2())


def _render_sheet(
    strips: Sequence[tuple[str, Mapping[str, Image.Image]]], random_weights: bool
) -> Image.Image:
    """Render one row of heatmaps for each of `strips`, under a line of titles."""
    line, step, size = 24, THUMBNAIL_SIZE + 4, 14
    tops = np.cumsum([line, *(line + strip["Image"].height + 4 for _, strip in strips)]).tolist()
    sheet = Image.new("RGB", (4 + step * len(strips[0][1]), tops[-1]), "white")
    for column, title in enumerate(strips[0][1]):
        note = " (random weights)" if random_weights and not column else ""
        draw_text(sheet, (4 + column * step, 18), title + note, size)
    for top, (image_id, strip) in zip(tops, strips, strict=False):
        draw_text(sheet, (4, top + 18), " ".join(image_id.split()), size)
        for column, image in enumerate(strip.values()):
            sheet.paste(image, (4 + column * step, top + line))
    return sheet
