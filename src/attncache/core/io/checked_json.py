"""JSON whose second line is the SHA-256 of all the bytes after it, so any language can check it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

_HEADER = b'{\n "checksum": "%b",\n'
_HEADER_BYTES = len(_HEADER % bytes(64))


def encode_checked_json(content: Mapping[str, Any]) -> bytes:
    body = json.dumps(content, indent=1).encode().removeprefix(b"{\n")
    return _build_header(body) + body


def decode_checked_json(encoded: bytes) -> dict[str, Any]:
    """Parse `encoded`, and raise `ValueError` if any byte has changed."""
    if encoded[:_HEADER_BYTES] != _build_header(encoded[_HEADER_BYTES:]):
        raise ValueError("its checksum does not match")
    content: dict[str, Any] = json.loads(encoded)
    del content["checksum"]
    return content


def _build_header(body: bytes) -> bytes:
    return _HEADER % hashlib.sha256(body).hexdigest().encode()
