"""SegFix offsets from a network, a cache or the authors' .mat files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import Field

from attncache.cache.manifest import HEADER_FILE
from attncache.cache.reader import Cache
from attncache.core.config import validate_config
from attncache.core.errors import AttncacheError
from attncache.core.io.hashing import hash_json
from attncache.core.settings import Orientation
from attncache.data.image import DecodedImage, hash_file
from attncache.data.labelled.dataset import check_mask_size
from attncache.data.pairing import find_files_by_name, pair_names
from attncache.methods.segfix.matfiles import read_offsets
from attncache.methods.segfix.network import InferenceConfig, build_training_record, load_segfix
from attncache.methods.segfix.offsets import OffsetPrediction
from attncache.runs.serialization import find_saved_model
from attncache.runtime.device import autocast


class RefineConfig(InferenceConfig):
    scale: int = Field(2, ge=0, le=64)
    """Offset length, in pixels."""
    field: str | None = None
    """The field to read, if a cache has several offset fields."""


def _find_mat_files(path: Path) -> dict[str, Path]:
    return find_files_by_name(path, ".mat") if path.is_dir() and not find_saved_model(path) else {}


class OffsetSource:
    """Provides the offsets of named images from any kind of source."""

    record: Mapping[str, Any] = {}
    """The network's `build_training_record`, if available."""
    _load_offsets: Callable[[DecodedImage], OffsetPrediction]

    def __init__(
        self,
        source: str | Path,
        changes: Mapping[str, Any],
        images: Mapping[str, Path],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Check that `source` has offsets for all `images`, which maps names to paths."""
        self.config = validate_config(RefineConfig, changes, "segfix")
        self.scale, self._source, self._images = self.config.scale, source, images
        self._orientation, path = None, Path(source).expanduser()
        if "://" in str(source) or (path / HEADER_FILE).is_file():
            supported, identity = {"field"}, self._open_cache(Cache(source))
        elif files := _find_mat_files(path):
            supported, identity = set(), self._open_files(files)
        else:
            supported, identity = {"threshold", "window"}, self._open_network(path, device, dtype)
        if unsupported := changes.keys() - supported - {"scale"}:
            raise AttncacheError(f"Remove segfix.{min(unsupported)}: {source} does not use it.")
        self.identity = identity | {"scale": self.scale}
        self.random_weights: bool = self.record.get("random_weights", False)

    def get_offsets(self, decoded: DecodedImage, orientation: Orientation) -> OffsetPrediction:
        """Return the offsets of the image named `decoded.id`."""
        if self._orientation not in (None, orientation):
            raise AttncacheError(
                f"{self._source} was extracted with view.orientation={self._orientation}, but the "
                f"masks use {orientation}. Extract the offsets again with that value."
            )
        predicted = self._load_offsets(decoded)
        subject = f"The offsets of {self._images[decoded.id]} in {self._source} are"
        check_mask_size(predicted.offsets, decoded.image, subject)
        return predicted

    def _open_network(self, path: Path, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        network = load_segfix(path, device)
        self.record = build_training_record(network.saved)

        def predict_offsets(decoded: DecodedImage) -> OffsetPrediction:
            with autocast(device, dtype):
                return network.predict_offsets(decoded.image, self.config)

        self._load_offsets = predict_offsets
        settings = self.config.model_dump(include={"threshold", "window"})
        return {"weights_sha256": network.weights_sha256, **settings}

    def _open_files(self, files: Mapping[str, Path]) -> dict[str, Any]:
        pairs = pair_names(self._images, files)
        if name := next((name for name in self._images if name not in pairs), None):
            raise AttncacheError(
                f"Expected exactly one {name}.mat in {self._source} for {self._images[name]}. "
                "Add it, or pass the subdirectory that holds the offsets."
            )
        self._load_offsets = lambda x: OffsetPrediction(read_offsets(files[pairs[x.id]]))
        return {"files_digest": hash_json({n: hash_file(path) for n, path in files.items()})[:16]}

    def _open_cache(self, cache: Cache) -> dict[str, Any]:
        """Match images to `cache` by content hash, so that they may be moved or renamed."""
        advice = "Run `attncache extract --teacher segfix --set teachers.segfix.weights=RUN`."
        names = [name for name, field in cache.fields.items() if field.kind == "offsets"]
        if not names:
            raise AttncacheError(f"The cache {cache.path} has no offsets field. {advice}")
        selected = [name for name in names if self.config.field in (None, name)]
        if len(selected) != 1:
            raise AttncacheError(f"Use --set segfix.field=NAME with one of {names}.")
        field = cache.fields[selected[0]]
        shards = cache.map_shards(cache.get_shard_source_infos, cache.get_shard_sizes(field))
        ids = {row.sha256: row.id for shard in shards for row in shard or () if not row.skipped}
        missing = [path for path in self._images.values() if hash_file(path) not in ids]
        if missing:
            raise AttncacheError(f"{cache.path} has no offsets for {missing[0]}. {advice}")
        self._load_offsets = lambda x: OffsetPrediction(cache.read(field.name, ids[x.sha256]))
        self._orientation = field.recipe["view"]["orientation"]
        self.record = field.details
        settings = field.recipe["teachers"][field.name]
        inference = {key: settings[key] for key in ("threshold", "window")}
        return {"weights_sha256": field.weights_sha256, **inference}
