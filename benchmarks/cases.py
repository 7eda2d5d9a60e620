"""The inputs and cases of `commands`. Each case reads the outputs of earlier ones.

The models are `tiny`'s, so the timings measure everything else: start-up, decoding, resizing,
reading and writing. The caches have the full study's grid and crop size.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import attncache
from attncache.workflows.demo.run import list_bundled_images

SIZES = {"small": ((640, 480), 16), "12mp": ((4000, 3000), 2), "panorama": ((16000, 2000), 1)}
"""The (width, height) and the image count of each input."""
LABELLED = ("small", "12mp")
CLASS_COUNT = 150
LARGE = "--grid 35 --set student.options.img_size=224"
LARGE_OPTIONS: dict[str, Any] = {"grid": 35, "overrides": ["student.options.img_size=224"]}


class Case(NamedTuple):
    name: str
    command: str | None
    call: Callable[[], Any] | None
    """The equivalent Python call."""


def write_inputs(directory: Path) -> None:
    """Write images to `directory`, and for `LABELLED` also class and foreground masks."""
    rng = np.random.default_rng(0)
    for name, (size, count) in SIZES.items():
        for part in ("images", "masks", "foreground"):
            (directory / name / part).mkdir(parents=True)
        (directory / name / "classes.txt").write_text(
            "".join(f"thing {n}\n" for n in range(CLASS_COUNT))
        )
        for index, path in zip(range(count), cycle(list_bundled_images())):
            with Image.open(path) as image:
                resized = image.convert("RGB").resize(size)
            resized.save(directory / name / f"images/{index}.jpg", quality=92 - index // 12)
            if name in LABELLED:  # brightness bands give regions with realistic boundaries
                bands = np.asarray(resized.convert("L").resize((32, 24)).resize(size)) // 32
                classes = rng.integers(CLASS_COUNT, size=8, dtype=np.uint8)
                Image.fromarray(classes[bands]).save(directory / name / f"masks/{index}.png")
                Image.fromarray(bands > 3).save(directory / name / f"foreground/{index}.png")


def iter_cases() -> Iterator[Case]:
    yield Case("--help", "--help", None)
    yield from iter_cache_cases()
    yield from iter_training_cases()
    for name in SIZES:
        yield from iter_segmenting_cases(name)
    for name in LABELLED:
        yield from iter_scoring_cases(name)
        yield from iter_method_training_cases(name)
    for name, other in (
        LABELLED,
        LABELLED[::-1],
    ):  # a method must not be scored on its training data
        yield from iter_method_cases(name, other)
    for to in ("open-clip", "onnx"):
        call = partial(attncache.export_run, "quick-run", to, to)
        yield Case(f"export to {to}", f"export quick-run --to {to} --out {to}", call)
    yield Case("report, one run", "report run", partial(attncache.write_report, "run"))


def iter_cache_cases() -> Iterator[Case]:
    yield Case(
        _format_name("cache plan", "small"),
        "cache plan small/images --recipe b16-35",
        partial(attncache.plan_cache, "small/images"),
    )
    teachers = ["dino", "crops", "ijepa"]
    for name in SIZES:
        extract = partial(attncache.extract_cache, f"{name}/images", **LARGE_OPTIONS)
        yield Case(
            _format_name("extract", name),
            f"extract {name}/images --cache {name}.cache --recipe tiny {LARGE} --draws 6 "
            f"--teacher {' --teacher '.join(teachers)}",
            partial(extract, f"{name}.cache", recipe="tiny", teachers=teachers, draws=6),
        )
        yield Case(
            _format_name("extract a dense target", name),
            f"extract {name}/images --cache {name}.quick --recipe quick-tiny {LARGE} "
            "--set teachers.clip.window_stride=8",
            partial(
                extract,
                f"{name}.quick",
                recipe="quick-tiny",
                overrides=[*LARGE_OPTIONS["overrides"], "teachers.clip.window_stride=8"],
            ),
        )
    yield Case("cache info", "cache info small.cache", partial(attncache.cache_info, "small.cache"))
    yield Case(
        "cache verify", "cache verify small.cache", partial(attncache.verify_cache, "small.cache")
    )
    yield Case(
        "cache convert",
        "cache convert small.cache tar.cache --format webdataset",
        partial(attncache.convert_cache, "small.cache", "tar.cache", format="webdataset"),
    )
    yield Case(
        "cache show",
        "cache show small.cache --out show",
        partial(attncache.show_cache, "small.cache", out="show"),
    )
    yield Case("CacheDataset, one epoch", None, lambda: list(_iter_item_sizes("small.cache")))


def iter_training_cases() -> Iterator[Case]:
    for cache, source, batch, run in (
        ("small.cache", "ijepa", 1, "run"),
        ("small.cache", "ijepa", 16, "batched-run"),
        ("tar.cache", "ijepa", 16, "tar-run"),
        ("small.quick", "none", 8, "quick-run"),
    ):
        steps = SIZES["small"][1] // batch
        options = {"source": source, "batch_size": batch, "steps": steps}
        yield Case(
            f"train from {cache}, batch {batch}",
            f"train --cache {cache} --source {source} --out {run} --batch-size {batch} "
            f"--steps {steps}",
            partial(attncache.train_student, cache, run, **options),
        )
    eval_options = {"benchmarks": [("folder", "small")], "protocol": "single", "limit": 1}
    sweep = {"vary": {"loss.refine_weight": [0.3, 1]}, "repeats": 2, "steps": 2}
    yield Case(
        "ablate, ten runs",
        "ablate --cache small.cache --out study --vary loss.refine_weight=0.3,1 --repeats 2 "
        "--steps 2 --benchmark folder --data small --protocol single --limit 1",
        partial(attncache.ablate, "small.cache", "study", **sweep, **eval_options),
    )
    yield Case("report, ten runs", "report study", partial(attncache.write_report, "study"))


def iter_segmenting_cases(name: str) -> Iterator[Case]:
    images, classes = f"{name}/images", "background,cat,dog"
    segment = partial(attncache.segment, "quick-run", images, classes=classes)
    command = f"segment quick-run {images} --classes {classes}"
    yield Case(
        _format_name("segment", name),
        f"{command} --out {name}.cut",
        partial(segment, f"{name}.cut"),
    )
    yield Case(
        _format_name("segment --compare", name),
        f"{command} --compare --out {name}.both",
        partial(segment, f"{name}.both", compare=True),
    )

    def segment_in_memory() -> None:
        segmenter = attncache.Segmenter("quick-run", classes)
        for path in Path(images).iterdir():
            segmenter(path)

    yield Case(_format_name("Segmenter", name), None, segment_in_memory)


def iter_scoring_cases(name: str) -> Iterator[Case]:
    command = f"eval quick-run --benchmark folder --data {name}"
    evaluate = partial(attncache.evaluate, "quick-run", benchmark="folder", data=name)
    yield Case(
        _format_name("eval", name),
        f"{command} --protocol proxyclip --out {name}.json",
        partial(evaluate, protocol="proxyclip", out=f"{name}.json"),
    )
    yield Case(
        _format_name("eval, smoothed", name),
        f"{command} --protocol single --set protocol.smooth=true --out {name}.smooth.json",
        partial(
            evaluate,
            protocol="single",
            overrides=["protocol.smooth=true"],
            out=f"{name}.smooth.json",
        ),
    )
    yield Case(
        _format_name("cache score", name),
        f"cache score {name}.quick --benchmark folder --data {name}",
        partial(attncache.score_cache, f"{name}.quick", "folder", name),
    )


def iter_method_training_cases(name: str) -> Iterator[Case]:
    data, images, masks = (
        f"--benchmark folder --data {name}",
        f"{name}/images",
        f"{name}/foreground",
    )
    flags, options = "--steps 8 --batch-size 2", {"steps": 8, "batch_size": 2}
    segfix, primer, focus = (f"{name}.{method}" for method in ("segfix", "primer", "focus"))
    yield Case(
        _format_name("segfix train", name),
        f"segfix train {data} --recipe segfix-tiny {flags} --out {segfix}",
        partial(attncache.train_segfix, "folder", name, segfix, recipe="segfix-tiny", **options),
    )
    train_primer = partial(attncache.train_primer, "quick-run", recipe="prime-demo", **options)
    yield Case(
        _format_name("prime train", name),
        f"prime train quick-run {data} --recipe prime-demo {flags} --out {primer}",
        partial(train_primer, "folder", name, primer),
    )
    yield Case(
        _format_name("focus train", name),
        f"focus train --images {images} --masks {masks} --recipe focus-tiny {flags} --out {focus}",
        partial(attncache.train_focus, images, masks, focus, recipe="focus-tiny", **options),
    )


def iter_method_cases(name: str, trained_on: str) -> Iterator[Case]:
    images, masks, predicted = f"{name}/images", f"{name}/foreground", f"{name}.predicted"
    segfix, primer, focus = (f"{trained_on}.{method}" for method in ("segfix", "primer", "focus"))
    yield Case(
        _format_name("segfix apply", name),
        f"segfix apply {segfix} --images {images} --predictions {name}/masks --out {name}.fixed",
        partial(attncache.apply_segfix, segfix, images, f"{name}/masks", f"{name}.fixed"),
    )
    evaluate_primer = partial(attncache.evaluate_primer, protocol="single", limit=1, noise=[0])
    yield Case(
        f"prime eval, 1 × {name}",
        f"prime eval {primer} --benchmark folder --data {name} --protocol single --limit 1 "
        "--noise 0",
        partial(evaluate_primer, primer, benchmark="folder", data=name),
    )
    yield Case(
        _format_name("focus predict", name),
        f"focus predict {focus} --images {images} --out {predicted}",
        partial(attncache.predict_focus, focus, images, predicted),
    )
    yield Case(
        _format_name("focus eval", name),
        f"focus eval --predictions {predicted} --masks {masks}",
        partial(attncache.evaluate_foreground, predicted, masks),
    )


def _format_name(action: str, name: str) -> str:
    return f"{action}, {SIZES[name][1]} × {name}"


def _iter_item_sizes(cache: str) -> Iterator[int]:
    dataset = attncache.CacheDataset(cache, "blur")
    return (len(dataset[index]) for index in range(len(dataset)))
