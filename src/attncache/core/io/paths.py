"""Path predicates that distinguish a storage failure from an absent file.

`Path.exists` and similar methods return False on any error, such as EACCES or a stale NFS handle.
"""

import errno
import stat
from pathlib import Path

_ABSENT_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def exists(path: Path) -> bool:
    return _get_mode(path) is not None


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_get_mode(path) or 0)


def is_dir(path: Path) -> bool:
    return stat.S_ISDIR(_get_mode(path) or 0)


def _get_mode(path: Path) -> int | None:
    try:
        return path.stat().st_mode
    except ValueError:  # not a valid file name
        return None
    except OSError as error:
        if error.errno in _ABSENT_ERRNOS:
            return None
        raise
