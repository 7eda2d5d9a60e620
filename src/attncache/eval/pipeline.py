"""The evaluation loop: load, encode, decode and score images, with the stages overlapped.

Loader threads read each distinct image once and group the images into chunks. The calling thread
encodes a chunk in batches, once for all tasks that use the same windows, and worker threads score
the previous chunk meanwhile. Memory holds at most three chunks, plus one image per loader thread.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from attncache.core.grouping import group_indices
from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage, open_image
from attncache.data.labelled.dataset import SegmentationDataset, check_mask_size
from attncache.data.labelled.labels import Labels
from attncache.eval.addon_scoring import EvalAddOn, Prediction
from attncache.inference.encode import EncoderInput, WindowLayout, plan_layout, prepare_input
from attncache.inference.predictor import Predictor
from attncache.runtime.distributed import DistributedContext
from attncache.runtime.prefetch import prefetch_map, resolve_worker_count
from attncache.runtime.progress import Progress
from attncache.runtime.transfer import download_async

MAX_CHUNK_IMAGES = {"cpu": 4, "cuda": 64}
MAX_CHUNK_TOKENS = 2**18
"""Bounds a chunk's features: 512 MB at 512 channels."""
MAX_CHUNK_PIXELS = 2**25
"""Bounds a chunk's images and label maps. An image counts once for each task that scores it."""


@dataclass(frozen=True)
class ScoringTask[S]:
    """How the images of one benchmark are predicted and scored."""

    dataset: SegmentationDataset
    source: Predictor | Callable[[DecodedImage], Prediction]
    """A predictor, whose encoder runs in batches, or a function of one image."""
    score: Callable[[int, DecodedImage, Labels, Prediction], S]
    """Takes the sample index, image, ground truth and prediction. Runs on a worker thread."""
    addons: Sequence[EvalAddOn] = ()
    needs_features: bool = False
    """Whether `score` reads `Prediction.features`, which costs a single pass for each image."""


class _SampleRef(NamedTuple):
    task_index: int
    sample_index: int


class _LoadedSample(NamedTuple):
    ref: _SampleRef
    decoded: DecodedImage
    ground_truth: Labels
    label_layout: WindowLayout | None
    feature_layout: WindowLayout | None


class _LoadedImage(NamedTuple):
    """One image file, with its sample in each task and one encoder input per distinct layout."""

    samples: list[_LoadedSample]
    inputs: dict[WindowLayout, EncoderInput]


def get_image_keys(dataset: SegmentationDataset) -> list[str | Path]:
    """Return each sample's SHA-256, or its path if the file is unreadable."""
    pairs = zip(dataset.summary.image_hashes, dataset.samples, strict=True)
    return [sha256 or sample.image for sha256, sample in pairs]


def run_tasks[S](
    tasks: Sequence[ScoringTask[S]],
    orientation: Orientation,
    distributed: DistributedContext,
    before_chunk: Callable[[], None] | None = None,
) -> list[list[S]]:
    """Return each task's scores in sample order, on every rank of `distributed`.

    The predictors of `tasks` must share one student and dtype. Ranks take whole blocks of images,
    so batches and rounding do not depend on the world size. `before_chunk` is called before each
    chunk is encoded, and may raise to cancel the evaluation.
    """
    task_keys = [get_image_keys(task.dataset) for task in tasks]
    refs = [[_SampleRef(i, j) for j in range(len(keys))] for i, keys in enumerate(task_keys)]
    all_refs, block_size = list(chain(*refs)), MAX_CHUNK_IMAGES[distributed.device.type]
    blocks = list(batched(group_indices(chain(*task_keys)).values(), block_size))
    local_blocks = distributed.select_local_items(blocks)
    local_images = [[all_refs[index] for index in indices] for indices in chain(*local_blocks)]

    scores: dict[_SampleRef, S] = {}
    sample_count, workers = sum(map(len, local_images)), resolve_worker_count(None)
    with ExitStack() as stack:
        progress = Progress("Evaluating", sample_count, "images", enabled=distributed.rank == 0)
        stack.enter_context(progress)
        load_image = partial(_load_image, tasks, orientation)
        images = prefetch_map(load_image, local_images, workers=workers, prefetch_count=workers)
        stack.enter_context(closing(images))
        chunks = _prefetch_items(_split_chunks(images, block_size))
        stack.enter_context(closing(chunks))
        pool = ThreadPoolExecutor(workers)
        stack.callback(pool.shutdown, cancel_futures=True)

        def collect_scores(futures: dict[_SampleRef, Future[S]]) -> None:
            for ref, future in futures.items():
                scores[ref] = future.result()
                progress.advance()

        previous: dict[_SampleRef, Future[S]] = {}
        for chunk in chunks:
            if before_chunk:
                before_chunk()
            current = {ref: pool.submit(job) for ref, job in _predict_chunk(tasks, chunk)}
            collect_scores(previous)
            previous = current
        collect_scores(previous)

    for rank_scores in distributed.all_gather_object(scores):
        scores |= rank_scores
    return [[scores[ref] for ref in task_refs] for task_refs in refs]


def _load_image(
    tasks: Sequence[ScoringTask[Any]], orientation: Orientation, refs: Sequence[_SampleRef]
) -> _LoadedImage:
    samples = [tasks[task_index].dataset.samples[sample_index] for task_index, sample_index in refs]
    decoded, loaded = open_image(samples[0].image, orientation), _LoadedImage([], {})

    def add_input(predictor: Predictor, *, single: bool) -> WindowLayout:
        student, image = predictor.student, decoded.image
        layout = plan_layout(student, image.size, predictor.protocol, single=single)
        if layout not in loaded.inputs:
            loaded.inputs[layout] = prepare_input(student, image, layout)
        return layout

    for ref, sample in zip(refs, samples, strict=True):
        assert sample.labels is not None
        ground_truth, task = sample.labels(orientation=orientation), tasks[ref.task_index]
        check_mask_size(ground_truth, decoded.image, f"The labels of {sample.image} are")
        label_layout = feature_layout = None
        if isinstance(task.source, Predictor):
            label_layout = add_input(task.source, single=False)
            feature_layout = add_input(task.source, single=True) if task.needs_features else None
        named = replace(decoded, id=sample.name)
        loaded.samples.append(_LoadedSample(ref, named, ground_truth, label_layout, feature_layout))
    return loaded


def _split_chunks(images: Iterable[_LoadedImage], block_size: int) -> Iterator[list[_LoadedImage]]:
    """End a chunk after every `block_size` images, and earlier if it reaches a memory limit."""
    chunk: list[_LoadedImage] = []
    token_count = pixel_count = 0
    for image_count, image in enumerate(images, 1):
        chunk.append(image)
        token_count += sum(layout.token_count for layout in image.inputs)
        pixel_count += sum(sample.ground_truth.size for sample in image.samples)
        is_full = token_count >= MAX_CHUNK_TOKENS or pixel_count >= MAX_CHUNK_PIXELS
        if is_full or image_count % block_size == 0:
            yield chunk
            chunk, token_count, pixel_count = [], 0, 0
    if chunk:
        yield chunk


def _prefetch_items[T](items: Iterator[T]) -> Generator[T]:
    """Advance `items` on a background thread, one item ahead of the caller."""
    results = prefetch_map(lambda _: next(items, None), repeat(None), workers=1, prefetch_count=1)
    with closing(results):
        while (item := next(results)) is not None:
            yield item


def _predict_chunk[S](
    tasks: Sequence[ScoringTask[S]], chunk: Sequence[_LoadedImage]
) -> Iterator[tuple[_SampleRef, Callable[[], S]]]:
    """Encode `chunk`, and yield a scoring job for each sample. Only add-ons block on the device."""
    inputs = [encoder_input for image in chunk for encoder_input in image.inputs.values()]
    predictors = [task.source for task in tasks if isinstance(task.source, Predictor)]
    outputs = iter(predictors[0].encode_batch(inputs) if inputs else ())
    for image in chunk:
        encoded = {layout: next(outputs) for layout in image.inputs}
        feature_layouts = {sample.feature_layout for sample in image.samples}
        feature_getters: dict[WindowLayout | None, Callable[[], Tensor]] = {
            layout: download_async(encoded[layout].features) for layout in feature_layouts if layout
        }
        for sample in image.samples:
            task = tasks[sample.ref.task_index]
            predict: Callable[[], Prediction]
            if isinstance(task.source, Predictor):
                assert sample.label_layout is not None
                get_labels = task.source.decode_async(encoded[sample.label_layout])
                get_features = feature_getters.get(sample.feature_layout, lambda: None)
                predict = partial(_build_prediction, get_labels, get_features)
            else:
                predict = partial(task.source, sample.decoded)
            yield sample.ref, _build_job(task, sample, predict)


def _build_prediction(
    get_labels: Callable[[], Labels], get_features: Callable[[], Tensor | None]
) -> Prediction:
    return Prediction.from_labels(get_labels(), get_features())


def _build_job[S](
    task: ScoringTask[S], sample: _LoadedSample, predict: Callable[[], Prediction]
) -> Callable[[], S]:
    score = partial(task.score, sample.ref.sample_index, sample.decoded, sample.ground_truth)
    if not task.addons:
        return lambda: score(predict())
    # Add-ons run models and hook the student, so they must stay on the encoder's thread.
    for addon in task.addons:
        predict = partial(addon.predict_variants, sample.decoded, predict)
    return partial(score, predict())
