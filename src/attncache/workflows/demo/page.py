"""The demo's HTML page: masks before and after training, and the teachers' outputs."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from attncache.cache.manifest import IMAGE_FIELD
from attncache.cache.reader import Cache
from attncache.core import geometry
from attncache.core.recipe import load_recipe
from attncache.core.refine import refine_similarity
from attncache.data.collection import ImageCollection
from attncache.data.image import load_collection_image
from attncache.data.labelled.classes import Classes
from attncache.inference.segmenter import Segmenter
from attncache.inference.visualization import overlay, rendering
from attncache.reports.targets.sources import TargetSources
from attncache.runs.load import TrainedStudent, load_student, untrained_student
from attncache.runs.run_directory import RunSummary
from attncache.runtime.device import resolve_device

PAGE_FILE = "report.html"
IMAGE_SIZE = 448


def render_demo_page(
    run_directory: Path,
    images: ImageCollection,
    cache: Cache,
    classes: Classes,
    models: Sequence[str],
    run: RunSummary,
    device: str | None,
) -> bytes:
    """Render a self-contained page for the images in `cache` and the run in `run_directory`."""
    sources = TargetSources(cache)
    recipe, previews, masks = sources.recipe, {}, {}
    for image_id in cache.ids:
        image = load_collection_image(images, image_id, recipe.view.orientation).image
        previews[image_id] = Image.fromarray(geometry.resize_longest_side(image, IMAGE_SIZE))
        masks[image_id] = {"Image": rendering.to_data_url(previews[image_id], "jpeg")}
    names, device = [";".join(synonyms) for synonyms in classes], str(resolve_device(device))

    def add_column(title: str, student: TrainedStudent) -> None:
        segmenter = Segmenter(student, names, protocol="single", precision="auto", device=device)
        for image_id, image in previews.items():
            blended = overlay.render_overlay(image, segmenter(image).labels)
            masks[image_id][title] = rendering.to_data_url(blended, "jpeg")

    calibrated = recipe.student.attention == "calibrated"
    baseline = load_recipe(recipe, {"student.attention": "csa"}) if calibrated else recipe
    add_column("Untrained", untrained_student(baseline))
    if calibrated:
        add_column("Untrained, calibrated", untrained_student(recipe))
    add_column("Trained", load_student(run_directory))

    colours = ["#" + colour.tobytes().hex() for colour in overlay.build_palette(len(classes))]
    return rendering.render_template(
        "attncache.workflows.demo",
        "demo.html",
        models=models,
        run=run,
        calibrated=calibrated,
        weight=recipe.loss.refine_weight,
        legend=[(synonyms[0], colour) for synonyms, colour in zip(classes, colours, strict=True)],
        masks=masks,
        maps={image_id: _render_teacher_maps(sources, image_id) for image_id in cache.ids},
    )


def _render_teacher_maps(sources: TargetSources, image_id: str) -> dict[str, str]:
    grid, loss = sources.get_grid(image_id), sources.loss
    similarity = sources.compute_similarity(image_id, grid)
    attention = sources.read_attention("sam", image_id, grid)
    refined = refine_similarity(similarity, attention, loss.refine_weight, loss.unit_diagonal)
    maps = {"DINOv2 correlation": similarity, "SAM attention": attention.sqrt()}
    maps["Refined correlation"] = refined
    heatmaps = rendering.render_row_heatmaps(sources.cache.read(IMAGE_FIELD, image_id), maps, grid)
    return {title: rendering.to_data_url(heatmap) for title, heatmap in heatmaps.items()}
