"""Write shards. Three stages overlap: threads decode, the device computes, threads compress."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from statistics import median_low
from typing import Any, NamedTuple

import torch

from attncache.cache.codec import encode_chunk
from attncache.cache.formats import SourceImageInfo
from attncache.cache.reader import Cache
from attncache.cache.shard import REMOVED_REASON, ShardRef, ShardWriter, open_shard
from attncache.cache.writer import declare_field
from attncache.core.errors import AttncacheError, CacheError
from attncache.core.io.hashing import hash_json
from attncache.data.image import DecodedImage
from attncache.extract.batching import Batcher
from attncache.extract.forward import ForwardPass, Timestamp
from attncache.extract.jobs import ShardJob
from attncache.extract.teachers.base import Teacher
from attncache.runtime.prefetch import SerialExecutor, prefetch_map
from attncache.runtime.progress import Progress

TIMED_BATCHES = 32
"""The number of timed batches per field."""

logger = logging.getLogger(__name__)

ReadImage = Callable[[ShardJob, int], tuple[SourceImageInfo, DecodedImage | None]]
"""Maps a job and a slot to the row's source info and image, which is None for a skipped row."""


class _Row[T](NamedTuple):
    """A shard's row, with its value at one stage: prepared inputs, or the encoded chunk."""

    slot: int
    source_info: SourceImageInfo
    value: T


_PreparedRow = _Row[dict[Teacher, Any]]
"""Has one input for each of the job's teachers, or none if the row is skipped."""


class ShardRunner:
    """Runs teachers over the images of shard jobs, and commits each shard once it is complete."""

    def __init__(
        self, cache: Cache, read_image: ReadImage, batch_size: int | None, workers: int
    ) -> None:
        """With `batch_size=None`, use each teacher's default and halve it on out-of-memory."""
        self.cache, self.read_image = cache, read_image
        self.batch_size, self.workers = batch_size, workers
        self._encoders = ThreadPoolExecutor(max(workers, 1))
        self._declared_fields: set[str] = set()
        self._writers: dict[Teacher, ShardWriter] = {}
        """Only the write thread opens them, so one job's files are open however far it lags."""
        self._timings: dict[str, list[tuple[Timestamp, Timestamp, int]]] = defaultdict(list)
        self._batch_sizes: dict[Teacher, int] = {}

    @property
    def seconds_per_image(self) -> dict[str, float]:
        """The median time of each computed field's teacher."""
        return {
            name: median_low(
                seconds
                for start, end, image_count in timings
                for seconds in [end.get_seconds_since(start) / image_count] * image_count
            )
            for name, timings in self._timings.items()
        }

    def run_jobs(self, jobs: Sequence[ShardJob]) -> None:
        """Commit the shards of `jobs` in order. Shards completed before an error are committed."""
        slots = ((job, slot) for job in jobs for slot in range(len(job.ids)))
        for teacher in {teacher for job in jobs for teacher in job.teachers}:
            self._batch_sizes[teacher] = self.batch_size or teacher.get_default_batch_size()
        prefetch_count = 2 * max([1, self.workers, *self._batch_sizes.values()])
        max_pending = 2 * prefetch_count * max((len(job.teachers) for job in jobs), default=0)
        rows = prefetch_map(
            self._prepare_row, slots, workers=self.workers, prefetch_count=prefetch_count
        )
        try:
            with (
                Progress("Extracting", sum(len(job.ids) for job in jobs), "images") as progress,
                closing(rows),
                self._encoders,
                SerialExecutor(max_pending) as writes,
            ):
                for job in jobs:
                    self._run_job(job, islice(rows, len(job.ids)), writes, progress)
        finally:
            for writer in list(self._writers.values()):
                writer.discard_shard()

    def _run_job(
        self,
        job: ShardJob,
        rows: Iterator[_PreparedRow],
        writes: SerialExecutor,
        progress: Progress,
    ) -> None:
        """Compute `job` batch by batch, while `writes` stores the earlier batches."""
        writes.submit(partial(self._open_writers, job))
        source_infos: list[SourceImageInfo] = []
        batchers = {
            teacher: Batcher(partial(self._run_batch, teacher), self._batch_sizes[teacher])
            for teacher in job.teachers
        }
        for slot, source_info, inputs in rows:
            source_infos.append(source_info)
            for teacher, prepared in inputs.items():
                key = teacher.get_batch_key(prepared)
                for chunk in batchers[teacher].add_item(_Row(slot, source_info, prepared), key):
                    writes.submit(partial(self._write_chunk, teacher, chunk))
            progress.advance()
        for teacher, batcher in batchers.items():
            for chunk in batcher.flush_items():
                writes.submit(partial(self._write_chunk, teacher, chunk))
        writes.submit(partial(self._commit_shards, job, source_infos))

    def _prepare_row(self, row: tuple[ShardJob, int]) -> _PreparedRow:
        """Decode an image once, and prepare it for every teacher."""
        job, slot = row
        image_id, recorded = job.ids[slot], job.source_infos[slot] if job.source_infos else None
        if image_id in self.cache.removed:
            removed = SourceImageInfo(image_id, None, skipped=REMOVED_REASON)
            return _Row(slot, recorded or removed, {})
        if recorded and recorded.skipped:
            return _Row(slot, recorded, {})
        source_info, decoded = self.read_image(job, slot)
        inputs = {} if decoded is None else {each: each.prepare(decoded) for each in job.teachers}
        return _Row(slot, source_info, inputs)

    def _run_batch(self, teacher: Teacher, inputs: list[_Row[Any]]) -> list[_Row[Future[bytes]]]:
        """Queue the forward passes of `inputs`, and the compression of each output."""
        chunks: list[_Row[Future[bytes]]] = []
        while batch := inputs[len(chunks) : len(chunks) + self._batch_sizes[teacher]]:
            try:
                forward = ForwardPass(teacher, [row.value for row in batch])
            except torch.OutOfMemoryError:
                if self.batch_size or len(batch) == 1:
                    raise
                self._batch_sizes[teacher] = len(batch) // 2
                message = "%s ran out of GPU memory at batch size %d. Continuing with %d."
                logger.warning(message, teacher.name, len(batch), len(batch) // 2)
                continue
            if len(timings := self._timings[teacher.field.name]) < TIMED_BATCHES:
                timings.append((forward.start, forward.end, len(batch)))
            for index, (slot, source_info, _) in enumerate(batch):
                encode = partial(self._encode_output, teacher, forward, index, source_info.id)
                chunks.append(_Row(slot, source_info, self._encoders.submit(encode)))
        return chunks

    def _encode_output(
        self, teacher: Teacher, forward: ForwardPass, index: int, image_id: str
    ) -> bytes:
        try:
            return encode_chunk(teacher.field, forward.get_output(index), self.cache.header)
        except FloatingPointError:
            raise AttncacheError(
                f"The output of {teacher.name} for {image_id} has NaN or exceeds the fp16 range, "
                "so its shard was not committed. Check the weights; or delete "
                f"{self.cache.store.get_path(teacher.field.name)}, and extract it with "
                f"--teacher {teacher.name} --set {teacher.section}.precision=fp32."
            ) from None

    def _open_writers(self, job: ShardJob) -> None:
        for teacher in job.teachers:
            shard_ref = self.cache.get_shard_ref(teacher.field, job.shard_index)
            self._writers[teacher] = ShardWriter(shard_ref, job.replace)

    def _write_chunk(self, teacher: Teacher, chunk: _Row[Future[bytes]]) -> None:
        self._writers[teacher].add_chunk(chunk.slot, chunk.source_info, chunk.value.result())

    def _commit_shards(self, job: ShardJob, source_infos: Sequence[SourceImageInfo]) -> None:
        for teacher, writer in list(self._writers.items()):
            if teacher.field.name not in self._declared_fields:
                declare_field(self.cache, teacher.field)
                self._declared_fields.add(teacher.field.name)
            writer.notes |= {"computed_with": teacher.computed_with, "decoding": job.decoding}
            if not writer.commit_shard(source_infos):
                self._check_same_sources(writer.shard_ref, hash_json(source_infos))
            del self._writers[teacher]

    def _check_same_sources(self, shard_ref: ShardRef, digest: str) -> None:
        """Raise unless the concurrent writer that committed first had the same source `digest`."""
        self.cache.refresh_shard_list(shard_ref.field)
        size = self.cache.get_shard_sizes(shard_ref.field)[shard_ref.shard_index]
        committed, _ = open_shard(shard_ref, size)
        if committed.source_infos_digest != digest:
            raise CacheError(
                f"Another job wrote {shard_ref.name} from different source files or skipped rows. "
                "Pass the same images to all jobs, and repeat the command."
            )
