"""The manifest: small JSON documents, each written once and never changed.

Adding images or a field adds a document. There is no read-modify-write, so writers need no lock
and cannot lose each other's updates.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from attncache.cache.documents import Document
from attncache.cache.storage.store import Store
from attncache.core.config import flatten_dict
from attncache.core.errors import CacheError, NewerFormatError
from attncache.core.io.hashing import hash_json
from attncache.core.settings import RANDOM_WEIGHTS

HEADER_FILE = "manifest.json"
FIELD_FILE = "field.json"
SEGMENT_DIRECTORY = "ids"
IMAGE_FIELD = "image"
"""The field that holds the student's pixels."""

CacheFormat = Literal["zarr", "webdataset"]
FieldKind = Literal["image", "features", "activations", "regions", "attention", "offsets"]


class CacheHeader(Document):
    """The settings that are fixed when a cache is created."""

    format: CacheFormat
    shard_size: PositiveInt
    compact: bool
    recipe: dict[str, Any]

    @property
    def key(self) -> str:
        return HEADER_FILE


class IdSegment(Document):
    """The images added by one command. They start a new shard, so no earlier shard changes."""

    number: NonNegativeInt
    ids: list[str]

    @property
    def key(self) -> str:
        return _get_segment_key(self.number)


class RemovalRecord(Document):
    """The images removed by one command. Their rows remain, and count as skipped."""

    ids: list[str]

    @property
    def key(self) -> str:
        return f"{SEGMENT_DIRECTORY}/removed-{hash_json(self.ids)[:16]}.json"


class CacheField(Document):
    """One array per image, and all settings that determine its values."""

    name: str
    kind: FieldKind
    dtype: Literal["float16", "uint8"]
    shape: tuple[int | None, ...]
    """The shape of one image's array. None marks a variable-length axis of a ragged field."""
    recipe: dict[str, Any]
    """The part of the recipe that this field depends on."""
    weights_sha256: str | None = None
    details: dict[str, Any]
    """Values resolved from the recipe, such as layer names."""
    fingerprint: str = ""
    """The digest of `identity` at creation. Every shard footer repeats it."""

    def model_post_init(self, context: object) -> None:
        if not self.fingerprint:
            object.__setattr__(self, "fingerprint", hash_json(self.identity))

    @property
    def key(self) -> str:
        return f"{self.name}/{FIELD_FILE}"

    @property
    def timing_key(self) -> str:
        """The key of the seconds per image, stored in the user cache to keep this reproducible."""
        return f"timings/{self.fingerprint}"

    @property
    def ragged(self) -> bool:
        return None in self.shape

    @property
    def stored_shape(self) -> tuple[Any, ...]:
        """The zarr shape of one image's entry. A ragged entry is a single byte string."""
        return () if self.ragged else self.shape

    @property
    def unpadded(self) -> bool:
        """Whether each image has its native h×w tokens at the top left of a zero-filled square."""
        return self.recipe.get("view", {}).get("padding") is False

    def copy_with_updates(self, **values: Any) -> "CacheField":
        """Return a copy with `values` replaced and the fingerprint recomputed."""
        return CacheField.model_validate(self.to_dict() | values | {"fingerprint": ""})

    @property
    def weights(self) -> str | None:
        """The source of the weights that `weights_sha256` identifies."""
        if "student" in self.recipe:
            return self.recipe["student"]["weights"]
        settings = flatten_dict(self.recipe).items()
        return next((value for key, value in settings if key.endswith(".weights")), None)

    @property
    def random_weights(self) -> bool:
        """Whether any model that computed the field had random weights."""
        settings = flatten_dict(self.recipe).items()
        return any(key.endswith(".weights") and value == RANDOM_WEIGHTS for key, value in settings)

    @property
    def teacher(self) -> str:
        """The teacher's name: `crops` for both `crops` and its later block `crops.6`."""
        return self.name.partition(".")[0]

    @property
    def identity(self) -> dict[str, Any]:
        """The values that must match before shards are added to this field."""
        attributes = self.model_dump(mode="json", exclude={"recipe", "fingerprint"})
        return strip_weight_paths(attributes | self.recipe)


def strip_weight_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten `settings` and drop the `*.weights` keys: weights are identified by their hash."""
    return {k: v for k, v in flatten_dict(settings).items() if not k.endswith(".weights")}


def count_segments(store: Store) -> int:
    return max((int(stem) + 1 for stem in _list_id_documents(store, r"\d+")), default=0)


def read_segments(store: Store) -> list[IdSegment]:
    segments = []
    for key in map(_get_segment_key, range(count_segments(store))):
        if (segment := IdSegment.read_from_store(store, key)) is None:
            raise CacheError(
                f"{store.get_path(key)} and its copy are missing. Restore one from a backup."
            )
        segments.append(segment)
    return segments


def read_removals(store: Store) -> list[RemovalRecord]:
    stems = _list_id_documents(store, r"removed-\w+")
    keys = sorted(f"{SEGMENT_DIRECTORY}/{stem}.json" for stem in stems)
    return [removal for key in keys if (removal := RemovalRecord.read_from_store(store, key))]


def read_fields(store: Store) -> tuple[dict[str, CacheField], dict[str, str]]:
    """Return the readable fields in `store` by name, and the error of each unreadable one.

    A cache with only some field directories is valid. A corrupt or newer field blocks no other.
    """
    fields, unreadable = {}, {}
    for name in list_field_directories(store):
        try:
            if field := CacheField.read_from_store(store, f"{name}/{FIELD_FILE}"):
                fields[name] = field
        except (CacheError, NewerFormatError) as error:
            unreadable[name] = str(error)
    return fields, unreadable


def list_field_directories(store: Store) -> list[str]:
    return sorted(set(store.list_directory().directories) - {SEGMENT_DIRECTORY})


def _list_id_documents(store: Store, pattern: str) -> set[str]:
    """List the stems that match `pattern` among the documents in `SEGMENT_DIRECTORY`."""
    names = store.list_directory(SEGMENT_DIRECTORY).files
    return {m[1] for name in names if (m := re.fullmatch(rf"({pattern})(\.copy)?\.json", name))}


def _get_segment_key(index: int) -> str:
    return f"{SEGMENT_DIRECTORY}/{index}.json"
