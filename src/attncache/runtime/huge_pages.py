"""Huge pages for torch's large tensors, which otherwise fault in 4 kB at a time on every use."""

import os
from pathlib import Path

_THP_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def enable_huge_pages() -> None:
    """Request huge pages under the `madvise` policy. Call this before torch allocates memory."""
    if os.access(_THP_POLICY, os.R_OK) and "[madvise]" in _THP_POLICY.read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
