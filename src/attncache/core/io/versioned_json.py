"""Validated reading of JSON records that have a format version."""

import json
from pathlib import Path

from pydantic import TypeAdapter

from attncache.core.errors import AttncacheError, check_format_version
from attncache.core.io.paths import is_file


def read_versioned_json[T](path: Path, record_type: type[T], max_version: int, hint: str) -> T:
    """Read `path` as a `record_type`. `version` defaults to 1, and `hint` ends an error message."""
    try:
        content = json.loads(path.read_bytes()) if is_file(path) else {}
        check_format_version(path, content.get("version", 1), max_version)
        return TypeAdapter(record_type).validate_python(content)
    except (ValueError, AttributeError, TypeError):
        raise AttncacheError(f"{path} is missing, incomplete or corrupt. {hint}") from None
