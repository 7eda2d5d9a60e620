"""Render label maps: index masks, and overlays with a legend."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from skimage.color import rgb2lab

from attncache.core import geometry
from attncache.data.labelled.labels import IGNORE_INDEX, Labels
from attncache.inference.visualization.rendering import to_data_url
from attncache.inference.visualization.text import draw_text, measure_text_width

PREVIEW_SIDE = 320
MAX_LEGEND_ENTRIES = 24
_FIRST_COLOURS = ((34, 102, 238), (255, 136, 17), (17, 187, 119), (221, 34, 153), (238, 221, 34))
"""Blue, orange, green, magenta and yellow, since short class lists are the most common."""
_LAB_WEIGHTS = (1.5, 1, 1)
"""CIELAB overstates the distance between saturated colours, so lightness is weighted up."""


def build_palette(count: int) -> NDArray[np.uint8]:
    """Return (count, 3) RGB colours. They do not depend on `count`, and repeat after 256."""
    return _select_distinct_colours()[np.arange(count) % 256]


@cache
def _select_distinct_colours() -> NDArray[np.uint8]:
    """Select colours by farthest-point sampling in CIELAB (Glasbey et al., 2007).

    Greys and the darkest and lightest colours are excluded, since they are invisible as a tint.
    """
    colours = np.array(list(product(range(0, 256, 17), repeat=3)), np.uint8)
    lab = rgb2lab(colours)
    usable = (lab[:, 0] > 28) & (lab[:, 0] < 90) & (np.hypot(lab[:, 1], lab[:, 2]) > 22)
    colours, lab = colours[usable], lab[usable]
    palette = list(np.array(_FIRST_COLOURS, np.uint8))
    distances = np.full(len(lab), np.inf)
    for index in range(255):
        new_distances = np.linalg.norm((lab - rgb2lab(palette[index])) * _LAB_WEIGHTS, axis=1)
        distances = np.minimum(distances, new_distances)
        if index == len(palette) - 1:
            palette.append(colours[distances.argmax()])
    return np.stack(palette)


def render_index_mask(labels: Labels, class_count: int) -> Image.Image:
    """Return a palette image, or 16-bit greyscale if the ignore value 255 would be a class."""
    if class_count > 255:
        return Image.fromarray(labels)
    mask = Image.fromarray(labels.astype(np.uint8))
    mask.putpalette(build_palette(256).tobytes())
    return mask


def render_overlay(image: Image.Image, labels: Labels) -> Image.Image:
    """Blend the colours of `labels` over a greyscale `image`. Ignored pixels stay grey."""
    labels = np.asarray(Image.fromarray(labels).resize(image.size, Image.Resampling.NEAREST))
    grey, is_valid = image.convert("L").convert("RGB"), labels != IGNORE_INDEX
    count = int(labels.max(where=is_valid, initial=0)) + 1
    if count <= 255:  # Pillow looks up a palette much faster than NumPy indexes one
        colours = render_index_mask(labels, count).convert("RGB")
    else:
        colours = Image.fromarray(build_palette(count).take(labels, 0, mode="clip"))
    blended = Image.blend(grey, colours, 0.6)
    return blended if is_valid.all() else Image.composite(blended, grey, Image.fromarray(is_valid))


def render_overlay_with_legend(
    image: Image.Image, labels: Labels, names: Sequence[str]
) -> Image.Image:
    return _append_legend(render_overlay(image, labels), [labels], names)


def render_comparison(
    image: Image.Image, stages: Mapping[str, Labels], names: Sequence[str]
) -> Image.Image:
    """Render the labels of `stages` side by side under their titles, with contours."""
    line = _get_line_height(image)
    size, step = _get_font_size(line), image.width + line // 2
    sheet = Image.new("RGB", (step * len(stages) - line // 2, image.height + line), "white")
    for index, (title, labels) in enumerate(stages.items()):
        contours = np.zeros(labels.shape, bool)
        contours[1:] = labels[1:] != labels[:-1]
        contours[:, 1:] |= labels[:, 1:] != labels[:, :-1]
        panel = render_overlay(image, labels)
        panel.paste("white", mask=Image.fromarray(contours))
        sheet.paste(panel, (index * step, line))
        draw_text(sheet, (index * step + 2, 0.75 * line), title, size)
    return _append_legend(sheet, list(stages.values()), names)


def _get_line_height(image: Image.Image) -> int:
    return max(20, min(image.size) // 26)


def _get_font_size(line: int) -> int:
    return round(0.65 * line)


def _append_legend(image: Image.Image, maps: Sequence[Labels], names: Sequence[str]) -> Image.Image:
    """Append each class's mask value, name and area fraction in `maps`, in order of area."""
    areas = np.array([np.bincount(x.ravel(), minlength=len(names)) / x.size for x in maps]).T
    peak = areas.max(1)
    labels = [n for n in np.argsort(-peak, kind="stable")[:MAX_LEGEND_ENTRIES].tolist() if peak[n]]
    line = _get_line_height(image)
    size, colours = _get_font_size(line), build_palette(len(names))
    texts = [f"{n}: {names[n][:40]}  " + ", ".join(f"{x:.0%}" for x in areas[n]) for n in labels]
    width = image.width + round(max(measure_text_width(text, size) for text in texts)) + 2 * line
    sheet = Image.new("RGB", (width, max(image.height, line * (len(labels) + 1))), "white")
    sheet.paste(image)
    painter = ImageDraw.Draw(sheet)
    for row, (label, text) in enumerate(zip(labels, texts, strict=True)):
        x, y = image.width + 0.4 * line, (row + 0.5) * line
        painter.rectangle((x, y, x + 0.8 * line, y + 0.8 * line), tuple(colours[label].tolist()))
        draw_text(sheet, (x + 1.1 * line, y + 0.65 * line), text, size)
    return sheet


def render_preview(
    name: str, image: Image.Image, ground_truth: Labels, predicted: Labels
) -> dict[str, str]:
    """Return `name` and the data URLs of a report's three thumbnails."""
    thumbnail = Image.fromarray(geometry.resize_longest_side(image, PREVIEW_SIDE))
    maps = {"truth": ground_truth, "predicted": predicted}
    previews = {"image": thumbnail} | {key: render_overlay(thumbnail, maps[key]) for key in maps}
    return {"name": name} | {key: to_data_url(preview, "jpeg") for key, preview in previews.items()}
