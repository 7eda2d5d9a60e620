"""Add-ons: methods that produce additional label maps for an image, to score or to render.

They are implemented in `methods/`, and each is imported only when its option is set.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attncache.core.errors import AttncacheError
from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage
from attncache.data.labelled.classes import Classes
from attncache.inference.classifier import Classifier
from attncache.inference.decode import Segmentation
from attncache.inference.predictor import Predictor
from attncache.inference.settings import EvalSettings, StudentSource

ADDONS = {"primer": "attncache.methods.priming.addon", "segfix": "attncache.methods.segfix.addon"}
"""In order of application. Each module defines `open_addon`."""


class SavedClassifier(NamedTuple):
    classifier: Classifier
    examples_digest: str


class AddOn(ABC):
    """Wraps a predictor. The `id` of each `DecodedImage` that it receives is the image's name."""

    name: str
    """Its key in `ADDONS`, and in a result's conditions."""
    title: str
    """The title of its panel in a comparison."""
    identity: dict[str, Any]
    """The weights and settings that affect scores."""
    random_weights = False
    runs_student = False
    """Whether the add-on encodes each image itself, so that a batched encoding would be unused."""

    def resolve_student(self, source: StudentSource) -> StudentSource:
        """Return `source`, or the add-on's base student if it has one."""
        return source

    def resolve_classes(self, classes: Classes | None) -> Classes | None:
        """Return `classes`, or the add-on's default classes if it has any."""
        return classes

    def get_saved_classifier(self, classes: Classes) -> SavedClassifier | None:
        """Return the classifier that the add-on stores for `classes`, if any."""
        return None

    @abstractmethod
    def attach_predictor(self, predictor: Predictor | None, orientation: Orientation) -> None:
        """Use `predictor` (None for saved masks) from now on, on images in `orientation`."""

    @abstractmethod
    def segment_image(
        self, decoded: DecodedImage, segment_base: Callable[[], Segmentation]
    ) -> Segmentation:
        """Segment `decoded` with this add-on. `segment_base` segments without it."""


class AddOnContext(NamedTuple):
    """The device, dtype and images that add-ons run on."""

    device: torch.device
    dtype: torch.dtype
    images: Mapping[str, Path]
    """The image paths by name. Empty if they are not available in advance."""


def open_addons(settings: EvalSettings, context: AddOnContext) -> list[AddOn]:
    """Instantiate the add-ons that `settings` enables."""
    if settings.segfix is None and settings.get_section("segfix"):
        key = next(iter(settings.get_section("segfix")))
        raise AttncacheError(f"--set segfix.{key} needs --segfix.")
    primer_options = settings.primer, settings.cue, settings.prune
    options = {"primer": primer_options, "segfix": (settings.segfix,)}
    names = [name for name in ADDONS if any(option is not None for option in options[name])]
    return [import_module(ADDONS[name]).open_addon(settings, context) for name in names]


def resolve_student_source(addons: Sequence[AddOn], source: StudentSource) -> StudentSource:
    for addon in addons:
        source = addon.resolve_student(source)
    return source


def find_saved_classifier(addons: Sequence[AddOn], classes: Classes) -> SavedClassifier | None:
    return next(filter(None, (addon.get_saved_classifier(classes) for addon in addons)), None)
