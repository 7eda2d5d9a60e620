"""`attncache.Segmenter`: compute labels and probabilities for single images."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from attncache.core.config import Precision
from attncache.core.errors import AttncacheError
from attncache.core.recipe import Overrides, RecipeLike
from attncache.data.image import DecodedImage, hash_file, open_image, to_upright_rgb
from attncache.data.labelled.classes import Classes, ClassesLike, has_background, parse_classes
from attncache.data.labelled.examples import (
    ExampleCrop,
    find_examples_in_directories,
    list_class_directories,
)
from attncache.inference import addons
from attncache.inference.decode import Segmentation
from attncache.inference.predictor import Predictor, build_classifier
from attncache.inference.protocols import EvalProtocol, resolve_protocol
from attncache.inference.settings import EvalSettings, StudentSource, split_overrides
from attncache.inference.vocabulary import expand_class_synonyms, is_bare_background
from attncache.runs.load import TrainedStudent
from attncache.runs.serialization import find_saved_model
from attncache.runtime.device import resolve_device, resolve_dtype
from attncache.runtime.kernels import freeze_for_inference

ImageLike = str | Path | Image.Image | NDArray[np.uint8]
_WINDOW_KEYS = ("short_side", "long_side", "window", "stride", "pad_multiple")


class Segmenter:
    """Labels every pixel of an image with one of `classes`.

    >>> segmenter = Segmenter("runs/sam", "background, cat, dog")
    >>> result = segmenter("image.jpg")
    >>> result.labels.shape, result.probabilities.shape
    ((375, 500), (3, 375, 500))

    Attributes:
        classes: The classes' names. A label is an index into this list.
        random_weights: Whether the student, its teachers or an add-on had random weights.
    """

    def __init__(
        self,
        run: str | Path | TrainedStudent,
        classes: ClassesLike | None = None,
        *,
        examples: str | Path | None = None,
        protocol: str | None = None,
        overrides: Overrides = (),
        blend: float | None = None,
        original: str | Path | None = None,
        recipe: RecipeLike = None,
        cue: ClassesLike | None = None,
        primer: str | Path | None = None,
        prune: str | None = None,
        precision: Precision = "fp32",
        device: str | None = None,
    ) -> None:
        """Load the student and embed the classes.

        Args:
            run: Anything that `load_student` takes, with its `blend`, `original` and `recipe`; a
                loaded student, which is copied; a recipe, for its untrained student; or a
                primer, for itself and its student.
            classes: Names, "cat, dog", or a text file; by default the primer's. `;` adds
                synonyms, which replace the default synonyms of "background" and a few other names.
            examples: A directory with one subdirectory of images per class, used instead of text.
            protocol: `declip` (the default), `proxyclip`, `clearclip` or `single`.
            overrides: `protocol.*` values, and `student.attention`; for a recipe, any of its keys.
                `protocol.smooth` is true unless it is set.
            cue: The classes that are present in the images; by default all of `classes`.
            primer: Conditions the student on `cue`.
            prune: Restrict labels to `cue`: by `logits`, or `relabel` others as the background.
            device: By default the device of a loaded student, or else the GPU if there is one.
        """
        sections, remaining = split_overrides(overrides, "protocol")
        source = StudentSource(blend=blend, original=original, recipe=recipe, overrides=remaining)
        if isinstance(run, TrainedStudent):
            if source != StudentSource():
                raise AttncacheError("`run` is already loaded. Pass its options to `load_student`.")
            device = device or str(run.device)
        elif primer is None and _is_primer(run):
            primer = run
        else:
            source = source.resolve_name(run)
        settings = EvalSettings(protocol, sections, examples, primer=primer, cue=cue, prune=prune)
        self.device = resolve_device(device)
        self.dtype = resolve_dtype(precision, self.device)
        self.addons = addons.open_addons(settings, addons.AddOnContext(self.device, self.dtype, {}))

        words, self._examples = self._find_classes(classes, examples)
        self.classes = [synonyms[0] for synonyms in words]
        saved = addons.find_saved_classifier(self.addons, words) if self._examples is None else None
        by_text = self._examples is None and saved is None
        resolved = _resolve_protocol(settings, words, by_text)
        self._prompts = words
        if by_text and primer is None:  # a primer was trained against the unexpanded words
            self._prompts = expand_class_synonyms(words, resolved.background_words)

        if isinstance(run, TrainedStudent):
            student = deepcopy(run)
        else:
            student = addons.resolve_student_source(self.addons, source).load_student()
        freeze_for_inference(student, self.device, self.dtype)
        arguments = student, self._prompts, resolved, self._examples, self.dtype
        classifier = saved.classifier if saved else build_classifier(*arguments)
        self.predictor = Predictor(student, words, classifier, resolved, self.dtype)
        for addon in self.addons:
            addon.attach_predictor(self.predictor, student.view.orientation)

    def __call__(self, image: ImageLike) -> Segmentation:
        """Segment a file, a Pillow image, or a uint8 array: RGB (H, W, 3), RGBA or grey (H, W).

        The result has the image's size, after EXIF orientation.
        """
        *_, last = self.build_stages(self._decode_image(image)).values()
        return last()

    @property
    def random_weights(self) -> bool:
        return self.predictor.student.random_weights or any(a.random_weights for a in self.addons)

    def add_addon(self, addon: addons.AddOn) -> None:
        """Apply `addon` after the existing add-ons."""
        addon.attach_predictor(self.predictor, self.predictor.student.view.orientation)
        self.addons.append(addon)

    def build_stages(self, decoded: DecodedImage) -> dict[str, Callable[[], Segmentation]]:
        """Return lazy segmentations of `decoded` by title: the base, then one after each add-on."""
        stage = cache(partial(self.predictor, decoded.image))
        stages: dict[str, Callable[[], Segmentation]] = {"Before": stage}
        for addon in self.addons:
            stage = cache(partial(addon.segment_image, decoded, stage))
            stages[addon.title] = stage
        return stages

    def build_untrained_predictor(self) -> Predictor | None:
        """Return the predictor with the student's initial weights, if those are recorded."""
        student = self.predictor.student.load_initial_student()
        if student is self.predictor.student:
            return None
        freeze_for_inference(student, self.device, self.dtype)
        return replace(self.predictor, student=student)

    def to_record(self) -> dict[str, Any]:
        """Return everything that determines the labels, as JSON-compatible values."""
        predictor = self.predictor
        record: dict[str, Any] = {
            "classes": predictor.classes,
            "examples": [[e.label, hash_file(e.image)] for e in self._examples or ()],
            "protocol": predictor.protocol.to_dict(),
            "model": predictor.student.get_provenance(),
            "student": predictor.student.config.model_dump(mode="json", exclude={"weights"}),
            "view": predictor.student.view.to_dict(),
            "prompts": self._prompts,
            "random_weights": self.random_weights,
        }
        return record | {addon.name: addon.identity for addon in self.addons}

    def _find_classes(
        self, classes: ClassesLike | None, examples: str | Path | None
    ) -> tuple[Classes, list[ExampleCrop] | None]:
        root = None if examples is None else Path(examples).expanduser()
        if classes is None and root is not None:
            names = [directory.name for directory in list_class_directories(root)]
            classes = sorted(names, key=lambda name: name.casefold() != "background")
        words = None if classes is None else parse_classes(classes)
        for addon in self.addons:
            words = addon.resolve_classes(words)
        if words is None:
            raise AttncacheError('Pass --classes, as in "cat, dog", or --examples.')
        if root is None:
            return words, None
        crops = find_examples_in_directories(root, words)
        if missing := set(range(len(words))) - {crop.label for crop in crops}:
            name = words[min(missing)][0]
            raise AttncacheError(f"--examples {root} has no subdirectory for {name!r}. Add one.")
        return words, crops

    def _decode_image(self, image: ImageLike) -> DecodedImage:
        orientation = self.predictor.student.view.orientation
        if isinstance(image, str | Path):
            return open_image(Path(image).expanduser(), orientation)
        if isinstance(image, np.ndarray):
            has_image_shape = image.ndim == 2 or image.shape[2:] in ((3,), (4,))
            if image.dtype != np.uint8 or not has_image_shape:
                raise AttncacheError(
                    "`image` must be uint8 with shape (H, W, 3), (H, W, 4) or (H, W), got "
                    f"{image.dtype} with shape {image.shape}."
                )
            image = Image.fromarray(image)
        if not isinstance(image, Image.Image):
            raise AttncacheError(
                f"`image` must be a path, Pillow image or uint8 array, got {type(image).__name__}."
            )
        if 0 in image.size:
            raise AttncacheError(f"`image` has size {image.size}; expected at least one pixel.")
        return DecodedImage("", to_upright_rgb(image.copy(), orientation), "")


def _is_primer(run: str | Path) -> bool:
    saved = find_saved_model(Path(run).expanduser())
    return saved is not None and saved.kind == "prime"


def _resolve_protocol(settings: EvalSettings, classes: Classes, by_text: bool) -> EvalProtocol:
    """Resolve the protocol with smoothing on by default, and reject overrides without an effect."""
    overrides = settings.get_section("protocol")
    protocol = resolve_protocol(
        settings.protocol,
        "",
        {"smooth": True, **overrides},
        by_example=not by_text,
        background=has_background(classes),
    )
    unused = {"boundary_pixels": "it only affects scores"}
    if not protocol.sliding:
        unused |= dict.fromkeys(_WINDOW_KEYS, "the image is encoded in one forward pass")
    if settings.primer is None:
        if not any(map(is_bare_background, classes)):
            unused["background_words"] = 'no class is just "background"'
        if not by_text:
            unused |= dict.fromkeys(("templates", "background_words"), "the classes have examples")
    for key in overrides:
        if key in unused:
            raise AttncacheError(f"protocol.{key} has no effect, since {unused[key]}. Remove it.")
    return protocol
