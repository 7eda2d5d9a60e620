"""A compact set of a model's training images, stored in the model file."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

PREFIX_BYTES = 8
"""Bytes stored per SHA-256. With a million images, the false positive rate is 10⁻¹³."""
MAX_IMAGES = 8_000_000
"""The number that fits in the 100 MB that safetensors allows for a header."""


@dataclass(frozen=True)
class ImageHashSet:
    """A set of image files, queried by hexadecimal SHA-256."""

    prefixes: frozenset[bytes] = field(default=frozenset(), repr=False)

    @classmethod
    def from_hashes(cls, hashes: Iterable[str]) -> Self:
        return cls(frozenset(map(_get_prefix, hashes)))

    @classmethod
    def from_base64(cls, text: str) -> Self:
        packed = base64.b64decode(text)
        starts = range(0, len(packed), PREFIX_BYTES)
        return cls(frozenset(packed[start : start + PREFIX_BYTES] for start in starts))

    def to_base64(self) -> str:
        return base64.b64encode(b"".join(sorted(self.prefixes))).decode()

    def __contains__(self, sha256: str) -> bool:
        return _get_prefix(sha256) in self.prefixes

    def __len__(self) -> int:
        return len(self.prefixes)

    def __and__(self, hashes: Iterable[str]) -> set[str]:
        return {sha256 for sha256 in hashes if sha256 in self}

    def __or__(self, other: "ImageHashSet") -> "ImageHashSet":
        return ImageHashSet(self.prefixes | other.prefixes)


def _get_prefix(sha256: str) -> bytes:
    return bytes.fromhex(sha256[: 2 * PREFIX_BYTES])
