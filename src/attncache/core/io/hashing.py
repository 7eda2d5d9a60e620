"""Digests and seeded randomness that are the same on every machine and in every process."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray


def _encode_canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def hash_json(value: object) -> str:
    """Return the SHA-256 of the canonical JSON of `value`."""
    return hashlib.sha256(_encode_canonical(value)).hexdigest()


def generate_random_uint64(count: int, *key: str | int) -> NDArray[np.uint64]:
    """Generate `count` uniform 64-bit integers that depend only on `key`.

    SHAKE-256 is used because NumPy does not guarantee stable streams, and caches outlive
    library versions.
    """
    return np.frombuffer(hashlib.shake_256(_encode_canonical(key)).digest(8 * count), "<u8")


def generate_permutation(count: int, *key: str | int) -> NDArray[np.intp]:
    """Generate a uniform permutation of `range(count)` that depends only on `key`."""
    return np.argsort(generate_random_uint64(count, *key), kind="stable")
